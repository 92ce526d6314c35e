"""Ollama's route for embeddings."""

from __future__ import annotations

from fastapi import FastAPI

from umekomi_server.gateways.gateway import Gateway
from umekomi_server.gateways.http import replies
from umekomi_server.gateways.http.choosing import Role
from umekomi_server.gateways.http.endpoint import Body, Post, add_post
from umekomi_server.gateways.http.failures import ollama_shape
from umekomi_server.gateways.http.json_writing import Pieces, dumps
from umekomi_server.gateways.http.schema import BodyFields
from umekomi_server.gateways.http.translating import embeddings, refuse_shorter
from umekomi_server.gateways.job import Job


def add_routes(app: FastAPI, gateway: Gateway) -> None:
    body = BodyFields(["input"], ["truncate", "dimensions", "input_type"])
    description = "Ollama's embeddings. Vectors have length 1"
    add_post(app, gateway, Post("/api/embed", description, _embed, body, replies.OLLAMA, ollama_shape, Role.EMBEDDING))


async def _embed(body: Body, job: Job) -> dict[str, Pieces]:
    if isinstance(options := body.get("options"), dict) and options.get("num_ctx"):
        refuse_shorter("num_ctx", options["num_ctx"], job)
    vectors, token_count = await embeddings("input", body, job)
    return {"embeddings": vectors, "prompt_eval_count": [dumps(token_count)]}
