"""What the gateways have in common: the server's models and users, and whose turn it is."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import hashlib
import sys
import weakref
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NamedTuple

from umekomi import AsyncBertClient, UmekomiError
from umekomi_server.gateways.job import LARGE_BODY_BYTES, Job
from umekomi_server.gateways.memory import Holding, Memory
from umekomi_server.logs import log_failed_request
from umekomi_server.processes.channel import Channel
from umekomi_server.processes.messages import (
    HEARTBEAT_SECONDS,
    Directory,
    GatewayReady,
    GatewaySetup,
    Heartbeat,
    HttpUser,
    RequestFailed,
    Route,
    RouteReleased,
)
from umekomi_server.serving.pending import ANONYMOUS
from umekomi_server.settings import ServerSettings

MAX_HTTP_CONNECTIONS = 2048
_RUNNING_PER_USER = 4
_SMALL_BODY_BYTES = 4096
ANYONE = HttpUser(ANONYMOUS, "", b"")  # the user of a server that has no keys


class Caller(NamedTuple):
    user: HttpUser
    name: str  # With no keys each name has its own share. With keys, a user's names only take turns.


class Gateway:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        setup: GatewaySetup = channel.receive()
        self.settings = ServerSettings(**setup.settings)
        self.earlier_ports, self._caller_prefix = setup.earlier_ports, setup.caller_prefix
        # A connection carries one reply at a time, and one long text's may be hundreds of megabytes.
        self._for_status, self._for_small, self._for_large = (
            AsyncBertClient(setup.address, connect_timeout=60) for _ in range(3)
        )
        self.routes: dict[str, Route] = {}  # by name. There are none until the server has started.
        self._users: dict[bytes, HttpUser] = {}
        self._holds: Counter[Route] = Counter()  # one for each request that uses a route, and one while it is served
        self._has_routes = asyncio.Event()
        self.memory = Memory(self.settings.max_queued_bytes)
        self._turns: weakref.WeakValueDictionary[tuple[str, bool], asyncio.Semaphore] = weakref.WeakValueDictionary()

    def report_ready(self, ports: list[int], stop: Callable[[], Any]) -> None:
        """`stop` is called when the front process sends `Stop`."""
        # Threads that work on large requests must give way to the loop soon, and so must the garbage collector.
        sys.setswitchinterval(0.001)
        gc.freeze()
        gc.set_threshold(20_000, 10, 1000)
        self._channel.send_ready(GatewayReady(ports))

        def read_messages() -> None:
            while self._channel.has_message():
                message = self._channel.receive()
                self._follow(message) if isinstance(message, Directory) else stop()

        def beat() -> None:
            self._channel.send(Heartbeat())
            loop.call_later(HEARTBEAT_SECONDS, beat)

        loop = asyncio.get_running_loop()
        loop.add_reader(self._channel.socket, read_messages)
        read_messages()
        beat()

    async def started(self) -> None:
        """Wait until the server's models are ready, and its users known."""
        await self._has_routes.wait()

    @property
    def default_route(self) -> Route:
        return next(iter(self.routes.values()))

    def user_of(self, bearer_key: str) -> HttpUser | None:
        """The time that it takes to look up a digest, unlike that to compare keys, tells nothing of a key."""
        return self._users.get(hashlib.sha256(bearer_key.encode()).digest())

    @contextlib.contextmanager
    def holding(self, route: Route) -> Iterator[Route]:
        """The model stays loaded within the block, whatever a reload does."""
        self._holds[route] += 1
        try:
            yield route
        finally:
            self._release(route)

    def _follow(self, directory: Directory) -> None:
        self._holds.update(directory.routes)
        for route in self.routes.values():
            self._release(route)
        self.routes = {route.name: route for route in directory.routes}
        self._users = {user.bearer_digest: user for user in directory.users}
        if self.routes:
            self._has_routes.set()

    def _release(self, route: Route) -> None:
        self._holds[route] -= 1
        if not self._holds[route]:
            del self._holds[route]
            self._channel.send(RouteReleased(route.deployment_id))

    def record_failure(self, error: UmekomiError, user: HttpUser, model: str, interface: str) -> None:
        log_failed_request(error, user.name, model, interface)
        self._channel.send(RequestFailed(user.name, model))

    async def status(self, model: Any = None, timeout: float | None = 5) -> dict[str, Any]:
        return await self._for_status.status(timeout=timeout, model=model)

    @contextlib.asynccontextmanager
    async def job(self, route: Route, caller: Caller, holding: Holding, body_bytes: int) -> AsyncIterator[Job]:
        """Only a few of one user's requests of a size run at once, so that the first are finished first."""
        name = f"{self._caller_prefix}{caller.user.key_id} {caller.name[:100]}"
        client = self._for_small if body_bytes <= _SMALL_BODY_BYTES else self._for_large
        hold = functools.partial(self.memory.grow, holding)
        job = Job(client, route, name, hold, body_bytes, self.settings.max_message_bytes)
        # The request that is over the memory's capacity must not wait, as those that are running may wait for it.
        if body_bytes <= _SMALL_BODY_BYTES or self.memory.unlimited is holding:
            yield job
        else:
            key = caller.user.key_id or caller.name, body_bytes > LARGE_BODY_BYTES
            async with self._turns.setdefault(key, asyncio.Semaphore(_RUNNING_PER_USER)):
                yield job
