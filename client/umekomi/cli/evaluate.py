"""`umekomi evaluate`: how well models, layers and poolings do on a user's own data."""

from __future__ import annotations

import argparse
import contextlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from umekomi import BertClient, InputError, measures
from umekomi.cli.asking import pooling_options
from umekomi.cli.files import Input, on_disk, progress_bar
from umekomi.cli.search import QUERY_NAMES
from umekomi.cli.tasks import Labels, Pairs, Retrieval, Task, Vectors
from umekomi.files.inputs import InputFile
from umekomi.files.labels import label_column
from umekomi.files.layout import Layout
from umekomi.files.tables import Column, Table, text_column
from umekomi.text_table import text_table

_DOCUMENT_NAMES = ("document", "context", "passage", "positive", "文書")
_SCORE_NAMES = ("score", "similarity", "label", "スコア", "類似度")
_SWEEP_BYTES = 256 << 20  # of the vectors of the layers that are asked for at once
_KINDS = (
    "pairs with scores need --column, --pair-column and --score-column; queries with their documents, --query-column "
    "and --document-column; and texts with labels, --column and --label-column"
)


def run(client: BertClient, arguments: argparse.Namespace) -> None:
    statuses = [client.status(model=name) for name in arguments.models or [None]]
    options = pooling_options(arguments)
    if arguments.sweep and options:
        raise InputError("--sweep chooses the layers and the poolings itself")
    if arguments.sweep and arguments.rerank:
        raise InputError("--sweep and --rerank don't go together")
    if arguments.no_chunks and (arguments.chunk_tokens or arguments.overlap):
        raise InputError("--no-chunks doesn't go with --chunk-tokens or --overlap")
    with on_disk(arguments.file) as file:
        task = _task(client, file, arguments, has_classes=len(statuses[0]["labels"]) > 1)
    results = []
    for status in statuses:
        for variant, found in _variants(task, status, options, arguments):
            estimates = {name: measures.estimate(measure, task.count) for name, measure in found.items()}
            results.append(({"model": status["name"], **variant}, estimates))
    if arguments.json:
        rows = [variant | {name: one._asdict() for name, one in estimates.items()} for variant, estimates in results]
        print(json.dumps({"examples": task.count, "results": rows, **task.details()}, indent=2, ensure_ascii=False))
        return
    results.sort(key=lambda result: -next(reversed(result[1].values())).value)
    names = list(dict.fromkeys(name for variant, _ in results for name in variant))
    lines = [[*(variant.get(name, "") for name in names), *estimates.values()] for variant, estimates in results]
    print(f"{task}, with 95% intervals:", text_table([[*names, *results[0][1]], *lines]), *task.tables(), sep="\n\n")


def _task(client: BertClient, file: InputFile, arguments: argparse.Namespace, has_classes: bool) -> Task:
    """The flags say which kind of data it is, or else the names of the columns do."""
    first = Column("--column", arguments.column, ("sentence1", "text1", "文1"))
    second = Column("--pair-column", arguments.pair_column, ("sentence2", "text2", "文2"))
    query = Column("--query-column", arguments.query_column, QUERY_NAMES)
    document = Column("--document-column", arguments.document_column, _DOCUMENT_NAMES)
    label = label_column(arguments.label_column)
    pairs: Any = Pairs, [first, second, Column("--score-column", arguments.score_column, _SCORE_NAMES)]
    labels: list[Any] = [(Labels, [first, second, label])]
    labels += [] if arguments.pair_column else [(Labels, [text_column("--column", arguments.column), label])]
    if arguments.query_column or arguments.document_column:
        kinds = [(Retrieval, [query, document])]
    elif arguments.score_column or arguments.label_column:
        kinds = [pairs] if arguments.score_column else labels
    else:
        kinds = [*labels, pairs] if has_classes else [pairs, *labels]
        kinds = (
            [*kinds, (Retrieval, [query, document])] if arguments.column else [(Retrieval, [query, document]), *kinds]
        )
    for kind, columns in kinds:
        try:
            table = Table(file, columns, Layout.of(arguments))
        except InputError as error:
            failure = error
            continue
        with contextlib.closing(Input(table, None)) as rows:
            return kind(client, file.name, list(rows), arguments)
    raise InputError(f"{failure}. To evaluate, {_KINDS}" if len(kinds) > 2 else str(failure))


def _variants(
    task: Task, status: dict[str, Any], options: dict[str, Any], arguments: argparse.Namespace
) -> Iterator[tuple[dict[str, Any], dict[str, measures.Measure]]]:
    """Yield what sets each variant of the model apart, and its measures."""
    if not arguments.sweep:
        yield {}, task.measures(status, options)
        if arguments.rerank:
            yield {"reranked by": arguments.rerank}, task.reranked_measures()
        return
    own = {"layer": "default", "strategy": status["pooling_strategy"]}
    vectors = task.vectors(status, {})
    yield own, task.measures_of(vectors)
    # One request gives several layers side by side, so the model runs once for each strategy, and not for each layer.
    layers, layer_bytes = list(range(status["layers"])), sum(one.nbytes for one in vectors)
    step = min(64, max(1, _SWEEP_BYTES // layer_bytes))
    by_token = "SEP_TOKEN" if status["pooling_strategy"] == "SEP_TOKEN" else "CLS_TOKEN"
    strategies = ["REDUCE_MEAN", "REDUCE_MAX", *([by_token] if status["format"] == "transformer" else [])]
    with progress_bar(arguments, len(layers), "layer") as bar:
        for some in (layers[start : start + step] for start in range(0, len(layers), step)):
            found = {
                name: task.vectors(status, {"pooling_layer": some, "pooling_strategy": name}) for name in strategies
            }
            for at, layer in enumerate(some):
                of_layer: dict[str, Vectors] = {
                    name: [np.hsplit(side, len(some))[at] for side in sides] for name, sides in found.items()
                }
                of_layer["REDUCE_MEAN_MAX"] = list(map(np.hstack, zip(of_layer["REDUCE_MEAN"], of_layer["REDUCE_MAX"])))
                for name, sides in of_layer.items():
                    yield {"layer": layer, "strategy": name}, task.measures_of(sides)
                bar.update()
