"""Sizing a model worker's batches by its measured speed, so that each takes the time that its device asks for."""

from __future__ import annotations

from umekomi_server.model.devices.pace import Pace
from umekomi_server.serving.pending import Task

_SMOOTHING = 0.3  # the weight of the latest batch


class BatchSize:
    def __init__(self, pace: Pace) -> None:
        self.pace = pace
        self.tokens: float = pace.first_batch_tokens
        # This first guess has the weight of a single token, so the first batch all but replaces it.
        self._recent_seconds, self._recent_work = pace.batch_seconds / pace.first_batch_tokens, 1.0

    @property
    def seconds_per_token(self) -> float:
        """Of a token that runs through all the layers."""
        return self._recent_seconds / self._recent_work

    def budget(self, expects_small_requests: bool) -> float:
        """While nobody needs quick answers, batches are twice as large, which splits more evenly among CPU cores."""
        return self.tokens if expects_small_requests else min(2 * self.tokens, self.pace.max_batch_tokens)

    def update(self, tasks: list[Task], seconds: float) -> None:
        pace = self.pace
        if tasks[0].crashes:  # It ran one window at a time.
            return
        # A token that stops at a low layer counts for less, since the next batch may need all the layers.
        work = sum([task.work for task in tasks])
        self._recent_seconds += _SMOOTHING * (seconds - self._recent_seconds)
        self._recent_work += _SMOOTHING * (work - self._recent_work)
        # A batch that is too small to fill the device says little about its speed, unless even that took too long.
        if sum([task.cost for task in tasks]) < self.tokens / 4 and seconds <= pace.batch_seconds:
            return
        fitting = min(2 * self.tokens, work * pace.batch_seconds / seconds)
        smoothed = (1 - _SMOOTHING) * self.tokens + _SMOOTHING * fitting
        self.tokens = min(pace.max_batch_tokens, max(pace.first_batch_tokens / 4, smoothed))
