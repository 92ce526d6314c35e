"""The scores of a model's classification head, for each text or pair."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import msgpack
import numpy as np

from umekomi_server.outputs.groups import Groups, first_token_of_window
from umekomi_server.outputs.plan import Plan
from umekomi_server.spec.model_spec import Head, ModelSpec, Scoring
from umekomi_shared.errors import InputError
from umekomi_shared.options import Options

if TYPE_CHECKING:
    from torch import Tensor


class _ScoresPlan(Plan):
    layers = (Head.CLASSIFIER,)

    def __init__(self, spec: ModelSpec, options: Options) -> None:
        super().__init__(spec, options)
        if not spec.labels:
            raise InputError(
                f"this model has no classification head, so it can't {options.method}; "
                "serve a sequence-classification model, or make one with `umekomi-server train`"
            )
        self.width = len(spec.labels)

    def groups(self, tokens: np.ndarray) -> Groups:
        return first_token_of_window(tokens)

    def after_pooling(self, rows: Tensor) -> Tensor:
        if self.options.raw_scores:
            return rows
        if self.spec.scoring is Scoring.SOFTMAX:
            return rows.softmax(1)
        return rows.sigmoid() if self.spec.scoring is Scoring.SIGMOID else rows


class ClassifyPlan(_ScoresPlan):
    """A long text gets the mean of its windows' scores."""

    def pack_details(self, details: list[Any] | None) -> bytes:
        return msgpack.packb((self.spec.labels, self.spec.scoring is Scoring.REGRESSION), buf_size=1024)


class RerankPlan(_ScoresPlan):
    """A long text gets the scores of its best window."""

    reductions = ("max",)
