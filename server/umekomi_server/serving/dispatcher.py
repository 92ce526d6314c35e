"""Carries the scheduler's batches to the workers and their results back, and sizes batches by measured time."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from umekomi_server.processes.supervisor import Supervisor, Worker
from umekomi_server.serving.scheduler import COMPUTE, SMALL_BYTES, TOKENIZE, PendingChunk, Scheduler, Task
from umekomi_server.serving.stats import Stats
from umekomi_shared.errors import unpack_error


class Pace(NamedTuple):
    seconds: float  # that a batch should take, which is about what a small request waits
    in_flight: int
    first_budget: int
    most_tokens: int


_CPU, _GPU = Pace(0.2, 1, 256, 4096), Pace(0.007, 2, 8192, 16_384)
_BULK_BYTES, _LONG_BYTES = 8192, 32_768
# A batch may pass its budget by half a piece. That makes 16,896 tokens at most: a tile of 128 for each SM of an H100.
_LARGEST_PIECE = 1024
_SMALL_BATCH_SECONDS = 0.002  # A tokenizer that takes longer over small chunks is not waited for.
_HURRY_SECONDS = 30  # after a small request, in which another is expected


def pace_of(worker: Worker) -> Pace:
    return _CPU if worker.device == "cpu" else _GPU


def _is_on_a_long_text(worker: Worker) -> bool:
    return bool(worker.batches) and worker.batches[0][0].cost > _LONG_BYTES


class Dispatcher:
    def __init__(
        self,
        scheduler: Scheduler,
        supervisor: Supervisor,
        stats: Stats,
        stuck_seconds: float,
        on_sized: Callable[[PendingChunk, int], None],
    ) -> None:
        self._scheduler, self._supervisor, self._stats = scheduler, supervisor, stats
        self._stuck_seconds, self._on_sized = stuck_seconds, on_sized
        self.tokenizers: list[Worker] = []
        self.models: list[Worker] = []

    def dispatch(self) -> None:
        scheduler = self._scheduler
        if scheduler.unfinished[COMPUTE]:
            for depth in range(_GPU.in_flight):
                for worker in self.models:
                    has_room = len(worker.batches) == depth < pace_of(worker).in_flight
                    if has_room and worker.is_ready and not worker.is_late:
                        self._give(worker, scheduler.take_pieces(self._budget(worker)))
        if scheduler.unfinished[TOKENIZE]:
            idle = [worker for worker in self.tokenizers if worker.is_ready and not worker.batches]
            # The first tokenizer is kept for small chunks, and for ordinary ones while long texts hold all the others.
            kept = self.tokenizers[0] if len(self.tokenizers) > 1 else None
            if idle and idle[0] is kept:
                tasks = scheduler.take_texts(2 * SMALL_BYTES, small=True)
                if not tasks and all(map(_is_on_a_long_text, self.tokenizers[1:])):
                    tasks = scheduler.take_texts(_BULK_BYTES, small=False, largest=_LONG_BYTES)
                self._give(idle.pop(0), tasks)
            for worker in idle:
                # Small chunks have that one to themselves, so on the others bulk work can't be starved by them.
                tasks = scheduler.take_texts(_BULK_BYTES, small=False) if kept else []
                if not tasks and not self._is_small_work_almost_done():
                    tasks = scheduler.take_texts(2 * SMALL_BYTES, small=True)
                if not self._give(worker, tasks or scheduler.take_texts(_BULK_BYTES, small=False)):
                    break

    def heard_at(self, worker: Worker, index: int | None) -> None:
        worker.at, worker.heard = index, time.monotonic()

    def heard_done(self, worker: Worker, results: tuple[Any, ...], errors: tuple[Any, ...], restarts: int) -> None:
        now, tasks, scheduler, totals = time.monotonic(), worker.batches.popleft(), self._scheduler, self._stats.totals
        seconds = now - worker.busy_since
        totals[f"{worker.role}_seconds"] += seconds
        worker.busy_since = worker.heard = now
        worker.at, worker.is_late, worker.crashes_in_a_row = None, False, 0
        for at, error in errors:
            scheduler.failed(tasks[at], unpack_error(error))
        if worker.role == "model":
            self._resize(worker, tasks, seconds)
            for task, rows in zip(tasks, results):
                scheduler.computed(task, rows)
            return
        totals["segmenter_restarts"] += restarts
        for task, result in zip(tasks, results):
            if not task.done:
                pieces, details, rows, tokens, unknown, windows = result
                totals["unknown_tokens"] += unknown
                totals["windows"] += windows
                if not task.chunk.is_small or not task.chunk.plan.one_row_per_text:
                    self._on_sized(task.chunk, 4 * tokens + len(details) + task.chunk.plan.reply_bytes(rows))
                scheduler.tokenized(task, pieces, details, tokens)

    def lost(self, worker: Worker) -> None:
        self._scheduler.crashed([task for tasks in worker.batches for task in tasks], worker.at)
        worker.batches.clear()
        worker.at, worker.is_late = None, False

    def tend(self, now: float) -> None:
        for worker in [*self.tokenizers, *self.models]:
            if not worker.batches:
                continue
            # One long text, or one long window, can't be made smaller, and gets longer.
            size = sum(task.cost for task in worker.batches[0]) / (8 * worker.budget or 300_000)
            silence = (now - worker.heard) / (1 + size)
            if silence > self._stuck_seconds:
                self._supervisor.replace(worker, f"was stuck for {now - worker.heard:.0f} s")
            elif silence > 2 and worker.role == "model" and len(self.models) > 1 and not worker.is_late:
                worker.is_late = True
                self._scheduler.offer_again([task for tasks in worker.batches for task in tasks])

    def _is_small_work_almost_done(self) -> bool:
        """Small chunks then wait for that tokenizer. Spread over all, they would cost the front a message each."""
        recently = time.monotonic() - _SMALL_BATCH_SECONDS
        return any(
            worker.batches and worker.busy_since > recently and worker.batches[0][0].chunk.is_small
            for worker in self.tokenizers[1:]
        )

    def _budget(self, worker: Worker) -> float:
        """While nobody sends small requests, batches are twice as long, so that a CPU's lanes come out even."""
        is_hurried = time.monotonic() < self._scheduler.last_hurried + _HURRY_SECONDS
        return worker.budget if is_hurried else min(2 * worker.budget, pace_of(worker).most_tokens)

    def _give(self, worker: Worker, tasks: list[Task]) -> bool:
        if not tasks:
            return False
        if not worker.batches:
            worker.busy_since = worker.heard = time.monotonic()
        worker.batches.append(tasks)
        if worker.role == "model":
            piece_tokens, items = 0, [(task.chunk.options, task.mode, task.payload) for task in tasks]
        else:
            piece_tokens = int(min(_LARGEST_PIECE, min([model.budget for model in self.models]) / 2))
            items = [(task.chunk.options, task.chunk.rows, task.payload) for task in tasks]
        self._supervisor.post(worker, (tasks[0].crashes > 0, piece_tokens, items))
        return True

    def _resize(self, worker: Worker, tasks: list[Task], seconds: float) -> None:
        """A batch too small to fill the device says little of its speed, unless even that one took too long."""
        pace, tokens = pace_of(worker), sum([task.cost for task in tasks])
        if not tasks[0].crashes and (tokens >= worker.budget / 4 or seconds > pace.seconds):
            full_depth = sum([task.cost * task.chunk.plan.layer_fraction for task in tasks])
            fitting = min(2 * worker.budget, full_depth * pace.seconds / seconds)
            worker.budget = min(pace.most_tokens, max(pace.first_budget / 4, 0.7 * worker.budget + 0.3 * fitting))
