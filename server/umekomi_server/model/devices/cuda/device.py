"""An NVIDIA GPU."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
import torch

from umekomi_server.model.architectures.base import Architecture
from umekomi_server.model.devices.base import Device, Event
from umekomi_server.model.devices.cuda.graphs import GraphedEncoder
from umekomi_server.model.devices.cuda.half import HalfOps
from umekomi_server.model.devices.ops import Ops
from umekomi_server.model.devices.pace import Pace
from umekomi_server.model.encoder import PackedEncoder
from umekomi_server.model.precision import Precision
from umekomi_shared.errors import SetupError

DEVICE_FILES = Path("/dev")


class CudaDevice(Device):
    # Batches are resized by their measured time, so a slower GPU gets smaller ones. The largest is 16,896 tokens, as
    # a batch may pass its size by half a piece. That gives each of an H100's 132 multiprocessors one tile of 128.
    pace = Pace(
        batch_seconds=0.007,
        first_batch_tokens=8192,
        max_batch_tokens=16_384,
        max_piece_tokens=1024,
        batches_in_flight=2,
        extra_chunks_in_flight=32,
        busy_polls=True,
    )
    probe_tokens = 4096

    def __init__(self, name: str) -> None:
        super().__init__("cuda:0" if name == "cuda" else name)
        if 0 < torch.cuda.device_count() <= self.torch_device.index or not (torch.cuda.is_available() or _has_a_gpu()):
            raise SetupError(f"there is no GPU {name}: torch {torch.__version__} sees {torch.cuda.device_count()}")
        try:
            torch.cuda.set_device(self.torch_device)
            torch.ones(1, device=self.torch_device).add_(1).item()
        except Exception as error:  # Its class depends on how torch was built.
            raise SetupError(_why_unusable(name, error)) from None
        # On older GPUs Triton uses no tensor cores, and takes minutes to compile its kernels without them.
        self._suits_triton = torch.cuda.get_device_capability(self.torch_device) >= (8, 0)
        # Otherwise cuBLAS may split a small product into parts, and add those in float16.
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

    @classmethod
    def available(cls) -> list[str]:
        """A GPU that torch can't use counts too, so that the start fails, and the server doesn't run on the CPU."""
        count = torch.cuda.device_count() if torch.cuda.is_available() else int(_has_a_gpu())
        return [f"cuda:{number}" for number in range(count)]

    def fast_precisions(self, asked: Precision | None, architecture: type[Architecture] | None) -> list[Precision]:
        return [Precision.FLOAT16] if asked is None else super().fast_precisions(asked, architecture)

    def ops(self, precision: Precision) -> Ops:
        if not self._suits_triton:
            return HalfOps(self.torch_device)
        from umekomi_server.model.devices.cuda.ops import TritonOps  # Triton may be missing where there is no GPU.

        return TritonOps(self.torch_device)

    def rival_ops(self, precision: Precision) -> Ops | None:
        return HalfOps(self.torch_device) if self._suits_triton else None

    def packed_encoder(self, architecture: Architecture, ops: Ops, hidden_size: int) -> PackedEncoder:
        if ops.max_shards:  # The shapes of its work depend on the windows' lengths, so no graph can capture it.
            return PackedEncoder(architecture, ops)
        return GraphedEncoder(architecture, ops, hidden_size)

    def upload(self, array: np.ndarray) -> torch.Tensor:
        # A copy from ordinary memory would wait for the batch that is running. One from pinned memory is queued.
        return torch.from_numpy(array).pin_memory().to(self.torch_device, non_blocking=True)

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to("cpu", non_blocking=True)

    def record_event(self) -> Event:
        event = torch.cuda.Event()
        event.record()
        return event


def _has_a_gpu() -> bool:
    """Whether NVIDIA's driver gives this machine or container one, and the user hasn't hidden it."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    return visible.startswith((*"0123456789", "GPU", "MIG")) and any(DEVICE_FILES.glob("nvidia[0-9]*"))


def _why_unusable(name: str, error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0][:200]
    if not torch.version.cuda:
        cause, remedy = "it was built for a CPU alone", "install a build of torch for CUDA"
    elif "out of memory" in cause:
        remedy = "free some of its memory"
    elif torch.cuda.is_available():
        remedy = "install a build of torch that has kernels for this GPU; pytorch.org lists them"
    else:
        remedy = f"update NVIDIA's driver to one for CUDA {torch.version.cuda}, or install torch for an older CUDA"
    return f"torch {torch.__version__} can't use the GPU {name} ({cause}); {remedy}, or pass --device cpu"
