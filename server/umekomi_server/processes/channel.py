"""A channel carries messages between a process and one of its children, over a socket pair.

A socket pair has no address that another user could reach, leaves no file behind, and shows at once when one side dies.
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
from umekomi_server.processes.messages import Message, from_wire, to_wire

BUSY_POLL_SECONDS = 0.002
# A worker that has waited this long gives its free memory back to the system. Taking it again can cost 0.1 s.
_IDLE_SECONDS = 30
_READ_BYTES = 1 << 20
# msgpack's buffers never shrink. They are replaced after this much data, or they would keep the size of the largest
# message for months.
_NEW_PACKER_AFTER, _NEW_UNPACKER_AFTER = 16 << 20, 64 << 20


class Channel:
    """A child uses `send` and `receive`, which block. The front process uses `post`, `flush` and `read`."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self.has_sent_ready = False
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._packer, self._unpacker = _new_packer(), _new_unpacker()
        self._bytes_fed = self._bytes_unpacked = 0
        # `select.select` fails on a descriptor over 1,023, which a child of a busy front process can be given.
        self._poll = select.poll()
        self._poll.register(end, select.POLLIN)
        self._inbox: deque[Message] = deque()
        self._unsent: deque[memoryview] = deque()

    def send(self, message: Message) -> None:
        self.socket.sendall(self._pack(message))

    def send_ready(self, message: Message) -> None:
        release_free_memory()
        self.send(message)
        self.has_sent_ready = True

    def receive(self, busy_polls: bool = False) -> Any:
        """Wait for the next message. With `busy_polls`, keep looking for a moment before going to sleep."""
        until = time.monotonic() + BUSY_POLL_SECONDS
        while busy_polls and not self.has_message() and time.monotonic() < until:
            pass
        if self.has_sent_ready and not self.has_message(within=_IDLE_SECONDS):
            release_free_memory()
        while not self._inbox:
            self._inbox.extend(self.read())
        return self._inbox.popleft()

    def has_message(self, within: float = 0) -> bool:
        if not self._inbox and self._poll.poll(1000 * within):
            self._inbox.extend(self.read())
        return bool(self._inbox)

    def post(self, message: Message) -> bool:
        """Send without blocking. False means that some is left, and `flush` must be called when the socket has room."""
        self._unsent.append(memoryview(self._pack(message)))
        return self.flush()

    def flush(self) -> bool:
        try:
            while self._unsent:
                self._unsent[0] = self._unsent[0][self.socket.send(self._unsent[0]) :]
                if not self._unsent[0]:
                    self._unsent.popleft()
        except ConnectionError:
            self._unsent.clear()  # The other side is gone, and the next `read` will report that.
        except BlockingIOError:
            return False
        return True

    def read(self) -> list[Message]:
        """Read from the socket once, and return the messages that are now whole. EOFError: the other side is gone."""
        count = 0
        with contextlib.suppress(ConnectionError):
            count = self.socket.recv_into(self._buffer)
        if not count:
            raise EOFError
        self._unpacker.feed(self._buffer[:count])
        self._bytes_fed += count
        messages = []
        for unpacked in self._unpacker:
            messages.append(from_wire(unpacked))
            self._bytes_unpacked = self._unpacker.tell()
        if self._bytes_unpacked == self._bytes_fed > _NEW_UNPACKER_AFTER:
            self._unpacker, self._bytes_fed, self._bytes_unpacked = _new_unpacker(), 0, 0
        return messages

    def _pack(self, message: Message) -> bytes:
        packed = self._packer.pack(to_wire(message))
        if len(packed) > _NEW_PACKER_AFTER:
            self._packer = _new_packer()
        return packed


def _new_packer() -> msgpack.Packer:
    return msgpack.Packer(unicode_errors="surrogateescape")  # for a path that is not in UTF-8


def _new_unpacker() -> msgpack.Unpacker:
    return msgpack.Unpacker(max_buffer_size=0, use_list=False, unicode_errors="surrogateescape")
