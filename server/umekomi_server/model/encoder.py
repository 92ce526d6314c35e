"""The interface of every encoder, and the packed one."""

from __future__ import annotations

from collections.abc import Collection
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from umekomi_server.model.architectures import Architecture
from umekomi_server.model.batch import Batch, Inputs, Lane, pad, upload
from umekomi_server.model.devices.ops import Ops
from umekomi_server.outputs.plan import LOGITS, POOLER


class Encoder(Protocol):
    device: torch.device
    precision: str
    lanes: int  # for `Batch`: how many it can run side by side, or 0 if it takes windows in any order
    has_pooler: bool

    def states(self, batch: Batch, wanted: Collection[int]) -> dict[int, Tensor]:
        """Layers by their number from 0, and POOLER and LOGITS. They hold until the next call."""


class PackedEncoder:
    def __init__(self, architecture: Architecture, ops: Ops) -> None:
        self.architecture, self._ops = architecture, ops
        self.device, self.precision, self.lanes = ops.device, str(ops), ops.lanes
        self.has_pooler = architecture.pooler is not None

    def states(self, batch: Batch, wanted: Collection[int]) -> dict[int, Tensor]:
        model, last = self.architecture, len(self.architecture.layers) - 1
        states = self._layers(batch, {last if layer < 0 else layer for layer in wanted})
        for key, head in ((POOLER, model.pooler), (LOGITS, model.classifier)):
            if head and key in wanted:
                states[key] = head(self._head_input(batch, states[last]))
        return states

    def _layers(self, batch: Batch, wanted: set[int]) -> dict[int, Tensor]:
        if len(batch.lanes) == 1:
            return self._lane(batch, batch.lanes[0], wanted)
        parts = list(self._ops.side_by_side(lambda lane: self._lane(batch, lane, wanted), batch.lanes))
        return {number: torch.cat([part[number] for part in parts]) for number in wanted}

    @torch.inference_mode()
    def _lane(self, batch: Batch, lane: Lane, wanted: set[int]) -> dict[int, Tensor]:
        count = lane.end - lane.start
        table = pad(batch.table[:, lane.start : lane.end], np.empty((5, self._ops.rows_for(count)), np.int32))
        table[3:, :count] -= lane.start  # the windows' bounds
        inputs = Inputs.of(upload(table, self.device), lane.runs)
        x, states = self.architecture.embed(inputs, None), {}
        for number, layer in enumerate(self.architecture.layers[: max(wanted) + 1]):
            x = layer(x, inputs, None)
            if number in wanted:
                states[number] = x[:count]
        return states

    def _head_input(self, batch: Batch, last: Tensor) -> Tensor:
        if not self.architecture.head_reads_mean:
            return last.index_select(0, upload(batch.starts, self.device)).float()
        return batch.reduced(last, np.arange(len(batch.tokens)), batch.firsts, "mean").float()
