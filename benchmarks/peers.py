"""umekomi, client to client, beside its peers at their best batch sizes, and beside its matrix products alone."""

import base64
import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import numpy as np
import torch

from benchmarks import workloads
from benchmarks.measuring import compare, gpu, latency, rate, seconds
from umekomi_server.model.loading import has_bfloat16
from umekomi_server.source import Source


class SentenceTransformers:
    def __init__(self, model, backend, dtype, sizes, python=sys.executable, processes=1):
        script = Path(__file__).with_name("peer_process.py")
        command = [python, script, model, backend, dtype, str(int(processes > 1))]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        environment = os.environ | ({"TOKENIZERS_PARALLELISM": "false"} if processes > 1 else {})
        self.children = [subprocess.Popen(command, bufsize=1, env=environment, **pipes) for _ in range(processes)]
        self.sizes = sizes

    def wait_until_ready(self):
        return all(child.stdout.readline() for child in self.children)

    def seconds(self, texts, size):
        for at, child in enumerate(self.children):
            print(json.dumps([texts[at :: len(self.children)], size]), file=child.stdin)
        return max(float(child.stdout.readline()) for child in self.children)

    def latency(self, texts):
        return 1000 * self.seconds(texts, 0)

    def close(self):
        for child in self.children:
            child.kill()
            child.wait()


class Infinity:
    sizes = (32,)

    def __init__(self, model, command):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        flags = f"v2 --model-id {model} --host 127.0.0.1 --port {port} --engine torch --no-bettertransformer"
        environment = os.environ | {"INFINITY_ANONYMOUS_USAGE_STATS": "0", "DO_NOT_TRACK": "1"}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": workloads.scratch()}
        self.children = [subprocess.Popen([command, *flags.split()], env=environment, **quiet)]
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600)

    def wait_until_ready(self):
        while self.children[0].poll() is None:
            with contextlib.suppress(httpx.TransportError):
                return self.http.get("/health").is_success
            time.sleep(0.5)
        return False

    def encode(self, texts):
        for start in range(0, len(texts), 2048):
            reply = self.http.post(
                "/embeddings", json={"input": texts[start : start + 2048], "encoding_format": "base64"}
            )
            np.stack([np.frombuffer(base64.b64decode(row["embedding"]), np.float32) for row in reply.json()["data"]])

    def seconds(self, texts, _):
        return seconds(self.encode, texts)

    def latency(self, texts):
        return latency(self.encode)(texts)

    close = SentenceTransformers.close


def available(arguments, model):
    def peer(*settings, **more):
        return lambda: SentenceTransformers(model, *settings, **more)

    if arguments.model == "jumanpp":  # No peer can run it.
        return {}
    found = {"sentence-transformers, defaults": peer("torch", "float32", [32])}
    if gpu():
        found["sentence-transformers, float16"] = peer("torch", "float16", [256, 1024])
        found["sentence-transformers, float16, 12 processes"] = peer("torch", "float16", [128, 512], processes=12)
    else:
        if has_bfloat16() and arguments.precision != "float32":
            found["sentence-transformers, bfloat16"] = peer("torch", "bfloat16", [8, 32, 128])
        for backend in ("onnx", "openvino") if arguments.export_python else ():
            found[f"sentence-transformers, {backend}"] = peer(backend, "float32", [4, 16, 64], arguments.export_python)
    if arguments.infinity:
        found["Infinity"] = lambda: Infinity(model, arguments.infinity)
    return {name: start for name, start in found.items() if any(word in name for word in arguments.peer or [""])}


def matrix_products(model, client, precision):
    """The texts a second that the fast type's matrix products would allow if all else were free."""
    config = Source.find(model).config
    width, inner, depth = config["hidden_size"], config["intermediate_size"], config["num_hidden_layers"]
    if gpu():
        from umekomi_server.model.gpu_kernels import TritonOps

        ops, dtype, rows, wait = TritonOps(torch.device("cuda")), torch.float16, 16_384, torch.cuda.synchronize
    else:
        from umekomi_server.model.onednn import OneDnnOps

        dtype = torch.bfloat16 if has_bfloat16() and precision != "float32" else torch.float32
        ops, rows, wait = OneDnnOps(dtype), 1024, lambda: None
    shapes = [(3 * width, width), (width, width), (inner, width), (width, inner)]
    steps = [
        (ops.linear(torch.randn(shape) / 30, torch.zeros(shape[0])), torch.randn(rows, shape[1])) for shape in shapes
    ]
    steps = [(linear, x.to(ops.device, dtype)) for linear, x in steps]
    passes = 100 if gpu() else 4

    def forward():
        for linear, x in steps * depth * passes:
            linear(x)
        wait()

    def measure(texts):
        tokens = np.mean([len(result.ids) for result in client.tokenize(texts[:2000], overflow="truncate")])
        return rows * passes / seconds(forward) / tokens

    return measure


def at_best_size(peer, sample, share):
    peer.seconds(sample[: len(sample) // 4], peer.sizes[0])
    size = min(peer.sizes, key=lambda size: peer.seconds(sample, size)) if len(peer.sizes) > 1 else peer.sizes[0]
    return lambda texts: (len(texts) // share) / peer.seconds(texts[: len(texts) // share], size)


def run(arguments):
    model = workloads.model(arguments.model)
    with contextlib.ExitStack() as stack:
        peers = {
            name: stack.enter_context(contextlib.closing(start()))
            for name, start in available(arguments, model).items()
        }
        for name in [name for name, peer in peers.items() if not peer.wait_until_ready()]:
            print(f"{name} did not start")
            del peers[name]
        client = stack.enter_context(stack.enter_context(workloads.server(arguments)).client())
        ours = f"umekomi, {client.status()['precision']}"
        limit = matrix_products(model, client, arguments.precision)
        for kind in ("short", "long"):
            batches = workloads.batches(kind, workloads.bulk_size(kind), arguments.rounds)
            measures = {ours: rate(lambda texts: client.encode(texts, overflow="truncate"))}
            for name, peer in peers.items():
                # Peers that are many times slower get a part of each batch.
                share = (
                    (2 if "processes" in name else 25) if gpu() else 2 if name.endswith(("Infinity", "defaults")) else 1
                )
                measures[name] = at_best_size(peer, batches[0][: len(batches[0]) // max(2, share)], share)
            medians = compare(f"{kind} texts", measures | {"matrix products alone": limit}, batches)
            if peers:
                print(f"  {medians[ours] / max(map(medians.get, peers)):.2f} times the fastest peer")
        singly = {name: peer.latency for name, peer in peers.items() if "processes" not in name}
        batches = workloads.batches("short", 200 if gpu() else 40, arguments.rounds)
        compare("one text", {ours: latency(client.encode), **singly}, batches, "ms")
