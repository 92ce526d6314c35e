"""What is done before any route: who may use HTTP, and which model a path names."""

from __future__ import annotations

import asyncio
import contextlib
import re
from urllib.parse import quote

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from umekomi import UmekomiError
from umekomi_server.gateways.gateway import ANYONE, Gateway
from umekomi_server.gateways.http.choosing import chosen
from umekomi_server.gateways.http.failures import error_response, openai_shape, response_for_error
from umekomi_server.gateways.http.pages import PAGE_PATHS
from umekomi_server.logs import log, log_fault
from umekomi_shared.addresses import is_loopback
from umekomi_shared.model_names import ANY_MODEL

# Reading these needs no key, since a load balancer or a browser has none. They show nothing of the model or its users.
_OPEN_PATHS = (*PAGE_PATHS, "/health", "/openapi.json")
_MODELS = "/models/"
GIVE_UP_SECONDS = 120  # on a caller that has stopped sending, or reading


def name_the_model(scope: Scope, name: str, fingerprint: str) -> None:
    """Have the reply's headers name the model, whether it is an answer or an error."""
    scope["model"] = name, fingerprint


class AccessMiddleware:
    """It puts the request's "user", "model_in_path" and "error_shape" into its scope."""

    def __init__(self, app: FastAPI, gateway: Gateway) -> None:
        self._app, self._gateway, settings = app, gateway, gateway.settings
        self._needs_key = settings.needs_key
        self._paths = sorted(app.openapi()["paths"], key=len, reverse=True)
        self._is_local = is_loopback(settings.host) and not (settings.needs_key or settings.no_auth)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_in_parts = False

        async def send_or_give_up(message: Message) -> None:
            """uvicorn would wait for ever for a caller that doesn't read a large reply."""
            nonlocal is_in_parts
            if message["type"] == "http.response.start" and "model" in scope:
                name, fingerprint = (quote(text).encode() for text in scope["model"])
                named = [(b"umekomi-model", name), (b"umekomi-fingerprint", fingerprint)]
                message = {**message, "headers": [*message["headers"], *named]}
            is_in_parts = is_in_parts or message.get("more_body", False)
            await (asyncio.wait_for(send(message), GIVE_UP_SECONDS) if is_in_parts else send(message))

        try:
            # A route puts here what it must hold until its reply has been sent, such as its turn.
            async with contextlib.AsyncExitStack() as scope["held_until_sent"]:
                if not (is_open := scope["method"] in ("GET", "HEAD") and scope["path"] in _OPEN_PATHS):
                    await self._gateway.started()
                scope["model_in_path"], scope["path"] = self._model_and_path(scope["method"], scope["path"])
                scope["error_shape"] = self._app.state.error_shapes.get(scope["path"], openai_shape)
                refusal = self._refusal(scope, is_open) or self._unknown_model(scope)
                await (refusal or self._app)(scope, receive, send_or_give_up)
        except Exception as error:  # It is too late to answer: a 500 or a part of the reply has been sent.
            log_fault("the HTTP gateway", error)

    def _model_and_path(self, method: str, path: str) -> tuple[str | None, str]:
        """Split /models/NAME/ROUTE. A name may hold slashes, so the longest one that is served is taken."""
        if not path.startswith(_MODELS):
            return None, path
        rest = path.removeprefix(_MODELS)
        for name in sorted([*self._gateway.routes, ANY_MODEL], key=len, reverse=True):
            if found := re.fullmatch(f"({re.escape(name)}(?::[^/]*)?)(/.*)?", rest):
                model, route = found[1], found[2] or "/"
                break
        else:  # The route is found all the same, so that the error has its shape.
            route = next((known for known in self._paths if rest.endswith(known)), "")
            model, route = rest.removesuffix(route), route or "/"
        return model, path if method != "POST" and route in PAGE_PATHS else route  # The page is no model's own.

    def _unknown_model(self, scope: Scope) -> Response | None:
        try:
            if scope["model_in_path"] is not None:
                chosen(self._gateway.routes, [scope["model_in_path"]])
        except UmekomiError as error:
            return response_for_error(scope, error)
        return None

    def _refusal(self, scope: Scope, is_open: bool) -> Response | None:
        headers, scope["user"] = Headers(scope=scope), ANYONE
        host = headers.get("host", "")
        if self._needs_key:
            if is_open:
                return None
            # LlamaIndex's reranker sends the key without "Bearer".
            scheme, _, given = headers.get("authorization", "").rpartition(" ")
            if scheme.strip().lower() in ("bearer", "") and (user := self._gateway.user_of(given)):
                scope["user"] = user
                return None
            fields = {
                "cause": "a key that is no user's" if given else "no key",
                "address": (scope["client"] or [""])[0],
            }
            log.warning("refused an HTTP request with %(cause)s, from %(address)s", fields)
            message = "send the key that `umekomi-server key --user NAME --http` prints, as Authorization: Bearer KEY"
            return error_response(
                scope, 401, "the key is wrong; " * bool(given) + message, {"WWW-Authenticate": "Bearer"}
            )
        # DNS rebinding: another site can point its own name at 127.0.0.1, and its pages then count as the same origin.
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if self._is_local and host and not is_loopback(name.lower()):
            message = "this server answers only to localhost; behind a proxy, start it with --auth"
            return error_response(scope, 403, message)
        # A proxy may put its own Host on a request. No page can forge the two headers that then tell where it is from.
        origin = headers.get("origin", f"://{host}").partition("://")[2]
        if origin not in (host, headers.get("x-forwarded-host")) and headers.get("sec-fetch-site") != "same-origin":
            return error_response(scope, 403, "a page on another site may not use this server")
        return None
