import subprocess

import numpy as np
import pytest
from bert_serving.client import BertClient as BertServingClient
from gensim.models import KeyedVectors

from support.checkpoints import WORDS
from support.processes import UMEKOMI
from support.reference import assert_same
from umekomi import InputError, SetupError
from umekomi_server import Embedder, Server


@pytest.fixture(scope="module")
def table():
    words = [*WORDS, "猫", "犬", "と", "[パリ]", "フランス", "ドイツ", "Ａ", "A"]
    table = KeyedVectors(12)
    table.add_vectors(words, np.random.default_rng(0).normal(size=(len(words), 12)))
    return table


@pytest.fixture(scope="module")
def server(table, tmp_path_factory):
    path = tmp_path_factory.mktemp("vectors") / "entity_vector.model.bin"
    table.save_word2vec_format(path, binary=True)
    with Server(path, segmenter="mecab-ipadic") as server:
        yield server


def test_pooling_leaves_unknown_words_out_and_counts_them(table, client):
    known, before = table[["猫", "と", "犬"]], client.status()["totals"]["unknown_tokens"]
    texts = ["猫と鸚鵡 犬", "鸚鵡", ""]
    assert_same(client.encode(texts), [known.mean(0), np.zeros((2, 12))])
    assert client.status()["totals"]["unknown_tokens"] == before + 2
    assert_same(client.encode(texts, pooling_strategy="REDUCE_MAX"), [known.max(0), np.zeros((2, 12))])
    result = client.encode_words(texts[0])
    assert (result.words, result.spans) == (["猫", "と", "犬"], [(0, 1), (1, 2), (5, 6)])
    np.testing.assert_array_equal(result.vectors, known)


def test_a_long_text_with_whole_windows_of_unknown_words(table, client):
    known = table[["猫", "犬"]]
    got = client.encode("猫 " + "鸚鵡 " * 7000 + "犬", pooling_strategy="REDUCE_MEAN_MAX")
    assert_same([got], [np.hstack([known.mean(0), known.max(0)])])


@pytest.mark.parametrize("measure", ["cosine", "3cosmul"])
@pytest.mark.parametrize(("positive", "negative"), [(["猫"], []), (["[パリ]", "ドイツ"], ["フランス"])])
def test_neighbours_and_analogies_equal_gensims(table, client, measure, positive, negative):
    nearest = table.most_similar if measure == "cosine" else table.most_similar_cosmul
    for top in (5, 1000):
        words, scores = zip(*nearest(positive, negative, topn=top))
        got = client.neighbors(positive, negative, top, measure=measure)
        assert tuple(one.word for one in got) == words
        assert [one.score for one in got] == pytest.approx(scores, abs=1e-5)


def test_neighbours_on_the_command_line(table, server):
    command = [
        UMEKOMI,
        "neighbors",
        "[パリ]",
        "ドイツ",
        "--negative",
        "フランス",
        "--top",
        "2",
        "--server",
        server.address,
    ]
    expected = table.most_similar(["[パリ]", "ドイツ"], ["フランス"], topn=2)
    assert subprocess.check_output(command, encoding="utf-8") == "".join(
        f"{score:.4f}\t{word}\n" for word, score in expected
    )


def test_what_word_vectors_cannot_do_is_said(client, embedder):
    with pytest.raises(InputError, match="'鸚鵡' is not among this model's words"):
        client.neighbors("猫", "鸚鵡")
    with pytest.raises(InputError, match="no CLS_TOKEN"):
        client.encode("猫", pooling_strategy="CLS")
    with pytest.raises(InputError, match="needs word vectors"):
        embedder.neighbors("猫")


@pytest.mark.parametrize("name", ["cc.ja.300.vec", "jawiki.txt.bz2"])
def test_the_text_format_needs_a_segmenter_and_must_be_whole(table, tmp_path, name):
    table.save_word2vec_format(str(tmp_path / name))
    with pytest.raises(SetupError, match="--segmenter"):
        Embedder(tmp_path / name)
    with Embedder(tmp_path / name, segmenter="none") as embedder:
        assert_same(embedder.encode(["猫 犬"]), [table[["猫", "犬"]].mean(0)])
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-500])
    with pytest.raises(SetupError, match="word2vec"):
        Embedder(tmp_path / name, segmenter="none")


def test_a_given_word_that_is_partly_unknown_is_left_out_whole(table, client):
    first, second = client.encode_words([["猫"], ["鸚鵡 York", "犬"]], is_tokenized=True)
    assert second.words == ["犬"]
    np.testing.assert_array_equal([*first.vectors, *second.vectors], table[["猫", "犬"]])


@pytest.mark.parametrize("texts", [["猫と", "鸚鵡と犬と猫"], ["猫と", "鸚鵡"]])
def test_bert_serving_client_gets_each_texts_own_word_vectors(table, tmp_path, texts):
    table.save_word2vec_format(tmp_path / "words.vec")
    settings = {"segmenter": "mecab-ipadic", "pooling_strategy": "NONE", "bert_serving_ports": "0,0"}
    with Server(tmp_path / "words.vec", **settings) as server:
        port, port_out = server.bert_serving_ports
        with BertServingClient(port=port, port_out=port_out, timeout=60_000) as client:
            arrays, tokens = client.encode(texts, show_tokens=True)
    assert tokens == [list(text.replace("鸚鵡", "")) for text in texts]
    for array, words in zip(arrays, tokens):
        assert_same([array], [[table[word] for word in words] + [np.zeros(12)] * (len(array) - len(words))])
