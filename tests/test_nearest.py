"""The arithmetic under search, duplicates and evaluate, against numpy, SciPy and scikit-learn."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components
from scipy.stats import bootstrap, spearmanr
from sklearn import metrics

from umekomi import measures, nearest

seeds = st.integers(0, 10_000)


@given(seeds, st.integers(1, 30), st.booleans())
def test_top_k_is_a_stable_sort_of_each_documents_best_score(seed, top, has_chunks):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, 4 if has_chunks else 2, random.integers(1, 300))
    bounds = np.append(0, sizes.cumsum())
    queries, vectors = (random.integers(-3, 4, (count, 4)).astype(np.float32) for count in (7, bounds[-1]))
    best = nearest.TopK(queries, top)
    for start, end in itertools.pairwise(np.unique([0, *random.integers(len(sizes), size=4), len(sizes)])):
        best.add(vectors[bounds[start] : bounds[end]], bounds[start : end + 1] - bounds[start] if has_chunks else None)
    for query, documents, chunks, scores in zip(queries, best.documents, best.chunks, best.scores):
        by_document = np.split(vectors @ query, bounds[1:-1])
        expected = sorted(range(len(sizes)), key=lambda at: -by_document[at].max())[:top]
        assert list(documents) == expected
        assert list(scores) == [by_document[at].max() for at in expected]
        assert list(chunks) == [bounds[at] + by_document[at].argmax() for at in expected]


@pytest.mark.parametrize("threshold", [0.5, 0.97, 0.99, 1])
def test_pairs_and_groups_over_several_tiles(threshold):
    vectors = nearest.unit(np.random.default_rng(0).normal(size=(5200, 5)))
    vectors[[4500, 5100]] = vectors[3]
    cosines = vectors.astype(np.float64) @ vectors.T
    is_close, compared = np.triu(cosines >= min(threshold, 1 - 1e-6), 1), []
    firsts, seconds, found = map(np.concatenate, zip(*nearest.pairs(vectors, threshold, compared.append)))
    got = np.zeros_like(is_close)
    got[firsts, seconds] = True
    assert (np.abs(cosines[got != is_close] - threshold) < 3e-6).all() and got[3, 4500] and got[4500, 5100]
    assert (np.diff(firsts * len(vectors) + seconds) > 0).all() and sum(compared) == 5200 * 5199 // 2
    np.testing.assert_allclose(found, cosines[firsts, seconds], atol=1e-6)
    labels = connected_components(got, directed=False)[1]
    assert list(nearest.groups(vectors, threshold, int)) == list(np.unique(labels, return_index=True)[1][labels])


@given(seeds)
def test_a_measure_under_weights_is_that_of_the_repeated_examples(seed):
    random = np.random.default_rng(seed)
    first, second, weights = random.integers(5, size=40), random.integers(4, size=40), random.integers(3, size=40)
    repeated = first.repeat(weights), second.repeat(weights)
    assert measures.spearman(first, second)(weights) == pytest.approx(spearmanr(*repeated).statistic)
    assert measures.macro_f1(first, second)(weights) == pytest.approx(metrics.f1_score(*repeated, average="macro"))
    assert (measures.confusion(first, second, 5) == metrics.confusion_matrix(first, second, labels=range(5))).all()


def test_an_interval_is_scipys():
    values = np.random.default_rng(0).exponential(size=200)
    expected = bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    assert measures.estimate(measures.mean(values), 200) == pytest.approx([values.mean(), *expected], abs=0.015)
