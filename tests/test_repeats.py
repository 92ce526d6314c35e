import asyncio
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.corpus import LONG, SENTENCES, distinct
from support.reference import assert_same
from umekomi import AsyncBertClient, InputError, repeats


def sent(client, work):
    before = client.status()["totals"]["texts"]
    return work(), client.status()["totals"]["texts"] - before


def test_a_text_is_sent_once_in_a_call_and_in_a_stream(tiny, server, client):
    texts = SENTENCES[:3] * 700

    async def concurrently():
        async with AsyncBertClient(server.address) as own:
            return await own.encode(texts)

    for work in (lambda: client.encode(texts), lambda: list(client.stream(texts)), lambda: asyncio.run(concurrently())):
        got, count = sent(client, work)
        assert_same(got, tiny.expected(texts))
        assert count == 3


@given(st.lists(st.integers(0, 150), max_size=400), st.sampled_from([50, 200, 8192]), st.sampled_from(["NONE", "CLS"]))
def test_any_order_gives_each_text_its_own_result(tiny, embedder, places, remembered, strategy):
    texts = [distinct(151)[at] for at in places] + ["猫"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(repeats, "_REMEMBERED_ROWS", remembered)
        for method in (embedder.encode, embedder.stream):
            assert_same(list(method(texts, pooling_strategy=strategy)), tiny.expected(texts, strategy=strategy))


@pytest.mark.parametrize("strategy", ["NONE", "CLS"])
def test_changing_a_result_changes_no_other_and_an_endless_stream_goes_on(tiny, client, strategy):
    expected = tiny.expected(["猫"], strategy=strategy)
    for row in itertools.islice(client.stream(itertools.repeat("猫"), pooling_strategy=strategy), 1000):
        assert_same([row], expected)
        row[:] = 0


def test_other_methods(client):
    first, second = client.encode_words(["猫が", "猫が"])
    assert first.words == second.words and first.words is not second.words
    assert not np.shares_memory(first.vectors, second.vectors)
    cosine = client.similarity("猫", "犬")
    assert_same(client.similarity(["猫", "犬", "猫"], ["犬", "犬"]), [[cosine] * 2, [1] * 2, [cosine] * 2])
    pairs, count = sent(client, lambda: client.encode([["猫", "犬"], ("犬", "猫"), ("猫", "犬"), "猫犬"]))
    assert count == 3 and (pairs[0] == pairs[2]).all() and (pairs[0] != pairs[1]).any()


def test_an_error_has_the_index_in_what_was_given(client, embedder):
    for bert in (client, embedder):
        with pytest.raises(InputError, match=r"texts\[203\] has"):
            bert.encode(["猫"] * 203 + [LONG], overflow="error")
