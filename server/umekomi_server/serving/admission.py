"""Admission bounds the memory that the server holds for its clients. A client sends again what is turned away.

The capacity is split in two. The reserve is for tiny chunks alone, so that bulk work can never shut them out.
"""

from __future__ import annotations

from umekomi_server.serving.pending import ANONYMOUS, PendingChunk

_RESERVE_SHARE = 0.25
_BOOKKEEPING_BYTES = 1024  # that any chunk holds beside its texts and its reply
_Holder = tuple[bytes, str, bool]


class Admission:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._max_bytes_for_reserve = max(8192, capacity // 16_384)
        self.open_chunks: dict[bytes, dict[int, PendingChunk]] = {}  # those with no reply yet, by client and by id
        self._totals = {False: 0, True: 0}  # by `uses_reserve`
        self._held_by_caller: dict[_Holder, int] = {}

    @property
    def held_bytes(self) -> int:
        return self._totals[False] + self._totals[True]

    def admit(self, chunk: PendingChunk, estimated_bytes: int) -> bool:
        size = estimated_bytes + _BOOKKEEPING_BYTES
        chunk.uses_reserve = size <= self._max_bytes_for_reserve
        room = self._capacity * (_RESERVE_SHARE if chunk.uses_reserve else 1 - _RESERVE_SHARE)
        total = self._totals[chunk.uses_reserve]
        if held := self._held_by_caller.get(_holder(chunk), 0):
            # One caller may fill a third of the room, and callers with work here may together fill two thirds.
            fits = held + size <= room / 3 and total + size <= room * 2 / 3
        else:
            # The rest is for each caller's first chunk. That may be of any size, or a large one could never get in.
            fits = total < room
        if fits:
            self.open_chunks.setdefault(chunk.client_id, {})[chunk.id] = chunk
            self._set_held_bytes(chunk, size)
        return fits

    def resize(self, chunk: PendingChunk, size: int) -> None:
        """Replace the estimate with the real size, which is known once the chunk is tokenized."""
        self._set_held_bytes(chunk, size + _BOOKKEEPING_BYTES)

    def close(self, chunk: PendingChunk) -> None:
        """The chunk is answered or dropped. Its reply still takes memory until `release`."""
        chunks = self.open_chunks[chunk.client_id]
        del chunks[chunk.id]
        if not chunks:
            del self.open_chunks[chunk.client_id]

    def release(self, chunk: PendingChunk) -> None:
        self._set_held_bytes(chunk, 0)

    def _set_held_bytes(self, chunk: PendingChunk, size: int) -> None:
        caller, change = _holder(chunk), size - chunk.held_bytes
        chunk.held_bytes = size
        self._totals[chunk.uses_reserve] += change
        if held := self._held_by_caller.pop(caller, 0) + change:
            self._held_by_caller[caller] = held


def _holder(chunk: PendingChunk) -> _Holder:
    """All the connections of a user with a key count as one caller."""
    if chunk.user == ANONYMOUS:
        return chunk.client_id, chunk.caller, chunk.uses_reserve
    return b"", chunk.user, chunk.uses_reserve
