"""CSV and TSV as rows, and the signs that separators, quotes or line breaks inside texts have cut them wrongly."""

from __future__ import annotations

import contextlib
import csv
import re
import sys

from umekomi.files.inputs import InputFile
from umekomi.files.rows import Row, Rows, is_filled, numeric_kind
from umekomi_shared.errors import InputError

_CODE = re.compile(r"[A-Za-z_-]*[0-9][A-Za-z0-9_-]*")  # such as R001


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
    """Call `check` with each filled row under the header, in order, and then `finish`.

    `quotes` is the user's --quotes or --no-quotes. With --quotes, the user vouches that every text that needs quotes
    has them, so the signs that could also have a harmless cause are not looked for.
    """

    def __init__(self, header: list[str], delimiter: str, quotes: bool | None) -> None:
        self._delimiter = delimiter
        self._skips_quote_check, self._skips_doubtful_signs = quotes is not None, quotes is True
        self._width = len(header)
        self._named_width = max((at for at, name in enumerate(header, 1) if name.strip()), default=0)
        self._longest: Row = (0, [])
        self._shortest_length = sys.maxsize
        self._previous: Row = (0, [])
        self._error_unless_last_row: InputError | None = None

    def check(self, row: Row) -> None:
        if self._error_unless_last_row:
            raise self._error_unless_last_row
        length = len(row[1])
        if length > self._width and is_filled(row[1][self._width :]):
            raise self._too_long(row, self._width)
        if self._skips_doubtful_signs:
            return
        if not self._skips_quote_check and (length < self._named_width or "\n" in "".join(row[1])):
            self._check_quotes(row)
        if length < self._named_width:
            self._check_continuation(row)
        if length < self._shortest_length or length > len(self._longest[1]):
            self._check_length(row)
        self._previous = row

    def finish(self) -> None:
        """If there is only one row, no other row can show that a separator at its end is normal for this file."""
        if self._longest is self._previous and len(self._longest[1]) > self._width:
            raise self._too_long(self._longest, self._width)

    def _check_length(self, row: Row) -> None:
        """Cells beyond the named columns are harmless only if every row has as many."""
        self._shortest_length = min(self._shortest_length, len(row[1]))
        self._longest = row if len(row[1]) > len(self._longest[1]) else self._longest
        if len(self._longest[1]) > (expected := max(self._shortest_length, self._named_width)):
            error = self._too_long(self._longest, expected)
            if self._longest is row or len(self._longest[1]) > self._width:
                raise error
            # The earlier rows end as the header does. An editor may strip a separator from the end of the file.
            self._error_unless_last_row = error

    def _too_long(self, row: Row, expected: int) -> InputError:
        is_certain = is_filled(row[1][self._width :])
        way_out = "read whole lines with --format text" if is_certain else "pass --quotes if they are quoted already"
        return InputError(
            f"row {row[0]} has {len(row[1])} cells where {expected} are expected, so a text may be cut; "
            f"quote texts that hold the separator, or {way_out}"
        )

    def _check_continuation(self, row: Row) -> None:
        """A short row is the rest of a text if it fits onto the row before, and lacks that row's leading id."""
        (number, cells), (previous_number, previous) = row, self._previous
        fits = previous and number == previous_number + 1 and len(previous) + len(cells) - 1 <= self._width
        if fits and _looks_like_id(previous[0]) and cells[0].strip() and not _looks_like_id(cells[0]):
            raise InputError(
                f"row {number} has {len(cells)} of {self._named_width} cells and seems to go on from row "
                f"{previous_number}, so a text may be cut; quote texts that hold a line break, or pass --quotes if "
                "the row is a note"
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
            # This file does quote its line breaks, so stop looking. Otherwise, among many texts with commas, one would
            # look like whole rows by chance.
            self._skips_quote_check = True

    def _are_whole_rows(self, cells: list[str], lines: list[list[str]]) -> bool:
        """`lines` is what the row's `cells` would have been if quotes were mere text."""
        joined = [at for at, cell in enumerate(cells) if self._delimiter in cell or "\n" in cell]
        # Swallowed rows lie in one cell. A quote inside that cell was written doubled, by a program that does quote.
        if len(joined) != 1 or self._delimiter not in cells[joined[0]] or '"' in cells[joined[0]]:
            return False
        first = lines[0]
        if any(len(line) < 2 for line in lines):
            return False
        is_even = len(first) >= self._named_width and all(len(line) == len(first) for line in lines)
        if self._delimiter == "\t":  # Texts seldom hold tabs.
            return is_even or len(lines) > 1
        if not is_even:
            return len(lines) > 2 and joined[0] > 0 and all(_looks_like_id(line[0]) for line in lines)
        # Texts often hold commas. So another column must look alike in all the lines: one with digits, if there is one.
        others = [at for at in range(len(first)) if at != joined[0]]
        compared = [at for at in others if re.search(r"\d", first[at])] or others
        return len(lines) > 1 and any(len({_appearance(line[at]) for line in lines}) == 1 for at in compared)


def _looks_like_id(cell: str) -> bool:
    return bool(numeric_kind(cell) or _CODE.fullmatch(cell.strip()))


def _appearance(cell: str) -> tuple[str | None, bool, bool]:
    return numeric_kind(cell), bool(re.search(r"\d", cell)), cell.startswith(" ")
