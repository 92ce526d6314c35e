"""The classifier that is trained. Its frozen layers are skipped, and their precomputed output is used instead."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from umekomi_server.model.transformers_encoder import load_transformer, padded_inputs
from umekomi_server.model.weights import Weights
from umekomi_server.spec.files import ModelFiles
from umekomi_server.training.features import Features
from umekomi_server.training.objectives import Objective
from umekomi_shared.errors import SetupError

_HEADS = ("classifier", "pre_classifier", "pooler", "head")


class Learner:
    def __init__(self, files: ModelFiles, objective: Objective, depth: int, frozen: int, device: torch.device) -> None:
        self.objective, labels = objective, objective.outputs
        config = {name: value for name, value in files.config.items() if name not in ("num_labels", "_name_or_path")}
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: number for number, label in enumerate(labels)}
        config["problem_type"] = objective.problem_type
        self.model = load_transformer(config, Weights(files, files.encoder_folder), True, _HEADS)[0].to(device)
        modules = dict(self.model.base_model.named_modules())
        layers = next(
            (found for found in modules.values() if isinstance(found, torch.nn.ModuleList) and len(found) == depth),
            None,
        )
        self._skipped: list[torch.nn.Module] = []
        self._frozen_output: Any = None
        if frozen:
            if layers is None:
                raise SetupError(f"the layers of {files.name} can't be frozen separately; pass --train-layers all")
            # DeBERTa's convolution belongs to its first layer, and ModernBERT's final norm to its last.
            attached = ["encoder.conv", *(["final_norm"] if frozen == depth else [])]
            self._skipped = [*layers[:frozen], *(modules[name] for name in attached if name in modules)]
            self.model.base_model.requires_grad_(False)
            for module in [*layers[frozen:], *([modules["pooler"]] if "pooler" in modules else [])]:
                module.requires_grad_(True)
        self.parameters = {
            name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad
        }

    def skip_frozen_layers(self, features: Features) -> None:
        """Replace each frozen layer's `forward` with one that returns the precomputed output.

        Some layers return a tensor and some a tuple, so one real pass is watched first. Another checks the result.
        """
        real_outputs: dict[torch.nn.Module, Any] = {}
        hooks = [
            module.register_forward_hook(lambda layer, _, out: real_outputs.update({layer: out}))
            for module in self._skipped
        ]
        with torch.no_grad():
            expected = self.logits(features, np.arange(1))
            for hook, module in zip(hooks, self._skipped):
                hook.remove()
                rest = (None,) * (len(real_outputs[module]) - 1) if isinstance(real_outputs[module], tuple) else None
                module.forward = lambda *_, rest=rest, **__: (
                    self._frozen_output if rest is None else (self._frozen_output, *rest)
                )
            if (self.logits(features, np.arange(1)) - expected).abs().max() > 0.05 * (1 + expected.abs().max()):
                raise SetupError("this model's layers can't be frozen separately; pass --train-layers all")

    def logits(self, features: Features, windows: np.ndarray) -> torch.Tensor:
        inputs, places = padded_inputs(features.tokens, features.starts[windows], features.lengths[windows], self.model)
        if features.states is not None:
            self._frozen_output = torch.from_numpy(features.states[places]).to(self.model.device)
        return self.model(**inputs).logits

    def snapshot(self) -> dict[str, torch.Tensor]:
        return {name: parameter.data.clone() for name, parameter in self.parameters.items()}
