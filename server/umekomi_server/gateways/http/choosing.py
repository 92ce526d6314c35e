"""Which served model answers a request, and with which of its prompts."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from umekomi import InputError
from umekomi_server.processes.messages import Route
from umekomi_shared.model_names import ANY_MODEL, requested_model, unknown_model
from umekomi_shared.options import OPTIONS
from umekomi_shared.prompt_kinds import prompt_for


class Role(enum.Enum):
    """What a model was made for. The value is the method that this takes."""

    EMBEDDING = "encode"
    SPARSE = "encode_sparse"
    RERANKER = "rerank"
    CLASSIFIER = "classify"
    TAGGER = "tag"


class Choice(NamedTuple):
    route: Route
    prompt_kinds: list[str]  # that followed a colon, as in embed:query


def role_of(route: Route) -> Role:
    if route.labels:
        return Role.RERANKER if len(route.labels) == 1 else Role.CLASSIFIER
    return next((role for role in (Role.SPARSE, Role.TAGGER) if role.value in route.methods), Role.EMBEDDING)


def chosen(routes: Mapping[str, Route], given_names: Iterable[Any], role: Role | None = None) -> Choice:
    """With no name it is the first model made for the role, else the first that is able to, else the default."""
    names: set[str] = set()
    prompt_kinds: list[str] = []
    for name in filter(None, map(requested_model, given_names)):
        if name not in routes:
            model, colon, kind = name.rpartition(":")
            if not colon or (model != ANY_MODEL and model not in routes):
                raise unknown_model(name, routes)
            name, prompt_kinds = model, prompt_kinds + [kind] * (kind != "latest")  # Ollama's clients add this tag.
        names |= {name} - {ANY_MODEL}
    if len(names) > 1:
        raise InputError("the address and the body name different models")
    if names:
        return Choice(routes[names.pop()], prompt_kinds)
    if role is None:
        return Choice(next(iter(routes.values())), prompt_kinds)
    best = min(routes.values(), key=lambda route: (role_of(route) is not role, role.value not in route.methods))
    return Choice(best, prompt_kinds)


def set_input_type(body: dict[str, Any], kinds: Iterable[Any], route: Route) -> None:
    """The name of the model and the body may each give one."""
    given = [OPTIONS["input_type"].type.check("input_type", kind) for kind in kinds if kind is not None]
    if len({prompt_for(kind, dict(route.prompts), "") for kind in given}) > 1:
        raise InputError(f"the request asks for two prompts: {' and '.join(map(repr, dict.fromkeys(given)))}")
    if given:
        body["input_type"] = given[0]
