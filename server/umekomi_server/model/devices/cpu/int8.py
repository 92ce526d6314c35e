"""Linear layers in int8 on a CPU, for those who trade some accuracy for speed.

Weights have a scale for each output. Inputs are centred and smoothed by channel, and then scaled token by token.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from umekomi_server.model.devices.cpu.jit import as_numpy, kernel
from umekomi_server.model.devices.cpu.onednn import OneDnnOps
from umekomi_server.model.devices.cpu.simd import LANES, full, largest, load, store, total
from umekomi_server.model.devices.ops import Activation, Function
from umekomi_server.model.precision import Precision

_IN_PLACE_ACTIVATIONS: dict[Activation, Function] = {
    Activation.NONE: lambda x: x,
    Activation.GELU: torch.ops.aten.gelu_,
}


class Int8Ops(OneDnnOps):
    """`dtype` is the type of what passes between the linear layers."""

    needs_calibration = True

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.precision = Precision.INT8
        self._layers: list[Int8Linear] = []

    @contextlib.contextmanager
    def calibrating(self) -> Iterator[None]:
        for layer in self._layers:
            layer.is_calibrating = True
        yield
        for layer in self._layers:
            layer.is_calibrating = False

    def linear(self, weight: Tensor, bias: Tensor, activation: Activation = Activation.NONE) -> Function:
        if any(size % LANES for size in weight.shape):
            raise ValueError(f"int8 needs widths that are multiples of {LANES}")
        self._layers.append(linear := Int8Linear(weight.float(), bias.float(), self._dtype))
        activate = _IN_PLACE_ACTIVATIONS[activation]
        return lambda x: activate(linear(x))


class Int8Linear:
    """It can run only once it has been calibrated, which also frees its float32 weights."""

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        self._float32_weights = (weight, bias)
        self._dtype = dtype
        self.is_calibrating = False

    def __call__(self, x: Tensor) -> Tensor:
        if self.is_calibrating:
            self._calibrate(x.float(), *self._float32_weights)
            del self._float32_weights
        quantized, ranges = torch.empty_like(x, dtype=torch.uint8), np.empty((len(x), 2), np.float32)
        _quantize(as_numpy(x), self._mean, self._gain, ranges, quantized.numpy())
        sums = self._matmul(quantized)
        out = torch.empty_like(sums, dtype=self._dtype)
        _dequantize(sums.numpy(), ranges, self._weight_sums, self._bias, as_numpy(out))
        return out

    def _calibrate(self, sample: Tensor, weight: Tensor, bias: Tensor) -> None:
        # SmoothQuant (Xiao et al., 2023): an input channel with large values is scaled down, and its weights up.
        deviation, mean = torch.std_mean(sample, 0)
        smoothing = (deviation.clamp(min=deviation.median() / 2 + 1e-6) / weight.std(0).clamp(min=1e-5)).sqrt()
        smoothed = weight * smoothing
        scales = smoothed.abs().amax(1).clamp(min=1e-30) / 127
        integers = (smoothed / scales[:, None]).round()
        self._mean, self._gain = mean.numpy(), (1 / smoothing).numpy()
        self._matmul = int8_matmul(integers.to(torch.int8), scales)
        self._weight_sums, self._bias = (integers.sum(1) * scales).numpy(), (bias + weight @ mean).numpy()


def int8_matmul(weight: Tensor, scales: Tensor) -> Function:
    """From uint8 inputs to float32 outputs, through int8 weights with a scale for each output."""
    packed, zeros = torch.ops.onednn.qlinear_prepack(weight, [512, weight.shape[1]]), torch.zeros(len(scales)).long()
    matmul = torch.ops.onednn.qlinear_pointwise.default
    unscaled, no_bias, no_post_op = (1.0, 0), None, ("none", (), "")
    return lambda x: matmul(x, *unscaled, packed, scales, zeros, no_bias, *unscaled, torch.float32, *no_post_op)


@kernel(grain=1 << 20)
def _quantize(part: int, parts: int, x: Any, mean: Any, gain: Any, ranges: Any, out: Any) -> None:
    """Write each row of (x - mean) * gain as lowest + byte * step. `ranges` gets each row's lowest and step."""
    rows, width = x.shape
    for row in range(part * rows // parts, (part + 1) * rows // parts):
        high, low, not_finite = full(0), full(0), full(0)
        for at in range(0, width, LANES):
            value = (load(x, row * width + at) - load(mean, at)) * load(gain, at)
            high, low = max(high, value), min(low, value)
            not_finite = not_finite + value * 0  # A byte can't hold NaN, so the row's step is made NaN instead.
        lowest = -largest(low * -1)
        step = np.float32((largest(high) - lowest) / 255 + 1e-30 + total(not_finite))
        ranges[row] = lowest, step
        for at in range(0, width, LANES):
            value = (load(x, row * width + at) - load(mean, at)) * load(gain, at)
            store(out, row * width + at, (value - lowest) * (1 / step) + 0.5)


@kernel(grain=1 << 20)
def _dequantize(part: int, parts: int, sums: Any, ranges: Any, weight_sums: Any, bias: Any, out: Any) -> None:
    rows, width = sums.shape
    for row in range(part * rows // parts, (part + 1) * rows // parts):
        lowest, step = ranges[row]
        for at in range(0, width, LANES):
            shift = load(weight_sums, at) * lowest + load(bias, at)
            store(out, row * width + at, load(sums, row * width + at) * step + shift)
