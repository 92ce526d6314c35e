"""What a server says of its model, and the fingerprint by which vectors of two models are kept apart."""

from __future__ import annotations

import dataclasses
import hashlib
from typing import Any

import msgpack

from umekomi_server.card import Card
from umekomi_server.recipe import cookbook
from umekomi_server.source import Source
from umekomi_shared.options import Options


def fingerprint(card: Card, tokenizer_digest: bytes, model_digest: bytes) -> str:
    """It takes in the length and the default pooling, and not the path, the device or the precision."""
    return hashlib.sha256(msgpack.packb((dataclasses.astuple(card), tokenizer_digest, model_digest))).hexdigest()[:16]


def describe(source: Source, card: Card, segmenter: str, normalization: str) -> dict[str, Any]:
    return {
        "model": source.name,
        "revision": source.commit,
        "segmenter": segmenter,
        "normalization": normalization,
        "layers": card.depth,
        "dimensions": cookbook(card)(Options().packed).width,
        "max_seq_len": card.max_length,
        "pooling_layer": list(card.layers),
        "pooling_strategy": card.strategy,
        "normalize": card.normalize,
        "prompts": dict(card.prompts),
        "default_prompt": card.default_prompt,
        "labels": list(card.labels),
    }
