"""The one ZeroMQ socket that all clients connect to."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterator
from typing import Any

import zmq

from umekomi_server.serving.access import Authenticator
from umekomi_server.serving.users import Users
from umekomi_server.settings import ServerSettings
from umekomi_shared.errors import SetupError

# pyzmq's enums cost a microsecond at each use, so these are plain ints.
_NOBLOCK, _EVENTS, _POLLIN = int(zmq.NOBLOCK), int(zmq.EVENTS), int(zmq.POLLIN)


class ClientSocket:
    def __init__(self, settings: ServerSettings, users: Users | None) -> None:
        self.router = router = zmq.Context().socket(zmq.ROUTER)
        router.router_mandatory = True  # Otherwise ZeroMQ silently drops a reply that it can't send.
        router.sndhwm = router.rcvhwm = 64
        router.maxmsgsize = settings.max_message_bytes + 1024  # Encryption makes a message a little larger.
        router.backlog = 1024
        router.tcp_keepalive, router.tcp_keepalive_idle = 1, 60
        self.authenticator = Authenticator(router, users) if users else None
        try:
            self.port = listen(router, settings.host, settings.port)
        except SetupError:
            self.close()
            raise

    @property
    def has_input(self) -> bool:
        return bool(self.router.get(_EVENTS) & _POLLIN)  # type: ignore[operator]

    def receive(self, max_messages: int) -> Iterator[tuple[bytes, str, bytes]]:
        """Yield the client, the id of its key if it has one, and the frame of each waiting message.

        A request is one frame. A message of several is yielded as an empty frame, which is then refused as malformed.
        """
        receive = self.router.recv
        # Reading until there is no more is cheaper than asking `has_input` before each message.
        with contextlib.suppress(zmq.Again):
            for _ in range(max_messages if self.has_input else 0):
                client_id, frame = receive(_NOBLOCK), receive(copy=False)
                while frame.more and receive(copy=False).more:
                    pass
                key_id: Any = frame.get("User-Id") if self.authenticator else ""
                yield client_id, key_id, b"" if frame.more else frame.bytes

    def close(self) -> None:
        if self.authenticator:
            self.authenticator.close()
        self.router.context.destroy(linger=2000)


def listen(listener: zmq.Socket[Any], host: str, port: int) -> int:
    """Bind the socket, and return its port. Port 0 takes a free one."""
    try:
        address = str(socket.getaddrinfo(host, None, socket.AF_INET6 if ":" in host else socket.AF_INET)[0][4][0])
        listener.ipv6 = ":" in address
        listener.bind(f"tcp://{f'[{address}]' if listener.ipv6 else address}:{port or '*'}")
    except (OSError, zmq.ZMQError) as error:
        raise SetupError(f"can't listen on {host}:{port}: {error.strerror}") from None
    return int(listener.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
