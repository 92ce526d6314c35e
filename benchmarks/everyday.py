"""search, duplicates and --reuse by the command line, with their start and their peak memory; and repeated texts."""

import os
import subprocess
import sys
import time

import numpy as np
import pyarrow
import pyarrow.parquet

from benchmarks import workloads
from benchmarks.measuring import compare, rate, seconds
from umekomi import methods
from umekomi.files.record import Record, text_hashes
from umekomi_server import Server
from umekomi_shared.options import Options


def command(title, server, *words):
    program = [sys.executable, "-c", "from umekomi.cli.main import main; main()", *words, "--server", server.address]
    began = time.perf_counter()
    with subprocess.Popen([*program, "--overwrite"], cwd=workloads.scratch(), stderr=subprocess.PIPE) as child:
        said = child.stderr.read().decode().splitlines()[-1]
        _, status, usage = os.wait4(child.pid, 0)
    took = time.perf_counter() - began
    assert status == 0, said
    print(f"{title}: {took:.1f} s, {usage.ru_maxrss / 1024:,.0f} MiB ({said})")
    return took


def write_vectors(name, count, record, are_equal=False):
    """Random vectors, of which one in a hundred nearly repeats the one before it."""
    random, writer = np.random.default_rng(0), None
    for start in range(0, count, 2000):
        rows = np.arange(start, start + 2000) + 1
        vectors = np.ones((2000, 384), np.float32) if are_equal else random.standard_normal((2000, 384), np.float32)
        vectors[1::100] = vectors[::100] + (0 if are_equal else 0.1) * vectors[1::100]
        column = pyarrow.FixedSizeListArray.from_arrays(vectors.ravel(), 384)
        hashes = text_hashes(["同じ"] * 2000 if are_equal else map(str, rows))
        table = pyarrow.table({"row": rows, "vector": column, "text_hash": hashes}, metadata=record.metadata)
        writer = writer or pyarrow.parquet.ParquetWriter(workloads.scratch() / name, table.schema, use_dictionary=False)
        writer.write_table(table)
    writer.close()


def run(arguments):
    texts, folder = workloads.texts("short"), workloads.scratch()
    with Server() as server, server.client() as client:
        record = Record("default", client.status()["fingerprint"], Options())
        write_vectors("some.parquet", 100_000, record)
        command("duplicates, 100,000 rows", server, "duplicates", "some.parquet", "-o", "out.parquet")
        write_vectors("all.parquet", 1_000_000, record, are_equal=True)
        command("groups, 1,000,000 equal rows", server, "duplicates", "all.parquet", "--groups", "-o", "out.parquet")
        write_vectors("all.parquet", 1_000_000, record)
        (folder / "queries.txt").write_text("\n".join(texts[:1000]), "utf-8")
        for title, words in [("1,000 queries", ["queries.txt"]), ("one query", ["--query", "猫"])]:
            command(
                f"search, {title} in 1,000,000 rows", server, "search", *words, "--in", "all.parquet", "-o", "out.csv"
            )

        (folder / "in.txt").write_text("\n".join(texts), "utf-8")
        first = command(f"encode, {len(texts):,} rows", server, "encode", "in.txt", "-o", "old.parquet")
        changed = [text + "追記。" * (at % 100 == 0) for at, text in enumerate(texts)]
        (folder / "in.txt").write_text("\n".join(changed), "utf-8")
        again = command(
            "the same with 1% changed", server, "encode", "in.txt", "-o", "new.parquet", "--reuse", "old.parquet"
        )
        reused = np.stack(pyarrow.parquet.read_table(folder / "new.parquet")["vector"][:2000].to_numpy())
        difference = np.abs(reused - client.encode(changed[:2000])).max()
        print(f"  {again / first:.1%} of the time; 2,000 rows differ from a fresh run's by at most {difference:.1g}")
        print(f"2,000 copies of a sentence: {1000 * seconds(client.encode, texts[:1] * 2000):.0f} ms")

    with workloads.server(arguments, "tiny") as server, server.client() as client:

        def without_the_check(texts):
            return np.concatenate([answer.array for answer in client._answers(methods.encode(texts))])

        ways = {"with no check for repeats": without_the_check, "encode": client.encode}
        ways["stream"] = lambda texts: np.concatenate(list(client.chunk_results(methods.stream(texts))))
        batches = workloads.batches("short", 20_000, 3 * arguments.rounds)
        compare("distinct texts, tiny model", {name: rate(way) for name, way in ways.items()}, batches)
