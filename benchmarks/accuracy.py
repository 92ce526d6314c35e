"""The fast paths against float32 on JSTS valid and a quarter of the JSQuAD paragraphs, with the default pooling."""

import numpy as np
from scipy.stats import spearmanr

from benchmarks import workloads
from umekomi_server import Server

PROMISED = {"sentences": 0.999, "paragraphs": 0.999, "tokens of the paragraphs": 0.998}


def run(arguments):
    pairs, paragraphs = workloads.jsts("valid"), workloads.texts("long")[::4]
    sentences = [pair[side] for pair in pairs for side in ("sentence1", "sentence2")]
    exact = None
    for precision in ("float32", arguments.precision, *["int8"] * arguments.int8):
        with Server(workloads.model(arguments.model), precision=precision) as server, server.client() as client:
            found = [client.encode(texts, normalize=True) for texts in (sentences, paragraphs)]
            found.append(np.vstack(client.encode(paragraphs, normalize=True, pooling_strategy="NONE")))
            score = spearmanr((found[0][::2] * found[0][1::2]).sum(1), [pair["label"] for pair in pairs]).statistic
            print(f"{client.status()['precision']}: JSTS {score:.4f}")
        for (name, least), own, expected in zip(PROMISED.items(), found, exact or ()):
            cosines = np.einsum("ij,ij->i", own, expected, dtype=np.float64)
            below = f"{np.count_nonzero(cosines < least):,} of {len(cosines):,} below {least}"
            print(f"  cosine, {name}: median {np.median(cosines):.6f}, lowest {cosines.min():.5f}, {below}")
        exact = exact or found
