"""Matrix products in int8 on a CPU, for those who trade some accuracy for speed.

Weights have a scale for each output. Inputs are centred and smoothed by channel, and then scaled token by token.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from umekomi_server.model.devices.cpu.jit import cells_of, kernel
from umekomi_server.model.devices.cpu.onednn import OneDnnOps
from umekomi_server.model.devices.cpu.simd import LANES, full, largest, load, store, total
from umekomi_server.model.devices.ops import Linear


class Int8Ops(OneDnnOps):
    """The first batch sets each product's smoothing for good, so it must be the fixed sample, in one lane."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.precision = "int8"

    def linear(self, weight: Tensor, bias: Tensor, gelu: bool = False) -> Linear:
        if any(size % LANES for size in weight.shape):
            raise ValueError(f"int8 needs widths that are multiples of {LANES}")
        linear = _Linear(weight.float(), bias.float(), self._dtype)
        return (lambda x: torch.ops.aten.gelu_(linear(x))) if gelu else linear


class _Linear:
    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        self._unquantized: tuple[Tensor, Tensor] | None = (weight, bias)  # until the first input
        self._dtype = dtype

    def __call__(self, x: Tensor) -> Tensor:
        if self._unquantized:
            self._fit(x.float(), *self._unquantized)
            self._unquantized = None
        small, ranges = torch.empty_like(x, dtype=torch.uint8), np.empty((len(x), 2), np.float32)
        _quantize(cells_of(x), self._middle, self._gain, ranges, small.numpy())
        sums = self._product(small)
        out = torch.empty_like(sums, dtype=self._dtype)
        _restore(sums.numpy(), ranges, self._weight_sums, self._bias, cells_of(out))
        return out

    def _fit(self, sample: Tensor, weight: Tensor, bias: Tensor) -> None:
        # Half of each channel's spread, on a log scale, moves into the weights (SmoothQuant, Xiao et al. 2023).
        spread, middle = torch.std_mean(sample, 0)
        smooth = (spread.clamp(min=spread.median() / 2 + 1e-6) / weight.std(0).clamp(min=1e-5)).sqrt()
        smoothed = weight * smooth
        scales = smoothed.abs().amax(1).clamp(min=1e-30) / 127
        whole = (smoothed / scales[:, None]).round()
        self._middle, self._gain = middle.numpy(), (1 / smooth).numpy()
        self._product = byte_product(whole.to(torch.int8), scales)
        self._weight_sums, self._bias = (whole.sum(1) * scales).numpy(), (bias + weight @ middle).numpy()


def byte_product(weight: Tensor, scales: Tensor) -> Linear:
    """From uint8 to float32, through int8 weights with a scale for each output."""
    packed, zeros = torch.ops.onednn.qlinear_prepack(weight, [512, weight.shape[1]]), torch.zeros(len(scales)).long()
    product = torch.ops.onednn.qlinear_pointwise.default
    unscaled, no_bias, no_epilogue = (1.0, 0), None, ("none", (), "")
    return lambda x: product(x, *unscaled, packed, scales, zeros, no_bias, *unscaled, torch.float32, *no_epilogue)


@kernel(grain=1 << 20)
def _quantize(part: int, parts: int, x: Any, middle: Any, gain: Any, ranges: Any, out: Any) -> None:
    """Each row of (x - middle) * gain becomes its lowest value plus a byte times a step. `ranges` gets those two."""
    rows, width = x.shape
    for row in range(part * rows // parts, (part + 1) * rows // parts):
        high, low, spoiled = full(0), full(0), full(0)
        for at in range(0, width, LANES):
            value = (load(x, row * width + at) - load(middle, at)) * load(gain, at)
            high, low = max(high, value), min(low, value)
            spoiled = spoiled + value * 0  # A byte can't be NaN, so the row's step must carry that on.
        lowest = -largest(low * -1)
        step = np.float32((largest(high) - lowest) / 255 + 1e-30 + total(spoiled))
        ranges[row] = lowest, step
        for at in range(0, width, LANES):
            value = (load(x, row * width + at) - load(middle, at)) * load(gain, at)
            store(out, row * width + at, (value - lowest) * (1 / step) + 0.5)


@kernel(grain=1 << 20)
def _restore(part: int, parts: int, sums: Any, ranges: Any, weight_sums: Any, bias: Any, out: Any) -> None:
    rows, width = sums.shape
    for row in range(part * rows // parts, (part + 1) * rows // parts):
        lowest, step = ranges[row]
        for at in range(0, width, LANES):
            shift = load(weight_sums, at) * lowest + load(bias, at)
            store(out, row * width + at, load(sums, row * width + at) * step + shift)
