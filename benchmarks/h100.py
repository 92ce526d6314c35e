"""Every row of the GPU's table, with generated weights. A suite that fails doesn't stop the others."""

import argparse
import shutil
import sys
import traceback

from benchmarks import interfaces, load, peers
from benchmarks.measuring import gpu

ROWS = [
    (peers, {"model": "mecab", "texts": ["short", "long", "full"]}),
    (load, {"model": "mecab"}),
    (interfaces, {"model": "mecab"}),
    (peers, {"model": "jumanpp"}),
    (peers, {"model": "modernbert"}),
]


def run(arguments):
    if not gpu() or not shutil.which("jumanpp"):
        sys.exit("this needs a GPU that torch sees, and jumanpp on the PATH")
    failures = 0
    for suite, choices in ROWS:
        print(f"\n-- {suite.__name__}, {choices['model']}", flush=True)
        try:
            suite.run(argparse.Namespace(**vars(arguments) | choices))
        except Exception:
            traceback.print_exc()
            failures += 1
    if failures:
        sys.exit(f"{failures} of {len(ROWS)} suites failed")
