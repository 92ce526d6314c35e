"""What every reader gives: numbered rows of cells."""

from __future__ import annotations

import contextlib
import importlib
import re
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from umekomi_shared.errors import InputError

# The number that an editor or a spreadsheet shows for a row, and its cells. A cell is a str or a `NotText`.
Row = tuple[int, list[Any]]
Rows = Generator[Row, None, None]
_NUMBER = re.compile(r"[-+¥$]?\d[\d,]*(\.\d+)?([eE][-+]?\d+)?%?")
_DATE = re.compile(r"\d{1,4}([-/.]\d{1,2}[-/.]\d{1,4}|[-/]\d{1,2}|年\d{1,2}月(\d{1,2}日)?)([ T][\d:.+Z]+)?")


class NotText(NamedTuple):
    """A cell that is an error only if its column is chosen."""

    what: str
    advice: str = "not text"


def as_cell(value: Any) -> str | NotText:
    if isinstance(value, str):
        return value
    if value is None or value != value:  # None or NaN
        return ""
    return NotText(f"a {type(value).__name__}") if isinstance(value, (list, dict, bytes)) else str(value)


def is_filled(cells: list[Any]) -> bool:
    return any(not isinstance(cell, str) or cell.strip() for cell in cells)


def numeric_kind(cell: Any) -> str | None:
    """Return "number" or "date" if the cell holds one and nothing else, and otherwise None."""
    text = cell.strip() if isinstance(cell, str) else ""
    return "number" if _NUMBER.fullmatch(text) else "date" if _DATE.fullmatch(text) else None


def import_extra(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f'{purpose} needs the files extra: in the umekomi folder, pip install ".[files]"') from None


@contextlib.contextmanager
def reading_as(kind: str, advice: str = "; name what it is with --format") -> Iterator[None]:
    """Turn any error into an InputError, as libraries raise errors of any type for a damaged file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"it can't be read as {kind} ({error}){advice}") from None
