"""The packed encoder as CUDA graphs. Each layer has its own, so that a batch can stop after any layer."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from umekomi_server.model.architectures.base import Architecture
from umekomi_server.model.batch import Inputs, PackedBatch, pad
from umekomi_server.model.devices.ops import Ops
from umekomi_server.model.encoder import PackedEncoder

# A graph has a fixed number of rows, so a batch is padded to the next of these.
_SIZES = [32, 64, 128, *range(256, 2048, 256), *range(2048, 16_896 + 1, 512)]


class GraphedEncoder(PackedEncoder):
    def __init__(self, architecture: Architecture, ops: Ops, hidden_size: int) -> None:
        super().__init__(architecture, ops)
        device = ops.device
        # Leave out the sizes whose outputs would take over a quarter of the GPU's free memory.
        row_bytes = hidden_size * sum(dtype.itemsize for dtype in architecture.hidden_dtypes)
        self._sizes = [size for size in _SIZES if size * row_bytes < torch.cuda.mem_get_info(device)[0] / 4]
        table = torch.zeros(5 * self._sizes[-1], dtype=torch.int32, device=device)
        self._tables = {size: table[: 5 * size].view(5, size) for size in self._sizes}
        shape = self._sizes[-1], hidden_size
        self._outputs = [torch.zeros(shape, dtype=dtype, device=device) for dtype in architecture.hidden_dtypes]
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        torch.cuda.synchronize(device)
        with torch.cuda.stream(stream):
            # The largest is captured first, so that the smaller ones can reuse its memory.
            self._graphs = {size: self._capture(size, pool) for size in reversed(self._sizes)}
        torch.cuda.synchronize(device)

    def _run_layers(self, batch: PackedBatch, wanted: set[int]) -> dict[int, Tensor]:
        count = len(batch.tokens)
        if count > self._sizes[-1]:
            return super()._run_layers(batch, wanted)
        size = self._sizes[bisect.bisect_left(self._sizes, count)]
        staged = torch.empty((5, size), dtype=torch.int32, pin_memory=True)
        pad(batch.table, staged.numpy())
        self._tables[size].copy_(staged, non_blocking=True)
        for graph in self._graphs[size][: max(wanted) + 2]:
            graph.replay()
        return {number: self._outputs[number + 1][:count] for number in wanted}

    def _capture(self, size: int, pool: object) -> list[torch.cuda.CUDAGraph]:
        inputs, outputs = Inputs.of(self._tables[size], []), [output[:size] for output in self._outputs]
        steps: list[Callable[[], Tensor]] = [partial(self.architecture.embeddings, inputs, outputs[0])]
        steps += [
            partial(layer, x, inputs, out) for layer, x, out in zip(self.architecture.layers, outputs, outputs[1:])
        ]
        for step in steps:  # Kernels are compiled and chosen on first use, which can't be captured.
            step()
        graphs = [torch.cuda.CUDAGraph() for _ in steps]
        for graph, step in zip(graphs, steps):
            graph.capture_begin(pool)  # type: ignore[arg-type]
            try:
                step()
            finally:
                graph.capture_end()
        return graphs
