"""The kinds of data that `evaluate` takes, and the measures of each."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from umekomi import BertClient, InputError, UmekomiError, measures, methods
from umekomi.cli.asking import joined_chunks, pooling_options, prompt_options, reranked
from umekomi.cli.files import Input, progress_bar, say
from umekomi.files.labels import as_score, comparable
from umekomi.files.rows import Row
from umekomi.files.tables import text_column
from umekomi.nearest import TopK, unit

Vectors = list[np.ndarray]  # of each side: the first and the second texts, or the queries and the documents
Measures = dict[str, measures.Measure]  # The last is the one that variants are sorted by.
Status = dict[str, Any]
_NO_POOLING = "a classifier has no layers or poolings to choose from"


class Task:
    count: int  # of examples

    def __init__(self, client: BertClient, name: str, rows: list[Row], arguments: argparse.Namespace) -> None:
        self._client, self._name, self._arguments = client, name, arguments
        # The last cell is a score, a label or a document. A row with only that may be a sheet's total.
        if blank := sum(not all(cells[:-1]) for _, cells in rows):
            say(f"{blank:,} rows with a blank text skipped")
        if not (rows := [row for row in rows if all(row[1][:-1])]):
            raise InputError(f"{name} has no texts")
        self._numbers = [number for number, _ in rows]
        self._columns = [list(column) for column in zip(*(cells for _, cells in rows))]
        self.count = len(rows)
        if not isinstance(self, Retrieval) and (arguments.rerank or arguments.corpus):
            raise InputError("--rerank and --in are for queries with their documents")
        self._prepare()

    def measures(self, status: Status, options: dict[str, Any]) -> Measures:
        return self.measures_of(self.vectors(status, options))

    def vectors(self, status: Status, options: dict[str, Any]) -> Vectors:
        raise InputError(_NO_POOLING)

    def measures_of(self, vectors: Vectors) -> Measures:
        raise NotImplementedError

    def reranked_measures(self) -> Measures:
        """Of the best documents that the last variant found."""
        raise NotImplementedError

    def tables(self) -> list[str]:
        """What is printed after the measures."""
        return []

    def details(self) -> dict[str, Any]:
        """The same, for JSON."""
        return {}

    def _prepare(self) -> None:
        raise NotImplementedError

    def _run(self, make_call: Callable[..., Any], texts: list[Any], status: Status, **options: Any) -> Any:
        is_shown = not (self._arguments.no_progress or self._arguments.sweep)
        try:
            return self._client.run(make_call(texts, model=status["name"], progress=is_shown, **options))
        except UmekomiError as error:
            if error.index is None:
                raise
            raise type(error)(f"the text that begins {str(texts[error.index])[:30]!r} {error.reason}") from None


class Pairs(Task):
    """A model whose head has one output scores each pair itself. Any other gives the cosine."""

    def __str__(self) -> str:
        return f"{self.count:,} pairs with scores"

    def measures(self, status: Status, options: dict[str, Any]) -> Measures:
        if len(status["labels"]) != 1 or options:
            return super().measures(status, options)
        found = self._run(methods.classify, list(zip(*self._columns[:2])), status)
        return {"Spearman": measures.spearman(np.array([one.value for one in found]), self._scores)}

    def vectors(self, status: Status, options: dict[str, Any]) -> Vectors:
        return np.split(self._run(methods.pooled_vectors, self._columns[0] + self._columns[1], status, **options), 2)

    def measures_of(self, vectors: Vectors) -> Measures:
        return {"Spearman": measures.spearman(np.einsum("ij,ij->i", *map(unit, vectors)), self._scores)}

    def _prepare(self) -> None:
        scores = list(map(as_score, self._columns[2]))
        if None in scores:
            at = scores.index(None)
            raise InputError(
                f"{self._name}: row {self._numbers[at]} has the score {self._columns[2][at][:40]!r}, "
                "which is no number; if those are labels, pass --label-column"
            )
        if len(set(scores)) < 2:
            raise InputError(f"{self._name}: all the scores are the same, so nothing can correlate with them")
        self._scores = np.array(scores)


class Retrieval(Task):
    """Each row has a query and a document that answers it. All the documents are searched, as `search` does."""

    _bounds: np.ndarray | None = None  # of each document's chunks

    def __str__(self) -> str:
        return f"{self.count:,} queries in {len(self._documents):,} documents"

    def vectors(self, status: Status, options: dict[str, Any]) -> Vectors:
        arguments = self._arguments
        for_queries = options | prompt_options("query", arguments.query_prompt)
        queries = self._run(methods.pooled_vectors, list(self._relevant), status, **for_queries)
        options = options | prompt_options("document", arguments.document_prompt)
        if arguments.no_chunks:
            return [queries, self._run(methods.pooled_vectors, self._documents, status, **options)]
        options = pooling_options(arguments, chunks=True) | options
        chunks = joined_chunks(self._run(methods.encode_chunks, self._documents, status, **options))
        self._bounds = chunks["bounds"]
        return [queries, chunks["vectors"]]

    def measures_of(self, vectors: Vectors) -> Measures:
        best = TopK(unit(vectors[0]), max(self._top, self._arguments.candidates if self._arguments.rerank else 0))
        best.add(unit(vectors[1]), self._bounds)
        self._found = best.documents
        return self._of_ranking(best.documents)

    def reranked_measures(self) -> Measures:
        candidates = [[self._documents[at] for at in own] for own in self._found.tolist()]
        with progress_bar(self._arguments, self._found.size, "pair") as bar:
            order, _ = reranked(self._client, self._arguments.rerank, list(self._relevant), candidates, bar.update)
        return self._of_ranking(np.take_along_axis(self._found, order, 1))

    def _prepare(self) -> None:
        if "" in self._columns[1]:
            raise InputError(f"{self._name}: row {self._numbers[self._columns[1].index('')]} has no document")
        places = {text: at for at, text in enumerate(dict.fromkeys([*self._columns[1], *self._other_documents()]))}
        self._relevant: dict[str, set[int]] = {}
        for query, document in zip(*self._columns):
            self._relevant.setdefault(query, set()).add(places[document])
        self._documents, self.count, self._top = list(places), len(self._relevant), self._arguments.top_matches
        if self._arguments.rerank:
            self._client.rerank("", [], model=self._arguments.rerank)  # A wrong name fails now, before the long work.

    def _other_documents(self) -> Iterator[str]:
        if file := self._arguments.corpus:
            columns = [text_column("--column", self._arguments.column)]
            with contextlib.closing(Input.read_other(file, columns, None)) as rows:
                yield from (text for _, (text,) in rows)

    def _of_ranking(self, documents: np.ndarray) -> Measures:
        ranked = zip(documents[:, : self._top].tolist(), self._relevant.values())
        is_relevant = np.array([[document in relevant for document in own] for own, relevant in ranked])
        return measures.ranking_measures(is_relevant, np.array(list(map(len, self._relevant.values()))), self._top)


class Labels(Task):
    def __str__(self) -> str:
        return f"{self.count:,} texts with labels"

    def measures(self, status: Status, options: dict[str, Any]) -> Measures:
        if options:
            raise InputError(_NO_POOLING)
        if len(labels := status["labels"]) < 2:
            raise InputError(
                f"texts with labels need a classifier, and {status['name']} is none; choose one with --model"
            )
        *sides, given = self._columns
        numbers = {comparable(label): number for number, label in enumerate(labels)}
        if not any(label in numbers for label in map(comparable, given)):  # Data sets often give a label's number.
            numbers = {str(number): number for number in range(len(labels))}
        for row, label in zip(self._numbers, given):
            if comparable(label) not in numbers:
                known = ", ".join(map(repr, labels[:20]))
                raise InputError(
                    f"{self._name}: row {row} has the label {label[:40]!r}, and {status['name']} has {known}"
                )
        found = self._run(methods.classify, sides[0] if len(sides) == 1 else list(zip(*sides)), status)
        true = np.array([numbers[comparable(label)] for label in given])
        predicted = np.array([np.argmax(list(one.scores.values())) for one in found])
        self._confusions[status["name"]] = labels, measures.confusion(true, predicted, len(labels))
        return {"accuracy": measures.mean(true == predicted), "macro-F1": measures.macro_f1(true, predicted)}

    def tables(self) -> list[str]:
        return [
            f"{name}\n{measures.confusion_table(counts, labels)}" for name, (labels, counts) in self._confusions.items()
        ]

    def details(self) -> dict[str, Any]:
        found = {
            name: {"labels": labels, "counts": counts.tolist()} for name, (labels, counts) in self._confusions.items()
        }
        return {"confusion": found}

    def _prepare(self) -> None:
        self._confusions: dict[str, tuple[list[str], np.ndarray]] = {}
