"""What the commands that read and write files have in common."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from umekomi import BertClient, InputError, UmekomiError, methods
from umekomi.files.inputs import InputFile
from umekomi.files.layout import Layout
from umekomi.files.partial import check_writable, writing
from umekomi.files.record import Record
from umekomi.files.snapshot import Snapshot
from umekomi.files.tables import Column, Table
from umekomi.files.writers import Columns, JsonLines, Npy, Writer, writer_for
from umekomi_shared.options import Options


class Input(Snapshot):
    """The chosen columns of a file. All are read first, so that a bad row is found before hours are spent."""

    def __init__(self, table: Table, output: Path | None) -> None:
        say(table.describe())
        super().__init__(table, output.parent if output else None)
        self.table, self.name = table, table.file.name
        if not self.count:
            self.close()
            raise InputError(f"{self.name} has no texts")

    @classmethod
    def read(cls, file: str, columns: Sequence[Column], layout: Layout, output: Path | None) -> Input:
        with on_disk(file) as found:
            return cls(Table(found, columns, layout), output)

    @classmethod
    def read_other(cls, file: str, columns: Sequence[Column], output: Path | None) -> Input:
        """For the second of a command's files, which the flags that say how to read a file are not for."""
        try:
            return cls.read(file, columns, Layout(), output)
        except InputError as error:
            if not re.search("--(format|encoding|sheet|header-row|no-header|quotes|no-quotes)", str(error)):
                raise
            raise InputError(
                f"{error}. Here such flags are for the other file, so save this one as plain CSV"
            ) from None

    @contextlib.contextmanager
    def naming_rows(self, place_of: Callable[[int], int] = lambda index: index) -> Iterator[None]:
        """An error about a text names its row. `place_of` turns a text's index in the call into its place here."""
        try:
            yield
        except UmekomiError as error:
            if error.index is None:
                raise
            number, _ = next(itertools.islice(self, place_of(error.index), None))
            raise type(error)(f"{self.name}: row {number} {error.reason}") from None


@contextlib.contextmanager
def on_disk(file: str) -> Iterator[InputFile]:
    """Input is read more than once, so what comes through a pipe is kept in a temporary file."""
    if file != "-" and (Path(file).is_file() or not Path(file).exists()):
        yield InputFile.local(Path(file), file)
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "input")
        with path.open("wb") as copy, sys.stdin.buffer if file == "-" else open(file, "rb") as source:
            shutil.copyfileobj(source, copy)
        yield InputFile.local(path, "standard input" if file == "-" else file)


def named_columns(*flags_and_names: tuple[str, str | None]) -> list[Column]:
    return [Column(flag, name) for flag, name in flags_and_names if name]


def check_output(arguments: argparse.Namespace, *inputs: str | None) -> None:
    if output := arguments.output:
        if output.exists() and any(file and Path(file).exists() and output.samefile(file) for file in inputs):
            raise InputError(f"{output} is the input")
        check_writable(output, arguments.overwrite)


def table_writer(arguments: argparse.Namespace, *inputs: str | None) -> Writer | None:
    """For a command whose results are not one for each row of its input."""
    check_output(arguments, *inputs)
    if arguments.output and isinstance(writer := writer_for(arguments.output, False, tuple), Npy):
        raise InputError("a .npy file holds only one column; write .csv, .jsonl or .parquet")
    return writer if arguments.output else None


def write_table(arguments: argparse.Namespace, writer: Writer | None, parts: Iterable[Columns]) -> int:
    """Return how many rows there were. There is at least one part, though it may be empty."""
    count = 0
    with contextlib.ExitStack() as stack:
        write = print_rows
        if writer:
            job = os.urandom(8).hex()  # No other run has it, since these can't be resumed.
            write = stack.enter_context(writing(arguments.output, writer, job, arguments.overwrite, False)).write
        for part in parts:
            if rows := len(next(iter(part.values()))):
                write(part)
                count += rows
        if not count:
            write(part)
    return count


def print_rows(columns: Columns) -> None:
    sys.stdout.buffer.write(JsonLines().encode(columns, is_first=False))


def progress_bar(arguments: argparse.Namespace, total: int, unit: str, prints_rows: bool = False, **more: Any) -> tqdm:
    is_hidden = arguments.no_progress or (prints_rows and sys.stdout.isatty())
    interval = 0.2 if sys.stderr.isatty() else 10
    return tqdm(total=total, unit=unit, disable=is_hidden, mininterval=interval, smoothing=0.05, **more)


def record_for(client: BertClient, options: Options) -> Record:
    """The client refuses every later answer that has another fingerprint."""
    client.run(call := methods.tokenize([]))
    return Record(client.status()["model"], call.fingerprint, options)


def say(message: str) -> None:
    print(f"umekomi: {message}", file=sys.stderr)
