"""The two stages of a corpus job, which are the server's own tokenizer and engine."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow
import ray

from umekomi.files.record import HASH_COLUMN, text_hashes
from umekomi_server.corpus.reading import POSITION_COLUMN
from umekomi_server.pipeline import ModelInfo, Pipeline, Stage, TokenizerInfo
from umekomi_server.settings import ModelSettings
from umekomi_server.spec.model_spec import ModelSpec
from umekomi_shared.errors import InputError, ModelChangedError, SetupError, UmekomiError

_TOKENS_COLUMN = "umekomi tokens"


class Loaded(NamedTuple):
    """What one actor has loaded. Each node has its own copy of the model, so this may differ between actors."""

    spec: ModelSpec
    info: TokenizerInfo | ModelInfo
    fingerprint: str = ""  # known only to the second stage


@dataclass(frozen=True)
class JobSetup:
    settings: ModelSettings
    packed_options: bytes
    text_column: str
    kept_columns: list[str]
    # What the first actor of each stage has loaded. Every other actor must have the same.
    first_tokenizer: Loaded | None = None
    first_model: Loaded | None = None


class _Stage:
    loaded: Loaded

    def __init__(self, setup: JobSetup) -> None:
        self._setup, self._pipeline = setup, Pipeline(setup.settings)
        self._plan = self._pipeline.plan_of(setup.packed_options)
        if self._pipeline.first_stage is not Stage.TOKENIZER or not self._plan.one_row_per_text:
            raise SetupError("a corpus job can't run a word2vec file, or the pooling_strategy NONE")

    def _check_same_as(self, first: Loaded | None, what: str) -> None:
        # This is not done in the constructor, because Ray would start a failed actor again and again.
        assert first
        if (self.loaded.spec, self.loaded.info.digest) != (first.spec, first.info.digest):
            node = ray.get_runtime_context().get_node_id()[:8]
            raise ModelChangedError(
                f"the fingerprint differs on node {node}: it has another {what} than the first node"
            )

    @contextlib.contextmanager
    def _naming_rows(self, table: Any) -> Iterator[None]:
        try:
            yield
        except UmekomiError as error:
            if error.index is None:
                raise
            row = table.select(self._setup.kept_columns).slice(error.index, 1).to_pylist()[0]
            raise InputError(f"the text of {str(row)[:200]} {error.reason}") from None


class Tokenize(_Stage):
    def __init__(self, setup: JobSetup) -> None:
        super().__init__(setup)
        self._tokenizer, info = self._pipeline.load_tokenizer()
        self.loaded = Loaded(self._pipeline.spec, info)

    def __call__(self, table: Any) -> Any:
        self._check_same_as(self._setup.first_tokenizer, "vocabulary, segmenter or configuration")
        with self._naming_rows(table):
            cells = ["" if text is None else text for text in table[self._setup.text_column].to_pylist()]
            tokens = self._tokenizer.encode(self._tokenizer.checked(cells, False), self._plan.text_options)
        column = pyarrow.array(tokens, pyarrow.large_binary())
        kept = table.select([*self._setup.kept_columns, POSITION_COLUMN])
        hashes = pyarrow.array(text_hashes(cell.strip() if isinstance(cell, str) else cell for cell in cells))
        return kept.append_column(HASH_COLUMN, hashes).append_column(_TOKENS_COLUMN, column)


class Embed(_Stage):
    def __init__(self, setup: JobSetup) -> None:
        import torch

        super().__init__(setup)
        on_gpu = bool(ray.get_gpu_ids())
        node = next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
        torch.set_num_threads(1 if on_gpu else max(1, int(node["Resources"].get("CPU", 1))))
        tokenizer_info = setup.first_tokenizer and setup.first_tokenizer.info
        assert isinstance(tokenizer_info, TokenizerInfo)
        self._engine, info = self._pipeline.load_engine("cuda" if on_gpu else "cpu", tokenizer_info)
        self._piece_tokens = info.pace.max_batch_tokens
        self.loaded = Loaded(self._pipeline.spec, info, self._pipeline.fingerprint(tokenizer_info, info))

    def __call__(self, table: Any) -> Any:
        self._check_same_as(self._setup.first_model, "model")
        with self._naming_rows(table):
            pieces = self._plan.pieces(table[_TOKENS_COLUMN].to_pylist(), self._piece_tokens)
            frames = self._engine.run_chunk(self._plan, pieces)
        values = np.frombuffer(b"".join(frames), self._plan.options.dtype)
        vectors = pyarrow.FixedSizeListArray.from_arrays(values, self._plan.width)
        return table.drop_columns(_TOKENS_COLUMN).add_column(len(self._setup.kept_columns), "vector", vectors)
