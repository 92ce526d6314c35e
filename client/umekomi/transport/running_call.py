"""One call in progress on a connection: a bounded number of chunks in flight, answered in order."""

from __future__ import annotations

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import msgpack

from umekomi.calls import Answer, Call, Chunk
from umekomi.transport.connection import Connection, PendingRequest
from umekomi_shared.errors import CallTimeoutError, LimitError
from umekomi_shared.messages import ModelConfig, Request, RequestKind

_UNKNOWN_MODEL = ModelConfig(max_text_chars=sys.maxsize, chunks_in_flight=1, default_strategy="")


class RunningCall:
    def __init__(self, connection: Connection, call: Call[Any], name: str, wake: Callable[[], None]) -> None:
        self._connection, self._call, self._wake = connection, call, wake
        self._caller = call.caller or f"{name}-{os.getpid()}"
        self._deadline = None if call.timeout is None else time.monotonic() + call.timeout
        self._in_flight: deque[tuple[Chunk, PendingRequest]] = deque()
        self._chunks: Iterator[Chunk] | None = None
        self._all_sent = False
        self._input_failure: Exception | None = None
        server = connection.server
        self._model = server.default_model if call.model is None else call.model
        self._config = server.config.models.get(self._model) if server.config else None
        if self._config is None:
            self._submit(Chunk(0, []), Request(RequestKind.PING, 0, body=msgpack.packb([])))

    def __enter__(self) -> RunningCall:
        return self

    def __exit__(self, *_: object) -> None:
        if self._in_flight:
            self._connection.cancel([pending for _, pending in self._in_flight])

    @property
    def done(self) -> bool:
        return self._all_sent and not self._in_flight and self._input_failure is None

    def move_to(self, connection: Connection) -> None:
        """Ask again, on another connection, for all that has not been answered."""
        self._connection = connection
        for _, pending in self._in_flight:
            if not (pending.reply or pending.error):
                connection.submit(pending)

    def step(self) -> Answer | None:
        """Send more chunks, and return the next answer if it has come. After None the caller waits, unless `done`."""
        # Reading a stream's next texts may block, which must not hold back an answer that is ready.
        if not (self._call.is_stream and self._has_reply):
            self._send_chunks()
        if self._has_reply:
            chunk, pending = self._in_flight.popleft()
            if pending.error:
                raise self._call.locate_error(chunk.locate_error(pending.error))
            if pending.request.kind == RequestKind.PING:
                config = self._connection.server.config
                assert config
                # A name that is not served is sent all the same, and the server's error lists those that are.
                self._config = config.models.get(self._model, _UNKNOWN_MODEL)
                return self.step()
            assert pending.reply
            return Answer(pending.reply, pending.frames or (), self._call.options.dtype, len(chunk.texts))
        if self._input_failure and not self._in_flight:
            raise self._input_failure
        if self._in_flight and self._deadline is not None and time.monotonic() > self._deadline:
            raise CallTimeoutError.after(self._call.timeout)
        return None

    @property
    def _has_reply(self) -> bool:
        return bool(self._in_flight and (self._in_flight[0][1].reply or self._in_flight[0][1].error))

    def _send_chunks(self) -> None:
        config, options = self._config, self._call.options.packed
        if config is None or self._all_sent:
            return
        if self._call.kind == RequestKind.STATUS:
            self._all_sent = True
            self._submit(Chunk(0, []), Request(RequestKind.STATUS, 0, self._caller, model=self._model))
            return
        self._chunks = self._chunks or self._call.chunks(config)
        while len(self._in_flight) < config.chunks_in_flight:
            try:
                chunk = next(self._chunks)
            except Exception as stop:  # The texts before a bad one are still answered.
                self._all_sent = True
                self._input_failure = None if isinstance(stop, StopIteration) else stop
                if isinstance(stop, LimitError):  # The next call asks again, as a reload may have raised the limit.
                    self._connection.server.forget_config(self._model)
                return
            body = msgpack.packb(chunk.texts, buf_size=16384)
            fields = self._caller, options, len(chunk.texts), body, self._model, self._call.max_numbers
            self._submit(chunk, Request(RequestKind.WORK, 0, *fields))
            if self._call.is_stream:
                self._connection.receive()
                if self._has_reply:
                    return

    def _submit(self, chunk: Chunk, request: Request) -> None:
        pending = PendingRequest(request, self._wake)
        self._in_flight.append((chunk, pending))
        self._connection.submit(pending)
