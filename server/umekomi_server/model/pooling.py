"""From an encoder's states to the rows of a reply: pooled by window on the device, then merged and finished."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from umekomi_server.model.batch import PackedBatch, upload
from umekomi_server.outputs.plan import LOGITS, Plan
from umekomi_server.spec.tokens import SKIP, TEXT, WINDOW, WORD


class Groups(NamedTuple):
    """The tokens of each partial row. No group crosses a window."""

    places: np.ndarray  # of the pooled tokens
    offsets: np.ndarray  # of each group in `places`
    origins: np.ndarray  # the place of the token at which each group begins
    weights: np.ndarray  # how much each counts in a mean with others
    opens: np.ndarray  # it begins a row of the reply, and doesn't go on with the one before


class Partials(NamedTuple):
    values: np.ndarray
    weights: np.ndarray
    opens: np.ndarray

    def to_bytes(self) -> bytes:
        """Each row carries its width, weight and flag, so such bytes can be joined."""
        widths = np.full(len(self.values), self.values.shape[1])
        return np.column_stack([widths, self.weights, self.opens, self.values]).astype(np.float32).tobytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> Partials:
        cells = np.frombuffer(data, np.float32)
        table = cells.reshape(-1, int(cells[0]) + 3)
        return cls(table[:, 3:], table[:, 1], table[:, 2] != 0)


def groups_of(tokens: np.ndarray, plan: Plan) -> Groups:
    windows = np.flatnonzero(tokens & WINDOW)
    ends = np.append(windows[1:], len(tokens))
    opens = tokens[windows] & TEXT != 0
    if plan.rows in ("first", "last", "head"):
        places = ends - 1 if plan.rows == "last" else windows
        return Groups(places, np.arange(len(windows)), windows, ends - windows, opens)
    places = np.flatnonzero(tokens & SKIP == 0)
    offsets = np.searchsorted(places, windows)
    if plan.rows == "all":
        return Groups(places, offsets, windows, np.searchsorted(places, ends) - offsets, opens)
    opens = tokens[places] & WORD != 0 if plan.rows == "words" else np.ones(len(places), bool)
    begins = opens.copy()
    begins[offsets[offsets < len(places)]] = True
    offsets = np.flatnonzero(begins)
    return Groups(places, offsets, places[offsets], np.diff(offsets, append=len(places)), opens[offsets])


def pool(states: dict[int, Tensor], batch: PackedBatch, start: int, groups: Groups, plan: Plan, scoring: str) -> Tensor:
    """A row for each group, whose places count from `start` of the batch."""
    layers = [states[layer] for layer in plan.layers]
    if plan.rows == "head":
        first = np.count_nonzero(batch.tokens[:start] & WINDOW)
        rows = layers[0][first : first + len(groups.offsets)].float()
        if plan.layers == (LOGITS,) and scoring != "regression":
            return rows.softmax(1) if scoring == "softmax" else rows.sigmoid()
        return rows
    if weights := plan.options.layer_weights:
        factors = upload(np.array(weights, np.float32), layers[0].device)
        layers = [torch.tensordot(factors, torch.stack(layers).float(), 1)]
    places = groups.places + start
    parts = [batch.reduced(layer, places, groups.offsets, mode) for mode in plan.reductions for layer in layers]
    return (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).float()


def merge(partials: Partials, reductions: tuple[str, ...]) -> np.ndarray:
    """Join the partial rows of each text or word that spans windows. One with no token is zero."""
    values, weights, opens = partials
    if opens.all():
        return values
    starts = np.flatnonzero(opens)
    counts = np.diff(starts, append=len(opens))
    merged = values[starts]
    spanning = np.repeat(counts > 1, counts)
    values, weights, starts = values[spanning], weights[spanning, None], np.flatnonzero(opens[spanning])
    totals = np.add.reduceat(weights, starts)
    columns = []
    for reduction, part in zip(reductions, np.split(values, len(reductions), 1)):
        if reduction == "mean":
            columns.append(np.add.reduceat(part * weights.astype(np.float64), starts) / np.maximum(totals, 1))
        else:
            columns.append(np.where(totals > 0, np.maximum.reduceat(np.where(weights > 0, part, -np.inf), starts), 0))
    merged[counts > 1] = np.hstack(columns)
    return merged


def finish(rows: np.ndarray, plan: Plan) -> np.ndarray:
    rows = rows[:, : plan.width]
    if plan.normalize:
        rows = rows / np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None].clip(1e-12)
    return np.ascontiguousarray(rows, plan.options.dtype)
