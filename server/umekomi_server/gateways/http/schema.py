"""The OpenAPI description of the routes. It only describes: the client does the checking."""

from __future__ import annotations

from typing import Any

from umekomi_shared.options import OPTIONS_OF, OVERFLOWS, STRATEGIES

Schema = dict[str, Any]


def _of(kind: str, description: str, **more: Any) -> Schema:
    return {"type": kind, "description": description, **more}


def _one_or_many(item: Schema, description: str) -> Schema:
    return {"description": description, "anyOf": [item, {"type": "array", "items": item}]}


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
    "top": _of("integer", "How many words", default=10),
    "measure": _of("string", "How nearness is measured", enum=["cosine", "3cosmul"]),
    "pooling_layer": _one_or_many(
        {"type": "integer"}, "0 is the first layer and -1 the last. Several are concatenated"
    ),
    "pooling_strategy": _of("string", "How a text's tokens become one vector", enum=list(STRATEGIES)),
    "layer_weights": _of("array", "Sum the layers with these weights", items={"type": "number"}),
    "special_tokens": _of("boolean", "Whether [CLS] and [SEP] are pooled", default=True),
    "normalize": _of("boolean", "Scale each vector to length 1"),
    "dimensions": _of("integer", "Keep this many leading dimensions", minimum=1),
    "dtype": _of("string", "The type of the numbers", enum=["float32", "float16"]),
    "overflow": _of("string", "What is done with a text over the model's length", enum=list(OVERFLOWS)),
    "prompt": _of("string", "Put before each text"),
    "prompt_name": _of("string", "One of the model's own prompts"),
    "is_tokenized": _of("boolean", "Each text is a list of words", default=False),
    "encoding_format": _of("string", "base64 is each vector's little-endian bytes", enum=["float", "base64"]),
    "model": _of("string", "Any name: the server has one model"),
    "user": _of("string", "Gives callers at one address a share each"),
    "id": {"description": "Returned as it is"},
}
_VECTORS = (*OPTIONS_OF["encode"], "encoding_format")
# What each route requires, and what else it takes.
_BODIES = {
    "embeddings": (["input"], ("model", *(name for name in _VECTORS if name not in ("normalize", "dtype")))),
    "bert_serving_encode": (["texts"], ("id", "is_tokenized")),
    "encode": (["texts"], _VECTORS),
    "encode_words": (["texts"], (*OPTIONS_OF["encode_words"], "encoding_format")),
    "tokenize": (["texts"], OPTIONS_OF["tokenize"]),
    "similarity": (["texts"], ("others", *OPTIONS_OF["encode"])),
    "classify": (["texts"], OPTIONS_OF["classify"]),
    "rerank": (["query", "texts"], OPTIONS_OF["rerank"]),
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
