"""The dense layers that follow the pooling of some sentence-transformers models. They run on the CPU."""

from __future__ import annotations

import numpy as np
import torch

from umekomi_server.model.devices.ops import Function, Ops
from umekomi_server.model.weights import Weights
from umekomi_server.spec.files import ModelFiles
from umekomi_server.spec.model_spec import ModelSpec
from umekomi_server.spec.sentence_folder import dense_activation


class DenseLayers:
    def __init__(self, files: ModelFiles, spec: ModelSpec) -> None:
        self._steps: list[Function] = []
        self.digest, size = b"", spec.hidden_size
        for folder in spec.dense:
            config, weights = files.json(f"{folder}/config.json"), Weights(files, f"{folder}/")
            activation = dense_activation(files, folder)
            weight, bias = weights.take_layer("linear", config["out_features"], size, bias=config.get("bias", True))
            weights.refuse_unused(weights.untaken, spec.num_layers)
            self._steps += [Ops(torch.device("cpu")).linear(weight, bias), getattr(torch.nn, activation)()]
            self.digest += weights.digest() + activation.encode()
            size = config["out_features"]

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        x = torch.tensor(rows)
        for step in self._steps:
            x = step(x)
        return x.numpy()
