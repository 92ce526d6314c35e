"""The HTTP application. Each dialect of API adds its routes from a file of its own."""

from __future__ import annotations

import functools
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse

from umekomi import UmekomiError, __version__
from umekomi_server.gateways.gateway import Gateway
from umekomi_server.gateways.http import (
    bert_serving,
    cohere,
    metrics,
    native,
    ollama,
    openai,
    pages,
    replies,
    schema,
    tei,
)
from umekomi_server.gateways.http.failures import error_response, json_response, response_for_error

_SUMMARY = "Japanese BERT vectors. Each route is also at /models/NAME/…, for one of the served models."


def application(gateway: Gateway) -> FastAPI:
    # A redirect would lose a proxy's sub-path.
    app = FastAPI(
        title="umekomi", summary=_SUMMARY, version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False
    )
    app.state.error_shapes = {}  # by path
    for error_class in (UmekomiError, HTTPException):
        app.add_exception_handler(error_class, functools.partial(_handle_error, gateway))
    for dialect in (native, openai, tei, cohere, ollama, bert_serving):
        dialect.add_routes(app, gateway)

    @app.get("/health", openapi_extra=schema.operation(replies.HEALTH))
    async def health(request: Request) -> Response:
        """503 while the server can't answer, or is stopping. It needs no key."""
        if (await gateway.status(timeout=2))["healthy"]:
            return json_response({"status": "ok"})
        return error_response(request.scope, 503, "the server can't answer now")

    @app.get("/metrics", name="metrics", response_class=PlainTextResponse)
    async def prometheus() -> Response:
        """For Prometheus."""
        return Response(metrics.render(await gateway.status()), media_type="text/plain; version=0.0.4")

    pages.add_routes(app)
    schema.complete(app.openapi())
    return app


async def _handle_error(gateway: Gateway, request: Request, error: Any) -> Response:
    scope = request.scope
    if isinstance(error, UmekomiError):
        model, _ = scope.get("model", ("", ""))
        if scope["path"] != "/health":  # Its callers are no users, and ask again and again.
            gateway.record_failure(error, scope["user"], model, "HTTP")
        return response_for_error(scope, error)
    if error.status_code not in (404, 405):
        return error_response(scope, error.status_code, error.detail, error.headers)
    paths = request.app.openapi()["paths"]
    routes = "; ".join(
        f"{method.upper()} {', '.join(path for path in paths if method in paths[path])}" for method in ("post", "get")
    )
    message = f"there is no {request.method} {scope['path'][:200]}. The routes, which /docs describes, are {routes}"
    return error_response(scope, error.status_code, message, error.headers)
