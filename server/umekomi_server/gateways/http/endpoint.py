"""What every POST route does around its own handler: reading the body, waiting its turn, and writing JSON."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse

from umekomi import InputError, LimitError
from umekomi_server.gateways.gateway import Caller, Gateway
from umekomi_server.gateways.http import schema
from umekomi_server.gateways.http.json_writing import Pieces, dumps, object_of
from umekomi_server.gateways.http.middleware import GIVE_UP_SECONDS, error_response, name_the_model
from umekomi_server.gateways.job import Job
from umekomi_server.gateways.json_body import read_json
from umekomi_server.gateways.memory import FREE_BYTES
from umekomi_shared.model_names import ANY_MODEL

Body = dict[str, Any]
Handler = Callable[[Body, Job], Awaitable[dict[str, Pieces]]]  # It returns the reply's fields, each as JSON.
_CLIENT_LEFT = 499  # nginx's status for this. Nobody is there to read it.


def add_post(
    app: FastAPI, gateway: Gateway, path: str, name: str, handler: Handler, description: str, body: schema.BodyFields
) -> None:
    async def endpoint(request: Request) -> Response:
        return await _answer(gateway, request, handler)

    app.post(path, name=name, description=description, openapi_extra=schema.operation(body))(endpoint)


async def _answer(gateway: Gateway, request: Request, handler: Handler) -> Response:
    held, user, limit = request.scope["held_until_sent"], request.scope["user"], gateway.settings.max_message_bytes
    address = request.client.host if request.client else ""
    holding = held.enter_context(gateway.memory.holding(user.key_id or address))
    hold = functools.partial(gateway.memory.grow, holding)
    try:
        data = await _read_body(request, limit, hold)
    except ClientDisconnect:
        return Response(status_code=_CLIENT_LEFT)
    except TimeoutError:
        return error_response(408, f"no more of the body came for {GIVE_UP_SECONDS} s", headers={"Connection": "close"})
    body, body_bytes = await read_json(data, limit, hold), len(data)
    del data
    if not isinstance(body, dict):
        raise InputError("the body must be a JSON object")
    caller = Caller(user, f"{address} {body.pop('user', None)!a}")
    # A request that waits for its turn keeps its model, so that one which a reload removes still answers it.
    route = held.enter_context(gateway.holding(_chosen_model(request, body.pop("model", None))))
    name_the_model(request.scope, route.name, route.fingerprint)

    async def in_turn() -> list[bytes]:
        fields = await handler(body, await held.enter_async_context(gateway.job(route, caller, holding, body_bytes)))
        return list(object_of(fields | {"model": [dumps(route.name)], "fingerprint": [dumps(route.fingerprint)]}))

    work = asyncio.ensure_future(in_turn())
    disconnected = asyncio.ensure_future(request.receive())  # After the body, only http.disconnect can come.
    disconnected.add_done_callback(lambda _: work.cancel())
    try:
        return _response(await work)
    except asyncio.CancelledError:
        return Response(status_code=_CLIENT_LEFT)
    finally:
        disconnected.cancel()


async def _read_body(request: Request, limit: int, hold: Callable[[int], Awaitable[None]]) -> bytearray:
    """While the gateway has no room, the rest of the body stays with its sender."""
    data, parts = bytearray(), request.stream()
    # A sender that stalls with much of its body here must not keep that room for ever.
    while part := await (asyncio.wait_for(anext(parts), GIVE_UP_SECONDS) if len(data) > FREE_BYTES else anext(parts)):
        if len(data) + len(part) > limit:
            raise LimitError.of_message(len(data) + len(part), limit, None)
        await hold(len(part))
        data += part
    return data


def _response(parts: list[bytes]) -> Response:
    if (size := sum(map(len, parts))) <= 4 * FREE_BYTES:
        return Response(b"".join(parts), media_type="application/json")

    async def each_part() -> AsyncIterator[bytes]:
        parts.reverse()
        while parts:
            yield parts.pop()
            await asyncio.sleep(0)

    return StreamingResponse(each_part(), headers={"Content-Length": str(size)}, media_type="application/json")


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
