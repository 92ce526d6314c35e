"""Which of a table's first rows is its header.

This goes by the shape of the rows alone: which cells are filled, and which hold numbers or dates. It never looks for
column names, since any cell of a title or of the data may happen to equal one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from umekomi.files.rows import Row, is_filled, numeric_kind


class Header(NamedTuple):
    number: int
    cells: list[str]
    alternatives: tuple[Row, ...] = ()  # other rows that could be the header, going by their shape


class _Shape(NamedTuple):
    length: int
    filled: set[int]
    numerics: set[tuple[int, str]]  # the column and the kind of each number or date

    @classmethod
    def of(cls, cells: list[str]) -> _Shape:
        filled = {at for at, cell in enumerate(cells) if is_filled([cell])}
        return cls(len(cells), filled, {(at, kind) for at in filled if (kind := numeric_kind(cells[at]))})


def find_header(head: list[Row]) -> Header:
    """`head` holds the first filled rows. The header is the last of them that has only titles and notes above it."""
    shapes = [_Shape.of(cells) for _, cells in head]
    # The columns that the table uses are those that are filled in most of these rows' last third.
    used = _in_most([shape.filled for shape in shapes[-max(2, len(shapes) // 3) :]])
    place = max(
        at
        for at, shape in enumerate(shapes)
        if all(_is_title(upper, shape, used) or _may_be_note(upper, at, shapes, used) for upper in shapes[:at])
    )
    has_names = len(shapes[place].filled) - len(shapes[place].numerics) > 1
    alternatives = [
        row for row, upper in zip(head[:place], shapes) if not (has_names and _is_title(upper, shapes[place], used))
    ]
    if len(shapes[place].filled) == 1 and len(head) > place + 2 and head[place + 1][0] > head[place][0] + 1:
        alternatives.append(head[place + 1])  # In a single column, only an empty row below it sets a title apart.
    return Header(*head[place], tuple(alternatives))


def _is_title(upper: _Shape, header: _Shape, used: set[int]) -> bool:
    """Whether the upper row is a single cell over a wider table."""
    return len(upper.filled) == 1 < len(header.filled) and bool(_unnamed(upper, used))


def _may_be_note(upper: _Shape, place: int, shapes: list[_Shape], used: set[int]) -> bool:
    """Whether the upper row looks like a note, and the row at `place` like the header under it."""
    header, below = shapes[place], shapes[place + 1 :]
    # A header has no numbers. A row that is longer than all below it is one whose text holds the separator.
    if header.numerics or not any(shape.length >= header.length for shape in below):
        return False
    count, unnamed = len(upper.filled), _unnamed(upper, used)
    numerics_below = _in_most([shape.numerics for shape in below])
    if count == 2 <= len(header.filled) and {at for at, _ in upper.numerics - numerics_below} == {max(upper.filled)}:
        return True  # a label and its value, such as a date
    if numerics_below:  # A row of words over rows with numbers is not data, so it is the header.
        return count < len(header.filled) or (bool(unnamed) and unnamed <= header.filled)
    is_narrow = count <= max(2, len(header.filled) // 2) and count < len(header.filled)
    return is_narrow and (bool(unnamed) or (count == 1 and place <= 2 and used <= upper.filled))


def _unnamed(shape: _Shape, used: set[int]) -> set[int]:
    """The used columns that a row leaves empty. pandas and R give their index, the first column, no name."""
    unnamed = used - shape.filled
    return set() if unnamed == {0} and 1 in shape.filled & used else unnamed


def _in_most[T](sets: list[set[T]]) -> set[T]:
    """The items that are in over half of the sets."""
    items: Iterable[T] = (item for one in sets for item in one)
    return {item for item, count in Counter(items).items() if 2 * count > len(sets)}
