"""Each kind of file as numbered rows of text cells."""

from __future__ import annotations

import codecs
import contextlib
import csv
import importlib
import itertools
import json
import re
import warnings
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import chardet

from umekomi_shared.errors import InputError

# The number that an editor or a spreadsheet shows for a row, and its cells.
Row = tuple[int, list[Any]]
Rows = Generator[Row, None, None]
_ENCODINGS = ["utf-8", "utf-8-sig", "cp932", "euc-jp", "iso-2022-jp", "utf-16", "utf-16-le", "utf-16-be"]
_SAMPLE_BYTES = 1 << 18
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def heavy(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f'{purpose} needs the files extra: in the umekomi folder, pip install ".[files]"') from None


def encoding_of(path: Path) -> str:
    with path.open("rb") as stream:
        sample = stream.read(_SAMPLE_BYTES)
    # Text in kana alone has too few kinds of bytes for chardet to name an encoding, and is most often CP932.
    found = chardet.detect(sample, include_encodings=_ENCODINGS, no_match_encoding="cp932", compat_names=False)
    if found["encoding"] is None:
        raise InputError(
            "it is not text in UTF-8, CP932, EUC-JP, ISO-2022-JP or UTF-16; name its encoding with --encoding"
        )
    return found["encoding"]


def lines(path: Path, encoding: str) -> Generator[str, None, None]:
    count = 0
    try:
        with path.open(encoding=codecs.lookup(encoding).name) as stream:
            for count, line in enumerate(stream, 1):
                yield line.removeprefix("\ufeff") if count == 1 else line
    except LookupError:
        raise InputError(f"there is no encoding named {encoding}") from None
    except UnicodeError:
        raise InputError(f"something after line {count} is not {encoding}; name its encoding with --encoding") from None


def text_rows(path: Path, encoding: str) -> Rows:
    return ((number, [line.removesuffix("\n")]) for number, line in enumerate(lines(path, encoding), 1))


def delimited_rows(path: Path, encoding: str, delimiter: str, quotes: bool) -> Rows:
    csv.field_size_limit(2**31 - 1)
    number = 0
    with contextlib.closing(lines(path, encoding)) as source:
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


def json_record(line: str, number: int) -> dict[str, Any]:
    """Numbers stay as they are written. A line that is only a string is the column `text`."""
    try:
        record = _JSON.decode(line) if line.strip() else {}
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, (dict, str)):
        raise InputError(f"line {number} is not a JSON object or string; JSON Lines has one on each line")
    return {"text": record} if isinstance(record, str) else {name: _text(value) for name, value in record.items()}


def json_rows(path: Path, encoding: str) -> Rows:
    """Row 0 is the header: the keys of the first records."""

    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        return ((number, json_record(line, number)) for number, line in enumerate(lines(path, encoding), 1))

    names = list(dict.fromkeys(name for _, record in itertools.islice(records(), 1000) for name in record))
    yield 0, names
    for number, record in records():
        yield number, [record.get(name, "") for name in names] + [True] * any(record.values())


def parquet_rows(path: Path) -> Rows:
    parquet = heavy("pyarrow.parquet", "Parquet")
    with _damaged("Parquet"), parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        yield 0, file.schema_arrow.names
        batches = ((column.to_pylist() for column in batch.columns) for batch in file.iter_batches(1024))
        yield from enumerate((list(map(_text, cells)) for columns in batches for cells in zip(*columns)), 1)


def xlsx_rows(path: Path, sheet: str | None) -> Rows:
    openpyxl = heavy("openpyxl", "xlsx")
    with _damaged("xlsx"), path.open("rb") as stream:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions that it doesn't read
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        for page in book.worksheets:
            page.reset_dimensions()  # Some writers state too few rows.
        filled = {page.title: page for page in book.worksheets if any(any(row) for row in page.values)}
        if (sheet is None and len(filled) > 1) or (sheet is not None and sheet not in filled):
            raise InputError(f"choose a sheet with --sheet: {', '.join(filled)}")
        rows: Iterable[Any] = filled[sheet or next(iter(filled))].rows if filled else ()
        yield from enumerate(([_shown(cell) for cell in row] for row in rows), 1)


@contextlib.contextmanager
def _damaged(kind: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"it can't be read as {kind} ({error}); name what it is with --format") from None


def _shown(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, str):
        return re.sub("(_x000D_|\r)\n?", "\n", value)
    if isinstance(value, int) and re.fullmatch("0+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    return _text(value)


def _text(value: Any) -> Any:
    """Nested values are left as they are, and refused if their column is chosen."""
    if value is None or value != value:
        return ""
    return value if isinstance(value, (str, list, dict, bytes)) else str(value)
