"""What `search`, `duplicates` and `evaluate` ask the server for."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from umekomi import BertClient, methods
from umekomi.cli.files import Input
from umekomi.files.vector_files import Block
from umekomi_shared.option_flags import given_options
from umekomi_shared.options import OPTIONS

POOLING_OPTIONS = ("pooling_layer", "pooling_strategy", "layer_weights", "special_tokens", "dimensions")
CHUNK_OPTIONS = ("chunk_tokens", "overlap")
_BLOCK_VECTORS = 2048


def pooling_options(arguments: argparse.Namespace, chunks: bool = False) -> dict[str, Any]:
    """With `chunks`, they always say how documents are cut."""
    given = given_options(arguments)
    options = {name: given[name] for name in POOLING_OPTIONS if name in given}
    return options | {name: given.get(name, OPTIONS[name].default) for name in CHUNK_OPTIONS if chunks}


def prompt_options(kind: str, prompt: str | None) -> dict[str, Any]:
    """The prompt that the user gave, or else the model's own for queries or for documents."""
    return {"input_type": kind} if prompt is None else {"prompt": prompt}


def encoded_blocks(client: BertClient, rows: Input, options: dict[str, Any]) -> Iterator[Block]:
    """Each text is cut into chunks if the options have `chunk_tokens`."""
    waiting, is_chunked = iter(rows), "chunk_tokens" in options
    call = (methods.encode_chunks if is_chunked else methods.pooled_vectors)([], **options)
    with rows.naming_rows():
        for results in _gathered(client.chunk_results(call.streamed(cells[0] for _, cells in rows))):
            numbers = np.array([number for number, _ in itertools.islice(waiting, len(results))])
            yield Block(
                numbers, None, None, **(joined_chunks(results) if is_chunked else {"vectors": np.stack(results)})
            )


def joined_chunks(results: list[Any]) -> dict[str, Any]:
    return {
        "vectors": np.concatenate([one.vectors for one in results]),
        "bounds": np.cumsum([0, *(len(one.spans) for one in results)]),
        "spans": np.array([span for one in results for span in one.spans]),
    }


def _gathered(parts: Iterable[Any]) -> Iterator[list[Any]]:
    """Join the results of several requests, since small products of matrices are slow."""
    results: list[Any] = []
    size = 0
    for part in parts:
        results += list(part)
        size += len(part) if isinstance(part, np.ndarray) else sum(len(one.spans) for one in part)
        if size >= _BLOCK_VECTORS:
            yield results
            results, size = [], 0
    if results:
        yield results


def reranked(
    client: BertClient, model: str, queries: list[str], candidates: list[list[str]], advance: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Return the order of each query's candidates by a cross-encoder, best first, and their scores in that order."""
    pairs = ([query, text] for query, texts in zip(queries, candidates) for text in texts)
    parts = []
    for part in client.chunk_results(methods.rerank("", [], model=model).streamed(pairs)):
        parts.append(part)
        advance(len(part))
    scores = np.concatenate(parts).reshape(len(queries), -1)
    order = np.argsort(-scores, axis=1, kind="stable")
    return order, np.take_along_axis(scores, order, 1)
