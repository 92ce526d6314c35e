"""CSV and TSV as rows, and the signs that separators, quotes or line breaks inside texts have cut them wrongly."""

from __future__ import annotations

import contextlib
import csv
import re
import sys

from umekomi.files.inputs import InputFile
from umekomi.files.rows import Row, Rows, figure_kind, is_filled
from umekomi_shared.errors import InputError


def delimited_rows(file: InputFile, encoding: str, delimiter: str, quotes: bool) -> Rows:
    csv.field_size_limit(2**31 - 1)
    number = 0
    with contextlib.closing(file.lines(encoding)) as source:
        reader = csv.reader(
            source,
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
            strict=True,
            skipinitialspace=quotes,
        )
        try:
            for number, cells in enumerate(reader, 1):
                yield number, cells
        except csv.Error as error:
            raise InputError(
                f"row {number + 1} has a stray or unclosed quote ({error}); "
                "if quotes are mere text here, pass --no-quotes"
            ) from None


class RowChecker:
    """It is shown each filled row under the header, in order."""

    def __init__(self, header: list[str], delimiter: str, trusts_quotes: bool) -> None:
        self._delimiter, self._trusts_quotes = delimiter, trusts_quotes
        self._width = len(header)
        self._named = max((at for at, name in enumerate(header, 1) if name.strip()), default=0)
        self._longest: Row = (0, [])
        self._shortest = sys.maxsize
        self._previous: Row = (0, [])

    def check(self, row: Row) -> None:
        length = len(row[1])
        if not self._trusts_quotes and (length < self._named or "\n" in "".join(row[1])):
            self._check_quotes(row)
        if length < self._named:
            self._check_continuation(row)
        elif length > self._width and is_filled(row[1][self._width :]):
            raise self._too_long(row, self._width)
        if length < self._shortest or length > len(self._longest[1]):
            # Empty cells beyond the named columns are harmless only if every row has as many.
            self._shortest = min(self._shortest, length)
            self._longest = row if length > len(self._longest[1]) else self._longest
            if len(self._longest[1]) > (expected := max(self._shortest, self._named)):
                raise self._too_long(self._longest, expected)
        self._previous = row

    def finish(self) -> None:
        """A file's only row has no others to show that they all end in a separator."""
        if self._longest is self._previous and len(self._longest[1]) > self._width:
            raise self._too_long(self._longest, self._width)

    def _too_long(self, row: Row, expected: int) -> InputError:
        return InputError(
            f"row {row[0]} has {len(row[1])} cells where {expected} are expected, so a text may be cut; "
            "quote texts that hold the separator, or read whole lines with --format text"
        )

    def _check_continuation(self, row: Row) -> None:
        """A short row that fits onto the end of the one before, and lacks its leading number, is the rest of a text."""
        (number, cells), (before, earlier) = row, self._previous
        fits = earlier and number == before + 1 and len(earlier) + len(cells) - 1 <= self._width
        if fits and figure_kind(earlier[0]) and cells[0].strip() and not figure_kind(cells[0]):
            raise InputError(
                f"row {number} has {len(cells)} of {self._named} cells and seems to go on from row {before}, so a text "
                "may be cut; quote texts that hold a line break, or remove the row if it is a note"
            )

    def _check_quotes(self, row: Row) -> None:
        """In a file written without quoting, a text that starts with a quote swallows the rows up to the next quote."""
        number, cells = row
        lines = [line.split(self._delimiter) for line in self._delimiter.join(cells).split("\n")]
        if self._are_whole_rows(cells, [line for line in lines if is_filled(line)]):
            where = f"rows {number} to {number + len(lines) - 1}" if len(lines) > 1 else f"the cells of row {number}"
            raise InputError(
                f"quotes join {where} into one, though each looks whole by itself; "
                "pass --no-quotes if quotes are mere text here, or --quotes if that is one text"
            )
        if len(lines) > 1 and self._delimiter != "\t":
            # This file does quote its line breaks. Among many texts with commas, one would look like rows by chance.
            self._trusts_quotes = True

    def _are_whole_rows(self, cells: list[str], lines: list[list[str]]) -> bool:
        first = lines[0]
        if len(first) < max(2, self._named) or any(len(line) != len(first) for line in lines):
            return False
        joined = [at for at, cell in enumerate(cells) if self._delimiter in cell or "\n" in cell]
        # Swallowed rows lie in one cell. A quote inside it was written doubled, by a program that does quote.
        if len(joined) != 1 or self._delimiter not in cells[joined[0]] or '"' in cells[joined[0]]:
            return False
        if self._delimiter == "\t":
            return True
        # Commas are common in texts, so another column must also look alike in all the lines: one with digits, if any.
        others = [at for at in range(len(first)) if at != joined[0]]
        telling = [at for at in others if re.search(r"\d", first[at])] or others
        return len(lines) > 1 and any(len({_look(line[at]) for line in lines}) == 1 for at in telling)


def _look(cell: str) -> tuple[str | None, bool, bool]:
    return figure_kind(cell), bool(re.search(r"\d", cell)), cell.startswith(" ")
