"""Who may use HTTP, and the one place where errors become HTTP statuses."""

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

# These need no key, since a load balancer or a browser has none. They show nothing of the model or its users.
_OPEN_PATHS = ("/", "/page.js", "/page.css", "/health", "/docs", "/openapi.json")
_SLICE_BYTES, _GIVE_UP_SECONDS = 1 << 20, 120


def json_response(content: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY), status, headers, "application/json")


def error_response(status: int, message: str, param: str | None = None, headers: Any = None) -> Response:
    """Errors have OpenAI's shape on every route."""
    kind = "server_error" if status >= 500 else "invalid_request_error"
    code = {401: "invalid_api_key", 413: "limit_exceeded"}.get(status)
    printable = message.encode(errors="backslashreplace").decode()
    return json_response({"error": {"message": printable, "type": kind, "param": param, "code": code}}, status, headers)


def response_for_error(error: UmekomiError) -> Response:
    status = 413 if isinstance(error, LimitError) else 400 if isinstance(error, InputError) else 503
    return error_response(status, str(error), None if error.index is None else f"{error.argument}[{error.index}]")


class AccessMiddleware:
    def __init__(self, app: ASGIApp, settings: Settings, bearer_key: str) -> None:
        self._app, self._key = app, bearer_key.encode()
        self._is_local = is_loopback(settings.host) and not (bearer_key or settings.no_auth)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_slices(message: Message) -> None:
            """Given a whole reply, uvicorn would keep it for ever if the caller didn't read it."""
            body = memoryview(message.get("body", b""))
            while len(body) > _SLICE_BYTES:
                await asyncio.wait_for(
                    send({**message, "body": body[:_SLICE_BYTES], "more_body": True}), _GIVE_UP_SECONDS
                )
                message = {**message, "body": (body := body[_SLICE_BYTES:])}
            await send(message)

        try:
            # A route puts here what it must hold until its reply has been sent, such as its turn.
            async with contextlib.AsyncExitStack() as scope["held_until_sent"]:
                refusal = self._refusal(scope["path"], Headers(scope=scope))
                await (refusal or self._app)(scope, receive, send_in_slices)
        except Exception as error:  # It is too late to answer: a 500 or a part of the reply has been sent.
            log_fault("the HTTP gateway", error)

    def _refusal(self, path: str, headers: Headers) -> Response | None:
        host = headers.get("host", "")
        if self._key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if path in _OPEN_PATHS or (
                scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), self._key)
            ):
                return None
            message = "send the key that `umekomi-server key --http` prints, as Authorization: Bearer KEY"
            return error_response(401, message, headers={"WWW-Authenticate": "Bearer"})
        # DNS rebinding: another site can point its own name at 127.0.0.1, and its pages then count as the same origin.
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if self._is_local and host and not is_loopback(name.lower()):
            return error_response(403, "this server answers only to localhost; behind a proxy, start it with --auth")
        if headers.get("origin", f"://{host}").partition("://")[2] != host:
            return error_response(403, "a page on another site may not use this server")
        return None
