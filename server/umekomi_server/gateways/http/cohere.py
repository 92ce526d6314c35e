"""Cohere's reranking, which Jina's, Voyage's and vLLM's clients send too."""

from __future__ import annotations

import json
from typing import Any

from fastapi import FastAPI
from orjson import Fragment

from umekomi import InputError, Ranked, methods
from umekomi_server.gateways.gateway import Gateway
from umekomi_server.gateways.http import replies
from umekomi_server.gateways.http.choosing import Role
from umekomi_server.gateways.http.endpoint import Body, Post, add_post
from umekomi_server.gateways.http.failures import cohere_shape
from umekomi_server.gateways.http.json_writing import Pieces, list_of, token_starts
from umekomi_server.gateways.http.schema import BodyFields
from umekomi_server.gateways.http.translating import call_of, errors_naming, ranking, texts_in
from umekomi_server.gateways.job import Job
from umekomi_shared.option_types import COUNT

_BODY = BodyFields(["query", "documents"], ["top_n", "return_documents", "rank_fields", "max_tokens_per_doc"])
_MOST_CHARACTERS_PER_TOKEN = 32


def add_routes(app: FastAPI, gateway: Gateway) -> None:
    for path in ("/v1/rerank", "/v2/rerank"):
        description = "Cohere's reranking. Scores run from 0 to 1"
        add_post(app, gateway, Post(path, description, rerank, _BODY, replies.COHERE, cohere_shape, Role.RERANKER))


async def rerank(body: Body, job: Job) -> dict[str, Pieces]:
    documents, fields = texts_in(body, "documents"), body.get("rank_fields") or ["text"]
    texts = await job.aside(lambda: [_text_of(document, fields) for document in documents])
    if (limit := body.get("max_tokens_per_doc")) is not None:
        await _truncate(texts, COUNT.check("max_tokens_per_doc", limit), job)

    def result(ranked: Ranked) -> dict[str, Any]:
        found: dict[str, Any] = {"index": ranked.position, "relevance_score": ranked.score}
        if body.get("return_documents"):
            document = documents[ranked.position]
            # orjson would refuse some valid objects, such as those with huge numbers.
            found["document"] = {"text": document} if isinstance(document, str) else Fragment(json.dumps(document))
        return found

    return {"results": await job.gathered(list_of(map(result, await ranking("documents", texts, body, job))))}


def _text_of(document: Any, fields: Any) -> Any:
    if not isinstance(document, dict):
        return document
    parts = [document.get(field) for field in fields if isinstance(field, str)] if isinstance(fields, list) else []
    if not parts or not all(isinstance(part, str) for part in parts):
        raise InputError("a document that is an object needs a string in text, or in each of rank_fields")
    return "\n".join(map(str, parts))


async def _truncate(texts: list[Any], limit: int, job: Job) -> None:
    """A token is at least one byte, so only the texts of more bytes need to be tokenized."""

    def beginning(text: Any) -> Any:
        is_short = isinstance(text, str) and 4 * len(text) < limit
        return "" if is_short else text[: limit * _MOST_CHARACTERS_PER_TOKEN] if isinstance(text, str) else text

    if not any(beginnings := await job.aside(lambda: list(map(beginning, texts)))):
        return
    with errors_naming("documents"):
        call = await call_of(methods.token_offsets, beginnings, {"prompt": "", "special_tokens": False}, job)
        call.read = lambda answer: token_starts(answer, limit)
        for at, end in enumerate(await job.result(call, None)):
            if end is not None:
                texts[at] = texts[at].encode()[:end].decode()
