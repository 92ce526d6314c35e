"""search, duplicates, evaluate and --reuse, against the client's own vectors put through numpy and scikit-learn."""

import csv
import hashlib
import json
import random
import subprocess

import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
from scipy.stats import spearmanr
from sklearn import metrics

from support.corpus import SENTENCES, distinct
from support.processes import UMEKOMI
from support.reference import assert_same

EMBED = "team/embed"
_chooser = random.Random(0)
_SENTENCES = [
    "と".join(_chooser.choices(["猫", "犬", "東京", "学校", "映画", "雨"], k=8)) + "。" for _ in range(70)
]  # no ties
DOCUMENTS = [*_SENTENCES[:40], "  " + "".join(_SENTENCES[40:]), "=1+1"]
QUERIES = ["猫が走る", "雨が降っている", "東京の学校"]


@pytest.fixture
def client(team):
    with team.client(model=EMBED) as client:
        yield client


@pytest.fixture
def umekomi(team, tmp_path, monkeypatch):
    monkeypatch.setenv("UMEKOMI_SERVER", team.address)
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"key": [f"{at:03}" for at in range(len(DOCUMENTS))], "本文": DOCUMENTS}).to_csv(
        "docs.csv", index=False, quoting=csv.QUOTE_ALL
    )
    pd.DataFrame({"qid": list("abc"), "question": QUERIES}).to_json("queries.jsonl", orient="records", lines=True)

    def run(command, *more, code=0):
        model = [] if "--model" in command or ".parquet" in command.split()[1] else ["--model", EMBED]
        done = subprocess.run([UMEKOMI, *command.split(), *more, *model], capture_output=True, encoding="utf-8")
        assert done.returncode == code and "Traceback" not in done.stderr, done.stderr
        return done

    return run


def printed(done):
    return pd.DataFrame(map(json.loads, done.stdout.splitlines()))


def best_chunks(client, queries, documents):
    """Each document's score against each query, and the span of the chunk that has it."""
    vectors = client.encode(queries, prompt="クエリ: ", normalize=True)
    chunks = client.encode_chunks(documents, prompt="文章: ", normalize=True)
    scores = np.array([[(one.vectors @ query).max() for one in chunks] for query in vectors])
    return scores, [[list(one.spans[(one.vectors @ query).argmax()]) for one in chunks] for query in vectors]


def test_search_gives_each_documents_best_chunk_from_texts_or_from_vectors(umekomi, client):
    scores, spans = best_chunks(client, QUERIES, DOCUMENTS)
    expected = [
        {"row": query + 1, "id": "abc"[query], "rank": rank, "match_row": at + 2, "match_id": f"{at:03}"}
        | {"score": pytest.approx(scores[query, at], abs=1e-5), "span": spans[query][at], "text": DOCUMENTS[at]}
        for query in range(3)
        for rank, at in enumerate(np.argsort(-scores[query]), 1)
    ]
    search = "search queries.jsonl --query-id-column qid --top 100"
    assert printed(umekomi(f"{search} --in docs.csv --id-column key")).to_dict("records") == expected
    umekomi("encode-chunks docs.csv --id-column key --input-type document -o chunks.parquet")
    assert printed(umekomi(f"{search} --in chunks.parquet --texts docs.csv")).to_dict("records") == expected
    assert "text" not in printed(umekomi(f"{search} --in chunks.parquet"))
    umekomi(f"{search} --in docs.csv -o found.csv")
    assert "'=1+1" in list(pd.read_csv("found.csv")["text"])


def test_one_query_is_reranked(umekomi, client):
    umekomi("encode docs.csv --prompt-name document --normalize -o docs.parquet")
    cosines = client.encode(DOCUMENTS, prompt="文章: ", normalize=True) @ client.encode("猫", normalize=True)
    candidates = [DOCUMENTS[at] for at in np.argsort(-cosines)[:8]]
    search = "search --query 猫 --in docs.parquet --rerank rank --candidates 8 --top 3"
    found, expected = printed(umekomi(f"{search} --texts docs.csv")), client.rerank("猫", candidates, 3, model="rank")
    assert list(found["text"]) == [one.text for one in expected]
    assert_same(found["score"], [one.score for one in expected])
    assert "--texts" in umekomi(search, code=1).stderr
    pd.DataFrame({"text": DOCUMENTS[::-1]}).to_csv("other.csv", index=False)
    assert "is not the text that docs.parquet was made from" in umekomi(f"{search} --texts other.csv", code=1).stderr


def test_vectors_that_are_stale_or_damaged_are_refused(umekomi, tmp_path):
    (tmp_path / "in.txt").write_text("猫\n犬\n雨\n")
    umekomi("encode in.txt --input-type document -o in.parquet")
    search, table = "search --query 猫 --top 1 --in", pyarrow.parquet.read_table("in.parquet")
    for content, message in [("猫\n犬\n雨\n雪\n", "has 4 rows, and in.parquet 3"), ("猫\n犬\n雪\n", "row 3 of in.txt")]:
        (tmp_path / "in.txt").write_text(content)
        assert message in umekomi(f"{search} in.parquet --texts in.txt", code=1).stderr
    assert "has no ids" in umekomi("duplicates in.parquet --id-column key", code=1).stderr
    broken = pyarrow.array([[0.5] * 64, [np.nan] * 64, [0.5] * 64], table["vector"].type)
    for damaged, message in [(table[:0], "no rows"), (table.set_column(1, "vector", broken), "row 2 has a vector")]:
        pyarrow.parquet.write_table(damaged, "bad.parquet")
        for command in (f"{search} bad.parquet", "duplicates bad.parquet"):
            assert message in umekomi(command, code=1).stderr


def test_the_flags_for_reading_a_file_are_the_corpuss(umekomi, tmp_path):
    (tmp_path / "in.csv").write_bytes("猫\n犬\n".encode("cp932"))
    (tmp_path / "q.csv").write_text("query\n猫\n")
    found = printed(umekomi("search q.csv --in in.csv --no-header --encoding cp932 --column 1"))
    assert list(found["row"]) == [2, 2] and set(found["text"]) == {"猫", "犬"}


def test_other_vectors_are_neither_searched_nor_reused(umekomi):
    umekomi("encode docs.csv -o other-model.parquet --model rank")
    umekomi("encode docs.csv -o other-layer.parquet --prompt-name document --pooling-layer 0")
    for command in ("search --query 猫 --in", "encode docs.csv --prompt-name document --reuse"):
        assert "with the fingerprint" in umekomi(command, "other-model.parquet", code=1).stderr
        assert "--pooling-layer was 0, and is now not given" in umekomi(command, "other-layer.parquet", code=1).stderr
    umekomi("encode docs.csv -o as-queries.parquet")
    assert "--input-type document" in umekomi("search --query 猫 --in as-queries.parquet", code=1).stderr
    assert len(printed(umekomi("search --query 猫 --in as-queries.parquet --document-prompt", "クエリ: "))) == 10


def test_a_file_from_before_the_record_opens_and_counts_as_having_none(umekomi, client):
    vectors = pyarrow.FixedSizeListArray.from_arrays(np.ones(128, np.float32), 64)
    pyarrow.parquet.write_table(pyarrow.table({"row": [2, 3], "vector": vectors}), "old.parquet")
    done = umekomi("encode docs.csv --reuse old.parquet")
    assert "has no record" in done.stderr
    assert_same(list(printed(done)["vector"]), client.encode(DOCUMENTS))
    assert "has no record" in umekomi("search --query 猫 --in old.parquet", code=1).stderr
    assert printed(umekomi("duplicates old.parquet")).values.tolist() == [[2, 3, 1]]


@pytest.mark.parametrize("command", ["encode", "encode --pooling-strategy NONE", "encode-chunks --chunk-tokens 20"])
def test_reuse_sends_only_what_changed_and_gives_a_fresh_runs_file(umekomi, client, tmp_path, command):
    texts = distinct(300)
    (tmp_path / "in.txt").write_text("\n".join(texts))
    umekomi(f"{command} in.txt -o out.parquet")
    texts = ["新しい文", *texts[200:], "猫", *texts[:150], texts[0], "犬"]
    (tmp_path / "in.txt").write_text("\n".join(texts))
    before = client.status()["totals"]["texts"]
    umekomi(f"{command} in.txt -o out.parquet --reuse out.parquet --overwrite")
    assert client.status()["totals"]["texts"] - before == 3
    umekomi(f"{command} in.txt -o fresh.parquet")
    reused, fresh = map(pyarrow.parquet.read_table, ("out.parquet", "fresh.parquet"))
    name = "vectors" if "chunks" in command else "vector"
    assert reused.schema.equals(fresh.schema, check_metadata=True)
    assert reused.drop_columns(name).equals(fresh.drop_columns(name))
    assert_same(reused[name].to_pylist(), fresh[name].to_pylist())
    assert json.loads(reused.schema.metadata[b"umekomi"])["fingerprint"] == client.status()["fingerprint"]
    assert (
        reused["text_hash"][-1].as_py().to_bytes(8, "little", signed=True) == hashlib.sha256("犬".encode()).digest()[:8]
    )


def test_duplicates_gives_pairs_or_groups(umekomi, client, tmp_path):
    texts = [*SENTENCES[:4], SENTENCES[1], SENTENCES[0] + "。", SENTENCES[1]]
    pd.DataFrame({"key": list("abcdefg"), "text": texts}).to_csv("in.csv", index=False)
    cosines = client.similarity(texts)
    threshold = cosines[0, 5] - 1e-4
    expected = [
        [first + 2, "abcdefg"[first], second + 2, "abcdefg"[second], pytest.approx(cosines[first, second], abs=1e-5)]
        for first, second in np.argwhere(np.triu(cosines >= threshold, 1))
    ]
    assert len(expected) == 4
    umekomi("encode in.csv --id-column key -o in.parquet")
    for source in ("in.csv --id-column key", "in.parquet"):
        found = printed(umekomi(f"duplicates {source} --threshold {threshold}"))
        assert list(found) == ["row", "id", "other_row", "other_id", "similarity"] and found.values.tolist() == expected
        groups = printed(umekomi(f"duplicates {source} --threshold {threshold} --groups"))
        assert list(groups["group"]) == [2, 3, 4, 5, 3, 2, 3]
    for name, read in [("none.csv", pd.read_csv), ("none.parquet", pd.read_parquet)]:
        umekomi(f"duplicates docs.csv --threshold 1 -o {name}")
        assert read(name).empty and list(read(name)) == ["row", "other_row", "similarity"]


def results(done):
    return json.loads(done.stdout)["results"]


def test_evaluate_sweeps_the_layers_and_compares_models_on_pairs(umekomi, client):
    firsts, seconds, scores = distinct(60)[:30], distinct(60)[30:], np.random.default_rng(0).integers(11, size=30) / 2
    pd.DataFrame({"sentence1": firsts, "sentence2": seconds, "label": scores}).to_csv("pairs.csv", index=False)
    with open("pairs.csv", "a") as file:
        file.write(f"合計,,{scores.sum()}\n")
    swept = results(umekomi("evaluate pairs.csv --sweep --json"))
    assert len(swept) == 1 + 4 * 4
    for row in swept:
        options = (
            {} if row["layer"] == "default" else {"pooling_layer": row["layer"], "pooling_strategy": row["strategy"]}
        )
        expected = spearmanr(client.similarity(firsts, seconds, **options).diagonal(), scores).statistic
        assert row["Spearman"]["low"] < row["Spearman"]["value"] == pytest.approx(expected, abs=0.005)
    values = [one.value for one in client.classify(list(zip(firsts, seconds)), model="rank")]
    table = umekomi(f"evaluate pairs.csv --model {EMBED} --model rank").stdout
    assert f"rank        {spearmanr(values, scores).statistic:.3f} (" in table
    assert f"{EMBED}  {swept[0]['Spearman']['value']:.3f} (" in table


def test_evaluate_scores_retrieval_with_and_without_reranking(umekomi, client):
    random, queries = np.random.default_rng(0), distinct(20, seed=1)
    is_relevant = random.random((20, len(DOCUMENTS))) < 0.1
    is_relevant[range(20), range(20)] = True
    rows = [(queries[query], DOCUMENTS[at]) for query, at in np.argwhere(is_relevant)]
    pd.DataFrame(rows, columns=["質問", "context"]).to_csv("qa.csv", index=False)
    by_rank = [[one.score for one in sorted(client.rerank(query, DOCUMENTS, model="rank"))] for query in queries]
    found = results(umekomi("evaluate qa.csv --in docs.csv --rerank rank --top 5 --json"))
    for row, scores in zip(found, [best_chunks(client, queries, DOCUMENTS)[0], np.array(by_rank)], strict=True):
        hits = np.take_along_axis(is_relevant, np.argsort(-scores)[:, :5], 1)
        expected = {
            "recall@1": np.mean(hits[:, 0] / is_relevant.sum(1)),
            "recall@5": np.mean(hits.sum(1) / is_relevant.sum(1)),
            "MRR@5": np.mean([1 / (1 + own.argmax()) if own.any() else 0 for own in hits]),
            "nDCG@5": metrics.ndcg_score(is_relevant, scores, k=5),
        }
        assert {name: row[name]["value"] for name in expected} == pytest.approx(expected)


def test_evaluate_scores_a_classifier(umekomi, client):
    names = ["良い", "<b>普通</b>", "悪い"]
    texts, true = distinct(50), [names[at] for at in np.random.default_rng(0).integers(3, size=50)]
    pd.DataFrame({"text": texts, "ラベル": true}).to_csv("labels.csv", index=False)
    predicted = [one.label for one in client.classify(texts, model="label")]
    found = json.loads(umekomi("evaluate labels.csv --model label --json").stdout)
    assert found["results"][0]["accuracy"]["value"] == pytest.approx(metrics.accuracy_score(true, predicted))
    assert found["results"][0]["macro-F1"]["value"] == pytest.approx(metrics.f1_score(true, predicted, average="macro"))
    assert found["confusion"]["label"]["counts"] == metrics.confusion_matrix(true, predicted, labels=names).tolist()
    assert "need a classifier" in umekomi("evaluate labels.csv", code=1).stderr
    assert "--document-column" in umekomi("evaluate docs.csv", code=1).stderr
