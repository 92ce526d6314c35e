import contextlib
import csv
import hashlib
import json
import os
import subprocess

import numpy as np
import pandas as pd
import pytest

from support.corpus import SENTENCES, again, distinct
from support.processes import UMEKOMI, suspended, wait_for
from support.reference import assert_same

TEXTS = ["吾輩は猫である。", "", "バスが来た。"]


@pytest.fixture
def umekomi(server, tmp_path, monkeypatch):
    monkeypatch.setenv("UMEKOMI_SERVER", server.address)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_bytes(
        "id,text,other\n007,吾輩は猫である。,犬\n,,\nNA,,猫\n3,バスが来た。,犬\n".encode("cp932")
    )

    def run(command, code=0, input=None):
        done = subprocess.run([UMEKOMI, *command.split()], capture_output=True, input=input, encoding="utf-8")
        assert done.returncode == code, done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


def records(text):
    return list(map(json.loads, text.splitlines()))


def test_each_output_holds_the_vectors_with_row_numbers_and_ids(tiny, umekomi, tmp_path):
    said = umekomi("encode in.csv -o out.npy --pooling-layer -1 0 --pooling-strategy reduce_max").stderr
    assert_same(np.load("out.npy"), tiny.expected(TEXTS, [-1, 0], "REDUCE_MAX"))
    assert "3 rows written, 1 empty rows skipped, 1 empty texts kept" in said
    assert "row/s" in said
    assert said.startswith(
        "umekomi: in.csv: CP932, commas, header in row 1, --column 'text'; the first text is '吾輩は猫である。'"
    )
    umekomi("encode in.csv -o out.jsonl --id-column ID")
    umekomi("encode in.csv -o out.parquet --id-column ID")
    lines, table = pd.DataFrame(records((tmp_path / "out.jsonl").read_text())), pd.read_parquet("out.parquet")
    for frame in (lines, table):
        assert (list(frame["row"]), list(frame["id"])) == ([2, 4, 5], ["007", "NA", "3"])
        assert_same(list(frame["vector"]), tiny.expected(TEXTS))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.jsonl", "out.npy", "out.parquet"]


def test_token_vectors_and_tokenizations_go_to_parquet_too(tiny, umekomi):
    umekomi("encode in.csv -o tokens.parquet --pooling-strategy NONE")
    assert_same(
        [np.vstack(rows) for rows in pd.read_parquet("tokens.parquet")["vector"]], tiny.expected(TEXTS, strategy="NONE")
    )
    umekomi("tokenize - -o words.parquet", input="猫\n" * 200 + "鸚鵡")
    assert list(pd.read_parquet("words.parquet")["unknown"][200]) == ["鸚鵡"]


def test_standard_input_goes_to_standard_output(tiny, umekomi):
    assert_same(
        [row["vector"] for row in records(umekomi("encode -", input="\n".join(SENTENCES)).stdout)],
        tiny.expected(SENTENCES),
    )
    (row,) = records(umekomi("tokenize -", input="猫が来た").stdout)
    assert (row["words"], row["morphemes"][2]["lemma"]) == (["猫", "が", "来", "た"], "来る")


def test_similarity_of_all_rows_or_within_each(tiny, umekomi):
    texts, others = (rows / np.linalg.norm(rows, axis=1)[:, None] for rows in map(tiny.expected, (TEXTS, "犬猫犬")))
    assert_same([row["similarities"] for row in records(umekomi("similarity in.csv").stdout)], texts @ texts.T)
    within = records(umekomi("similarity in.csv --pair-column other").stdout)
    assert_same([row["similarity"] for row in within], (texts * others).sum(1))


def test_nothing_is_overwritten_unasked_and_errors_name_the_row(umekomi, tmp_path):
    (tmp_path / "out.npy").write_text("precious")
    assert "--overwrite" in umekomi("encode in.csv -o out.npy", code=1).stderr
    said = umekomi("encode - -o out.npy --overwrite --overflow error", 1, "猫\n\n" * 200 + "犬 " * 99).stderr
    assert "standard input: row 401 has 101 tokens" in said
    assert "row 401 has 101 tokens" in umekomi("similarity - --overflow error", 1, "猫\n\n" * 200 + "犬 " * 99).stderr
    assert (tmp_path / "out.npy").read_text() == "precious"
    assert "no ids" in umekomi("encode in.csv -o ids.npy --id-column id", code=1).stderr
    assert "no classification head" in umekomi("classify in.csv", code=1).stderr
    assert "has no texts" in umekomi("encode -", 1, "\n").stderr


@pytest.mark.parametrize("output", ["out.npy", "out.jsonl", "out.parquet"])
def test_a_killed_job_goes_on_where_it_stopped_unless_something_changed(tiny, umekomi, tmp_path, output):
    texts = again(distinct(700), 90)  # enough that, on a busy machine, the job isn't over before it is interrupted
    (tmp_path / "in.txt").write_text("\n".join(texts), "utf-8")
    command, draft = f"encode in.txt -o {output} --pooling-layer 0 --dimensions 8", tmp_path / f"{output}.partial"

    def interrupt(how, flags=""):
        size = draft.stat().st_size if draft.exists() and not flags else 0
        words = ["nice", "-n", "5", UMEKOMI, *f"{command} {flags}".split()]
        with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as job:
            wait_for(lambda: draft.exists() and draft.stat().st_size > size + 50_000)
            getattr(job, how)()
            assert not (tmp_path / output).exists()
            return job.stderr.read()

    interrupt("terminate", "--normalize")
    assert "starting over" in interrupt("terminate")
    assert "going on after" in interrupt("kill")
    assert "going on after" in umekomi(command).stderr
    if output == "out.npy":
        vectors = np.load(output)
    else:
        frame = pd.read_parquet(output) if output == "out.parquet" else pd.read_json(output, lines=True)
        vectors = list(frame["vector"])
        assert list(frame["row"]) == list(range(1, len(texts) + 1))
    assert_same(vectors, [tiny.expected(texts[:700], [0])[:, :8]] * 90)


def test_status_shows_workers_queues_rates_and_the_bottleneck(umekomi, server):
    shown = umekomi("status").stdout
    assert all(word in shown for word in ("healthy", "texts/s", "p99", "queues", "bottleneck", "restarts", "tokenizer"))
    assert json.loads(umekomi("status --json").stdout)["pid"] == server.pid


def test_spans_count_in_the_line_with_its_white_space(umekomi):
    (row,) = records(umekomi("tokenize -", input="　 猫が \n").stdout)
    assert (row["words"], row["spans"]) == (["猫", "が"], [[2, 3], [3, 4]])


@contextlib.contextmanager
def started(command):
    with subprocess.Popen([UMEKOMI, *command.split()], stderr=subprocess.PIPE, text=True) as job:
        try:
            yield job
        finally:
            job.kill()


@pytest.fixture
def long_job(tiny, umekomi, tmp_path):
    """Its command, less the output, and its vectors."""
    (tmp_path / "in.txt").write_text("\n".join(again(distinct(700), 30)), "utf-8")
    return "encode in.txt --no-progress --pooling-layer 0", [tiny.expected(distinct(700), [0])] * 30


def test_a_job_writes_the_rows_that_it_began_with_though_its_input_is_saved_again(long_job, tmp_path):
    command, expected = long_job
    with started(f"{command} -o out.npy") as job:
        wait_for((tmp_path / "out.npy.partial").exists)
        (tmp_path / "in.txt").write_text("犬\n" * 100, "utf-8")
        assert not (tmp_path / "out.npy").exists()
        assert "21,000 rows written" in job.stderr.read()
    assert_same(np.load("out.npy"), expected)


def test_a_job_that_is_still_reading_leaves_an_output_that_another_has_finished(tiny, umekomi):
    os.mkfifo("slow.txt")
    with started("encode slow.txt -o out.npy") as job:
        with open("slow.txt", "w", encoding="utf-8") as pipe:  # This waits until the job has begun to read.
            umekomi("encode in.csv -o out.npy")
            pipe.write("犬\n")
        assert "out.npy exists; pass --overwrite" in job.stderr.read()
    assert_same(np.load("out.npy"), tiny.expected(TEXTS))


def test_a_file_that_appears_during_a_job_is_kept_and_so_is_the_work(long_job, umekomi, tmp_path):
    command, expected = long_job
    with started(f"{command} -o out.npy") as job:
        wait_for((tmp_path / "out.npy.partial").exists)
        (tmp_path / "out.npy").write_text("precious")
        assert "out.npy appeared during the job" in job.stderr.read()
    assert (tmp_path / "out.npy").read_text() == "precious"
    assert "going on after 21,000 rows" in umekomi(f"{command} -o out.npy --overwrite").stderr
    assert_same(np.load("out.npy"), expected)


def test_a_second_job_is_refused_while_the_first_writes_its_parquet_copy(long_job, umekomi, tmp_path):
    command, expected = long_job
    copy = tmp_path / "out.parquet.partial.whole"
    with started(f"{command} -o out.parquet") as job:
        while not copy.exists():  # No pause between looks, as the copy is there only briefly.
            assert job.poll() is None
        with suspended(job.pid):
            assert "another run is writing" in umekomi("encode in.csv -o out.parquet --overwrite", code=1).stderr
        assert job.wait() == 0
    assert_same(list(pd.read_parquet("out.parquet")["vector"]), expected)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "in.txt", "out.parquet"]


def test_a_partial_file_of_the_first_release_is_gone_on_from(tiny, umekomi, client, tmp_path):
    rows = '[[2, ["\\u543e\\u8f29\\u306f\\u732b\\u3067\\u3042\\u308b\\u3002"]], [4, [""]], '
    rows += '[5, ["\\u30d0\\u30b9\\u304c\\u6765\\u305f\\u3002"]]]'
    request = (
        "('encode', Options(method='encode', pooling_layer=None, pooling_strategy=None, layer_weights=None, "
        "special_tokens=True, normalize=None, dimensions=None, dtype='float32', overflow='window', prompt=None, "
        "prompt_name=None, is_tokenized=False, negatives=0, top=10, measure='cosine'), "
        f"[('--pair-column', None), ('--id-column', None)], '{client.status()['fingerprint']}')"
    )
    job = hashlib.sha256((rows + request).encode()).hexdigest()
    (tmp_path / "out.npy.partial").write_bytes(bytes(128) + np.ones(64, "<f4").tobytes())
    (tmp_path / "out.npy.partial.json").write_text(
        json.dumps({"job": job, "rows": 1, "bytes": 384, "shape": ["<f4", [64]]})
    )
    assert "going on after 1 rows" in umekomi("encode in.csv -o out.npy").stderr
    assert_same(np.load("out.npy"), [np.ones(64), *tiny.expected(TEXTS[1:])])


def csv_rows(name):
    with open(name, encoding="utf-8", newline="") as file:
        assert file.read(1) == "\ufeff"
        return list(csv.DictReader(file))


def test_csv_has_a_value_in_each_cell_and_nothing_that_runs_as_a_formula(tiny, umekomi, tmp_path):
    formulas = ["=1+1", "+81", "-1+A1", "@SUM(A1)", "＝Ａ１", '=HYPERLINK("x","y")']
    plain = ["-1", "007", "甲,乙\n=丙", "a;=1"]
    (tmp_path / "in.json").write_text(json.dumps([{"id": id, "text": "猫が来た"} for id in (formulas + plain) * 20]))
    umekomi("tokenize in.json --id-column id -o words.csv")
    rows = csv_rows("words.csv")
    assert [row["id"] for row in rows] == ([f"'{id}" for id in formulas] + plain) * 20
    assert (rows[0]["words"], rows[0]["morphemes.lemma"]) == ('["猫","が","来","た"]', '["猫","が","来る","た"]')
    umekomi("similarity in.csv -o all.csv")
    units = tiny.expected(TEXTS) / np.linalg.norm(tiny.expected(TEXTS), axis=1)[:, None]
    table = pd.read_csv("all.csv", index_col="row")
    assert list(table) == ["similarities.2", "similarities.4", "similarities.5"]
    assert_same(table.to_numpy(), units @ units.T)
    assert "for results other than vectors, .csv" in umekomi("encode in.csv -o vectors.csv", code=1).stderr
    assert "row 1 gives a cell of" in umekomi("tokenize - -o long.csv", 1, "猫が来た。" * 1000).stderr
    assert not list(tmp_path.glob("long.csv*"))


@pytest.mark.parametrize(
    ("flags", "layers"),
    [
        ("--pooling-layer -1 in.csv", [-1]),
        ("--pooling-l 0 -1 in.csv --no-progress", [0, -1]),
        ("--pooling-layer 1 0 --layer-weights 0 1.0 in.csv", [0]),
        ("--pooling-layer 1 -- in.csv", [1]),
    ],
)
def test_the_file_may_follow_a_list_of_numbers(tiny, umekomi, flags, layers):
    assert_same([row["vector"] for row in records(umekomi(f"encode {flags}").stdout)], tiny.expected(TEXTS, layers))
