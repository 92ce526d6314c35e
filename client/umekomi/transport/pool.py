"""The connections of a blocking client, which its threads share.

A connection takes up to nine file descriptors, and macOS gives a process 256. So when there are too many threads,
some share a connection. There is no background thread. Of the threads that wait on one connection, one is the listener:
it polls the socket, and wakes each of the others, the sleepers, when its reply has come.
"""

from __future__ import annotations

import contextlib
import os
import queue
import socket
import threading
import time

import zmq

from umekomi.transport.connection import TICK_SECONDS, Connection, PendingRequest, RemoteServer, out_of_files


def _connection_limit() -> int:
    """Sharing a connection is slower, so there are as many as fit in about a quarter of the descriptors."""
    descriptors = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 256
    return min(max(descriptors // 32, 2), 128)


class Waiter:
    """Lets one call sleep until one of its requests is answered."""

    def __init__(self) -> None:
        self.has_reply = False
        self.wake_queue: queue.SimpleQueue[None] | None = None  # set while it is a sleeper
        self.wake_socket: socket.socket | None = None  # set while it is the listener

    def wake(self) -> None:
        self.has_reply = True
        self.interrupt_sleep()

    def interrupt_sleep(self) -> None:
        wake_queue, wake_socket, self.wake_queue, self.wake_socket = self.wake_queue, self.wake_socket, None, None
        if wake_queue:
            wake_queue.put(None)
        if wake_socket:
            wake_socket.send(b"!")


class SharedConnection(Connection):
    """Once it is closed, or in the child of a fork, it does nothing, and its calls must move to another."""

    def __init__(self, server: RemoteServer) -> None:
        self.waiters: set[Waiter] = set()
        # The lock is re-entrant, because the garbage collector may close a stream, and so call `cancel`, at any point.
        self._lock, self._is_receiving = threading.RLock(), False
        self._listener: Waiter | None = None
        self._sleepers: list[Waiter] = []
        self._wake_sockets: tuple[socket.socket, ...] = ()
        super().__init__(server)
        try:
            self._wake_sockets = socket.socketpair()
        except OSError:
            self.close()
            raise out_of_files() from None

    def submit(self, pending: PendingRequest) -> None:
        if self.pid == os.getpid():
            with self._lock:
                if self.is_open:
                    super().submit(pending)
                    self._receive_for_listener()

    def cancel(self, requests: list[PendingRequest]) -> None:
        if self.pid == os.getpid():
            with self._lock:
                super().cancel(requests)
                self._receive_for_listener()

    def receive(self) -> None:
        if self.pid == os.getpid():
            with self._lock:
                if not self.is_open or self._is_receiving:
                    return
                try:
                    self._is_receiving = True
                    super().receive()
                except BaseException:
                    self.close()  # Ctrl-C may have come between two frames of a reply.
                    raise
                finally:
                    self._is_receiving = False

    def wait(self, waiter: Waiter) -> None:
        """Wait until the waiter has a reply, or for one tick."""
        deadline = time.monotonic() + TICK_SECONDS
        try:
            while not waiter.has_reply and self.is_usable and (seconds := deadline - time.monotonic()) > 0:
                self._wait_once(waiter, seconds)
            with self._lock:
                if self._sleepers and not self._listener:
                    self._sleepers[0].interrupt_sleep()  # It becomes the listener.
        except BaseException:
            self.close()  # Ctrl-C may have left the connection with a listener that no longer listens.
            raise

    def close(self) -> None:
        if self.pid == os.getpid():
            with self._lock:
                for waiter in filter(None, [self._listener, *self._sleepers]):
                    waiter.interrupt_sleep()
                super().close()
        for end in self._wake_sockets:
            end.close()

    def _wait_once(self, waiter: Waiter, seconds: float) -> None:
        with self._lock:
            if not self._listener and self.is_open:
                self.receive()
                if self.needs_maintenance:
                    self.maintain()
                    self.receive()
            if waiter.has_reply or not self.is_open:
                return
            if self._listener:
                wake_queue = waiter.wake_queue = queue.SimpleQueue()
                self._sleepers.append(waiter)
            else:
                wake_queue, self._listener, waiter.wake_socket = None, waiter, self._wake_sockets[1]
                watched = [(self.socket.fileno(), zmq.POLLIN), (self._wake_sockets[0].fileno(), zmq.POLLIN)]
        # A descriptor is no longer valid if another thread has just closed the connection.
        with contextlib.suppress(queue.Empty, zmq.ZMQError):
            wake_queue.get(timeout=seconds) if wake_queue else zmq.zmq_poll(watched, int(seconds * 1000) + 1)
        with self._lock:
            if wake_queue:
                self._sleepers.remove(waiter)
            else:
                self._listener = None
                if not waiter.wake_socket and self.is_open:
                    self._wake_sockets[0].recv(1)
            waiter.wake_queue = waiter.wake_socket = None

    def _receive_for_listener(self) -> None:
        """ZeroMQ signals its descriptor only once for new replies, and a send can use up that signal."""
        if self._listener:
            self.receive()


class Pool:
    """The connections of one client in one process."""

    def __init__(self, server: RemoteServer) -> None:
        self._server, self._lock = server, threading.RLock()
        self._limit = _connection_limit()
        self.connections: list[SharedConnection] = []

    def join(self, waiter: Waiter) -> SharedConnection:
        """Return the least used connection. The waiter is among its waiters until the caller removes it."""
        with self._lock:
            chosen = next((one for one in self.connections if not one.waiters and one.is_open), None)
            if chosen is None:
                self.connections = [one for one in self.connections if one.is_open]
                if len(self.connections) < self._limit:
                    self.connections.append(SharedConnection(self._server))
                chosen = min(self.connections, key=lambda one: len(one.waiters))
            chosen.waiters.add(waiter)
            return chosen

    def close_idle(self) -> None:
        with self._lock:
            for connection in self.connections:
                if not connection.waiters:
                    connection.close()
