"""Keeps each worker process running: starts it, notices its death, and starts it again after a growing pause."""

from __future__ import annotations

import functools
import selectors
import subprocess
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from umekomi_server.processes.channel import FAILED
from umekomi_server.processes.child import Child, log
from umekomi_server.processes.machine import FOR_MODEL, FOR_OTHERS
from umekomi_server.serving.scheduler import Task

_LONGEST_PAUSE = 30.0
_STEADY_SECONDS = 10.0  # A worker that has been up this long is not in a crash loop.


@dataclass(eq=False)
class Worker:
    role: str  # tokenizer, model, http or bert-serving
    module: str
    device: str = ""
    child: Child | None = None
    has_setup: bool = False
    is_ready: bool = False
    facts: dict[str, Any] = field(default_factory=dict)
    started: float = 0.0
    due: float = 0.0  # when to start it again
    restarts: int = 0
    crashes_in_a_row: int = 0
    failed_starts: int = 0
    failure: str = ""
    # What the dispatcher knows of it.
    batches: deque[list[Task]] = field(default_factory=deque)
    busy_since: float = 0.0
    heard: float = 0.0
    at: int | None = None
    is_late: bool = False
    budget: float = 0.0

    @property
    def state(self) -> str:
        if self.is_ready:
            return "busy" if self.batches else "idle"
        return "crash loop" if self.crashes_in_a_row > 2 else "starting"


class Supervisor:
    def __init__(
        self,
        selector: selectors.BaseSelector,
        on_message: Callable[[Worker, int, Any], None],
        on_death: Callable[[Worker], None],
    ) -> None:
        self._selector, self._on_message, self._on_death = selector, on_message, on_death
        self.workers: list[Worker] = []
        self._dying: list[subprocess.Popen[bytes]] = []

    def add(self, worker: Worker) -> Worker:
        self.workers.append(worker)
        self._start(worker)
        return worker

    def post(self, worker: Worker, message: Any) -> None:
        assert worker.child
        if not worker.child.channel.post(message):
            self._watch(worker, selectors.EVENT_READ | selectors.EVENT_WRITE)

    def replace(self, worker: Worker, cause: str) -> None:
        assert worker.child
        self._selector.unregister(worker.child.channel.socket)
        worker.child.kill()
        self._dying.append(worker.child.process)  # A process that holds a GPU takes a while to go.
        now = time.monotonic()
        if worker.is_ready and now - worker.started > _STEADY_SECONDS:
            worker.crashes_in_a_row = 0
        pause = min(_LONGEST_PAUSE, 0.25 * (2 ** min(worker.crashes_in_a_row, 10) - 1))
        worker.crashes_in_a_row += 1
        worker.failed_starts = 0 if worker.is_ready else worker.failed_starts + 1
        worker.child, worker.is_ready, worker.has_setup = None, False, False
        worker.due, worker.failure = now + pause, cause
        self._on_death(worker)

    def tend(self, now: float) -> None:
        self._dying = [process for process in self._dying if process.poll() is None]
        for worker in self.workers:
            if worker.child is None and now >= worker.due:
                log.warning("starting a new %s worker; the last one %s", worker.role, worker.failure)
                worker.restarts += 1
                try:
                    self._start(worker)
                except OSError as error:
                    worker.due, worker.failure = now + 5, f"could not be started: {error.strerror}"
                    worker.failed_starts += 1

    def close(self) -> None:
        children = [worker.child for worker in self.workers if worker.child]
        for child in children:
            child.kill()
        for process in [*self._dying, *(child.process for child in children)]:
            process.wait()

    def _start(self, worker: Worker) -> None:
        environment = FOR_MODEL if worker.role == "model" else FOR_OTHERS
        worker.child, worker.started = Child(worker.module, environment), time.monotonic()
        worker.child.channel.socket.setblocking(False)
        self._selector.register(
            worker.child.channel.socket, selectors.EVENT_READ, functools.partial(self._serve, worker)
        )

    def _watch(self, worker: Worker, events: int) -> None:
        assert worker.child
        self._selector.modify(worker.child.channel.socket, events, functools.partial(self._serve, worker))

    def _serve(self, worker: Worker, events: int) -> None:
        child = worker.child
        assert child
        if events & selectors.EVENT_WRITE and child.channel.flush():
            self._watch(worker, selectors.EVENT_READ)
        try:
            messages = child.channel.read() if events & selectors.EVENT_READ else []
        except BlockingIOError:
            return
        except EOFError:
            self.replace(worker, "died")
            return
        for kind, content in messages:
            if kind == FAILED:
                self.replace(worker, f"failed: {content}")
            elif worker.child is child:
                self._on_message(worker, kind, content)
