"""What the gateways share: running a call for one of their users, within the server's limits."""

from __future__ import annotations

import asyncio
import contextlib
import json
import weakref
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from umekomi import AsyncBertClient, InputError, LimitError
from umekomi.calls import Answer, Call
from umekomi_server.outputs.plan import check_reply_size
from umekomi_server.processes.channel import Channel
from umekomi_server.processes.child import receive_setup
from umekomi_server.settings import Settings
from umekomi_shared.texts import TOO_DEEP

T = TypeVar("T")
_SMALL_BODY = 4096


class Gateway:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.settings: Settings
        self.settings, address, self.bearer_key, self._prefix, self.earlier_ports = receive_setup(channel)
        self.client = AsyncBertClient(address, connect_timeout=60)
        self._large = asyncio.Semaphore(16)
        self._large_of: weakref.WeakValueDictionary[str, asyncio.Semaphore] = weakref.WeakValueDictionary()

    def on_stop(self, stop: Callable[[], Any]) -> None:
        loop = asyncio.get_running_loop()

        def heard() -> None:
            loop.remove_reader(self.channel.socket)
            stop()

        loop.add_reader(self.channel.socket, heard)

    async def run(self, call: Call[T], user: str) -> T:
        call.caller = self._prefix + user[:100]
        assert isinstance(call.texts, list)
        count, read, size = len(call.texts), call.read, 0

        def within_limit(answer: Answer) -> Any:
            nonlocal size
            own = sum(map(len, answer.frames)) + len(answer.reply.body)
            size += own
            is_even = not answer.reply.body  # Then every text adds as much, and the whole is known at once.
            check_reply_size(
                own // (answer.texts or 1) * count if is_even else size, self.settings.max_reply_bytes, None
            )
            return read(answer)

        call.read = within_limit
        return await self.client.run(call)

    @contextlib.asynccontextmanager
    async def turn(self, user: str, body_bytes: int) -> AsyncIterator[None]:
        """A gateway holds each reply whole, so only a few large requests run at once, and fewer for one user."""
        if body_bytes <= _SMALL_BODY:
            yield
        else:
            async with self._large_of.setdefault(user, asyncio.Semaphore(4)), self._large:
                yield


def read_json(body: bytes) -> Any:
    try:
        return json.loads(body)
    except RecursionError:
        raise LimitError(f"the JSON is {TOO_DEEP}") from None
    except ValueError as error:
        raise InputError(f"the body is not JSON in UTF-8: {error}") from None
