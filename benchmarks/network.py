"""A job between two network namespaces of its own, with the link cut for 10 s. Needs root, iproute2 and tcpdump."""

import contextlib
import os
import subprocess
import sys
import time

import numpy as np

from benchmarks import workloads
from umekomi_server import Embedder


def run(arguments):
    box, laptop, folder = f"umekomi-box-{os.getpid()}", f"umekomi-laptop-{os.getpid()}", workloads.scratch()
    texts, model = workloads.batches("short", 200_000, 0)[0], workloads.model("tiny")
    (folder / "texts.txt").write_text("\n".join(texts), "utf-8")
    with contextlib.ExitStack() as stack:

        def ip(words):
            subprocess.run(["ip", *words.split()], check=True)

        def start(namespace, *command, **more):
            process = subprocess.Popen(["ip", "netns", "exec", namespace, *command], text=True, **more)
            stack.callback(process.wait)
            stack.callback(process.terminate)
            return process

        for namespace in (box, laptop):
            ip(f"netns add {namespace}")
            stack.callback(ip, f"netns delete {namespace}")
        ip(f"-n {box} link add wire type veth peer name wire netns {laptop}")
        for number, namespace in enumerate((box, laptop), 1):
            ip(f"-n {namespace} address add 192.0.2.{number}/24 dev wire")
            ip(f"-n {namespace} link set wire up")
        server, where = [sys.executable, "-m", "umekomi_server"], ["--host", "192.0.2.1", "--key-file", folder / "key"]
        start(
            box, *server, "serve", "--model", model, "--precision", "float32", *where, stdout=subprocess.PIPE
        ).stdout.readline()
        address = subprocess.check_output([*server, "key", *where], text=True).strip()
        capture = start(
            box, "tcpdump", "-i", "wire", "-Z", "root", "-w", folder / "capture", "port 5550", stderr=subprocess.PIPE
        )
        capture.stderr.readline()
        client = [sys.executable, "-c", "from umekomi.cli.main import main; main()", "encode", folder / "texts.txt"]
        job, draft = (
            start(laptop, *client, "-o", folder / "out.npy", "--no-progress", "--server", address),
            folder / "out.npy.partial",
        )
        while job.poll() is None and not (draft.exists() and draft.stat().st_size > 2_000_000):
            time.sleep(0.05)
        ip(f"-n {laptop} link set wire down")
        time.sleep(10)
        was_running = job.poll() is None
        ip(f"-n {laptop} link set wire up")
        job.wait(300)
    with Embedder(model, precision="float32") as embedder:
        error = np.abs(np.load(folder / "out.npy") - embedder.encode(texts)).max()
    captured = (folder / "capture").read_bytes()
    seen = sum(text.encode() in captured for text in texts[:200])
    print(
        f"cut in mid-job: {was_running}; {len(texts):,} rows within {error:.0e}; "
        f"{seen} of 200 texts in {len(captured):,} bytes captured"
    )
    if not was_running or error > 1e-4 or seen:
        sys.exit("the network test failed")
