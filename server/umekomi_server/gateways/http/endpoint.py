"""What every POST route does around its own handler: reading the body, waiting its turn, and writing JSON."""

from __future__ import annotations

import asyncio
import base64
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from umekomi import InputError, LimitError
from umekomi.calls import Call
from umekomi_server.gateways.gateway import Gateway, read_json
from umekomi_server.gateways.http import schema
from umekomi_server.gateways.http.middleware import json_response
from umekomi_server.settings import Settings

Body = dict[str, Any]
Run = Callable[[Call[Any]], Awaitable[Any]]  # runs a call for the user who made the request
Handler = Callable[[Body, Run, Settings], Awaitable[Body]]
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
    user = f"{request.client.host if request.client else ''} {body.pop('user', None)!a}"

    async def in_turn() -> Any:
        await request.scope["held_until_sent"].enter_async_context(gateway.take_turn(user, len(data)))
        return await handler(body, lambda call: gateway.run(call, user), gateway.settings)

    work = asyncio.ensure_future(in_turn())
    disconnected = asyncio.ensure_future(request.receive())  # After the body, only http.disconnect can come.
    disconnected.add_done_callback(lambda _: work.cancel())
    try:
        return json_response(await work)
    except asyncio.CancelledError:
        return Response(status_code=_CLIENT_LEFT)
    finally:
        disconnected.cancel()


def take_array_encoder(body: Body) -> Callable[[np.ndarray], Any]:
    """Take `encoding_format` out of the body, and return the function that puts an array into that form."""
    name = body.pop("encoding_format", None) or "float"
    if name not in ("float", "base64"):
        raise InputError("encoding_format must be float or base64")
    return np.ascontiguousarray if name == "float" else _base64


def _base64(array: np.ndarray) -> Any:
    return base64.b64encode(array.tobytes()).decode() if array.ndim == 1 else list(map(_base64, array))
