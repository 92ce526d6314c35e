"""Counts and recent rates. They hold no user text."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

_COUNTED = ("requests", "texts", "tokens", "unknown_tokens", "windows", "errors", "turned_away", "dropped", "malformed")
_TIMED = ("front_seconds", "tokenizer_seconds", "model_seconds", "latency_seconds")
_RECENT_SECONDS = 10


class Stats:
    def __init__(self) -> None:
        self.totals: dict[str, float] = dict.fromkeys((*_COUNTED, "segmenter_restarts", *_TIMED), 0)
        self._latencies: deque[float] = deque(maxlen=1000)
        self._began = time.monotonic()
        self._snapshots = deque([(self._began, self._current_totals())], maxlen=_RECENT_SECONDS)

    def count_answer(self, texts: int, tokens: int, latency: float) -> None:
        totals = self.totals
        totals["requests"] += 1
        totals["texts"] += texts
        totals["tokens"] += tokens
        totals["latency_seconds"] += latency
        self._latencies.append(latency)

    def take_snapshot(self, now: float) -> None:
        """Keep the totals of each of the last seconds, from which the recent rates are worked out."""
        if now - self._snapshots[-1][0] >= 1:
            self._snapshots.append((now, self._current_totals()))

    def report(self, tokenizers: int, models: int) -> dict[str, Any]:
        (then, before), now, totals = self._snapshots[0], time.monotonic(), self._current_totals()
        rates = {name: (totals[name] - before[name]) / (now - then) for name in totals}
        counts = {"front": 1, "tokenizer": tokenizers, "model": models}
        busy = {stage: round(min(1.0, rates[f"{stage}_seconds"] / count), 3) for stage, count in counts.items()}
        busiest = max(busy, key=busy.__getitem__)
        ordered = sorted(self._latencies) or [0.0]
        return {
            "uptime_seconds": round(now - self._began, 1),
            "totals": totals,
            "per_second": {name: round(rates[name], 1) for name in ("requests", "texts", "tokens")},
            "latency_ms": {f"p{n}": round(1000 * ordered[len(ordered) * n // 100], 2) for n in (50, 90, 99)},
            "busy": busy,
            "bottleneck": busiest if busy[busiest] > 0.7 else None,
        }

    def _current_totals(self) -> dict[str, float]:
        return self.totals | {"front_seconds": time.thread_time()}
