"""A model whose authors require a prefix gets it, once."""

import json
import shutil

import pytest
import transformers
from sentence_transformers import SentenceTransformer

from support import checkpoints
from support.corpus import LONG
from support.reference import assert_same
from umekomi_server import Embedder

E5, RURI = ("query: ", "passage: "), ("クエリ: ", "文章: ")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    checkpoints.bert_folder(folder)
    checkpoints.add_sentence_modules(folder, prompts={})
    return folder


@pytest.mark.parametrize(
    ("name", "prefixes"),
    [
        ("multilingual-e5-large", E5),
        ("intfloat_multilingual-e5-small", E5),
        ("GLuCoSE-base-ja-v2", E5),
        ("ruri-base-v2", RURI),
        ("ruri-large", RURI),
    ],
)
def test_the_general_prefix_is_the_default_and_the_others_have_names(saved, tmp_path, name, prefixes):
    query, document, bare = SentenceTransformer(str(saved), device="cpu").encode([f"{x}猫" for x in (*prefixes, "")])
    with Embedder(shutil.copytree(saved, tmp_path / name), precision="float32") as ours:
        assert_same(ours.encode(["猫", *(f" {prefix}猫" for prefix in prefixes)]), [query, query, document])
        typed = [prefixes[1].replace(": ", colon) for colon in (":", "：", "：　", " :\n")] + [prefixes[1].title()]
        assert_same(ours.encode([f"{prefix}猫" for prefix in typed]), [document] * 5)
        chosen = [{"prompt_name": "query"}, {"prompt_name": "document"}, {"prompt": ""}]
        assert_same([ours.encode("猫", **options) for options in chosen], [query, document, bare])


@pytest.mark.parametrize("name", ["ruri-v3-30m", "GLuCoSE-base-ja", "multilingual-e5-large-instruct", "base5-large"])
def test_a_model_that_needs_no_prefix_gets_none(saved, tmp_path, name):
    with Embedder(shutil.copytree(saved, tmp_path / name)) as ours:
        assert ours.tokenize("猫").tokens == ["[CLS]", "猫", "[SEP]"]


def test_a_classifier_made_from_such_a_model_gets_none(tmp_path):
    checkpoints.bert_folder(tmp_path / "e5-small", model_class=transformers.BertForSequenceClassification)
    with Embedder(tmp_path / "e5-small") as ours:
        assert ours.tokenize("猫").tokens == ["[CLS]", "猫", "[SEP]"]


def test_a_renamed_clone_is_known_by_its_readme_and_a_texts_own_prefix_counts_as_the_prompt(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "current")
    (folder / "README.md").write_text('```python\nmodel = SentenceTransformer("cl-nagoya/ruri-base-v2")\n```')
    with Embedder(folder) as ours:
        named = ours.tokenize(LONG, prompt_name="document")
        assert named.windows > 1
        assert ours.tokenize("文章: " + LONG).ids == named.ids
        assert ours.encode_words("文章:  猫が").spans == [(5, 6), (6, 7)]
        given, plain = ours.tokenize([["文章", ":", "猫"], ["文章", "猫"]], is_tokenized=True)
        assert (given.ids, given.spans) == (ours.tokenize("文章: 猫").ids, [(5, 6)])
        assert plain.ids == ours.tokenize("クエリ: 文章 猫", prompt="").ids


def test_the_real_e5_gets_its_prefix():
    name, text = "intfloat/e5-small-v2", "how much protein should a female eat"
    expected = SentenceTransformer(name, device="cpu").encode([f"query: {text}", f"passage: {text}"])
    with Embedder(name, precision="float32") as ours:
        assert_same([ours.encode(text), ours.encode(text, prompt_name="document")], expected)


def test_a_model_that_was_trained_further_gets_only_the_prompts_that_its_files_ask_for(saved, tmp_path):
    tuned, prompted = (shutil.copytree(saved, tmp_path / name) for name in ("tuned", "e5-small"))
    config = json.loads((saved / "config.json").read_bytes())
    checkpoints.write_json(tuned / "config.json", config | {"_name_or_path": "intfloat/e5-small"})
    checkpoints.add_sentence_modules(prompted, prompts={"query": "検索: ", "document": ""})
    for folder, options in ((tuned, {}), (prompted, {}), (prompted, {"prompt_name": "document"})):
        with Embedder(folder) as ours:
            assert ours.tokenize("猫", **options).tokens == ["[CLS]", "猫", "[SEP]"]
