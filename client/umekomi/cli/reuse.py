"""Taking the vectors of unchanged texts from an earlier output, so that only the others are sent."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from umekomi import ChunkVectors
from umekomi.calls import CHUNK_TEXTS
from umekomi.files.vector_files import VectorFile


class Reuse:
    """The vectors that are wanted are copied into a nameless file in `folder`, where they can be read in any order."""

    def __init__(self, old: VectorFile, hashes: np.ndarray, folder: Path | None) -> None:
        """`hashes` are those of the new rows."""
        self._old, self._file = old, tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        wanted, self._text_of_row = np.unique(hashes, return_inverse=True)
        self._starts, self._counts = np.full(len(wanted), -1), np.ones(len(wanted), np.int64)  # of each text's vectors
        self._template, spans, stored = np.empty((0, 0)), [np.empty((0, 2), np.int64)], 0
        for block in old.blocks():
            assert block.hashes is not None
            texts = np.searchsorted(wanted, block.hashes).clip(max=len(wanted) - 1)
            is_wanted = wanted[texts] == block.hashes
            counts = np.ones(len(texts), np.int64) if block.bounds is None else np.diff(block.bounds)
            is_copied, texts, counts = is_wanted.repeat(counts), texts[is_wanted], counts[is_wanted]
            self._starts[texts], self._counts[texts] = stored + np.cumsum(counts) - counts, counts
            self._file.write(block.vectors[is_copied].data)
            spans += [] if block.spans is None else [block.spans[is_copied]]
            stored += counts.sum()
            self._template = block.vectors[:0] if len(block.vectors) else self._template
        self._spans = np.concatenate(spans)
        self.is_reused = self._starts[self._text_of_row] >= 0  # for each row

    def merged(self, done: int, new: Iterable[Any]) -> Iterator[Any]:
        """Yield the results of the rows after the first `done`, some at a time. `new` has those that aren't reused."""
        fresh = itertools.chain.from_iterable(new)
        read: Callable[[int], Any] = self._chunks if self._old.has_chunks else self._vectors
        for start in range(done, len(self.is_reused), CHUNK_TEXTS):
            rows = slice(start, start + CHUNK_TEXTS)
            texts = zip(self._text_of_row[rows].tolist(), self.is_reused[rows].tolist())
            results = [read(text) if is_reused else next(fresh) for text, is_reused in texts]
            yield np.vstack(results) if self._old.has_one_per_row else results

    def close(self) -> None:
        self._file.close()

    def _vectors(self, text: int) -> np.ndarray:
        vectors = np.empty((self._counts[text], self._template.shape[1]), self._template.dtype)
        self._file.seek(int(self._starts[text]) * vectors.shape[1] * vectors.itemsize)
        self._file.readinto(vectors.reshape(-1).view(np.uint8).data)
        return vectors

    def _chunks(self, text: int) -> ChunkVectors:
        spans = self._spans[self._starts[text] :][: self._counts[text]]
        return ChunkVectors([(start, end) for start, end in spans.tolist()], self._vectors(text))
