"""How much the server holds for whom, and whether it takes more. What it turns away, the client sends again."""

from __future__ import annotations

from umekomi_server.outputs.plan import Plan
from umekomi_server.serving.scheduler import PendingChunk

_OVERHEAD = 1024


def estimate(body: int, rows: int, plan: Plan) -> int:
    """The most that a chunk is likely to hold at any time: its text, its tokens, and its reply."""
    return _OVERHEAD + plan.estimate_bytes(body, rows)


class Ledger:
    """A quarter of the capacity is for slight chunks alone, so that bulk work can never shut them out."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._totals = {False: 0, True: 0}
        self._held: dict[tuple[bytes, str, bool], int] = {}

    @property
    def total(self) -> int:
        return self._totals[False] + self._totals[True]

    def admit(self, chunk: PendingChunk, size: int) -> bool:
        """Those who hold something stop first, so there is room for a newcomer's chunk, however large."""
        chunk.is_slight = size <= max(8192, self.capacity // 16_384)
        room, total = self.capacity * (0.25 if chunk.is_slight else 0.75), self._totals[chunk.is_slight]
        held = self._held.get((chunk.client, chunk.caller, chunk.is_slight), 0)
        fits = (held + size <= room / 3 and total + size <= room * 2 / 3) if held else total < room
        if fits:
            self.charge(chunk, size)
        return fits

    def charge(self, chunk: PendingChunk, size: int) -> None:
        """Set what a chunk holds. Zero releases it."""
        holder, change = (chunk.client, chunk.caller, chunk.is_slight), size - chunk.charge
        chunk.charge = size
        self._totals[chunk.is_slight] += change
        if held := self._held.pop(holder, 0) + change:
            self._held[holder] = held
