"""The front process: one loop between the clients' socket and the workers. It imports no torch."""

from __future__ import annotations

import contextlib
import gc
import os
import selectors
import signal
import time
from collections.abc import Callable
from typing import Any

from umekomi_server.pipeline import Pipeline
from umekomi_server.processes.channel import WATCH_SECONDS, Channel
from umekomi_server.processes.child import log, receive_setup
from umekomi_server.processes.machine import usable_cores
from umekomi_server.serving.access import Key
from umekomi_server.serving.crew import Crew
from umekomi_server.serving.desk import Desk
from umekomi_server.serving.scheduler import COMPUTE, TOKENIZE, Scheduler
from umekomi_server.serving.stats import Stats
from umekomi_server.settings import Settings
from umekomi_shared.addresses import Address

_TICK = 0.1
_FEW_BYTES = 1 << 20  # While no more is held, the work is small requests, for which the time to wake counts.


class Front:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.key = Key.load(settings.key_file) if settings.needs_key else None
        pipeline = Pipeline(settings)
        self._scheduler, self._stats, self._selector = Scheduler(), Stats(), selectors.DefaultSelector()
        self._desk = desk = Desk(settings, pipeline.spec, self.key, self._scheduler, self._stats, self.status)
        self._crew = Crew(settings, pipeline, self._selector, self._scheduler, self._stats, desk.resize)
        own_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        self.address = Address(own_host, desk.router.port, self.key.for_clients if self.key else b"")
        self._stop_by: float | None = None
        self._is_watchful = False

    def serve(self, on_ready: Callable[[], None]) -> None:
        """Until SIGTERM, which finishes accepted work first, or Ctrl-C, which doesn't."""
        signal.signal(signal.SIGTERM, lambda *_: self._stop_within(self._settings.drain_seconds))
        signal.signal(signal.SIGINT, lambda *_: self._stop_within(0))
        router = self._desk.router
        with contextlib.closing(router), contextlib.closing(self._crew), self._selector:
            self._selector.register(router.socket.fileno(), selectors.EVENT_READ, lambda _: None)
            if authenticator := router.authenticator:
                authenticator.answer()
                self._selector.register(
                    authenticator.socket.fileno(), selectors.EVENT_READ, lambda _: authenticator.answer()
                )
            self._crew.start(self.address.connection_string, self.key.bearer if self.key else "")
            self._run_until(lambda: bool(self._crew.fingerprint) or self._stop_by is not None)
            if self._stop_by is None:
                self._open()
                on_ready()
                self._run_until(lambda: self._stop_by is not None)
                self._drain()

    def status(self) -> dict[str, Any]:
        dispatcher, desk, settings = self._crew.dispatcher, self._desk, self._settings
        report = self._crew.report()
        return {
            **report,
            "healthy": report["healthy"] and desk.admits == "",
            "pid": os.getpid(),
            **self._stats.report(max(1, len(dispatcher.tokenizers) - 1), len(dispatcher.models)),
            "queues": {
                "clients": len(desk.open),
                "chunks": sum(map(len, desk.open.values())),
                "tokenizer_bytes": self._scheduler.unfinished[TOKENIZE],
                "model_tokens": self._scheduler.unfinished[COMPUTE],
                "held_bytes": desk.ledger.total,
            },
            "limits": {name: value for name, value in vars(settings).items() if name.endswith(("_chars", "_bytes"))},
        }

    def _open(self) -> None:
        desk, dispatcher = self._desk, self._crew.dispatcher
        gpus = sum(worker.device != "cpu" for worker in dispatcher.models)
        desk.config = desk.config._replace(chunks_in_flight=2 * len(dispatcher.tokenizers) + 32 * gpus + 6)
        self._is_watchful = gpus > 0 and usable_cores() >= 8
        desk.fingerprint, desk.admits = self._crew.fingerprint, ""
        gc.freeze()
        gc.set_threshold(20_000)

    def _drain(self) -> None:
        desk, crew = self._desk, self._crew
        desk.admits = crew.gateway_prefix
        crew.stop_gateways()
        log.info("stopping")
        self._run_until(
            lambda: (
                time.monotonic() >= (self._stop_by or 0)
                or not (desk.open or desk.router.has_output or any(worker.is_ready for worker in crew.gateways))
            )
        )

    def _stop_within(self, seconds: float) -> None:
        self._stop_by = min(time.monotonic() + seconds, self._stop_by or float("inf"))

    def _run_until(self, is_over: Callable[[], bool]) -> None:
        desk, router, dispatcher, scheduler = self._desk, self._desk.router, self._crew.dispatcher, self._scheduler
        now = next_tick = watch_until = 0.0
        while not is_over():
            # ZeroMQ's descriptor signals changes only, and says nothing when a slow client has room again.
            wait = 0 if router.has_input or now < watch_until else 0.002 if router.has_output else _TICK
            ready = self._selector.select(wait)
            for key, events in ready:
                key.data(events)
            now = time.monotonic()
            if ready and self._is_watchful and desk.ledger.total < _FEW_BYTES:
                watch_until = now + WATCH_SECONDS
            if desk.outage or now >= next_tick:
                desk.outage = self._crew.outage
            desk.read()
            if now >= next_tick:
                next_tick = now + _TICK
                self._crew.tend(now)
                desk.tend(now)
                self._stats.tend(now)
            dispatcher.dispatch()
            if scheduler.finished:
                desk.reply()
            if router.has_output:
                router.flush()


def run(channel: Channel) -> None:
    """As the child of a `Server`."""
    (settings,) = receive_setup(channel)
    front = Front(settings)
    bearer = front.key.bearer if front.key else None
    front.serve(
        lambda: channel.say_ready({"address": front.address.connection_string, "bearer": bearer, **front.status()})
    )
