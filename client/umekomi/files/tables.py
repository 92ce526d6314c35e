"""Reading the chosen columns of a file, in any format and however it was saved."""

from __future__ import annotations

import contextlib
import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from umekomi.files import readers
from umekomi.files.delimited import RowChecker, delimited_rows
from umekomi.files.header import Header, find_header
from umekomi.files.inputs import InputFile
from umekomi.files.layout import FORMATS, Layout
from umekomi.files.rows import Row, Rows, is_filled, numeric_kind
from umekomi.files.xlsx import xlsx_rows
from umekomi_shared.errors import InputError

_UNREAD = (".xls", ".ods", ".numbers", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".zip", ".pdf", ".doc", ".docx", ".npy")
_DELIMITERS = {"csv": ",;\t", "tsv": "\t,;"}  # the likeliest first
_DELIMITER_NAMES = {",": "commas", ";": "semicolons", "\t": "tabs"}
_ENCODING_NAMES = {"utf-8-sig": "UTF-8", "euc_jis_2004": "EUC-JP", "iso2022_jp_2": "ISO-2022-JP"}
_HEAD_ROWS = 30


class Column(NamedTuple):
    flag: str
    name: str | None
    usual: tuple[str, ...] = ()  # what it is taken to be called when no name is given
    keeps_spaces: bool = False  # around its cells


def text_column(flag: str, name: str | None) -> Column:
    return Column(flag, name, ("text", "sentence", "review", "テキスト", "本文", "文", "文章", "レビュー"))


class Table:
    """Iterating gives each row's number and its chosen cells, in constant memory. The first column holds the texts."""

    def __init__(self, file: InputFile, columns: Sequence[Column], layout: Layout) -> None:
        self.file, self._columns, self._layout = file, columns, layout
        self.empty_rows = self.title_rows = 0
        self._version: object = None
        with self._naming_the_file():
            self._version = file.version()
            self.format = self._find_format()
            is_binary = self.format in ("xlsx", "parquet")
            self._encoding = "" if is_binary else layout.encoding or file.detect_encoding()
            self._delimiter = max(_DELIMITERS.get(self.format, [""]), key=self._delimiter_score)
            self._head = self._read_head(self._delimiter)
            self._header = self._find_header(self._head)
            self.names = [name if isinstance(name, str) else "" for name in self._header.cells]
            self._places = [self._place(column) for column in columns]

    @property
    def chosen_names(self) -> list[str]:
        """As the file spells them."""
        return [self.names[at] for at in self._places]

    @property
    def has_rows(self) -> bool:
        return any(number > self._header.number for number, _ in self._head)

    def __iter__(self) -> Iterator[Row]:
        self.empty_rows = self.title_rows = 0
        header, chosen = self._header.number, list(zip(self._places, self._columns))
        checker = RowChecker(self.names, self._delimiter, self._layout.quotes) if self._delimiter else None
        with self._naming_the_file(), contextlib.closing(self._rows(self._delimiter)) as rows:
            for row in rows:
                number, cells = row
                if number <= header:
                    self.title_rows += 0 < number < header and is_filled(cells)
                elif not is_filled(cells):
                    self.empty_rows += 1
                else:
                    if checker:
                        checker.check(row)
                    yield number, [self._cell(number, cells, at, column) for at, column in chosen]
            if checker:
                checker.finish()

    def describe(self) -> str:
        """How the file is being read, so that the user can see a wrong guess before the work begins."""
        kind = {"json": "JSON", "parquet": "Parquet", "text": "a text on each line"}.get(self.format, self.format)
        facts = [
            _ENCODING_NAMES.get(self._encoding, self._encoding.upper()),
            _DELIMITER_NAMES.get(self._delimiter, kind),
        ]
        if self._header.number:
            facts.append(f"header in row {self._header.number}")
        if self.format != "text":
            facts += [f"{column.flag} {name!r}" for name, column in zip(self.chosen_names, self._columns)]
        at = self._places[0]
        texts = (cells[at] for number, cells in self._head if number > self._header.number and at < len(cells))
        first = next((text.strip() for text in texts if isinstance(text, str) and text.strip()), "")
        shown = first if len(first) <= 60 else first[:60] + "…"
        return f"{self.file.name}: {', '.join(filter(None, facts))}" + f"; the first text is {shown!r}" * bool(first)

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        """Put the file's name into any error. If the file was saved meanwhile, that is the error, whatever was read."""
        try:
            try:
                yield
            except InputError:
                self._check_unchanged()
                raise
            self._check_unchanged()
        except InputError as error:
            raise InputError(f"{self.file.name}: {error}") from None
        except OSError as error:
            raise InputError(f"{self.file.name}: {error.strerror or error}") from None

    def _check_unchanged(self) -> None:
        if self.file.version() != self._version:
            raise InputError("it changed while it was being read; run the command again once it is saved")

    def _cell(self, number: int, cells: list[Any], at: int, column: Column) -> str:
        cell = cells[at] if at < len(cells) else ""
        if not isinstance(cell, str):
            raise InputError(f"row {number} has {cell.what} in the column {self.names[at]}, {cell.advice}")
        return cell if column.keeps_spaces else cell.strip()

    def _find_format(self) -> str:
        found = self._layout.format_of(self.file)
        if found is None and self.file.suffix in _UNREAD:
            raise InputError(f"{self.file.suffix} files are not read; save or unpack it as one of {', '.join(FORMATS)}")
        if self._layout.format or found not in (None, "text"):
            return found or "text"
        # Excel saves a table as "Unicode text" with the suffix .txt.
        wants_table = len(self._columns) > 1 or self._columns[0].name or self._layout.header_row
        return "tsv" if wants_table else "text"

    def _rows(self, delimiter: str) -> Rows:
        if delimiter:
            return delimited_rows(self.file, self._encoding, delimiter, self._layout.quotes is not False)
        if self.format == "xlsx":
            return xlsx_rows(self.file, self._layout.sheet)
        if self.format == "parquet":
            return readers.parquet_rows(self.file)
        return (readers.text_rows if self.format == "text" else readers.json_rows)(self.file, self._encoding)

    def _read_head(self, delimiter: str, *ignored: type[Exception]) -> list[Row]:
        """The first rows that hold something, from any row that the user named as the header."""
        head: list[Row] = []
        start = (self._layout.header_row or 0) if delimiter or self.format == "xlsx" else 0
        with contextlib.closing(self._rows(delimiter)) as rows, contextlib.suppress(*ignored):
            head.extend(itertools.islice((row for row in rows if row[0] >= start and is_filled(row[1])), _HEAD_ROWS))
        if self.format == "xlsx":  # Its rows end at their last cell, which says nothing of the table's width.
            width = max((len(cells) for _, cells in head), default=0)
            return [(number, cells + [""] * (width - len(cells))) for number, cells in head]
        return head

    def _delimiter_score(self, delimiter: str) -> tuple[bool, int, int]:
        """The best delimiter gives several columns, then splits the most rows, then puts the header highest."""
        # Under the wrong delimiter, a quote may seem stray.
        head = self._read_head(delimiter, InputError) if delimiter else []
        header = self._header_of_table(head) if head else Header(0, [])
        lengths = [len(cells) for number, cells in head if number >= header.number]
        # A single column whose texts hold this delimiter must not be taken for a title over a table.
        is_even = 1 < lengths.count(len(header.cells)) > 0.8 * len(lengths)
        if len(header.cells) > 1 and (
            is_even or header.number == head[0][0] or delimiter == _DELIMITERS[self.format][0]
        ):
            return True, sum(1 if length > 1 else -1 for length in lengths), -header.number
        return False, 0, 0

    def _find_header(self, head: list[Row]) -> Header:
        if self.format == "text":
            lines = [cells[0] for _, cells in head]
            if not self._layout.format and len(lines) > 1 and all("\t" in line for line in lines[len(lines) // 3 :]):
                raise InputError("it looks like a table with tabs; pass --column, or --format text for whole lines")
            return Header(0, ["text"])
        if self.format in ("json", "parquet") and head:
            return Header(*head[0])
        if (asked := self._layout.header_row) and (not head or head[0][0] != asked):
            raise InputError(f"row {asked} is empty, so it can't be the header")
        if not head:
            return Header(0, [column.name or column.usual[0] for column in self._columns])
        return self._header_of_table(head)

    def _header_of_table(self, head: list[Row]) -> Header:
        if self._layout.no_header:
            lengths = sorted(len(cells) for _, cells in head)
            return Header(0, [str(at + 1) for at in range(max(lengths, key=lengths.count))])
        return Header(*head[0]) if self._layout.header_row else find_header(head)

    def _place(self, column: Column) -> int:
        number, found = self._header.number, _matches(column, self.names)
        if len(found) == 1:
            alternative = next((at for at, cells in self._header.alternatives if _matches(column, cells)), None)
            alternative = alternative or self._row_that_heads_numbers(found[0])
            if alternative and column is self._columns[0]:
                upper, lower = sorted((alternative, number))
                raise InputError(f"rows {upper} and {lower} could each be the header; pass --header-row")
            return found[0]
        if len(self.names) == len(self._columns) == 1 and not number and column.name is None:
            return 0
        listed = ", ".join(repr(name[:40]) for name in self.names[:50])
        problem = (
            f"it has {len(found) or 'no'} columns named {column.name!r}" if column.name else "the column is not clear"
        )
        hint = f"; if row {number} is not the header, pass --header-row or --no-header" if number else ""
        if above := [at for at, cells in self._head if at < number and not found and _matches(column, cells)]:
            hint = f"; or, if the header is row {above[-1]} and not row {number}, pass --header-row {above[-1]}"
        raise InputError(f"{problem}; with {column.flag}, choose one of {listed}{hint}")

    def _row_that_heads_numbers(self, column: int) -> int | None:
        """The first row of data may be the real header if it has a word in this column, over numbers alone."""
        if self._layout.header_row or not self._header.number:
            return None
        rows = [(at, cells[column]) for at, cells in self._head if at > self._header.number and column < len(cells)]
        is_numeric = [bool(numeric_kind(cell)) for _, cell in rows]
        return rows[0][0] if len(rows) > 2 and not is_numeric[0] and all(is_numeric[1:]) else None


def _matches(column: Column, names: list[Any]) -> list[int]:
    wanted = {_folded(column.name)} if column.name else set(column.usual)
    exact = [at for at, name in enumerate(names) if name == column.name]
    return exact or [at for at, name in enumerate(names) if isinstance(name, str) and _folded(name) in wanted]


def _folded(name: str) -> str:
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
