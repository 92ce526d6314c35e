"""The server's status, for a terminal."""

from __future__ import annotations

from typing import Any

from umekomi.text_table import text_table

_ADVICE = {
    "tokenizer": "the tokenizers; more cores would help",
    "model": "the model; another GPU or a lower layer would help",
    "front": "the front process; larger requests or a second server would help",
    None: "none; the server has room",
}
_TOTAL_NAMES = {"requests": "chunks"}  # as on the other lines


def render(status: dict[str, Any]) -> str:
    totals, queues, periods = status["totals"], status["queues"], status["periods"]
    recently = f"in the last {periods['per_second_seconds']:.0f} s"
    rates = "{texts:,.0f} texts/s, {tokens:,.0f} tokens/s, {requests:,.0f} chunks/s".format(**status["per_second"])
    latencies = ", ".join(f"{name} {value:,.1f} ms" for name, value in status["latency_ms"].items())
    busy = ", ".join(f"{stage} {share:.0%}" for stage, share in status["busy"].items())
    counts = ", ".join(
        f"{count:,} {_TOTAL_NAMES.get(name, name.replace('_', ' '))}"
        for name, count in totals.items()
        if "seconds" not in name
    )
    lines = {
        "state": f"{'healthy' if status['healthy'] else 'NOT ANSWERING'}, up {status['uptime_seconds']:,.0f} s",
        "reload": _reload(status["reload"]),
        "keys": status["key_file_error"],
        "model": f"{status['model']} (fingerprint {status['fingerprint']})",
        "commit": status["revision"],
        "runs on": f"{status['device']}, {status['precision']}; segmenter {status['segmenter']}",
        "throughput": f"{rates}, {recently}",
        "latency": f"{latencies}, of the last {periods['latency_chunks']:,} chunks",
        "queues": "{chunks:,} chunks from {clients:,} clients; {tokenizer_bytes:,} bytes at the tokenizers, "
        "{model_tokens:,} tokens at the model".format(**queues),
        "busy": f"{busy}, {recently}",
        "bottleneck": _ADVICE[status["bottleneck"]],
        "totals": f"{counts}, since the start",
    }
    load = [f"texts/s {recently}", f"device {recently}", "texts since the start"]
    models = [
        [model["name"], model["state"], model["fingerprint"], *_load(model), " ".join(model["methods"])]
        for model in status["models"]
    ]
    workers = [
        [f"{w['role']} {w['device']}", w["model"], w["pid"] or "-", w["state"], w["restarts"], w["last_failure"]]
        for w in status["workers"]
    ]
    parts = [
        text_table([name, text] for name, text in lines.items() if text),
        text_table([["name", "state", "fingerprint", *load, "methods"], *models]),
        text_table([["user", *load], *([user["name"], *_load(user)] for user in status["users"])]),
        text_table([["worker", "model", "pid", "state", "restarts", "last failure"], *workers]),
    ]
    return "\n\n".join(parts)


def _reload(reload: dict[str, Any]) -> str:
    if reload["is_running"]:
        return "in progress"
    return f"FAILED, so nothing was changed: {reload['error']}" if reload["error"] else ""


def _load(entry: dict[str, Any]) -> list[str]:
    rates = entry["per_second"]
    return [f"{rates['texts']:,.0f}", f"{rates['device_seconds']:.0%}", f"{entry['totals']['texts']:,}"]
