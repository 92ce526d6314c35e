"""Running one request's call in a gateway, within the limits, and without holding up the other requests.

A gateway has one event loop. So work on a large request is done in short steps, or on another thread. Even there, no
single call into C may be long, unless it lets go of the interpreter's lock, as numpy's copies and products do.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import Any

import numpy as np

from umekomi import AsyncBertClient, LimitError
from umekomi.calls import Answer, Call, Results
from umekomi_server.outputs.plan import check_reply_size
from umekomi_server.processes.machine import GATEWAY_MMAP_BYTES
from umekomi_server.processes.messages import Route
from umekomi_shared.texts import characters

LARGE_BODY_BYTES = 64 << 10
_LARGE_ANSWER_BYTES = 1 << 20
_STEP_BYTES = 256 << 10
_SAMPLE_BYTES = 32 << 20  # of a reply, from which the size of the whole can be foreseen


class Job:
    def __init__(
        self,
        client: AsyncBertClient,
        route: Route,
        caller: str,
        hold: Callable[[int], Awaitable[None]],
        body_bytes: int,
        max_message_bytes: int,
    ) -> None:
        """`hold` waits until the gateway has room for so many more bytes."""
        self._client, self.route, self._caller, self.hold = client, route, caller, hold
        self._is_large = body_bytes > LARGE_BODY_BYTES
        self.max_reply_bytes, self.max_message_bytes = route.max_reply_bytes, max_message_bytes

    async def aside[T](self, work: Callable[[], T]) -> T:
        """Do work that grows with the request."""
        return await asyncio.to_thread(work) if self._is_large else work()

    async def result[T](self, call: Call[T], number_bytes: float | None, kept_rows: int = 0) -> T:
        """What the call returns. Each number of its rows will take `number_bytes` of the reply.

        That is None if its rows don't go into the reply. `kept_rows` then says how many of them it holds meanwhile.
        """
        size = _ReplySize(call, self.max_reply_bytes)
        with Results(call, sends_repeats=True) as results:  # The limits and the usage count every text.
            async with contextlib.aclosing(self._answers(call, number_bytes)) as answers:
                async for answer in answers:
                    if kept_rows and not call.token_count:
                        await self._keep(kept_rows, 4 * answer.reply.width)
                    if number_bytes is not None:
                        row_bytes = sum(map(len, answer.frames))
                        await size.add(answer, row_bytes * number_bytes / 4 + len(answer.reply.body))
                        await self.hold(row_bytes + len(answer.reply.body))
                    if (kept_rows and self._is_large) or len(answer.reply.body) > _LARGE_ANSWER_BYTES:
                        await asyncio.to_thread(results.keep, answer)
                    else:
                        results.keep(answer)
            self._is_large |= call.token_count > 4096 or size.total > _LARGE_ANSWER_BYTES
            return await self.aside(results.finish)

    async def written(
        self, call: Call[Any], write: Callable[[Answer], Iterable[bytes]], number_bytes: float
    ) -> list[bytes]:
        """What `write` makes of each answer, with commas between. Nothing else of the answers is kept."""
        size, parts = _ReplySize(call, self.max_reply_bytes), _Parts(self)
        async with contextlib.aclosing(self._answers(call, number_bytes)) as answers:
            async for answer in answers:
                call.token_count += answer.reply.token_count
                before = parts.size
                await parts.add(itertools.chain([b","] if before else [], write(answer)))
                await size.add(answer, parts.size - before)
        return await parts.finished()

    async def gathered(self, pieces: Iterable[bytes]) -> list[bytes]:
        parts = _Parts(self)
        await parts.add(pieces)
        return await parts.finished()

    async def _keep(self, rows: int, row_bytes: int) -> None:
        if (size := rows * row_bytes) > (limit := self.max_reply_bytes // 3):
            allowed = f"the limit is {limit:,} (a third of --max-reply-bytes)"
            raise LimitError(f"the vectors of the {rows:,} texts to compare with have {size:,} bytes; {allowed}")
        await self.hold(size)

    async def _answers(self, call: Call[Any], number_bytes: float | None) -> AsyncGenerator[Answer]:
        call.caller, call.model = self._caller, self.route.deployment_id
        call.max_numbers = max(1, int(self.max_reply_bytes / number_bytes)) if number_bytes else 0
        async with contextlib.aclosing(self._client.answers(call)) as answers:
            is_first = True
            async for answer in answers:
                if not is_first:
                    await asyncio.sleep(0)  # The client doesn't, while its answers are ready.
                if sum(map(len, answer.frames)) > _LARGE_ANSWER_BYTES and len(answer.frames) > 1:
                    await _join_in_place(answer.frames)
                yield answer
                is_first = False


class _Parts:
    """Joins the small pieces of a reply into parts, and lets other requests run meanwhile."""

    def __init__(self, job: Job) -> None:
        self._job, self.size = job, 0
        self._parts: list[bytes] = []
        self._pieces: list[bytes] = []
        self._joined_size = self._held_size = 0

    async def add(self, pieces: Iterable[bytes]) -> None:
        for piece in pieces:
            self._pieces.append(piece)
            self.size += len(piece)
            if self.size - self._held_size >= _STEP_BYTES:
                await self._hold()
                await asyncio.sleep(0)
            if self.size - self._joined_size >= GATEWAY_MMAP_BYTES:
                self._parts.append(b"".join(self._pieces))
                self._pieces, self._joined_size = [], self.size

    async def finished(self) -> list[bytes]:
        await self._hold()
        return [*self._parts, b"".join(self._pieces)]

    async def _hold(self) -> None:
        check_reply_size(self.size, self._job.max_reply_bytes, None)
        await self._job.hold(self.size - self._held_size)
        self._held_size = self.size


class _ReplySize:
    """Refuses a reply that is over the limit, as soon as that can be told."""

    def __init__(self, call: Call[Any], limit: int) -> None:
        assert isinstance(call.texts, list)
        self._texts, self._limit, self._is_truncated = call.texts, limit, call.options.overflow == "truncate"
        self._done, self.total = 0, 0.0
        self._chars_before: list[int] = []  # each text

    async def add(self, answer: Answer, size: float) -> None:
        self._done, self.total = self._done + answer.text_count, self.total + size
        check_reply_size(int(self.total), self._limit, None)
        if self._done == len(self._texts):
            return
        rest = len(self._texts) / self._done - 1
        if answer.reply.body:  # The reply grows with the texts' lengths as well, so the lower of two guesses is taken.
            if self.total < _SAMPLE_BYTES or self._is_truncated:
                return
            if not self._chars_before:
                lengths = (characters(text) + 2 for text in self._texts)
                self._chars_before = await asyncio.to_thread(list, itertools.accumulate(lengths, initial=0))
            rest = min(rest, self._chars_before[-1] / self._chars_before[self._done] - 1)
        # The rest may take somewhat less for its size than the beginning has.
        if self.total * (1 + 0.9 * rest) > self._limit:
            foreseen = f"about {self.total * (1 + rest):,.0f} bytes"
            raise LimitError(f"the reply would have {foreseen}; the limit is {self._limit:,} (--max-reply-bytes)")


async def _join_in_place(frames: Any) -> None:
    """Each frame is let go as soon as it has been copied."""
    joined = np.empty(end := sum(map(len, frames)), np.uint8)
    paused_at = end
    while frames:
        start = end - len(frames[-1])
        joined[start:end], end = np.frombuffer(frames.pop(), np.uint8), start
        if paused_at - end > _LARGE_ANSWER_BYTES:
            paused_at = end
            await asyncio.sleep(0)
    frames.append(joined)
