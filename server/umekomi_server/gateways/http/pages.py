"""What a browser gets: the page for trying sentences, and the API's description. Neither loads from elsewhere."""

from __future__ import annotations

import base64
import hashlib
from importlib import resources

from fastapi import FastAPI, Response
from fastapi.openapi.docs import get_swagger_ui_html

_SWAGGER_FILES = {"swagger-ui-bundle.js": "text/javascript", "swagger-ui.css": "text/css"}
PAGE_PATHS = ("/", "/docs", *(f"/{name}" for name in _SWAGGER_FILES))


def add_routes(app: FastAPI) -> None:
    docs = get_swagger_ui_html(
        openapi_url="openapi.json",
        title="umekomi API",
        swagger_js_url="swagger-ui-bundle.js",
        swagger_css_url="swagger-ui.css",
        swagger_favicon_url="data:,",
    )
    folder = resources.files("fastapi_offline") / "static"
    files = [Response((folder / name).read_bytes(), media_type=kind) for name, kind in _SWAGGER_FILES.items()]
    for path, response in zip(PAGE_PATHS, [_page(), docs, *files]):
        app.add_route(path, response, ["GET"])  # type: ignore[arg-type]


def _page() -> Response:
    """It is sent as one file, which then also works at a proxy's path that lacks its last slash."""

    def read(*names: str) -> str:
        return "".join((resources.files(__package__) / "page" / name).read_text("utf-8") for name in names)

    def hash_of(source: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"

    style, script = read("page.css"), read("wording.js", "results.js", "server.js", "page.js")
    html = read("index.html").replace("<style>", f"<style>{style}").replace("<script>", f"<script>{script}")
    policy = f"default-src 'self'; script-src {hash_of(script)}; style-src {hash_of(style)}; img-src data:"
    return Response(
        html, headers={"Content-Security-Policy": f"{policy}; frame-ancestors 'none'"}, media_type="text/html"
    )
