"""Text to ids on one core."""

import contextlib
import os
import subprocess

import transformers

from benchmarks import workloads
from benchmarks.measuring import compare, rate, seconds
from umekomi_server.pipeline import Pipeline
from umekomi_server.settings import ModelSettings
from umekomi_server.text.normalize import widen
from umekomi_shared.options import Options


@contextlib.contextmanager
def ours(name):
    """As a tokenizer process works: a chunk at a time."""
    pipeline = Pipeline(ModelSettings(workloads.model(name)))
    plan = pipeline.plan_of(Options().packed)
    with contextlib.closing(pipeline.load_tokenizer()[0]) as tokenizer:
        yield rate(
            lambda texts: [plan.tokenize(tokenizer, [texts[at : at + 128]], 1024) for at in range(0, len(texts), 128)]
        )


def bare_jumanpp(texts, processes=1):
    """From files to nowhere, less its start."""
    paths = [workloads.scratch() / f"lines-{at}" for at in range(processes)]

    def run_all():
        children = [subprocess.Popen(["jumanpp", path], stdout=subprocess.DEVNULL) for path in paths]
        if {child.wait() for child in children} != {0}:
            raise RuntimeError("jumanpp failed")

    def analyse(lines):
        for at, path in enumerate(paths):
            path.write_text("".join(f"{widen(line)}\n" for line in lines[at::processes]), "utf-8")
        return seconds(run_all)

    return len(texts) / (analyse(texts) - analyse(texts[:processes]))


def run(arguments):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    theirs = transformers.AutoTokenizer.from_pretrained(workloads.model("mecab"))
    peers = {"mecab": ("BertJapaneseTokenizer", rate(theirs)), "jumanpp": ("the bare jumanpp program", bare_jumanpp)}
    for name, (peer, measure) in peers.items():
        with ours(name) as own:
            medians = compare(name, {"umekomi": own, peer: measure}, workloads.batches("short", 3600, arguments.rounds))
        print(f"  {medians['umekomi'] / medians[peer]:.2f} times")
    os.sched_setaffinity(0, cores)
