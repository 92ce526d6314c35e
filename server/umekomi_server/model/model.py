"""A loaded model: the fastest encoder that proved right, with float32 to fall back on."""

from __future__ import annotations

import functools
import logging
import operator

import numpy as np
import torch
import torch.nn.functional as F

from umekomi_server.model import loading
from umekomi_server.model.batch import PackedBatch
from umekomi_server.model.encoder import Encoder
from umekomi_server.model.weights import Weights
from umekomi_server.settings import ModelSettings
from umekomi_server.spec.files import ModelFiles
from umekomi_server.spec.fingerprint import model_digest
from umekomi_server.spec.model_spec import ModelSpec
from umekomi_server.spec.tokens import as_array
from umekomi_shared.errors import ServerError, SetupError

log = logging.getLogger("umekomi")
# The cosine to float32 that each sentence's vector, and each token's, must reach.
_PROMISED = {
    "float32": (0.999999, 0.99999),
    "float16": (0.9999, 0.999),
    "bfloat16": (0.999, 0.998),
    "int8": (0.995, 0.9),
}


class Model:
    def __init__(
        self, files: ModelFiles, spec: ModelSpec, settings: ModelSettings, device: str, sample: bytes, entries: int
    ):
        """`sample` is a few texts' tokens, and `entries` the size of the tokenizer's vocabulary."""
        self.spec, self._files = spec, files
        self.encoder: Encoder
        if spec.is_static:
            if settings.precision not in ("auto", "float32"):
                raise SetupError(f"--precision {settings.precision} is for transformers; word vectors stay in float32")
            from umekomi_server.model.word_vectors import WordVectorEncoder

            self.encoder = self.exact = self.static = WordVectorEncoder(files)
            self.digest = self.static.digest()
            return
        if entries > files.config.get("vocab_size", entries):
            rows = files.config["vocab_size"]
            raise SetupError(
                f"the vocabulary of {files.name} has {entries} entries, but its weights only {rows}; "
                "check that its tokenizer's files are of the same model"
            )
        place = loading.torch_device(device)
        loading.check_runnable(files, spec, place, settings.precision)
        files.fetch_weights(settings.revision, [files.encoder_folder, *(f"{folder}/" for folder in spec.dense)])
        self.dense, dense_digest = loading.dense_layers(files, spec)
        weights = Weights(files, files.encoder_folder)
        self._weights_digest = weights.digest()
        self.digest = model_digest(files.config, self._weights_digest, dense_digest)
        self.encoder = self._fastest(weights, place, settings.precision, as_array(sample))
        if spec.strategy == "CLS_POOLED" and not self.encoder.has_pooler:
            raise SetupError(f"{files.name} has no pooler, so CLS_POOLED can't be its default")

    @functools.cached_property
    def exact(self) -> Encoder:
        """Loaded when first needed, which for most servers is never."""
        if self.encoder.precision.startswith("float32"):
            return self.encoder
        weights = Weights(self._files, self._files.encoder_folder)
        if weights.digest() != self._weights_digest:
            raise ServerError("needs float32, but the model's files have changed since the server started")
        return loading.plain_encoder(self._files, self.spec, weights, self.encoder.device)

    @torch.inference_mode()
    def _fastest(self, weights: Weights, device: torch.device, precision: str, sample: np.ndarray) -> Encoder:
        plain = functools.partial(loading.plain_encoder, self._files, self.spec, weights, device)
        expected = self._sample_vectors(plain(), sample)
        if not expected[1].isfinite().all():
            raise SetupError(f"{self._files.name} gives vectors that are not finite; its weights are damaged")
        for build in loading.fast_encoders(self._files, self.spec, weights, device, precision):
            try:
                encoder = build()
                got = self._sample_vectors(encoder, sample)
            except Exception as error:
                log.warning("a fast path can't run here, and is not used: %s: %.300s", type(error).__name__, error)
                continue
            cosines = [F.cosine_similarity(*pair).min().item() for pair in zip(got, expected)]
            if all(map(operator.ge, cosines, _PROMISED[encoder.precision.split()[0]])):
                return encoder
            log.warning("%s is not used: its cosine to float32 is %.5f, and %.5f by token", encoder.precision, *cosines)
        return plain()

    def _sample_vectors(self, encoder: Encoder, sample: np.ndarray) -> list[torch.Tensor]:
        """Those of the sentences and those of the tokens, at the last layer and at the default ones."""
        batch = PackedBatch(sample, min(1, encoder.shards))  # int8 takes its scales from the first lane that it runs.
        depth, places = self.spec.num_layers, np.arange(len(sample))
        layers = sorted({depth - 1, *(layer % depth for layer in self.spec.layers)})
        states = encoder.states(batch, layers)
        return [
            torch.cat([batch.reduced(states[layer], places, offsets, "mean") for layer in layers]).cpu().double()
            for offsets in (batch.firsts, places)
        ]
