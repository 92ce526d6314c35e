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
_LOAD = {name: _COUNTS[name] for name in ("requests", "texts", "tokens", "errors")}
_LOAD["device_seconds"] = "Time on a GPU or on the CPU's cores"


def render(status: dict[str, Any]) -> bytes:
    totals, queues = status["totals"], status["queues"]
    restarts, ready = Counter({"segmenter": totals["segmenter_restarts"]}), Counter[str]()
    for worker in status["workers"]:
        restarts[worker["role"]] += worker["restarts"]
        ready[worker["role"]] += worker["state"] in ("idle", "busy")
    seconds = {stage: totals[f"{stage}_seconds"] for stage in status["busy"]}
    latencies = {str(int(name[1:]) / 100): value / 1000 for name, value in status["latency_ms"].items()}
    families = [
        *(
            CounterMetricFamily(f"umekomi_{name}", f"{meaning}, since the start", totals[name])
            for name, meaning in _COUNTS.items()
        ),
        *(
            GaugeMetricFamily(f"umekomi_queued_{name}", "Accepted and not yet answered, now", size)
            for name, size in queues.items()
        ),
        GaugeMetricFamily("umekomi_healthy", "Whether the server can answer", status["healthy"]),
        _labelled(
            CounterMetricFamily,
            "busy_seconds",
            "Time spent working since the start, summed over workers",
            "stage",
            seconds,
        ),
        _labelled(CounterMetricFamily, "restarts", "Replacements of the present workers", "stage", restarts),
        _labelled(GaugeMetricFamily, "ready_workers", "Workers that can take work", "stage", ready),
        _labelled(GaugeMetricFamily, "recent_latency_seconds", "Over the last 1,000 chunks", "quantile", latencies),
        CounterMetricFamily("umekomi_reloads", "Reloads that have ended, since the start", status["reload"]["count"]),
        GaugeMetricFamily("umekomi_last_reload_failed", "Whether it did", bool(status["reload"]["error"])),
    ]
    for label in ("model", "user"):
        for name, meaning in _LOAD.items():
            values = {entry["name"]: entry["totals"][name] for entry in status[f"{label}s"]}
            families.append(
                _labelled(CounterMetricFamily, f"{label}_{name}", f"{meaning}, since the start", label, values)
            )
    is_ready = {model["name"]: model["state"] == "ready" for model in status["models"]}
    families.append(_labelled(GaugeMetricFamily, "model_ready", "Whether the model can answer", "model", is_ready))
    return generate_latest(SimpleNamespace(collect=lambda: families))


def _labelled(kind: Any, name: str, meaning: str, label: str, values: dict[str, Any]) -> Metric:
    family = kind(f"umekomi_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
