"""One sentence-transformers backend in a process of its own. It times itself, so nothing is charged for the pipe.

It imports nothing of umekomi, as some backends need an environment of their own.
"""

import json
import os
import statistics
import sys
import time


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    import torch
    from sentence_transformers import SentenceTransformer

    name, backend, dtype, threads = sys.argv[1:]
    if int(threads):
        torch.set_num_threads(int(threads))
    options = {"dtype": getattr(torch, dtype)} if backend == "torch" else {}
    if backend == "openvino" and dtype == "float32":  # By itself it takes bfloat16 where the CPU has that.
        options = {"ov_config": {"INFERENCE_PRECISION_HINT": "f32"}}
    model = SentenceTransformer(name, backend=backend, model_kwargs=options)
    print(0, file=answers)

    def seconds(texts, size):
        began = time.perf_counter()
        model.encode(texts, batch_size=size)
        return time.perf_counter() - began

    for line in sys.stdin:
        texts, size = json.loads(line)
        print(seconds(texts, size) if size else statistics.median(seconds([text], 1) for text in texts), file=answers)


if __name__ == "__main__":
    main()
