"""The routes of OpenAI's API."""

from __future__ import annotations

from fastapi import FastAPI, Response

from umekomi import InputError, UmekomiError, methods
from umekomi.calls import as_list
from umekomi_server.gateways.gateway import Gateway
from umekomi_server.gateways.http import schema
from umekomi_server.gateways.http.endpoint import Body, Context, add_post, take_array_encoder
from umekomi_server.gateways.http.middleware import json_response
from umekomi_server.gateways.http.schema import BodyFields
from umekomi_shared.options import Options, options_of


def add_routes(app: FastAPI, gateway: Gateway) -> None:
    options = [name for name in options_of("encode") if name not in ("normalize", "dtype")]
    body = BodyFields(["input"], [*options, "encoding_format"])
    description = "OpenAI's embeddings. Vectors have length 1. It also takes the options of /api/encode."
    add_post(app, gateway, "/v1/embeddings", "embeddings", _embeddings, description, body)

    @app.get("/v1/models", openapi_extra=schema.operation())
    async def models() -> Response:
        """The served models, in OpenAI's shape. The first is the default."""
        fields = {"object": "model", "created": 0, "owned_by": "umekomi"}
        data = [{"id": route.name, **fields, "fingerprint": route.fingerprint} for route in gateway.routes.values()]
        return json_response({"object": "list", "data": data})


async def _embeddings(body: Body, context: Context) -> Body:
    texts, encode_array = as_list(body.pop("input", None), "input"), take_array_encoder(body)
    if not texts:
        raise InputError("input is empty")
    if isinstance(texts[0], int) or (isinstance(texts[0], list) and any(isinstance(part, int) for part in texts[0])):
        raise InputError(
            "input holds token ids, which are another tokenizer's; send text. "
            "With LangChain, pass check_embedding_ctx_length=False to OpenAIEmbeddings"
        )
    Options.checked("encode", body)
    try:
        vectors = await context.run(call := methods.unit_vectors(texts, **body | {"dtype": "float32"}))
    except UmekomiError as error:
        raise type(error)(error.reason, error.index, "input") from None
    return {
        "object": "list",
        "data": [
            {"object": "embedding", "index": at, "embedding": encode_array(row)} for at, row in enumerate(vectors)
        ],
        "usage": {"prompt_tokens": call.token_count, "total_tokens": call.token_count},
    }
