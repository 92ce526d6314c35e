"""The connections of a blocking client, which its threads share.

A connection takes up to nine file descriptors, and macOS gives a process 256. So a call has a connection to itself
only while few are in use. There is no background thread: of the threads that wait on one connection, one listens to
the socket and wakes each of the others when its reply has come.
"""

from __future__ import annotations

import contextlib
import os
import queue
import socket
import threading
import time

import zmq

from umekomi.transport.connection import TICK, Connection, PendingRequest, RemoteServer, out_of_files


def _connection_limit() -> int:
    """Sharing a connection is slower, so there are as many as fit in about a quarter of the descriptors."""
    descriptors = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 256
    return min(max(descriptors // 32, 2), 128)


class Waiter:
    """One call's means of sleeping until one of its requests is answered."""

    def __init__(self) -> None:
        self.has_reply = False
        self.bell: queue.SimpleQueue[None] | None = None  # while it sleeps and another thread listens
        self.alarm: socket.socket | None = None  # while it listens

    def wake(self) -> None:
        self.has_reply = True
        self.rouse()

    def rouse(self) -> None:
        bell, alarm, self.bell, self.alarm = self.bell, self.alarm, None, None
        if bell:
            bell.put(None)
        if alarm:
            alarm.send(b"!")


class SharedConnection(Connection):
    """Once it is closed, or in the child of a fork, it does nothing, and its calls must move to another."""

    def __init__(self, server: RemoteServer) -> None:
        self.users: set[Waiter] = set()
        # The garbage collector may end a stream, and so cancel, in a thread that holds the lock or is receiving.
        self._lock, self._is_receiving = threading.RLock(), False
        self._listener: Waiter | None = None
        self._sleepers: list[Waiter] = []
        self._alarm: tuple[socket.socket, ...] = ()
        super().__init__(server)
        try:
            self._alarm = socket.socketpair()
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
        """Until the waiter has news, or for one TICK."""
        deadline = time.monotonic() + TICK
        try:
            while not waiter.has_reply and self.is_usable and (seconds := deadline - time.monotonic()) > 0:
                self._wait_once(waiter, seconds)
            with self._lock:
                if self._sleepers and not self._listener:
                    self._sleepers[0].rouse()  # to listen in this one's place
        except BaseException:
            self.close()  # Ctrl-C may have left the connection with a listener that no longer listens.
            raise

    def close(self) -> None:
        if self.pid == os.getpid():
            with self._lock:
                for waiter in filter(None, [self._listener, *self._sleepers]):
                    waiter.rouse()
                super().close()
        for end in self._alarm:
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
                bell = waiter.bell = queue.SimpleQueue()
                self._sleepers.append(waiter)
            else:
                bell, self._listener, waiter.alarm = None, waiter, self._alarm[1]
                watched = [(self.socket.fileno(), zmq.POLLIN), (self._alarm[0].fileno(), zmq.POLLIN)]
        # A descriptor is no longer valid if another thread has just closed the connection.
        with contextlib.suppress(queue.Empty, zmq.ZMQError):
            bell.get(timeout=seconds) if bell else zmq.zmq_poll(watched, int(seconds * 1000) + 1)
        with self._lock:
            if bell:
                self._sleepers.remove(waiter)
            else:
                self._listener = None
                if not waiter.alarm and self.is_open:
                    self._alarm[0].recv(1)
            waiter.bell = waiter.alarm = None

    def _receive_for_listener(self) -> None:
        """ZeroMQ signals its descriptor on changes only, and a send can swallow the one that the listener awaits."""
        if self._listener:
            self.receive()


class Pool:
    """It belongs to one process."""

    def __init__(self, server: RemoteServer) -> None:
        self._server, self._lock = server, threading.RLock()
        self._limit = _connection_limit()
        self.connections: list[SharedConnection] = []

    def join(self, waiter: Waiter) -> SharedConnection:
        """The least used connection. The waiter is among its users until the caller removes it."""
        with self._lock:
            chosen = next((one for one in self.connections if not one.users and one.is_open), None)
            if chosen is None:
                self.connections = [one for one in self.connections if one.is_open]
                if len(self.connections) < self._limit:
                    self.connections.append(SharedConnection(self._server))
                chosen = min(self.connections, key=lambda one: len(one.users))
            chosen.users.add(waiter)
            return chosen

    def close_idle(self) -> None:
        with self._lock:
            for connection in self.connections:
                if not connection.users:
                    connection.close()
