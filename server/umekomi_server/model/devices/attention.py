"""The kinds of attention that an architecture can ask for, and each in plain torch."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from umekomi_server.model.batch import Inputs

_ANY_DISTANCE = 1 << 24


class AttentionSpec(NamedTuple):
    """A row of the input holds a token's queries, then its keys, then its values."""

    num_heads: int
    head_size: int
    sliding_window: int | None = None  # how many tokens on each side a token attends to; None is its whole window
    rotary: Tensor | None = None  # rotary positions, on the device: (position, cosine or sine, head size / 2)
    heads_per_key: int = 1  # So many heads of queries share one of keys and values.
    is_causal: bool = False  # A token attends to none after it.
    scale: float | None = None  # of the scores; None is 1 / sqrt(head size)
    # An RMSNorm of each head of queries and of keys, before its rotary positions. On the device: (head, head size).
    head_gains: Tensor | None = None
    head_eps: float = 0.0
    # DeBERTa's relative positions: (query or key, distance, head, head size). A score gains the token's query times the
    # distance's key, and the other token's key times the distance's query. The middle row is for a distance of 0, and
    # later rows are for keys that come before the query.
    relative: Tensor | None = None

    @property
    def num_key_heads(self) -> int:
        return self.num_heads // self.heads_per_key

    @property
    def reach(self) -> tuple[int, int]:
        """How many tokens before it and after it a token attends to."""
        distance = _ANY_DISTANCE if self.sliding_window is None else self.sliding_window
        return distance, 0 if self.is_causal else distance

    @property
    def score_scale(self) -> float:
        return self.scale or self.head_size**-0.5


def rotary_table(frequencies: Tensor, max_length: int) -> Tensor:
    angles = torch.outer(torch.arange(max_length).float(), frequencies)
    return torch.stack([angles.cos(), angles.sin()], 1)


def rotary_frequencies(theta: float, head_size: int) -> Tensor:
    return 1.0 / theta ** (torch.arange(0, head_size, 2).float() / head_size)


def rotate(qkv: Tensor, inputs: Inputs, spec: AttentionSpec, rotary: Tensor) -> None:
    cos, sin = rotary.index_select(0, inputs.positions)[:, None].unbind(2)
    heads = qkv.view(len(qkv), -1, spec.head_size)[:, : spec.num_heads + spec.num_key_heads]
    normed = heads
    if spec.head_gains is not None:
        normed = F.rms_norm(heads.float(), heads.shape[2:], eps=spec.head_eps).mul_(spec.head_gains)
    first, second = normed.chunk(2, 2)
    rotated = torch.addcmul(first * cos, second, sin, value=-1), torch.addcmul(second * cos, first, sin)
    for half, values in zip(heads.chunk(2, 2), rotated):
        half.copy_(values)


def attend(qkv: Tensor, inputs: Inputs, spec: AttentionSpec, dtype: torch.dtype = torch.float32) -> Tensor:
    """Windows of equal length run together as one ordinary batch."""
    out, start = qkv.new_zeros(len(qkv), spec.num_heads * spec.head_size), 0
    for length, count in inputs.length_groups:
        end = start + length * count
        query, key, value = split_heads(qkv[start:end], count, spec, dtype)
        bias = score_bias(query, key, spec)
        attended = F.scaled_dot_product_attention(query, key, value, bias, scale=spec.score_scale)
        out[start:end].view(count, length, spec.num_heads, -1).copy_(attended.transpose(1, 2))
        start = end
    return out


def split_heads(
    qkv: Tensor, count: int, spec: AttentionSpec, dtype: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, keys and values of `count` windows of one length, each as (window, head, token, head size)."""
    heads = qkv.to(dtype).view(count, len(qkv) // count, -1, spec.head_size).transpose(1, 2)
    query, key, value = heads.split([spec.num_heads, spec.num_key_heads, spec.num_key_heads], 1)
    if spec.heads_per_key > 1:
        key, value = (shared.repeat_interleave(spec.heads_per_key, 1) for shared in (key, value))
    return query, key, value


def score_bias(query: Tensor, key: Tensor, spec: AttentionSpec) -> Tensor | None:
    """What is added to the scaled scores. It is minus infinity where a key is out of reach."""
    length, (before, after) = query.shape[2], spec.reach
    if spec.relative is not None:
        middle, places = spec.relative.shape[1] // 2, torch.arange(length, device=query.device)
        queries, keys = spec.relative[:, middle - length + 1 : middle + length].permute(0, 2, 3, 1) * spec.score_scale
        rows = (places[:, None] - places + length - 1).expand(*query.shape[:3], length)
        return (query @ keys).gather(3, rows) + (key @ queries).gather(3, rows.mT).mT
    if min(before, after) >= length - 1:
        return None
    is_visible = torch.ones(length, length, dtype=torch.bool, device=query.device).tril_(after).triu_(-before)
    return torch.where(is_visible, 0.0, -torch.inf).to(query.dtype)
