"""What the user says of a file, where it can't be told from the file itself."""

from __future__ import annotations

import argparse
from dataclasses import dataclass, fields

from umekomi.files.inputs import InputFile
from umekomi_shared.errors import InputError

FORMATS = ("text", "csv", "tsv", "json", "jsonl", "xlsx", "parquet")
_SUFFIXES = {".txt": "text", ".ndjson": "jsonl", ".xlsm": "xlsx", ".tab": "tsv", ".pq": "parquet"}


@dataclass(frozen=True)
class Layout:
    format: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    header_row: int | None = None
    no_header: bool = False
    quotes: bool | None = None  # None: honour quotes, but stop if they seem to swallow rows.

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise InputError(f"the format {self.format!r} is not one of {', '.join(FORMATS)}")
        if self.header_row is not None and (self.header_row < 1 or self.no_header):
            raise InputError("--header-row counts from 1, and doesn't go with --no-header")

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        group = parser.add_argument_group("reading the file")
        group.add_argument("--format", choices=FORMATS, help="by default from the file's name")
        group.add_argument("--encoding", help="by default UTF-8, CP932, EUC-JP, ISO-2022-JP or UTF-16, whichever it is")
        group.add_argument("--sheet", help="of an xlsx file that has several")
        group.add_argument("--header-row", type=int, metavar="N", help="by default the first row under any titles")
        group.add_argument(
            "--no-header", action="store_true", help="the first row is data; columns go by number from 1"
        )
        group.add_argument(
            "--quotes",
            action=argparse.BooleanOptionalAction,
            help="in CSV or TSV, every text that needs quotation marks has them; or they are mere text",
        )

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> Layout:
        return cls(*(getattr(arguments, field.name) for field in fields(cls)))

    def format_of(self, file: InputFile) -> str | None:
        """None if the name doesn't tell. JSON and JSON Lines are one format, as they are told apart by content."""
        named = self.format or _SUFFIXES.get(file.suffix, file.suffix[1:])
        return "json" if named == "jsonl" else named if named in FORMATS else None
