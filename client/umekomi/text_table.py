"""Rows as aligned columns for a terminal."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any


def text_table(rows: Iterable[Sequence[Any]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) + 2 for column in zip(*cells)]
    return "\n".join(
        "".join(cell + " " * (width - _width(cell)) for cell, width in zip(row, widths)).rstrip() for row in cells
    )


def _width(text: str) -> int:
    """A kanji or a kana takes two of a terminal's columns."""
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)
