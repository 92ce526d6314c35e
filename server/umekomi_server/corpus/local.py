"""A Ray on this machine alone, which talks to no other."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

import ray
from ray._private import node, ray_constants

# Despite its name, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 makes Ray listen only on loopback, on Linux too.
_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextlib.contextmanager
def kept_private() -> Iterator[None]:
    """A Ray that is started within this block listens on loopback, and contacts no other address.

    Ray has no public way to do all of that, so setup.cfg holds it to the versions whose private names are these.
    """
    with (
        _environment(_ENVIRONMENT),
        # Ray read that variable when it was imported, so only its child processes see the new value.
        _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with usage reporting and the dashboard off, Ray starts the dashboard's process, which asks the cloud
        # providers' metadata addresses where it is running.
        _replaced(node.Node, "start_api_server", lambda *_, **__: None),
    ):
        yield


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)  # If Ray has renamed it, this fails before anything is started.
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Use the Ray that this process has already joined, else the one at the address, else a new local one."""
    if ray.is_initialized():
        yield
        return
    address = address or os.environ.get("RAY_ADDRESS")
    # It is kept private for the whole job, because Ray Data reads the settings again each time it runs.
    with contextlib.nullcontext() if address else kept_private():
        ray.init(address or "local", include_dashboard=False, logging_level=logging.WARNING)
        try:
            yield
        finally:
            ray.shutdown()
