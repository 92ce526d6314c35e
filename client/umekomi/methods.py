"""Each public method, written once, as a `Call` that a blocking, an async or an in-process client carries out."""

from __future__ import annotations

import inspect
import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgpack
import numpy as np

from umekomi.calls import Answer, Call, checked_list, chosen_model
from umekomi.cosines import Cosines
from umekomi.entities import entities_of
from umekomi_shared.errors import InputError
from umekomi_shared.messages import RequestKind
from umekomi_shared.option_types import COUNT
from umekomi_shared.options import Options
from umekomi_shared.results import (
    ChunkVectors,
    Classification,
    Morpheme,
    Neighbor,
    Ranked,
    SparseVector,
    Tokenization,
    WordVectors,
)

Texts = str | Iterable[Any]


def encode(texts: Texts, **options: Any) -> Call[Any]:
    """A vector for each text: an array (n, d), or (d,) for one str. With strategy NONE, a list of (tokens, d).

    Options: pooling_layer, pooling_strategy, layer_weights, special_tokens, normalize, dimensions, dtype,
    overflow, prompt, prompt_name, is_tokenized. Every method also takes model, progress and timeout.
    """
    return Call.over("encode", texts, _read_vectors, options)


def stream(texts: Iterable[Any], **options: Any) -> Call[Any]:
    return encode([], **options).streamed(texts)


def encode_with_tokens(texts: Texts, **options: Any) -> Call[list[tuple[np.ndarray, tuple[str, ...]]]]:
    """Each text's array under the server's default pooling, with its tokens."""
    return Call.over("encode_with_tokens", texts, _read_with_tokens, options)


def encode_words(texts: Texts, **options: Any) -> Call[Any]:
    """For each text its words, their spans in it, and a vector for each word in its context."""
    return Call.over("encode_words", texts, _read_words, options, has_row_per_token=True)


def encode_chunks(texts: Texts, **options: Any) -> Call[Any]:
    """Each text cut at sentence ends into chunks of at most `chunk_tokens`: their spans, and a vector for each.

    A chunk repeats up to `overlap` tokens of the one before it. Its vector is what `encode` gives for its span.
    """
    return Call.over("encode_chunks", texts, _read_chunks, options)


def encode_sparse(texts: Texts, **options: Any) -> Call[Any]:
    """For each text a SPLADE model's sparse vector: the ids, tokens and weights of its entries above zero."""
    return Call.over("encode_sparse", texts, lambda answer: list(sparse_vectors_of(answer)), options)


def tokenize(texts: Texts, **options: Any) -> Call[Any]:
    """For each text its words, morphemes, tokens and ids, as the model gets them."""
    return Call.over("tokenize", texts, _read_tokenizations, options)


def token_offsets(texts: Texts, **options: Any) -> Call[Any]:
    """For each text its tokens, each as its id, its name, whether it is special, and its word's span in bytes."""
    return Call.over("token_offsets", texts, lambda answer: [tokens for (tokens,) in answer.details], options)


def classify(texts: Texts, **options: Any) -> Call[Any]:
    """For each text or pair the label and every label's probability, or the value of a regression."""
    return Call.over("classify", texts, _read_classifications, options)


def tag(texts: Texts, **options: Any) -> Call[Any]:
    """For each text the entities that a token classifier finds, each with its label, text, span and score."""
    return Call.over("tag", texts, lambda answer: list(map(list, entities_of(answer))), options)


def pooled_vectors(texts: Texts, **options: Any) -> Call[Any]:
    """One vector for each text."""
    return Call.over("encode", texts, _read_one_vector_each, options)


def unit_vectors(texts: Texts, **options: Any) -> Call[Any]:
    return pooled_vectors(texts, **options | {"normalize": True})


def similarity(texts: Texts, others: Texts | None = None, **options: Any) -> Call[Any]:
    """The cosine of each text with each of `others`, or with each text. One str on a side drops that axis."""
    call = unit_vectors([], **options)
    left = checked_list(texts, call.options.is_tokenized)
    right = None if others is None else checked_list(others, call.options.is_tokenized, "others")
    cosines = Cosines(len(left), None if right is None else len(right))
    first, second = (right or [], left) if cosines.is_right_first else (left, right or [])
    call.texts, call.second_argument_start = first + second, len(first)
    call.arguments = ("others", "texts") if cosines.is_right_first else ("texts", "others")
    call.then = cosines.add
    row = 0 if isinstance(texts, str) else slice(None)
    column = 0 if isinstance(texts if others is None else others, str) else slice(None)
    call.finish = lambda _: cosines.matrix()[row, column]
    return call


def rerank(query: str, texts: Texts, top: int | None = None, **options: Any) -> Call[list[Ranked]]:
    """The texts with a cross-encoder's score of each against the query, best first. `top` keeps only so many."""
    top = None if top is None else COUNT.check("top", top)
    is_tokenized = bool(options.get("is_tokenized"))
    (first,) = checked_list([query], is_tokenized, "query")
    given: list[Any] = checked_list(texts, is_tokenized)
    call = Call.over("rerank", [], lambda answer: answer.array[:, -1], options)
    call.texts = [[first, text] for text in given]
    call.finish = lambda scores: [
        Ranked(int(at), float(scores[at]), given[at]) for at in np.argsort(-scores, kind="stable")[:top]
    ]
    return call


def neighbors(positive: Texts, negative: Texts = (), top: int = 10, **options: Any) -> Call[list[Neighbor]]:
    """The words nearest to the positive words minus the negative ones. `measure` is "cosine" or "3cosmul"."""
    plus, minus = checked_list(positive, False, "positive"), checked_list(negative, False, "negative")
    options |= {"negatives": len(minus), "top": top}
    return Call.over("neighbors", plus + minus, _read_neighbors, options, is_one_query=True)


def status(timeout: float | None = None, *, model: str | None = None) -> Call[dict[str, Any]]:
    """A model's description, and the server's workers, queues, throughput and latency."""
    fields: dict[str, Any] = {"timeout": timeout, "model": chosen_model(model), "kind": RequestKind.STATUS}
    return Call(Options(), [], _read_status, lambda found: found[0], **fields)


def models(timeout: float | None = None) -> Call[list[dict[str, Any]]]:
    """Each served model's name, fingerprint, state and methods. The first is the default."""
    call: Call[Any] = status(timeout, model="")
    call.finish = lambda found: found[0]["models"]
    return call


def documented_as(make_call: Callable[..., Any], method: Any) -> Any:
    """Give a client's method the name, the docstring and the parameters that `help` should show."""
    self_parameter = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    method.__signature__ = inspect.Signature([self_parameter, *inspect.signature(make_call).parameters.values()])
    method.__name__, method.__doc__ = make_call.__name__, make_call.__doc__
    return method


def sparse_vectors_of(answer: Answer) -> Iterator[SparseVector]:
    for frame in answer.frames:
        for ids, tokens, weights in msgpack.Unpacker(io.BytesIO(frame), max_buffer_size=0):
            yield SparseVector(np.frombuffer(ids, "<i4").copy(), tokens, np.frombuffer(weights, "<f4").copy())


def _read_vectors(answer: Answer) -> Any:
    return answer.array if answer.details is None else _split(answer.array, answer.details)


def _read_with_tokens(answer: Answer) -> list[tuple[np.ndarray, tuple[str, ...]]]:
    tokens = [names for names, _ in answer.details]
    is_by_token = any(by_token for _, by_token in answer.details)
    return list(zip(_split(answer.array, map(len, tokens)) if is_by_token else answer.array, tokens))


def _read_one_vector_each(answer: Answer) -> np.ndarray:
    if answer.details is not None:
        raise InputError("this needs one vector for each text; choose a pooling_strategy other than NONE")
    return answer.array


def _read_words(answer: Answer) -> list[WordVectors]:
    arrays = _split(answer.array, [len(words) for words, _ in answer.details])
    return [WordVectors(list(words), list(spans), array) for (words, spans), array in zip(answer.details, arrays)]


def _read_chunks(answer: Answer) -> list[ChunkVectors]:
    arrays = _split(answer.array, [len(spans) for (spans,) in answer.details])
    return [ChunkVectors(list(spans), array) for (spans,), array in zip(answer.details, arrays)]


def _read_tokenizations(answer: Answer) -> list[Tokenization]:
    return [
        Tokenization([*words], [*spans], [*map(Morpheme._make, morphemes)], [*tokens], [*ids], [*unknown], windows)
        for words, spans, morphemes, tokens, ids, unknown, windows in answer.details
    ]


def _read_classifications(answer: Answer) -> list[Classification]:
    labels, is_regression = answer.details
    return [
        Classification(
            None if is_regression else labels[row.index(max(row))],
            dict(zip(labels, row)),
            row[0] if is_regression and len(row) == 1 else None,
        )
        for row in answer.array.tolist()
    ]


def _read_neighbors(answer: Answer) -> list[Neighbor]:
    return [Neighbor(word, score) for word, score in msgpack.unpackb(answer.frames[0])]


def _read_status(answer: Answer) -> list[dict[str, Any]]:
    return [answer.details]


def _split(array: np.ndarray, counts: Iterable[int]) -> list[np.ndarray]:
    ends = np.cumsum([0, *counts]).tolist()
    return [array[start:end] for start, end in itertools.pairwise(ends)]
