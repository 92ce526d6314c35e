"""Windows laid end to end, with no padding."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from umekomi_server.spec.tokens import ID, SECOND, WINDOW

_MIN_SHARD_TOKENS = 200  # tokens; under this, reading the weights once for each lane costs more than lanes save


class Inputs(NamedTuple):
    """For each token, on the device: its id, segment and position, and the bounds of its window."""

    ids: torch.Tensor
    segments: torch.Tensor
    positions: torch.Tensor
    starts: torch.Tensor
    ends: torch.Tensor
    runs: list[tuple[int, int]]  # the length and the number of each run of equally long windows

    @classmethod
    def of(cls, table: torch.Tensor, runs: list[tuple[int, int]]) -> Inputs:
        ids, segments, positions, starts, ends = table.unbind()
        return cls(ids, segments, positions, starts, ends, runs)


class Shard(NamedTuple):
    """A stretch of a batch that can run by itself."""

    start: int
    end: int
    runs: list[tuple[int, int]]


class PackedBatch:
    """The windows lie in up to `shards` lanes, each sorted by length. With 0 they lie as given."""

    def __init__(self, tokens: np.ndarray, shards: int) -> None:
        count = len(tokens)
        (firsts,) = (tokens & WINDOW).nonzero()
        lengths = np.concatenate([firsts[1:], [count]]) - firsts
        self.tokens, self.lengths = tokens, lengths
        self.firsts = firsts  # where each window begins in `tokens`
        self.starts = firsts  # and where in `table`
        self._rows: np.ndarray | None = None
        self.shards = [Shard(0, count, [(count, 1)])]
        if shards and len(lengths) > 1:
            order, self.shards = _dealt(lengths.tolist(), shards)
            self.starts = np.empty_like(firsts)
            self.starts[order] = np.cumsum(lengths[order]) - lengths[order]
            self._rows = np.arange(count) + np.repeat(self.starts - firsts, lengths)
            tokens = np.empty_like(tokens)
            tokens[self._rows] = self.tokens
            firsts, lengths = self.starts[order], lengths[order]
        self.table = table = np.empty((5, count), np.int32)  # the columns of `Inputs`
        table[0], table[1] = tokens & ID, tokens & SECOND != 0
        table[3], table[4] = firsts.repeat(lengths), (firsts + lengths).repeat(lengths)
        table[2] = np.arange(count, dtype=np.int32) - table[3]

    def reduced(self, state: torch.Tensor, places: np.ndarray, offsets: np.ndarray, mode: str) -> torch.Tensor:
        """The mean or max of a layer over groups of tokens. `places` count in the order given; `offsets` part them."""
        rows = places if self._rows is None else self._rows[places]
        if len(offsets) == len(rows) and np.array_equal(offsets, np.arange(len(rows))):
            return state.index_select(0, upload(rows, state.device))
        both = upload(np.concatenate([rows, offsets]), state.device)
        return F.embedding_bag(both[: len(rows)], state, both[len(rows) :], mode=mode)


def _dealt(lengths: list[int], count: int) -> tuple[np.ndarray, list[Shard]]:
    """The windows in lanes of near-equal size, or in one lane where they are too few for that."""
    left, total = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True), sum(lengths)
    order: list[int] = []
    shards: list[Shard] = []
    start = 0
    for remaining in range(count, 0, -1):
        room, taken, passed = -(-(total - start) // remaining), [], []
        for window in left:
            if lengths[window] <= room:
                taken.append(window)
                room -= lengths[window]
            else:
                passed.append(window)
        left, sizes = passed, [lengths[window] for window in reversed(taken)]
        if count > 1 and not _MIN_SHARD_TOKENS <= sum(sizes) <= 1.08 * total / count:
            return _dealt(lengths, 1)
        order += reversed(taken)
        shards.append(Shard(start, start + sum(sizes), list(Counter(sizes).items())))
        start += sum(sizes)
    return np.array(order), shards


def pad(table: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Fill `out` with the table, and then with tokens that belong to no window."""
    out[:, : table.shape[1]], out[:, table.shape[1] :] = table, 0
    return out


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    # A copy from pageable memory would wait for the batch that is running.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
