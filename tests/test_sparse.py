"""`encode_sparse` against sentence-transformers' SparseEncoder."""

import csv
import json
import subprocess
import sys

import httpx
import numpy as np
import pyarrow.parquet
import pytest
import torch
import transformers
from sentence_transformers import SparseEncoder
from torch.utils._python_dispatch import TorchDispatchMode

from support import architectures, checkpoints, reference
from support.corpus import LONG, SENTENCES
from umekomi import InputError, SetupError
from umekomi_server import Embedder, Server

TEXTS = [*SENTENCES, "", LONG]


def dense(vectors, width):
    rows = np.zeros((len(vectors), width), np.float32)
    for row, vector in zip(rows, vectors):
        row[vector.ids] = vector.weights
    return rows


@pytest.fixture(scope="module")
def splade(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "japanese-splade-v2"
    model = architectures.save(folder, "BERT", "ForMaskedLM")
    model.cls.predictions.bias.data -= 2  # Most logits are then below zero, as a trained model's are.
    model.save_pretrained(folder)
    return folder, model


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("BERT", {}),
        ("BERT", {"tie_word_embeddings": False}),
        ("XLM-RoBERTa", {}),
        ("DistilBERT", {}),
        ("ModernBERT", {}),
    ],
)
def test_a_masked_language_model_and_the_folder_that_sparse_encoder_saves(tmp_path, name, changes):
    architectures.save(tmp_path / "my-splade", name, "ForMaskedLM", **changes)
    if name == "ModernBERT":  # transformers gives it no tokenizer but a tokenizer.json.
        entries = {f"x{id}" if own in checkpoints.WORDS else own: id for id, own in enumerate(checkpoints.vocabulary())}
        transformers.BertTokenizer(entries).save_pretrained(tmp_path / "my-splade")
    theirs = SparseEncoder(str(tmp_path / "my-splade"), device="cpu")
    theirs.max_seq_length = 64
    theirs.save(str(tmp_path / "saved"))
    expected = theirs.encode(TEXTS, convert_to_sparse_tensor=False).numpy()
    for folder, settings in [("my-splade", {"max_seq_len": 64, "precision": "float32"}), ("saved", {})]:
        with Embedder(tmp_path / folder, **settings) as ours:
            got = ours.encode_sparse(TEXTS, overflow="truncate")
            reference.assert_accurate(dense(got, expected.shape[1]), expected, ours.status()["precision"])
        assert all(vector.tokens == theirs.tokenizer.convert_ids_to_tokens(vector.ids.tolist()) for vector in got)
        assert all((vector.weights > 0).all() for vector in got)


def test_a_long_text_gets_the_highest_weights_of_its_windows(splade):
    folder, model = splade
    with Server(folder, precision="float32") as server, server.client() as client:
        ids, got = np.array(client.tokenize(LONG * 40).ids), client.encode_sparse(["猫", LONG * 40])
    windows = np.split(ids, np.flatnonzero(ids == ids[0])[1:])
    expected = torch.cat([reference.outputs(model, list(own)).logits[0] for own in windows]).relu().log1p().amax(0)
    assert len(windows) > 32 and len(got[0].ids) < len(expected) / 4
    reference.assert_same(dense(got[1:], len(expected)), [expected])


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, arguments, keywords=None):
        result = function(*arguments, **keywords or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize(
    "texts", [[LONG * 20], [" " * count for count in range(90)]], ids=["many tokens", "many texts"]
)
def test_no_tensor_holds_many_tokens_times_the_vocabulary(tmp_path, texts):
    entries = [*checkpoints.vocabulary(), *(f"##語{number}" for number in range(100_000))]
    architectures.save(tmp_path / "splade", "BERT", "ForMaskedLM", entries=entries)
    with Embedder(tmp_path / "splade") as embedder, LargestTensor() as largest:
        assert len(embedder.encode_sparse(texts)) == len(texts)
    assert len(entries) < largest.size < 50 * len(entries)


def test_the_name_changes_nothing_else_of_a_model(tmp_path):
    architectures.save(tmp_path / "tuned", "BERT", "ForMaskedLM")
    config = json.loads((tmp_path / "tuned/config.json").read_text())
    checkpoints.write_json(tmp_path / "tuned/config.json", config | {"_name_or_path": "intfloat/e5-small-v2"})
    with Embedder(tmp_path / "tuned") as plain, Embedder((tmp_path / "tuned").rename(tmp_path / "e5-splade")) as sparse:
        assert "encode_sparse" in sparse.status()["methods"] and sparse.status()["prompts"]
        assert sparse.fingerprint == plain.fingerprint


def test_other_models_are_refused(tmp_path):
    architectures.save(tmp_path / "plain", "BERT", "ForMaskedLM")
    with Embedder(tmp_path / "plain") as embedder, pytest.raises(InputError, match="not a SPLADE model"):
        embedder.encode_sparse("猫")
    SparseEncoder(str(tmp_path / "plain"), device="cpu").save(str(tmp_path / "saved"))
    checkpoints.write_json(tmp_path / "saved/1_SpladePooling/config.json", {"pooling_strategy": "sum"})
    with pytest.raises(SetupError, match="pooling_strategy to 'sum'"):
        Embedder(tmp_path / "saved")


def test_http_and_each_output_of_the_command_line_give_the_clients_vectors(splade, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(SENTENCES), "utf-8")
    with Server(splade[0], http_port=0) as server, server.client() as client:
        expected = [
            {"ids": own.ids.tolist(), "tokens": own.tokens, "weights": pytest.approx(own.weights.tolist(), abs=1e-4)}
            for own in client.encode_sparse(SENTENCES)
        ]
        for given, wanted in [(SENTENCES, expected), (SENTENCES[0], expected[0]), ([], [])]:
            assert httpx.post(f"{server.http_url}/api/encode_sparse", json={"texts": given}).json()["results"] == wanted
        for name in ("out.jsonl", "out.csv", "out.parquet"):
            command = ["encode-sparse", tmp_path / "in.txt", "--server", server.address, "-o", tmp_path / name]
            subprocess.run([sys.executable, "-c", "from umekomi.cli.main import main; main()", *command], check=True)
    expected = [{"row": number, **own} for number, own in enumerate(expected, 1)]
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_text("utf-8").splitlines())) == expected
    rows = csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert [{name: json.loads(cell) for name, cell in row.items()} for row in rows] == expected
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist() == expected
