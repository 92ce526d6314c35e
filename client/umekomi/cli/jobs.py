"""Running a file's rows through the server to an output."""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from umekomi import BertClient, methods
from umekomi.calls import CHUNK_TEXTS
from umekomi.cli.files import Input, check_output, named_columns, print_rows, progress_bar, record_for, say
from umekomi.cli.reuse import Reuse
from umekomi.files.layout import Layout
from umekomi.files.partial import writing
from umekomi.files.record import text_hashes
from umekomi.files.tables import text_column
from umekomi.files.vector_files import VectorFile
from umekomi.files.writers import Columns, Parquet, writer_for
from umekomi_shared.option_flags import given_options
from umekomi_shared.options import Options
from umekomi_shared.results import as_json

VECTOR_COMMANDS = ("encode", "encode-chunks")


def method_of(command: str) -> str:
    return "encode" if command == "similarity" else command.replace("-", "_")


def run(client: BertClient, arguments: argparse.Namespace) -> None:
    method, output, gives_vectors = method_of(arguments.command), arguments.output, arguments.command in VECTOR_COMMANDS
    options = Options.checked(method, given_options(arguments))
    check_output(arguments, arguments.file)
    # The name is checked now, before the input is read. Only later does a writer ask for the numbers of `rows`.
    writer = output and writer_for(output, gives_vectors, lambda: (number for number, _ in rows))
    old = VectorFile(arguments.reuse) if gives_vectors and arguments.reuse else None
    named = [("--pair-column", arguments.pair_column), ("--id-column", arguments.id_column)]
    columns = [text_column("--column", arguments.column), *named_columns(*named)]
    if method in ("tokenize", "tag", "encode_chunks"):  # Its spans must be offsets into the cell as the file has it.
        columns = [column._replace(keeps_spaces=column.flag != "--id-column") for column in columns]
    with contextlib.ExitStack() as stack:
        rows = stack.enter_context(
            contextlib.closing(Input.read(arguments.file, columns, Layout.of(arguments), output))
        )
        record, job = record_for(client, options), _Job(client, arguments, rows)
        if old and old.record:
            old.record.refuse_other(record, old.name)
            job.reuse = stack.enter_context(contextlib.closing(Reuse(old, job.hashes, output and output.parent)))
            say(f"{np.count_nonzero(job.reuse.is_reused):,} of {rows.count:,} rows are taken from {old.name}")
        elif old:
            say(f"{old.name} has no record of its model and its texts, so all rows are encoded")
        if not writer:
            job.run(print_rows, 0)
        else:
            if gives_vectors and isinstance(writer, Parquet):
                writer.add_record(record, iter(job.hashes))
            identity = arguments.command, options, named, record.fingerprint, *options.set_outside_repr.items()
            rows.digest.update(repr(identity).encode())
            with writing(output, writer, rows.digest.hexdigest(), arguments.overwrite) as partial:
                if partial.is_restarted:
                    say("the input, options or model changed, so starting over")
                elif partial.rows:
                    say(f"going on after {partial.rows:,} rows")
                job.run(partial.write, partial.rows)
    notes = {
        "empty rows skipped": rows.table.empty_rows,
        "rows above the header skipped": rows.table.title_rows,
        "empty texts kept": rows.blank_count,
    }
    say(", ".join([f"{rows.count:,} rows written", *(f"{count:,} {what}" for what, count in notes.items() if count)]))


class _Job:
    reuse: Reuse | None = None

    def __init__(self, client: BertClient, arguments: argparse.Namespace, rows: Input) -> None:
        self._client, self._arguments, self._rows = client, arguments, rows

    @functools.cached_property
    def hashes(self) -> np.ndarray:
        return np.concatenate([text_hashes(some) for some in itertools.batched(self._texts(0), 4096)])

    def run(self, write: Callable[[Columns], Any], done: int) -> None:
        """Write the results of the rows after the first `done`."""
        arguments, total = self._arguments, self._rows.count
        waiting = itertools.islice(self._rows, done, None)
        with progress_bar(arguments, total, "row", not arguments.output, initial=done) as bar:
            for results in self._columns(done) if done < total else ():
                rows = list(itertools.islice(waiting, len(next(iter(results.values())))))
                ids = {"id": [cells[-1] for _, cells in rows]} if arguments.id_column else {}
                write({"row": [number for number, _ in rows], **ids, **results})
                bar.update(len(rows))

    def _columns(self, done: int) -> Iterator[Columns]:
        command = self._arguments.command
        if command == "similarity":
            return self._within_rows(done) if self._arguments.pair_column else self._with_all(done)
        make_call = getattr(methods, method_of(command))
        if self.reuse:
            is_new = ~self.reuse.is_reused[done:]
            texts = itertools.compress(self._texts(done), is_new)
            new = self._results(make_call, texts, lambda index: done + np.flatnonzero(is_new)[index])
            results = self.reuse.merged(done, new)
        else:
            results = self._results(make_call, self._texts(done), done.__add__)
        return map(_COLUMNS.get(command, _as_columns), results)

    def _within_rows(self, done: int) -> Iterator[Columns]:
        firsts, seconds = (
            self._results(methods.unit_vectors, map(operator.itemgetter(side), self._texts(done)), done.__add__)
            for side in (0, 1)
        )
        partners = itertools.chain.from_iterable(seconds)
        for vectors in firsts:
            yield {"similarity": np.einsum("ij,ij->i", vectors, np.stack([next(partners) for _ in vectors]))}

    def _with_all(self, done: int) -> Iterator[Columns]:
        everything = np.concatenate(list(self._results(methods.unit_vectors, self._texts(0), int)))
        for start in range(done, len(everything), CHUNK_TEXTS):
            yield {"similarities": everything[start : start + CHUNK_TEXTS] @ everything.T}

    def _texts(self, done: int) -> Iterator[Any]:
        rows = itertools.islice(self._rows, done, None)
        return (cells[:2] if self._arguments.pair_column else cells[0] for _, cells in rows)

    def _results(self, make_call: Any, texts: Iterable[Any], place_of: Callable[[int], int]) -> Iterator[Any]:
        with self._rows.naming_rows(place_of):
            call = make_call([], **given_options(self._arguments)).streamed(texts)
            yield from filter(len, self._client.chunk_results(call))


def _as_columns(results: list[Any]) -> Columns:
    rows = as_json(results, np.ndarray.tolist)
    return {name: [row[name] for row in rows] for name in rows[0]}


_COLUMNS: dict[str, Callable[[Any], Columns]] = {
    "encode": lambda vectors: {"vector": vectors},
    "encode-chunks": lambda found: {"spans": [one.spans for one in found], "vectors": [one.vectors for one in found]},
    "tag": lambda found: {"entities": as_json(found, list)},
}
