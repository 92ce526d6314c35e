"""The kinds of device that a model can run on. Importing this module imports no torch."""

from __future__ import annotations

import pkgutil
from typing import Any

# By the name in --device, before any colon. `auto` takes the first kind that the machine has.
DEVICES = {
    "cuda": "umekomi_server.model.devices.cuda.device:CudaDevice",
    "cpu": "umekomi_server.model.devices.cpu.device:CpuDevice",
}


def device_class(name: str) -> Any:
    """The subclass of `Device` for a name such as cuda:1."""
    return pkgutil.resolve_name(DEVICES[name.partition(":")[0]])


def auto_devices() -> list[str]:
    """The names of the devices that `--device auto` stands for on this machine."""
    return next(filter(None, (device_class(kind).available() for kind in DEVICES)))
