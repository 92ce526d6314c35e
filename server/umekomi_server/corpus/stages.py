"""The two stages of a corpus job, which are the server's own tokenizer and engine."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow
import ray

from umekomi_server.outputs.plan import planner
from umekomi_server.settings import ModelSettings
from umekomi_server.spec.files import ModelFiles
from umekomi_server.spec.model_spec import read_spec
from umekomi_server.spec.tokens import in_pieces
from umekomi_server.text.tokenizer import Tokenizer
from umekomi_shared.errors import InputError, ModelChangedError, SetupError, UmekomiError
from umekomi_shared.texts import check_lengths, checked

_TOKENS = "umekomi tokens"


@dataclass(frozen=True)
class JobSetup:
    settings: ModelSettings
    options: bytes
    column: str
    kept: list[str]
    # What the first tokenizer and the first model found. Every other must find the same.
    from_tokenizer: Any = None
    from_model: Any = None


class _Stage:
    def __init__(self, setup: JobSetup) -> None:
        self._setup = setup
        self._files = ModelFiles.find(setup.settings.model, setup.settings.revision)
        self.spec = read_spec(self._files, setup.settings)
        self._recipe = planner(self.spec)(setup.options)
        if self.spec.is_static or not self._recipe.one_row_per_text:
            raise SetupError("a corpus job needs a transformer, and a pooling_strategy other than NONE")

    def _check(self, what: str, own: Any, first: Any) -> None:
        # Not in the constructor, as Ray would start a failed actor again and again.
        if own != first:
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
            row = table.select(self._setup.kept).slice(error.index, 1).to_pylist()[0]
            raise InputError(f"the text of {str(row)[:200]} {error.reason}") from None


class Tokenize(_Stage):
    def __init__(self, setup: JobSetup) -> None:
        super().__init__(setup)
        self._tokenizer = own = Tokenizer(self._files, self.spec, setup.settings)
        self.found = self.spec, own.digest, own.sample, own.vocabulary_size

    def __call__(self, table: Any) -> Any:
        self._check("vocabulary, segmenter or configuration", self.found, self._setup.from_tokenizer)
        with self._naming_rows(table):
            texts = checked(["" if text is None else text for text in table[self._setup.column].to_pylist()], False)
            check_lengths(texts, self._setup.settings.max_text_chars)
            framed = self._tokenizer.frame(texts, self._recipe)
        return table.select(self._setup.kept).append_column(_TOKENS, pyarrow.array(framed, pyarrow.large_binary()))


class Embed(_Stage):
    def __init__(self, setup: JobSetup) -> None:
        import torch

        from umekomi_server.model.engine import Engine
        from umekomi_server.model.model import Model

        super().__init__(setup)
        on_gpu = bool(ray.get_gpu_ids())
        node = next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
        torch.set_num_threads(1 if on_gpu else max(1, int(node["Resources"].get("CPU", 1))))
        model = Model(self._files, self.spec, setup.settings, "cuda" if on_gpu else "cpu", *setup.from_tokenizer[2:])
        self._engine, self._piece_tokens = Engine(model), 16_384 if on_gpu else 4096
        self.found = self.spec, model.digest

    def __call__(self, table: Any) -> Any:
        self._check("model", self.found, self._setup.from_model)
        with self._naming_rows(table):
            frames = self._engine.run_chunk(self._recipe, in_pieces(table[_TOKENS].to_pylist(), self._piece_tokens))
        values = np.frombuffer(b"".join(frames), self._recipe.options.dtype)
        vectors = pyarrow.FixedSizeListArray.from_arrays(values, self._recipe.width)
        return table.select(self._setup.kept).append_column("vector", vectors)
