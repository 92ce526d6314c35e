"""The server's work in one process, with no sockets."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Generator
from typing import Any

import msgpack

from umekomi.blocking import BlockingMethods
from umekomi.calls import Answer, Call
from umekomi_server.pipeline import Pipeline
from umekomi_server.settings import DEFAULT_MODEL, ModelSettings
from umekomi_shared.errors import CallTimeoutError, SetupError, UmekomiError
from umekomi_shared.messages import ModelConfig, Reply, ReplyKind, RequestKind
from umekomi_shared.model_names import unknown_model

_PIECE_TOKENS = 4096


class Embedder(BlockingMethods):
    """It has the methods of `BertClient`. The keywords are those flags of `serve` that concern the model."""

    def __init__(self, model: Any = DEFAULT_MODEL, **settings: Any) -> None:
        self.settings = ModelSettings(model, **settings)
        if "," in self.settings.device:
            raise SetupError("an Embedder runs on one device; a server can use several")
        self.pipeline = Pipeline(self.settings)
        self.tokenizer, self._tokenizer_info, self.engine, self._model_info = self.pipeline.load_both()
        self.fingerprint = self.pipeline.fingerprint(self._tokenizer_info, self._model_info)
        self._lock, self._pid = threading.Lock(), os.getpid()

    def close(self) -> None:
        self.tokenizer.close()

    def _answers(self, call: Call[Any]) -> Generator[Answer]:
        if os.getpid() != self._pid:  # A fork copies none of torch's threads, and torch would wait for them for ever.
            raise SetupError("an Embedder can't be used after a fork; spawn the processes, or share a Server")
        if call.model and call.model != self.pipeline.files.name:
            raise unknown_model(call.model, [self.pipeline.files.name])
        if call.kind == RequestKind.STATUS:
            yield Answer(Reply(ReplyKind.ANSWER, 0, body=msgpack.packb(self._status())), (), "", 0)
            return
        plan, began = self.pipeline.plan_of(call.options.packed), time.monotonic()
        config = ModelConfig(self.settings.max_text_chars, 1, self.pipeline.spec.strategy)
        for given in call.chunks(config):
            if call.timeout is not None and time.monotonic() - began > call.timeout:
                raise CallTimeoutError.after(call.timeout)
            try:
                with self._lock:
                    (chunk,) = plan.tokenize(self.tokenizer, [given.texts], _PIECE_TOKENS)
                    frames = self.engine.run_chunk(plan, chunk.pieces)
            except UmekomiError as error:
                raise call.locate_error(given.locate_error(error)) from None
            reply = Reply(ReplyKind.ANSWER, 0, self.fingerprint, chunk.details, chunk.token_count, plan.width)
            yield Answer(reply, frames, call.options.dtype, len(given.texts))

    def _status(self) -> dict[str, Any]:
        model = {
            "name": self.pipeline.files.name,
            "state": "ready",
            **self.pipeline.describe(self._tokenizer_info),
            "fingerprint": self.fingerprint,
            "device": self._model_info.device,
            "precision": self._model_info.precision,
        }
        return model | {"models": [model]}
