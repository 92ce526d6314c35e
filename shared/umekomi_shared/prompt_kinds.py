"""Finding a model's prompt for a kind of text. Models and services have several names for each kind."""

from __future__ import annotations

from collections.abc import Mapping

from umekomi_shared.errors import InputError

_KINDS = [
    ("query", "search_query", "retrieval.query"),
    ("document", "passage", "search_document", "retrieval.passage", "corpus"),
    ("classification", "topic"),
    ("clustering", "separation", "topic"),
    ("text-matching",),
]


def prompt_for(kind: str | None, prompts: Mapping[str, str], default: str) -> str:
    """A model that has no prompt for the kind reads such a text as it reads any other."""
    if kind is None or kind in prompts:
        return default if kind is None else prompts[kind]
    for names in _KINDS:
        if kind in names:
            return next((prompts[name] for name in names if name in prompts), default)
    known = ", ".join(dict.fromkeys(["query", "document", *prompts]))
    raise InputError(f"this model has no prompt for {kind[:40]!r}; choose from {known}")
