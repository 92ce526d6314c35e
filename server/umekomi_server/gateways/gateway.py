"""What the gateways have in common: running a call for one of their users, within the server's limits."""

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
from umekomi_server.processes.messages import GatewayReady, GatewaySetup
from umekomi_server.settings import Settings
from umekomi_shared.texts import TOO_DEEP

T = TypeVar("T")
_SMALL_BODY_BYTES = 4096


class Gateway:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        setup: GatewaySetup = channel.receive()
        self.settings, self.bearer_key = Settings(**setup.settings), setup.bearer_key
        self.earlier_ports, self._caller_prefix = setup.earlier_ports, setup.caller_prefix
        self.client = AsyncBertClient(setup.address, connect_timeout=60)
        self._large_requests = asyncio.Semaphore(16)
        self._large_requests_by_user: weakref.WeakValueDictionary[str, asyncio.Semaphore] = (
            weakref.WeakValueDictionary()
        )

    def report_ready(self, ports: list[int], stop: Callable[[], Any]) -> None:
        """`stop` is called when the front process sends `Stop`, which is the only other message that it sends."""
        self._channel.send_ready(GatewayReady(ports))
        loop = asyncio.get_running_loop()

        def on_message() -> None:
            loop.remove_reader(self._channel.socket)
            stop()

        loop.add_reader(self._channel.socket, on_message)

    async def status(self, timeout: float = 5) -> dict[str, Any]:
        return await self.client.status(timeout=timeout)

    async def run(self, call: Call[T], user: str) -> T:
        call.caller = self._caller_prefix + user[:100]
        assert isinstance(call.texts, list)
        count, read, size = len(call.texts), call.read, 0

        def within_limit(answer: Answer) -> Any:
            nonlocal size
            answer_bytes = sum(map(len, answer.frames)) + len(answer.reply.body)
            size += answer_bytes
            has_fixed_size_rows = not answer.reply.body  # Then the first answer shows the size of the whole reply.
            check_reply_size(
                answer_bytes // (answer.text_count or 1) * count if has_fixed_size_rows else size,
                self.settings.max_reply_bytes,
                None,
            )
            return read(answer)

        call.read = within_limit
        return await self.client.run(call)

    @contextlib.asynccontextmanager
    async def take_turn(self, user: str, body_bytes: int) -> AsyncIterator[None]:
        """A gateway holds each whole reply in memory. So only a few large requests run at once, and fewer per user."""
        if body_bytes <= _SMALL_BODY_BYTES:
            yield
        else:
            async with self._large_requests_by_user.setdefault(user, asyncio.Semaphore(4)), self._large_requests:
                yield


def read_json(body: bytes) -> Any:
    try:
        return json.loads(body)
    except RecursionError:
        raise LimitError(f"the JSON is {TOO_DEEP}") from None
    except ValueError as error:
        raise InputError(f"the body is not JSON in UTF-8: {error}") from None
