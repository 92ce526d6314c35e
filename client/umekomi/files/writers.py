"""Output formats.

`encode` turns some rows into bytes that can be appended to OUT.partial. `finish` gives the file that becomes OUT: that
same one, or a copy at the path `copy_path`.
"""

from __future__ import annotations

import json
import operator
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from umekomi.files.record import HASH_COLUMN, Record
from umekomi.files.rows import import_extra
from umekomi.files.spreadsheet import Csv
from umekomi_shared.errors import InputError

# Columns by name, each a list or an array with an entry for each row.
Columns = dict[str, Any]
_GROUP_ROWS, _GROUP_BYTES = 2048, 64 << 20


class JsonLines:
    start = b""

    def encode(self, columns: Columns, is_first: bool) -> bytes:
        names = [json.dumps(name) for name in columns]
        rows = zip(*(map(_json, _plain(column)) for column in columns.values()))
        lines = ("{" + ", ".join(f"{name}: {cell}" for name, cell in zip(names, row)) + "}\n" for row in rows)
        return "".join(lines).encode(errors="backslashreplace")

    def finish(self, partial: Path, copy_path: Path, rows: int, shape: Any) -> Path:
        return partial


class Npy:
    """The last column alone. The header is written last, so numpy can't load a partial file."""

    start = bytes(128)

    def encode(self, columns: Columns, is_first: bool) -> bytes:
        *_, array = columns.values()
        if "id" in columns or not isinstance(array, np.ndarray):
            raise InputError(
                "a .npy file holds one array with rows of one length, and no ids; write .jsonl or .parquet"
            )
        return array.tobytes()

    def finish(self, partial: Path, copy_path: Path, rows: int, shape: Any) -> Path:
        dtype, row_shape = shape
        with partial.open("r+b") as stream:
            np.lib.format.write_array_header_1_0(
                stream, {"descr": dtype, "fortran_order": False, "shape": (rows, *row_shape)}
            )
            assert stream.tell() == len(self.start)
            stream.flush()
            os.fsync(stream.fileno())
        return partial


class Parquet:
    """Parquet can't be appended to, so the partial file is a series of Arrow streams."""

    start = b""

    def __init__(self) -> None:
        self._record: Record | None = None
        self._hashes: Iterator[int] = iter(())
        self._arrow, self._parquet = import_extra("pyarrow", "Parquet"), import_extra("pyarrow.parquet", "Parquet")

    def add_record(self, record: Record, hashes: Iterator[int]) -> None:
        """The finished file then says how its vectors were made, and has the hash of each row's text."""
        self._record, self._hashes = record, hashes

    def encode(self, columns: Columns, is_first: bool) -> bytes:
        table = self._arrow.table({name: self._column(column) for name, column in columns.items()})
        sink = self._arrow.BufferOutputStream()
        with self._arrow.ipc.new_stream(sink, table.schema) as stream:
            stream.write_table(table)
        return sink.getvalue().to_pybytes()

    def finish(self, partial: Path, copy_path: Path, rows: int, shape: Any) -> Path:
        arrow = self._arrow
        schema = arrow.schema([])
        for table in self._tables(partial):  # A table whose lists are all empty doesn't show their type.
            schema = arrow.unify_schemas([schema, table.schema])
        groups = self._row_groups(map(operator.methodcaller("cast", schema), self._tables(partial)))
        if self._record:
            groups, schema = map(self._with_hashes, groups), self._with_hashes(schema.empty_table()).schema
        with copy_path.open("wb") as stream:
            with self._parquet.ParquetWriter(stream, schema, use_dictionary=False) as writer:
                for group in groups:
                    writer.write_table(group)
            stream.flush()
            os.fsync(stream.fileno())
        return copy_path

    def _row_groups(self, tables: Iterator[Any]) -> Iterator[Any]:
        """Unless its rows are very large, a file's groups don't depend on the chunks that its rows came in."""
        held: list[Any] = []
        for table in tables:
            held.append(table)
            while sum(map(len, held)) >= _GROUP_ROWS or sum(one.nbytes for one in held) > _GROUP_BYTES:
                whole = self._arrow.concat_tables(held).combine_chunks()
                yield whole.slice(0, _GROUP_ROWS)
                held = [whole.slice(_GROUP_ROWS)] if len(whole) > _GROUP_ROWS else []
        if held:
            yield self._arrow.concat_tables(held).combine_chunks()

    def _with_hashes(self, table: Any) -> Any:
        assert self._record
        hashes = self._arrow.array(np.fromiter(self._hashes, np.int64, len(table)))
        return table.append_column(HASH_COLUMN, hashes).replace_schema_metadata(self._record.metadata)

    def _tables(self, partial: Path) -> Any:
        with self._arrow.OSFile(str(partial)) as source:
            while source.tell() < source.size():
                yield self._arrow.ipc.open_stream(source).read_all()

    def _column(self, column: Any) -> Any:
        if isinstance(column, np.ndarray) and column.ndim == 2:
            return self._arrow.FixedSizeListArray.from_arrays(column.reshape(-1), column.shape[1])
        if isinstance(column, np.ndarray):
            return self._arrow.array(column)
        return self._arrow.array([list(cell) if getattr(cell, "ndim", 0) > 1 else cell for cell in column])


Writer = JsonLines | Npy | Parquet | Csv


def writer_for(path: Path, holds_vectors: bool, row_numbers: Callable[[], Iterable[int]]) -> Writer:
    """`row_numbers` gives those of all the input's rows."""
    suffix = path.suffix.lower()
    formats: dict[str, type[JsonLines | Npy | Parquet]] = {".npy": Npy, ".jsonl": JsonLines, ".parquet": Parquet}
    if suffix in formats:
        return formats[suffix]()
    if suffix == ".csv" and not holds_vectors:
        return Csv(row_numbers)
    raise InputError(f"the output's name must end in {', '.join(formats)} or, for results other than vectors, .csv")


def _json(cell: Any) -> str:
    if not hasattr(cell, "ndim"):
        return json.dumps(cell, ensure_ascii=False)
    if cell.ndim > 1:
        return f"[{', '.join(map(_json, cell))}]"
    # Nine digits restore a float32 exactly, in half the bytes and a third of the time of Python's own.
    return f"{cell:.9g}" if cell.ndim == 0 else f"[{','.join(['%.9g'] * len(cell))}]" % tuple(cell.tolist())


def _plain(column: Any) -> Any:
    return column.tolist() if isinstance(column, np.ndarray) and column.dtype.kind == "i" else column
