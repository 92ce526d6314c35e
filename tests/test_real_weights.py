"""The accuracy table, with real weights from the hub."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer

from support import corpus, reference
from support.corpus import LONG, SENTENCES
from umekomi_server import Embedder, Server
from umekomi_server.model.devices import DEVICES
from umekomi_server.model.devices.cpu.device import has_bfloat16
from umekomi_server.settings import DEFAULT_MODEL

MULTILINGUAL = "google-bert/bert-base-multilingual-cased"
TEXTS = [*SENTENCES, "".join(SENTENCES)]
PRECISIONS = ["auto", "float32"]
WORST = {"247eabce", "1f672b01", "07ba3631", "3a9cbdcf", "6d804701", "823e786f"}  # JSQuAD paragraphs, by SHA-256


def outputs_of(name, texts):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModel.from_pretrained(name)
    return [reference.outputs(model, tokenizer(text, truncation=True)["input_ids"]) for text in texts]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_multilingual_bert_with_every_pooling_alone_and_in_mixed_batches(precision):
    outputs = outputs_of(MULTILINGUAL, TEXTS)
    choices = reference.CHOICES
    with Server(MULTILINGUAL, precision=precision) as server, server.client() as client:
        used = client.status()["precision"]

        def check(choice, among=slice(None)):
            layers, strategy = choice
            with server.client() as own:
                got = own.encode(TEXTS[among], pooling_layer=layers, pooling_strategy=strategy)
            expected = [reference.pooled(output, layers, strategy) for output in outputs[among]]
            reference.assert_accurate(got, expected, used, of_tokens=strategy == "NONE")
            return [] if strategy == "NONE" else reference.cosines(got, expected)

        for choice in choices:
            check(choice, slice(1))
        with ThreadPoolExecutor(8) as pool:
            assert np.median(np.concatenate(list(pool.map(check, choices)))) >= 0.99995


@pytest.mark.parametrize("precision", PRECISIONS + ["bfloat16"] * (has_bfloat16() and not torch.cuda.is_available()))
def test_the_default_model_gives_what_sentence_transformers_gives(precision):
    texts = [*SENTENCES, LONG, "", "New  York\nｶﾞｲﾄﾞ😀"]
    with Embedder(precision=precision) as embedder:
        got, status = embedder.encode(texts, overflow="truncate"), embedder.status()
        assert embedder.tokenize("猫</s>犬<s>").ids.count(2) == 1
    composed = [text.replace("ｶﾞｲﾄﾞ", "ガイド") for text in texts]  # Its tokenizer misreads half-width dakuten.
    reference.assert_accurate(
        got, SentenceTransformer(DEFAULT_MODEL, device="cpu").encode(composed), status["precision"]
    )
    assert status["max_seq_len"] == 128


@pytest.mark.parametrize("path", ["auto", "a GPU's float16, emulated"])
def test_the_paragraphs_that_rounding_moves_furthest_stay_near_float32(monkeypatch, path):
    """The `accuracy` benchmark finds them. In each, multilingual BERT multiplies the rounding of one token.

    So the last bits of a CPU's own arithmetic decide which is worst, and one alone may fall a little under 0.999.
    """
    texts = [text for text in corpus.jsquad_paragraphs() if hashlib.sha256(text.encode()).hexdigest()[:8] in WORST]
    assert len(set(texts)) == len(WORST)
    if path != "auto":
        monkeypatch.setitem(DEVICES, "cpu", "support.float16:EmulatedGpu")
    with Embedder(MULTILINGUAL, device="auto" if path == "auto" else "cpu") as embedder:
        assert path == "auto" or embedder.status()["precision"].endswith("of 12 layers split)")
        got = [embedder.encode(texts, pooling_layer=layer, overflow="truncate") for layer in (-2, -1)]
    outputs = outputs_of(MULTILINGUAL, texts)
    for layer, vectors in zip((-2, -1), got):
        cosines = reference.cosines(vectors, [reference.pooled(output, [layer]) for output in outputs])
        assert cosines.mean() >= 0.999 and np.median(cosines) >= 0.9995


def test_distilbert_runs_packed():
    name, texts = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", [*TEXTS, "The quick brown fox jumps."]
    outputs = outputs_of(name, texts)
    with Embedder(name) as embedder:
        used = embedder.status()["precision"]
        assert "transformers" not in used
        for layers, strategy in [([-2], "REDUCE_MEAN"), ([-1], "NONE")]:
            got = embedder.encode(texts, pooling_layer=layers, pooling_strategy=strategy)
            reference.assert_accurate(got, [reference.pooled(output, layers, strategy) for output in outputs], used)


def test_the_default_model_scores_0_778_on_jsts():
    labels = [row["label"] for row in corpus.json_lines("jglue/jsts-valid.jsonl")]
    with Server() as server, server.client() as client:
        vectors = client.encode(corpus.jsts_sentences(), normalize=True)
    assert spearmanr((vectors[::2] * vectors[1::2]).sum(1), labels)[0] == pytest.approx(0.778, abs=0.001)


@pytest.mark.large
@pytest.mark.parametrize("name", ["FacebookAI/xlm-roberta-base", "answerdotai/ModernBERT-base"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_other_packed_architectures(name, precision):
    texts = [*SENTENCES, "The quick brown fox jumps over the lazy dog.", LONG * 2]
    outputs = outputs_of(name, texts)
    assert outputs[-1].last_hidden_state.shape[1] > 256
    with Embedder(name, precision=precision) as embedder:
        used = embedder.status()["precision"]
        assert "transformers" not in used
        for layers in ([-1], [-2], [0]):
            got = embedder.encode(texts, pooling_layer=layers, overflow="truncate")
            expected = np.vstack([reference.pooled(output, layers) for output in outputs])
            # ModernBERT's inner layers reach the thousands, where float32 itself can't tell 1e-4 apart.
            scale = max(1, np.abs(expected).max() / 10)
            reference.assert_accurate(got / scale, expected / scale, used)
