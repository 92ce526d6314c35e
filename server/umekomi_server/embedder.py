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
from umekomi_server.model.engine import Engine
from umekomi_server.model.model import Model
from umekomi_server.outputs.plan import planner
from umekomi_server.settings import DEFAULT_MODEL, ModelSettings
from umekomi_server.spec import fingerprint as identity
from umekomi_server.spec.files import ModelFiles
from umekomi_server.spec.model_spec import read_spec
from umekomi_server.text.tokenizer import Tokenizer
from umekomi_shared import messages
from umekomi_shared.errors import CallTimeoutError, SetupError, UmekomiError
from umekomi_shared.messages import Reply, ServerConfig


class Embedder(BlockingMethods):
    """It has the methods of `BertClient`. The keywords are those flags of `serve` that concern the model."""

    def __init__(self, model: Any = DEFAULT_MODEL, **settings: Any) -> None:
        self.settings = chosen = ModelSettings(model, **settings)
        if "," in chosen.device:
            raise SetupError("an Embedder runs on one device; a server can use several")
        self.files = files = ModelFiles.find(chosen.model, chosen.revision)
        self.spec = spec = read_spec(files, chosen)
        if spec.is_static:
            loaded = Model(files, spec, chosen, "cpu", b"", 0)
            self.tokenizer = Tokenizer(files, spec, chosen, loaded.static.words)
        else:
            self.tokenizer = Tokenizer(files, spec, chosen)
            try:
                loaded = Model(
                    files, spec, chosen, chosen.device, self.tokenizer.sample, self.tokenizer.vocabulary_size
                )
            except BaseException:
                self.close()
                raise
        self.engine, self.plan = Engine(loaded), planner(spec)
        self.fingerprint = identity.fingerprint(spec, self.tokenizer.digest, loaded.digest)
        self._lock, self._pid = threading.Lock(), os.getpid()

    def close(self) -> None:
        self.tokenizer.close()

    def _answers(self, call: Call[Any]) -> Generator[Answer]:
        if os.getpid() != self._pid:  # Its threads are gone, and torch would wait for them for ever.
            raise SetupError("an Embedder can't be used after a fork; spawn the processes, or share a Server")
        if call.options.method == "status":
            yield Answer(Reply(messages.ANSWER, 0, body=msgpack.packb(self._status())), (), "", 0)
            return
        plan, began = self.plan(call.options.packed), time.monotonic()
        for offset, texts in call.chunks(ServerConfig(self.settings.max_text_chars, 0, 1, self.spec.strategy)):
            if call.timeout is not None and time.monotonic() - began > call.timeout:
                raise CallTimeoutError.after(call.timeout)
            try:
                with self._lock:
                    (chunk,) = self.tokenizer.tokenize([texts], plan, piece_tokens=4096)
                    frames = self.engine.run_chunk(plan, chunk.pieces)
            except UmekomiError as error:
                raise call.with_argument(error.shifted(offset)) from None
            reply = Reply(messages.ANSWER, 0, self.fingerprint, chunk.details, chunk.tokens, plan.width)
            yield Answer(reply, frames, call.options.dtype, len(texts))

    def _status(self) -> dict[str, Any]:
        tokenizer, encoder = self.tokenizer, self.engine.model.encoder
        described = identity.describe(self.files, self.spec, tokenizer.segmenter, tokenizer.normalization)
        return described | {
            "fingerprint": self.fingerprint,
            "device": str(encoder.device),
            "precision": encoder.precision,
        }
