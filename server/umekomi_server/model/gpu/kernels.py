"""The operations on a GPU: float16, with Triton kernels for what cuBLAS doesn't do."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from umekomi_server.model.batch import Inputs
from umekomi_server.model.ops import AddNorm, Linear, Ops

_QUERIES, _KEYS = 64, 32


@triton.jit
def _add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    lane = tl.arange(0, LANES)
    used = lane < WIDTH
    place = tl.program_id(0) * WIDTH + lane
    total = tl.load(x + place, used, 0.0).to(tl.float32) + tl.load(residual + place, used, 0.0).to(tl.float32)
    deviation = tl.where(used, total - tl.sum(total) / WIDTH, 0.0)
    unit = deviation * tl.rsqrt(tl.sum(deviation * deviation) / WIDTH + eps)
    tl.store(out + place, unit * tl.load(gain + lane, used) + tl.load(bias + lane, used), used)


@triton.jit(do_not_specialize=["tokens", "reach"])
def _attention(
    qkv: tl.tensor, starts: tl.tensor, ends: tl.tensor, out: tl.tensor,
    tokens: tl.tensor, reach: tl.tensor, scale: tl.tensor,
    WIDTH: tl.constexpr, HEAD: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    # One program takes a tile of queries, whichever texts they belong to, so the grid depends only on the token count.
    row = tl.program_id(1) * QUERIES + tl.arange(0, QUERIES)
    column = tl.program_id(0) * HEAD + tl.arange(0, HEAD)
    in_batch = row < tokens
    low = tl.maximum(tl.load(starts + row, in_batch, 0), row - reach)
    high = tl.minimum(tl.load(ends + row, in_batch, 0), row + reach + 1)
    # Padding has an empty range. It is never read as a key, so what it holds can't reach a text.
    length = tl.maximum(high - low, 0).to(tl.uint32)
    first, stop = tl.min(tl.where(low < high, low, tokens)), tl.max(high)
    query = tl.load(qkv + row[:, None] * (3 * WIDTH) + column[None, :], in_batch[:, None], 0.0)
    best = tl.full([QUERIES], -1e30, tl.float32)
    mass = tl.zeros([QUERIES], tl.float32)
    blend = tl.zeros([QUERIES, HEAD], tl.float32)
    for at in range(first, stop, KEYS):  # Triton loads ahead in a for loop, and not in a while loop.
        other = at + tl.arange(0, KEYS)
        cells = qkv + other[:, None] * (3 * WIDTH) + column[None, :]
        key = tl.load(cells + WIDTH, (other < stop)[:, None], 0.0)
        value = tl.load(cells + 2 * WIDTH, (other < stop)[:, None], 0.0)
        # Unsigned, a key before the range lies far beyond it, so one comparison tests both ends.
        seen = (other[None, :] - low[:, None]).to(tl.uint32) < length[:, None]
        score = tl.where(seen, tl.dot(query, tl.trans(key)), float("-inf"))
        raised = tl.maximum(best, tl.max(score, 1) * scale)
        share, shrink = tl.exp2(score * scale - raised[:, None]), tl.exp2(best - raised)
        mass = mass * shrink + tl.sum(share, 1)
        # 0 * inf is NaN, so an infinite value spoils the tile's other texts too. The engine runs those again.
        blend = tl.dot(share.to(value.dtype), value, blend * shrink[:, None])
        best = raised
    mass = tl.where(low < high, mass, 1.0)
    tl.store(out + row[:, None] * WIDTH + column[None, :], blend * (1 / mass)[:, None], in_batch[:, None])


@triton.jit(do_not_specialize=["tokens"])
def _linear_gelu(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    WIDTH: tl.constexpr, INNER: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    # cuBLASLt's own epilogue is GELU's tanh form, which moves real BERT's token vectors to a cosine of 0.9996.
    row = tl.program_id(1) * TILE + tl.arange(0, TILE)
    unit = tl.program_id(0) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, WIDTH, STEP):
        part = start + tl.arange(0, STEP)
        inputs = tl.load(x + row[:, None] * WIDTH + part[None, :], row[:, None] < tokens, 0.0)
        total = tl.dot(inputs, tl.load(weight + unit[None, :] * WIDTH + part[:, None]), total)
    total += tl.load(bias + unit)[None, :]
    # A fit of the normal distribution's logit, within 3e-5 of exact GELU and much cheaper than erf.
    square = tl.minimum(total * total, 36.0)
    gelu = tl.fdiv(total, 1 + tl.exp2(total * ((0.0010238 * square - 0.10683446) * square - 2.3010568)))
    tl.store(out + row[:, None] * INNER + unit[None, :], gelu, row[:, None] < tokens)


class TritonOps(Ops):
    precision, kernels = "float16", "Triton"
    stream = lookup = torch.float16
    lanes, bears_capture = 0, True

    def linear(self, weight: Tensor, bias: Tensor, gelu: bool = False) -> Linear:
        weight, bias = self.keep(weight, torch.float16), self.keep(bias, torch.float16)
        inner, width = weight.shape
        if not gelu:
            return lambda x: F.linear(x.half(), weight, bias)
        if inner % 128 or width % 32:
            return lambda x: F.gelu(F.linear(x.half(), weight, bias))

        def apply(x: Tensor) -> Tensor:
            out = weight.new_empty(len(x), inner)
            tile, warps = (128, 8) if len(x) > 512 else (64, 4)
            _linear_gelu[inner // tile, triton.cdiv(len(x), tile)](
                x.half(), weight, bias, out, len(x), width, inner, tile, 32 if width % 64 else 64,
                num_warps=warps, num_stages=3,
            )  # fmt: skip
            return out

        return apply

    def add_norm(self, gain: Tensor, bias: Tensor, eps: float) -> AddNorm:
        gain, bias, width = self.keep(gain), self.keep(bias), len(gain)
        lanes = triton.next_power_of_2(width)

        def apply(x: Tensor, residual: Tensor, out: Tensor | None = None) -> Tensor:
            out = torch.empty_like(x) if out is None else out
            _add_norm[(len(x),)](x, residual, gain, bias, out, eps, width, lanes, num_warps=2)
            return out

        return apply

    def attention(self, qkv: Tensor, inputs: Inputs, heads: int, reach: int | None = None) -> Tensor:
        tokens, width = len(qkv), qkv.shape[1] // 3
        out, head = qkv.new_empty(tokens, width), width // heads
        scale = math.log2(math.e) / math.sqrt(head)
        _attention[heads, triton.cdiv(tokens, _QUERIES)](
            qkv, inputs.starts, inputs.ends, out, tokens, 1 << 24 if reach is None else reach, scale,
            width, head, _QUERIES, _KEYS, num_warps=4, num_stages=3,
        )  # fmt: skip
        return out
