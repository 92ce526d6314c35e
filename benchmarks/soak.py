"""64 clients and over 1,000,000 texts, through 100 kills and 100 reloads that swap a model. Every row is checked."""

import base64
import contextlib
import random
import shutil
import statistics
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil

from benchmarks import workloads
from benchmarks.measuring import megabytes
from umekomi import ModelChangedError, methods
from umekomi_server import Embedder, Server

CLIENTS, TEXTS, KILLS, RELOADS, MOST_SECONDS = 64, 1_000_000, 100, 100, 3600
OPTIONS = [{}, {"pooling_strategy": "REDUCE_MEAN_MAX"}, {"normalize": True, "special_tokens": False}]


class Soak:
    """One model stays as it is. Another is swapped between two versions, whose rows differ."""

    def __init__(self):
        long = workloads.texts("long")
        self.texts = [*workloads.texts("short")[:10_000], *long[:100], "".join(long[:30])]
        self.segmenter = "jumanpp" if shutil.which("jumanpp") else "auto"
        self.versions, self.expected = [workloads.model("tiny"), workloads.model("other-tiny")], {}
        for version in self.versions:
            with Embedder(version, precision="float32", segmenter=self.segmenter) as embedder:
                self.expected[embedder.fingerprint] = [embedder.encode(self.texts, **options) for options in OPTIONS]
        self.config, self.is_over = workloads.scratch() / "soak.toml", threading.Event()
        self.counts = [Counter() for _ in range(CLIENTS)]

    def total(self, name):
        return sum(counts[name] for counts in self.counts)

    def choose_version(self, number):
        self.config.write_text(
            f'http-port = 0\nprecision = "float32"\nsegmenter = "{self.segmenter}"\n'
            f'[models.steady]\nmodel = "{self.versions[0]}"\n[models.swapped]\nmodel = "{self.versions[number % 2]}"'
        )

    def use(self, server, number):
        """A quarter of the clients use HTTP, where any error ends the soak."""
        chooser, counts, model = np.random.default_rng(number), self.counts[number], ("steady", "swapped")[number % 2]
        client = server.client()
        with httpx.Client(base_url=server.http_url, timeout=600) as http:
            while not self.is_over.is_set():
                chosen = chooser.integers(len(self.texts), size=chooser.choice([1, 3, 40, 700]))
                texts, way = [self.texts[at] for at in chosen], chooser.integers(len(OPTIONS))
                if number % 8 < 2:
                    body = {"texts": texts, "model": model, "encoding_format": "base64", **OPTIONS[way]}
                    reply = http.post("/api/encode", json=body).raise_for_status().json()
                    got = np.stack([np.frombuffer(base64.b64decode(row), np.float32) for row in reply["vectors"]])
                    fingerprint = reply["fingerprint"]
                else:
                    try:
                        got = client.run(call := methods.encode(texts, model=model, **OPTIONS[way]))
                    except ModelChangedError:
                        assert model == "swapped"
                        client.close()
                        client = server.client()
                        continue
                    fingerprint = call.fingerprint
                is_right = np.abs(got - self.expected[fingerprint][way][chosen]).max(1) < 1e-4
                counts.update(texts=len(got), wrong=int(np.count_nonzero(~is_right)))
        client.close()


def kill_one(status, chooser):
    """A worker or a Juman++. A gateway is spared, since its open requests would be lost."""
    victims = [psutil.Process(worker["pid"]) for worker in status["workers"] if worker["model"] and worker["pid"]]
    chooser.choice([process for victim in victims for process in [victim, *victim.children()]]).kill()


def run(arguments):
    soak, chooser, done, memory = Soak(), random.Random(0), Counter(), []
    soak.choose_version(0)
    with Server(config=soak.config) as server, server.client() as keeper, ThreadPoolExecutor(CLIENTS) as pool:
        began, worker_count = time.monotonic(), len(keeper.status()["workers"])
        users = [pool.submit(soak.use, server, number) for number in range(CLIENTS)]

        def goes_on():
            return time.monotonic() < began + MOST_SECONDS and not any(user.done() for user in users)

        def is_settled():
            states = [worker["state"] for worker in keeper.status()["workers"]]
            return len(states) == worker_count and set(states) <= {"idle", "busy"}

        try:
            while goes_on() and (done["kills"] < KILLS or done["reloads"] < RELOADS or soak.total("texts") < TEXTS):
                with contextlib.suppress(psutil.NoSuchProcess):
                    kill_one(keeper.status(), chooser)
                    done["kills"] += 1
                soak.choose_version(done["reloads"] + 1)
                server.reload()
                done["reloads"] += 1
                if done["reloads"] % 10 == 0:
                    while goes_on() and not is_settled():
                        time.sleep(0.1)
                    time.sleep(1)  # for the processes that have just been ended to exit
                    memory.append(megabytes(server.pid))
                    print(f"{done['reloads']} reloads, {soak.total('texts'):,} texts, {memory[-1]:.0f} MiB", flush=True)
        finally:
            soak.is_over.set()
        for user in users:
            user.result()
    texts, wrong = soak.total("texts"), soak.total("wrong")
    warm, last = statistics.median(memory[:3]), statistics.median(memory[-3:])
    print(f"{texts:,} texts in {time.monotonic() - began:.0f} s, {wrong} rows wrong, through {dict(done)}")
    print(f"memory {warm:.0f} MiB after warm-up and {last:.0f} MiB at the end; segmenter {soak.segmenter}")
    if wrong or texts < TEXTS or done["kills"] < KILLS or done["reloads"] < RELOADS or last > 1.1 * warm:
        sys.exit("the soak test failed")
