"""`umekomi search`: each query's best matches in a corpus."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from umekomi import BertClient, InputError, methods
from umekomi.cli.asking import CHUNK_OPTIONS, encoded_blocks, pooling_options, prompt_options, reranked
from umekomi.cli.files import Input, named_columns, progress_bar, record_for, say, table_writer, write_table
from umekomi.files.layout import Layout
from umekomi.files.record import text_hashes
from umekomi.files.tables import Column, text_column
from umekomi.files.vector_files import Block, VectorFile
from umekomi.files.writers import Columns
from umekomi.nearest import TopK, unit
from umekomi_shared.options import Options
from umekomi_shared.prompt_kinds import prompt_for

QUERY_NAMES = ("query", "question", "クエリ", "質問")
# These change no cosine, or only how a document was cut, which no query depends on. The prompt has its own check.
_NO_MATTER = ("method", "normalize", "dtype", "overflow", "prompt", "prompt_name", "input_type")


class _Queries(NamedTuple):
    rows: list[int]
    ids: list[str] | None
    texts: list[str]
    vectors: np.ndarray


class _Corpus(NamedTuple):
    """All that is kept of it, by the place of each document, or for `spans` of each chunk."""

    rows: np.ndarray
    ids: list[Any] | None
    spans: np.ndarray | None


def run(client: BertClient, arguments: argparse.Namespace) -> None:
    if (arguments.queries is None) == (arguments.query is None):
        raise InputError("give either a file of queries, or --query TEXT")
    if arguments.queries == "-" and "-" in (arguments.corpus, arguments.texts):
        raise InputError("only one of the files can be standard input")
    writer, layout = table_writer(arguments, arguments.queries, arguments.corpus, arguments.texts), Layout.of(arguments)
    stored = VectorFile(Path(arguments.corpus)) if VectorFile.is_at(arguments.corpus, layout) else None
    source = arguments.texts if stored else arguments.corpus  # of the texts
    if arguments.texts and not stored:
        raise InputError("--texts is for a corpus of vectors, and this one has its texts")
    if arguments.rerank:
        if not source:
            raise InputError("--rerank needs the texts; with --texts, name the file that was encoded")
        client.rerank("", [], model=arguments.rerank)  # A wrong name fails now, before the long work.
    options = pooling_options(arguments, chunks=True) | prompt_options("document", arguments.document_prompt)
    if stored:
        _check(stored, client, arguments, options)
    with contextlib.ExitStack() as stack:
        texts = None
        if source:
            columns = [text_column("--column", arguments.column)._replace(keeps_spaces=True)]
            columns += named_columns(("--id-column", arguments.id_column))
            texts = stack.enter_context(contextlib.closing(Input.read(source, columns, layout, arguments.output)))
            if stored:
                _check_texts(stored, texts)
        queries = _read_queries(client, arguments, None if source else layout)
        best = TopK(queries.vectors, max(arguments.top_matches, arguments.candidates if arguments.rerank else 0))
        if stored:
            corpus = _scan(stored.blocks(), best, progress_bar(arguments, stored.count, "document"))
        elif texts:
            corpus = _scan(
                encoded_blocks(client, texts, options), best, progress_bar(arguments, texts.count, "document")
            )
        cells = _cells(texts, best) if texts else None
    if arguments.rerank and cells:
        candidates = [[cells[document][0] for document in own] for own in best.documents.tolist()]
        with progress_bar(arguments, best.documents.size, "pair") as bar:
            order, best.scores = reranked(client, arguments.rerank, queries.texts, candidates, bar.update)
        best.documents, best.chunks = (np.take_along_axis(one, order, 1) for one in (best.documents, best.chunks))
    count = write_table(arguments, writer, _matches(queries, corpus, best, cells, arguments))
    say(f"{count:,} matches written")


def _check(stored: VectorFile, client: BertClient, arguments: argparse.Namespace, options: dict[str, Any]) -> None:
    """Refuse vectors that the queries' can't be compared with."""
    status = client.status()

    def with_prompt(given: Options) -> Options:
        by_kind = prompt_for(given.input_type, status["prompts"], status["default_prompt"])
        named = status["prompts"].get(given.prompt_name, by_kind)
        return dataclasses.replace(given, prompt=named if given.prompt is None else given.prompt)

    if not stored.record:
        raise InputError(f"{stored.name} has no record of the model that made it; encode the texts again")
    if not (stored.has_one_per_row or stored.has_chunks):
        raise InputError(f"{stored.name} has a vector for each token; encode the texts with another --pooling-strategy")
    if arguments.texts and not stored.has_row_numbers:
        raise InputError(f"the rows of {stored.name} are in a corpus job's order, so they can't be matched to --texts")
    stored.check_ids(None if arguments.texts else arguments.id_column)
    wanted = record_for(client, with_prompt(Options.checked("encode_chunks", options)))
    record = stored.record._replace(options=with_prompt(stored.record.options))
    not_asked = [name for name in CHUNK_OPTIONS if getattr(arguments, name) is None]
    record.refuse_other(wanted, stored.name, [*_NO_MATTER, *not_asked])
    if record.options.prompt != wanted.options.prompt:
        flag = "--input-type document" if arguments.document_prompt is None else f"--prompt {wanted.options.prompt!r}"
        advice = f"encode the texts again with {flag}"
        raise InputError(
            f"{stored.name} was made with the prompt {record.options.prompt!r}, and not with that for documents; "
            f"{advice}, or pass --document-prompt {record.options.prompt!r} to search it as it is"
        )


def _check_texts(stored: VectorFile, texts: Input) -> None:
    """Refuse a file that has changed since it was encoded, as its new texts could never be found."""
    advice = "check --column, or bring the vectors up to date with --reuse"
    if stored.count != texts.count:
        raise InputError(f"{texts.name} has {texts.count:,} rows, and {stored.name} {stored.count:,}; {advice}")
    rows = iter(texts)
    for hashes in stored.hashes():
        numbers, cells = zip(*itertools.islice(rows, len(hashes)))
        is_same = hashes == text_hashes(own[0] if stored.has_chunks else own[0].strip() for own in cells)
        if not is_same.all():
            row = f"row {numbers[is_same.argmin()]} of {texts.name}"
            raise InputError(f"{row} is not the text that {stored.name} was made from; {advice}")


def _read_queries(client: BertClient, arguments: argparse.Namespace, layout: Layout | None) -> _Queries:
    """The flags that say how to read a file are for the queries only if there is no other file of texts."""
    options = pooling_options(arguments) | prompt_options("query", arguments.query_prompt)
    if arguments.queries is None:
        return _Queries(
            [1], None, [arguments.query], unit(client.run(methods.pooled_vectors([arguments.query], **options)))
        )
    column = text_column("--query-column", arguments.query_column)
    columns = [Column(column.flag, column.name, (*QUERY_NAMES, *column.usual))]
    columns += named_columns(("--query-id-column", arguments.query_id_column))
    file, output = arguments.queries, arguments.output
    rows = Input.read(file, columns, layout, output) if layout else Input.read_other(file, columns, output)
    with contextlib.closing(rows), rows.naming_rows():
        numbers, cells = map(list, zip(*rows))
        texts, ids = [own[0] for own in cells], [own[-1] for own in cells] if arguments.query_id_column else None
        is_shown = not arguments.no_progress and len(texts) > 1000
        return _Queries(
            numbers, ids, texts, unit(client.run(methods.pooled_vectors(texts, progress=is_shown, **options)))
        )


def _scan(blocks: Iterator[Block], best: TopK, bar: Any) -> _Corpus:
    seen = []
    with bar:
        for block in blocks:
            best.add(unit(block.vectors), block.bounds)
            seen.append(_Corpus(block.rows.copy(), block.ids, block.spans))
            bar.update(len(block.rows))
    rows, ids, spans = zip(*seen)
    return _Corpus(
        np.concatenate(rows),
        None if ids[0] is None else [id for some in ids for id in some],
        None if spans[0] is None else np.concatenate(spans),
    )


def _cells(texts: Input, best: TopK) -> dict[int, list[str]]:
    """The cells of each document that was found, by its place."""
    found = set(np.unique(best.documents).tolist())
    return {place: cells for place, (_, cells) in enumerate(texts) if place in found}


def _matches(
    queries: _Queries, corpus: _Corpus, best: TopK, cells: dict[int, list[str]] | None, arguments: argparse.Namespace
) -> Iterator[Columns]:
    top = min(arguments.top_matches, best.scores.shape[1])
    step = max(1, 1024 // top)
    for start in range(0, len(queries.rows), step):
        part = slice(start, start + step), slice(top)
        documents = best.documents[part].ravel().tolist()
        owners = [start + at // top for at in range(len(documents))]
        columns: Columns = {"row": [queries.rows[owner] for owner in owners]}
        if queries.ids:
            columns["id"] = [queries.ids[owner] for owner in owners]
        columns |= {
            "rank": [at % top + 1 for at in range(len(documents))],
            "match_row": corpus.rows[documents].tolist(),
        }
        if cells and arguments.id_column:
            columns["match_id"] = [cells[document][-1] for document in documents]
        elif corpus.ids:
            columns["match_id"] = [corpus.ids[document] for document in documents]
        columns["score"] = best.scores[part].ravel()
        if corpus.spans is not None:
            columns["span"] = corpus.spans[best.chunks[part].ravel()].tolist()
        if cells:
            columns["text"] = [cells[document][0] for document in documents]
        yield columns
