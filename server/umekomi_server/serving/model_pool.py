"""Sending batches of pieces to the model workers, and passing their rows on to the scheduler."""

from __future__ import annotations

from umekomi_server.model.devices.pace import Pace
from umekomi_server.processes.messages import ComputeBatch, Computed, ModelTask
from umekomi_server.processes.supervisor import Worker
from umekomi_server.serving.batch_size import BatchSize
from umekomi_server.serving.scheduler import Scheduler
from umekomi_server.serving.stats import Stats
from umekomi_server.serving.worker_pool import WorkerPool

_SMALL_REQUEST_MEMORY_SECONDS = 30  # After a small request, more are expected for this long.
_LATE_SECONDS = 2


class ModelPool(WorkerPool):
    def __init__(self, scheduler: Scheduler, stats: Stats) -> None:
        super().__init__(scheduler, stats)
        self._sizes: dict[Worker, BatchSize] = {}
        self._max_batches_in_flight = 1

    def on_ready(self, worker: Worker, pace: Pace) -> None:
        self._sizes.setdefault(worker, BatchSize(pace))  # A restarted worker keeps the size that was measured.
        self._max_batches_in_flight = max(self._max_batches_in_flight, pace.batches_in_flight)

    @property
    def piece_tokens(self) -> int:
        """The size that tokenizers should cut pieces to. Two must fit into a batch of the slowest worker."""
        return int(min([min(size.pace.max_piece_tokens, size.tokens / 2) for size in self._sizes.values()]))

    @property
    def extra_chunks_in_flight(self) -> int:
        return sum(size.pace.extra_chunks_in_flight for size in self._sizes.values())

    @property
    def wants_busy_polling(self) -> bool:
        return any(size.pace.busy_polls for size in self._sizes.values())

    def batch_tokens(self, worker: Worker) -> int:
        return round(self._sizes[worker].tokens) if worker in self._sizes else 0

    def dispatch(self, now: float) -> list[tuple[Worker, ComputeBatch]]:
        """Return batches for the workers that have room. Every worker gets its first before any gets a second."""
        expects_small_requests = now < self._scheduler.last_small_request_at + _SMALL_REQUEST_MEMORY_SECONDS
        messages = []
        for in_flight in range(self._max_batches_in_flight):
            for worker, load in self._loads.items():
                if len(load.batches) != in_flight or load.is_late or not worker.is_ready:
                    continue
                size = self._sizes[worker]
                if in_flight < size.pace.batches_in_flight and (
                    tasks := self._scheduler.take_pieces(size.budget(expects_small_requests))
                ):
                    self._begin_batch(load, tasks, now)
                    pieces = [ModelTask(task.chunk.options, task.kind, task.payload) for task in tasks]
                    messages.append((worker, ComputeBatch(pieces, tasks[0].crashes > 0)))
        return messages

    def on_result(self, worker: Worker, message: Computed, now: float) -> None:
        tasks, seconds = self._end_batch(worker, message.errors, now)
        self._stats.totals["model_seconds"] += seconds
        self._sizes[worker].update(tasks, seconds)
        for task, rows in zip(tasks, message.results):
            if rows is not None:
                self._scheduler.computed(task, rows)

    def requeue_late_batches(self, now: float) -> None:
        """Let other workers take the tasks of one that is far behind, without waiting until it counts as stuck."""
        for load in self._loads.values():
            if len(self._loads) > 1 and not load.is_late and self._is_overdue(load, now, _LATE_SECONDS):
                load.is_late = True
                self._scheduler.requeue(load.tasks)

    def _cost_that_doubles_the_time(self, worker: Worker) -> float:
        return 8 * self._sizes[worker].tokens
