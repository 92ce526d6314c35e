"""umekomi's own routes. Each takes the arguments of the client's method of the same name, as JSON."""

from __future__ import annotations

import functools
import inspect

from fastapi import FastAPI, Request, Response

from umekomi import InputError, LimitError, methods
from umekomi.calls import as_list
from umekomi_server.gateways.gateway import Gateway
from umekomi_server.gateways.http import schema
from umekomi_server.gateways.http.endpoint import Body, Context, add_post, status_for, take_array_encoder
from umekomi_server.gateways.http.middleware import json_response
from umekomi_server.gateways.http.schema import BodyFields
from umekomi_server.outputs.plan import check_reply_size
from umekomi_shared.options import Options, options_of
from umekomi_shared.results import as_json
from umekomi_shared.texts import characters

_BODIES = {
    "encode": BodyFields(["texts"], [*options_of("encode"), "encoding_format"]),
    "encode_words": BodyFields(["texts"], [*options_of("encode_words"), "encoding_format"]),
    "tokenize": BodyFields(["texts"], options_of("tokenize")),
    "similarity": BodyFields(["texts"], ["others", *options_of("encode")]),
    "classify": BodyFields(["texts"], options_of("classify")),
    "rerank": BodyFields(["query", "texts"], options_of("rerank")),
    "neighbors": BodyFields(["positive"], ["negative", "top", "measure"]),
}
_RESULT_KEYS = {"encode": "vectors", "similarity": "similarities"}  # For the other methods it is "results".


def add_routes(app: FastAPI, gateway: Gateway) -> None:
    for name, body in _BODIES.items():
        description = getattr(methods, name).__doc__.partition("\n")[0]
        add_post(app, gateway, f"/api/{name}", name, functools.partial(_call_method, name), description, body)

    @app.get("/api/status", name="status", openapi_extra=schema.operation(takes_model=True))
    async def status(request: Request) -> Response:
        """A model's description, and the server's models, users, workers, queues, throughput and latency."""
        return json_response(await status_for(gateway, request))

    @app.get("/api/models", name="served_models", openapi_extra=schema.operation())
    async def models() -> Response:
        """Each served model's name, fingerprint, state and methods. The first is the default."""
        return json_response({"models": (await gateway.status())["models"]})


async def _call_method(name: str, body: Body, context: Context) -> Body:
    make_call, encode_array = getattr(methods, name), take_array_encoder(body)
    try:
        options = inspect.signature(make_call).bind(**body).arguments.get("options", {})
    except TypeError as error:
        raise InputError(f"{name}: {error}") from None
    # This refuses `progress` and `timeout`, which only a Python caller may pass.
    Options.checked("encode" if name == "similarity" else name, options)
    call = make_call(**body)
    # Two methods take far more memory than their bodies: rerank repeats its query, and similarity gives a matrix.
    count = len(as_list(body.get("texts", [])))
    if name == "rerank" and (size := characters(body["query"]) * count) > context.max_message_bytes:
        raise LimitError.of_message(size, context.max_message_bytes, None)
    if name == "similarity":
        check_reply_size(4 * count * len(as_list(body.get("others") or body["texts"])), context.max_reply_bytes, None)
    return {
        _RESULT_KEYS.get(name, "results"): as_json(await context.run(call), encode_array),
        "tokens": call.token_count,
    }
