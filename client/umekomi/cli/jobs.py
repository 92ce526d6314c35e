"""Running a file's rows through the server to an output."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import shutil
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from umekomi import BertClient, InputError, UmekomiError, methods
from umekomi.files.inputs import InputFile
from umekomi.files.layout import Layout
from umekomi.files.partial import check_writable, writing
from umekomi.files.rows import Row
from umekomi.files.snapshot import Snapshot
from umekomi.files.tables import Column, Table, text_column
from umekomi.files.writers import Columns, JsonLines, writer_for
from umekomi_shared.option_flags import given_options
from umekomi_shared.options import Options
from umekomi_shared.results import as_json

Operation = Callable[[Iterable[Any]], Iterator[Columns]]  # takes texts, and yields their results a chunk at a time


def method_of(command: str) -> str:
    return "encode" if command == "similarity" else command.replace("-", "_")


def run(client: BertClient, arguments: argparse.Namespace) -> None:
    method = method_of(arguments.command)
    options = given_options(arguments)
    output = arguments.output
    if output:
        if output.exists() and Path(arguments.file).exists() and output.samefile(arguments.file):
            raise InputError(f"{output} is the input")
        check_writable(output, arguments.overwrite)
        # The name is checked now, before the input is read. Only later does a writer ask for the numbers of `rows`.
        writer = writer_for(
            output, arguments.command in ("encode", "encode-chunks"), lambda: (number for number, _ in rows)
        )
    named = [("--pair-column", arguments.pair_column), ("--id-column", arguments.id_column)]
    columns = [text_column("--column", arguments.column), *(Column(flag, name) for flag, name in named if name)]
    if method in ("tokenize", "tag", "encode_chunks"):  # Its spans must be offsets into the cell as the file has it.
        columns = [column._replace(keeps_spaces=column.flag != "--id-column") for column in columns]
    with _on_disk(arguments.file) as path:
        file = InputFile.local(path, "standard input" if arguments.file == "-" else arguments.file)
        table = Table(file, columns, Layout.of(arguments))
        _say(table.describe())
        # Reading it all first finds a bad row before hours are spent, and identifies the job by what is read.
        rows = Snapshot(table, output.parent if output else None)
    with contextlib.closing(rows):
        if not rows.count:
            raise InputError(f"{file.name} has no texts")
        fingerprint = _fingerprint(client)
        checked = Options.checked(method, options)
        job = arguments.command, checked, named, fingerprint, *checked.set_outside_repr.items()
        rows.digest.update(repr(job).encode())
        operation = _operation(client, arguments, options, rows)
        if output:
            with writing(output, writer, rows.digest.hexdigest(), arguments.overwrite) as partial:
                if partial.is_restarted:
                    _say("the input, options or model changed, so starting over")
                elif partial.rows:
                    _say(f"going on after {partial.rows:,} rows")
                _run_rows(rows, file.name, operation, arguments, partial.write, partial.rows)
        else:
            _run_rows(rows, file.name, operation, arguments, _print, 0)
    notes = {
        "empty rows skipped": table.empty_rows,
        "rows above the header skipped": table.title_rows,
        "empty texts kept": rows.blank_count,
    }
    _say(", ".join([f"{rows.count:,} rows written", *(f"{count:,} {what}" for what, count in notes.items() if count)]))


def _run_rows(
    source: Snapshot,
    name: str,
    operation: Operation,
    arguments: argparse.Namespace,
    write: Callable[[Columns], Any],
    done: int,
) -> None:
    total = source.count
    waiting: deque[Row] = deque()

    def texts() -> Iterator[Any]:
        for row in itertools.islice(source, done, None):
            waiting.append(row)
            yield row[1][:2] if arguments.pair_column else row[1][0]

    is_hidden = arguments.no_progress or (not arguments.output and sys.stdout.isatty())
    interval = 0.2 if sys.stderr.isatty() else 10
    with tqdm(total=total, initial=done, unit="row", disable=is_hidden, mininterval=interval, smoothing=0.05) as bar:
        answered = 0
        try:
            for results in operation(texts()) if done < total else ():
                rows = [waiting.popleft() for _ in next(iter(results.values()))]
                ids = {"id": [cells[-1] for _, cells in rows]} if arguments.id_column else {}
                write({"row": [number for number, _ in rows], **ids, **results})
                answered += len(rows)
                bar.update(len(rows))
        except UmekomiError as error:
            if error.index is None:
                raise
            # `similarity` encodes the whole file before it takes the first of these texts.
            number, _ = (
                waiting[error.index - answered] if waiting else next(itertools.islice(source, error.index, None))
            )
            raise type(error)(f"{name}: row {number} {error.reason}") from None


def _operation(client: BertClient, arguments: argparse.Namespace, options: dict[str, Any], rows: Snapshot) -> Operation:
    def results_of(make_call: Any, texts: Iterable[Any]) -> Iterator[Any]:
        return filter(len, client.chunk_results(make_call([], **options).streamed(texts)))

    if arguments.command == "encode":
        return lambda texts: ({"vector": vectors} for vectors in results_of(methods.encode, texts))
    if arguments.command == "encode-chunks":
        return lambda texts: (
            {"spans": [one.spans for one in found], "vectors": [one.vectors for one in found]}
            for found in results_of(methods.encode_chunks, texts)
        )
    if arguments.command == "tag":
        return lambda texts: ({"entities": as_json(found, list)} for found in results_of(methods.tag, texts))
    if arguments.command != "similarity":
        return lambda texts: map(_as_columns, results_of(getattr(methods, method_of(arguments.command)), texts))

    def units(texts: Iterable[Any]) -> Iterator[np.ndarray]:
        return results_of(methods.unit_vectors, texts)

    def within_rows(pairs: Iterable[Any]) -> Iterator[Columns]:
        firsts, seconds = itertools.tee(pairs)
        partners = itertools.chain.from_iterable(units(pair[1] for pair in seconds))
        for vectors in units(pair[0] for pair in firsts):
            yield {"similarity": np.einsum("ij,ij->i", vectors, np.stack([next(partners) for _ in vectors]))}

    def with_all(texts: Iterable[Any]) -> Iterator[Columns]:
        everything = np.concatenate(list(units(cells[0] for _, cells in rows)))
        return ({"similarities": vectors @ everything.T} for vectors in units(texts))

    return within_rows if arguments.pair_column else with_all


def _as_columns(results: list[Any]) -> Columns:
    rows = as_json(results, np.ndarray.tolist)
    return {name: [row[name] for row in rows] for name in rows[0]}


def _fingerprint(client: BertClient) -> str:
    """The client refuses every later answer that has another."""
    client.run(call := methods.tokenize([]))
    return call.fingerprint


@contextlib.contextmanager
def _on_disk(file: str) -> Iterator[Path]:
    """Input is read more than once, so what comes through a pipe is kept in a temporary file."""
    if file != "-" and (Path(file).is_file() or not Path(file).exists()):
        yield Path(file)
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "input")
        with path.open("wb") as copy, sys.stdin.buffer if file == "-" else open(file, "rb") as source:
            shutil.copyfileobj(source, copy)
        yield path


def _print(columns: Columns) -> None:
    sys.stdout.buffer.write(JsonLines().encode(columns, is_first=False))


def _say(message: str) -> None:
    print(f"umekomi: {message}", file=sys.stderr)
