"""What the methods return, where it is more than an array."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from typing import Any, NamedTuple

import numpy as np


class Morpheme(NamedTuple):
    surface: str
    reading: str
    lemma: str
    pos: str
    pos_detail: str


@dataclass(frozen=True)
class Tokenization:
    words: list[str]  # after normalising
    spans: list[tuple[int, int]]  # of each word, in the text as it was given
    morphemes: list[Morpheme]  # one for each word; empty where no segmenter ran
    tokens: list[str]  # all that the model reads, window after window
    ids: list[int]
    unknown: list[str]  # the words that gave an unknown token
    windows: int


@dataclass(frozen=True, eq=False)
class WordVectors:
    words: list[str]
    spans: list[tuple[int, int]]
    vectors: np.ndarray


@dataclass(frozen=True, eq=False)
class ChunkVectors:
    spans: list[tuple[int, int]]  # They cover the text as it was given.
    vectors: np.ndarray


@dataclass(frozen=True, eq=False)
class SparseVector:
    """The entries of the vocabulary whose weights are above zero, in the order of their ids."""

    ids: np.ndarray
    tokens: list[str]
    weights: np.ndarray


@dataclass(frozen=True)
class Classification:
    label: str | None  # None for a regression
    scores: dict[str, float]
    value: float | None  # of a regression with one output


class Entity(NamedTuple):
    label: str  # without a prefix such as B-
    text: str
    span: tuple[int, int]  # in the text as it was given
    score: float  # the mean probability of its words' labels


class Ranked(NamedTuple):
    position: int  # in the texts as they were given
    score: float
    text: str


class Neighbor(NamedTuple):
    word: str
    score: float


def as_json(result: Any, of_array: Callable[[np.ndarray], Any]) -> Any:
    """Any method's result as the dicts and lists of JSON."""
    if isinstance(result, np.ndarray):
        return of_array(result)
    if isinstance(result, list) and result and not isinstance(result[0], (str, int)):
        return [as_json(item, of_array) for item in result]
    if is_dataclass(result):
        return {name: as_json(value, of_array) for name, value in vars(result).items()}
    return result._asdict() if hasattr(result, "_asdict") else result
