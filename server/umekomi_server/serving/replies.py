"""Making the replies to clients."""

from __future__ import annotations

import time
from typing import Any

import msgpack

from umekomi_server.serving.admission import Admission
from umekomi_server.serving.deployment import Deployment
from umekomi_server.serving.outbox import Outbox
from umekomi_server.serving.pending import PendingChunk
from umekomi_server.serving.stats import Stats
from umekomi_shared.messages import Reply, ReplyKind, pack

_PROBE_AFTER_SECONDS = 0.1


class Replies:
    def __init__(self, outbox: Outbox, admission: Admission, deployment: Deployment, stats: Stats) -> None:
        self._outbox, self._admission, self._deployment, self._stats = outbox, admission, deployment, stats

    def answer(self, finished: list[PendingChunk]) -> None:
        """Send each chunk's rows or its error, on the connection that the chunk came by."""
        now, fingerprint = time.monotonic(), self._deployment.fingerprint
        for chunk in finished:
            self._admission.close(chunk)
            if chunk.error:
                self._stats.totals["errors"] += 1
                reply, frames = Reply(ReplyKind.ERROR, chunk.id, fingerprint, msgpack.packb(chunk.error.pack())), []
            else:
                self._stats.count_answer(chunk.text_count, chunk.token_count, now - chunk.arrived_at)
                width, frames = chunk.plan.width, chunk.frames
                reply = Reply(ReplyKind.ANSWER, chunk.id, fingerprint, chunk.details, chunk.token_count, width)
            chunk.frames, chunk.details = [], b""
            self._outbox.send(chunk.client_id, [pack(reply), *frames], chunk)

    def send(self, client_id: bytes, kind: ReplyKind, id: int, content: Any = None) -> None:
        """Send a reply that has no rows."""
        body = b"" if content is None else msgpack.packb(content, buf_size=4096)
        self._outbox.send(client_id, [pack(Reply(kind, id, self._deployment.fingerprint, body))])

    def is_backed_up(self, client_id: bytes) -> bool:
        """Whether the client has stopped reading its replies."""
        return self._outbox.is_backed_up(client_id)

    def probe_waiting_clients(self, now: float) -> None:
        """ZeroMQ reveals that a client has left only when something is sent to it. Its work can then be dropped."""
        for client_id, chunks in self._admission.open_chunks.items():
            oldest = next(iter(chunks.values()))
            if now - oldest.arrived_at > _PROBE_AFTER_SECONDS and not self.is_backed_up(client_id):
                self.send(client_id, ReplyKind.PROBE, 0)
