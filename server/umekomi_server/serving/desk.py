"""What the front says to each request: it takes a chunk, turns it away for now, or refuses it, and it replies."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import msgpack

from umekomi_server.outputs import planner
from umekomi_server.outputs.plan import check_reply_size
from umekomi_server.serving.access import Key
from umekomi_server.serving.admission import Ledger, estimate
from umekomi_server.serving.router import Router
from umekomi_server.serving.scheduler import PendingChunk, Scheduler
from umekomi_server.serving.stats import Stats
from umekomi_server.settings import Settings
from umekomi_server.spec.model_spec import ModelSpec
from umekomi_shared import messages
from umekomi_shared.errors import LimitError, ProtocolError, ServerError, UmekomiError
from umekomi_shared.messages import Reply, ReplyKind, Request, RequestKind, ServerConfig


class Desk:
    def __init__(
        self,
        settings: Settings,
        spec: ModelSpec,
        key: Key | None,
        scheduler: Scheduler,
        stats: Stats,
        status: Callable[[], dict[str, Any]],
    ) -> None:
        self._settings, self._scheduler, self._stats, self._status = settings, scheduler, stats, status
        self._plan_of = planner(spec)
        self.ledger = Ledger(settings.max_queued_bytes)
        self.router = Router(settings, key, on_sent=self._release, on_gone=self._forget)
        self.open: dict[bytes, dict[int, PendingChunk]] = {}  # each client's chunks that have no reply yet
        self.config = ServerConfig(settings.max_text_chars, settings.max_message_bytes, 8, spec.strategy)
        self.fingerprint = ""
        self.admits: str | None = None  # callers whose names begin with this; None is nobody
        self.outage: str | None = None

    def read(self) -> None:
        """Only so many at once, so that workers are not kept waiting."""
        for client, frame in self.router.received(64):
            id = 0
            try:
                request = messages.read_request(frame)
                id = request.id
                if request.kind == RequestKind.WORK:
                    self._consider(client, request, len(frame))
                else:
                    self._attend(client, request)
            except UmekomiError as error:
                self._stats.totals["malformed" if isinstance(error, ProtocolError) else "errors"] += 1
                self._say(client, ReplyKind.ERROR, id, error.pack())

    def reply(self) -> None:
        finished, self._scheduler.finished = self._scheduler.finished, []
        now, totals = time.monotonic(), self._stats.totals
        for chunk in finished:
            if not self._close(chunk.client, chunk.id):
                continue
            if chunk.error:
                totals["errors"] += 1
                reply, frames = (
                    Reply(ReplyKind.ERROR, chunk.id, self.fingerprint, msgpack.packb(chunk.error.pack())),
                    [],
                )
            else:
                totals["requests"] += 1
                totals["texts"] += chunk.rows
                totals["tokens"] += chunk.tokens
                totals["latency_seconds"] += now - chunk.arrived
                self._stats.latencies.append(now - chunk.arrived)
                reply = Reply(
                    ReplyKind.ANSWER, chunk.id, self.fingerprint, chunk.details, chunk.tokens, chunk.plan.width
                )
                frames = chunk.frames
            chunk.frames, chunk.details = [], b""
            self.router.send(chunk.client, [messages.pack(reply), *frames], chunk)

    def tend(self, now: float) -> None:
        """ZeroMQ says that a client has left only when something is sent to it."""
        for client, chunks in list(self.open.items()):
            if self.outage:
                for chunk in chunks.values():
                    self._scheduler.fail(chunk, ServerError(self.outage))
            elif now - next(iter(chunks.values())).arrived > 0.1 and not self.router.is_blocked(client):
                self._say(client, ReplyKind.PROBE, 0)

    def resize(self, chunk: PendingChunk, size: int) -> None:
        self.ledger.charge(chunk, size + 1024)

    def _consider(self, client: bytes, request: Request, size: int) -> None:
        _, id, caller, options, rows, body = request
        limits, plan = self._settings, self._plan_of(options)
        if size > limits.max_message_bytes:
            raise LimitError.of_message(size, limits.max_message_bytes)
        if rows > len(body) or id in self.open.get(client, ()):
            raise ProtocolError("the client sent a wrong count of texts, or an id that is in use")
        if plan.one_row_per_text:
            check_reply_size(plan.reply_bytes(rows), limits.max_reply_bytes)
        if self.outage:
            raise ServerError(self.outage)
        chunk = PendingChunk(client, id, caller, options, rows, plan, time.monotonic())
        is_welcome = self.admits is not None and caller.startswith(self.admits) and not self.router.is_blocked(client)
        charge = min(estimate(len(body), rows, plan), limits.max_reply_bytes + size)
        if is_welcome and self.ledger.admit(chunk, charge):
            self.open.setdefault(client, {})[id] = chunk
            self._scheduler.add(chunk, body)
        else:
            self._stats.totals["turned_away"] += 1
            self._say(client, ReplyKind.BUSY, id)

    def _attend(self, client: bytes, request: Request) -> None:
        if request.kind == RequestKind.PING:
            held = self.open.get(client, ())
            lost = [id for id in messages.read_ids(request.body) if id not in held]
            self._say(client, ReplyKind.PONG, request.id, (self.config, lost))
        elif request.kind == RequestKind.CANCEL:
            self._drop(client, messages.read_ids(request.body))
        elif request.kind == RequestKind.STATUS:
            self._say(client, ReplyKind.ANSWER, request.id, self._status())
        else:
            raise ProtocolError("the client sent a request of an unknown kind")

    def _say(self, client: bytes, kind: int, id: int, content: Any = None) -> None:
        body = b"" if content is None else msgpack.packb(content, buf_size=4096)
        self.router.send(client, [messages.pack(Reply(kind, id, self.fingerprint, body))])

    def _close(self, client: bytes, id: int) -> PendingChunk | None:
        chunks = self.open.get(client)
        chunk = chunks.pop(id, None) if chunks else None
        if chunk and not chunks:
            del self.open[client]
        return chunk

    def _drop(self, client: bytes, ids: list[int]) -> None:
        for id in ids:
            # One that has no task left is finished, and `reply` is about to send it.
            if (chunk := self.open.get(client, {}).get(id)) and chunk.tasks:
                self._close(client, id)
                self._scheduler.drop(chunk)
                self._release(chunk)
                self._stats.totals["dropped"] += 1

    def _forget(self, client: bytes) -> None:
        self._drop(client, list(self.open.get(client, ())))

    def _release(self, chunk: PendingChunk) -> None:
        self.ledger.charge(chunk, 0)
