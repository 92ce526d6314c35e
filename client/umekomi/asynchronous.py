"""The asyncio client. All of its calls share one connection."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterable
from typing import Any, Concatenate

import numpy as np

from umekomi import methods
from umekomi.calls import Answer, Call, Results
from umekomi.transport.connection import TICK_SECONDS, Connection, RemoteServer
from umekomi.transport.running_call import RunningCall
from umekomi_shared.addresses import Address
from umekomi_shared.errors import UnreachableError
from umekomi_shared.model_names import requested_model


def _awaitable[**P, T](
    make_call: Callable[P, Call[T]],
) -> Callable[Concatenate[AsyncBertClient, P], Coroutine[Any, Any, T]]:
    async def method(self: AsyncBertClient, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self.run(make_call(*args, **kwargs))

    return methods.documented_as(make_call, method)


class AsyncBertClient:
    """`BertClient` for asyncio, with the same arguments and methods. It serves one event loop at a time."""

    encode = _awaitable(methods.encode)
    encode_words = _awaitable(methods.encode_words)
    encode_chunks = _awaitable(methods.encode_chunks)
    encode_sparse = _awaitable(methods.encode_sparse)
    tokenize = _awaitable(methods.tokenize)
    similarity = _awaitable(methods.similarity)
    classify = _awaitable(methods.classify)
    tag = _awaitable(methods.tag)
    rerank = _awaitable(methods.rerank)
    neighbors = _awaitable(methods.neighbors)
    status = _awaitable(methods.status)
    models = _awaitable(methods.models)

    def __init__(
        self,
        address: str | None = None,
        *,
        model: str | None = None,
        connect_timeout: float = 4,
        reconnect_timeout: float = 60,
    ) -> None:
        self._server = RemoteServer(Address.parse(address), connect_timeout, reconnect_timeout, requested_model(model))
        self._name = os.urandom(8).hex()
        self._driver: _EventLoopDriver | None = None

    async def stream(self, texts: Iterable[Any], **options: Any) -> AsyncIterator[np.ndarray]:
        """The array of each text of any iterable, in order and in constant memory. The options are `encode`'s."""
        call = methods.stream(texts, **options)
        with Results(call) as results:
            async with contextlib.aclosing(self.answers(call)) as answers:
                async for answer in answers:
                    for row in results.read(answer):
                        yield row

    async def run[T](self, call: Call[T]) -> T:
        with Results(call) as results:
            async with contextlib.aclosing(self.answers(call)) as answers:
                async for answer in answers:
                    results.keep(answer)
            return results.finish()

    async def close(self) -> None:
        if self._driver:
            self._driver.close()
            self._driver = None

    async def __aenter__(self) -> AsyncBertClient:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def answers(self, call: Call[Any]) -> AsyncGenerator[Answer]:
        """The answer to each of the call's chunks, in order and not yet read."""
        loop = asyncio.get_running_loop()
        if self._driver is None or self._driver.loop is not loop or not self._driver.connection.is_usable:
            self._driver = _EventLoopDriver(Connection(self._server), loop)
        driver, woken = self._driver, asyncio.Event()
        with RunningCall(driver.connection, call, self._name, woken.set) as running:
            while not running.done:
                if not driver.connection.is_usable:
                    raise UnreachableError("the client was closed, or the process forked, during the call")
                woken.clear()
                if answer := running.step():
                    yield answer
                elif not running.done:
                    await driver.wait(woken)


class _EventLoopDriver:
    """Reads and maintains a connection from the event loop, for as long as some call is waiting."""

    def __init__(self, connection: Connection, loop: asyncio.AbstractEventLoop) -> None:
        self.connection, self.loop = connection, loop
        self._waiting: set[asyncio.Event] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._watched: int | None = None
        self._interval = TICK_SECONDS

    async def wait(self, woken: asyncio.Event) -> None:
        if self._timer is None:
            self._watch()
        self._waiting.add(woken)
        try:
            self.connection.receive()  # ZeroMQ signals new replies only once, and a send can use up that signal.
            await woken.wait()
        finally:
            self._waiting.discard(woken)

    def close(self) -> None:
        self._unwatch()
        self.connection.close()
        for woken in self._waiting:
            woken.set()

    def _tick(self) -> None:
        self._unwatch()  # `maintain` may replace the socket.
        if self._waiting:
            self.connection.receive()
            if self.connection.needs_maintenance:
                self.connection.maintain()
            self._watch()
            self.connection.receive()
            for woken in self._waiting:  # Each call looks at its own timeout.
                woken.set()

    def _watch(self) -> None:
        try:
            self.loop.add_reader(self.connection.socket.fileno(), self.connection.receive)
            self._watched = self.connection.socket.fileno()
        except NotImplementedError:  # Windows' default loop can't watch a descriptor.
            self._interval = 0.001
        self._timer = self.loop.call_later(self._interval, self._tick)

    def _unwatch(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._watched is not None:
            self.loop.remove_reader(self._watched)
        self._timer = self._watched = None
