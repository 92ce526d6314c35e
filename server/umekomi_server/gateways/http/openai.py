"""The routes of OpenAI's API."""

from __future__ import annotations

import itertools
from typing import Any

from fastapi import FastAPI, Response

from umekomi import InputError, methods
from umekomi.calls import Answer
from umekomi_server.gateways.gateway import Gateway
from umekomi_server.gateways.http import replies, schema
from umekomi_server.gateways.http.choosing import Role, chosen, set_input_type
from umekomi_server.gateways.http.endpoint import Body, Post, add_post
from umekomi_server.gateways.http.failures import json_response
from umekomi_server.gateways.http.json_writing import Pieces, dumps, in_brackets, take_array_format, with_commas
from umekomi_server.gateways.http.schema import BodyFields
from umekomi_server.gateways.http.translating import call_of, errors_naming, options_for, texts_in
from umekomi_server.gateways.job import Job
from umekomi_shared.options import options_of

BODY = BodyFields(["input"], ["encoding_format", *(name for name in options_of("encode") if name != "dtype")])


def add_routes(app: FastAPI, gateway: Gateway) -> None:
    description = "OpenAI's embeddings. Vectors have length 1. It also takes the options of /api/encode"
    add_post(app, gateway, Post("/v1/embeddings", description, embeddings, BODY, replies.OPENAI, role=Role.EMBEDDING))

    def described(id: str) -> dict[str, Any]:
        route, prompt_kinds = chosen(gateway.routes, [id])
        set_input_type({}, prompt_kinds, route)
        return {"id": id, "object": "model", "created": 0, "owned_by": "umekomi", "fingerprint": route.fingerprint}

    @app.get("/v1/models", openapi_extra=schema.operation(replies.OPENAI_MODELS))
    async def models() -> Response:
        """The served models, in OpenAI's shape. The first is the default."""
        return json_response({"object": "list", "data": list(map(described, gateway.routes))})

    @app.get("/v1/models/{id:path}", openapi_extra=schema.operation(replies.OPENAI_MODEL))
    async def model(id: str) -> Response:
        """One served model."""
        return json_response(described(id)) if id else await models()


async def embeddings(body: Body, job: Job) -> dict[str, Pieces]:
    if "messages" in body and "input" not in body:
        body["input"] = await job.aside(lambda: _texts_of_chats(body["messages"]))
    texts, form, indices = texts_in(body, "input"), take_array_format(body), itertools.count()
    options = {"normalize": True} | options_for("encode", body, job)

    def write(answer: Answer) -> Pieces:
        rows = zip(map(form.convert, call.read(answer)), indices)
        return with_commas([dumps({"object": "embedding", "index": at, "embedding": row})] for row, at in rows)

    with errors_naming("input"):
        call = await call_of(methods.pooled_vectors, texts, options, job)
        items = await job.written(call, write, form.number_bytes)
    usage = {"prompt_tokens": call.token_count, "total_tokens": call.token_count}
    return {"object": [b'"list"'], "data": in_brackets(items), "usage": [dumps(usage)]}


def _texts_of_chats(messages: Any) -> list[str]:
    """vLLM's form, which mteb sends by default: each text is a chat of one message."""
    texts = []
    for chat in messages if isinstance(messages, list) and messages and isinstance(messages[0], list) else [messages]:
        match chat:
            case [{"role": "user", "content": str(text) | [{"type": "text", "text": str(text)}]}]:
                texts.append(text)
            case [{"role": "user", "content": []}]:
                texts.append("")
            case _:
                raise InputError("each chat in messages must be one message of the user's, with only text")
    return texts
