"""What a request may choose, against transformers."""

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from support import checkpoints, reference
from support.corpus import LONG, SENTENCES
from support.reference import assert_same
from umekomi import InputError, SetupError
from umekomi_server import Embedder
from umekomi_server.text.windows import window_bounds


def windows_of(ids):
    starts = [at for at, id in enumerate(ids) if id == 2]
    return [ids[start:end] for start, end in zip(starts, [*starts[1:], None])]


@pytest.mark.parametrize(("layers", "strategy"), reference.CHOICES, ids=str)
def test_every_strategy_at_every_choice_of_layers(tiny, embedder, strategy, layers):
    texts = [*SENTENCES, "", " \n"]
    got = embedder.encode(texts, pooling_layer=layers, pooling_strategy=strategy)
    assert_same(got, tiny.expected(texts, layers, strategy))
    assert len(got) == len(texts)


@pytest.mark.parametrize(
    ("name", "meaning"), [("CLS_TOKEN", "CLS"), ("first_token", "CLS"), ("LAST_TOKEN", "SEP_TOKEN")]
)
def test_strategies_have_other_names(tiny, embedder, name, meaning):
    assert_same(embedder.encode(SENTENCES, pooling_strategy=name), tiny.expected(SENTENCES, strategy=meaning))


def test_a_weighted_sum_of_layers_comes_before_the_pooling(tiny, embedder):
    last, first = (reference.token_vectors(tiny.output(SENTENCES[5]), [layer]) for layer in (-1, 0))
    got = embedder.encode(SENTENCES, pooling_layer=[-1, 0], layer_weights=[0.75, -2], pooling_strategy="REDUCE_MAX")
    assert_same([got[5]], [(0.75 * last - 2 * first).max(0)])


def test_special_tokens_can_be_left_out_of_the_pooling(tiny, embedder):
    inner = reference.token_vectors(tiny.output(SENTENCES[0]))[1:-1]
    assert_same(embedder.encode([SENTENCES[0], ""], special_tokens=False), [inner.mean(0), *tiny.expected([""])])
    rows, blank = embedder.encode([SENTENCES[0], ""], special_tokens=False, pooling_strategy="NONE")
    assert_same(rows, inner)
    assert blank.shape == (0, 64)


def test_dimensions_are_cut_before_normalising_and_float16_comes_last(tiny, embedder):
    cut = tiny.expected(SENTENCES)[:, :16]
    assert_same(embedder.encode(SENTENCES, dimensions=16, normalize=True), cut / np.linalg.norm(cut, axis=1)[:, None])
    half = embedder.encode(SENTENCES, dimensions=16, dtype=np.float16)
    assert half.dtype == np.float16
    np.testing.assert_allclose(half, cut, atol=3e-3)


@pytest.mark.parametrize(
    "pair", [SENTENCES[:2], [LONG, "犬"], ["犬", LONG], [LONG, LONG[5:]], ["", "猫"]], ids=range(5)
)
def test_pairs_have_segment_ids_and_are_truncated_as_in_transformers(tiny, embedder, pair):
    given = tiny.tokenizer(*pair, truncation=True, max_length=64, return_token_type_ids=True)
    got = embedder.encode([pair], overflow="truncate")
    assert_same(got, [reference.pooled(reference.outputs(tiny.model, given["input_ids"], given["token_type_ids"]))])


def test_words_that_are_given_still_go_through_subwords(embedder):
    (result,) = embedder.tokenize([["学校犬", "ﾊﾞｽ"]], is_tokenized=True)
    assert result.tokens == ["[CLS]", "学校", "##犬", "バス", "[SEP]"]
    (pair,) = embedder.tokenize([(["猫"], ["犬"])], is_tokenized=True)
    assert pair.tokens == ["[CLS]", "猫", "[SEP]", "犬", "[SEP]"]


@pytest.mark.parametrize("strategy", reference.STRATEGIES)
@pytest.mark.parametrize("repeats", [1, 12], ids=["one piece", "many pieces"])
def test_a_long_text_is_pooled_over_all_its_windows(tiny, embedder, client, strategy, repeats):
    text = LONG * repeats
    windows = windows_of(embedder.tokenize(text).ids)
    outputs = [reference.outputs(tiny.model, window) for window in windows]
    tokens = np.vstack([reference.token_vectors(output) for output in outputs])
    by_window = [reference.pooled(output, strategy=strategy) for output in outputs]
    over_all = {"NONE": tokens, "REDUCE_MEAN": tokens.mean(0), "REDUCE_MAX": tokens.max(0)}
    over_all["REDUCE_MEAN_MAX"] = np.hstack([tokens.mean(0), tokens.max(0)])
    expected = over_all[strategy] if strategy in over_all else np.average(by_window, 0, list(map(len, windows)))
    around = tiny.expected(["犬"], strategy=strategy)
    for source in (embedder, client):
        assert_same(source.encode(["犬", text, "犬"], pooling_strategy=strategy), [around, expected, around])


def test_windows_lose_nothing_end_at_sentences_and_repeat_the_prompt(tiny, embedder):
    result = embedder.tokenize(SENTENCES[0] * 30, prompt="クエリ: ")
    prompt, text = (tiny.tokenizer(part)["input_ids"][1:-1] for part in ("クエリ: ", SENTENCES[0] * 30))
    windows = windows_of(result.ids)
    assert result.windows == len(windows) == -(-len(text) // (62 - len(prompt)))
    assert all(window[1 : 1 + len(prompt)] == prompt and window[-2] == text[-1] for window in windows)
    assert [id for window in windows for id in window[1 + len(prompt) : -1]] == text


def test_a_long_pair_repeats_its_shorter_text(tiny, embedder):
    short, long = (tiny.tokenizer(part)["input_ids"][1:-1] for part in ("犬", LONG))
    windows = windows_of(embedder.tokenize([("犬", LONG)])[0].ids)
    assert all(window[:3] == [2, *short, 3] and len(window) <= 64 for window in windows)
    assert [id for window in windows for id in window[3:-1]] == long
    both = windows_of(embedder.tokenize([(LONG, LONG)])[0].ids)
    assert [id for window in both for id in window[1 : window.index(3)]] == long


@given(st.lists(st.integers(0, 2), min_size=1, max_size=400), st.integers(1, 70))
def test_cuts_make_the_fewest_windows_that_fit(quality, room):
    lengths = np.diff(window_bounds(np.array(quality), room))
    assert lengths.sum() == len(quality)
    assert len(lengths) == -(-len(quality) // room)
    assert 0 < lengths.min() <= lengths.max() <= room


def test_overflow_can_truncate_or_refuse(tiny, embedder):
    ids = tiny.tokenizer(LONG, truncation=True, max_length=64)["input_ids"]
    assert_same(embedder.encode([LONG], overflow="truncate"), [reference.pooled(reference.outputs(tiny.model, ids))])
    with pytest.raises(InputError, match=rf"texts\[200\] has {len(tiny.tokenizer(LONG)['input_ids'])} tokens"):
        embedder.encode(["猫"] * 200 + [LONG], overflow="error")


def test_a_missing_pooler_is_an_error_and_never_random(tmp_path):
    checkpoints.bert_folder(tmp_path, model_class=transformers.BertForMaskedLM)
    with Embedder(tmp_path) as embedder, pytest.raises(InputError, match="no pooler"):
        embedder.encode("猫", pooling_strategy="CLS_POOLED")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pooling_layer": 4}, "layers are -4 to 3"),
        ({"pooling_layer": []}, "0 entries"),
        ({"pooling_layer": "1"}, "whole number"),
        ({"pooling_strategy": "MEAN"}, "one of REDUCE_MEAN"),
        ({"layer_weights": [1]}, "one weight for each layer"),
        ({"pooling_layer": 0, "layer_weights": [float("nan")]}, "a number from"),
        ({"pooling_strategy": "CLS_POOLED", "pooling_layer": 0}, "last layer alone"),
        ({"pooling_strategy": "CLS_POOLED", "pooling_layer": [-1, -1]}, "last layer alone"),
        ({"pooling_strategy": "CLS_POOLED", "pooling_layer": 3, "layer_weights": [2]}, "last layer alone"),
        ({"dimensions": 65}, "only 64"),
        ({"normalise": True}, "no option 'normalise'"),
        ({"normalize": "no"}, "True or False"),
        ({"prompt": "猫" * 100}, "too many"),
    ],
    ids=str,
)
def test_a_bad_option_is_named(client, options, message):
    with pytest.raises(InputError, match=message):
        client.encode(["猫"], **options)


def test_a_default_of_cls_pooled_takes_no_other_layer_either(tiny):
    with pytest.raises(SetupError, match="last layer alone"):
        Embedder(tiny.folder, pooling_strategy="CLS_POOLED", pooling_layer=[-2])
    with Embedder(tiny.folder, pooling_strategy="CLS_POOLED") as embedder:
        assert embedder.encode_words("猫", pooling_layer=0).vectors.shape == (1, 64)
        with pytest.raises(InputError, match="last layer alone"):
            embedder.encode("猫", pooling_layer=0)
