"""Which work goes to which worker next, and what becomes of it when a worker dies. It has no I/O and no clock.

A chunk is one task for a tokenizer, and then a task for the model for each of its pieces. It leaves through
`finished` exactly once, unless it is dropped first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from umekomi_server.serving.fair_queue import FairQueue
from umekomi_shared.errors import ServerError, UmekomiError

TOKENIZE, COMPUTE = 0, 1
STAGES = ("tokenizer", "model")
WHOLE, PARTIAL, MERGE = range(3)
SMALL_BYTES = 1024  # a chunk of a few sentences, for which someone is waiting
_MOST_CRASHES = 6


@dataclass(eq=False, slots=True)
class PendingChunk:
    client: bytes
    id: int
    caller: str
    options: bytes
    rows: int
    plan: Any = None
    arrived: float = 0.0
    charge: int = 0
    is_small: bool = False  # in its text, so it overtakes
    is_slight: bool = False  # in its charge
    tasks: list[Task] = field(default_factory=list)
    frames: list[bytes] = field(default_factory=list)
    missing: int = 0
    details: bytes = b""
    tokens: int = 0
    error: UmekomiError | None = None


@dataclass(eq=False, slots=True)
class Task:
    chunk: PendingChunk
    stage: int
    payload: bytes
    cost: int  # bytes of text, or tokens
    first: int = 0  # the place in the chunk of its first text
    frame: int = 0  # which of the chunk's frames it fills
    mode: int = WHOLE
    siblings: _Siblings | None = None
    done: bool = False
    crashes: int = 0  # after one it runs alone, a text at a time, so that the next crash names a text
    suspect: int | None = None


@dataclass(slots=True)
class _Siblings:
    """The pieces of one long text, with the partial rows of those that are done."""

    partials: dict[Task, bytes]
    missing: int


class Scheduler:
    def __init__(self) -> None:
        self._pieces: FairQueue[Task] = FairQueue()
        self._bulk_texts: FairQueue[Task] = FairQueue()
        self._small_texts: FairQueue[Task] = FairQueue()  # They have a tokenizer of their own, and any idle one.
        self.finished: list[PendingChunk] = []
        self.unfinished = [0, 0]  # the cost of the tasks at each stage
        self.last_hurried = -math.inf  # when a small chunk last came that was not the tail of a bulk job

    def add(self, chunk: PendingChunk, body: bytes) -> None:
        chunk.is_small = len(body) <= SMALL_BYTES
        if chunk.is_small and not self._has_bulk_work(chunk.caller):
            self.last_hurried = chunk.arrived
        self._create(Task(chunk, TOKENIZE, body, len(body)))

    def take_texts(self, budget: float, small: bool, largest: float = math.inf) -> list[Task]:
        queue = self._small_texts if small else self._bulk_texts
        return self._take(queue, budget) if (task := queue.peek()) and task.cost <= largest else []

    def take_pieces(self, budget: float) -> list[Task]:
        return self._take(self._pieces, budget)

    def tokenized(self, task: Task, pieces: Sequence[Sequence[Any]], details: bytes, tokens: int) -> None:
        if not self._settle(task):
            return
        chunk = task.chunk
        chunk.details, chunk.tokens = details, tokens
        siblings, last_first = None, -1
        for payload, first, is_partial in pieces:
            if not is_partial or first != last_first:
                siblings, last_first = _Siblings({}, 0) if is_partial else None, first
                chunk.frames.append(b"")
            piece = Task(chunk, COMPUTE, payload, len(payload) // 4, first, len(chunk.frames) - 1)
            if siblings:
                piece.mode, piece.siblings = PARTIAL, siblings
                siblings.partials[piece] = b""
                siblings.missing += 1
            self._create(piece)
        chunk.missing = len(chunk.frames)
        if not chunk.missing:
            self._finish(chunk)

    def computed(self, task: Task, rows: bytes) -> None:
        if not self._settle(task):
            return
        chunk, siblings = task.chunk, task.siblings
        if siblings is None:
            chunk.frames[task.frame] = rows
            chunk.missing -= 1
            if not chunk.missing:
                self._finish(chunk)
            return
        siblings.partials[task] = rows
        siblings.missing -= 1
        if not siblings.missing:
            merged = b"".join(siblings.partials.values())
            siblings.partials.clear()
            self._create(Task(chunk, COMPUTE, merged, 1, task.first, task.frame, MERGE), first=True)

    def failed(self, task: Task, error: UmekomiError) -> None:
        if not task.done:
            self.fail(task.chunk, error.shifted(task.first))

    def crashed(self, tasks: list[Task], at: int | None) -> None:
        """Their worker died. If it was running the first of them a text at a time, `at` is that text."""
        for task in reversed(tasks):
            task.crashes += 1
            worker = STAGES[task.stage]
            if task is tasks[0] and at is not None:
                if task.suspect == at:
                    self.failed(task, ServerError(f"made a {worker} worker crash or hang, twice", at))
                task.suspect = at
            if task.crashes >= _MOST_CRASHES:
                self.failed(task, ServerError(f"a {worker} worker crashed {task.crashes} times on this request"))
        self.offer_again(tasks)

    def offer_again(self, tasks: list[Task]) -> None:
        """Let another worker take them. Whichever answers first counts."""
        for task in reversed(tasks):
            if not task.done:
                self._queue(task, first=True)

    def fail(self, chunk: PendingChunk, error: UmekomiError) -> None:
        if chunk.tasks:
            chunk.error = error
            self._finish(chunk)

    def drop(self, chunk: PendingChunk) -> None:
        for task in chunk.tasks:
            self._settle(task)
            if task.siblings:
                task.siblings.partials.clear()
        chunk.tasks = []

    def _has_bulk_work(self, caller: str) -> bool:
        return (caller, False) in self._pieces or (caller, False) in self._bulk_texts

    def _take(self, queue: FairQueue[Task], budget: float) -> list[Task]:
        """The next batch, of about the budget's cost. Small work doesn't wait for bulk work behind it."""
        batch: list[Task] = []
        total = 0
        while task := queue.peek():
            if batch:
                lead = batch[0]
                if total + task.cost / 2 > budget or task.crashes or lead.crashes:
                    break
                if lead.chunk.is_small and not task.chunk.is_small:
                    break
            batch.append(queue.pop())
            total += task.cost
        return batch

    def _create(self, task: Task, first: bool = False) -> None:
        task.chunk.tasks.append(task)
        self.unfinished[task.stage] += task.cost
        self._queue(task, first)

    def _queue(self, task: Task, first: bool) -> None:
        chunk = task.chunk
        queue = self._pieces if task.stage == COMPUTE else self._small_texts if chunk.is_small else self._bulk_texts
        # A caller's small chunks are a flow of their own, so that they overtake its bulk work too.
        queue.push((chunk.caller, chunk.is_small), task, first)

    def _settle(self, task: Task) -> bool:
        if task.done:
            return False
        task.done, task.payload = True, b""
        self.unfinished[task.stage] -= task.cost
        return True

    def _finish(self, chunk: PendingChunk) -> None:
        self.drop(chunk)
        self.finished.append(chunk)
