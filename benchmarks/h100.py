"""Every row of the GPU's table, on BERT-base with generated weights. Needs a GPU, and `jumanpp` on the PATH."""

import argparse
import sys

from benchmarks import interfaces, load, peers
from benchmarks.measuring import gpu


def run(arguments):
    if not gpu():
        sys.exit("torch sees no GPU")
    for suite, model in [(peers, "mecab"), (load, "mecab"), (interfaces, "mecab"), (peers, "jumanpp")]:
        print(f"\n-- {suite.__name__}, {model}", flush=True)
        suite.run(argparse.Namespace(**vars(arguments) | {"model": model}))
