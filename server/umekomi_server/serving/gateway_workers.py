"""The gateways, as the front process sees them. Each is a child process that uses the server as any client does."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence

from umekomi_server.processes.messages import GatewayReady, GatewaySetup, Stop
from umekomi_server.processes.supervisor import Died, Event, Received, Role, Started, Supervisor, Worker
from umekomi_server.serving.access import Key
from umekomi_server.settings import Settings
from umekomi_shared.addresses import Address


class GatewayWorkers:
    def __init__(self, settings: Settings, supervisor: Supervisor, address: Address, key: Key | None) -> None:
        self._settings, self._supervisor = settings, supervisor
        self._address, self._bearer_key = address.connection_string, key.bearer if key else ""
        self.caller_prefix = os.urandom(8).hex()  # of the callers whose requests come through these gateways
        self.workers: list[Worker] = []
        self._ports: dict[Worker, Sequence[int]] = {}
        self._is_stopping = False

    @property
    def ports(self) -> dict[str, Sequence[int] | None]:
        return {worker.role.value: self._ports.get(worker) for worker in self.workers}

    @property
    def is_any_running(self) -> bool:
        return any(worker.is_ready for worker in self.workers)

    def start(self) -> None:
        if self._settings.http_port is not None:
            self.workers.append(self._supervisor.add(Role.HTTP))
        if self._settings.bert_serving_ports:
            self.workers.append(self._supervisor.add(Role.BERT_SERVING))

    def handle(self, event: Event) -> None:
        worker = event.worker
        if isinstance(event, Started):
            settings, ports = dataclasses.asdict(self._settings), self._ports.get(worker)
            setup = GatewaySetup(settings, self._address, self._bearer_key, self.caller_prefix, ports)
            self._supervisor.send_setup(worker, setup)
        elif isinstance(event, Received) and isinstance(event.message, GatewayReady) and worker.child:
            self._ports[worker] = event.message.ports
            self._supervisor.mark_ready(worker)
        elif isinstance(event, Died) and self._is_stopping:
            self.workers.remove(worker)
            self._supervisor.remove(worker)

    def stop(self) -> None:
        """Each gateway exits once it has answered the requests that it has."""
        self._is_stopping = True
        for worker in self.workers:
            if worker.is_ready:
                self._supervisor.send(worker, Stop())
