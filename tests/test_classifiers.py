import json
import subprocess

import httpx
import numpy as np
import pandas as pd
import pytest
import torch
import transformers

from support import checkpoints, reference
from support.corpus import LONG, SENTENCES
from support.processes import UMEKOMI
from support.reference import assert_same
from umekomi import InputError
from umekomi_server import Embedder, Server

LABELS = {"id2label": {0: "悪い", 1: "普通", 2: "良い"}}
PAIRS = list(zip(SENTENCES, reversed(SENTENCES)))


def logits(model, tokenizer, texts, **more):
    given = [tokenizer(*([text] if isinstance(text, str) else text), return_tensors="pt", **more) for text in texts]
    with torch.no_grad():
        return torch.cat([model(**inputs).logits for inputs in given])


def scores(results):
    return [list(result.scores.values()) for result in results]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("Bert", {}),
        ("XLMRoberta", {"pad_token_id": 0}),
        ("ModernBert", {"pad_token_id": 0, "classifier_pooling": "mean"}),
        ("ModernBert", {"pad_token_id": 0, "classifier_pooling": "cls"}),
        ("DebertaV2", {"type_vocab_size": 2, "pooler_hidden_size": 64}),
        ("Bert", {"problem_type": "multi_label_classification"}),
    ],
)
def test_texts_and_pairs_get_transformers_probabilities(tiny, tmp_path, kind, changes):
    model = checkpoints.bert_folder(
        tmp_path, model_class=getattr(transformers, f"{kind}ForSequenceClassification"), **LABELS, **changes
    )
    raw = logits(model, tiny.tokenizer, SENTENCES + PAIRS, return_token_type_ids=kind != "ModernBert")
    with Embedder(tmp_path, precision="float32") as embedder:
        results = embedder.classify(SENTENCES + PAIRS)
    assert_same(scores(results), raw.sigmoid() if "problem_type" in changes else raw.softmax(1))
    assert [result.label for result in results] == [LABELS["id2label"][best] for best in raw.argmax(1).tolist()]


def test_a_regression_through_every_interface_with_long_texts_by_window(tiny, tmp_path):
    model = checkpoints.bert_folder(tmp_path, model_class=transformers.BertForSequenceClassification, num_labels=1)
    with Server(tmp_path, precision="float32", http_port=0) as server, server.client() as client:

        def by_window(text):
            ids = np.array(client.tokenize([text])[0].ids)
            windows = [part.tolist() for part in np.split(ids, np.flatnonzero(ids == 2)[1:])]
            segments = [[int(at > window.index(3)) for at in range(len(window))] for window in windows]
            return [reference.outputs(model, *given).logits.item() for given in zip(windows, segments)], list(
                map(len, windows)
            )

        values, lengths = by_window(LONG)
        result = client.classify(LONG)
        assert (result.label, result.value) == (None, pytest.approx(np.average(values, weights=lengths), abs=1e-4))
        texts = [*SENTENCES, LONG]
        expected = [max(by_window(("猫", text))[0]) for text in texts]
        ranked = client.rerank("猫", texts)
        assert [(one.position, one.text) for one in ranked] == [(at, texts[at]) for at in np.argsort(expected)[::-1]]
        assert_same([one.score for one in ranked], sorted(expected, reverse=True))
        over_http = httpx.post(f"{server.http_url}/api/rerank", json={"query": "猫", "texts": texts}).json()["results"]
        assert [one["position"] for one in over_http] == [one.position for one in ranked]
        over_http = httpx.post(f"{server.http_url}/api/classify", json={"texts": LONG}).json()["results"]
        printed = subprocess.check_output([UMEKOMI, "classify", "-", "--server", server.address], input=LONG.encode())
        assert [over_http["value"], json.loads(printed)["value"]] == pytest.approx([result.value] * 2, abs=1e-4)


def test_a_model_with_no_head_says_so(client):
    for call in (lambda: client.classify("猫"), lambda: client.rerank("猫", ["犬"])):
        with pytest.raises(InputError, match="no classification head"):
            call()


@pytest.mark.parametrize(
    "name", ["distilbert/distilbert-base-uncased-finetuned-sst-2-english", "cross-encoder/ms-marco-MiniLM-L6-v2"]
)
def test_real_classifiers_give_transformers_own_scores(name):
    texts = [
        "A wonderful, moving film.",
        "Berlin has about 3.7 million inhabitants.",
        "Dull, and far too long.",
        "Café",
    ]
    query = "How many people live in Berlin?"
    model, tokenizer = (
        transformers.AutoModelForSequenceClassification.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    with Server(name, precision="float32") as server, server.client() as client:
        if "sst" in name:
            assert_same(scores(client.classify(texts)), logits(model, tokenizer, texts).softmax(1))
            assert [result.label for result in client.classify(texts[::2])] == ["POSITIVE", "NEGATIVE"]
        else:
            ranked = client.rerank(query, texts)
            assert ranked[0].position == 1
            assert_same(
                [one.score for one in sorted(ranked)], logits(model, tokenizer, [(query, text) for text in texts])
            )


def test_labels_and_scores_go_to_csv_with_a_column_for_each_label(tiny, tmp_path):
    labels = {"id2label": {0: "悪い", 1: "=普通", 2: "良い"}}
    model = checkpoints.bert_folder(tmp_path, model_class=transformers.BertForSequenceClassification, **labels)
    with Server(tmp_path, precision="float32") as server:
        command = [UMEKOMI, "classify", "-", "-o", tmp_path / "out.csv", "--server", server.address]
        subprocess.run(command, input="\n".join(SENTENCES).encode(), check=True)
    table, expected = pd.read_csv(tmp_path / "out.csv"), logits(model, tiny.tokenizer, SENTENCES).softmax(1)
    assert list(table) == ["row", "label", "scores.悪い", "scores.=普通", "scores.良い", "value"]
    assert list(table["label"]) == [["悪い", "'=普通", "良い"][best] for best in expected.argmax(1).tolist()]
    assert_same(table.iloc[:, 2:5].to_numpy(), expected)
