"""Who may use HTTP, and the one place where errors become statuses."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
from typing import Any

import orjson
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from umekomi import InputError, LimitError, UmekomiError
from umekomi_server.processes.child import log_fault
from umekomi_server.settings import Settings
from umekomi_shared.addresses import is_loopback

# They show nothing of the model or its users, and a load balancer or a browser comes with no key.
_OPEN = ("/", "/page.js", "/page.css", "/health", "/docs", "/openapi.json")
_SLICE, _DEAF_SECONDS = 1 << 20, 120


def json_response(content: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY), status, headers, "application/json")


def error_response(status: int, message: str, param: str | None = None, headers: Any = None) -> Response:
    """In OpenAI's shape, on every route."""
    kind = "server_error" if status >= 500 else "invalid_request_error"
    code = {401: "invalid_api_key", 413: "limit_exceeded"}.get(status)
    printable = message.encode(errors="backslashreplace").decode()
    return json_response({"error": {"message": printable, "type": kind, "param": param, "code": code}}, status, headers)


def refusal(error: UmekomiError) -> Response:
    status = 413 if isinstance(error, LimitError) else 400 if isinstance(error, InputError) else 503
    return error_response(status, str(error), None if error.index is None else f"{error.argument}[{error.index}]")


class AccessMiddleware:
    def __init__(self, app: ASGIApp, settings: Settings, bearer_key: str) -> None:
        self._app, self._key = app, bearer_key.encode()
        self._is_local = is_loopback(settings.host) and not (bearer_key or settings.no_auth)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_slices(message: Message) -> None:
            """uvicorn would take a whole reply and keep it for as long as its caller doesn't read."""
            body = memoryview(message.get("body", b""))
            while len(body) > _SLICE:
                await asyncio.wait_for(send({**message, "body": body[:_SLICE], "more_body": True}), _DEAF_SECONDS)
                message = {**message, "body": (body := body[_SLICE:])}
            await send(message)

        try:
            async with contextlib.AsyncExitStack() as scope["held_until_sent"]:
                objection = self._objection(scope["path"], Headers(scope=scope))
                await (objection or self._app)(scope, receive, send_in_slices)
        except Exception as error:  # A 500 has been sent, or a part of the reply.
            log_fault("the HTTP gateway", error)

    def _objection(self, path: str, headers: Headers) -> Response | None:
        host = headers.get("host", "")
        if self._key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if path in _OPEN or (scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), self._key)):
                return None
            message = "send the key that `umekomi-server key --http` prints, as Authorization: Bearer KEY"
            return error_response(401, message, headers={"WWW-Authenticate": "Bearer"})
        # Another site can point a name of its own at 127.0.0.1, and its pages then count as the same origin.
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if self._is_local and host and not is_loopback(name.lower()):
            return error_response(403, "this server answers only to localhost; behind a proxy, start it with --auth")
        if headers.get("origin", f"://{host}").partition("://")[2] != host:
            return error_response(403, "a page on another site may not use this server")
        return None
