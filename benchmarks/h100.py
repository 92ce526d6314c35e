"""Every row of the GPU's table, with generated weights. A row that fails doesn't stop the others.

--case picks rows by name. Each part, such as `--case "part 1"`, takes under ten minutes with `--rounds 3`.
"""

import argparse
import re
import shutil
import subprocess
import sys
import time
import traceback
from pathlib import Path

from benchmarks import corpus, interfaces, load, peers, team
from benchmarks.measuring import gpu

ROWS = {
    "part 1, BERT-base": (peers, {"model": "mecab", "texts": ["short", "long", "full"]}),
    "part 1, load": (load, {"model": "mecab"}),
    "part 1, interfaces": (interfaces, {"model": "mecab"}),
    "part 2, Juman++": (peers, {"model": "jumanpp"}),
    "part 2, Ruri v3's shape": (peers, {"model": "modernbert", "scale": 0.3}),
    "part 2, Qwen3's shape": (peers, {"model": "qwen3", "scale": 0.1}),
    "part 2, DeBERTa": (peers, {"model": "deberta", "scale": 0.3, "peer": ["none"]}),
    "part 3, several models": (team, {"model": "modernbert", "scale": 0.3}),
    "part 3, Ray": (corpus, {"model": "mecab", "scale": 0.5, "rounds": 1}),
}


def run(arguments):
    if not gpu() or not shutil.which("jumanpp"):
        sys.exit("this needs a GPU that torch sees, and jumanpp on the PATH")
    if re.search(arguments.case, "part 1, correctness"):
        tests = Path(__file__).parents[1] / "tests/test_on_a_gpu.py"
        if subprocess.run([sys.executable, "-m", "pytest", "-q", "-n", "4", tests]).returncode:
            sys.exit("the GPU's results are wrong, so nothing was timed")
    failed = []
    for name, (suite, choices) in ROWS.items():
        if re.search(arguments.case, name):
            print(f"\n-- {name}")
            began = time.monotonic()
            try:
                suite.run(argparse.Namespace(**vars(arguments) | choices))
            except Exception:
                traceback.print_exc()
                failed.append(name)
            print(f"-- that took {time.monotonic() - began:.0f} s")
    if failed:
        sys.exit(f"these failed: {'; '.join(failed)}")
