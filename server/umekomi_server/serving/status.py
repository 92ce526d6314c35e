"""The part of a server's status that is about its work: the models, users, workers and queues."""

from __future__ import annotations

from typing import Any

from umekomi_server.processes.supervisor import Worker
from umekomi_server.serving.admission import Admission
from umekomi_server.serving.catalog import Catalog
from umekomi_server.serving.deployment import Deployment
from umekomi_server.serving.stats import Stats


def work_status(catalog: Catalog, workers: list[Worker], admission: Admission, stats: Stats) -> dict[str, Any]:
    tokenizers = {name: deployment.tokenizers.bulk_count for name, deployment in catalog.served.items()}
    report = stats.report(tokenizers, catalog.device_queues.worker_count)
    schedulers = [deployment.scheduler for deployment in catalog.by_id.values()]
    return report | {
        "models": [deployment.describe() | report["models"][name] for name, deployment in catalog.served.items()],
        "workers": [_worker_status(worker, catalog.by_id.get(worker.deployment_id)) for worker in workers],
        "queues": {
            "clients": len(admission.open_chunks),
            "chunks": sum(map(len, admission.open_chunks.values())),
            "tokenizer_bytes": sum(scheduler.unfinished_bytes for scheduler in schedulers),
            "model_tokens": sum(scheduler.unfinished_tokens for scheduler in schedulers),
            "held_bytes": admission.held_bytes,
        },
    }


def _worker_status(worker: Worker, deployment: Deployment | None) -> dict[str, Any]:
    if worker.is_ready:
        state = "busy" if deployment and deployment.is_busy(worker) else "idle"
    else:
        state = "crash loop" if worker.crashes_in_a_row > 2 else "starting"
    return {
        "role": worker.role.value,
        "model": worker.model,
        "device": deployment.devices.get(worker, "") if deployment else "",
        "pid": worker.child.process.pid if worker.child else None,
        "state": state,
        "restarts": worker.restarts,
        "last_failure": worker.last_failure,
        "batch_tokens": deployment.models.batch_tokens(worker) if deployment else 0,
    }
