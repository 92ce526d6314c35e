"""The server's status in Prometheus' format."""

from __future__ import annotations

from collections import Counter
from types import SimpleNamespace
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

_COUNTS = {
    "requests": "Chunks answered",
    "texts": "Texts answered",
    "tokens": "Tokens in the texts answered",
    "unknown_tokens": "Tokens that the vocabulary lacks",
    "windows": "Sequences made for the model",
    "errors": "Chunks that ended in an error",
    "turned_away": "Chunks that a client had to send again later",
    "dropped": "Chunks whose client left or gave up",
    "malformed": "Messages that could not be read",
    "latency_seconds": "Time from arrival to reply, summed over chunks",
}


def render(status: dict[str, Any]) -> bytes:
    totals, queues = status["totals"], status["queues"]
    restarts, ready = Counter({"segmenter": totals["segmenter_restarts"]}), Counter[str]()
    for worker in status["workers"]:
        restarts[worker["role"]] += worker["restarts"]
        ready[worker["role"]] += worker["state"] in ("idle", "busy")
    seconds = {stage: totals[f"{stage}_seconds"] for stage in status["busy"]}
    latencies = {str(int(name[1:]) / 100): value / 1000 for name, value in status["latency_ms"].items()}
    families = [
        *(CounterMetricFamily(f"umekomi_{name}", meaning, totals[name]) for name, meaning in _COUNTS.items()),
        *(
            GaugeMetricFamily(f"umekomi_queued_{name}", "Accepted and not yet answered", size)
            for name, size in queues.items()
        ),
        GaugeMetricFamily("umekomi_healthy", "Whether the server can answer", status["healthy"]),
        _labelled(CounterMetricFamily, "busy_seconds", "Time spent working, summed over workers", "stage", seconds),
        _labelled(CounterMetricFamily, "restarts", "Processes replaced", "stage", restarts),
        _labelled(GaugeMetricFamily, "ready_workers", "Workers that can take work", "stage", ready),
        _labelled(GaugeMetricFamily, "recent_latency_seconds", "Over the last 1,000 chunks", "quantile", latencies),
    ]
    return generate_latest(SimpleNamespace(collect=lambda: families))


def _labelled(kind: Any, name: str, meaning: str, label: str, values: dict[str, Any]) -> Metric:
    family = kind(f"umekomi_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
