"""The programs under examples/, as the docs run them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gensim.models import KeyedVectors

from support import elmo, reference
from support.corpus import SENTENCES
from umekomi_server import Server

ROOT = Path(__file__).parent.parent
PAIRS = [(SENTENCES[at], SENTENCES[(5 * at + 1) % 12]) for at in range(12)]


def run(name, *arguments, address=""):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.check_output(command, env=os.environ | {"UMEKOMI_SERVER": address}, encoding="utf-8")


def write_jsts(path, pairs):
    rows = ({"sentence1": first, "sentence2": second, "label": at} for at, (first, second) in enumerate(pairs))
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_the_demo_passes_its_flags_on_and_prints_similarities(tiny):
    said = run("demo.py", "--model", tiny.folder, "--port", "0", "--pooling-layer", "0", "--precision", "float32")
    rows = [line.split() for line in said.splitlines()[-4:]]
    first, second = tiny.expected([row[-1] for row in rows[:2]], [0])
    assert rows[0][:2] == ["1.00", f"{reference.cosines([first], [second])[0]:.2f}"]


def test_ame_gives_the_figures_in_the_docs(tmp_path):
    with Server(segmenter="mecab-unidic") as server:
        said = run("ame.py", tmp_path / "ame.png", address=server.address)
    shown = re.search("same sense .*\n.*\n", (ROOT / "docs/examples.md").read_text("utf-8"))[0]
    got, expected = (
        [float(figure) for figure in re.findall(r"\d[\d.]*", text)] for text in (said.partition("\n")[2], shown)
    )
    assert got == pytest.approx(expected, abs=0.011)
    assert (tmp_path / "ame.png").read_bytes().startswith(b"\x89PNG")


def test_ame_compares_whichever_kinds_of_model_are_served(tiny, tmp_path):
    elmo.save(tmp_path / "elmo")
    for name, word in [("has.vec", "あめ"), ("lacks.vec", "猫")]:
        (tmp_path / name).write_text(f"1 2\n{word} 1 2\n", "utf-8")
    models = {"has": "has.vec", "lacks": "lacks.vec", "elmo": "elmo", "bert": tiny.folder}
    tables = [f'[models.{name}]\nmodel = "{tmp_path / path}"\n' for name, path in models.items()]
    (tmp_path / "all.toml").write_text('segmenter = "mecab-unidic"\ntokenizers = 1\n' + "".join(tables))
    with Server(config=tmp_path / "all.toml") as server:
        said = run("ame.py", tmp_path / "ame.png", address=server.address)
    assert re.findall(r"^\S.*", said, re.M) == [
        "has (word2vec)",
        "lacks (word2vec)",
        "elmo (elmo)",
        "bert (transformer)",
    ]
    assert "(word2vec)\n  same sense 1.00, other sense 1.00\n  nearest use has the same sense: 0 of 8" in said
    assert "(word2vec)\n  has no vector" in said and said.count("nearest use") == 3


def test_bag_of_words_counts_lemmas(server, tmp_path):
    table = KeyedVectors(3)
    table.add_vectors(["猫", "犬", "走る"], np.eye(3))
    table.save_word2vec_format(tmp_path / "words.vec")
    pairs = [("猫が走った", "犬は寝る"), ("猫が走った", "犬が寝る"), ("猫が走った", "猫が走る")]
    with Server(tmp_path / "words.vec", segmenter="mecab-unidic") as word2vec:
        said = run("bag_of_words.py", write_jsts(tmp_path / "jsts.jsonl", pairs), word2vec.address, server.address)
    # 猫, が, 走る, た, 犬, は and 寝る; the pairs share none, one and three.
    assert said.splitlines()[:2] == ["| one-hot | 7 | 1.000 |", "| bag of words | 7 | 1.000 |"]
    assert len(said.splitlines()) == 5
