"""A corpus job on a Ray cluster of two nodes, both on this machine."""

import contextlib
import gzip
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import psutil
import pytest
import ray
from ray.cluster_utils import Cluster

from support.corpus import LONG, distinct
from support.processes import STAND_IN, UMEKOMI, UMEKOMI_SERVER, wait_for
from support.reference import assert_same
from umekomi import InputError, ModelChangedError
from umekomi.files.layout import Layout
from umekomi_server.corpus import embed_corpus
from umekomi_server.corpus.local import kept_private
from umekomi_server.corpus.output import OutputFolder
from umekomi_server.corpus.reading import Corpus

TEXTS = [*distinct(700), LONG * 20, "猫\u2028犬"]


@pytest.fixture(scope="module")
def cluster():
    """With $CUT as its flags, the stand-in for Juman++ cuts otherwise on each node."""
    with kept_private(), pytest.MonkeyPatch.context() as patch:
        cluster = Cluster()
        for flags in ("", "--other-model"):
            patch.setenv("CUT", flags)
            cluster.add_node(num_cpus=2, include_dashboard=False)
        ray.init(cluster.address, log_to_driver=False)
        yield cluster
        ray.shutdown()
        cluster.shutdown()


def descendants(word):
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] * (word in " ".join(process.cmdline()))
    return found


def test_the_output_is_the_servers_with_each_id_once_though_actors_are_killed(tiny, client, cluster, tmp_path):
    count = 80 * len(TEXTS)
    (tmp_path / "in").mkdir()
    for part in range(8):
        ids = range(part, count, 8)
        pd.DataFrame({"id": ids, "text": [TEXTS[id % len(TEXTS)] for id in ids]}).to_parquet(
            tmp_path / f"in/{part}.parquet"
        )
    with ThreadPoolExecutor() as pool:
        job = pool.submit(embed_corpus, tmp_path / "in", tmp_path / "out", model=tiny.folder, precision="float32")
        wait_for(lambda: list(tmp_path.glob("out/*.parquet")) or job.done(), 200)
        assert not job.done(), job.result()
        for stage in ("Embed", "Tokenize"):
            descendants(f"MapWorker(MapBatches({stage}))")[0].kill()
        assert job.result() == client.status()["fingerprint"]
    table = pd.read_parquet(tmp_path / "out").sort_values("id")
    assert list(table["id"]) == list(range(count))
    assert_same(list(table["vector"]), [client.encode(TEXTS)] * 80)
    assert not descendants("dashboard/dashboard.py") + descendants("UsageCollection")


def test_a_killed_job_goes_on_where_it_stopped_and_its_output_can_be_searched(tiny, server, client, cluster, tmp_path):
    """Its ids and its texts repeat, so only the rows' positions tell what is left."""
    rows = pd.DataFrame({"id": np.arange(30_000) % 700, "text": [TEXTS[at % 700] for at in range(30_000)]})
    rows.to_parquet(tmp_path / "in.parquet", row_group_size=7000)
    command = [UMEKOMI_SERVER, "corpus", "in.parquet", "--output", "out", "--address", cluster.address]
    with subprocess.Popen([*command, "--model", tiny.folder, "--precision", "float32"], cwd=tmp_path) as job:
        wait_for(lambda: list(tmp_path.glob("out/*.parquet")) or job.poll() is not None, 200)
        job.kill()
    wait_for(lambda: not descendants("MapBatches"))
    before = {file: file.stat().st_mtime_ns for file in tmp_path.glob("out/*.parquet")}
    assert 0 < len(pd.read_parquet(tmp_path / "out")) < len(rows)

    def run(**settings):
        return embed_corpus(
            tmp_path / "in.parquet", tmp_path / "out", model=tiny.folder, precision="float32", **settings
        )

    with pytest.raises(InputError, match="stopped job whose input or options were not these"):
        run(options={"normalize": True})
    with pytest.raises(ModelChangedError, match="stopped job's vectors with the fingerprint"):
        run(max_seq_len=32)
    run()
    assert before.items() < {file: file.stat().st_mtime_ns for file in tmp_path.glob("out/*.parquet")}.items()
    assert [file.name for file in tmp_path.glob("out/_*")] == ["_SUCCESS"]
    table = pd.read_parquet(tmp_path / "out")
    assert list(table["id"]) == list(rows["id"])
    assert_same(list(table["vector"]), client.encode(rows["text"]))
    search = [
        UMEKOMI,
        "search",
        "--query",
        TEXTS[5],
        "--in",
        tmp_path / "out",
        "--top",
        "1",
        "--server",
        server.address,
    ]
    assert json.loads(subprocess.check_output(search))["match_id"] == 5


def test_a_job_that_was_stopped_in_its_first_write_can_start_again(tmp_path):
    (tmp_path / "_WRITING-0").touch()
    with (folder := OutputFolder(str(tmp_path))).claimed("job"):
        assert folder.begin("job", "fingerprint").size == 0


def test_json_lines_keep_their_ids_as_text(tiny, client, cluster, tmp_path):
    ids = ["007", "2024-01-01", "NA"]
    lines = [json.dumps({"key": id, "本文": text}, ensure_ascii=False) for id, text in zip(ids, TEXTS[-3:])]
    (tmp_path / "in.jsonl").write_text("\r\n".join(lines), "utf-8-sig")
    settings = {"model": tiny.folder, "precision": "float32", "id_column": "key", "options": {"pooling_layer": 0}}
    with pytest.raises(InputError, match="with --column, choose one of 'key', '本文'"):
        embed_corpus(tmp_path / "in.jsonl", tmp_path / "out", **settings)
    embed_corpus(tmp_path / "in.jsonl", tmp_path / "out", column="本文", **settings)
    table = pd.read_parquet(tmp_path / "out").sort_values("key")
    assert list(table["key"]) == ids
    assert_same(list(table["vector"]), client.encode(TEXTS[-3:], pooling_layer=0))
    with pytest.raises(InputError, match="not empty"):
        embed_corpus(tmp_path / "in.jsonl", tmp_path / "out", column="本文", **settings)


@pytest.mark.parametrize("suffix", ["csv.gz", "json"])
def test_a_corpus_is_read_as_the_command_line_reads_files(tiny, cluster, tmp_path, capsys, suffix):
    (tmp_path / "in/.hidden").mkdir(parents=True)
    (tmp_path / "in/.hidden/notes.txt").write_text("no part of it")
    (tmp_path / f"in/0.{suffix}").write_bytes(b"")
    texts = {"007": "吾輩は猫である。", "008": "名前はまだ無い。"}
    for (id, text), encoding in zip(texts.items(), ("cp932", "iso2022_jp")):
        content = json.dumps([{"id": id, "text": text}], ensure_ascii=False).encode(encoding)
        if suffix == "csv.gz":
            content = gzip.compress(f"レビュー,\r\nid,text\r\n{id},{text}\r\n".encode(encoding))
        (tmp_path / f"in/{id}.{suffix}").write_bytes(content)
    embed_corpus(tmp_path / "in", tmp_path / "out", model=tiny.folder, precision="float32")
    assert f"007.{suffix}: CP932" in capsys.readouterr().err
    table = pd.read_parquet(tmp_path / "out").sort_values("id")
    assert list(table["id"]) == list(texts)
    assert_same(list(table["vector"]), tiny.expected(texts.values()))


def test_a_second_job_is_refused_and_a_changed_input_leaves_no_output(tiny, cluster, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(TEXTS), "utf-8")
    with ThreadPoolExecutor() as pool:
        job = pool.submit(embed_corpus, tmp_path / "in.txt", tmp_path / "out", model=tiny.folder)
        wait_for(lambda: list(tmp_path.glob("out/*")))
        with pytest.raises(InputError, match="another job is writing"):
            embed_corpus(tmp_path / "in.txt", tmp_path / "out", model=tiny.folder)
        (tmp_path / "in.txt").write_text("犬\n" * 100, "utf-8")
        with pytest.raises(InputError, match=r"in\.txt changed during the job"):
            job.result()
    assert not list(tmp_path.glob("out/*"))


def test_nodes_whose_fingerprints_differ_stop_the_job(tiny, cluster, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(TEXTS * 40), "utf-8")
    with pytest.raises(ModelChangedError, match="fingerprint differs"):
        embed_corpus(
            tmp_path / "in.txt",
            tmp_path / "out",
            model=tiny.folder,
            segmenter="jumanpp",
            jumanpp=f"sh -c '{STAND_IN} $CUT'",
        )
    assert not (tmp_path / "out/_SUCCESS").exists()


def test_with_no_address_the_command_starts_a_ray_of_its_own_on_loopback(tiny, tmp_path):
    (tmp_path / "in.txt").write_text("猫\n\n犬\n", "utf-8")
    command = [UMEKOMI_SERVER, "corpus", "in.txt", "--output", "out", "--model", tiny.folder, "--precision", "float32"]
    hosts = set()
    with subprocess.Popen(
        command, cwd=tmp_path, env=os.environ | {"RAY_ADDRESS": "", "UMEKOMI_POOLING_LAYER": "0"}
    ) as job:

        def look():
            with contextlib.suppress(psutil.Error):
                for process in psutil.Process(job.pid).children(recursive=True):
                    hosts.update(
                        end.ip for found in process.net_connections() for end in (found.laddr, found.raddr) if end
                    )
            return job.poll() is not None

        wait_for(look, 200)
    assert job.returncode == 0
    assert hosts
    assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    table = pd.read_parquet(tmp_path / "out").sort_values("line")
    assert list(table["line"]) == [1, 3]
    assert_same(list(table["vector"]), tiny.expected(["猫", "犬"], [0]))


def test_an_id_that_names_the_folders_of_partitioned_parquet_is_kept(tiny, cluster, tmp_path):
    pd.DataFrame({"text": TEXTS[:3], "id": list("abc")}).to_parquet(tmp_path / "in", partition_cols=["id"])
    embed_corpus(tmp_path / "in", tmp_path / "out", model=tiny.folder, precision="float32")
    table = pd.read_parquet(tmp_path / "out").sort_values("id")
    assert list(table["id"]) == list("abc")
    assert_same(list(table["vector"]), tiny.expected(TEXTS[:3]))


@pytest.mark.parametrize(("content", "kept"), [("猫\n犬\n", ["file", "line"]), ("id\ttext\n1\t猫\n", ["id"])])
def test_naming_the_default_column_does_not_make_plain_text_a_table(tmp_path, content, kept):
    (tmp_path / "in.txt").write_text(content, "utf-8")
    assert Corpus([str(tmp_path / "in.txt")], Layout(), "text", None).kept == kept
