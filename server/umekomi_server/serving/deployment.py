"""A deployment is one model that is being served, with its queue of work and its two pools of workers."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from umekomi_server.pipeline import ModelInfo, Pipeline, Stage, TokenizerInfo
from umekomi_server.processes.machine import tokenizer_count, usable_cores
from umekomi_server.processes.messages import (
    Computed,
    DevicesFound,
    Message,
    ModelReady,
    ModelSetup,
    Progress,
    Tokenized,
    TokenizerReady,
    TokenizerSetup,
)
from umekomi_server.processes.supervisor import Died, Event, Received, Role, Supervisor, Worker, WorkerState
from umekomi_server.serving.admission import Admission
from umekomi_server.serving.model_pool import ModelPool
from umekomi_server.serving.scheduler import Scheduler
from umekomi_server.serving.stats import Stats
from umekomi_server.serving.tokenizer_pool import TokenizerPool
from umekomi_server.serving.worker_pool import WorkerPool
from umekomi_server.settings import Settings
from umekomi_shared.messages import ServerConfig

_FAILED_STARTS_FOR_OUTAGE = 3


class Deployment:
    def __init__(
        self, settings: Settings, pipeline: Pipeline, supervisor: Supervisor, admission: Admission, stats: Stats
    ) -> None:
        self._settings, self.pipeline, self._supervisor = settings, pipeline, supervisor
        self.scheduler = Scheduler()
        self.tokenizers = TokenizerPool(self.scheduler, admission, stats)
        self.models = ModelPool(self.scheduler, stats)
        self.devices: dict[Worker, str] = {}  # of each model worker
        self.client_config = ServerConfig(
            settings.max_text_chars, settings.max_message_bytes, 8, pipeline.spec.strategy
        )
        self.fingerprint = ""  # until `open`
        self.outage: str | None = None  # why no request can be answered for now
        # From the first worker of each stage that was ready. Every later one must have loaded the same.
        self._tokenizer_info: TokenizerInfo | None = None
        self._model_info: ModelInfo | None = None
        self._precisions: dict[Worker, str] = {}

    # Serving.

    def dispatch(self) -> None:
        """Send a batch to each worker that has room. The model goes first, as it is the slower stage."""
        now = time.monotonic()
        if self.scheduler.unfinished_tokens:
            for worker, pieces in self.models.dispatch(now):
                self._supervisor.send(worker, pieces)
        if self.scheduler.unfinished_bytes:
            for worker, texts in self.tokenizers.dispatch(self.models.piece_tokens, now):
                self._supervisor.send(worker, texts)

    def handle(self, event: Event) -> None:
        worker = event.worker
        if isinstance(event, Received):
            message, now = event.message, time.monotonic()
            if isinstance(message, Tokenized):
                self.tokenizers.on_result(worker, message, now)
            elif isinstance(message, Computed):
                self.models.on_result(worker, message, now)
            elif isinstance(message, Progress):
                self._pool_of(worker).on_progress(worker, message.text_index, now)
            elif worker.state is not WorkerState.DOWN:
                self._on_start_up_message(worker, message)
        elif isinstance(event, Died):
            self._pool_of(worker).on_death(worker)
        else:
            self._send_setups()

    def check_workers(self, now: float) -> None:
        for pool in (self.tokenizers, self.models):
            for worker, seconds in pool.stuck_workers(now, self._settings.stuck_seconds):
                self._supervisor.kill(worker, f"was stuck for {seconds:.0f} s")
        self.models.requeue_late_batches(now)
        self._update_outage()

    def _update_outage(self) -> None:
        self.outage = None
        for workers in (self.models.workers, self.tokenizers.workers):
            if all(worker.failed_starts >= _FAILED_STARTS_FOR_OUTAGE for worker in workers):
                role, failure = workers[0].role.value, workers[0].last_failure
                self.outage = f"the server's {role} workers can't be started; the last one {failure}"

    def _pool_of(self, worker: Worker) -> WorkerPool:
        return self.models if worker.role is Role.MODEL else self.tokenizers

    # Starting. There is one worker for each stage at first. They find the devices and the segmenter, which decide how
    # many more are added.

    def start(self) -> None:
        self.models.add(self._supervisor.add(Role.MODEL))
        self.tokenizers.add(self._supervisor.add(Role.TOKENIZER))

    def open(self) -> None:
        """Call this when every worker is ready."""
        assert self._tokenizer_info and self._model_info
        self.fingerprint = self.pipeline.fingerprint(self._tokenizer_info, self._model_info)
        # One call should have enough chunks out to keep every worker busy: two for each tokenizer, and some waiting.
        in_flight = 2 * len(self.tokenizers.workers) + 6 + self.models.extra_chunks_in_flight
        self.client_config = self.client_config._replace(chunks_in_flight=in_flight)

    def _on_start_up_message(self, worker: Worker, message: Message) -> None:
        if isinstance(message, DevicesFound) and not self.devices:
            self._add_model_workers(self.pipeline.choose_devices(message.names))
        elif isinstance(message, TokenizerReady):
            self._tokenizer_info = self._tokenizer_info or message.info
            self._accept(worker, message.info.digest == self._tokenizer_info.digest)
        elif isinstance(message, ModelReady):
            self._model_info = self._model_info or message.info
            self._accept(worker, message.info.digest == self._model_info.digest)
            if worker.is_ready:
                self._precisions[worker] = message.info.precision
                self.models.on_ready(worker, message.info.pace)
        self._add_tokenizers()
        self._send_setups()

    def _accept(self, worker: Worker, has_same_files: bool) -> None:
        if has_same_files:
            self._supervisor.mark_ready(worker)
            self._update_outage()
        else:
            failure = "found that the model's files or the segmenter have changed; restart the server"
            self._supervisor.kill(worker, failure)

    def _add_model_workers(self, devices: Sequence[str]) -> None:
        for _ in devices[1:]:
            self.models.add(self._supervisor.add(Role.MODEL))
        self.devices = dict(zip(self.models.workers, devices))

    def _add_tokenizers(self) -> None:
        if self.devices and self._tokenizer_info:
            gpus = sum(device != "cpu" for device in self.devices.values())
            wanted = self._settings.tokenizers or tokenizer_count(gpus, self._tokenizer_info.segmenter)
            for _ in range(wanted - len(self.tokenizers.workers)):
                self.tokenizers.add(self._supervisor.add(Role.TOKENIZER))

    def _send_setups(self) -> None:
        for worker in [*self.models.workers, *self.tokenizers.workers]:
            if worker.state is WorkerState.AWAITING_SETUP and (setup := self._setup_for(worker)):
                self._supervisor.send_setup(worker, setup)

    def _setup_for(self, worker: Worker) -> TokenizerSetup | ModelSetup | None:
        """None while the worker must wait for its device, or for the info of the stage that is loaded first."""
        settings, path = dataclasses.asdict(self._settings), self.pipeline.files.path
        is_model_first = self.pipeline.first_stage is Stage.MODEL
        if worker.role is Role.TOKENIZER:
            if not is_model_first:
                return TokenizerSetup(settings, path, None)
            return TokenizerSetup(settings, path, self._model_info) if self._model_info else None
        if worker not in self.devices or not (is_model_first or self._tokenizer_info):
            return None
        device = self.devices[worker]
        threads = max(1, usable_cores() // list(self.devices.values()).count("cpu")) if device == "cpu" else 1
        return ModelSetup(settings, path, self._tokenizer_info, device, threads)

    # Reporting.

    @property
    def can_answer(self) -> bool:
        return all(any(worker.is_ready for worker in pool.workers) for pool in (self.tokenizers, self.models))

    def is_busy(self, worker: Worker) -> bool:
        return self.tokenizers.is_busy(worker) or self.models.is_busy(worker)

    def describe(self) -> dict[str, Any]:
        precisions = dict.fromkeys(self._precisions.get(worker, "") for worker in self.models.workers)
        return self.pipeline.describe(self._tokenizer_info) | {
            "fingerprint": self.fingerprint,
            "device": ",".join(self.devices.values()),
            "precision": ", ".join(precisions),
        }
