"""The server's status, for a terminal."""

from __future__ import annotations

from typing import Any

_ADVICE = {
    "tokenizer": "the tokenizers; more cores would help",
    "model": "the model; another GPU or a lower layer would help",
    "front": "the front process; larger requests or a second server would help",
    None: "none; the server has room",
}
_TOTAL_NAMES = {"requests": "chunks"}  # as on the other lines


def render(status: dict[str, Any]) -> str:
    totals, queues, rates = status["totals"], status["queues"], status["per_second"]
    lines = {
        "state": f"{'healthy' if status['healthy'] else 'NOT ANSWERING'}, up {status['uptime_seconds']:,.0f} s",
        "model": f"{status['model']} (fingerprint {status['fingerprint']})",
        **({"commit": status["revision"]} if status.get("revision") else {}),
        "runs on": f"{status['device']}, {status['precision']}; segmenter {status['segmenter']}",
        "throughput": "{texts:,.0f} texts/s, {tokens:,.0f} tokens/s, {requests:,.0f} chunks/s".format(**rates),
        "latency": ", ".join(f"{name} {value:,.1f} ms" for name, value in status["latency_ms"].items()),
        "queues": "{chunks:,} chunks from {clients:,} clients; {tokenizer_bytes:,} bytes at the tokenizers, "
        "{model_tokens:,} tokens at the model".format(**queues),
        "busy": ", ".join(f"{stage} {share:.0%}" for stage, share in status["busy"].items()),
        "bottleneck": _ADVICE[status["bottleneck"]],
        "totals": ", ".join(
            f"{count:,} {_TOTAL_NAMES.get(name, name.replace('_', ' '))}"
            for name, count in totals.items()
            if "seconds" not in name
        ),
    }
    workers = [
        f"{worker['role'] + ' ' + worker['device']:<16}{worker['pid'] or '-':<9}{worker['state']:<12}"
        f"{worker['restarts']:<10}{worker['last_failure']}".rstrip()
        for worker in status["workers"]
    ]
    heading = f"{'worker':<16}{'pid':<9}{'state':<12}{'restarts':<10}last failure"
    return "\n".join([*(f"{name:<12}{text}" for name, text in lines.items()), "", heading, *workers])
