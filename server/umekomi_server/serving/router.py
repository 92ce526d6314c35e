"""The front's one socket. It loses no reply to a client that is there, and never waits for one."""

from __future__ import annotations

import contextlib
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import zmq

from umekomi_server.serving.access import Authenticator, Key
from umekomi_server.serving.scheduler import PendingChunk
from umekomi_server.settings import Settings
from umekomi_shared.errors import SetupError

# Plain ints: pyzmq's enums cost a microsecond at each use.
_MORE, _NOW, _EVENTS, _POLLIN = int(zmq.SNDMORE | zmq.NOBLOCK), int(zmq.NOBLOCK), int(zmq.EVENTS), int(zmq.POLLIN)
_LARGE = 1 << 20  # ZeroMQ's own queue counts messages, so larger ones stay charged until it has sent them.
_DEAF_SECONDS = 120


@dataclass
class _Outbox:
    """Replies that a client is not reading."""

    replies: deque[tuple[Sequence[bytes], PendingChunk | None]] = field(default_factory=deque)
    moved: float = field(default_factory=time.monotonic)


def listen(listener: zmq.Socket[Any], host: str, port: int) -> int:
    """Bind, and return the port."""
    try:
        address = str(socket.getaddrinfo(host, None, socket.AF_INET6 if ":" in host else socket.AF_INET)[0][4][0])
        listener.ipv6 = ":" in address
        listener.bind(f"tcp://{f'[{address}]' if listener.ipv6 else address}:{port or '*'}")
    except (OSError, zmq.ZMQError) as error:
        raise SetupError(f"can't listen on {host}:{port}: {error.strerror}") from None
    return int(listener.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])


class Router:
    def __init__(
        self,
        settings: Settings,
        key: Key | None,
        on_sent: Callable[[PendingChunk], None],
        on_gone: Callable[[bytes], None],
    ) -> None:
        self._on_sent, self._on_gone = on_sent, on_gone
        self._outboxes: dict[bytes, _Outbox] = {}
        self._leaving: list[tuple[zmq.MessageTracker, PendingChunk, float]] = []
        self._deaf: set[bytes] = set()
        self.socket = router = zmq.Context().socket(zmq.ROUTER)
        router.router_mandatory = True  # Otherwise it drops in silence.
        router.sndhwm = router.rcvhwm = 64
        router.maxmsgsize = settings.max_message_bytes + 1024  # CURVE adds to a frame.
        router.backlog = 1024
        router.tcp_keepalive, router.tcp_keepalive_idle = 1, 60
        self.authenticator = Authenticator(router, key) if key else None
        try:
            self.port = listen(router, settings.host, settings.port)
        except SetupError:
            self.close()
            raise

    @property
    def has_input(self) -> bool:
        return bool(self.socket.get(_EVENTS) & _POLLIN)  # type: ignore[operator]

    @property
    def has_output(self) -> bool:
        return bool(self._outboxes or self._leaving)

    def is_blocked(self, client: bytes) -> bool:
        return client in self._outboxes or client in self._deaf

    def received(self, most: int) -> Iterator[tuple[bytes, bytes]]:
        """Each client and its message. A request is one frame, so one of several is given empty."""
        receive = self.socket.recv
        with contextlib.suppress(zmq.Again):  # `has_input` makes system calls, which `recv` mostly doesn't.
            for _ in range(most if self.has_input else 0):
                client, frame = receive(_NOW), receive(copy=False)
                while frame.more and receive(copy=False).more:
                    pass
                yield client, b"" if frame.more else frame.bytes

    def send(self, client: bytes, frames: Sequence[bytes], chunk: PendingChunk | None = None) -> None:
        """A chunk's reply is kept until it can go. Any other is only for now: a ping will ask again."""
        if client in self._outboxes or not self._try(client, frames, chunk):
            outbox = self._outboxes.setdefault(client, _Outbox())
            if chunk or len(outbox.replies) < 1024:
                outbox.replies.append((frames, chunk))

    def flush(self) -> None:
        for client, outbox in list(self._outboxes.items()):
            while outbox.replies and self._try(client, *outbox.replies[0]):
                outbox.replies.popleft()
                outbox.moved = time.monotonic()
            # A laptop that wakes up later finds by its ping that these are lost, and asks again.
            if not outbox.replies or time.monotonic() - outbox.moved > _DEAF_SECONDS:
                del self._outboxes[client]
                for chunk in filter(None, (chunk for _, chunk in outbox.replies)):
                    self._on_sent(chunk)
        leaving, self._leaving, self._deaf = self._leaving, [], set()
        for tracker, chunk, since in leaving:
            if tracker.done:
                self._on_sent(chunk)
                continue
            self._leaving.append((tracker, chunk, since))
            if time.monotonic() - since > _DEAF_SECONDS:
                # ZeroMQ can't take it back. From here it counts against its client alone.
                self._on_sent(chunk)
                self._deaf.add(chunk.client)

    def close(self) -> None:
        self.socket.context.destroy(linger=2000)

    def _try(self, client: bytes, frames: Sequence[bytes], chunk: PendingChunk | None) -> bool:
        send = self.socket.send
        try:
            send(client, _MORE)
        except zmq.Again:
            return False
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            self._on_gone(client)
        else:
            if chunk and chunk.charge > _LARGE and sum(map(len, frames)) > _LARGE:
                parts = [zmq.Frame(frame, track=True, copy=False) for frame in frames]
                self.socket.send_multipart(parts, _NOW, copy=False)
                self._leaving.append((zmq.MessageTracker(*parts), chunk, time.monotonic()))
                return True
            for frame in frames[:-1]:
                send(frame, _MORE)
            send(frames[-1], _NOW)
        if chunk:
            self._on_sent(chunk)
        return True
