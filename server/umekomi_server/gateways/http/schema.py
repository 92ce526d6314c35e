"""The OpenAPI description of the routes. It checks nothing, because the client's methods do that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from umekomi_server.gateways.http.failures import ErrorShape, Failure, openai_shape
from umekomi_shared.options import OPTIONS, Option

Schema = dict[str, Any]


class BodyFields(NamedTuple):
    required: list[str]
    optional: Sequence[str]
    special: Mapping[str, Schema] = {}  # for the fields that mean something else on other routes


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
FIELDS = {
    "texts": _TEXTS,
    "input": _TEXTS,
    "inputs": _TEXTS,
    "others": _TEXTS,
    "documents": _TEXTS | {"description": "Strings, or objects with a text"},
    "query": _field("string", "What the texts are ranked against"),
    "positive": _one_or_many(_STRING, "Words to be near"),
    "negative": _one_or_many(_STRING, "Words to be far from"),
    **{name: _option_schema(option) for name, option in OPTIONS.items()},
    "encoding_format": _field("string", "base64 is each vector's little-endian bytes", enum=["float", "base64"]),
    "truncate": _field("boolean", "Whether a long text is cut short or refused. Without this, all of it is read"),
    "top_n": _field("integer", "How many of the best to return; by default all", minimum=1),
    "return_text": _field("boolean", "Whether each result has its text"),
    "return_documents": _field("boolean", "Whether each result has its document"),
    "rank_fields": _field("array", "The fields of each document that are read", items=_STRING),
    "max_tokens_per_doc": _field("integer", "Only so much of each document is read", minimum=1),
    "add_special_tokens": _field("boolean", "Whether [CLS] and [SEP] are listed", default=True),
    "parameters": _field("object", "truncate and prompt_name"),
    "model": _field("string", "The name of a served model, or any. NAME:query adds one of its prompts"),
    "user": _field("string", "On a server with no keys, gives callers at one address a share each"),
    "id": {"description": "Returned as it is"},
}
SENTENCES_TO_COMPARE = {
    "type": "object",
    "required": ["source_sentence", "sentences"],
    "properties": {"source_sentence": _STRING, "sentences": {"type": "array", "items": _STRING}},
    "examples": [{"source_sentence": "猫", "sentences": ["子猫", "株価"]}],
}
_ERRORS = {
    "400": "A text or an option can't be used",
    "401": "The bearer key is wrong or missing",
    "403": "The request comes from a page on another site",
    "404": "No model is served under that name. The message lists the names",
    "413": "The request is over a limit, which the message names",
    "503": "The server can't answer",
}
_TEI_ERRORS = {
    "400": "There are no texts",
    "422": _ERRORS["400"],
    "424": "The model is of another kind, or it failed",
}


def operation(
    reply: Schema, body: BodyFields | None = None, error_shape: ErrorShape = openai_shape, takes_model: bool = False
) -> Schema:
    _, example = error_shape(Failure(400, "What is wrong"))
    error = _json(_shape_of(example) | {"examples": [example]})
    errors = _ERRORS | (_TEI_ERRORS if "error_type" in example else {})
    responses = {code: {"description": text, **error} for code, text in sorted(errors.items())}
    described: Schema = {"responses": {"200": {"description": "The result", **_json(reply)}} | responses}
    if takes_model or body:
        described["parameters"] = [{"name": "model", "in": "query", "schema": FIELDS["model"]}]
    if body:
        properties = {field: FIELDS[field] for field in (*body.required, *body.optional, "model", "user")}
        properties |= body.special
        sample = {field: properties[field].get("examples", ["猫"])[0] for field in body.required}
        whole = {"type": "object", "required": body.required, "properties": properties, "examples": [sample]}
        described["requestBody"] = {"required": True, **_json(whole)}
    return described


def complete(document: Schema) -> None:
    document["components"] = document.get("components", {}) | {
        "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}
    }
    document["security"] = [{"key": []}, {}]
    document["servers"] = [{"url": "."}]  # beside the document, wherever a proxy has put that


def _shape_of(example: Any) -> Schema:
    if isinstance(example, dict):
        return {"type": "object", "properties": {name: _shape_of(value) for name, value in example.items()}}
    return {"type": "integer" if isinstance(example, int) else ["string", "null"]}


def _json(schema: Schema) -> Schema:
    return {"content": {"application/json": {"schema": schema}}}
