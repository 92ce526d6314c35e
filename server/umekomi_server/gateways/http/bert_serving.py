"""The routes of bert-as-service's HTTP API."""

from __future__ import annotations

import json

import orjson
from fastapi import FastAPI, Request, Response

from umekomi import methods
from umekomi_server.gateways.bert_serving import formats
from umekomi_server.gateways.gateway import Gateway
from umekomi_server.gateways.http import schema
from umekomi_server.gateways.http.endpoint import Body, Context, add_post, status_for
from umekomi_server.gateways.http.middleware import json_response
from umekomi_server.gateways.http.schema import BodyFields


def add_routes(app: FastAPI, gateway: Gateway) -> None:
    body = BodyFields(["texts"], ["id", "is_tokenized"])
    add_post(app, gateway, "/encode", "bert_serving_encode", _encode, "bert-as-service's own route.", body)

    @app.get("/status/server", openapi_extra=schema.operation(takes_model=True))
    async def bert_serving_status(request: Request) -> Response:
        """The status, in bert-as-service's shape."""
        return json_response(formats.status_from(await status_for(gateway, request)))


async def _encode(body: Body, context: Context) -> Body:
    texts, is_tokenized = formats.texts_from(body.get("texts"))
    arrays = await context.run(methods.encode(texts, is_tokenized=body.get("is_tokenized", is_tokenized)))
    echoed = orjson.Fragment(json.dumps(body.get("id")))  # orjson would refuse some valid ids, such as huge numbers.
    return {
        "id": echoed,
        "result": formats.array_from(arrays, context.max_reply_bytes),
        "status": 200,
    }
