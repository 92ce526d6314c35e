"""The chosen columns of a file, as people really save files."""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from umekomi.files import readers
from umekomi.files.readers import Row, Rows
from umekomi_shared.errors import InputError

FORMATS = ("text", "csv", "tsv", "jsonl", "xlsx", "parquet")
_SUFFIXES = {".ndjson": "jsonl", ".json": "jsonl", ".xlsm": "xlsx", ".tab": "tsv", ".pq": "parquet"}
_UNREAD = (".xls", ".ods", ".numbers", ".gz", ".bz2", ".xz", ".zip", ".pdf", ".doc", ".docx", ".npy")
_HEAD_ROWS = 30


class Column(NamedTuple):
    flag: str
    name: str | None
    usual: tuple[str, ...] = ()  # what it is taken to be called when no name is given
    keeps_spaces: bool = False  # around its cells


def text_column(flag: str, name: str | None) -> Column:
    return Column(flag, name, ("text", "sentence", "review", "テキスト", "本文", "文", "文章", "レビュー"))


@dataclass(frozen=True)
class Layout:
    """What the user said of a file."""

    format: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    no_header: bool = False
    no_quotes: bool = False

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        group = parser.add_argument_group("reading the file")
        group.add_argument("--format", choices=FORMATS, help="by default from the file's name, else text")
        group.add_argument("--encoding", help="by default UTF-8, CP932, EUC-JP or UTF-16, whichever it is")
        group.add_argument("--sheet", help="of an xlsx file that has several")
        group.add_argument(
            "--no-header", action="store_true", help="the first row is data; columns go by number from 1"
        )
        group.add_argument("--no-quotes", action="store_true", help="quotation marks in CSV or TSV are mere text")

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> Layout:
        return cls(*(getattr(arguments, field.name) for field in fields(cls)))


class Table:
    """Iterating gives each row's number and its chosen cells. It may be done again, in constant memory."""

    def __init__(self, path: Path, columns: Sequence[Column], layout: Layout, name: str | None = None) -> None:
        self.path, self.name, self._columns, self._layout = path, name or str(path), columns, layout
        self.empty_rows = self.title_rows = 0
        with self._named():
            self._format = self._find_format()
            self._open, self._header, self._names = self._find_header()
            self._places = [self._place(column) for column in columns]

    def __iter__(self) -> Iterator[Row]:
        self.empty_rows = self.title_rows = 0
        width, is_delimited = len(self._names), self._format in ("csv", "tsv")
        with self._named(), contextlib.closing(self._open()) as rows:
            for number, cells in rows:
                if number <= self._header:
                    self.title_rows += number < self._header and _is_filled(cells)
                elif not _is_filled(cells):
                    self.empty_rows += 1
                elif is_delimited and _is_filled(cells[width:]):
                    raise InputError(
                        f"row {number} has {len(cells)} cells where {width} are expected, so a text may be cut; "
                        "quote texts that hold the separator, or read whole lines with --format text"
                    )
                else:
                    yield number, [self._cell(number, cells, *chosen) for chosen in zip(self._places, self._columns)]

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None
        except OSError as error:
            raise InputError(f"{self.name}: {error.strerror}") from None

    def _cell(self, number: int, cells: list[Any], at: int, column: Column) -> str:
        cell = cells[at] if at < len(cells) else ""
        if not isinstance(cell, str):
            raise InputError(f"row {number} has a {type(cell).__name__} in the column {self._names[at]}, not text")
        return cell if column.keeps_spaces else cell.strip()

    def _find_format(self) -> str:
        suffix = self.path.suffix.lower()
        if not self._layout.format and suffix in _UNREAD:
            raise InputError(f"{suffix} files are not read; save or unpack it as one of {', '.join(FORMATS)}")
        named = self._layout.format or _SUFFIXES.get(suffix, suffix[1:])
        # Excel saves a table as "Unicode text" with the suffix .txt.
        wants_table = len(self._columns) > 1 or self._columns[0].name
        return named if named in FORMATS else "tsv" if wants_table else "text"

    def _readers(self) -> list[Callable[[], Rows]]:
        """One, or one for each separator that the file may have."""
        path, layout = self.path, self._layout
        if self._format == "parquet":
            return [functools.partial(readers.parquet_rows, path)]
        if self._format == "xlsx":
            return [functools.partial(readers.xlsx_rows, path, layout.sheet)]
        encoding = layout.encoding or readers.encoding_of(path)
        if self._format in ("text", "jsonl"):
            return [
                functools.partial(readers.text_rows if self._format == "text" else readers.json_rows, path, encoding)
            ]
        delimiters = "\t,;" if self._format == "tsv" else ",;\t"
        return [
            functools.partial(readers.delimited_rows, path, encoding, one, not layout.no_quotes) for one in delimiters
        ]

    def _find_header(self) -> tuple[Callable[[], Rows], int, list[str]]:
        """The reader, the number of the header's row, and the columns' names."""
        openers = self._readers()
        heads = [_head(reader, is_certain=len(openers) == 1) for reader in openers]
        if self._format == "text":
            lines = [cells[0] for _, cells in heads[0]]
            if not self._layout.format and len(lines) > 1 and all("\t" in line for line in lines[len(lines) // 3 :]):
                raise InputError("it looks like a table with tabs; pass --column, or --format text for whole lines")
            return openers[0], 0, ["text"]
        if self._format in ("jsonl", "parquet"):
            return openers[0], 0, heads[0][0][1] if heads[0] else ["text"]
        if not any(heads):  # It is empty, or reading it will say what is wrong.
            return openers[0], 0, [column.name or column.usual[0] for column in self._columns]
        if self._layout.no_header:
            reader, head = max(
                zip(openers, heads), key=lambda pair: min((len(cells) for _, cells in pair[1]), default=0)
            )
            return reader, 0, [str(at + 1) for at in range(len(head[0][1]))]

        def likeliness(candidate: tuple[Any, int, list[str]]) -> tuple[bool, bool, int]:
            # A title or a note above the header is one cell, or has none of the names.
            _, number, cells = candidate
            return any(_matches(column, cells) for column in self._columns), sum(map(bool, cells)) > 1, -number

        return max(((reader, *row) for reader, head in zip(openers, heads) for row in head), key=likeliness)

    def _place(self, column: Column) -> int:
        found = _matches(column, self._names)
        is_only = len(self._names) == len(self._columns) == 1 and not self._header and column.name is None
        if len(found) == 1 or is_only:
            return found[0] if found else 0
        listed = ", ".join(repr(name[:40]) for name in self._names[:50])
        problem = (
            f"it has {len(found) or 'no'} columns named {column.name!r}" if column.name else "the column is not clear"
        )
        hint = "; if that row is data, pass --no-header" if self._header else ""
        raise InputError(f"{problem}; with {column.flag}, choose one of {listed}{hint}")


def _head(reader: Callable[[], Rows], is_certain: bool) -> list[Row]:
    """The first rows that hold something. Under the wrong separator, reading may fail early."""
    head: list[Row] = []
    with contextlib.closing(reader()) as rows, contextlib.suppress(*() if is_certain else (InputError,)):
        head.extend(itertools.islice((row for row in rows if _is_filled(row[1])), _HEAD_ROWS))
    return head


def _matches(column: Column, names: list[str]) -> list[int]:
    wanted = {_folded(column.name)} if column.name else set(column.usual)
    exact = [at for at, name in enumerate(names) if name == column.name]
    return exact or [at for at, name in enumerate(names) if _folded(name) in wanted]


def _folded(name: str) -> str:
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def _is_filled(cells: list[Any]) -> bool:
    return any(not isinstance(cell, str) or cell.strip() for cell in cells)
