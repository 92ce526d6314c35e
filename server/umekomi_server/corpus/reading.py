"""A corpus as a Ray dataset of texts and what identifies them."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import pyarrow
import pyarrow.fs
import ray
from ray.data.datasource import FileBasedDatasource

from umekomi.files.readers import json_record
from umekomi_shared.errors import InputError

TASK_CPUS = 0.25  # Reading and writing must find room beside the actors on the smallest node.
_FORMATS = {".parquet": "parquet", ".jsonl": "jsonl", ".ndjson": "jsonl", ".txt": "text"}


def files_under(path: str) -> list[str]:
    filesystem, inner = pyarrow.fs.FileSystem.from_uri(path)
    if filesystem.get_file_info(inner).type == pyarrow.fs.FileType.File:
        return [inner]
    found = filesystem.get_file_info(pyarrow.fs.FileSelector(inner, allow_not_found=True, recursive=True))
    return sorted(info.path for info in found if info.is_file)


def read(paths: list[str], format: str | None, column: str, id_column: str | None) -> tuple[Any, list[str]]:
    """The dataset, and the columns to keep beside the vectors."""
    for path in paths:
        if not files_under(path):
            raise InputError(f"there is no file at {path}")
    names = (PurePath(file) for path in paths for file in files_under(path))
    formats = {_FORMATS.get(name.suffix.lower()) for name in names if not name.name.startswith(("_", "."))}
    format = format or (formats.pop() if len(formats) == 1 else None)
    if format is None or format not in _FORMATS.values():
        raise InputError("the files' names don't tell one format; say parquet, jsonl or text with --format")
    if format == "parquet":
        dataset = ray.data.read_parquet(paths, num_cpus=TASK_CPUS)
        columns = dataset.columns()
    else:
        columns = _first_keys(paths[0]) if format == "jsonl" else ["file", "line", column]
    for name in filter(None, (column, id_column)):
        if name not in columns:
            raise InputError(f"the corpus has no column {name!r}; choose one of {', '.join(map(repr, columns))}")
    kept = ["file", "line"] if format == "text" else [id_column or ("id" if "id" in columns else column)]
    wanted = list(dict.fromkeys([*kept, column]))
    if format == "parquet":
        return dataset.select_columns(wanted, num_cpus=TASK_CPUS), kept
    return ray.data.read_datasource(_Lines(paths, format, wanted), num_cpus=TASK_CPUS), kept


def _lines(stream: Any, path: str) -> Iterator[tuple[int, str]]:
    try:
        for number, line in enumerate(io.TextIOWrapper(stream, "utf-8-sig"), 1):
            if line.strip():
                yield number, line.removesuffix("\n")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8") from None


def _first_keys(path: str) -> list[str]:
    file = next(file for file in files_under(path) if not PurePath(file).name.startswith(("_", ".")))
    with pyarrow.fs.FileSystem.from_uri(path)[0].open_input_stream(file) as stream:
        head = itertools.islice(_lines(stream, file), 1000)
        return list(dict.fromkeys(key for number, line in head for key in json_record(line, number)))


class _Lines(FileBasedDatasource):
    """Ray's own readers load a file whole, cut lines at U+2028, and turn ids that look like dates into dates."""

    def __init__(self, paths: list[str], format: str, columns: list[str]) -> None:
        super().__init__(paths)
        self._format, self._columns = format, columns

    def _read_stream(self, stream: Any, path: str) -> Iterator[Any]:
        lines = _lines(stream, path)
        while some := list(itertools.islice(lines, 8192)):
            if self._format == "text":
                yield pyarrow.table([[path] * len(some), *map(list, zip(*some))], self._columns)
            else:
                records = [json_record(line, number) for number, line in some]
                yield pyarrow.table({name: [record.get(name, "") for record in records] for name in self._columns})
