import argparse
import importlib
import os
import sys

from benchmarks.measuring import gpu, hardware
from benchmarks.workloads import GENERATED

SUITES = """
peers load team neighbours interfaces routes everyday heads h100 text plumbing footprint growth accuracy training
vectors corpus resume soak fuzz network chart
""".split()

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Needs the public data in $UMEKOMI_DATA.")
parser.add_argument("suites", nargs="*", default=["peers"], help="of: " + " ".join(SUITES))
parser.add_argument("--model", default="mecab", help=f"a real model, or a generated one: {', '.join(GENERATED)}")
parser.add_argument("--texts", nargs="+", default=["short", "long"], choices=["short", "long", "full"], help="in peers")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--precision", default="auto")
parser.add_argument("--int8", action="store_true", help="in peers and accuracy, also run --precision int8")
parser.add_argument("--emulate-gpu", action="store_true", help="in accuracy, also emulate a GPU's float16 on the CPU")
parser.add_argument("--peer", action="append", help="only these peers")
parser.add_argument(
    "--peer-precisions", nargs="+", default=[], choices=["bfloat16", "int8"], help="more exported peers"
)
parser.add_argument("--scale", type=float, default=1, help="the share of the usual number of texts to use")
parser.add_argument("--case", default="", help="in neighbours and h100, only what matches this regular expression")
parser.add_argument("--export-python", help="a Python with sentence-transformers[onnx,openvino]")
parser.add_argument("--infinity", help="the infinity_emb command")
parser.add_argument(
    "--gguf", nargs="+", default=[], help="the model as GGUF files of 16 bits, for a llama-server on the PATH"
)
parser.add_argument("--vectors", help="a real word2vec file, whose neighbours are compared with gensim's")
arguments = parser.parse_args()
if strangers := set(arguments.suites) - set(SUITES):
    parser.error(f"there is no suite {min(strangers)}; choose from {', '.join(SUITES)}")
if arguments.int8 and gpu():
    parser.error("--int8 is for a CPU")
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
sys.stdout.reconfigure(line_buffering=True)
print(hardware())
for suite in arguments.suites:
    print(f"\n== {suite}")
    importlib.import_module(f"benchmarks.{suite}").run(arguments)
