"""The HTTP application. Each dialect of API adds its routes from a file of its own."""

from __future__ import annotations

import functools
from importlib import resources
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from umekomi import UmekomiError, __version__
from umekomi_server.gateways.gateway import Gateway
from umekomi_server.gateways.http import bert_serving, metrics, native, openai, schema
from umekomi_server.gateways.http.middleware import error_response, json_response, response_for_error

_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}


def application(gateway: Gateway) -> FastAPI:
    app = FastAPI(title="umekomi", summary="Japanese BERT vectors", version=__version__, redoc_url=None)
    for error_class in (UmekomiError, HTTPException):
        app.add_exception_handler(error_class, functools.partial(_handle_error, gateway))
    for dialect in (openai, bert_serving, native):
        dialect.add_routes(app, gateway)

    @app.get("/health", openapi_extra=schema.operation())
    async def health() -> Response:
        """503 while the server can't answer, or is stopping. It needs no key."""
        is_healthy = (await gateway.status(timeout=2))["healthy"]
        return json_response({"status": "ok"}) if is_healthy else error_response(503, "the server can't answer now")

    @app.get("/metrics", name="metrics", response_class=Response, openapi_extra=schema.operation())
    async def prometheus() -> Response:
        """For Prometheus."""
        return Response(metrics.render(await gateway.status()), media_type="text/plain; version=0.0.4")

    for path, (file, kind) in _PAGE.items():
        content = (resources.files(__package__) / "page" / file).read_bytes()
        app.add_route(path, Response(content, headers=_PAGE_HEADERS, media_type=kind), ["GET"])  # type: ignore[arg-type]
    schema.add_bearer_key(app.openapi())
    return app


async def _handle_error(gateway: Gateway, request: Request, error: Any) -> Response:
    if isinstance(error, UmekomiError):
        model, _ = request.scope.get("model", ("", ""))
        if request.url.path != "/health":  # Its callers are no users, and ask again and again.
            gateway.record_failure(error, request.scope["user"], model, "HTTP")
        return response_for_error(error)
    return error_response(error.status_code, error.detail, headers=error.headers)
