"""What a kind of device gives to the engine."""

from __future__ import annotations

from typing import Protocol

import numpy as np
import torch

from umekomi_server.model.architectures.base import Architecture
from umekomi_server.model.devices.ops import Ops
from umekomi_server.model.devices.pace import Pace
from umekomi_server.model.encoder import PackedEncoder
from umekomi_server.model.precision import Precision
from umekomi_shared.errors import SetupError

_REQUIREMENTS = {
    Precision.INT8: "the architectures of umekomi's own packed encoder, on a CPU with VNNI",
    Precision.BFLOAT16: "a CPU with AVX-512 bfloat16 or AMX",
}


class Event(Protocol):
    """A point in the work that was queued on a device."""

    def query(self) -> bool:
        """Whether the device has passed it."""

    def synchronize(self) -> None:
        """Wait until it has."""


class Device:
    """As it stands, this runs plain torch in float32 on any device that torch knows. A subclass adds fast paths."""

    pace = Pace(batch_seconds=0.2, first_batch_tokens=256, max_batch_tokens=4096, seconds_between_pauses=0.1)
    probe_tokens = 0  # how many random tokens a fast path must get right at start-up; see probe.py

    def __init__(self, name: str) -> None:
        self.torch_device = torch.device(name)

    @classmethod
    def available(cls) -> list[str]:
        """The names of this machine's devices of this kind, for `--device auto`."""
        return []

    def fast_precisions(self, asked: Precision | None, architecture: type[Architecture] | None) -> list[Precision]:
        """The precisions to try, the fastest first. Plain torch in float32 runs if none of them proves accurate.

        `asked` is None for `auto`, and `architecture` is None for a model that runs through transformers.
        """
        if asked in _REQUIREMENTS:
            raise SetupError(f"--precision {asked.value} is for {_REQUIREMENTS[asked]}")
        return []

    def ops(self, precision: Precision) -> Ops:
        """The operations for one of `fast_precisions`."""
        raise NotImplementedError

    def rival_ops(self, precision: Precision) -> Ops | None:
        """Other operations in that precision. They are timed at start-up, and taken if they are clearly faster."""
        return None

    def packed_encoder(self, architecture: Architecture, ops: Ops, hidden_size: int) -> PackedEncoder:
        return PackedEncoder(architecture, ops)

    def upload(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.torch_device)

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy to the CPU. If `record_event` gives events, the copy is complete only after the next one."""
        return tensor.cpu()

    def record_event(self) -> Event | None:
        """An event after all the work queued so far, or None if that work is known to be done."""
        return None
