"""The gateways, as the front process sees them. Each is a child process that uses the server as any client does."""

from __future__ import annotations

import dataclasses
import hashlib
import os
from collections.abc import Iterable, Sequence

from umekomi_server.processes.messages import (
    HEARTBEAT_SECONDS,
    Directory,
    GatewayReady,
    GatewaySetup,
    HttpUser,
    RequestFailed,
    Route,
    RouteReleased,
    Stop,
)
from umekomi_server.processes.supervisor import Died, Event, Role, Started, Supervisor, Worker
from umekomi_server.serving.deployment import Deployment
from umekomi_server.serving.stats import Stats
from umekomi_server.serving.users import Users
from umekomi_server.settings import ServerSettings
from umekomi_server.spec.model_spec import Scoring
from umekomi_shared.addresses import Address


class GatewayWorkers:
    def __init__(
        self, settings: ServerSettings, supervisor: Supervisor, address: Address, users: Users | None, stats: Stats
    ) -> None:
        self._settings, self._supervisor, self._users, self._stats = settings, supervisor, users, stats
        self._address = dataclasses.replace(address, key=users.gateway_credentials if users else b"").connection_string
        self.caller_prefix = os.urandom(8).hex()  # of the callers whose requests come through these gateways
        self.workers: list[Worker] = []
        self._ports: dict[Worker, Sequence[int]] = {}
        self._directory = Directory([], [])
        self._deployment_ids: dict[Worker, set[str]] = {}  # that each running gateway may still send chunks to
        self._silent_seconds: dict[Worker, float] = {}
        self._is_stopping = False

    @property
    def deployment_ids(self) -> set[str]:
        return set().union(*self._deployment_ids.values())

    def announce(self, served: Iterable[Deployment]) -> None:
        """Tell the gateways of the models and the users as they are now."""
        routes = list(map(_route_to, served))
        users = []
        if self._users:
            for id, name in self._users.names.items():
                users.append(HttpUser(name, id, hashlib.sha256(self._users.keys.bearer(name).encode()).digest()))
        self._directory = Directory(routes, users)
        for worker in self._deployment_ids:
            self._send_directory(worker)

    def _send_directory(self, worker: Worker) -> None:
        self._deployment_ids.setdefault(worker, set()).update(route.deployment_id for route in self._directory.routes)
        self._supervisor.send(worker, self._directory)

    @property
    def ports(self) -> dict[str, Sequence[int] | None]:
        return {worker.role.value: self._ports.get(worker) for worker in self.workers}

    @property
    def is_any_running(self) -> bool:
        return any(worker.is_ready for worker in self.workers)

    @property
    def are_all_ready(self) -> bool:
        return all(worker.is_ready for worker in self.workers)

    def kill_stuck(self, tick_seconds: float, stuck_seconds: float) -> None:
        """Call this at each tick. Silence is counted in ticks, so that a pause of the whole server doesn't count."""
        for worker in self.workers:
            silence = self._silent_seconds[worker] = self._silent_seconds.get(worker, 0) + tick_seconds
            if worker.is_ready and silence > stuck_seconds + 2 * HEARTBEAT_SECONDS:
                self._supervisor.kill(worker, f"was stuck for {silence:.0f} s")

    def start(self) -> None:
        if self._settings.http_port is not None:
            self.workers.append(self._supervisor.add(Role.HTTP))
        if self._settings.bert_serving_ports:
            self.workers.append(self._supervisor.add(Role.BERT_SERVING))

    def handle(self, event: Event) -> None:
        worker = event.worker
        self._silent_seconds.pop(worker, None)
        if isinstance(event, Died):
            self._deployment_ids.pop(worker, None)
            if self._is_stopping:
                self.workers.remove(worker)
                self._supervisor.remove(worker)
        elif not worker.child:
            pass  # It has died since, and that event follows.
        elif isinstance(event, Started):
            settings, ports = dataclasses.asdict(self._settings), self._ports.get(worker)
            self._supervisor.send_setup(worker, GatewaySetup(settings, self._address, self.caller_prefix, ports))
            self._send_directory(worker)
        elif isinstance(event.message, GatewayReady):
            self._ports[worker] = event.message.ports
            self._supervisor.mark_ready(worker)
        elif isinstance(event.message, RequestFailed):
            self._stats.count_error(*event.message)
        elif isinstance(event.message, RouteReleased):
            self._deployment_ids[worker].discard(event.message.deployment_id)

    def stop(self) -> None:
        """Each gateway exits once it has answered the requests that it has."""
        self._is_stopping = True
        for worker in self.workers:
            if worker.is_ready:
                self._supervisor.send(worker, Stop())


def _route_to(deployment: Deployment) -> Route:
    spec = deployment.pipeline.spec
    return Route(
        deployment.name,
        deployment.id,
        deployment.fingerprint,
        deployment.settings.max_reply_bytes,
        spec.max_length,
        tuple(deployment.pipeline.methods),
        spec.prompts,
        spec.labels,
        spec.scoring is Scoring.REGRESSION,
    )
