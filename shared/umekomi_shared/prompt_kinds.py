"""Finding a model's prompt for a kind of text. Models and services have several names for each kind."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from umekomi_shared.errors import InputError

_KINDS = [
    ("query", "search_query", "retrieval.query"),
    ("document", "passage", "search_document", "retrieval.passage", "corpus"),
    ("classification", "topic"),
    ("clustering", "separation", "topic"),
    ("text-matching",),
]


def prompt_name_for(kind: Any, prompts: Collection[str]) -> str | None:
    """`prompts` are the names of the model's. None means that it reads this kind of text as it reads any other."""
    if isinstance(kind, str) and kind in prompts:
        return kind
    for names in _KINDS:
        if kind in names:
            return next((name for name in names if name in prompts), None)
    known = ", ".join(dict.fromkeys(["query", "document", *prompts]))
    raise InputError(f"this model has no prompt for {repr(kind)[:40]}; choose from {known}")
