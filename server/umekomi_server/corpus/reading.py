"""A corpus as a Ray dataset of texts, what identifies them, and their positions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import pyarrow
import pyarrow.fs
import pyarrow.parquet
import ray
from ray.data.block import BlockMetadata
from ray.data.datasource import PathPartitionParser

from umekomi.files.inputs import InputFile
from umekomi.files.layout import FORMATS, Layout
from umekomi.files.tables import Column, Table
from umekomi_shared.errors import InputError

TASK_CPUS = 0.25  # Reading and writing must find room beside the actors on the smallest node.
POSITION_COLUMN = "umekomi position"  # the file's number in the high bits, and the row's place in it in the low ones
_ROW_BITS = 36
_BLOCK_ROWS = 8192


def files_under(path: str) -> list[Any]:
    """pyarrow's FileInfo for the file at a path or URI, or for each file in the folder there."""
    filesystem, inner = pyarrow.fs.FileSystem.from_uri(path)
    if (info := filesystem.get_file_info(inner)).is_file:
        return [info]
    found = filesystem.get_file_info(pyarrow.fs.FileSelector(inner, allow_not_found=True, recursive=True))
    return sorted((info for info in found if info.is_file), key=lambda info: info.path)


class Corpus:
    """`column` names the dataset's column of texts, and `kept` those that go to the output beside the vectors."""

    def __init__(self, paths: list[str], layout: Layout, column: str | None, id_column: str | None) -> None:
        self._layout = layout
        self._versions = _versions(paths)
        self._files = [_input_file(path, name) for path, name in self._versions]
        formats = {layout.format_of(file) for file in self._files}
        if len(formats) > 1 or None in formats:
            raise InputError(f"the files' names don't tell one format; with --format, name one of {', '.join(FORMATS)}")
        if column == "text" and formats == {"text"} and not id_column and self._is_plain_text():
            column = None  # The default was spelled out. It doesn't mean that the file is a table.
        self._columns = [Column("--column", column, ("text",), keeps_spaces=True)]
        # Parquet may be partitioned into folders such as id=7/, and then the files themselves lack that column.
        in_folders = PathPartitionParser.of()(self._files[0].name) if formats == {"parquet"} else {}
        first = self._first_table()
        id_column = id_column or ("id" if "id" in [*first.names, *in_folders] else None)
        if id_column and id_column not in in_folders:
            self._columns.append(Column("--id-column", id_column, keeps_spaces=True))
            first = self._first_table()
        self._format, self.description = first.format, first.describe()
        self.column = first.chosen_names[0]
        if self._format == "text":
            self.kept = ["file", "line"]
        else:
            self.kept = [id_column] if id_column and id_column in in_folders else first.chosen_names[-1:]

    @property
    def identity(self) -> str:
        """It changes with anything that would give other rows."""
        return repr((list(self._versions.items()), self._columns, self.kept, self._layout))

    def dataset(self, done: np.ndarray) -> Any:
        """Without the rows that are done: runs of positions, as their starts and their ends."""
        names = list(dict.fromkeys([self.column, *self.kept]))
        if is_shared := self._format == "parquet" and not any(file.is_gzip for file in self._files):
            read = functools.partial(_parquet_blocks, names=names)
        else:
            read = functools.partial(_table_blocks, columns=self._columns, layout=self._layout, names=names)
        return ray.data.read_datasource(_Files(self._files, read, is_shared, done), num_cpus=TASK_CPUS)

    def changed_file(self) -> str | None:
        """The name of a file that has been saved again or removed since the job began, if there is one."""
        return next(
            (file.name for file, first in zip(self._files, self._versions.values()) if file.version() != first), None
        )

    def _is_plain_text(self) -> bool:
        try:
            Table(self._files[0], [Column("--column", None)], self._layout)
        except InputError:
            return False
        return True

    def _first_table(self) -> Table:
        """The first file that has rows. Its columns are taken to be those of all the files."""
        for file in self._files:
            if (table := Table(file, self._columns, self._layout)).has_rows:
                break
        return table


def _versions(paths: list[str]) -> dict[tuple[str, str], tuple[int, int]]:
    """Map each file of the corpus, as (the given path, its own path), to its size and the time when it was saved."""
    found: dict[tuple[str, str], tuple[int, int]] = {}
    for path in paths:
        inner = pyarrow.fs.FileSystem.from_uri(path)[1]
        # Names such as _SUCCESS, .DS_Store and .ipynb_checkpoints/ are by convention no part of the data.
        files = [
            info
            for info in files_under(path)
            if not any(part.startswith(("_", ".")) for part in PurePath(info.path).relative_to(inner).parts)
        ]
        if not files:
            raise InputError(f"there is no file at {path}")
        found |= {(path, info.path): (info.size, info.mtime_ns) for info in files}
    return found


def _input_file(given: str, name: str) -> InputFile:
    def open_stored() -> Any:
        filesystem = _filesystem(given)
        unpacked_by_arrow = name.endswith((".bz2", ".lz4", ".zst"))
        return filesystem.open_input_stream(name) if unpacked_by_arrow else filesystem.open_input_file(name)

    def version() -> tuple[int, int]:
        info = _filesystem(given).get_file_info(name)
        return info.size, info.mtime_ns

    return InputFile(name, open_stored, version)


@functools.cache
def _filesystem(path: str) -> Any:
    return pyarrow.fs.FileSystem.from_uri(path)[0]


class _Share(NamedTuple):
    """One of the parts of a file that several tasks read."""

    number: int  # of the file
    file: InputFile
    part: int
    parts: int


class _Files(ray.data.Datasource):
    """Ray's own readers don't tell a row's position. They also load a text file whole, cut its lines at U+2028, and
    turn ids that look like dates into dates.
    """

    def __init__(self, files: list[InputFile], read: Any, can_share_a_file: bool, done: np.ndarray) -> None:
        super().__init__()
        self._files, self._read, self._can_share_a_file, self._done = files, read, can_share_a_file, done

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
        parts = max(1, parallelism // len(self._files)) if self._can_share_a_file else 1
        shares = [_Share(number, file, part, parts) for number, file in enumerate(self._files) for part in range(parts)]
        count, unknown = min(parallelism, len(shares)), BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None)
        return [
            ray.data.ReadTask(functools.partial(_blocks_to_do, self._read, shares[at::count], self._done), unknown)
            for at in range(count)
        ]


def _blocks_to_do(read: Any, shares: list[_Share], done: np.ndarray) -> Iterator[Any]:
    starts, ends = done
    for share in shares:
        for first_row, block in read(share):
            positions = (share.number << _ROW_BITS) + first_row + np.arange(len(block))
            is_left = np.searchsorted(starts, positions, "right") == np.searchsorted(ends, positions, "right")
            if is_left.any():
                yield block.append_column(POSITION_COLUMN, pyarrow.array(positions)).filter(is_left)


def _table_blocks(share: _Share, columns: list[Column], layout: Layout, names: list[str]) -> Iterator[tuple[int, Any]]:
    table = Table(share.file, columns, layout)
    is_text = table.format == "text"
    rows = ([*cells, share.file.name, number] if is_text else cells for number, cells in table)
    for count, block in enumerate(itertools.batched(rows, _BLOCK_ROWS)):
        yield count * _BLOCK_ROWS, pyarrow.table(dict(zip(names, map(list, zip(*block)))))


def _parquet_blocks(share: _Share, names: list[str]) -> Iterator[tuple[int, Any]]:
    """Tasks share a file by its row groups, and ids keep their type."""
    in_folders = PathPartitionParser.of()(share.file.name)
    with share.file.open() as stream, pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20) as opened:
        stored = [name for name in names if name in opened.schema_arrow.names]
        if missing := set(names) - {*stored, *in_folders}:
            raise InputError(f"{share.file.name} has no column {min(missing)!r}")
        sizes = [opened.metadata.row_group(group).num_rows for group in range(opened.num_row_groups)]
        groups = np.array_split(np.arange(len(sizes)), share.parts)[share.part].tolist()
        row = sum(sizes[: groups[0]]) if groups else 0
        for batch in opened.iter_batches(_BLOCK_ROWS, groups, stored) if groups else ():
            columns = {name: batch[name] if name in stored else [in_folders[name]] * len(batch) for name in names}
            yield row, pyarrow.table(columns)
            row += len(batch)
