"""A CPU, and the precisions that its instructions make fast."""

from __future__ import annotations

import numpy as np
import torch

from umekomi_server.model.architectures.base import Architecture
from umekomi_server.model.devices.base import Device
from umekomi_server.model.devices.ops import Ops
from umekomi_server.model.precision import Precision


class CpuDevice(Device):
    @classmethod
    def available(cls) -> list[str]:
        return ["cpu"]

    def fast_precisions(self, asked: Precision | None, architecture: type[Architecture] | None) -> list[Precision]:
        float32 = [Precision.FLOAT32] if architecture and torch.backends.mkldnn.is_available() else []
        int16 = [Precision.INT16] if architecture and has_avx2() else []
        # `auto` never takes bfloat16: it moves the vectors of a few real texts far, and no sample can find those.
        if asked is None:
            return int16 + float32
        if (asked is Precision.BFLOAT16 and has_bfloat16()) or (
            asked is Precision.INT8 and architecture and has_vnni()
        ):
            return [asked, *int16, *float32]
        return super().fast_precisions(asked, architecture) + float32

    def ops(self, precision: Precision) -> Ops:
        # These import Numba, which takes a while and which a model on a GPU doesn't need.
        from umekomi_server.model.devices.cpu.integer import IntegerOps
        from umekomi_server.model.devices.cpu.onednn import OneDnnOps

        if precision in (Precision.INT16, Precision.INT8):
            return IntegerOps(precision)
        return OneDnnOps(torch.bfloat16 if precision is Precision.BFLOAT16 else torch.float32)

    def upload(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array)


def has_bfloat16() -> bool:
    """Without these instructions oneDNN emulates bfloat16, which is slower than float32."""
    return _has_any("avx512_bf16", "amx_tile")


def has_avx2() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx2"))


def has_vnni() -> bool:
    """Without these instructions, sums of int8 products saturate."""
    return _has_any("avx512_vnni") or bool(torch.cpu.get_capabilities().get("avx_vnni"))


def _has_any(*features: str) -> bool:
    # ATEN_CPU_CAPABILITY can hold torch to an older instruction set than the CPU has.
    uses_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return uses_avx512 and any(map(torch.cpu.get_capabilities().get, features))
