"""umekomi's own routes. Each takes the arguments of the client's method of the same name, as JSON."""

from __future__ import annotations

import functools
import inspect

from fastapi import FastAPI, Request, Response

from umekomi import InputError, methods
from umekomi.calls import as_list
from umekomi_server.gateways.gateway import Gateway
from umekomi_server.gateways.http import replies, schema
from umekomi_server.gateways.http.endpoint import Body, Post, add_post, status_for
from umekomi_server.gateways.http.failures import json_response
from umekomi_server.gateways.http.json_writing import (
    Pieces,
    chunk_vectors,
    dumps,
    entities,
    in_brackets,
    items_of,
    sparse_vectors,
    take_array_format,
    tokenizations,
    value_of,
    word_vectors,
)
from umekomi_server.gateways.http.schema import FIELDS, BodyFields
from umekomi_server.gateways.http.translating import refuse_a_long_query
from umekomi_server.gateways.job import Job
from umekomi_server.outputs.plan import check_reply_size
from umekomi_shared.options import Options, options_of

_BODIES = {
    "encode": BodyFields(["texts"], [*options_of("encode"), "encoding_format"]),
    "encode_words": BodyFields(["texts"], [*options_of("encode_words"), "encoding_format"]),
    "encode_chunks": BodyFields(["texts"], [*options_of("encode_chunks"), "encoding_format"]),
    "encode_sparse": BodyFields(["texts"], options_of("encode_sparse")),
    "tokenize": BodyFields(["texts"], options_of("tokenize")),
    "similarity": BodyFields(["texts"], ["others", *options_of("encode")]),
    "classify": BodyFields(["texts"], options_of("classify")),
    "tag": BodyFields(["texts"], options_of("tag")),
    "rerank": BodyFields(["query", "texts"], ["top", *options_of("rerank")], {"top": FIELDS["top_n"]}),
    "neighbors": BodyFields(["positive"], ["negative", "top", "measure"]),
}
# The methods that have a result for each text, and any writer of their own.
_BY_TEXT = {
    "encode": None,
    "classify": None,
    "encode_words": word_vectors,
    "encode_chunks": chunk_vectors,
    "tokenize": tokenizations,
    "tag": entities,
    "encode_sparse": sparse_vectors,
}
_RESULT_KEYS = {"encode": "vectors", "similarity": "similarities"}  # For the other methods it is "results".


def add_routes(app: FastAPI, gateway: Gateway) -> None:
    for name, body in _BODIES.items():
        description, handler = getattr(methods, name).__doc__.partition("\n")[0], functools.partial(_call_method, name)
        reply = replies.of_method(_RESULT_KEYS.get(name, "results"), name)
        add_post(app, gateway, Post(f"/api/{name}", description, handler, body, reply))

    @app.get("/api/status", name="status", openapi_extra=schema.operation(replies.STATUS, takes_model=True))
    async def status(request: Request) -> Response:
        """A model's description, and the server's models, users, workers, queues, throughput and latency."""
        return json_response((await status_for(gateway, request))[1])

    @app.get("/api/models", name="served_models", openapi_extra=schema.operation(replies.MODELS))
    async def models() -> Response:
        """Each served model's name, fingerprint, state and methods. The first is the default."""
        return json_response({"models": (await gateway.status())["models"]})


async def _call_method(name: str, body: Body, job: Job) -> dict[str, Pieces]:
    make_call, form = getattr(methods, name), take_array_format(body)
    try:
        options = inspect.signature(make_call).bind(**body).arguments.get("options", {})
    except TypeError as error:
        raise InputError(f"{name}: {error}") from None
    # This refuses `progress` and `timeout`, which only a Python caller may pass.
    Options.checked("encode" if name == "similarity" else name, options)
    call = await job.aside(lambda: make_call(**body))
    # Two methods take far more than their bodies: rerank repeats its query, and similarity gives a matrix.
    count, kept_rows = len(as_list(body.get("texts", []))), 0
    if name == "rerank":
        refuse_a_long_query(body["query"], count, job)
    if name == "similarity":
        others = count if body.get("others") is None else len(as_list(body["others"]))
        cells, kept_rows = count * others, min(count, others)
        check_reply_size(int(cells * max(4, form.number_bytes)), job.max_reply_bytes, None)
        await job.hold(4 * cells)
    result: Pieces
    if name in _BY_TEXT:
        write = _BY_TEXT[name] or (lambda answer, form: items_of(call.read(answer), form))
        number_bytes = 0 if name == "encode_sparse" else form.number_bytes  # Few of its rows' numbers are sent.
        items = await job.written(call, lambda answer: write(answer, form), number_bytes)
        result = items if isinstance(body["texts"], str) else in_brackets(items)
    else:
        result = await job.gathered(value_of(await job.result(call, None, kept_rows), form))
    return {_RESULT_KEYS.get(name, "results"): result, "tokens": [dumps(call.token_count)]}
