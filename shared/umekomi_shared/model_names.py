"""The name by which a request chooses one of a server's models."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from umekomi_shared.errors import InputError, UnknownModelError

ANY_MODEL = "any"  # for clients that must send some name
_MAX_LENGTH = 4096  # A model may be served under its path.


def requested_model(name: Any) -> str:
    """The name as a request carries it, which is empty for the default model."""
    if name is None:
        return ""
    name = os.fspath(name) if isinstance(name, os.PathLike) else name
    if not isinstance(name, str) or len(name) > _MAX_LENGTH:
        raise InputError("model must be the name of one of the server's models")
    return "" if name == ANY_MODEL else name.encode(errors="backslashreplace").decode()


def unknown_model(name: str, served: Iterable[str]) -> UnknownModelError:
    choices = ", ".join(map(repr, served))
    return UnknownModelError(
        f"no model is served as {name[:200]!r}; choose from {choices}, or {ANY_MODEL!r} for the default"
    )
