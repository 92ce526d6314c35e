"""The operations on a CPU: oneDNN's matrix products, on weights that are packed once, and our kernels between them."""

from __future__ import annotations

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from umekomi_server.model.batch import Inputs
from umekomi_server.model.devices.cpu import kernels
from umekomi_server.model.devices.cpu.jit import cells_of
from umekomi_server.model.devices.cpu.simd import LANES
from umekomi_server.model.devices.ops import AddNorm, Linear, Ops

# oneDNN compiles code for each shape that it meets, at a millisecond and a megabyte or two apiece.
_STEPS = [(32, 2), (128, 8), (384, 16), (1024, 32), (2048, 64)]


class OneDnnOps(Ops):
    """LayerNorm and the residual stream stay in float32."""

    kernels = "oneDNN"

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(torch.device("cpu"))
        self._dtype, self.precision = dtype, str(dtype).removeprefix("torch.")
        self.lookup = torch.float32 if dtype == torch.float32 else torch.float16
        threads = torch.get_num_threads()
        self.shards = next(count for count in (4, 3, 2, 1) if threads % count == 0)
        if self.shards > 1:
            self.side_by_side = _shard_threads(self.shards, threads).map

    def rows_for(self, tokens: int) -> int:
        step = next((step for most, step in _STEPS if tokens <= most), 128)
        return -(-tokens // step) * step

    def linear(self, weight: Tensor, bias: Tensor, gelu: bool = False) -> Linear:
        dtype = self._dtype
        packed, bias = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), 1024), self.keep(bias, dtype)
        epilogue: tuple[str, list[float], str] = ("gelu", [], "none") if gelu else ("none", [], "")
        product = torch.ops.mkldnn._linear_pointwise.default
        return lambda x: product(x.to(dtype), packed, bias, *epilogue)

    def add_norm(self, gain: Tensor, bias: Tensor, eps: float) -> AddNorm:
        if len(gain) % LANES:
            return super().add_norm(gain, bias, eps)
        settings = self.keep(gain).numpy(), self.keep(bias).numpy(), eps

        def apply(x: Tensor, residual: Tensor, out: Tensor | None = None) -> Tensor:
            out = torch.empty_like(residual) if out is None else out
            kernels.add_norm(cells_of(x), residual.numpy(), *settings, out.numpy())
            return out

        return apply

    def attention(self, qkv: Tensor, inputs: Inputs, heads: int, reach: int | None = None) -> Tensor:
        rows, columns = qkv.shape
        if columns // 3 // heads % LANES:
            return super().attention(qkv, inputs, heads, reach)
        out = qkv.new_empty(rows, columns // 3)
        kernels.attention(cells_of(qkv), inputs.ends.numpy(), heads, rows if reach is None else reach, cells_of(out))
        return out


@functools.cache
def _shard_threads(shards: int, threads: int) -> ThreadPoolExecutor:
    """Cores that each take a part of a batch through all layers beat cores that meet after every operation."""
    everyone = threading.Barrier(shards)

    def take_share(_: int) -> None:
        torch.get_num_threads()  # A thread's first use of torch sets its count, so that must come before ours.
        torch.set_num_threads(threads // shards)
        everyone.wait()

    pool = ThreadPoolExecutor(shards, "umekomi-lane")
    list(pool.map(take_share, range(shards)))
    torch.set_num_threads(threads)  # which is also the count for any later thread
    return pool
