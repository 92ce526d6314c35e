"""Interleaved rounds, since a machine's speed drifts."""

import functools
import multiprocessing
import platform
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from umekomi import BertClient
from umekomi_server.processes.machine import usable_cores


@functools.cache
def gpu():
    program = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
    return subprocess.check_output([sys.executable, "-c", program], text=True).strip()


def hardware():
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{usable_cores()} cores of {name[1] if name else platform.processor()}; {gpu() or 'no GPU'}"


def seconds(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def rate(encode):
    return lambda texts: len(texts) / seconds(encode, texts)


def latency(encode):
    return lambda texts: 1000 * statistics.median(seconds(encode, [text]) for text in texts)


def compare(title, measures, batches, unit="texts/s"):
    """Each measure gets each batch in turn. The first batch warms up, and the others' median is reported."""
    results = {name: [] for name in measures}
    for batch in batches:
        for name, measure in measures.items():
            time.sleep(0.2)  # The last one's threads may still be spinning.
            results[name].append(measure(batch))
    medians = {name: statistics.median(values[1:]) for name, values in results.items()}
    print(f"{title}, {unit}:")
    for name, values in results.items():
        digits = 0 if medians[name] > 300 else 2
        print(
            f"  {name:<44}{medians[name]:>10,.{digits}f}   "
            f"({min(values[1:]):,.{digits}f} to {max(values[1:]):,.{digits}f})"
        )
    return medians


def megabytes(pid):
    """The proportional set size of a process and its descendants."""
    root = psutil.Process(pid)
    return sum(process.memory_full_info().pss for process in [root, *root.children(recursive=True)]) / 2**20


def in_processes(target, argument_lists):
    """Each gets a barrier first, at which to wait for the others."""
    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(len(argument_lists)), context.Queue()

    def work(at, own):
        try:
            results.put((at, target(barrier, *own)))
        except Exception as error:
            results.put((at, error))
            barrier.abort()

    processes = [context.Process(target=work, args=numbered) for numbered in enumerate(argument_lists)]
    for process in processes:
        process.start()
    found = dict(results.get(timeout=900) for _ in processes)
    for process in processes:
        process.join()
    if error := next((result for result in found.values() if isinstance(result, Exception)), None):
        raise error
    return [found[at] for at in range(len(processes))]


def call_singly(barrier, address, texts, duration, pause=0.0):
    """The seconds that each call took."""
    with BertClient(address) as client:
        client.encode(texts[0])
        barrier.wait()
        times, end = [], time.perf_counter() + duration
        while time.perf_counter() < end:
            time.sleep(pause) if pause else None
            times.append(seconds(client.encode, texts[len(times) % len(texts)]))
        return np.array(times)
