"""The time to a first answer, and memory."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

from benchmarks import workloads
from benchmarks.measuring import megabytes
from umekomi_server.spec.files import ModelFiles

_IMPORT = "import time; began = time.perf_counter(); import umekomi; print(time.perf_counter() - began)"


@contextlib.contextmanager
def started(arguments, title):
    began = time.perf_counter()
    with workloads.server(arguments) as server, server.client() as client:
        client.encode("吾輩は猫である。")
        print(f"{title} to first answer: {time.perf_counter() - began:.1f} s")
        yield server, client


def run(arguments):
    workloads.server(arguments).close()  # so that the weights are on disk
    weights = sum(
        file.stat().st_size
        for file in Path(ModelFiles.find(workloads.model(arguments.model)).path).glob("*.safetensors")
    )
    with (
        mock.patch.dict(os.environ, NUMBA_CACHE_DIR=str(workloads.scratch() / "empty")),
        started(arguments, "first start"),
    ):
        pass
    with started(arguments, "start") as (server, client):
        for kind in ("short", "long"):
            client.encode(workloads.batches(kind, 3 * workloads.bulk_size(kind), 0)[0])
        for count in range(1, 100):  # Each size of batch leaves compiled code behind.
            client.encode(workloads.texts("short")[:count])
        print(
            f"all processes after bulk and mixed work: {megabytes(server.pid):,.0f} MiB; "
            f"float32 weights: {weights / 2**20:,.0f} MiB"
        )
    imports = [float(subprocess.check_output([sys.executable, "-c", _IMPORT])) for _ in range(5)]
    print(f"import umekomi: {statistics.median(imports):.2f} s")
