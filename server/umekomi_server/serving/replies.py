"""Making the replies to clients."""

from __future__ import annotations

import time
from typing import Any

import msgpack

from umekomi_server.logs import log_failed_request
from umekomi_server.serving.admission import Admission
from umekomi_server.serving.deployment import Deployment
from umekomi_server.serving.outbox import Outbox
from umekomi_server.serving.pending import PendingChunk
from umekomi_server.serving.stats import Stats
from umekomi_shared.errors import UmekomiError
from umekomi_shared.messages import Reply, ReplyKind, pack

_PROBE_AFTER_SECONDS = 0.1


class Replies:
    def __init__(self, outbox: Outbox, admission: Admission, stats: Stats, gateway_prefix: str) -> None:
        self._outbox, self._admission, self._stats, self._gateway_prefix = outbox, admission, stats, gateway_prefix

    def answer(self, finished: list[PendingChunk], deployment: Deployment) -> None:
        """Send each chunk's rows or its error, on the connection that the chunk came by."""
        now, fingerprint = time.monotonic(), deployment.fingerprint
        for chunk in finished:
            self._admission.close(chunk)
            # To a gateway's client each version is a model of its own, so that it never sees one change.
            name = deployment.id if chunk.caller.startswith(self._gateway_prefix) else deployment.name
            if chunk.error:
                self.record_failure(chunk.error, chunk.user, chunk.caller, deployment.name)
                body, frames = msgpack.packb(chunk.error.pack()), []
                reply = Reply(ReplyKind.ERROR, chunk.id, fingerprint, body, model=name)
            else:
                self._stats.count_answer(chunk, deployment.name, now)
                width, frames = chunk.plan.width, chunk.frames
                reply = Reply(ReplyKind.ANSWER, chunk.id, fingerprint, chunk.details, chunk.token_count, width, name)
            chunk.frames, chunk.details = [], b""
            self._outbox.send(chunk.client_id, [pack(reply), *frames], chunk)

    def send(
        self, client_id: bytes, kind: ReplyKind, id: int, content: Any = None, about: Deployment | None = None
    ) -> None:
        """Send a reply that has no rows."""
        body = b"" if content is None else msgpack.packb(content, buf_size=4096)
        fingerprint, name = (about.fingerprint, about.name) if about else ("", "")
        self._outbox.send(client_id, [pack(Reply(kind, id, fingerprint, body, model=name))])

    def record_failure(self, error: UmekomiError, user: str, caller: str, model: str) -> None:
        if not caller.startswith(self._gateway_prefix):  # A gateway reports its own, with those that never got here.
            self._stats.count_error(user, model)
            log_failed_request(error, user, model, "ZeroMQ")

    def is_backed_up(self, client_id: bytes) -> bool:
        """Whether the client has stopped reading its replies."""
        return self._outbox.is_backed_up(client_id)

    def probe_waiting_clients(self, now: float) -> None:
        """ZeroMQ reveals that a client has left only when something is sent to it. Its work can then be dropped."""
        for client_id, chunks in self._admission.open_chunks.items():
            oldest = next(iter(chunks.values()))
            if now - oldest.arrived_at > _PROBE_AFTER_SECONDS and not self.is_backed_up(client_id):
                self.send(client_id, ReplyKind.PROBE, 0)
