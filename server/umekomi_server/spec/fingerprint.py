"""What a server says of its model, and the fingerprint by which vectors of two models are kept apart."""

from __future__ import annotations

import hashlib
import json
from typing import Any

import msgpack

from umekomi_server.outputs.plan import planner
from umekomi_server.spec.config_keys import deciding
from umekomi_server.spec.files import ModelFiles
from umekomi_server.spec.model_spec import ModelSpec
from umekomi_shared.options import Options

_SETTINGS_OF_EVERY_MODEL = "model_type num_attention_heads n_heads hidden_act layer_norm_eps local_attention".split()


def digest_of(values: list[Any], further: list[Any]) -> bytes:
    """Users store fingerprints with their vectors, so `values` must keep its order and length in every release.

    Whatever else decides the vectors goes in `further`, and only for the models that it concerns.
    """
    return hashlib.sha256(msgpack.packb([*values, *further])).digest()


def fingerprint(spec: ModelSpec, tokenizer_digest: bytes, model_digest: bytes) -> str:
    """It takes in the length and the default pooling, and not the path, the device or the precision."""
    shape = spec.num_layers, spec.hidden_size, spec.max_length
    pooling = spec.layers, spec.strategy, spec.dense, spec.dense_width, spec.normalize, spec.dimensions
    reading = spec.prompts, spec.default_prompt, spec.pool_prompt, spec.lower_case
    values = *shape, *pooling, *reading, spec.labels, spec.scoring, spec.is_static
    further = ["a text's own prompt replaces the default"] if spec.default_prompt else []
    return digest_of([values, tokenizer_digest, model_digest], further).hex()[:16]


def model_digest(config: dict[str, Any], weights_digest: bytes, dense_digest: bytes) -> bytes:
    others = {key: value for key, value in deciding(config).items() if key not in _SETTINGS_OF_EVERY_MODEL}
    values = [weights_digest, dense_digest, list(map(config.get, _SETTINGS_OF_EVERY_MODEL))]
    return digest_of(values, [json.dumps(others, sort_keys=True)] if others else [])


def describe(files: ModelFiles, spec: ModelSpec, segmenter: str, normalization: str) -> dict[str, Any]:
    return {
        "model": files.name,
        "revision": files.commit,
        "segmenter": segmenter,
        "normalization": normalization,
        "layers": spec.num_layers,
        "dimensions": planner(spec)(Options().packed).width,
        "max_seq_len": spec.max_length,
        "pooling_layer": list(spec.layers),
        "pooling_strategy": spec.strategy,
        "normalize": spec.normalize,
        "prompts": dict(spec.prompts),
        "default_prompt": spec.default_prompt,
        "labels": list(spec.labels),
    }
