"""Three models in one server, beside a server for each: the busy one's rate, memory, idle cost, and fair shares."""

import contextlib
import time

import numpy as np
import psutil

from benchmarks import workloads
from benchmarks.load import stream_for
from benchmarks.measuring import call_singly, compare, gpu, in_processes, latency, megabytes, rate
from umekomi_server import Server


def cpu_seconds(pids):
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


def run(arguments):
    models = {"first": arguments.model, "base": "mecab", "tiny": "tiny"}
    settings = {"pooling_layer": [-1], "precision": arguments.precision, "http_port": 0}
    with contextlib.ExitStack() as stack:
        together = stack.enter_context(
            Server([f"{name}={workloads.model(models[name])}" for name in models], **settings)
        )
        apart = [stack.enter_context(Server(workloads.model(model), **settings)) for model in models.values()]
        shared, *alone = [stack.enter_context(server.client()) for server in (together, *apart)]
        for name, own in zip(models, alone):
            shared.encode(workloads.texts("short")[:300], model=name), own.encode(workloads.texts("short")[:300])
        each = sum(megabytes(server.pid) for server in apart)
        print(f"memory: {megabytes(together.pid):,.0f} MiB in one server, and {each:,.0f} MiB in three")

        idle = [worker["pid"] for worker in shared.status()["workers"] if worker["model"] in ("base", "tiny")]
        before, began = cpu_seconds(idle), time.monotonic()
        encoders = {"beside two idle models": shared.encode, "in a server of its own": alone[0].encode}
        batches = workloads.batches("short", round(workloads.bulk_size("short") * arguments.scale), arguments.rounds)
        compare("bulk", {name: rate(encode) for name, encode in encoders.items()}, batches)
        batches = workloads.batches("short", 50, arguments.rounds)
        compare("one text", {name: latency(encode) for name, encode in encoders.items()}, batches, "ms")
        print(f"the idle models took {cpu_seconds(idle) - before:.2f} s of CPU in {time.monotonic() - began:.0f} s")

        def device_seconds():
            return np.array([model["totals"]["device_seconds"] for model in shared.models()[:2]])

        def run_each(*jobs):
            return in_processes(lambda barrier, target, *rest: target(barrier, together.address, *rest), jobs)

        before = device_seconds()
        run_each(*[(stream_for, 3 if gpu() else 15, {"model": name}) for name in ("first", "base")])
        first, second = (used := device_seconds() - before) / used.sum()
        print(f"bulk jobs on two models get {first:.0%} and {second:.0%} of the device's time")
        length, pause = (5, 0.01) if gpu() else (20, 0.13)
        one = (call_singly, workloads.texts("short"), length, pause)
        waits = 1000 * run_each((stream_for, length + 0.5, {"model": "base"}), one)[1]
        p50, p99 = np.percentile(waits, [50, 99])
        print(f"one sentence beside another model's bulk job, {len(waits)} times: p50 {p50:.0f} ms, p99 {p99:.0f} ms")
