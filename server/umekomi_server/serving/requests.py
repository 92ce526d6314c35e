"""Handling each message from a client. A chunk of texts is queued, refused with an error, or turned away for now."""

from __future__ import annotations

import enum
import time

from umekomi_server.outputs.plan import check_reply_size
from umekomi_server.serving.admission import Admission
from umekomi_server.serving.deployment import Deployment
from umekomi_server.serving.pending import ChunkState, PendingChunk
from umekomi_server.serving.replies import Replies
from umekomi_server.serving.stats import Stats
from umekomi_server.settings import Settings
from umekomi_shared.errors import LimitError, ProtocolError, ServerError, UmekomiError
from umekomi_shared.messages import ReplyKind, Request, RequestKind, read_ids, read_request


class ServerState(enum.Enum):
    STARTING = enum.auto()  # It takes no chunks yet.
    SERVING = enum.auto()
    DRAINING = enum.auto()  # It takes chunks only from its own gateways, which are finishing their requests.


class Requests:
    def __init__(
        self,
        settings: Settings,
        deployment: Deployment,
        admission: Admission,
        replies: Replies,
        stats: Stats,
        gateway_prefix: str,
    ) -> None:
        self._settings, self._deployment, self._admission = settings, deployment, admission
        self._replies, self._stats, self._gateway_prefix = replies, stats, gateway_prefix

    def handle(self, client_id: bytes, frame: bytes, state: ServerState) -> Request | None:
        """A request for the status is returned, since only the front's loop knows the whole server."""
        id = 0
        try:
            request = read_request(frame)
            id = request.id
            if request.kind == RequestKind.WORK:
                self._take_chunk(client_id, request, len(frame), state)
            elif request.kind == RequestKind.PING:
                self._answer_ping(client_id, request)
            elif request.kind == RequestKind.CANCEL:
                self._drop(client_id, read_ids(request.body))
            elif request.kind == RequestKind.STATUS:
                return request
            else:
                raise ProtocolError("the client sent a request of an unknown kind")
        except UmekomiError as error:
            self._stats.totals["malformed" if isinstance(error, ProtocolError) else "errors"] += 1
            self._replies.send(client_id, ReplyKind.ERROR, id, error.pack())
        return None

    def drop_client(self, client_id: bytes) -> None:
        self._drop(client_id, list(self._admission.open_chunks.get(client_id, ())))

    def _take_chunk(self, client_id: bytes, request: Request, message_bytes: int, state: ServerState) -> None:
        _, id, caller, options, text_count, texts = request
        limits, deployment = self._settings, self._deployment
        plan = deployment.pipeline.plan_of(options)
        if message_bytes > limits.max_message_bytes:
            raise LimitError.of_message(message_bytes, limits.max_message_bytes)
        if text_count > len(texts) or id in self._admission.open_chunks.get(client_id, ()):
            raise ProtocolError("the client sent a wrong count of texts, or an id that is in use")
        if plan.one_row_per_text:
            check_reply_size(plan.reply_bytes(text_count), limits.max_reply_bytes)
        if deployment.outage:
            raise ServerError(deployment.outage)

        chunk = PendingChunk(client_id, id, caller, options, text_count, plan, time.monotonic())
        size = min(plan.estimate_bytes(len(texts), text_count), limits.max_reply_bytes + message_bytes)
        is_open = state is ServerState.SERVING or (
            state is ServerState.DRAINING and caller.startswith(self._gateway_prefix)
        )
        if is_open and not self._replies.is_backed_up(client_id) and self._admission.admit(chunk, size):
            deployment.scheduler.add(chunk, texts)
        else:
            self._stats.totals["turned_away"] += 1
            self._replies.send(client_id, ReplyKind.BUSY, id)

    def _answer_ping(self, client_id: bytes, request: Request) -> None:
        """Tell the client which of the chunks that it waits for are not here, so that it sends those again."""
        held = self._admission.open_chunks.get(client_id, ())
        lost = [id for id in read_ids(request.body) if id not in held]
        self._replies.send(client_id, ReplyKind.PONG, request.id, (self._deployment.client_config, lost))

    def _drop(self, client_id: bytes, ids: list[int]) -> None:
        for id in ids:
            chunk = self._admission.open_chunks.get(client_id, {}).get(id)
            if chunk and chunk.state is ChunkState.RUNNING:  # The reply to a finished one is about to be sent.
                self._deployment.scheduler.drop(chunk)
                self._admission.close(chunk)
                self._admission.release(chunk)
                self._stats.totals["dropped"] += 1
