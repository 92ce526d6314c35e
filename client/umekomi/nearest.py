"""Exact search among vectors of length 1, in blocks whose scores fit in a few megabytes."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

_TILE_ROWS, _TILE_COLUMNS = 1024, 4096
# In float32 a vector's cosine with itself can be this far below 1.
_ROUNDING = 2e-6


def unit(vectors: np.ndarray) -> np.ndarray:
    """As float32. A vector of zeros stays one."""
    vectors = vectors.astype(np.float32, copy=False)
    return vectors / np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None].clip(1e-30)


class TopK:
    """Each query's best documents among those added so far, best first. Of equal scores, the earlier comes first."""

    def __init__(self, queries: np.ndarray, top: int) -> None:
        self._queries, self._top = queries, top
        self.scores = np.empty((len(queries), 0), np.float32)
        self.documents = np.empty((len(queries), 0), np.int64)  # counted from 0 through all that were added
        self.chunks = np.empty((len(queries), 0), np.int64)  # each document's best vector, counted likewise
        self._document_count = self._vector_count = 0

    def add(self, vectors: np.ndarray, bounds: np.ndarray | None = None) -> None:
        """With `bounds`, a document has several vectors, and its score is that of the best."""
        count = len(vectors) if bounds is None else len(bounds) - 1
        if missing := min(self._top, self._document_count + count) - self.scores.shape[1]:
            self.scores = np.pad(self.scores, [(0, 0), (0, missing)], constant_values=-np.inf)
            self.documents, self.chunks = (np.pad(one, [(0, 0), (0, missing)]) for one in (self.documents, self.chunks))
        step = max(1, _TILE_ROWS * _TILE_COLUMNS // max(1, len(vectors)))
        for start in range(0, len(self._queries) if count else 0, step):
            self._merge(slice(start, start + step), self._queries[start : start + step] @ vectors.T, bounds)
        self._document_count, self._vector_count = self._document_count + count, self._vector_count + len(vectors)

    def _merge(self, queries: slice, by_vector: np.ndarray, bounds: np.ndarray | None) -> None:
        scores = by_vector if bounds is None else np.maximum.reduceat(by_vector, bounds[:-1], axis=1)
        (count, kept), is_better = self.scores[queries].shape, scores > self.scores[queries, -1:]
        # After the first blocks, few scores beat those that are kept. Until then, most can be left out by partitioning.
        if np.count_nonzero(is_better) > 4 * count * kept:
            is_better &= scores >= np.partition(scores, -kept, axis=1)[:, -kept, None]
        rows, columns = _where(is_better)
        chunks = columns if bounds is None else _best_chunks(by_vector, rows, bounds[columns], bounds[columns + 1])
        owners = np.append(np.arange(count).repeat(kept), rows)
        new: list[np.ndarray] = [scores[rows, columns], columns + self._document_count, chunks + self._vector_count]
        old: list[np.ndarray] = [self.scores, self.documents, self.chunks]
        merged = [np.append(one[queries], more) for one, more in zip(old, new)]
        order = np.lexsort((-merged[0], owners))
        best = order[np.searchsorted(owners[order], np.arange(count))[:, None] + np.arange(kept)]
        self.scores[queries], self.documents[queries], self.chunks[queries] = (one[best] for one in merged)


def pairs(
    vectors: np.ndarray, threshold: float, advance: Callable[[int], object]
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the pairs at or over the threshold, in order: the first indices, the second ones, and the cosines."""
    for start in range(0, len(vectors), _TILE_ROWS):
        found = []
        for offset, scores, is_close in _tiles(vectors, start, threshold, advance):
            rows, columns = _where(is_close)
            found.append((rows + start, columns + offset, np.minimum(scores[rows, columns], 1)))
        firsts, seconds, cosines = map(np.concatenate, zip(*found))
        order = np.argsort(firsts, kind="stable")
        yield firsts[order], seconds[order], cosines[order]


def groups(vectors: np.ndarray, threshold: float, advance: Callable[[int], object]) -> np.ndarray:
    """For each vector, the index of the first that a chain of such pairs joins it to."""
    firsts = np.arange(len(vectors))
    for start in range(0, len(vectors), _TILE_ROWS):
        for offset, _, is_close in _tiles(vectors, start, threshold, advance):
            if is_close.any():
                height, width = is_close.shape
                rows, columns = _where(
                    is_close & (firsts[start : start + height, None] != firsts[offset : offset + width])
                )
                _join(firsts, rows + start, columns + offset)
    return firsts


def _tiles(
    vectors: np.ndarray, start: int, threshold: float, advance: Callable[[int], object]
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Compare a block of vectors with all that come after them. `advance` is told how many pairs each tile had."""
    for offset in range(start, len(vectors), _TILE_COLUMNS):
        scores = vectors[start : start + _TILE_ROWS] @ vectors[offset : offset + _TILE_COLUMNS].T
        is_close, (height, width) = scores >= min(threshold, 1 - _ROUNDING), scores.shape
        yield offset, scores, np.triu(is_close, 1) if offset == start else is_close
        advance(height * width - (height * (height + 1) // 2 if offset == start else 0))


def _join(firsts: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    while (is_apart := firsts[left] != firsts[right]).any():
        left, right = firsts[left[is_apart]], firsts[right[is_apart]]
        np.minimum.at(firsts, np.maximum(left, right), np.minimum(left, right))
        while ((further := firsts[firsts]) != firsts).any():
            firsts[:] = further


def _where(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `np.nonzero`, which is many times slower on a matrix."""
    return np.divmod(np.flatnonzero(mask), mask.shape[1])


def _best_chunks(scores: np.ndarray, rows: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    best = starts.copy()
    for at in np.flatnonzero(ends - starts > 1).tolist():
        best[at] += scores[rows[at], starts[at] : ends[at]].argmax()
    return best
