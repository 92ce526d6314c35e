"""The server of umekomi. `Server` runs one from Python, and `Embedder` does its work with no sockets."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from umekomi_shared import __version__

if TYPE_CHECKING:
    from umekomi_server.embedder import Embedder
    from umekomi_server.server import Server

__all__ = ["Embedder", "Server", "__version__"]


def __getattr__(name: str) -> Any:
    # They are imported on first use, so that the server's own processes don't import what they don't need.
    if name not in __all__:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{name.lower()}"), name)
