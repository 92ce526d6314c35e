"""Expected values, from transformers in float32, one text at a time."""

import numpy as np
import torch

STRATEGIES = ["REDUCE_MEAN", "REDUCE_MAX", "REDUCE_MEAN_MAX", "CLS", "SEP_TOKEN", "CLS_POOLED", "NONE"]
LAYERS = [[-1], [-2], [0], [-4, -3, -2, -1]]
CHOICES = [(layers, name) for layers in LAYERS for name in STRATEGIES if name != "CLS_POOLED" or layers == [-1]]


@torch.no_grad()
def outputs(model, ids, segments=None):
    more = {} if segments is None else {"token_type_ids": torch.tensor([segments])}
    return model(input_ids=torch.tensor([ids]), output_hidden_states=True, **more)


def token_vectors(output, layers=(-2,)):
    return np.hstack([output.hidden_states[1:][layer][0].numpy() for layer in layers])


def pooled(output, layers=(-2,), strategy="REDUCE_MEAN"):
    if strategy == "CLS_POOLED":
        return output.pooler_output[0].numpy()
    tokens = token_vectors(output, layers)
    mean, top = tokens.mean(0), tokens.max(0)
    by_name = {"REDUCE_MEAN": mean, "REDUCE_MAX": top, "REDUCE_MEAN_MAX": np.hstack([mean, top])}
    return (by_name | {"CLS": tokens[0], "SEP_TOKEN": tokens[-1], "NONE": tokens})[strategy]


def cosines(got, expected):
    got, expected = np.vstack(got).astype(np.float64), np.vstack(expected).astype(np.float64)
    assert got.shape == expected.shape
    return (got * expected).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(expected, axis=1)


def assert_same(got, expected):
    """The promise of float32."""
    np.testing.assert_allclose(np.vstack(got), np.vstack(expected), rtol=0, atol=1e-4)


def assert_accurate(got, expected, precision, of_tokens=False):
    """The promise of each precision."""
    if precision.startswith("float32"):
        assert_same(got, expected)
    else:
        least = 0.9999 if precision.startswith(("float16", "int16")) else 0.998 if of_tokens else 0.999
        assert cosines(got, expected).min() >= least
