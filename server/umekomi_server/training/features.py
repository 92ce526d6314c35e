"""The examples, cut into windows by the server's own tokenizer, with the frozen layers' output computed once."""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
from tqdm import tqdm

from umekomi_server.embedder import Embedder
from umekomi_server.outputs.plan import Plan
from umekomi_server.spec.tokens import TOKEN_BYTES, WINDOW_START, as_array
from umekomi_server.training.examples import Example
from umekomi_server.training.objectives import Objective
from umekomi_shared.errors import InputError, UmekomiError
from umekomi_shared.options import Options
from umekomi_shared.texts import checked

MAX_BYTES_IN_MEMORY = 1 << 30


class Features:
    """A long text gives several windows, each with the text's label."""

    def __init__(self, examples: list[Example], objective: Objective, embedder: Embedder, frozen: int, scratch: Path):
        options = Options(pooling_layer=(max(frozen, 1) - 1,), pooling_strategy="NONE", prompt="")
        plan = embedder.pipeline.plan_of(options.packed)
        self.targets = objective.targets([example.label for example in examples])
        encoded = _encode(examples, embedder, plan)
        self.tokens = as_array(b"".join(encoded))
        self.starts = np.flatnonzero(self.tokens & WINDOW_START)
        self.lengths = np.diff(self.starts, append=len(self.tokens))
        self.example_of_window = np.searchsorted(
            np.cumsum([len(text) // TOKEN_BYTES for text in encoded]), self.starts, "right"
        )
        self.states = _frozen_output(encoded, embedder, plan, scratch) if frozen else None

    def batches(self, size: int, random: np.random.Generator | None = None) -> list[np.ndarray]:
        """Windows of similar length go together, so that little is padding. `random` shuffles them."""
        order = random.permutation(len(self.starts)) if random else np.arange(len(self.starts))
        pools = np.split(order, range(20 * size, len(order), 20 * size))
        order = np.concatenate([pool[np.argsort(self.lengths[pool], kind="stable")] for pool in pools])
        batches = np.split(order, range(size, len(order), size))
        return [batches[at] for at in random.permutation(len(batches))] if random else batches


def _encode(examples: list[Example], embedder: Embedder, plan: Plan) -> list[bytes]:
    encoded: list[bytes] = []
    for start in range(0, len(examples), 512):
        texts = [example.text for example in examples[start : start + 512]]
        try:
            encoded += embedder.tokenizer.encode(checked(texts, False), plan.text_options)
        except UmekomiError as error:
            raise InputError(f"{examples[start + (error.index or 0)].origin} {error.reason}") from None
    return encoded


def _frozen_output(encoded: list[bytes], embedder: Embedder, plan: Plan, scratch: Path) -> np.ndarray:
    shape = sum(map(len, encoded)) // TOKEN_BYTES, plan.width
    if plan.reply_bytes(shape[0]) <= MAX_BYTES_IN_MEMORY:
        states = np.empty(shape, np.float32)
    else:
        # Beside the output and not in /tmp, which is often memory. The file has no name, so nothing can be left.
        with tempfile.TemporaryFile(dir=scratch) as file:
            states = np.memmap(file, np.float32, "w+", shape=shape)
    with tqdm(total=shape[0], desc="frozen layers", unit="token", leave=False, disable=None) as bar:
        filled = 0
        for piece in plan.pieces(encoded, 4096):
            rows = np.frombuffer(embedder.engine.run_chunk(plan, [piece])[0], np.float32).reshape(-1, shape[1])
            states[filled : filled + len(rows)] = rows
            filled += len(rows)
            bar.update(len(rows))
    return states
