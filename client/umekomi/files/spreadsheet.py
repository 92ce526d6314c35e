"""Results as CSV for a spreadsheet."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from umekomi_shared.errors import InputError
from umekomi_shared.results import Morpheme

# Japanese Excel takes the full-width signs too. A plain negative number is left as it is.
_STARTS_A_FORMULA = re.compile(r"(?!-[0-9]+(\.[0-9]+)?\Z)\s*[-=+@－＝＋＠]|[\t\r]")
_MAX_COLUMNS, _MAX_CELL_CHARACTERS = 16_384, 32_767  # Excel's limits
_ADVICE = "write .jsonl or .parquet"


class Csv:
    """A cell holds one value, or a list as JSON. `row_numbers` name the columns of a matrix of similarities."""

    start = "\ufeff".encode()  # Without it Excel assumes the system's encoding, which is CP932 in Japan.

    def __init__(self, row_numbers: Callable[[], Iterable[int]]) -> None:
        self._row_numbers = row_numbers

    def encode(self, results: dict[str, Any], is_first: bool) -> bytes:
        columns = dict(self._flattened(results))
        if len(columns) > _MAX_COLUMNS:
            raise InputError(f"Excel can't open {len(columns):,} columns; {_ADVICE}")
        text = io.StringIO()
        # Quoting every text also keeps it in one cell for an Excel that splits at semicolons.
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        if is_first:
            writer.writerow(columns)
        writer.writerows([_cell(value, row[0]) for value in row] for row in zip(*columns.values()))
        return text.getvalue().encode(errors="backslashreplace")

    def finish(self, partial: Path, copy_path: Path, rows: int, shape: Any) -> Path:
        return partial

    def _flattened(self, results: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        for name, column in results.items():
            if name == "scores":
                yield from ((f"scores.{label}", [row[label] for row in column]) for label in column[0])
            elif name == "morphemes":
                for field in Morpheme._fields:
                    yield f"morphemes.{field}", [[morpheme[field] for morpheme in row] for row in column]
            elif name == "similarities":
                yield from zip((f"similarities.{number}" for number in self._row_numbers()), column.T)
            else:
                yield name, column


def _cell(value: Any, row: int) -> Any:
    if isinstance(value, (float, np.floating)):
        return float(f"{value:.9g}")  # Nine digits restore a float32 exactly.
    if isinstance(value, list):
        value = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    if not isinstance(value, str):
        return value
    text = "'" + value if _STARTS_A_FORMULA.match(value) else value
    if len(text.encode("utf-16-le", "surrogatepass")) > 2 * _MAX_CELL_CHARACTERS:  # Excel counts UTF-16 units.
        raise InputError(f"row {row} gives a cell of {len(text):,} characters, which Excel would break up; {_ADVICE}")
    return text
