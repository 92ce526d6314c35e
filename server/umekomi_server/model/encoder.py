"""The interface of every encoder, and the packed one."""

from __future__ import annotations

from collections.abc import Collection
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from umekomi_server.model.architectures import Architecture
from umekomi_server.model.batch import Inputs, PackedBatch, Shard, pad, upload
from umekomi_server.model.devices.ops import Ops
from umekomi_server.outputs.plan import LOGITS, POOLER


class Encoder(Protocol):
    device: torch.device
    precision: str
    shards: int  # for `PackedBatch`: how many it can run side by side, or 0 if it takes windows in any order
    has_pooler: bool

    def states(self, batch: PackedBatch, wanted: Collection[int]) -> dict[int, Tensor]:
        """Layers by their number from 0, and POOLER and LOGITS. They hold until the next call."""


class PackedEncoder:
    def __init__(self, architecture: Architecture, ops: Ops) -> None:
        self.architecture, self._ops = architecture, ops
        self.device, self.precision, self.shards = ops.device, str(ops), ops.shards
        self.has_pooler = architecture.pooler is not None

    def states(self, batch: PackedBatch, wanted: Collection[int]) -> dict[int, Tensor]:
        model, last = self.architecture, len(self.architecture.layers) - 1
        states = self._layers(batch, {last if layer < 0 else layer for layer in wanted})
        for key, head in ((POOLER, model.pooler), (LOGITS, model.classifier)):
            if head and key in wanted:
                states[key] = head(self._head_input(batch, states[last]))
        return states

    def _layers(self, batch: PackedBatch, wanted: set[int]) -> dict[int, Tensor]:
        if len(batch.shards) == 1:
            return self._run_shard(batch, batch.shards[0], wanted)
        parts = list(self._ops.side_by_side(lambda shard: self._run_shard(batch, shard, wanted), batch.shards))
        return {number: torch.cat([part[number] for part in parts]) for number in wanted}

    @torch.inference_mode()
    def _run_shard(self, batch: PackedBatch, shard: Shard, wanted: set[int]) -> dict[int, Tensor]:
        count = shard.end - shard.start
        table = pad(batch.table[:, shard.start : shard.end], np.empty((5, self._ops.rows_for(count)), np.int32))
        table[3:, :count] -= shard.start  # the windows' bounds
        inputs = Inputs.of(upload(table, self.device), shard.runs)
        x, states = self.architecture.embed(inputs, None), {}
        for number, layer in enumerate(self.architecture.layers[: max(wanted) + 1]):
            x = layer(x, inputs, None)
            if number in wanted:
                states[number] = x[:count]
        return states

    def _head_input(self, batch: PackedBatch, last: Tensor) -> Tensor:
        if not self.architecture.head_reads_mean:
            return last.index_select(0, upload(batch.starts, self.device)).float()
        return batch.reduced(last, np.arange(len(batch.tokens)), batch.firsts, "mean").float()
