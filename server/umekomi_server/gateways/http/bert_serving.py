"""The routes of bert-as-service's HTTP API."""

from __future__ import annotations

import json

import numpy as np
from fastapi import FastAPI, Request, Response

from umekomi import methods
from umekomi_server.gateways.bert_serving import formats
from umekomi_server.gateways.gateway import Gateway
from umekomi_server.gateways.http import replies, schema
from umekomi_server.gateways.http.endpoint import Body, Post, add_post, status_for
from umekomi_server.gateways.http.failures import json_response
from umekomi_server.gateways.http.json_writing import FLOATS, Pieces, in_brackets, value_of, with_commas
from umekomi_server.gateways.http.schema import BodyFields
from umekomi_server.gateways.job import Job


def add_routes(app: FastAPI, gateway: Gateway) -> None:
    body = BodyFields(["texts"], ["id", "is_tokenized"])
    add_post(app, gateway, Post("/encode", "bert-as-service's own route", _encode, body, replies.BERT_SERVING))

    @app.get("/status/server", openapi_extra=schema.operation(replies.BERT_SERVING_STATUS, takes_model=True))
    async def bert_serving_status(request: Request) -> Response:
        """The status, in bert-as-service's shape."""
        _, status = await status_for(gateway, request)
        return json_response(formats.status_from(status))


async def _encode(body: Body, job: Job) -> dict[str, Pieces]:
    texts, is_tokenized = await job.aside(lambda: formats.texts_from(body.get("texts")))
    options = {"is_tokenized": body.get("is_tokenized", is_tokenized), "input_type": body.get("input_type")}
    call = await job.aside(lambda: methods.encode(texts, **options))
    arrays = await job.result(call, FLOATS.number_bytes)
    if isinstance(arrays, np.ndarray):
        result = value_of(arrays, FLOATS)
    else:
        shape = formats.padded_shape(arrays, job.max_reply_bytes)
        padded = (np.pad(array, [(0, shape[1] - len(array)), (0, 0)]) for array in arrays)
        result = in_brackets(with_commas(value_of(array, FLOATS) for array in padded))
    echoed = json.dumps(body.get("id")).encode()  # orjson would refuse some valid ids, such as huge numbers.
    return {"id": [echoed], "result": await job.gathered(result), "status": [b"200"]}
