"""The fingerprint follows all that decides the vectors, and stays as users have stored it."""

import json
import shutil

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from support import checkpoints
from support.checkpoints import bert_folder, write_json
from umekomi_server import Embedder
from umekomi_server.settings import DEFAULT_MODEL


def fingerprint(folder, **settings):
    with Embedder(folder, **settings) as embedder:
        return embedder.fingerprint


def with_changes(folder, changes):
    write_json(folder / "config.json", json.loads((folder / "config.json").read_bytes()) | changes)
    return fingerprint(folder, max_seq_len=64)


@pytest.mark.parametrize(
    ("name", "commit", "stored"),
    [
        # as release 0.1.0 gave it
        ("google-bert/bert-base-multilingual-cased", "3f076fdb1ab68d5b2880cb87a0886f315b8146f8", "72bfe9118aa9513e"),
        (DEFAULT_MODEL, "e8f8c211226b894fcb81acc59f3b34ba3efd5f42", "1fbbe255686cfbe9"),
    ],
)
def test_a_stored_fingerprint_still_holds(name, commit, stored):
    """Change one of these only with the model's vectors, and say so in CHANGELOG.md."""
    assert fingerprint(name, revision=commit) == stored


def test_the_fingerprint_follows_the_vectors_and_not_the_path_or_precision(tiny, embedder, tmp_path):
    assert fingerprint(shutil.copytree(tiny.folder, tmp_path / "moved")) == embedder.fingerprint
    bert_folder(tmp_path / "retrained", max_position_embeddings=64, seed=1)
    others = [{"max_seq_len": 32}, {"segmenter": "mecab-ipadic"}, {"pooling_layer": [-1]}, {}]
    found = {fingerprint(tiny.folder, **settings) for settings in others} | {fingerprint(tmp_path / "retrained")}
    assert len(found) == 5


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        (
            "ModernBert",
            {
                "rope_parameters": {
                    kind: {"rope_type": "default", "rope_theta": 500.0}
                    for kind in ("full_attention", "sliding_attention")
                }
            },
        ),
        ("ModernBert", {"layer_types": ["full_attention"] * 4}),
        ("ModernBert", {"norm_eps": 0.1}),
        ("DebertaV2", {"pos_att_type": ["p2c"]}),
        ("Roberta", {"pad_token_id": 1}),
        ("Bert", {"a_key_of_the_future": 1}),
    ],
    ids=str,
)
def test_any_key_of_the_configuration_changes_it_but_those_known_not_to_matter(tmp_path, kind, changes):
    shape = {"relative_attention": True, "pos_att_type": ["c2p"], "share_att_key": True} if kind == "DebertaV2" else {}
    bert_folder(tmp_path, model_class=getattr(transformers, f"{kind}Model"), pad_token_id=0, **shape)
    before = with_changes(tmp_path, {})
    resaved = {
        "transformers_version": "9.0",
        "_name_or_path": "/elsewhere",
        "classifier_dropout": 0.3,
        "use_cache": False,
    }
    resaved |= {"pruned_heads": {}, "torchscript": False, "num_beams": 1, "eos_token_ids": 0}  # from transformers 2
    assert with_changes(tmp_path, resaved) == before
    assert with_changes(tmp_path, changes) != before


def test_rules_of_the_tokenizer_that_no_sample_shows_change_it(tmp_path):
    entries = [*checkpoints.SPECIALS, "甲", "乙", "甲乙"]
    bert_folder(tmp_path, None, entries)
    found = set()
    for merges, length in (([], 8), ([("甲", "乙")], 8), ([("甲", "乙")], 16)):
        tokenizer = Tokenizer(models.BPE({name: id for id, name in enumerate(entries)}, merges, unk_token="[UNK]"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        tokenizer.enable_truncation(length)  # which is turned off
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        found.add(fingerprint(tmp_path))
    assert len(found) == 2
