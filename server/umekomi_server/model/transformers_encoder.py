"""Any other encoder, run through transformers in batches of similar lengths."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from umekomi_server.model.batch import PackedBatch
from umekomi_server.model.weights import Weights
from umekomi_server.outputs.plan import LOGITS
from umekomi_server.spec.model_spec import ModelSpec
from umekomi_server.spec.tokens import ID, SECOND
from umekomi_shared.errors import SetupError


def model_class_of(name: str, config: dict[str, Any], with_head: bool) -> tuple[Any, Any]:
    """With the configuration as transformers reads it."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kind = config["model_type"]
    mapping = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING if with_head else transformers.MODEL_MAPPING
    if kind not in transformers.models.auto.modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        raise SetupError(f"{name} is of the type {kind}, which is not a BERT-like encoder; choose one that is")
    try:
        settings = transformers.AutoConfig.for_model(**config)
        return mapping[type(settings)], settings
    except (KeyError, ValueError):
        raise SetupError(f"transformers can't build {name}, of the type {kind}; try a newer transformers") from None


def load_transformer(
    config: dict[str, Any], weights: Weights, with_head: bool, new: tuple[str, ...] = ()
) -> tuple[Any, bool]:
    """The model in float32, and whether its pooler is the checkpoint's. Only weights named in `new` may be missing."""
    model_class, settings = model_class_of(weights.origin, config, with_head)
    is_replaced = ("classifier.",) if "classifier" in new else ()
    state = {name: tensor.clone() for name, tensor in weights.as_saved.items() if not name.startswith(is_replaced)}
    model, report = model_class.from_pretrained(
        None,
        config=settings,
        state_dict=state,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    for name, found, expected in report["mismatched_keys"]:
        raise weights.misshapen(name, found, expected)
    absent = set(report["missing_keys"])
    may_lack = new if with_head else ("pooler",)
    if missing := [name for name in absent if not set(name.split(".")) & set(may_lack)]:
        raise weights.missing(missing)
    weights.refuse_unrun(report["unexpected_keys"], settings.num_hidden_layers)
    return model.eval(), getattr(model.base_model, "pooler", None) is not None and not absent


def padded_inputs(
    tokens: np.ndarray, starts: np.ndarray, lengths: np.ndarray, model: Any
) -> tuple[dict[str, Tensor], np.ndarray]:
    """transformers' inputs for some windows of the tokens, and for each of their cells its place in the tokens."""
    real = np.arange(lengths.max()) < lengths[:, None]
    places = (starts[:, None] + np.arange(real.shape[1])) * real
    given = {"input_ids": np.where(real, tokens[places] & ID, model.config.pad_token_id or 0), "attention_mask": real}
    if getattr(model.config, "type_vocab_size", 0) > 1:
        given["token_type_ids"] = real & (tokens[places] & SECOND != 0)
    return {name: torch.from_numpy(array).to(model.device, torch.long) for name, array in given.items()}, places


class TransformersEncoder:
    shards = 0

    def __init__(
        self, config: dict[str, Any], spec: ModelSpec, weights: Weights, device: torch.device, dtype: torch.dtype
    ):
        model, self.has_pooler = load_transformer(config, weights, with_head=bool(spec.labels))
        self._model, self._dtype = model.to(device), dtype
        self.device, self.precision = device, f"{str(dtype).removeprefix('torch.')} (transformers)"
        self._base_output: Any = None
        # A classifier doesn't return its encoder's pooler output.
        model.base_model.register_forward_hook(lambda _, __, output: setattr(self, "_base_output", output))

    def states(self, batch: PackedBatch, wanted: Collection[int]) -> dict[int, Tensor]:
        states: dict[int, Tensor] = {}
        for windows in _similar(batch.lengths):
            inputs, places = padded_inputs(batch.tokens, batch.starts[windows], batch.lengths[windows], self._model)
            real = inputs["attention_mask"].bool()
            real_places = places[real.cpu().numpy()]
            with (
                torch.autocast(self.device.type, self._dtype, enabled=self._dtype != torch.float32),
                # By default cuDNN rounds a float32 convolution, such as DeBERTa's, to TF32.
                torch.backends.cudnn.flags(enabled=False),
            ):
                output = self._model(**inputs, output_hidden_states=True)
            for key in wanted:
                if key < 0:
                    rows = output.logits if key == LOGITS else self._base_output.pooler_output
                    at, total = windows, len(batch.lengths)
                else:
                    rows = output.hidden_states[key + 1][real]
                    at, total = real_places, len(batch.tokens)
                if key not in states:
                    states[key] = torch.empty(total, rows.shape[1], device=self.device)
                states[key][torch.from_numpy(at)] = rows.float()
        return states


def _similar(lengths: np.ndarray) -> Iterator[np.ndarray]:
    """Groups of windows in which padding adds a quarter at most."""
    order = np.argsort(lengths, kind="stable")
    while len(order):
        count = int(np.searchsorted(lengths[order], lengths[order[0]] * 1.25 + 4, "right"))
        yield order[:count]
        order = order[count:]
