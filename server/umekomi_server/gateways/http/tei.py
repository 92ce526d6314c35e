"""The routes of Hugging Face's Text Embeddings Inference (TEI)."""

from __future__ import annotations

from typing import Any

from fastapi import FastAPI, Request, Response

from umekomi import Classification, InputError, Ranked, __version__, methods
from umekomi.calls import Answer
from umekomi_server.gateways.gateway import MAX_HTTP_CONNECTIONS, Gateway
from umekomi_server.gateways.http import cohere, json_writing, openai, replies, schema
from umekomi_server.gateways.http.choosing import Role, role_of
from umekomi_server.gateways.http.endpoint import Body, Post, add_post, status_for
from umekomi_server.gateways.http.failures import json_response, tei_openai_shape, tei_shape
from umekomi_server.gateways.http.json_writing import FLOATS, Pieces, in_brackets, items_of, list_of, with_commas
from umekomi_server.gateways.http.schema import BodyFields
from umekomi_server.gateways.http.translating import (
    call_of,
    embeddings,
    errors_naming,
    options_for,
    probability,
    ranking,
    texts_in,
)
from umekomi_server.gateways.job import Job
from umekomi_server.processes.messages import Route

_SUGGESTED_BATCH = 256  # Any number of texts is taken. Some clients size their requests by this.
_POOLINGS = {"REDUCE_MEAN": "mean", "CLS_TOKEN": "cls", "SEP_TOKEN": "last_token"}


def add_routes(app: FastAPI, gateway: Gateway) -> None:
    text = ["truncate", "prompt_name", "input_type"]
    embed, plain = BodyFields(["inputs"], ["normalize", "dimensions", *text]), BodyFields(["inputs"], text)
    rerank = BodyFields(["query", "texts"], ["truncate", "raw_scores", "return_text", "top_n"])
    predict = BodyFields(["inputs"], ["truncate", "raw_scores"])
    similarity = BodyFields(["inputs"], ["parameters"], {"inputs": schema.SENTENCES_TO_COMPARE})
    tokenize = BodyFields(["inputs"], ["add_special_tokens", "prompt_name"])
    for path, description, handler, body, reply, role in [
        ("/embed", "a vector for each text", _embed, embed, replies.MATRIX, Role.EMBEDDING),
        ("/embed_all", "each token's vector at the last layer", _embed_all, plain, replies.MATRICES, Role.EMBEDDING),
        ("/embed_sparse", "SPLADE's sparse vectors", _embed_sparse, plain, replies.TEI_SPARSE, Role.SPARSE),
        ("/rerank", "scores from 0 to 1, best first", _rerank, rerank, replies.TEI_RANKS, Role.RERANKER),
        ("/predict", "labels and scores, best first", _predict, predict, replies.TEI_LABELS, Role.CLASSIFIER),
        ("/similarity", "the cosines of one text with others", _similarity, similarity, replies.VECTOR, Role.EMBEDDING),
        ("/tokenize", "tokens, with their words' places in bytes", _tokenize, tokenize, replies.TEI_TOKENS, None),
        ("/", "the route that suits the body and the model", _suitable, embed, replies.TEI_ANY, _role_for),
    ]:
        add_post(app, gateway, Post(path, f"TEI: {description}", handler, body, reply, tei_shape, role))
    post = Post("/embeddings", "TEI: OpenAI's embeddings", openai.embeddings, openai.BODY, replies.OPENAI)
    add_post(app, gateway, post._replace(error_shape=tei_openai_shape, role=Role.EMBEDDING))
    app.state.error_shapes["/info"] = tei_shape

    @app.get("/info", openapi_extra=schema.operation(replies.TEI_INFO, error_shape=tei_shape, takes_model=True))
    async def info(request: Request) -> Response:
        """TEI: what the model is, and its limits."""
        return json_response(_info(*await status_for(gateway, request)))


async def _embed(body: Body, job: Job) -> Pieces:
    vectors, _ = await embeddings("inputs", body, job)
    return vectors


async def _embed_all(body: Body, job: Job) -> Pieces:
    options = {"pooling_layer": -1} | options_for("encode", body, job) | {"pooling_strategy": "NONE"}
    with errors_naming("inputs"):
        call = await call_of(methods.encode, texts_in(body, "inputs"), options, job)
        items = await job.written(call, lambda answer: items_of(call.read(answer), FLOATS), FLOATS.number_bytes)
    return in_brackets(items)


async def _embed_sparse(body: Body, job: Job) -> Pieces:
    def write(answer: Answer) -> Pieces:
        return with_commas(
            list_of({"index": index, "value": value} for index, value in zip(vector.ids.tolist(), vector.weights))
            for vector in methods.sparse_vectors_of(answer)
        )

    options = options_for("encode_sparse", body, job)
    with errors_naming("inputs"):
        call = await call_of(methods.encode_sparse, texts_in(body, "inputs"), options, job)
        return in_brackets(await job.written(call, write, number_bytes=0))  # Few of a row's numbers are sent.


async def _rerank(body: Body, job: Job) -> dict[str, Pieces] | Pieces:
    def rank(ranked: Ranked) -> dict[str, Any]:
        return {"index": ranked.position, "score": ranked.score} | ({"text": ranked.text} if with_text else {})

    if "documents" in body and "texts" not in body:
        return await cohere.rerank(body, job)
    with_text = body.get("return_text")
    return await job.gathered(list_of(map(rank, await ranking("texts", texts_in(body, "texts"), body, job))))


async def _predict(body: Body, job: Job) -> Pieces:
    """A list of two strings is one pair. Only a list of lists is a batch."""

    def labels(found: Classification) -> Pieces:
        best_first = sorted(found.scores.items(), key=lambda item: -item[1])
        return list_of({"score": probability(score, options, job), "label": label} for label, score in best_first)

    given, options = texts_in(body, "inputs"), options_for("classify", body, job)
    if not (is_batch := isinstance(given[0], list)) and len(given) > 2:
        raise InputError('a list of strings is one text or one pair; send several texts as [["one"], ["two"]]')
    batch = given if is_batch else [given]
    texts = await job.aside(lambda: [one[0] if isinstance(one, list) and len(one) == 1 else one for one in batch])
    with errors_naming("inputs"):
        call = await call_of(methods.classify, texts, options, job)
        items = await job.written(call, lambda answer: with_commas(map(labels, call.read(answer))), FLOATS.number_bytes)
    return in_brackets(items) if is_batch else items


async def _similarity(body: Body, job: Job) -> Pieces:
    if not (isinstance(inputs := body.get("inputs"), dict) and isinstance(inputs.get("source_sentence"), str)):
        raise InputError("inputs must be an object with source_sentence and sentences")
    sentences, options = texts_in(inputs, "sentences"), options_for("encode", body, job)
    call = await job.aside(lambda: methods.similarity(inputs["source_sentence"], sentences, **options))
    return await job.gathered(list_of(await job.result(call, None)))


async def _tokenize(body: Body, job: Job) -> Pieces:
    body["special_tokens"] = body.pop("add_special_tokens", None)
    options = options_for("token_offsets", body, job)
    with errors_naming("inputs"):
        call = await call_of(methods.token_offsets, texts_in(body, "inputs"), options, job)
        return in_brackets(await job.written(call, json_writing.token_offsets, FLOATS.number_bytes))


def _role_for(body: Body) -> Role:
    return Role.RERANKER if "query" in body else Role.EMBEDDING


async def _suitable(body: Body, job: Job) -> dict[str, Pieces] | Pieces:
    if "query" in body:
        return await _rerank(body, job)
    if isinstance(body.get("inputs"), dict):
        return await _similarity(body, job)
    by_role = {Role.SPARSE: _embed_sparse, Role.CLASSIFIER: _predict, Role.RERANKER: _predict}
    return await by_role.get(role_of(job.route), _embed)(body, job)


def _info(route: Route, status: dict[str, Any]) -> dict[str, Any]:
    workers = [worker for worker in status["workers"] if worker["model"] == route.name]
    if route.labels:
        ids = {label: id for id, label in enumerate(route.labels)}
        described = {"id2label": {str(id): label for id, label in enumerate(route.labels)}, "label2id": ids}
        model_type: dict[str, Any] = {role_of(route).name.lower(): described}
    else:
        strategy = "splade" if role_of(route) is Role.SPARSE else status["pooling_strategy"]
        model_type = {"embedding": {"pooling": _POOLINGS.get(strategy, strategy.lower())}}
    return {
        "model_id": status["model"],
        "model_sha": status["revision"] or None,
        "served_model_name": route.name,
        "model_dtype": status["precision"].partition(" ")[0],
        "model_type": model_type,
        "max_input_length": route.max_length,
        "auto_truncate": False,
        "max_concurrent_requests": MAX_HTTP_CONNECTIONS,
        "max_batch_tokens": max([route.max_length, *(worker["batch_tokens"] for worker in workers)]),
        "max_client_batch_size": _SUGGESTED_BATCH,
        "tokenization_workers": sum(worker["role"] == "tokenizer" for worker in workers),
        "version": __version__,
    }
