"""What every POST route does around its own handler: reading the body, waiting its turn, and writing JSON."""

from __future__ import annotations

import asyncio
import base64
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import numpy as np
from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from umekomi import InputError, LimitError
from umekomi.calls import Call
from umekomi_server.gateways.gateway import Caller, Gateway, read_json
from umekomi_server.gateways.http import schema
from umekomi_server.gateways.http.middleware import json_response, name_the_model
from umekomi_shared.model_names import ANY_MODEL

Body = dict[str, Any]


class Context(NamedTuple):
    """What a handler gets beside the body."""

    run: Callable[[Call[Any]], Awaitable[Any]]  # runs a call on the chosen model, for the user who made the request
    max_message_bytes: int
    max_reply_bytes: int


Handler = Callable[[Body, Context], Awaitable[Body]]
_CLIENT_LEFT = 499  # nginx's status for this. Nobody is there to read it.


def add_post(
    app: FastAPI, gateway: Gateway, path: str, name: str, handler: Handler, description: str, body: schema.BodyFields
) -> None:
    async def endpoint(request: Request) -> Response:
        return await _answer(gateway, request, handler)

    app.post(path, name=name, description=description, openapi_extra=schema.operation(body))(endpoint)


async def _answer(gateway: Gateway, request: Request, handler: Handler) -> Response:
    data, limit = bytearray(), gateway.settings.max_message_bytes
    try:
        async for part in request.stream():
            data += part
            if len(data) > limit:
                raise LimitError.of_message(len(data), limit, None)
    except ClientDisconnect:
        return Response(status_code=_CLIENT_LEFT)
    body = read_json(bytes(data))
    if not isinstance(body, dict):
        raise InputError("the body must be a JSON object")
    address = request.client.host if request.client else ""
    caller = Caller(request.scope["user"], f"{address} {body.pop('user', None)!a}")
    # A request that waits for its turn keeps its model, so that one which a reload removes still answers it.
    held = request.scope["held_until_sent"]
    route = held.enter_context(gateway.holding(_chosen_model(request, body.pop("model", None))))
    name_the_model(request.scope, route.name, route.fingerprint)
    context = Context(lambda call: gateway.run(call, route, caller), limit, route.max_reply_bytes)

    async def in_turn() -> Any:
        await held.enter_async_context(gateway.take_turn(caller, len(data)))
        return await handler(body, context) | {"model": route.name, "fingerprint": route.fingerprint}

    work = asyncio.ensure_future(in_turn())
    disconnected = asyncio.ensure_future(request.receive())  # After the body, only http.disconnect can come.
    disconnected.add_done_callback(lambda _: work.cancel())
    try:
        return json_response(await work)
    except asyncio.CancelledError:
        return Response(status_code=_CLIENT_LEFT)
    finally:
        disconnected.cancel()


async def status_for(gateway: Gateway, request: Request) -> dict[str, Any]:
    with gateway.holding(request.query_params.get("model")) as route:
        status = await gateway.status(route.name)
    name_the_model(request.scope, status["name"], status["fingerprint"])
    return status


def _chosen_model(request: Request, in_body: Any) -> Any:
    in_address = request.query_params.get("model")
    if in_address and in_body not in (None, "", ANY_MODEL, in_address):
        raise InputError("the address and the body name different models")
    return in_address or in_body


def take_array_encoder(body: Body) -> Callable[[np.ndarray], Any]:
    """Take `encoding_format` out of the body, and return the function that puts an array into that form."""
    name = body.pop("encoding_format", None) or "float"
    if name not in ("float", "base64"):
        raise InputError("encoding_format must be float or base64")
    return np.ascontiguousarray if name == "float" else _base64


def _base64(array: np.ndarray) -> Any:
    return base64.b64encode(array.tobytes()).decode() if array.ndim == 1 else list(map(_base64, array))
