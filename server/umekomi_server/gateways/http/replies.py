"""The JSON Schema of each route's reply."""

from __future__ import annotations

import typing
from types import NoneType, UnionType
from typing import Any

import numpy as np

from umekomi_server.gateways.http.schema import Schema
from umekomi_shared import results

_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null", dict: "object"}


def _of(kind: Any) -> Schema:
    """`kind` is a schema already, or a type, or a list of one such kind."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, dict):
        return kind
    if isinstance(kind, list):
        return {"type": "array", "items": _of(kind[0])}
    if origin in (list, tuple):
        return _of([arguments[0]])
    if origin is dict:
        return {"type": "object", "additionalProperties": _of(arguments[1])}
    if isinstance(kind, UnionType):
        return _any_of(*arguments)
    if kind is np.ndarray:
        return _any_of(VECTOR, [_ENCODED])
    return {"type": _SCALARS[kind]} if kind in _SCALARS else _object(**typing.get_type_hints(kind))


def _object(optional: dict[str, Any] | None = None, /, **required: Any) -> Schema:
    properties = {name: _of(kind) for name, kind in (required | (optional or {})).items()}
    return {"type": "object", "required": list(required), "properties": properties}


def _any_of(*kinds: Any) -> Schema:
    return {"anyOf": list(map(_of, kinds))}


def _answer(**fields: Any) -> Schema:
    fingerprint = {"type": "string", "description": "It changes whenever the model's vectors do"}
    return _object(**fields, model=str, fingerprint=fingerprint)


def _per_text(kind: Any) -> Schema:
    return _any_of([kind], kind) | {"description": "One for each text, or just the one if texts is a string"}


VECTOR = _of([float])
MATRIX = _of([VECTOR])
MATRICES = _of([MATRIX])
_ENCODED = _any_of(VECTOR, {"type": "string", "description": "Little-endian bytes in base64, if that was asked for"})
_RESULTS = {
    "encode": _per_text(_any_of(_ENCODED, [_ENCODED])),
    "encode_words": _per_text(results.WordVectors),
    "encode_chunks": _per_text(results.ChunkVectors),
    "encode_sparse": _per_text(results.SparseVector),
    "tokenize": _per_text(results.Tokenization),
    "similarity": _any_of(MATRIX, VECTOR, float),
    "classify": _per_text(results.Classification),
    "tag": _per_text([results.Entity]),
    "rerank": [results.Ranked],
    "neighbors": [results.Neighbor],
}


def of_method(key: str, method: str) -> Schema:
    return _answer(**{key: _RESULTS[method]}, tokens=int)


_MODEL = {"name": str, "model": str, "fingerprint": str, "state": str, "methods": [str], "dimensions": int}
_MODEL |= {"max_seq_len": int, "layers": int, "prompts": dict[str, str], "labels": [str], "precision": str}
_WORKER = _object(role=str, model=str, state=str, restarts=int)
HEALTH = _object(status=str)
MODELS = _object(models=[_object(**_MODEL)])
STATUS = _object(**_MODEL, healthy=bool, models=[_object(**_MODEL)], workers=[_WORKER], users=[dict], queues=dict)
BERT_SERVING = _answer(id={}, result=_any_of(MATRIX, MATRICES), status=int)
BERT_SERVING_STATUS = _object(server_version=str)

_USAGE = _object(prompt_tokens=int, total_tokens=int)
OPENAI = _answer(object=str, data=[_object(object=str, index=int, embedding=_ENCODED)], usage=_USAGE)
OPENAI_MODEL = _object(id=str, object=str, created=int, owned_by=str, fingerprint=str)
OPENAI_MODELS = _object(object=str, data=[OPENAI_MODEL])
COHERE = _answer(results=[_object({"document": dict}, index=int, relevance_score=float)])
OLLAMA = _answer(embeddings=MATRIX, prompt_eval_count=int)

TEI_SPARSE = _of([[_object(index=int, value=float)]])
TEI_RANKS = _any_of([_object({"text": str}, index=int, score=float)], COHERE)
TEI_LABELS = _per_text([_object(score=float, label=str)])
TEI_TOKENS = _of([[_object(id=int, text=str, special=bool, start=int | None, stop=int | None)]])
TEI_ANY = _any_of(MATRIX, VECTOR, TEI_SPARSE, TEI_RANKS, TEI_LABELS)
TEI_INFO = _object(
    model_id=str, served_model_name=str, model_dtype=str, model_type=dict, max_input_length=int, version=str
)
