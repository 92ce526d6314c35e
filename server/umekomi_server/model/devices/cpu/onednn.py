"""The operations on a CPU: oneDNN for the linear layers, and our Numba kernels for what lies between them."""

from __future__ import annotations

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from umekomi_server.model.batch import Inputs
from umekomi_server.model.devices.cpu import kernels
from umekomi_server.model.devices.cpu.jit import as_numpy
from umekomi_server.model.devices.cpu.simd import LANES
from umekomi_server.model.devices.ops import Activation, AddNorm, AttentionSpec, Function, Ops
from umekomi_server.model.precision import Precision

# oneDNN compiles code for each new shape, at a millisecond and a megabyte or two each. So batches are padded to few
# sizes. Each pair is (up to this many tokens, pad to a multiple of this).
_PADDING_STEPS = [(32, 2), (128, 8), (384, 16), (1024, 32), (2048, 64)]
# Each activation as the arguments of oneDNN's fused "post-op".
_POST_OPS: dict[Activation, tuple[str, list[float], str]] = {
    Activation.NONE: ("none", [], ""),
    Activation.GELU: ("gelu", [], "none"),
}


class OneDnnOps(Ops):
    """Linear layers and attention run in `dtype`. LayerNorm and the residual stream stay in float32."""

    library = "oneDNN"

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(torch.device("cpu"))
        self._dtype = dtype
        if dtype == torch.bfloat16:
            self.precision, self.embedding_dtype = Precision.BFLOAT16, torch.float16
        threads = torch.get_num_threads()
        self.max_shards = shards = next(count for count in (4, 3, 2, 1) if threads % count == 0)
        if shards > 1:
            self.map_shards = _shard_threads(shards, threads).map

    def padded_rows(self, tokens: int) -> int:
        step = next((step for max_tokens, step in _PADDING_STEPS if tokens <= max_tokens), 128)
        return -(-tokens // step) * step

    def linear(self, weight: Tensor, bias: Tensor, activation: Activation = Activation.NONE) -> Function:
        dtype, post_op = self._dtype, _POST_OPS[activation]
        packed, bias = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), 1024), self.to_device(bias, dtype)
        matmul = torch.ops.mkldnn._linear_pointwise.default
        return lambda x: matmul(x.to(dtype), packed, bias, *post_op)

    def add_norm(self, gain: Tensor, bias: Tensor, eps: float) -> AddNorm:
        if len(gain) % LANES:
            return super().add_norm(gain, bias, eps)
        parameters = self.to_device(gain).numpy(), self.to_device(bias).numpy(), eps

        def apply(x: Tensor, residual: Tensor, out: Tensor | None = None) -> Tensor:
            out = torch.empty_like(residual) if out is None else out
            kernels.add_norm(as_numpy(x), residual.numpy(), *parameters, out.numpy())
            return out

        return apply

    def attend(self, qkv: Tensor, inputs: Inputs, spec: AttentionSpec) -> Tensor:
        rows, hidden_size = len(qkv), qkv.shape[1] // 3
        if hidden_size // spec.num_heads % LANES:
            return super().attend(qkv, inputs, spec)
        out = qkv.new_empty(rows, hidden_size)
        sliding_window = rows if spec.sliding_window is None else spec.sliding_window
        kernels.attention(as_numpy(qkv), inputs.ends.numpy(), spec.num_heads, sliding_window, as_numpy(out))
        return out


@functools.cache
def _shard_threads(shards: int, threads: int) -> ThreadPoolExecutor:
    """A thread for each shard, with an equal share of torch's threads.

    Cores that each take their own shard through all layers are faster than cores that share every operation, and so
    must wait for each other after each.
    """
    all_started = threading.Barrier(shards)

    def take_share(_: int) -> None:
        torch.get_num_threads()  # torch sets a thread's count on its first call, which would undo the next line.
        torch.set_num_threads(threads // shards)
        all_started.wait()

    pool = ThreadPoolExecutor(shards, "umekomi-shard")
    list(pool.map(take_share, range(shards)))
    torch.set_num_threads(threads)  # The last count that was set is also the default for any new thread.
    return pool
