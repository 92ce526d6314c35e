"""What every POST route does around its own handler: reading the body, waiting its turn, and writing JSON."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple

from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse

from umekomi import InputError, LimitError
from umekomi_server.gateways.gateway import Caller, Gateway
from umekomi_server.gateways.http import schema
from umekomi_server.gateways.http.choosing import Role, chosen, set_input_type
from umekomi_server.gateways.http.failures import ErrorShape, error_response, openai_shape
from umekomi_server.gateways.http.json_writing import Pieces, dumps, object_of
from umekomi_server.gateways.http.middleware import GIVE_UP_SECONDS, name_the_model
from umekomi_server.gateways.job import Job
from umekomi_server.gateways.json_body import read_json
from umekomi_server.gateways.memory import FREE_BYTES
from umekomi_server.processes.messages import Route

Body = dict[str, Any]
# It returns the reply as JSON: an object's fields, to which the model's are added, or else the whole of it.
Handler = Callable[[Body, Job], Awaitable[dict[str, Pieces] | Pieces]]
_CLIENT_LEFT = 499  # nginx's status for this. Nobody is there to read it.


class Post(NamedTuple):
    path: str
    description: str
    handler: Handler
    body: schema.BodyFields
    reply: schema.Schema
    error_shape: ErrorShape = openai_shape
    # The kind of model to take where none is named, or a function of the body that gives it. None takes the default.
    role: Role | Callable[[Body], Role] | None = None


def add_post(app: FastAPI, gateway: Gateway, post: Post) -> None:
    async def endpoint(request: Request) -> Response:
        return await _answer(gateway, request, post)

    app.state.error_shapes[post.path] = post.error_shape
    described = schema.operation(post.reply, post.body, post.error_shape)
    app.post(post.path, name=post.path, summary=post.description, openapi_extra=described)(endpoint)


async def _answer(gateway: Gateway, request: Request, post: Post) -> Response:
    held, user, limit = request.scope["held_until_sent"], request.scope["user"], gateway.settings.max_message_bytes
    address = request.client.host if request.client else ""
    holding = held.enter_context(gateway.memory.holding(user.key_id or address))
    hold = functools.partial(gateway.memory.grow, holding)
    try:
        data = await _read_body(request, limit, hold)
    except ClientDisconnect:
        return Response(status_code=_CLIENT_LEFT)
    except TimeoutError:
        message = f"no more of the body came for {GIVE_UP_SECONDS} s"
        return error_response(request.scope, 408, message, {"Connection": "close"})
    body, body_bytes = await read_json(data, limit, hold), len(data)
    del data
    if not isinstance(body, dict):
        raise InputError("the body must be a JSON object")
    caller = Caller(user, f"{address} {body.pop('user', None)!a}")
    role = post.role(body) if callable(post.role) else post.role
    choice = chosen(gateway.routes, [*_names_in_address(request), body.pop("model", None)], role)
    # A request that waits for its turn keeps its model, so that one which a reload removes still answers it.
    route = held.enter_context(gateway.holding(choice.route))
    name_the_model(request.scope, route.name, route.fingerprint)
    if choice.prompt_kinds:
        set_input_type(body, [*choice.prompt_kinds, body.get("input_type")], route)

    async def in_turn() -> list[bytes]:
        reply = await post.handler(
            body, await held.enter_async_context(gateway.job(route, caller, holding, body_bytes))
        )
        if isinstance(reply, dict):
            reply = object_of(reply | {"model": [dumps(route.name)], "fingerprint": [dumps(route.fingerprint)]})
        return list(reply)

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


async def status_for(gateway: Gateway, request: Request) -> tuple[Route, dict[str, Any]]:
    with gateway.holding(chosen(gateway.routes, _names_in_address(request)).route) as route:
        status = await gateway.status(route.name)
    name_the_model(request.scope, status["name"], status["fingerprint"])
    return route, status


def _names_in_address(request: Request) -> list[str | None]:
    return [request.scope["model_in_path"], request.query_params.get("model")]
