"""The OpenAPI description of the routes. It checks nothing, because the client's methods do that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from umekomi_shared.options import OPTIONS, Option

Schema = dict[str, Any]


class BodyFields(NamedTuple):
    required: list[str]
    optional: Sequence[str]


def _field(kind: str, description: str, **more: Any) -> Schema:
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
    "query": _field("string", "What the texts are ranked against"),
    "positive": _one_or_many(_STRING, "Words to be near"),
    "negative": _one_or_many(_STRING, "Words to be far from"),
    **{name: _option_schema(option) for name, option in OPTIONS.items()},
    "encoding_format": _field("string", "base64 is each vector's little-endian bytes", enum=["float", "base64"]),
    "model": _field("string", "The name of a served model. Without it, or with any, it is the default"),
    "user": _field("string", "On a server with no keys, gives callers at one address a share each"),
    "id": {"description": "Returned as it is"},
}
_ERRORS = {
    "400": "A text or an option can't be used",
    "401": "The bearer key is wrong or missing",
    "403": "The request comes from a page on another site",
    "404": "No model is served under that name. The message lists the names",
    "413": "The request is over a limit, which the message names",
    "503": "The server can't answer",
}


def operation(body_fields: BodyFields | None = None, takes_model: bool = False) -> Schema:
    fields = {field: {"type": ["string", "null"]} for field in ("message", "type", "param", "code")}
    error = {"type": "object", "properties": {"error": {"type": "object", "properties": fields}}}
    described: Schema = {"responses": {code: {"description": text, **_json(error)} for code, text in _ERRORS.items()}}
    if takes_model or body_fields:
        described["parameters"] = [{"name": "model", "in": "query", "schema": _FIELDS["model"]}]
    if body_fields:
        required, optional = body_fields
        properties = {field: _FIELDS[field] for field in (*required, *optional, "model", "user")}
        example = {field: _FIELDS[field].get("examples", ["猫"])[0] for field in required}
        body = {"type": "object", "required": required, "properties": properties, "examples": [example]}
        described["requestBody"] = {"required": True, **_json(body)}
    return described


def add_bearer_key(document: Schema) -> None:
    document["components"] = {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    document["security"] = [{"key": []}, {}]


def _json(schema: Schema) -> Schema:
    return {"content": {"application/json": {"schema": schema}}}
