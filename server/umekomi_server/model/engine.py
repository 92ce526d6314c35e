"""Runs pieces from any clients, with any pooling, as one batch. Each ends in its rows or in an error of its own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgpack
import numpy as np
import torch

from umekomi_server.model import pooling
from umekomi_server.model.batch import PackedBatch
from umekomi_server.model.encoder import Encoder
from umekomi_server.model.model import Model
from umekomi_server.model.pooling import Groups, Partials
from umekomi_server.outputs.plan import POOLER, Plan
from umekomi_server.spec.tokens import TEXT, WINDOW, Piece, as_array, split_at
from umekomi_shared.errors import InputError, ServerError, UmekomiError

# An error's index counts from the piece's first text.
Result = bytes | memoryview | UmekomiError


class Work(NamedTuple):
    plan: Plan
    tokens: bytes
    partial: bool = False


class _Pooled(NamedTuple):
    """The pieces of a batch that share a recipe."""

    members: list[int]
    groups: Groups
    values: torch.Tensor


@dataclass
class Launched:
    works: list[Work]
    pooled: list[_Pooled] = field(default_factory=list)
    copied: torch.cuda.Event | None = None
    fits: bool = True  # in the device's memory

    @property
    def is_done(self) -> bool:
        return self.copied is None or self.copied.query()


class Engine:
    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, works: list[Work]) -> list[Result]:
        return self.collect(self.launch(works))

    def run_chunk(self, plan: Plan, pieces: list[Piece]) -> list[bytes | memoryview]:
        """A chunk's rows, for those who have no scheduler."""
        results = self._overlapped(Work(plan, piece.tokens, piece.partial) for piece in pieces)
        frames = []
        for (first, is_partial), own in itertools.groupby(pieces, lambda piece: (piece.first, piece.partial)):
            parts = [_unless_error(next(results), first) for _ in own]
            frames += [_unless_error(self.merged(plan, b"".join(parts)), first)] if is_partial else parts
        return frames

    def launch(self, works: list[Work]) -> Launched:
        """On a GPU this returns while the batch runs, so that the next can be prepared."""
        try:
            return self._launch(works, self.model.encoder)
        except torch.OutOfMemoryError:
            return Launched(works, fits=False)

    def collect(self, launched: Launched) -> list[Result]:
        works = launched.works
        if not launched.fits:
            half = len(works) // 2
            return self.run(works[:half]) + self.run(works[half:]) if half else [self.run_alone(works[0])]
        if launched.copied:
            launched.copied.synchronize()
        results: dict[int, Result] = {}
        for members, groups, values in launched.pooled:
            partials = Partials(values.numpy(), groups.weights, groups.opens)
            results |= zip(members, self._results([works[at] for at in members], partials, groups.origins))
        return [results[at] if at in results else self._without_encoder(work) for at, work in enumerate(works)]

    def run_alone(self, work: Work, before_text: Callable[[int], None] = lambda _: None) -> Result:
        """One window at a time, in float32 where need be, so that a failure is the text's own."""
        if not self._needs_encoder(work.plan):
            return self._without_encoder(work)
        done = []
        for index, text in enumerate(split_at(work.tokens, TEXT)):
            before_text(index)
            try:
                parts = b"".join(self._window_alone(Work(work.plan, window)) for window in split_at(text, WINDOW))
            except UmekomiError as error:
                return error.at(index)
            result = parts if work.partial else self.merged(work.plan, parts)
            if isinstance(result, UmekomiError):
                return result.at(index)
            done.append(result)
        return b"".join(done)

    def merged(self, plan: Plan, partials: bytes) -> Result:
        """The rows of a text, from the partial rows of its windows."""
        if not partials:
            return b""
        rows = self._finished(Partials.from_bytes(partials), plan)
        if np.isfinite(rows).all():
            return rows.tobytes()
        return ServerError(f"has a vector that is not finite as {plan.options.dtype}", 0)

    def _overlapped(self, works: Iterable[Work]) -> Iterator[Result]:
        """Each is launched before the one ahead of it is collected."""
        running = Launched([])
        for work in works:
            ahead, running = running, self.launch([work])
            yield from self.collect(ahead)
        yield from self.collect(running)

    @torch.inference_mode()
    def _launch(self, works: list[Work], encoder: Encoder) -> Launched:
        sharing: dict[Plan, list[int]] = {}
        for at, work in enumerate(works):
            sharing.setdefault(work.plan, []).append(at)
        sharing = {plan: members for plan, members in sharing.items() if self._needs_encoder(plan)}
        launched = Launched(works)
        if not sharing:
            return launched
        tokens = as_array(b"".join([works[at].tokens for members in sharing.values() for at in members]))
        batch = PackedBatch(tokens, encoder.shards)
        states = encoder.states(batch, {layer for plan in sharing for layer in plan.layers})
        start = 0
        for plan, members in sharing.items():
            end = start + sum([len(works[at].tokens) for at in members]) // 4
            groups = pooling.groups_of(tokens[start:end], plan)
            values = pooling.pool(states, batch, start, groups, plan, self.model.spec.scoring)
            launched.pooled.append(_Pooled(members, groups, values.to("cpu", non_blocking=True)))
            start = end
        if encoder.device.type == "cuda":
            launched.copied = torch.cuda.Event()
            launched.copied.record()
        return launched

    def _results(self, works: list[Work], partials: Partials, origins: np.ndarray) -> list[Result]:
        ends = np.array([0, *itertools.accumulate([len(work.tokens) // 4 for work in works])])
        if any(work.partial for work in works):
            bounds = itertools.pairwise(np.searchsorted(origins, ends).tolist())
            owns = [Partials(*(column[start:end] for column in partials)) for start, end in bounds]
            return [self._result(work, own) for work, own in zip(works, owns)]
        rows = self._finished(partials, works[0].plan)
        bounds = itertools.pairwise(np.searchsorted(origins[partials.opens], ends).tolist())
        is_sound = np.isfinite(rows).all()
        return [
            rows[start:end].reshape(-1).view(np.uint8).data
            if is_sound or np.isfinite(rows[start:end]).all()
            else self.run_alone(work)
            for work, (start, end) in zip(works, bounds)
        ]

    def _result(self, work: Work, partials: Partials) -> Result:
        rows = partials.values if work.partial else self._finished(partials, work.plan)
        if not np.isfinite(rows).all():
            return self.run_alone(work)
        return partials.to_bytes() if work.partial else rows.tobytes()

    def _finished(self, partials: Partials, plan: Plan) -> np.ndarray:
        with np.errstate(all="ignore"):  # What is not finite is found afterwards.
            rows = pooling.merge(partials, plan.reductions)
            return pooling.finish(self.model.dense(rows) if plan.dense else rows, plan)

    def _window_alone(self, work: Work) -> bytes:
        for is_exact in (False, True):
            try:
                launched = self._launch([work], self.model.exact if is_exact else self.model.encoder)
            except torch.OutOfMemoryError:
                raise ServerError("doesn't fit in the GPU's free memory, even alone") from None
            if launched.copied:
                launched.copied.synchronize()
            ((_, groups, values),) = launched.pooled
            if values.isfinite().all():
                return Partials(values.numpy(), groups.weights, groups.opens).to_bytes()
        raise ServerError("has a vector that is not finite, even in float32")

    def _needs_encoder(self, plan: Plan) -> bool:
        return bool(plan.layers) and (plan.layers != (POOLER,) or self.model.encoder.has_pooler)

    def _without_encoder(self, work: Work) -> Result:
        if work.plan.options.method == "neighbors":
            return msgpack.packb(self.model.static.neighbors(as_array(work.tokens), work.plan.options))
        return InputError("this model has no pooler, so it has no CLS_POOLED; CLS_TOKEN gives the first token's vector")


def _unless_error(result: Result, first: int) -> bytes | memoryview:
    if isinstance(result, UmekomiError):
        raise result.shifted(first)
    return result
