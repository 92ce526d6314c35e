"""The process that turns chunks of text into pieces of tokens."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

import msgpack

from umekomi_server.outputs.plan import Plan
from umekomi_server.pipeline import Pipeline
from umekomi_server.processes.channel import Channel
from umekomi_server.processes.messages import (
    Progress,
    TextTaskKind,
    TokenizeBatch,
    Tokenized,
    TokenizerReady,
    TokenizerSetup,
    blob,
    split_errors,
)
from umekomi_server.settings import ServedModelSettings
from umekomi_server.spec.tokens import TokenizedChunk
from umekomi_server.text.tokenizer import Tokenizer
from umekomi_shared.errors import InputError, LimitError, UmekomiError
from umekomi_shared.texts import TOO_DEEP


def run(channel: Channel) -> None:
    tokenizer, plan_of = _load(channel)
    while True:
        channel.send(_answer(channel.receive(), channel, tokenizer, plan_of))


def _answer(
    batch: TokenizeBatch, channel: Channel, tokenizer: Tokenizer, plan_of: Callable[[bytes], Plan]
) -> Tokenized:
    restarts_before, lines = tokenizer.segmenter_restarts, []
    # Each task's result is its texts at first, and is then replaced by their tokens.
    results: list[Any] = [
        task.texts if task.kind == TextTaskKind.LINE else read_texts(task.texts, task.text_count)
        for task in batch.tasks
    ]
    by_options: dict[bytes, list[int]] = {}
    for at, task in enumerate(batch.tasks):
        if isinstance(results[at], UmekomiError):
            continue
        if task.kind == TextTaskKind.WHOLE:
            by_options.setdefault(task.options, []).append(at)
            continue
        if batch.reports_progress:
            channel.send(Progress(0))
        plan, given, results[at] = plan_of(task.options), results[at], None
        try:
            if task.kind == TextTaskKind.CUT:
                lines.append((at, plan.cut_into_lines(tokenizer, given)))
            elif task.kind == TextTaskKind.LINE:
                lines.append((at, [blob(plan.analyze_line(tokenizer, given))]))
            else:
                with tokenizer.given(task.analyzed_lines):
                    (results[at],) = _tokenize(tokenizer, [given], plan, batch.piece_tokens)
        except UmekomiError as error:
            results[at] = error.at(0)  # A line's error has the index of its side, in what may be a pair.
    for options, indices in by_options.items():
        plan, chunks = plan_of(options), [results[at] for at in indices]
        if batch.reports_progress:
            _try_each_text(channel, tokenizer, chunks[0], plan)
        for at, result in zip(indices, _tokenize(tokenizer, chunks, plan, batch.piece_tokens)):
            results[at] = result
    return Tokenized(*split_errors(results), tokenizer.segmenter_restarts - restarts_before, lines)


def read_texts(body: bytes, count: int) -> list[Any] | UmekomiError:
    try:
        texts = msgpack.unpackb(body, max_map_len=0)
    except msgpack.StackError:
        return LimitError(f"the texts are {TOO_DEEP}")
    except (ValueError, TypeError):
        texts = None
    return texts if type(texts) is list and len(texts) == count else InputError("the request's texts can't be read")


def _load(channel: Channel) -> tuple[Tokenizer, Callable[[bytes], Plan]]:
    setup: TokenizerSetup = channel.receive()
    pipeline = Pipeline(ServedModelSettings(**setup.settings), setup.path)
    tokenizer, info = pipeline.load_tokenizer(setup.model_info)
    gc.freeze()  # The garbage collector need never again walk through the vocabulary.
    channel.send_ready(TokenizerReady(info))
    return tokenizer, pipeline.plan_of


def _tokenize(
    tokenizer: Tokenizer, chunks: list[Any], plan: Plan, piece_tokens: int
) -> list[TokenizedChunk | UmekomiError]:
    """Tokenize the chunks together. If that fails, do each alone, so that only the chunk at fault gets the error."""
    try:
        results = plan.tokenize(tokenizer, chunks, piece_tokens)
        return [one._replace(details=blob(one.details)) if one.details else one for one in results]
    except UmekomiError as error:
        if len(chunks) == 1:
            return [error]
    return [_tokenize(tokenizer, [chunk], plan, piece_tokens)[0] for chunk in chunks]


def _try_each_text(channel: Channel, tokenizer: Tokenizer, texts: list[Any], plan: Plan) -> None:
    """If one of the texts crashes this process, the last message tells the front process which."""
    for index, text in enumerate(texts):
        channel.send(Progress(index))
        _tokenize(tokenizer, [[text]], plan, 1 << 20)
    channel.send(Progress(None))
