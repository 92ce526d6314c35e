"""A Ray job once it is running, beside the server on the same cores."""

import tempfile
from pathlib import Path

import pyarrow
import pyarrow.parquet

from benchmarks import workloads
from benchmarks.measuring import compare, rate
from umekomi_server.corpus import embed_corpus
from umekomi_server.corpus.local import connected


def run(arguments):
    def on_ray(texts):
        """From the first file written to the last."""
        folder = Path(tempfile.mkdtemp(dir=workloads.scratch()))
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), folder / "in.parquet")
        with connected(None):
            settings = {
                "model": workloads.model(arguments.model),
                "precision": arguments.precision,
                "pooling_layer": [-1],
            }
            embed_corpus(folder / "in.parquet", folder / "out", **settings)
        first, *rest = sorted((folder / "out").glob("*.parquet"), key=lambda file: file.stat().st_mtime)
        rows = sum(pyarrow.parquet.read_metadata(file).num_rows for file in rest)
        return rows / (rest[-1].stat().st_mtime - first.stat().st_mtime)

    with workloads.server(arguments) as server, server.client() as client:
        batches = workloads.batches(
            "short", round(6 * workloads.bulk_size("short") * arguments.scale), arguments.rounds
        )
        medians = compare("short texts", {"server": rate(client.encode), "Ray": on_ray}, batches)
    print(f"  {medians['Ray'] / medians['server']:.0%} of the server")
