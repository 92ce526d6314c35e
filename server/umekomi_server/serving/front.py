"""The front process's loop. It has one thread, never blocks on a client or a worker, and imports no torch."""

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
from umekomi_server.processes.channel import BUSY_POLL_SECONDS, Channel
from umekomi_server.processes.child import log
from umekomi_server.processes.machine import usable_cores
from umekomi_server.processes.messages import FrontReady, FrontSetup
from umekomi_server.processes.supervisor import Died, Supervisor, Worker
from umekomi_server.serving.access import Key
from umekomi_server.serving.admission import Admission
from umekomi_server.serving.client_socket import ClientSocket
from umekomi_server.serving.deployment import Deployment
from umekomi_server.serving.gateway_workers import GatewayWorkers
from umekomi_server.serving.outbox import Outbox
from umekomi_server.serving.replies import Replies
from umekomi_server.serving.requests import Requests, ServerState
from umekomi_server.serving.stats import Stats
from umekomi_server.settings import Settings
from umekomi_shared.addresses import Address
from umekomi_shared.errors import ServerError, SetupError
from umekomi_shared.messages import ReplyKind

_TICK_SECONDS = 0.1
_OUTBOX_RETRY_SECONDS = 0.002
_READS_PER_STEP = 64  # More would keep the workers waiting for their next batch.
# Polling without sleeping takes a core. It is done only where cores are plenty, and only while the server holds so
# little that the work must be small requests.
_BUSY_POLL_MIN_CORES, _BUSY_POLL_MAX_BYTES = 8, 1 << 20


class Front:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.key = Key.load(settings.key_file) if settings.needs_key else None
        pipeline = Pipeline(settings)
        self._selector, self._stats = selectors.DefaultSelector(), Stats()
        self._supervisor = Supervisor(self._selector)
        self._socket = ClientSocket(settings, self.key)
        own_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        self.address = Address(own_host, self._socket.port, self.key.for_clients if self.key else b"")
        self._admission = Admission(settings.max_queued_bytes)
        self._deployment = Deployment(settings, pipeline, self._supervisor, self._admission, self._stats)
        self._gateways = GatewayWorkers(settings, self._supervisor, self.address, self.key)
        self._outbox = Outbox(self._socket.router, self._admission)
        self._replies = Replies(self._outbox, self._admission, self._deployment, self._stats)
        self._requests = Requests(
            settings, self._deployment, self._admission, self._replies, self._stats, self._gateways.caller_prefix
        )
        self._state = ServerState.STARTING
        self._stop_deadline: float | None = None
        self._next_tick = self._busy_poll_until = 0.0
        self._busy_polls = False

    def _step(self) -> None:
        """One turn of the loop. A request passes through these in order, though over several turns."""
        may_have_requests, now = self._wait(), time.monotonic()
        for client_id, frame in self._socket.receive(_READS_PER_STEP) if may_have_requests else ():
            if status_request := self._requests.handle(client_id, frame, self._state):
                self._replies.send(client_id, ReplyKind.ANSWER, status_request.id, self.status())
        if now >= self._next_tick:
            self._tick(now)
        self._deployment.dispatch()
        if finished := self._deployment.scheduler.take_finished():
            self._replies.answer(finished)
        if self._outbox.has_backlog:
            self._outbox.flush()
        while self._outbox.departed:
            self._requests.drop_client(self._outbox.departed.pop())

    def _wait(self) -> bool:
        """Sleep until a socket is ready, and handle the workers' messages. Return whether a request may be waiting."""
        # ZeroMQ's descriptor signals only changes. It stays silent about messages that are already waiting, and about
        # a slow client that has room for replies again.
        may_have_requests = self._socket.has_input
        if may_have_requests or (self._busy_polls and time.monotonic() < self._busy_poll_until):
            timeout = 0.0
        else:
            timeout = _OUTBOX_RETRY_SECONDS if self._outbox.has_backlog else _TICK_SECONDS
        ready = self._selector.select(timeout)
        for key, mask in ready:
            if isinstance(key.data, Worker):
                self._supervisor.read(key.data, mask)
            elif key.data is self._socket:
                may_have_requests = True
            else:
                key.data.answer()  # the authenticator
        self._handle_worker_events()
        if ready and self._busy_polls and self._admission.held_bytes < _BUSY_POLL_MAX_BYTES:
            self._busy_poll_until = time.monotonic() + BUSY_POLL_SECONDS
        return may_have_requests

    def _handle_worker_events(self) -> None:
        events = self._supervisor.events
        while events:
            event = events.popleft()
            if isinstance(event, Died) and self._state is ServerState.STARTING:
                worker = event.worker
                raise SetupError(event.reason or f"while starting, a {worker.role.value} worker {worker.last_failure}")
            (self._gateways if event.worker in self._gateways.workers else self._deployment).handle(event)

    def _tick(self, now: float) -> None:
        """The checks that are made ten times a second."""
        self._next_tick = now + _TICK_SECONDS
        self._deployment.check_workers(now)
        if self._state is not ServerState.STARTING:  # The first start may have a large model to download.
            self._supervisor.kill_slow_starters(now)
        self._handle_worker_events()
        self._supervisor.restart_due(now)
        self._handle_worker_events()
        if outage := self._deployment.outage:
            for chunks in self._admission.open_chunks.values():
                for chunk in chunks.values():
                    self._deployment.scheduler.fail(chunk, ServerError(outage))
        self._replies.probe_waiting_clients(now)
        self._stats.take_snapshot(now)

    def serve(self, on_ready: Callable[[], None]) -> None:
        """Run until SIGTERM, which finishes the accepted work first, or until Ctrl-C, which doesn't."""
        signal.signal(signal.SIGTERM, lambda *_: self._stop_within(self._settings.drain_seconds))
        signal.signal(signal.SIGINT, lambda *_: self._stop_within(0))
        with contextlib.closing(self._socket), contextlib.closing(self._supervisor), self._selector:
            self._start()
            if self._stop_deadline is None:
                self._open()
                on_ready()
                while self._stop_deadline is None:
                    self._step()
                self._drain()

    def _start(self) -> None:
        self._selector.register(self._socket.router.fileno(), selectors.EVENT_READ, self._socket)
        if authenticator := self._socket.authenticator:
            authenticator.answer()
            self._selector.register(authenticator.socket.fileno(), selectors.EVENT_READ, authenticator)
        self._deployment.start()
        self._gateways.start()
        self._handle_worker_events()
        while self._stop_deadline is None and not all(worker.is_ready for worker in self._supervisor.workers):
            self._step()

    def _open(self) -> None:
        self._deployment.open()
        self._busy_polls = self._deployment.models.wants_busy_polling and usable_cores() >= _BUSY_POLL_MIN_CORES
        self._state = ServerState.SERVING
        # The loop makes many short-lived objects and few cycles, so the garbage collector can run seldom.
        gc.freeze()
        gc.set_threshold(20_000)

    def _drain(self) -> None:
        self._state = ServerState.DRAINING
        self._gateways.stop()
        log.info("stopping")
        while time.monotonic() < (self._stop_deadline or 0) and (
            self._admission.open_chunks or self._outbox.has_backlog or self._gateways.is_any_running
        ):
            self._step()

    def _stop_within(self, seconds: float) -> None:
        self._stop_deadline = min(time.monotonic() + seconds, self._stop_deadline or float("inf"))

    def status(self) -> dict[str, Any]:
        deployment, open_chunks = self._deployment, self._admission.open_chunks
        limits = {name: value for name, value in vars(self._settings).items() if name.endswith(("_chars", "_bytes"))}
        return {
            **deployment.describe(),
            "healthy": self._state is ServerState.SERVING and deployment.can_answer,
            "ports": self._gateways.ports,
            "workers": list(map(self._worker_status, self._supervisor.workers)),
            "pid": os.getpid(),
            **self._stats.report(deployment.tokenizers.bulk_count, len(deployment.models.workers)),
            "queues": {
                "clients": len(open_chunks),
                "chunks": sum(map(len, open_chunks.values())),
                "tokenizer_bytes": deployment.scheduler.unfinished_bytes,
                "model_tokens": deployment.scheduler.unfinished_tokens,
                "held_bytes": self._admission.held_bytes,
            },
            "limits": limits,
        }

    def _worker_status(self, worker: Worker) -> dict[str, Any]:
        if worker.is_ready:
            state = "busy" if self._deployment.is_busy(worker) else "idle"
        else:
            state = "crash loop" if worker.crashes_in_a_row > 2 else "starting"
        return {
            "role": worker.role.value,
            "device": self._deployment.devices.get(worker, ""),
            "pid": worker.child.process.pid if worker.child else None,
            "state": state,
            "restarts": worker.restarts,
            "last_failure": worker.last_failure,
            "batch_tokens": self._deployment.models.batch_tokens(worker),
        }


def run(channel: Channel) -> None:
    """Run the front process as the child of a `Server`."""
    setup: FrontSetup = channel.receive()
    front = Front(Settings(**setup.settings))
    address, bearer_key = front.address.connection_string, front.key.bearer if front.key else None
    front.serve(lambda: channel.send_ready(FrontReady(address, bearer_key, front.status()["ports"])))
