"""The process that turns chunks of text into pieces."""

from __future__ import annotations

import gc
from typing import Any

import msgpack

from umekomi_server.outputs.plan import Plan, planner
from umekomi_server.processes.channel import AT, Channel
from umekomi_server.processes.child import receive_setup
from umekomi_server.spec.files import ModelFiles
from umekomi_server.spec.model_spec import read_spec
from umekomi_server.spec.tokens import Tokenized
from umekomi_server.text.tokenizer import Tokenizer
from umekomi_shared.errors import InputError, LimitError, UmekomiError
from umekomi_shared.texts import TOO_DEEP


def run(channel: Channel) -> None:
    settings, path, from_model = receive_setup(channel)
    files = ModelFiles(settings.model, path)
    spec = read_spec(files, settings)
    tokenizer = Tokenizer(files, spec, settings, from_model and msgpack.unpackb(from_model))
    plan_of = planner(spec)
    del files, from_model
    gc.freeze()
    channel.say_ready(
        {
            "digest": tokenizer.digest,
            "handover": (tokenizer.sample, tokenizer.vocabulary_size),
            "segmenter": tokenizer.segmenter,
            "normalization": tokenizer.normalization,
        }
    )
    while True:
        is_suspect, piece_tokens, chunks = channel.receive()
        restarts = tokenizer.restarts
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
        channel.say_done(results, tokenizer.restarts - restarts)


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
) -> list[Tokenized | UmekomiError]:
    try:
        return [*tokenizer.tokenize(chunks, plan, piece_tokens)]
    except UmekomiError as error:
        if len(chunks) == 1:
            return [error]
    return [_tokenized(tokenizer, [chunk], plan, piece_tokens)[0] for chunk in chunks]


def _try_each_text(channel: Channel, tokenizer: Tokenizer, texts: list[Any], plan: Plan) -> None:
    for index, text in enumerate(texts):
        channel.send((AT, index))
        _tokenized(tokenizer, [[text]], plan, 1 << 20)
    channel.send((AT, None))
