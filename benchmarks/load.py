"""Many callers at once: throughput, fairness, and the wait of one sentence beside a bulk job."""

import time

import numpy as np

from benchmarks import workloads
from benchmarks.measuring import call_singly, compare, gpu, in_processes
from umekomi import BertClient, methods

MIX = [
    {"pooling_layer": -1, "pooling_strategy": "REDUCE_MAX"},
    {"pooling_layer": -1, "pooling_strategy": "CLS"},
    {"pooling_layer": [-2, -1]},
    {"pooling_strategy": "CLS_POOLED"},
]


def stream_for(barrier, address, duration, options):
    """Texts a second, from the first answer on."""
    with BertClient(address) as client:
        client.status()
        barrier.wait()
        batches = client.chunk_results(methods.stream(workloads.endless("short"), **options))
        next(batches)
        began, count = time.perf_counter(), 0
        while time.perf_counter() < began + duration:
            count += len(next(batches))
        return count / (time.perf_counter() - began)


def run(arguments):
    texts, rounds = workloads.texts("short"), range(arguments.rounds + 1)
    duration, callers = (1.5, 64) if gpu() else (6, 32)
    with workloads.server(arguments) as server:

        def bulk(*choices):
            return in_processes(stream_for, [(server.address, duration, options) for options in choices])

        def singles(_):
            times = in_processes(call_singly, [(server.address, texts[at::callers], duration) for at in range(callers)])
            return sum(len(own) / own.sum() for own in times)

        def beside(pause, length):
            job = (stream_for, server.address, length + 0.5, {})
            one = (call_singly, server.address, texts, length, pause)
            return in_processes(lambda barrier, target, *rest: target(barrier, *rest), [job, one])

        measures = {
            "one bulk job": lambda _: bulk({})[0],
            "the same, beside a sentence every 2 s": lambda _: beside(2, max(duration, 2))[0],
            f"{callers} callers of single texts": singles,
            "four jobs with one setting": lambda _: sum(bulk(*[{}] * 4)),
            "four jobs with four settings": lambda _: sum(bulk(*MIX)),
        }
        compare("load", measures, rounds)
        duration *= 2
        first, second = bulk({}, {})
        print(f"two bulk jobs get {first / (first + second):.0%} and {second / (first + second):.0%}")
        waits = 1000 * (beside(0.01, 6) if gpu() else beside(0.13, 60))[1]
        p50, p99 = np.percentile(waits, [50, 99])
        print(f"one sentence beside a bulk job, {len(waits)} times: p50 {p50:.1f} ms, p99 {p99:.1f} ms")
