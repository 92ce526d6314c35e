"""The OpenAPI description of the routes. It only describes: the client does the checking."""

from __future__ import annotations

from typing import Any

from umekomi_shared.options import OPTIONS, Option, options_of

Schema = dict[str, Any]


def _of(kind: str, description: str, **more: Any) -> Schema:
    return {"type": kind, "description": description, **more}


def _one_or_many(item: Schema, description: str) -> Schema:
    return {"description": description, "anyOf": [item, {"type": "array", "items": item}]}


def _option_schema(option: Option) -> Schema:
    default = {} if option.default is None else {"default": option.default}
    return option.type.schema() | default | {"description": option.help[0].upper() + option.help[1:]}


_STRING = {"type": "string"}
_TEXTS = {
    "description": "A text, or a list of texts, of pairs, or (with is_tokenized) of lists of words",
    "anyOf": [_STRING, {"type": "array", "items": _one_or_many(_STRING, "")}],
    "examples": [["吾輩は猫である。", "名前はまだ無い。"]],
}
_FIELDS = {
    "texts": _TEXTS,
    "input": _TEXTS,
    "others": _TEXTS,
    "query": _of("string", "What the texts are ranked against"),
    "positive": _one_or_many(_STRING, "Words to be near"),
    "negative": _one_or_many(_STRING, "Words to be far from"),
    **{name: _option_schema(option) for name, option in OPTIONS.items()},
    "encoding_format": _of("string", "base64 is each vector's little-endian bytes", enum=["float", "base64"]),
    "model": _of("string", "Any name: the server has one model"),
    "user": _of("string", "Gives callers at one address a share each"),
    "id": {"description": "Returned as it is"},
}
_VECTORS = (*options_of("encode"), "encoding_format")
# What each route requires, and what else it takes.
_BODIES = {
    "embeddings": (["input"], ("model", *(name for name in _VECTORS if name not in ("normalize", "dtype")))),
    "bert_serving_encode": (["texts"], ("id", "is_tokenized")),
    "encode": (["texts"], _VECTORS),
    "encode_words": (["texts"], (*options_of("encode_words"), "encoding_format")),
    "tokenize": (["texts"], options_of("tokenize")),
    "similarity": (["texts"], ("others", *options_of("encode"))),
    "classify": (["texts"], options_of("classify")),
    "rerank": (["query", "texts"], options_of("rerank")),
    "neighbors": (["positive"], ("negative", "top", "measure")),
}
_ERRORS = {
    "400": "A text or an option can't be used",
    "401": "The bearer key is wrong or missing",
    "403": "The request comes from a page on another site",
    "413": "The request is over a limit, which the message names",
    "503": "The server can't answer",
}


def operation(name: str | None = None) -> Schema:
    fields = {field: {"type": ["string", "null"]} for field in ("message", "type", "param", "code")}
    error = {"type": "object", "properties": {"error": {"type": "object", "properties": fields}}}
    described: Schema = {"responses": {code: {"description": text, **_json(error)} for code, text in _ERRORS.items()}}
    if name:
        required, optional = _BODIES[name]
        properties = {field: _FIELDS[field] for field in (*required, *optional, "user")}
        example = {field: _FIELDS[field].get("examples", ["猫"])[0] for field in required}
        body = {"type": "object", "required": required, "properties": properties, "examples": [example]}
        described["requestBody"] = {"required": True, **_json(body)}
    return described


def add_key(document: Schema) -> None:
    document["components"] = {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    document["security"] = [{"key": []}, {}]


def _json(schema: Schema) -> Schema:
    return {"content": {"application/json": {"schema": schema}}}
