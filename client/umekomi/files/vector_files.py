"""Reading back the Parquet that `encode`, `encode-chunks` or a corpus job wrote, a block at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from umekomi.files.inputs import InputFile
from umekomi.files.layout import Layout
from umekomi.files.record import HASH_COLUMN, Record
from umekomi.files.rows import import_extra, reading_as
from umekomi_shared.errors import InputError

_BLOCK_ROWS = 4096


class Block(NamedTuple):
    """Some rows of a file. Each has one vector, or else one for each of its chunks or tokens."""

    rows: np.ndarray  # their numbers
    ids: list[Any] | None
    hashes: np.ndarray | None
    vectors: np.ndarray
    bounds: np.ndarray | None = None  # of each row's vectors, if it may have several
    spans: np.ndarray | None = None  # of each vector's chunk


class VectorFile:
    def __init__(self, path: Path) -> None:
        self.name, self._parquet = str(path), import_extra("pyarrow.parquet", "Parquet")
        if path.is_dir() and not (path / "_SUCCESS").exists():
            raise InputError(f"{path} is a folder, and not the finished output of a corpus job")
        self._paths = sorted(path.glob("[!_.]*.parquet")) if path.is_dir() else [path]
        with self._reading():
            found = [self._parquet.read_metadata(one) for one in self._paths]
            schemas = [one.schema.to_arrow_schema() for one in found]
            records = {Record.from_metadata(schema.metadata) for schema in schemas}
            if len(records) != 1 or not any(one.num_rows for one in found):
                raise InputError("it has the files of several jobs" if len(records) > 1 else "it has no rows")
            self.record, self.count, self._names = records.pop(), sum(one.num_rows for one in found), schemas[0].names
            self._column = "vectors" if "spans" in self._names else "vector"
            if self._column not in self._names:
                raise InputError("it has no vectors; name a file that `umekomi encode` wrote")
            self.has_one_per_row = not hasattr(schemas[0].field(self._column).type.value_type, "value_type")
        self.has_chunks, self.has_row_numbers = "spans" in self._names, "row" in self._names
        if HASH_COLUMN not in self._names:
            self.record = None
        # The command line calls any id `id`. A corpus job puts the columns that it has kept before the vector.
        kept = self._names[: self._names.index(self._column)]
        self._id_columns = [name for name in kept if name == "id" or not self.has_row_numbers]

    def check_ids(self, id_column: str | None) -> None:
        """For a user who asks for ids, and gives no other file to take them from."""
        if id_column and not self._id_columns:
            raise InputError(f"{self.name} has no ids; encode the texts with --id-column")

    @staticmethod
    def is_at(name: str, layout: Layout) -> bool:
        """Whether this is such a file, and not one of texts."""
        if (path := Path(name)).is_dir():
            return True
        if not path.is_file() or "parquet" not in (Layout().format_of(InputFile.local(path)), layout.format):
            return False
        with contextlib.suppress(ValueError, OSError):  # The reader of texts says what is wrong with it.
            names = import_extra("pyarrow.parquet", "Parquet").read_schema(path).names
            return "vector" in names or {"spans", "vectors"} <= set(names)
        return False

    def blocks(self) -> Iterator[Block]:
        """A corpus job's rows are numbered from 1, in the order of its files."""
        done = 0
        # Rows of several vectors may each be large.
        size = _BLOCK_ROWS if self.has_one_per_row else _BLOCK_ROWS // 32
        for path in self._paths:
            with self._reading(), self._parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as opened:
                for batch in opened.iter_batches(size):
                    yield self._block(batch, done)
                    done += len(batch)

    def hashes(self) -> Iterator[np.ndarray]:
        for path in self._paths:
            with self._reading(), self._parquet.ParquetFile(path) as opened:
                yield from (batch[0].to_numpy() for batch in opened.iter_batches(_BLOCK_ROWS, columns=[HASH_COLUMN]))

    def _block(self, batch: Any, done: int) -> Block:
        rows = batch["row"].to_numpy() if self.has_row_numbers else np.arange(done + 1, done + 1 + len(batch))
        kept = [batch[name].to_pylist() for name in self._id_columns]
        ids = None if not kept else kept[0] if len(kept) == 1 else [":".join(map(str, parts)) for parts in zip(*kept)]
        hashes = batch[HASH_COLUMN].to_numpy() if HASH_COLUMN in self._names else None
        column, bounds, spans = batch[self._column], None, None
        if not self.has_one_per_row:
            bounds, column = np.append(0, np.cumsum(column.value_lengths().to_numpy())), column.flatten()
        if self.has_chunks:
            spans = batch["spans"].flatten().flatten().to_numpy().reshape(-1, 2)
        vectors = column.flatten().to_numpy().reshape(len(column), len(column[0]) if len(column) else 0)
        if not (is_finite := np.isfinite(vectors).all(1)).all():
            at = int(is_finite.argmin() if bounds is None else np.searchsorted(bounds, is_finite.argmin(), "right") - 1)
            raise InputError(f"row {rows[at]} has a vector that is not finite")
        return Block(rows, ids, hashes, vectors, bounds, spans)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with reading_as("Parquet of vectors", advice=""):
                yield
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None
