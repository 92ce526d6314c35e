"""Kyoto University's BERT as it is distributed, and strict loading."""

import io
import os
import pickle
import shlex
import shutil
import struct
import warnings

import numpy as np
import pytest
import torch
from transformers.models.bert_japanese.tokenization_bert_japanese import WordpieceTokenizer

from support import checkpoints, corpus, reference
from support.checkpoints import KYOTO_NAME
from support.processes import STAND_IN
from umekomi import SetupError
from umekomi_server import Embedder, Server
from umekomi_server.model import legacy_checkpoint


def plain_ids(entries):
    numbered = {entry: id for id, entry in enumerate(entries)}
    split = WordpieceTokenizer(numbered, "[UNK]").tokenize
    return lambda words: [2, *(numbered[piece] for piece in split(" ".join(words))), 3]


@pytest.fixture(scope="module")
def kyoto(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kyoto") / KYOTO_NAME
    return folder, checkpoints.kyoto_folder(folder)


@pytest.fixture(scope="module")
def real_vocabulary(tmp_path_factory):
    """Under a name that says nothing."""
    entries = checkpoints.read_vocabulary(corpus.data("vocab/kyoto/vocab.txt"))
    folder = tmp_path_factory.mktemp("model")
    return folder, checkpoints.kyoto_folder(folder, entries), entries


def the_plain_recipe(model, entries, jumanpp, texts):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from pyknp import Juman

        command, *flags = shlex.split(jumanpp)
        juman = Juman(command, option=" ".join(flags), multithreading=True)
    ids = plain_ids(entries)
    analysed = [juman.analysis(text).mrph_list() for text in texts]
    return analysed, [reference.pooled(reference.outputs(model, ids([m.midasi for m in own]))) for own in analysed]


def test_a_zip_served_end_to_end_gives_the_vectors_and_morphemes_of_the_plain_recipe(kyoto, jumanpp, tmp_path):
    folder, model = kyoto
    archive = shutil.make_archive(tmp_path / KYOTO_NAME, "zip", folder.parent, folder.name)
    analysed, expected = the_plain_recipe(model, checkpoints.vocabulary(wide=True), jumanpp, corpus.SENTENCES)
    with Server(archive, jumanpp=jumanpp, precision="float32") as server, server.client() as client:
        reference.assert_same(client.encode(corpus.SENTENCES), expected)
        assert [result.morphemes for result in client.tokenize(corpus.SENTENCES)] == [
            [(m.midasi, m.yomi, m.genkei, m.hinsi, m.bunrui) for m in own] for own in analysed
        ]
        status = client.status()
    assert (status["segmenter"], status["max_seq_len"]) == ("jumanpp", 128)
    with Embedder(folder, jumanpp=jumanpp) as unpacked:
        assert unpacked.fingerprint == status["fingerprint"]


def test_the_real_vocabulary_gives_the_published_ids_and_the_plain_recipes_vectors(real_vocabulary, jumanpp):
    folder, model, entries = real_vocabulary
    texts = [row["text"] for row in corpus.json_lines("jglue/jsts-valid.jumanpp.jsonl")[:60]]
    with Embedder(folder, jumanpp=jumanpp, precision="float32") as embedder:
        assert embedder.tokenize("吾輩は猫である。").ids == [2, 1, 9, 4817, 32, 7, 3]
        reference.assert_same(embedder.encode(texts), the_plain_recipe(model, entries, jumanpp, texts)[1])


def test_ids_on_jsts_are_plain_wordpiece_over_the_recorded_words(real_vocabulary):
    folder, _, entries = real_vocabulary
    name = "jglue/jsts-valid.jumanpp.jsonl"
    rows, ids = corpus.json_lines(name), plain_ids(entries)
    expected = [ids(row["words"]) for row in rows]
    with Embedder(folder, jumanpp=f"{STAND_IN} --replay {corpus.data(name)}") as embedder:
        assert [result.ids for result in embedder.tokenize([row["text"] for row in rows])] == expected
        assert [
            result.ids for result in embedder.tokenize([row["words"] for row in rows], is_tokenized=True)
        ] == expected


@pytest.mark.parametrize(
    "tokenizer_config",
    [
        {},
        {"do_lower_case": True, "tokenizer_class": "BertTokenizer"},
        {"do_basic_tokenize": False, "tokenize_chinese_chars": False, "do_lower_case": False},
        {"tokenizer_class": "BertJapaneseTokenizer", "word_tokenizer_type": "jumanpp"},
    ],
)
def test_no_tokenizer_config_makes_it_strip_dakuten_split_words_or_narrow_letters(kyoto, tmp_path, tokenizer_config):
    folder = shutil.copytree(kyoto[0], tmp_path / f"{KYOTO_NAME}_transformers")
    checkpoints.write_json(folder / "tokenizer_config.json", tokenizer_config)
    with Embedder(folder, jumanpp=STAND_IN) as embedder:
        given = embedder.tokenize([["ﾊﾞｽ", "ハ\u309aス", "が", "学校", "1.5", "New"]], is_tokenized=True)[0]
        assert given.tokens[1:-1] == ["バス", "パス", "が", "学校", "１．５", "Ｎｅｗ"]
        assert embedder.tokenize("New York").words == ["Ｎｅｗ", "Ｙｏｒｋ"]
        assert embedder.tokenize("\"'\\-~").words == list("”’￥−〜")
        assert not np.allclose(*embedder.encode(["バスが来た", "パスが来た"]), atol=1e-2)


def test_entries_that_are_white_space_keep_their_ids_even_with_windows_line_ends(kyoto, tmp_path):
    folder = shutil.copytree(kyoto[0], tmp_path / KYOTO_NAME)
    (folder / "vocab.txt").write_bytes((folder / "vocab.txt").read_bytes().replace(b"\n", b"\r\n"))
    with Embedder(folder, jumanpp=STAND_IN) as embedder:
        assert embedder.tokenize("猫").ids == [2, checkpoints.vocabulary(wide=True).index("猫"), 3]


def test_mecab_stands_in_for_jumanpp_only_when_asked(kyoto):
    with pytest.raises(SetupError, match=r"needs Juman\+\+.*--segmenter mecab-juman"):
        Embedder(kyoto[0], jumanpp="no-such-jumanpp")
    with Embedder(kyoto[0], segmenter="mecab-juman") as mecab, Embedder(kyoto[0], jumanpp=STAND_IN) as juman:
        assert mecab.tokenize("吾輩は猫である。").words == ["吾輩", "は", "猫", "である", "。"]
        assert "".join(mecab.tokenize("そのままでっ\x00猫").words) == "そのままでっ猫"
        assert mecab.fingerprint != juman.fingerprint


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


WEIGHT = "bert.encoder.layer.2.output.dense.weight"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state, _: state.pop(WEIGHT), "lacks the weight encoder.layer.2.output.dense.weight"),
        (lambda state, _: state.update({WEIGHT: torch.zeros(3, 5)}), r"layer.2.output.dense.weight .* shape \[3, 5\]"),
        (lambda state, _: state.update({WEIGHT.replace("2", "4"): torch.zeros(1)}), "beyond the 4 layers"),
        (lambda state, _: state[WEIGHT].fill_(float("nan")), "not finite"),
        (lambda state, path: state.update(trap=Trap(path)), "no code in a checkpoint is run"),
    ],
)
@pytest.mark.parametrize("is_zip", [False, True])
def test_a_bad_checkpoint_stops_the_start(kyoto, tmp_path, damage, message, is_zip):
    folder = shutil.copytree(kyoto[0], tmp_path / KYOTO_NAME)
    state = torch.load(folder / "pytorch_model.bin", weights_only=False)
    damage(state, tmp_path / "ran")
    torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(SetupError, match=message):
        Embedder(folder, segmenter="mecab-juman")
    assert not (tmp_path / "ran").exists()


def test_torchs_old_format_gives_the_tensors_that_were_saved_or_an_error():
    table = torch.randn(5, 6)
    state = {"table": table, "tied": table, "view": table.T[1:, 2:], "none": torch.zeros(0, 3), "ids": torch.arange(4)}
    state |= {"half": table.half(), "bfloat": table.bfloat16(), "parameter": torch.nn.Parameter(table[0])}
    torch.save(state, saved := io.BytesIO(), _use_new_zipfile_serialization=False)
    torch.testing.assert_close(legacy_checkpoint.load(io.BytesIO(saved.getvalue())), state, rtol=0, atol=0)
    for length in range(0, saved.tell(), 7):
        with pytest.raises((EOFError, pickle.UnpicklingError, struct.error, IndexError)):
            legacy_checkpoint.load(io.BytesIO(saved.getvalue()[:length]))


def test_a_path_that_is_no_model_is_named(tmp_path):
    (tmp_path / "cut.zip").write_bytes(b"PK")
    for path, message in [("absent.zip", "no file or folder"), ("cut.zip", "not a whole zip"), ("", "no config.json")]:
        with pytest.raises(SetupError, match=message):
            Embedder(tmp_path / path)
