"""float16 in plain torch, on cuBLAS and torch's own attention.

This is for GPUs on whose tensor cores Triton can't run, such as the T4, and for machines that have no C compiler.
"""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from umekomi_server.model.devices.attention import AttentionSpec, attend
from umekomi_server.model.devices.ops import (
    ACTIVATIONS,
    Activation,
    AddNorm,
    Attention,
    Function,
    Matrix,
    Ops,
    stacked,
    write_into,
)
from umekomi_server.model.precision import Precision


class HalfOps(Ops):
    precision = Precision.FLOAT16
    hidden_dtype = torch.float16

    def for_layer(self, number: int) -> Ops:
        return Ops(self.device) if number < self.split_layers else self

    def linear(self, weight: Matrix, bias: Tensor, activation: Activation = Activation.NONE) -> Function:
        weight, bias = self.to_device(stacked(weight), torch.float16), self.to_device(bias, torch.float16)
        activate = ACTIVATIONS[activation]
        return lambda x: activate(F.linear(x.half(), weight, bias))

    def add_norm(self, gain: Tensor, bias: Tensor, eps: float) -> AddNorm:
        in_float32 = super().add_norm(gain, bias, eps)
        return lambda x, residual, out=None: write_into(out, in_float32(x, residual).to(residual.dtype))

    def attend(self, spec: AttentionSpec) -> Attention:
        relative = None if spec.relative is None else self.to_device(spec.relative, torch.float16)
        return functools.partial(attend, spec=spec._replace(relative=relative), dtype=torch.float16)
