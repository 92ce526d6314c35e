"""`umekomi duplicates`: the rows of a file that are nearly the same."""

from __future__ import annotations

import argparse
import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from umekomi import BertClient, InputError, nearest
from umekomi.cli.asking import encoded_blocks
from umekomi.cli.files import Input, named_columns, progress_bar, say, table_writer, write_table
from umekomi.files.layout import Layout
from umekomi.files.tables import text_column
from umekomi.files.vector_files import Block, VectorFile
from umekomi.files.writers import Columns
from umekomi_shared.option_flags import flag_of, given_options

_WRITTEN_ROWS = 8192  # at once


class _Rows:
    """A file's vectors, in memory. With `merges_equal`, rows that have the same text or vector share one."""

    def __init__(self, count: int, merges_equal: bool) -> None:
        self.numbers, self.vector_of_row = np.empty(count, np.int64), np.arange(count)
        self.ids: list[Any] = []
        self._vectors, self._row_count, self._vector_count = np.empty((0, 0), np.float32), 0, 0
        self._known: dict[int | bytes, int] | None = {} if merges_equal else None

    @property
    def vectors(self) -> np.ndarray:
        return self._vectors[: self._vector_count]

    def add(self, block: Block) -> None:
        if not self._row_count:  # The system gives memory only to the part that is written.
            self._vectors = np.empty((len(self.numbers), block.vectors.shape[1]), np.float32)
        rows, vectors = slice(self._row_count, self._row_count + len(block.rows)), block.vectors
        self.numbers[rows], self._row_count = block.rows, rows.stop
        self.ids += block.ids or []
        if self._known is not None:
            self.vector_of_row[rows], new = self._places(block, self._known)
            vectors = vectors[new]
        self._vectors[self._vector_count :][: len(vectors)] = nearest.unit(vectors)
        self._vector_count += len(vectors)

    def _places(self, block: Block, known: dict[int | bytes, int]) -> tuple[list[int], list[int]]:
        """Return the place of each row's vector, which is -1 for one of zeros, and the rows whose vectors are new."""
        places: list[int] = []
        new: list[int] = []
        hashes = [None] * len(block.rows) if block.hashes is None else block.hashes.tolist()
        for at, (vector, text_hash, is_filled) in enumerate(zip(block.vectors, hashes, block.vectors.any(1).tolist())):
            if not is_filled:
                place = -1
            elif (place := known.get(text_hash, -1)) < 0:  # type: ignore[arg-type]
                place = known.setdefault(hashlib.sha256(vector.data).digest()[:16], self._vector_count + len(new))
                if place == self._vector_count + len(new):
                    new.append(at)
                    known |= {} if text_hash is None else {text_hash: place}
            places.append(place)
        return places, new


def run(client: BertClient, arguments: argparse.Namespace) -> None:
    if not 0 < arguments.threshold <= 1:
        raise InputError(f"--threshold is {arguments.threshold}; it is a cosine, above 0 and up to 1")
    writer = table_writer(arguments, arguments.file)
    rows = _read(client, arguments)
    total = len(rows.vectors) * (len(rows.vectors) - 1) // 2
    prints_rows = not (arguments.output or arguments.groups)
    with progress_bar(arguments, total, "pair", prints_rows, unit_scale=True) as bar:
        if arguments.groups:
            firsts = _first_rows(rows, nearest.groups(rows.vectors, arguments.threshold, bar.update))
        else:
            count = write_table(
                arguments, writer, _pairs(rows, nearest.pairs(rows.vectors, arguments.threshold, bar.update))
            )
    if arguments.groups:
        count = write_table(arguments, writer, _groups(rows, firsts))
        say(f"{count:,} rows written, in {len(np.unique(firsts)):,} groups")
    else:
        say(f"{count:,} pairs written")


def _read(client: BertClient, arguments: argparse.Namespace) -> _Rows:
    options, layout = given_options(arguments), Layout.of(arguments)
    with contextlib.ExitStack() as stack:
        ids = None
        if VectorFile.is_at(arguments.file, layout):
            stored = VectorFile(Path(arguments.file))
            if not stored.has_one_per_row:
                raise InputError(f"{stored.name} has several vectors for each text; give the output of `encode`")
            if flags := [*options, *(name for name in ("model", "column") if getattr(arguments, name))]:
                raise InputError(f"{stored.name} has its vectors already, so {flag_of(flags[0])} can't apply")
            stored.check_ids(arguments.id_column)
            count, blocks = stored.count, stored.blocks()
        else:
            columns = [text_column("--column", arguments.column), *named_columns(("--id-column", arguments.id_column))]
            texts = stack.enter_context(
                contextlib.closing(Input.read(arguments.file, columns, layout, arguments.output))
            )
            count, blocks = texts.count, encoded_blocks(client, texts, options)
            ids = [cells[-1] for _, cells in texts] if arguments.id_column else None
        rows, bar = _Rows(count, arguments.groups), stack.enter_context(progress_bar(arguments, count, "row"))
        for block in blocks:
            rows.add(block)
            bar.update(len(block.rows))
    rows.ids = ids or rows.ids
    return rows


def _pairs(rows: _Rows, found: Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> Iterator[Columns]:
    for firsts, seconds, cosines in found:
        for start in range(0, max(1, len(cosines)), _WRITTEN_ROWS):
            part = slice(start, start + _WRITTEN_ROWS)
            yield _naming(rows, firsts[part]) | _naming(rows, seconds[part], "other_") | {"similarity": cosines[part]}


def _first_rows(rows: _Rows, first_vectors: np.ndarray) -> np.ndarray:
    """For each row, the place of the first in its group. A row whose vector is zeros is like no other."""
    places = np.arange(len(rows.numbers))
    keys = np.where(rows.vector_of_row < 0, -1 - places, np.append(first_vectors, 0)[rows.vector_of_row])
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    return firsts[groups]


def _groups(rows: _Rows, firsts: np.ndarray) -> Iterator[Columns]:
    for start in range(0, len(firsts), _WRITTEN_ROWS):
        places = np.arange(start, min(start + _WRITTEN_ROWS, len(firsts)))
        yield _naming(rows, places) | {"group": rows.numbers[firsts[places]]}


def _naming(rows: _Rows, places: np.ndarray, prefix: str = "") -> Columns:
    ids = {f"{prefix}id": [rows.ids[place] for place in places.tolist()]} if rows.ids else {}
    return {f"{prefix}row": rows.numbers[places], **ids}
