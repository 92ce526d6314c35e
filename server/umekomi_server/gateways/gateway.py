"""What the gateways have in common: running a call for one of their users, within the server's limits."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
import weakref
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from umekomi import AsyncBertClient, InputError, LimitError, UmekomiError
from umekomi.calls import Answer, Call
from umekomi_server.logs import log_failed_request
from umekomi_server.outputs.plan import check_reply_size
from umekomi_server.processes.channel import Channel
from umekomi_server.processes.messages import (
    Directory,
    GatewayReady,
    GatewaySetup,
    HttpUser,
    RequestFailed,
    Route,
    RouteReleased,
)
from umekomi_server.serving.pending import ANONYMOUS
from umekomi_server.settings import ServerSettings
from umekomi_shared.model_names import requested_model, unknown_model
from umekomi_shared.texts import TOO_DEEP

T = TypeVar("T")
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
        self.client = AsyncBertClient(setup.address, connect_timeout=60)
        self.routes: dict[str, Route] = {}  # by name. There are none until the server has started.
        self._users: dict[bytes, HttpUser] = {}
        self._holds: Counter[Route] = Counter()  # one for each request that uses a route, and one while it is served
        self._has_routes = asyncio.Event()
        self._large_requests = asyncio.Semaphore(16)
        self._large_requests_by_user: weakref.WeakValueDictionary[str, asyncio.Semaphore] = (
            weakref.WeakValueDictionary()
        )

    def report_ready(self, ports: list[int], stop: Callable[[], Any]) -> None:
        """`stop` is called when the front process sends `Stop`."""
        self._channel.send_ready(GatewayReady(ports))

        def read_messages() -> None:
            while self._channel.has_message():
                message = self._channel.receive()
                self._follow(message) if isinstance(message, Directory) else stop()

        asyncio.get_running_loop().add_reader(self._channel.socket, read_messages)
        read_messages()

    async def started(self) -> None:
        """Wait until the server's models are ready, and its users known."""
        await self._has_routes.wait()

    def user_of(self, bearer_key: str) -> HttpUser | None:
        """The time that it takes to look up a digest, unlike that to compare keys, tells nothing of a key."""
        return self._users.get(hashlib.sha256(bearer_key.encode()).digest())

    @contextlib.contextmanager
    def holding(self, model: Any) -> Iterator[Route]:
        """The model that is served under this name now. It stays loaded within the block, whatever a reload does."""
        name = requested_model(model) or next(iter(self.routes))
        if (route := self.routes.get(name)) is None:
            raise unknown_model(name, self.routes)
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
        return await self.client.status(timeout=timeout, model=model)

    async def run(self, call: Call[T], route: Route, caller: Caller) -> T:
        call.caller, call.model = f"{self._caller_prefix}{caller.user.key_id} {caller.name[:100]}", route.deployment_id
        assert isinstance(call.texts, list)
        count, read, size = len(call.texts), call.read, 0

        def within_limit(answer: Answer) -> Any:
            nonlocal size
            answer_bytes = sum(map(len, answer.frames)) + len(answer.reply.body)
            size += answer_bytes
            has_fixed_size_rows = not answer.reply.body  # Then the first answer shows the size of the whole reply.
            check_reply_size(
                answer_bytes // (answer.text_count or 1) * count if has_fixed_size_rows else size,
                route.max_reply_bytes,
                None,
            )
            return read(answer)

        call.read = within_limit
        return await self.client.run(call)

    @contextlib.asynccontextmanager
    async def take_turn(self, caller: Caller, body_bytes: int) -> AsyncIterator[None]:
        """A gateway holds each whole reply in memory. So only a few large requests run at once, and fewer per user."""
        if body_bytes <= _SMALL_BODY_BYTES:
            yield
        else:
            user = caller.user.key_id or caller.name
            async with self._large_requests_by_user.setdefault(user, asyncio.Semaphore(4)), self._large_requests:
                yield


def read_json(body: bytes) -> Any:
    try:
        return json.loads(body)
    except RecursionError:
        raise LimitError(f"the JSON is {TOO_DEEP}") from None
    except ValueError as error:
        raise InputError(f"the body is not JSON in UTF-8: {error}") from None
