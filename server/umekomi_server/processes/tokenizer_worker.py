"""The process that turns chunks of text into pieces."""

from __future__ import annotations

import gc
from typing import Any

import msgpack

from umekomi_server.outputs.plan import Plan
from umekomi_server.pipeline import ModelInfo, Pipeline
from umekomi_server.processes.channel import AT, Channel
from umekomi_server.processes.child import receive_setup
from umekomi_server.spec.tokens import TokenizedChunk
from umekomi_server.text.tokenizer import Tokenizer
from umekomi_shared.errors import InputError, LimitError, UmekomiError
from umekomi_shared.texts import TOO_DEEP


def run(channel: Channel) -> None:
    settings, path, from_model = receive_setup(channel)
    pipeline = Pipeline(settings, path)
    tokenizer, info = pipeline.load_tokenizer(from_model and ModelInfo(*from_model))
    plan_of = pipeline.plan_of
    del pipeline, from_model
    gc.freeze()
    channel.say_ready({"digest": info.digest, "handover": info, "segmenter": info.segmenter})
    while True:
        is_suspect, piece_tokens, chunks = channel.receive()
        restarts = tokenizer.segmenter_restarts
        results: list[Any] = [read_texts(body, rows) for _, rows, body in chunks]
        sharing: dict[bytes, list[int]] = {}
        for at, (options, _, _) in enumerate(chunks):
            if type(results[at]) is list:
                sharing.setdefault(options, []).append(at)
        for options, members in sharing.items():
            plan, texts = plan_of(options), [results[at] for at in members]
            if is_suspect:
                _try_each_text(channel, tokenizer, texts[0], plan)
            for at, result in zip(members, _tokenized(tokenizer, texts, plan, piece_tokens)):
                results[at] = result
        channel.say_done(results, tokenizer.segmenter_restarts - restarts)


def read_texts(body: bytes, rows: int) -> list[Any] | UmekomiError:
    try:
        texts = msgpack.unpackb(body, max_map_len=0)
    except msgpack.StackError:
        return LimitError(f"the texts are {TOO_DEEP}")
    except (ValueError, TypeError):
        texts = None
    return texts if type(texts) is list and len(texts) == rows else InputError("the request's texts can't be read")


def _tokenized(
    tokenizer: Tokenizer, chunks: list[Any], plan: Plan, piece_tokens: int
) -> list[TokenizedChunk | UmekomiError]:
    try:
        return [*plan.tokenize(tokenizer, chunks, piece_tokens)]
    except UmekomiError as error:
        if len(chunks) == 1:
            return [error]
    return [_tokenized(tokenizer, [chunk], plan, piece_tokens)[0] for chunk in chunks]


def _try_each_text(channel: Channel, tokenizer: Tokenizer, texts: list[Any], plan: Plan) -> None:
    for index, text in enumerate(texts):
        channel.send((AT, index))
        _tokenized(tokenizer, [[text]], plan, 1 << 20)
    channel.send((AT, None))
