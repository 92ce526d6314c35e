"""One socket to the server, and what keeps its requests alive through restarts, full queues and lost links.

Nothing here blocks. While requests are out, the client pings with their ids, and the server names those that it
doesn't hold. That one exchange tells a slow server from a dead one and finds the work that a fault has lost.
"""

from __future__ import annotations

import errno
import functools
import itertools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgpack
import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from umekomi_shared import messages
from umekomi_shared.addresses import Address
from umekomi_shared.errors import (
    AuthError,
    LimitError,
    ModelChangedError,
    ProtocolError,
    UmekomiError,
    UnreachableError,
    unpack_error,
)
from umekomi_shared.messages import Reply, ReplyKind, Request, RequestKind, ServerConfig

TICK = 0.1  # `maintain` wants to be called this often while a call waits
_PING_EVERY = 0.5
_RENEW_AFTER = 5.0
_REFUSED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
# Plain ints: pyzmq's enums cost a microsecond at each use.
_EVENTS, _POLLIN, _NOBLOCK = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)


@dataclass
class RemoteServer:
    """What all of one client's connections know of its server."""

    address: Address
    connect_timeout: float
    reconnect_timeout: float
    config: ServerConfig | None = None
    fingerprint: str = ""
    has_answered: bool = False


@dataclass(eq=False)
class PendingRequest:
    """One request, and in time its reply or its error."""

    request: Request
    wake: Callable[[], None]
    id: int = 0
    reply: Reply | None = None
    frames: list[Any] | None = None
    error: UmekomiError | None = None


@functools.cache
def _context(pid: int) -> zmq.Context[Any]:
    """A context doesn't survive a fork, so each process has its own."""
    context: zmq.Context[Any] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT) // 4)
    return context


def out_of_files() -> UnreachableError:
    return UnreachableError("this process may open no more files or sockets; share one client, or raise `ulimit -n`")


class Connection:
    def __init__(self, server: RemoteServer) -> None:
        self.server = server
        self.pid = os.getpid()
        self._ids = itertools.count(1)
        self._sent: dict[int, PendingRequest] = {}
        self._unsent: list[PendingRequest] = []  # refused as BUSY, or lost
        self._maintained_at = self._pinged_at = time.monotonic()
        self._silence = 0.0
        self._renew_at = _RENEW_AFTER
        self._refusals = 0
        self.is_open = False  # Asking the socket would cost a call into ZeroMQ each time.
        self._open()

    @property
    def is_usable(self) -> bool:
        """A socket doesn't survive a fork."""
        return self.pid == os.getpid() and self.is_open

    def submit(self, pending: PendingRequest) -> None:
        if not self._sent and not self._unsent:
            self._maintained_at = self._pinged_at = time.monotonic()
            self._silence = 0.0
        self._send(pending)

    def cancel(self, requests: list[PendingRequest]) -> None:
        if not self.is_usable:
            return
        ids = [pending.id for pending in requests if self._sent.pop(pending.id, None)]
        self._unsent = [pending for pending in self._unsent if pending not in requests]
        if ids:
            self._send_ids(RequestKind.CANCEL, ids)
        if not (self._sent or self._unsent or self._monitor.closed):
            self._stop_monitor()
            self._renew_at = 0  # It never got through, so the next call begins afresh.

    def receive(self) -> None:
        """Hand every reply that has come to its ticket."""
        while self.socket.get(_EVENTS) & _POLLIN:
            parts = [self.socket.recv(copy=False)]
            while parts[-1].more:
                parts.append(self.socket.recv(copy=False))
            self._silence, self._refusals, self.server.has_answered = 0.0, 0, True
            self._stop_monitor()
            try:
                self._take(messages.read_reply(parts[0].bytes), [part.buffer for part in parts[1:]])
            except (ProtocolError, ModelChangedError) as error:
                self.fail_all(error)

    @property
    def needs_maintenance(self) -> bool:
        return time.monotonic() - self._maintained_at >= TICK / 2

    def maintain(self) -> None:
        now = time.monotonic()
        # Only time spent listening counts, so a laptop's sleep or a paused stream is not the server's silence.
        self._silence += min(now - self._maintained_at, 5 * TICK)
        self._maintained_at = now
        self._note_refusals()
        if error := self._reason_to_give_up():
            self.fail_all(error)
        elif self._silence > self._renew_at:
            # TCP can take minutes to notice a dead link. A slow link gets longer each time to show that it lives.
            self._renew_at = 2 * self._renew_at + _RENEW_AFTER
            self._renew()
        elif now - self._pinged_at > _PING_EVERY:
            self._pinged_at = now
            self._send_ids(RequestKind.PING, list(self._sent))
        if self._silence < 2 * _PING_EVERY:
            self._send_again(2)

    def fail_all(self, error: UmekomiError) -> None:
        requests = [*self._sent.values(), *self._unsent]
        self.cancel(requests)
        self._silence, self._refusals = 0.0, 0
        for pending in requests:
            pending.error = error
            pending.wake()

    def close(self) -> None:
        self._close_socket()

    def __del__(self) -> None:
        if hasattr(self, "socket"):
            self.close()

    def _close_socket(self) -> None:
        if self.is_usable:
            self._stop_monitor()
            self.is_open = False
            self.socket.close()

    def _open(self) -> None:
        try:
            self._connect(_context(self.pid).socket(zmq.DEALER))
        except zmq.ZMQError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise out_of_files() from None
            raise

    def _connect(self, socket: zmq.Socket[Any]) -> None:
        address = self.server.address
        socket.linger = 0
        socket.sndhwm = socket.rcvhwm = 0  # Each call bounds what it has in flight.
        socket.ipv6 = address.is_ipv6
        if address.key:
            socket.curve_serverkey, socket.curve_secretkey = address.key[:32], address.key[32:]
            socket.curve_publickey = zmq.curve_public(z85.encode(address.key[32:]))
        events = _REFUSED | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
        self._monitor = socket.get_monitor_socket(events, f"inproc://{os.urandom(8).hex()}")
        self.socket: Any = socket
        self.is_open = True
        try:
            socket.connect(f"tcp://{address}")
        except zmq.ZMQError:
            self.close()
            raise UnreachableError(f"{address} is not an address that can be connected to") from None

    def _stop_monitor(self) -> None:
        """It may not be left on while nobody reads it: once its queue is full, ZeroMQ's one I/O thread blocks."""
        if not self._monitor.closed:
            self.socket.disable_monitor()
            self._monitor.close()

    def _renew(self) -> None:
        self._close_socket()
        self._open()
        self._unsent[:0], self._sent = self._sent.values(), {}

    def _send(self, pending: PendingRequest) -> None:
        # A new id for each try, so that nothing said of an earlier try can be taken for this one.
        pending.id = next(self._ids)
        kind, _, caller, options, rows, body = pending.request
        frame = messages.pack(Request(kind, pending.id, caller, options, rows, body))
        config = self.server.config
        if config and len(frame) > config.max_message_bytes:  # ZeroMQ would drop it without a word.
            pending.error = LimitError.of_message(len(frame), config.max_message_bytes)
            pending.wake()
        else:
            self._sent[pending.id] = pending
            self._put(frame)

    def _send_ids(self, kind: int, ids: list[int]) -> None:
        for start in range(0, len(ids) or 1, 1000):
            self._put(messages.pack(Request(kind, 0, body=msgpack.packb(ids[start : start + 1000]))))

    def _put(self, frame: bytes) -> None:
        try:
            self.socket.send(frame, _NOBLOCK)
        except zmq.Again:  # After a refused handshake ZeroMQ stops connecting. `maintain` will make a new socket.
            self._renew_at = min(self._renew_at, self._silence + 1)

    def _send_again(self, count: int) -> None:
        due, self._unsent = self._unsent[:count], self._unsent[count:]
        for pending in due:
            self._send(pending)

    def _take(self, reply: Reply, frames: list[Any]) -> None:
        server = self.server
        server.fingerprint = server.fingerprint or reply.fingerprint
        if reply.fingerprint and reply.fingerprint != server.fingerprint:
            raise ModelChangedError(
                f"the server at {server.address} now has fingerprint {reply.fingerprint}, not {server.fingerprint}, "
                "so its vectors don't match the earlier ones; make a new client to use it"
            )
        if reply.kind == ReplyKind.PONG:
            config, lost = msgpack.unpackb(reply.body)
            server.config, self._renew_at = ServerConfig(*config), max(self._renew_at, _RENEW_AFTER)
            self._unsent += [self._sent.pop(id) for id in lost if id in self._sent]
        pending = self._sent.pop(reply.id, None)
        if pending is None:
            return
        if reply.kind == ReplyKind.BUSY:
            self._unsent.append(pending)
            return
        if reply.kind == ReplyKind.ERROR:
            pending.error = unpack_error(msgpack.unpackb(reply.body))
        else:
            pending.frames = frames
            pending.reply = reply  # last, as another thread takes it for the sign that all has come
        pending.wake()
        self._renew_at = _RENEW_AFTER
        if self._unsent:
            self._send_again(2)

    def _note_refusals(self) -> None:
        while not self._monitor.closed and self._monitor.poll(0):
            # A wrong server key shows only as a broken handshake, and so does a server that dies in one.
            self._refusals += 5 if recv_monitor_message(self._monitor)["event"] & _REFUSED else 1

    def _reason_to_give_up(self) -> UmekomiError | None:
        server = self.server
        patience = server.reconnect_timeout if server.has_answered else server.connect_timeout
        is_over = self._silence > patience
        if self._refusals >= 5 and (is_over or not server.has_answered):
            cause = "refused the key, or uses none" if server.address.key else "wants a key, or is not a umekomi server"
            return AuthError(
                f"the server at {server.address} {cause}; `umekomi-server key` there prints the connection string"
            )
        if is_over:
            return UnreachableError(
                f"no umekomi server has answered at {server.address} for {patience:g} s; "
                "start one with `umekomi-server serve`, or check the address"
            )
        return None
