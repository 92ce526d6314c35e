"""Measures of how well a model does, with their bootstrap intervals.

A measure is a function of weights: how many times each example counts. A resample is then just other weights, and
whatever must be sorted is sorted once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from umekomi.text_table import text_table

Measure = Callable[[np.ndarray], float]
_RESAMPLES = 1000


class Estimate(NamedTuple):
    value: float
    low: float  # of the 95% interval
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f} to {self.high:.3f})"


def estimate(measure: Measure, count: int) -> Estimate:
    """All measures of the same examples get the same resamples."""
    random = np.random.default_rng(0)
    found = [measure(np.bincount(random.integers(count, size=count), minlength=count)) for _ in range(_RESAMPLES)]
    low, high = np.percentile(found, [2.5, 97.5]).tolist()
    return Estimate(measure(np.ones(count)), low, high)


def mean(values: np.ndarray) -> Measure:
    return lambda weights: float(weights @ values / weights.sum())


def spearman(first: np.ndarray, second: np.ndarray) -> Measure:
    """It is 0 where either side is constant."""
    ties = [np.unique(values, return_inverse=True)[1] for values in (first, second)]

    def centred_ranks(tie: np.ndarray, weights: np.ndarray) -> np.ndarray:
        sizes = np.bincount(tie, weights)
        return (np.cumsum(sizes) - sizes / 2 - sizes.sum() / 2)[tie]

    def measure(weights: np.ndarray) -> float:
        x, y = (centred_ranks(tie, weights) for tie in ties)
        scale = np.sqrt((weights * x * x).sum() * (weights * y * y).sum())
        return float((weights * x * y).sum() / scale) if scale else 0.0

    return measure


def confusion(true: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """True labels by row, and predicted ones by column."""
    return np.bincount(true * classes + predicted, minlength=classes**2).reshape(classes, classes)


def macro_f1(true: np.ndarray, predicted: np.ndarray) -> Measure:
    """The mean over the classes that are present or predicted."""
    classes = max(true.max(), predicted.max()) + 1

    def measure(weights: np.ndarray) -> float:
        seen = np.bincount(true, weights, classes) + np.bincount(predicted, weights, classes)
        right = np.bincount(true, weights * (true == predicted), classes)
        return float(np.mean(2 * right[seen > 0] / seen[seen > 0]))

    return measure


def confusion_table(counts: np.ndarray, labels: Sequence[str]) -> str:
    return text_table([["true \\ predicted", *labels], *([label, *row] for label, row in zip(labels, counts))])


def ranking_measures(is_relevant: np.ndarray, relevant_counts: np.ndarray, top: int) -> dict[str, Measure]:
    """`is_relevant` has a row for each query, and a column for each of up to `top` ranks."""
    ranks = np.arange(1, top + 1)
    gains = 1 / np.log2(ranks + 1)
    hits = np.pad(is_relevant, [(0, 0), (0, top - is_relevant.shape[1])])
    return {
        "recall@1": mean(hits[:, 0] / relevant_counts),
        f"recall@{top}": mean(hits.sum(1) / relevant_counts),
        f"MRR@{top}": mean((hits / ranks).max(1)),
        f"nDCG@{top}": mean(hits @ gains / np.cumsum(gains)[np.minimum(relevant_counts, top) - 1]),
    }
