"""msgpack messages between a process and its child, over a socket pair.

A pair has no address for another user to reach and no file to leave behind, and shows at once when a side dies.
"""

from __future__ import annotations

import contextlib
import select
import socket
import time
from collections import deque
from typing import Any

import msgpack

from umekomi_server.processes.machine import release_free_memory
from umekomi_shared.errors import UmekomiError

# What a child says, as (kind, content).
DEVICES, READY, FAILED, AT, DONE = range(5)
_READ_BYTES = 1 << 20
_IDLE_SECONDS = 1
WATCH_SECONDS = 0.002


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self.is_serving = False
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._packer, self._unpacker = _packer(), _unpacker()
        self._poll = select.poll()  # `select` can't take a descriptor over 1,023, and a busy front hands those on.
        self._poll.register(end, select.POLLIN)
        self._fed = self._whole = 0
        self._inbox: deque[Any] = deque()
        self._unsent: deque[memoryview] = deque()

    def send(self, message: Any) -> None:
        """For a child, which may wait."""
        self.socket.sendall(self._pack(message))

    def say_ready(self, facts: dict[str, Any]) -> None:
        self.send((READY, facts))
        self.is_serving = True

    def say_done(self, results: list[Any], restarts: int = 0) -> None:
        """The result or the error of each task of a batch."""
        errors = [(at, result.pack()) for at, result in enumerate(results) if isinstance(result, UmekomiError)]
        for at, _ in errors:
            results[at] = None
        self.send((DONE, (results, errors, restarts)))

    def receive(self, watchful: bool = False) -> Any:
        """`watchful` looks for a moment before it sleeps, as waking takes longer than a small request does."""
        until = time.monotonic() + WATCH_SECONDS
        while watchful and not self.has_message() and time.monotonic() < until:
            pass
        if self.is_serving and not self.has_message(within=_IDLE_SECONDS):
            release_free_memory()
        while not self._inbox:
            self._inbox.extend(self.read())
        return self._inbox.popleft()

    def has_message(self, within: float = 0) -> bool:
        if not self._inbox and self._poll.poll(1000 * within):
            self._inbox.extend(self.read())
        return bool(self._inbox)

    def post(self, message: Any) -> bool:
        """For the front, which may not wait. False means that `flush` must be called when the socket has room."""
        self._unsent.append(memoryview(self._pack(message)))
        return self.flush()

    def flush(self) -> bool:
        try:
            while self._unsent:
                self._unsent[0] = self._unsent[0][self.socket.send(self._unsent[0]) :]
                if not self._unsent[0]:
                    self._unsent.popleft()
        except ConnectionError:
            self._unsent.clear()  # `read` will tell.
        except BlockingIOError:
            return False
        return True

    def read(self) -> list[Any]:
        """The messages that one read completes. EOFError means that the other side is gone."""
        count = 0
        with contextlib.suppress(ConnectionError):
            count = self.socket.recv_into(self._buffer)
        if not count:
            raise EOFError
        self._unpacker.feed(self._buffer[:count])
        self._fed += count
        messages = []
        for message in self._unpacker:
            messages.append(message)
            self._whole = self._unpacker.tell()
        if self._fed > 64 * _READ_BYTES and self._whole == self._fed:
            # Its buffer never shrinks, and would keep the size of the largest message for months.
            self._unpacker, self._fed, self._whole = _unpacker(), 0, 0
        return messages

    def _pack(self, message: Any) -> bytes:
        packed = self._packer.pack(message)
        if len(packed) > 16 * _READ_BYTES:
            self._packer = _packer()
        return packed


def _packer() -> msgpack.Packer:
    return msgpack.Packer(unicode_errors="surrogateescape")  # for a path that is not in UTF-8


def _unpacker() -> msgpack.Unpacker:
    return msgpack.Unpacker(max_buffer_size=0, use_list=False, unicode_errors="surrogateescape")
