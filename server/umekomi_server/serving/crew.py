"""Which workers a server has, what each must be told to start, and whether together they can answer."""

from __future__ import annotations

import os
import selectors
from collections.abc import Callable
from typing import Any

from umekomi_server.pipeline import Pipeline, TokenizerInfo
from umekomi_server.processes import channel
from umekomi_server.processes.child import setup_message
from umekomi_server.processes.machine import tokenizers_for, usable_cores
from umekomi_server.processes.supervisor import Supervisor, Worker
from umekomi_server.serving.dispatcher import Dispatcher, pace_of
from umekomi_server.serving.scheduler import PendingChunk, Scheduler
from umekomi_server.serving.stats import Stats
from umekomi_server.settings import Settings
from umekomi_server.spec import fingerprint as identity
from umekomi_shared.errors import SetupError

_MODULES = {
    "tokenizer": "umekomi_server.processes.tokenizer_worker",
    "model": "umekomi_server.processes.model_worker",
    "http": "umekomi_server.gateways.http.server",
    "bert-serving": "umekomi_server.gateways.bert_serving.server",
}
_LONGEST_RESTART = 600


class Crew:
    def __init__(
        self,
        settings: Settings,
        pipeline: Pipeline,
        selector: selectors.BaseSelector,
        scheduler: Scheduler,
        stats: Stats,
        on_sized: Callable[[PendingChunk, int], None],
    ) -> None:
        self._settings, self._pipeline = settings, pipeline
        self._supervisor = Supervisor(selector, self._heard, self._died)
        self.dispatcher = Dispatcher(scheduler, self._supervisor, stats, settings.stuck_seconds, on_sized)
        self.workers = self._supervisor.workers
        self.fingerprint = ""  # until every worker has been ready
        self.gateway_prefix = os.urandom(8).hex()  # of the callers for whom our own gateways speak
        self._facts: dict[str, dict[str, Any]] = {}  # by role, from the first worker that was ready
        self._devices: list[str] = []
        self._gateway_setup: tuple[str, str] = ("", "")
        self._is_stopping = False

    def start(self, address: str, bearer: str) -> None:
        self._gateway_setup = address, bearer
        self._add("model")
        self._add("tokenizer")
        if self._settings.http_port is not None:
            self._add("http")
        if self._settings.bert_serving_ports:
            self._add("bert-serving")
        self._brief()

    def tend(self, now: float) -> None:
        self.dispatcher.tend(now)
        for worker in self.workers:
            if self.fingerprint and worker.child and not worker.is_ready and now - worker.started > _LONGEST_RESTART:
                self._supervisor.replace(worker, "was stuck while starting")
        self._supervisor.tend(now)
        self._brief()

    def stop_gateways(self) -> None:
        """Each ends when it has answered what it has taken."""
        self._is_stopping = True
        for worker in self.gateways:
            if worker.is_ready:
                self._supervisor.post(worker, "stop")

    def close(self) -> None:
        self._supervisor.close()

    @property
    def gateways(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.role not in ("tokenizer", "model")]

    @property
    def outage(self) -> str | None:
        """Why no request can be answered for now, if a whole stage keeps failing to start."""
        for stage in (self.dispatcher.tokenizers, self.dispatcher.models):
            if all(worker.failed_starts >= 3 for worker in stage):
                return f"the server's {stage[0].role} workers can't be started; the last one {stage[0].failure}"
        return None

    def report(self) -> dict[str, Any]:
        scheme, stages = self._facts.get("tokenizer", {}), (self.dispatcher.tokenizers, self.dispatcher.models)
        models = self.dispatcher.models
        return {
            **self._pipeline.describe(TokenizerInfo(*scheme["handover"]) if scheme else None),
            "fingerprint": self.fingerprint,
            "device": ",".join(self._devices),
            "precision": ", ".join(dict.fromkeys(worker.facts.get("precision", "") for worker in models)),
            "healthy": bool(self.fingerprint) and all(any(worker.is_ready for worker in stage) for stage in stages),
            "ports": {worker.role: worker.facts.get("ports") for worker in self.gateways},
            "workers": [
                {
                    "role": worker.role,
                    "device": worker.device,
                    "pid": worker.child.process.pid if worker.child else None,
                    "state": worker.state,
                    "restarts": worker.restarts,
                    "last_failure": worker.failure,
                    "batch_tokens": round(worker.budget),
                }
                for worker in self.workers
            ],
        }

    def _add(self, role: str) -> Worker:
        worker = self._supervisor.add(Worker(role, _MODULES[role]))
        {"tokenizer": self.dispatcher.tokenizers, "model": self.dispatcher.models}.get(role, []).append(worker)
        return worker

    def _brief(self) -> None:
        """Send each new worker its setup, once the workers that it needs something from have said it."""
        for worker in self.workers:
            if worker.child and not worker.has_setup and (setup := self._setup_of(worker)):
                worker.has_setup = True
                self._supervisor.post(worker, setup_message(self._settings, *setup))

    def _setup_of(self, worker: Worker) -> tuple[Any, ...] | None:
        if worker in self.gateways:
            return (*self._gateway_setup, self.gateway_prefix, worker.facts.get("ports"))
        # Word vectors bring the vocabulary. A transformer checks itself on the tokenizer's sample.
        giver = "model" if not self._pipeline.is_transformer else "tokenizer"
        if (worker.role != giver and giver not in self._facts) or (worker.role == "model" and not worker.device):
            return None
        handover = None if worker.role == giver else self._facts[giver]["handover"]
        if worker.role == "tokenizer":
            return self._pipeline.files.path, handover
        threads = max(1, usable_cores() // self._devices.count("cpu")) if worker.device == "cpu" else 1
        return self._pipeline.files.path, handover, worker.device, threads

    def _heard(self, worker: Worker, kind: int, content: Any) -> None:
        if kind == channel.DONE:
            self.dispatcher.heard_done(worker, *content)
            return
        if kind == channel.AT:
            self.dispatcher.heard_at(worker, content)
        elif kind == channel.DEVICES and not self._devices:
            self._place_models(gpus=content)
        elif kind == channel.READY:
            self._welcome(worker, content)
        self._brief()

    def _place_models(self, gpus: int) -> None:
        asked = "cpu" if not self._pipeline.is_transformer else self._settings.device
        found = [f"cuda:{number}" for number in range(gpus)] or ["cpu"]
        self._devices = found if asked == "auto" else asked.split(",")
        for _ in self._devices[1:]:
            self._add("model")
        for worker, device in zip(self.dispatcher.models, self._devices):
            worker.device = device
            worker.budget = pace_of(worker).first_budget
        self._fill_tokenizers()

    def _fill_tokenizers(self) -> None:
        if self._devices and "tokenizer" in self._facts:
            gpus = sum(device != "cpu" for device in self._devices)
            count = self._settings.tokenizers or tokenizers_for(gpus, self._facts["tokenizer"]["segmenter"])
            for _ in range(count - len(self.dispatcher.tokenizers)):
                self._add("tokenizer")

    def _welcome(self, worker: Worker, facts: dict[str, Any]) -> None:
        if facts.get("digest") != self._facts.setdefault(worker.role, facts).get("digest"):
            self._supervisor.replace(
                worker, "found that the model's files or the segmenter have changed; restart the server"
            )
            return
        worker.facts = {name: fact for name, fact in facts.items() if name != "handover"}
        worker.is_ready, worker.failed_starts = True, 0
        self._fill_tokenizers()
        if not self.fingerprint and all(worker.is_ready for worker in self.workers):
            digests = (self._facts[role]["digest"] for role in ("tokenizer", "model"))
            self.fingerprint = identity.fingerprint(self._pipeline.spec, *digests)

    def _died(self, worker: Worker) -> None:
        if not self.fingerprint:
            reason = worker.failure.removeprefix("failed: ")
            raise SetupError(reason if reason != worker.failure else f"while starting, a {worker.role} worker {reason}")
        self.dispatcher.lost(worker)
        if self._is_stopping and worker in self.gateways:
            self.workers.remove(worker)
