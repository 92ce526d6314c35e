"""Each route turns JSON into one of the client's calls, and its result into JSON."""

from __future__ import annotations

import asyncio
import base64
import functools
import importlib.metadata
import inspect
import json
from collections.abc import Awaitable, Callable
from importlib import resources
from typing import Any

import numpy as np
import orjson
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from umekomi import InputError, LimitError, UmekomiError, methods
from umekomi.calls import Call, as_list
from umekomi_server.gateways.bert_serving import formats as bert_serving_forms
from umekomi_server.gateways.gateway import Gateway, read_json
from umekomi_server.gateways.http import metrics
from umekomi_server.gateways.http import schema as http_schema
from umekomi_server.gateways.http.middleware import error_response, json_response, refusal
from umekomi_server.outputs.plan import check_reply_size
from umekomi_shared.options import Options
from umekomi_shared.results import plain
from umekomi_shared.texts import characters

Body = dict[str, Any]
Handler = Callable[[Body, Callable[[Call[Any]], Awaitable[Any]]], Awaitable[Any]]
_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}
_METHODS = {
    "encode": "vectors",
    "encode_words": "results",
    "tokenize": "results",
    "similarity": "similarities",
    "classify": "results",
    "rerank": "results",
    "neighbors": "results",
}


def application(gateway: Gateway) -> FastAPI:
    app = FastAPI(
        title="umekomi", summary="Japanese BERT vectors", version=importlib.metadata.version("umekomi"), redoc_url=None
    )
    app.add_exception_handler(UmekomiError, _refused)
    app.add_exception_handler(HTTPException, _refused)
    status = functools.partial(gateway.client.status, timeout=5)

    def post(path: str, name: str, summary: str | None, handler: Handler) -> None:
        async def endpoint(request: Request) -> Response:
            return await _answer(gateway, request, handler)

        app.post(path, name=name, description=summary, openapi_extra=http_schema.operation(name))(endpoint)

    post("/v1/embeddings", "embeddings", _embeddings.__doc__, functools.partial(_embeddings, gateway))
    post("/encode", "bert_serving_encode", _bert_serving.__doc__, functools.partial(_bert_serving, gateway))
    for name in _METHODS:
        summary = getattr(methods, name).__doc__.partition("\n")[0]
        post(f"/api/{name}", name, summary, functools.partial(_own_method, gateway, name))

    @app.get("/v1/models", openapi_extra=http_schema.operation())
    async def models() -> Response:
        """The one model, in OpenAI's shape."""
        model = {"id": gateway.settings.model, "object": "model", "created": 0, "owned_by": "umekomi"}
        return json_response({"object": "list", "data": [model]})

    @app.get("/api/status", name="status", openapi_extra=http_schema.operation())
    async def own_status() -> Response:
        """The server's model, workers, queues, throughput and latency."""
        return json_response(await status())

    @app.get("/status/server", openapi_extra=http_schema.operation())
    async def bert_serving_status() -> Response:
        """The status, in bert-as-service's shape."""
        return json_response(bert_serving_forms.status_from(await status()))

    @app.get("/health", openapi_extra=http_schema.operation())
    async def health() -> Response:
        """503 while the server can't answer, or is stopping. It needs no key."""
        is_healthy = (await status(timeout=2))["healthy"]
        return json_response({"status": "ok"}) if is_healthy else error_response(503, "the server can't answer now")

    @app.get("/metrics", name="metrics", response_class=Response, openapi_extra=http_schema.operation())
    async def prometheus() -> Response:
        """For Prometheus."""
        return Response(metrics.render(await status()), media_type="text/plain; version=0.0.4")

    for path, (file, kind) in _PAGE.items():
        content = (resources.files(__package__) / "page" / file).read_bytes()
        app.add_route(path, Response(content, headers=_PAGE_HEADERS, media_type=kind), ["GET"])  # type: ignore[arg-type]
    http_schema.add_key(app.openapi())
    return app


async def _refused(_: Request, error: Any) -> Response:
    if isinstance(error, UmekomiError):
        return refusal(error)
    return error_response(error.status_code, error.detail, headers=error.headers)


async def _answer(gateway: Gateway, request: Request, handler: Handler) -> Response:
    data, limit = bytearray(), gateway.settings.max_message_bytes
    try:
        async for part in request.stream():
            data += part
            if len(data) > limit:
                raise LimitError.of_message(len(data), limit, None)
    except ClientDisconnect:
        return Response(status_code=499)
    body = read_json(bytes(data))
    if not isinstance(body, dict):
        raise InputError("the body must be a JSON object")
    user = f"{request.client.host if request.client else ''} {body.pop('user', None)!a}"

    async def in_turn() -> Any:
        await request.scope["held_until_sent"].enter_async_context(gateway.take_turn(user, len(data)))
        return await handler(body, lambda call: gateway.run(call, user))

    work = asyncio.ensure_future(in_turn())
    left = asyncio.ensure_future(request.receive())
    left.add_done_callback(lambda _: work.cancel())
    try:
        return json_response(await work)
    except asyncio.CancelledError:
        return Response(status_code=499)
    finally:
        left.cancel()


async def _own_method(gateway: Gateway, name: str, body: Body, run: Any) -> Body:
    describe = getattr(methods, name)
    encode_array = _array_encoder(body)
    try:
        options = inspect.signature(describe).bind(**body).arguments.get("options", {})
    except TypeError as error:
        raise InputError(f"{name}: {error}") from None
    Options.checked("encode" if name == "similarity" else name, options)  # A Python caller has two more.
    call = describe(**body)
    # These two are larger than their bodies: one repeats its query, and the other gives a matrix.
    count, limits = len(as_list(body.get("texts", []))), gateway.settings
    if name == "rerank" and (size := characters(body["query"]) * count) > limits.max_message_bytes:
        raise LimitError.of_message(size, limits.max_message_bytes, None)
    if name == "similarity":
        check_reply_size(4 * count * len(as_list(body.get("others") or body["texts"])), limits.max_reply_bytes, None)
    return {_METHODS[name]: plain(await run(call), encode_array), "tokens": call.tokens}


async def _embeddings(gateway: Gateway, body: Body, run: Any) -> Body:
    """OpenAI's embeddings. Vectors have length 1. It also takes the options of /api/encode."""
    texts, encode_array = as_list(body.pop("input", None), "input"), _array_encoder(body)
    body.pop("model", None)
    if not texts:
        raise InputError("input is empty")
    if isinstance(texts[0], int) or (isinstance(texts[0], list) and any(isinstance(part, int) for part in texts[0])):
        raise InputError(
            "input holds token ids, which are another tokenizer's; send text. "
            "With LangChain, pass check_embedding_ctx_length=False to OpenAIEmbeddings"
        )
    Options.checked("encode", body)
    try:
        vectors = await run(call := methods.unit_vectors(texts, **body | {"dtype": "float32"}))
    except UmekomiError as error:
        raise type(error)(error.reason, error.index, "input") from None
    return {
        "object": "list",
        "data": [
            {"object": "embedding", "index": at, "embedding": encode_array(row)} for at, row in enumerate(vectors)
        ],
        "model": gateway.settings.model,
        "usage": {"prompt_tokens": call.tokens, "total_tokens": call.tokens},
    }


async def _bert_serving(gateway: Gateway, body: Body, run: Any) -> Body:
    """bert-as-service's own route."""
    texts, is_tokenized = bert_serving_forms.texts_from(body.get("texts"))
    arrays = await run(methods.encode(texts, is_tokenized=body.get("is_tokenized", is_tokenized)))
    echoed = orjson.Fragment(json.dumps(body.get("id")))  # orjson itself refuses some of what JSON allows
    return {
        "id": echoed,
        "result": bert_serving_forms.array_from(arrays, gateway.settings.max_reply_bytes),
        "status": 200,
    }


def _array_encoder(body: Body) -> Callable[[np.ndarray], Any]:
    form = body.pop("encoding_format", None) or "float"
    if form not in ("float", "base64"):
        raise InputError("encoding_format must be float or base64")
    return np.ascontiguousarray if form == "float" else _base64


def _base64(array: np.ndarray) -> Any:
    return base64.b64encode(array.tobytes()).decode() if array.ndim == 1 else list(map(_base64, array))
