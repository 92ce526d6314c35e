"""The few operations that an encoder is written over, and their form in plain torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from umekomi_server.model.batch import Inputs

Linear = Callable[[Tensor], Tensor]


class AddNorm(Protocol):
    def __call__(self, x: Tensor, residual: Tensor, out: Tensor | None = None) -> Tensor: ...


class PreNorm(Protocol):
    def __call__(self, x: Tensor, update: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The float32 residual stream with the update added, and its norm as the input of a linear layer."""


class Ops:
    """Plain torch in float32, which runs anywhere and is what the others are checked against."""

    precision, kernels = "float32", "torch"
    stream = torch.float32  # the type of what passes between layers
    lookup = torch.float32  # the type of the embedding table
    shards = 1  # Its attention needs windows sorted by length.
    bears_capture = False  # in a CUDA graph, which needs shapes that depend on the token count alone
    side_by_side: Callable[..., Iterable[Any]] = map

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __str__(self) -> str:
        return f"{self.precision} ({self.kernels})"

    def keep(self, tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return tensor.to(self.device, dtype, copy=True)

    def linear(self, weight: Tensor, bias: Tensor, gelu: bool = False) -> Linear:
        weight, bias = self.keep(weight), self.keep(bias)
        return (lambda x: F.gelu(F.linear(x, weight, bias))) if gelu else (lambda x: F.linear(x, weight, bias))

    def gated_linear(self, weight: Tensor, bias: Tensor) -> Linear:
        """GELU of the first half of the outputs, times the second half."""
        inner = len(weight) // 2
        expand, gate = self.linear(weight[:inner], bias[:inner], gelu=True), self.linear(weight[inner:], bias[inner:])
        return lambda x: expand(x) * gate(x)

    def norm(self, gain: Tensor, bias: Tensor, eps: float) -> Linear:
        gain, bias = self.keep(gain), self.keep(bias)
        return lambda x: F.layer_norm(x.float(), gain.shape, gain, bias, eps)

    def add_norm(self, gain: Tensor, bias: Tensor, eps: float) -> AddNorm:
        norm = self.norm(gain, bias, eps)

        def apply(x: Tensor, residual: Tensor, out: Tensor | None = None) -> Tensor:
            y = norm(x.float().add_(residual))
            return y if out is None else out.copy_(y)

        return apply

    def pre_norm(self, gain: Tensor, bias: Tensor, eps: float) -> PreNorm:
        norm = self.norm(gain, bias, eps)

        def apply(x: Tensor, update: Tensor | None = None) -> tuple[Tensor, Tensor]:
            x = x if update is None else x + update
            return x, norm(x)

        return apply

    def rotate(self, qkv: Tensor, inputs: Inputs, heads: int, turns: Tensor) -> Tensor:
        """Turns the queries and keys in place. `turns` has each position's cosines, and then its sines."""
        cos, sin = turns.index_select(0, inputs.positions)[:, None].unbind(2)
        first, second = qkv.view(len(qkv), 3 * heads, 2, -1)[:, : 2 * heads].unbind(2)
        turned = torch.addcmul(first * cos, second, sin, value=-1)
        second.copy_(torch.addcmul(second * cos, first, sin))
        first.copy_(turned)
        return qkv

    def rows_for(self, tokens: int) -> int:
        """The size that a batch is padded to."""
        return tokens

    def attention(self, qkv: Tensor, inputs: Inputs, heads: int, reach: int | None = None) -> Tensor:
        """Each token attends to its own window, and with `reach` only to that many tokens on each side."""
        out = qkv.new_zeros(len(qkv), qkv.shape[1] // 3)
        start = 0
        for length, count in inputs.runs:
            end = start + length * count
            query, key, value = qkv[start:end].float().view(count, length, 3, heads, -1).permute(2, 0, 3, 1, 4).unbind()
            mask = None
            if reach is not None and length > reach + 1:
                mask = torch.ones(length, length, dtype=torch.bool, device=self.device).tril_(reach).triu_(-reach)
            mixed = F.scaled_dot_product_attention(query, key, value, mask)
            out[start:end].view(count, length, heads, -1).copy_(mixed.transpose(1, 2))
            start = end
        return out
