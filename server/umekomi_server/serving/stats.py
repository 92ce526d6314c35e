"""Counts and recent rates: for the whole server, for each model and for each user. They hold no user text."""

from __future__ import annotations

import time
from collections import Counter, defaultdict, deque
from typing import Any, NamedTuple

from umekomi_server.logs import log
from umekomi_server.serving.pending import PendingChunk, Task

_COUNTED = ("requests", "texts", "tokens", "unknown_tokens", "windows", "errors", "turned_away", "dropped", "malformed")
_TIMED = ("front_seconds", "tokenizer_seconds", "model_seconds", "latency_seconds")
_RECENT_SECONDS = 10
# What is shown for each user and model, with its name among the whole server's totals.
_LOAD = {name: name for name in ("requests", "texts", "tokens", "errors")} | {"device_seconds": "model_seconds"}

Counts = dict[str, float]


class _Snapshot(NamedTuple):
    at: float
    whole: Counts
    by_model: dict[str, Counts]
    by_user: dict[str, Counts]


class ModelStats:
    """What is counted under one model's name. It goes on through reloads."""

    def __init__(self) -> None:
        self.totals: Counts = defaultdict(int)  # of what is not counted by user
        self.by_user: dict[str, Counts] = defaultdict(lambda: defaultdict(int))

    def count_batch(self, tasks: list[Task], seconds: float) -> None:
        """Divide a model worker's time among the users of its batch."""
        price = seconds / (sum([task.cost for task in tasks]) or 1)
        for task in tasks:
            self.by_user[task.chunk.user]["model_seconds"] += task.cost * price


class Stats:
    def __init__(self) -> None:
        self.totals: Counts = defaultdict(int)  # of what is not counted by model
        self.by_model: dict[str, ModelStats] = defaultdict(ModelStats)
        self._latencies: deque[float] = deque(maxlen=1000)
        self._first = self._last_logged = self._snapshot(time.monotonic())
        self._snapshots = deque([self._first], maxlen=_RECENT_SECONDS)

    def count_answer(self, chunk: PendingChunk, model: str, now: float) -> None:
        counts, latency = self.by_model[model].by_user[chunk.user], now - chunk.arrived_at
        counts["requests"] += 1
        counts["texts"] += chunk.text_count
        counts["tokens"] += chunk.token_count
        counts["latency_seconds"] += latency
        self._latencies.append(latency)

    def count_error(self, user: str, model: str) -> None:
        self.by_model[model].by_user[user]["errors"] += 1

    def take_snapshot(self, now: float) -> None:
        """Keep the totals of each of the last seconds, from which the recent rates are worked out."""
        if now - self._snapshots[-1].at >= 1:
            self._snapshots.append(self._snapshot(now))

    def log_usage(self, now: float, period: float) -> None:
        """Log one line in each period, unless nobody has used the server."""
        if now - self._last_logged.at < period:
            return
        before, self._last_logged = self._last_logged, self._snapshot(now)
        loads = {
            user: _load(counts, before.by_user.get(user, {})) for user, counts in self._last_logged.by_user.items()
        }
        usage = {user: load for user, load in loads.items() if any(load.values())}
        form = "{} {texts:,} texts, {tokens:,} tokens, {device_seconds:,.1f} s of a device, {errors:,} errors"
        if summary := "; ".join(form.format(user, **load) for user, load in usage.items()):
            fields = {"seconds": round(now - before.at), "summary": summary, "usage": usage}
            log.info("use in the last %(seconds)d s: %(summary)s", fields)

    def report(self, tokenizers: dict[str, int], model_workers: int) -> dict[str, Any]:
        """`tokenizers` says how many do each served model's bulk work. The result's "models" is a dict by name too."""
        before, current = self._snapshots[0], self._snapshot(time.monotonic())
        seconds = current.at - before.at

        def rate(name: str, counts: Counts = current.whole, earlier: Counts = before.whole) -> float:
            return (counts.get(name, 0) - earlier.get(name, 0)) / seconds

        def figures(counts: Counts, earlier: Counts) -> dict[str, Counts]:
            rates = {name: round(change / seconds, 3) for name, change in _load(counts, earlier).items()}
            return {"totals": _load(counts, {}), "per_second": rates}

        models = {name: (current.by_model.get(name, {}), before.by_model.get(name, {})) for name in tokenizers}
        users = {name: (current.by_user[name], before.by_user.get(name, {})) for name in sorted(current.by_user)}
        busy = {
            "front": rate("front_seconds"),
            "tokenizer": max(rate("tokenizer_seconds", *models[name]) / count for name, count in tokenizers.items()),
            "model": rate("model_seconds") / max(1, model_workers),
        }
        busy = {stage: round(min(1.0, share), 3) for stage, share in busy.items()}
        busiest = max(busy, key=busy.__getitem__)
        ordered, uptime = sorted(self._latencies) or [0.0], round(current.at - self._first.at, 1)
        periods = {"totals_seconds": uptime, "per_second_seconds": round(seconds, 1)}
        return {
            "uptime_seconds": uptime,
            "periods": periods | {"latency_chunks": len(self._latencies)},
            "totals": {name: current.whole.get(name, 0) for name in (*_COUNTED, "segmenter_restarts", *_TIMED)},
            "per_second": {name: round(rate(name), 1) for name in ("requests", "texts", "tokens")},
            "latency_ms": {f"p{n}": round(1000 * ordered[len(ordered) * n // 100], 2) for n in (50, 90, 99)},
            "busy": busy,
            "bottleneck": busiest if busy[busiest] > 0.7 else None,
            "models": {name: figures(*both) for name, both in models.items()},
            "users": [{"name": name, **figures(*both)} for name, both in users.items()],
        }

    def _snapshot(self, now: float) -> _Snapshot:
        whole: Any = Counter(self.totals | {"front_seconds": time.thread_time()})
        by_model: dict[str, Any] = {}
        by_user: dict[str, Any] = defaultdict(Counter)
        for model, stats in self.by_model.items():
            by_model[model] = Counter(stats.totals)
            for user, counts in stats.by_user.items():
                by_model[model].update(counts)
                by_user[user].update(counts)
            whole.update(by_model[model])
        return _Snapshot(now, whole, by_model, by_user)


def _load(counts: Counts, earlier: Counts) -> Counts:
    return {shown: round(counts.get(name, 0) - earlier.get(name, 0), 4) for shown, name in _LOAD.items()}
