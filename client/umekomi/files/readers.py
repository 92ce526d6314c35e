"""Text, JSON and Parquet as rows. Where the format names the columns, row 0 holds the names."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
from collections.abc import Generator, Iterator
from typing import Any

from umekomi.files.inputs import InputFile
from umekomi.files.rows import Rows, as_cell, import_extra, reading_as
from umekomi_shared.errors import InputError

# Numbers stay as they are written.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
_SPACE = re.compile(r"\s*")
_PART_CHARACTERS = 1 << 16  # A JSON array is often one line, which is read in parts of this size.
_RECORDS_FOR_NAMES = 1000


def text_rows(file: InputFile, encoding: str) -> Rows:
    return ((number, [line.removesuffix("\n")]) for number, line in enumerate(file.lines(encoding), 1))


def parquet_rows(file: InputFile) -> Rows:
    parquet = import_extra("pyarrow.parquet", "Parquet")
    with (
        file.open() as stream,
        reading_as("Parquet"),
        parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False) as opened,
    ):
        yield 0, opened.schema_arrow.names
        batches = ((column.to_pylist() for column in batch.columns) for batch in opened.iter_batches(1024))
        yield from enumerate((list(map(as_cell, cells)) for columns in batches for cells in zip(*columns)), 1)


def json_rows(file: InputFile, encoding: str) -> Rows:
    """JSON Lines, or one array. The columns are the keys of the first records."""
    with contextlib.closing(_records(file, encoding)) as records:
        first_records = itertools.islice(records, _RECORDS_FOR_NAMES)
        names = list(dict.fromkeys(name for record in first_records for name in record))
    yield 0, names
    for number, record in enumerate(_records(file, encoding), 1):
        # A record with any value gets an extra cell, so that one with only other keys isn't skipped as an empty row.
        yield number, [record.get(name, "") for name in names] + [True] * any(record.values())


def _records(file: InputFile, encoding: str) -> Generator[dict[str, Any], None, None]:
    """Yield a record for each line, or for each item of an array. A bare string goes in the column `text`."""
    with contextlib.closing(file.lines(encoding, _PART_CHARACTERS)) as parts:
        is_array = next(filter(str.strip, parts), "").lstrip().startswith("[")
    values = _array_items(file.lines(encoding, _PART_CHARACTERS)) if is_array else _line_values(file.lines(encoding))
    for number, value in enumerate(values, 1):
        if isinstance(value, dict):
            yield {name: as_cell(inner) for name, inner in value.items()}
        elif isinstance(value, str):
            yield {"text": value}
        elif value is None:
            yield {}
        else:
            raise InputError(f"{'item' if is_array else 'line'} {number} is not a JSON object or string")


def _line_values(lines: Iterator[str]) -> Iterator[Any]:
    for number, line in enumerate(lines, 1):
        try:
            yield _JSON.decode(line) if line.strip() else None
        except (ValueError, RecursionError):
            raise InputError(
                f"line {number} is not a JSON object or string; the file must have one on each line, or be one array"
            ) from None


def _array_items(parts: Iterator[str]) -> Iterator[Any]:
    """Yield the items of a JSON array whose text comes in parts, keeping only a few of them in memory."""
    text, at, count = next(filter(str.strip, parts)).lstrip(), 1, 0
    while True:
        try:
            start = _after_space(text, at)
            if not count and text[start] == "]":
                at = start + 1
                break
            item, end = _JSON.raw_decode(text, start)
            end = _after_space(text, end)
            is_last = ",]".index(text[end])
        except (ValueError, IndexError, RecursionError):
            # The item may only be incomplete. Doubling the text keeps the tries few, however long the item is.
            more = _at_least(parts, max(len(text) - at, _PART_CHARACTERS))
            if not more:
                raise InputError(f"item {count + 1} of the array is not valid JSON, or the file is cut short") from None
            text, at = text[at:] + more, 0
            continue
        yield item
        at, count = end + 1, count + 1
        if is_last:
            break
    if text[at:].strip() or any(map(str.strip, parts)):
        raise InputError("something follows the JSON array; the file must be one array, or have an object on each line")


def _after_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    assert space
    return space.end()


def _at_least(parts: Iterator[str], characters: int) -> str:
    taken = []
    while characters > 0 and (part := next(parts, "")):
        taken.append(part)
        characters -= len(part)
    return "".join(taken)
