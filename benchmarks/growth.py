"""Time and peak memory at ten times the text length, the request size and the number of clients."""

import threading

from benchmarks import workloads
from benchmarks.measuring import in_processes, megabytes, seconds
from umekomi import BertClient


def job(barrier, address, texts):
    with BertClient(address) as client:
        client.status()
        barrier.wait()
        return seconds(client.encode, texts)


def run(arguments):
    short, prose = workloads.texts("short"), "".join(workloads.texts("long")) * 6
    cases = {
        "text length, from 100,000 characters": lambda scale: [[prose[: 100_000 * scale]]],
        "request size, from 20,000 texts": lambda scale: workloads.batches("short", 20_000 * scale, 0),
        "clients, from 20 with 1,000 texts each": lambda scale: [short[:1000]] * 20 * scale,
    }
    for name, clients in cases.items():
        with workloads.server(arguments, "tiny") as server:
            found = []
            for scale in (1, 1, 10):
                over, peaks = threading.Event(), [megabytes(server.pid)]

                def watch(over=over, peaks=peaks, pid=server.pid):
                    while not over.wait(0.2):
                        peaks.append(megabytes(pid))

                watcher = threading.Thread(target=watch)
                watcher.start()
                elapsed = max(in_processes(job, [(server.address, texts) for texts in clients(scale)]))
                over.set()
                watcher.join()
                found.append((elapsed, max(*peaks, megabytes(server.pid))))
        (time, memory), (more_time, more_memory) = found[1:]
        print(
            f"{name}: {time:.2f} s to {more_time:.2f} s ({more_time / time:.1f} times), "
            f"{memory:.0f} to {more_memory:.0f} MiB"
        )
