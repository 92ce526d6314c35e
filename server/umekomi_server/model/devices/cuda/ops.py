"""The operations on a GPU: float16, with Triton kernels for what cuBLAS doesn't do."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import triton
from torch import Tensor

from umekomi_server.model.batch import Inputs
from umekomi_server.model.devices.attention import AttentionSpec
from umekomi_server.model.devices.cuda import kernels
from umekomi_server.model.devices.cuda.half import HalfOps
from umekomi_server.model.devices.ops import (
    ACTIVATIONS,
    Activation,
    AddNorm,
    Attention,
    Function,
    Matrix,
    Ops,
    PreNorm,
    halves,
    stacked,
)

_QUERIES, _KEYS = 64, 32  # in one tile of the attention kernel
# Each activation is x / (1 + 2 ** (x * (a + b * x**2 + c * x**4))). For exact GELU that is a fit, within 3e-5, and much
# cheaper than erf. cuBLASLt can fuse only the tanh form, which moves real BERT's token vectors to a cosine of 0.9996.
_COEFFICIENTS = {
    Activation.GELU: (-2.3010568, -0.10683446, 0.0010238),
    Activation.TANH_GELU: (-2.3022082, -0.10294324, 0.0),
    Activation.SILU: (-math.log2(math.e), 0.0, 0.0),
}


class TritonOps(HalfOps):
    """The shapes of all its work depend on the number of tokens alone, so a CUDA graph can capture it."""

    library = "Triton"
    max_shards = None

    def for_layer(self, number: int) -> Ops:
        return SplitOps(self.device) if number < self.split_layers else self

    def linear(self, weight: Matrix, bias: Tensor, activation: Activation = Activation.NONE) -> Function:
        whole = stacked(weight)
        if activation is not Activation.NONE and _fills_tiles(*whole.shape):
            return self._activated_linear(whole, bias, activation, is_gated=False)
        return super().linear(whole, bias, activation)

    def gated_linear(self, weight: Matrix, bias: Tensor, activation: Activation) -> Function:
        if not _fills_tiles(len(bias), halves(weight)[0].shape[1]):
            return super().gated_linear(weight, bias, activation)
        # Interleave the two halves, so that each output and its gate lie in the same tile.
        weight, bias = (torch.stack(halves(both), 1).flatten(0, 1) for both in (weight, bias))
        return self._activated_linear(weight, bias, activation, is_gated=True)

    def add_norm(self, gain: Tensor, bias: Tensor, eps: float) -> AddNorm:
        launch = self._norm_kernel(gain, bias, eps)
        return lambda x, residual, out=None: launch(
            x, residual, None, torch.empty_like(residual) if out is None else out
        )

    def pre_norm(self, gain: Tensor, bias: Tensor, eps: float, is_rms: bool = False) -> PreNorm:
        launch = self._norm_kernel(gain, bias, eps, is_rms)

        def apply(x: Tensor, update: Tensor | None = None) -> tuple[Tensor, Tensor]:
            sums = None if update is None else torch.empty_like(x)
            return x if sums is None else sums, launch(x, update, sums, torch.empty_like(x, dtype=self.hidden_dtype))

        return apply

    def rotate(self, qkv: Tensor, inputs: Inputs, spec: AttentionSpec, rotary: Tensor) -> None:
        shape = spec.num_heads + spec.num_key_heads, spec.head_size // 2
        kernels.rotate[(len(qkv),)](
            qkv, inputs.positions, rotary, spec.head_gains, spec.head_eps,
            qkv.shape[1], *shape, *map(triton.next_power_of_2, shape),
        )  # fmt: skip

    def attend(self, spec: AttentionSpec) -> Attention:
        relative = None if spec.relative is None else self.to_device(spec.relative, self.hidden_dtype)
        distances, scale = 0 if relative is None else relative.shape[1], math.log2(math.e) * spec.score_scale
        width, lanes = spec.num_heads * spec.head_size, max(16, triton.next_power_of_2(spec.head_size))

        def apply(qkv: Tensor, inputs: Inputs) -> Tensor:
            out = qkv.new_empty(len(qkv), width)
            # Most GPUs have under 100 KB of shared memory.
            stages = 3 if lanes * qkv.itemsize <= 256 and relative is None else 1
            kernels.attention[spec.num_heads, triton.cdiv(len(qkv), _QUERIES)](
                qkv, inputs.starts, inputs.ends, relative, out, len(qkv), *spec.reach, distances, scale,
                width, spec.head_size, spec.heads_per_key, lanes, _QUERIES, _KEYS, num_warps=4, num_stages=stages,
            )  # fmt: skip
            return out

        return apply

    def _activated_linear(self, weight: Tensor, bias: Tensor, activation: Activation, is_gated: bool) -> Function:
        weight, bias = self.to_device(weight, torch.float16), self.to_device(bias)
        units, width = weight.shape
        inner = units // 2 if is_gated else units

        def apply(x: Tensor) -> Tensor:
            out = weight.new_empty(len(x), inner)
            tile, warps = _tile_and_warps(len(x))
            kernels.activated_linear[units // tile, triton.cdiv(len(x), tile)](
                x.half(), weight, bias, out, len(x), width, inner, tile, 32 if width % 64 else 64, is_gated,
                *_COEFFICIENTS[activation], num_warps=warps, num_stages=3,
            )  # fmt: skip
            return out

        return apply

    def _norm_kernel(self, gain: Tensor, bias: Tensor, eps: float, is_rms: bool = False) -> Callable[..., Tensor]:
        gain, bias, width = self.to_device(gain), self.to_device(bias), len(gain)
        lanes = triton.next_power_of_2(width)

        def launch(x: Tensor, residual: Tensor | None, sums: Tensor | None, out: Tensor) -> Tensor:
            kernels.add_norm[(len(x),)](x, residual, gain, bias, sums, out, eps, width, lanes, is_rms, num_warps=2)
            return out

        return launch


class SplitOps(TritonOps):
    """For layers whose values overflow float16, or whose rounding the model multiplies. Values stay in float32.

    Products still run on tensor cores. Each factor is split into its float16 value and a float16 remainder, which takes
    three products in place of one.
    """

    hidden_dtype = torch.float32
    gated_linear = Ops.gated_linear

    def linear(self, weight: Matrix, bias: Tensor, activation: Activation = Activation.NONE) -> Function:
        weight = stacked(weight)
        rounded = self.to_device(weight, torch.float16)
        remainder, bias = (self.to_device(weight) - rounded).half(), self.to_device(bias)
        (units, width), activate = weight.shape, ACTIVATIONS[activation]

        def apply(x: Tensor) -> Tensor:
            out, largest = bias.new_empty(len(x), units), torch.linalg.vector_norm(x, math.inf, 1)
            tile, warps = _tile_and_warps(len(x))
            kernels.split_linear[triton.cdiv(units, tile), triton.cdiv(len(x), tile)](
                x, largest, rounded, remainder, bias, out, len(x), width, units, tile, 32, num_warps=warps, num_stages=3
            )
            return activate(out)

        return apply


def _tile_and_warps(tokens: int) -> tuple[int, int]:
    return (128, 8) if tokens > 512 else (64, 4)


def _fills_tiles(units: int, width: int) -> bool:
    return not (units % 128 or width % 32)
