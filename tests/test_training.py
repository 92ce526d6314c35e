import argparse
import os
import random
import re
import stat
import sys

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, f1_score
from sklearn.utils.class_weight import compute_class_weight

from support import checkpoints, reference
from support.corpus import LONG, SENTENCES, distinct
from umekomi_server import Embedder
from umekomi_server.cli import main as command
from umekomi_server.settings import TrainingSettings
from umekomi_server.training import features
from umekomi_server.training import train as training
from umekomi_server.training.examples import Example, read_split, stratified
from umekomi_server.training.objectives import Classes, Scores


def reviews(count, seed):
    chooser = random.Random(seed)
    kinds = chooser.choices([("猫 学校 映画", "良い"), ("犬 会議 病院", "NA")], [3, 1], k=count)
    return [
        (f"{words} {chooser.choice([*SENTENCES[1:5], LONG[:200]] if at < 20 else SENTENCES[1:5])}", label)
        for at, (words, label) in enumerate(kinds)
    ]


def write(path, rows):
    path.write_bytes("".join(f"{text},{label}\r\n" for text, label in [("本文", "ラベル"), *rows]).encode("cp932"))
    return path


@pytest.fixture
def train(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(model, rows, *flags):
        arguments = [
            "train",
            write(tmp_path / "reviews.csv", rows),
            "--model",
            model,
            "--output",
            tmp_path / "out",
            *flags,
        ]
        monkeypatch.setattr(sys, "argv", ["umekomi-server", *map(str, arguments)])
        command.main()
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("kind", "layers"),
    [
        ("Bert", "0"),
        ("Bert", "1"),
        ("Bert", "all"),
        ("ModernBert", "0"),
        ("ModernBert", "2"),
        ("DebertaV2", "3"),
        ("Kyoto", "1"),
    ],
)
def test_what_is_served_is_what_was_validated_and_what_transformers_loads(train, tmp_path, monkeypatch, kind, layers):
    base, flags = tmp_path / "base", []
    if kind == "Kyoto":
        before, flags = checkpoints.kyoto_folder(base), ["--segmenter", "mecab-juman", "--max-seq-len", "48"]
        monkeypatch.setattr(features, "MAX_BYTES_IN_MEMORY", 0)
    else:
        changes = {"conv_kernel_size": 3, "pooler_hidden_size": 64} if kind == "DebertaV2" else {"pad_token_id": 0}
        before = checkpoints.bert_folder(base, model_class=getattr(transformers, f"{kind}Model"), **changes)
    held = reviews(60, seed=1)
    flags += [
        "--train-layers",
        layers,
        "--learning-rate",
        "0.003",
        "--epochs",
        "8",
        "--batch-size",
        "8",
        "--precision",
        "float32",
    ]
    said = train(base, reviews(240, seed=0), "--validation", write(tmp_path / "held.csv", held), *flags)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "held.csv", "out", "reviews.csv"]

    texts, labels = map(list, zip(*held))
    with Embedder(tmp_path / "out", precision="float32") as served:
        results, ids = served.classify(texts), [result.ids for result in served.tokenize(texts[20:])]
    predicted = [result.label for result in results]
    loss = -np.mean([np.log(result.scores[label]) for result, label in zip(results, labels)])
    figures = re.findall(r"validation loss (\S+), accuracy (\S+), macro-F1 (\S+)", said)
    *epochs, kept = np.array(figures, float)
    assert kept == pytest.approx(
        [loss, accuracy_score(labels, predicted), f1_score(labels, predicted, average="macro")], abs=2e-4
    )
    assert kept[2] == max(epoch[2] for epoch in epochs) > 0.8
    assert "true \\ predicted" in said

    after = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    expected = [reference.outputs(after, own).logits.softmax(1) for own in ids]
    reference.assert_same([list(result.scores.values()) for result in results[20:]], expected)
    old, new = before.state_dict(), after.base_model.state_dict()
    changed = {
        int(found[1])
        for name in old
        if (found := re.search(r"layers?\.(\d)", name)) and not torch.equal(old[name], new[name])
    }
    assert changed == set(range(0 if layers == "all" else 4 - int(layers), 4))


def test_scores_train_a_regression_that_is_served_on_their_own_scale(tiny, train, tmp_path):
    def scored(count, seed):
        rows = enumerate(reviews(count, seed))
        return [(text, (900 if label == "良い" else 300) + at % 7 / 2) for at, (text, label) in rows]

    held = scored(60, seed=1)
    flags = ["--learning-rate", "0.003", "--epochs", "8", "--batch-size", "8", "--precision", "float32"]
    said = train(tiny.folder, scored(240, seed=0), "--validation", write(tmp_path / "held.csv", held), *flags)
    texts, scores = map(list, zip(*held))
    with Embedder(tmp_path / "out", precision="float32") as served:
        values = np.array([result.value for result in served.classify(texts)])
    error = float(re.search(r"kept epoch \d: validation RMSE (\S+),", said)[1])
    assert error == pytest.approx(np.sqrt(np.mean((values - scores) ** 2)), abs=0.05) and error < 0.7 * np.std(scores)
    assert "serve it with" in said


def test_whole_numbers_are_asked_about(tiny, train):
    rows = [(text, 1 + at % 5) for at, (text, _) in enumerate(reviews(40, seed=0))]
    with pytest.raises(SystemExit, match="5 whole numbers from 1 to 5; pass --task regression"):
        train(tiny.folder, rows)
    with pytest.raises(SystemExit, match="row 42 has the label 'N/A', and a regression needs a number"):
        train(tiny.folder, [*((text, at / 7) for at, (text, _) in enumerate(rows)), ("猫", "N/A")])
    assert "5 labels" in train(tiny.folder, rows, "--task", "classification", "--epochs", "1")


@pytest.mark.parametrize(
    ("column", "labels", "kind"),
    [("category", "1.1 1.2 1.10", Classes), ("label", "0 1 2", Classes), ("score", "0 1 2", Scores)],
)
def test_the_columns_name_tells_classes_from_scores(tmp_path, column, labels, kind):
    (tmp_path / "in.csv").write_text(f"text,{column}\n" + "".join(f"猫,{label}\n" for label in labels.split() * 9))
    command._add_train(parser := argparse.ArgumentParser())
    arguments = parser.parse_args([str(tmp_path / "in.csv"), "--output", "out"])
    assert isinstance(read_split(arguments, TrainingSettings())[2], kind)


@pytest.mark.parametrize("labels", [("a", "b"), (0.5, 1.5, 2.5)])
def test_a_model_that_has_learnt_nothing_is_not_recommended(tiny, train, labels):
    rows = list(zip(distinct(200), random.Random(0).choices(labels, k=200)))
    said = train(tiny.folder, rows, "--epochs", "1")
    assert "no better than always answering" in said and "serve it with" not in said


def test_rare_classes_count_for_more():
    logits, targets = torch.randn(10, 2), torch.tensor([0] * 9 + [1])
    weights = torch.tensor(compute_class_weight("balanced", classes=np.arange(2), y=targets.numpy())).float()
    for weighting, own in [("none", None), ("balanced", weights)]:
        loss = Classes([*"aaaaaaaaab"], weighting).loss(logits, targets)
        assert loss.item() == pytest.approx(torch.nn.functional.cross_entropy(logits, targets, own).item(), abs=1e-5)


def test_a_trained_folder_pools_as_its_base_does(train, tmp_path):
    checkpoints.bert_folder(tmp_path / "base")
    checkpoints.add_sentence_modules(tmp_path / "base", pooling="cls", normalize=True)
    train(tmp_path / "base", reviews(40, seed=0), "--epochs", "1", "--train-layers", "0")
    with (
        Embedder(tmp_path / "base", precision="float32") as base,
        Embedder(tmp_path / "out", precision="float32") as out,
    ):
        reference.assert_same(out.encode(SENTENCES), base.encode(SENTENCES))


def test_a_seed_gives_the_same_model_and_a_classifier_can_be_trained_again(tiny, train, tmp_path):
    first = train(tiny.folder, reviews(80, seed=0), "--epochs", "1")
    (tmp_path / "out").rename(tmp_path / "first")
    assert train(tiny.folder, reviews(80, seed=0), "--epochs", "1") == first
    (tmp_path / "out").rename(tmp_path / "second")
    assert "3 labels" in train(tmp_path / "first", [*reviews(80, seed=0), *[("猫", "007")] * 2], "--epochs", "1")


@given(st.lists(st.integers(2, 60), min_size=2, max_size=4), st.integers(0, 9))
def test_the_split_keeps_each_class_on_both_sides_in_proportion(sizes, seed):
    examples = [Example("", str(label), str((label, at))) for label, size in enumerate(sizes) for at in range(size)]
    training, validation = stratified(
        examples, [one.label for one in examples], TrainingSettings(validation_share=0.2, seed=seed)
    )
    assert sorted(training + validation) == sorted(examples)
    for label, size in enumerate(sizes):
        assert 0 < sum(one.label == str(label) for one in validation) == pytest.approx(0.2 * size, abs=0.61)


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([("猫", "a"), ("犬", " ")], [], "row 3 has no label"),
        ([("猫", "a"), ("犬", "a")], [], "only the label 'a'"),
        ([("猫", "a"), ("犬", "a"), ("鳥", "b")], [], "'b' has one text .*row 4.*too few to split"),
        (reviews(40, 0), ["--train-layers", "5"], "from 0 to 4, or all"),
        (reviews(40, 0), ["--label-column", "stars"], "no columns named 'stars'.*'本文', 'ラベル'"),
    ],
    ids=range(5),
)
def test_bad_input_is_a_clear_error_and_leaves_nothing(tiny, train, tmp_path, rows, flags, message):
    with pytest.raises(SystemExit, match=message):
        train(tiny.folder, rows, *flags)
    assert [path.name for path in tmp_path.iterdir()] == ["reviews.csv"]


def test_spellings_of_one_label_are_one_class_and_blank_texts_are_skipped(tiny, train, tmp_path):
    labels = ["positive"] * 3 + ["Positive", "ネガティブ", "ネガティブ", "ﾈｶﾞﾃｨﾌﾞ", "1", "1", "1.0", "1.5"]
    held = write(tmp_path / "held.csv", [("猫", "ＰＯＳＩＴＩＶＥ"), ("犬", "1")])
    rows = [*(("猫", label) for label in labels), ("", "positive"), ("　", "other")]
    said = train(tiny.folder, rows, "--epochs", "1", "--validation", held)
    assert "the labels 'ネガティブ' and 'ﾈｶﾞﾃｨﾌﾞ' are taken as one class, 'ネガティブ'" in said
    assert "2 rows with a blank text skipped" in said
    assert "11 texts to train on, 2 to validate on, 4 labels" in said
    with Embedder(tmp_path / "out") as served:
        assert served.status()["labels"] == ["1", "1.5", "positive", "ネガティブ"]


def test_another_user_can_read_what_was_trained(tiny, train, tmp_path):
    before = os.umask(0o022)
    try:
        train(tiny.folder, reviews(40, seed=0), "--epochs", "1")
    finally:
        os.umask(before)
    assert stat.S_IMODE((tmp_path / "out").stat().st_mode) == 0o755
    assert {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "out").iterdir()} == {0o644}


def test_the_file_is_described_and_a_cut_text_is_refused(tiny, train, capsys):
    with pytest.raises(SystemExit, match="row 3 has 3 cells where 2 are expected"):
        train(tiny.folder, [("猫が好き", "良い"), ("価格は1,980円", ""), ("犬", "悪い")])
    said = "CP932, commas, header in row 1, --text-column '本文', --label-column 'ラベル'; the first text is '猫が好き'"
    assert said in capsys.readouterr().out


def test_neither_a_second_run_nor_a_folder_that_appears_costs_a_model(tiny, train, tmp_path, monkeypatch):
    def meanwhile(*arguments):
        with pytest.raises(SystemExit, match="another run is writing"):
            train(tiny.folder, reviews(40, seed=1))
        (tmp_path / "out").mkdir()
        (tmp_path / "out/notes.txt").write_text("precious")
        return fit(*arguments)

    fit = training._fit
    monkeypatch.setattr(training, "_fit", meanwhile)
    with pytest.raises(SystemExit, match="so the model is in") as stop:
        train(tiny.folder, reviews(40, seed=0), "--epochs", "1")
    assert os.listdir(tmp_path / "out") == ["notes.txt"]
    with Embedder(str(stop.value).rpartition(" is in ")[2]) as served:
        assert served.status()["labels"] == ["NA", "良い"]


def test_a_learning_rate_of_zero_is_not_taken_for_the_default(tiny, train, tmp_path):
    train(tiny.folder, reviews(40, seed=0), "--learning-rate", "0", "--epochs", "1")
    trained = transformers.AutoModel.from_pretrained(tmp_path / "out").encoder.state_dict()
    assert all(weight.equal(trained[name]) for name, weight in tiny.model.encoder.state_dict().items())
