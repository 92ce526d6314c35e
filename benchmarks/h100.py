"""Every row of the GPU's table, on BERT-base with generated weights."""

import argparse
import shutil
import sys

from benchmarks import interfaces, load, peers
from benchmarks.measuring import gpu


def run(arguments):
    if not gpu() or not shutil.which("jumanpp"):
        sys.exit("this needs a GPU that torch sees, and jumanpp on the PATH")
    for suite, model in [(peers, "mecab"), (load, "mecab"), (interfaces, "mecab"), (peers, "jumanpp")]:
        print(f"\n-- {suite.__name__}, {model}", flush=True)
        suite.run(argparse.Namespace(**vars(arguments) | {"model": model}))
