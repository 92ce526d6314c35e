"""A corpus as a Ray dataset of texts and what identifies them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import pyarrow
import pyarrow.fs
import ray
from ray.data.block import BlockMetadata
from ray.data.datasource import PathPartitionParser

from umekomi.files.inputs import InputFile
from umekomi.files.layout import FORMATS, Layout
from umekomi.files.tables import Column, Table
from umekomi_shared.errors import InputError

TASK_CPUS = 0.25  # Reading and writing must find room beside the actors on the smallest node.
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
        self._paths, self._layout = paths, layout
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

    def dataset(self) -> Any:
        wanted = list(dict.fromkeys([self.column, *self.kept]))
        if self._format == "parquet" and not any(file.is_gzip for file in self._files):
            # Ray's reader shares one file among tasks, and keeps the type of the ids.
            return ray.data.read_parquet(self._paths, num_cpus=TASK_CPUS).select_columns(wanted, num_cpus=TASK_CPUS)
        return ray.data.read_datasource(_Tables(self._files, self._columns, self._layout, wanted), num_cpus=TASK_CPUS)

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


class _Tables(ray.data.Datasource):
    """Ray's own readers load a file whole, cut lines at U+2028, and turn ids that look like dates into dates."""

    def __init__(self, files: list[InputFile], columns: list[Column], layout: Layout, names: list[str]) -> None:
        super().__init__()
        self._files = files
        self._read = functools.partial(_blocks, columns=columns, layout=layout, names=names)

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
        count = min(parallelism, len(self._files))
        unknown = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None)
        return [
            ray.data.ReadTask(functools.partial(self._read, self._files[at::count]), unknown) for at in range(count)
        ]


def _blocks(files: list[InputFile], columns: list[Column], layout: Layout, names: list[str]) -> Iterator[Any]:
    for file in files:
        table = Table(file, columns, layout)
        is_text = table.format == "text"
        rows = ([*cells, file.name, number] if is_text else cells for number, cells in table)
        while block := list(itertools.islice(rows, _BLOCK_ROWS)):
            yield pyarrow.table(dict(zip(names, map(list, zip(*block)))))
