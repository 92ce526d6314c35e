"""A transformer's checkpoint as a model, run by the fastest encoder that proves accurate on this device."""

from __future__ import annotations

import logging

import numpy as np
import torch
import torch.nn.functional as F

from umekomi_server.model.architectures import architecture_of
from umekomi_server.model.batch import PackedBatch
from umekomi_server.model.dense import DenseLayers
from umekomi_server.model.devices.base import Device
from umekomi_server.model.devices.ops import Ops
from umekomi_server.model.encoder import Encoder, PackedEncoder
from umekomi_server.model.model import Model
from umekomi_server.model.precision import REQUIRED_COSINES, Cosines, Precision
from umekomi_server.model.weights import Weights
from umekomi_server.settings import ModelSettings
from umekomi_server.spec.files import ModelFiles
from umekomi_server.spec.fingerprint import model_digest
from umekomi_server.spec.model_spec import ModelSpec
from umekomi_shared.errors import ServerError, SetupError

log = logging.getLogger("umekomi")


class CheckpointModel(Model):
    def __init__(
        self, files: ModelFiles, spec: ModelSpec, settings: ModelSettings, device: Device, sample: np.ndarray
    ) -> None:
        """`sample` holds the tokens of a few texts, on which each fast path is compared with float32."""
        self._files, self._spec, self.device = files, spec, device
        # Whatever can be refused without the weights is refused before they are downloaded.
        self._architecture = architecture_of(files)
        if self._architecture is None:
            from umekomi_server.model.transformers_encoder import model_class_of

            model_class_of(files.name, files.config, with_head=bool(spec.labels))
        asked = None if settings.precision == "auto" else Precision(settings.precision)
        precisions = device.fast_precisions(asked, self._architecture)

        files.fetch_weights(settings.revision, [files.encoder_folder, *(f"{folder}/" for folder in spec.dense)])
        self._dense_layers = DenseLayers(files, spec)
        weights = Weights(files, files.encoder_folder)
        self._weights_digest = weights.digest()
        digest = model_digest(files.config, self._weights_digest, self._dense_layers.digest)
        try:
            encoder = self._fastest_accurate_encoder(weights, precisions, sample)
        except torch.OutOfMemoryError:
            raise SetupError(f"{files.name} doesn't fit in the free memory of {device.torch_device}") from None
        super().__init__(device, encoder, digest)
        self._float32_encoder = self.encoder if self.encoder.precision is Precision.FLOAT32 else None
        if spec.strategy == "CLS_POOLED" and not self.encoder.has_pooler:
            raise SetupError(f"{files.name} has no pooler, so CLS_POOLED can't be its default")

    def float32_encoder(self) -> Encoder:
        """It is loaded when it is first needed, which on most servers is never."""
        if self._float32_encoder is None:
            weights = Weights(self._files, self._files.encoder_folder)
            if weights.digest() != self._weights_digest:
                raise ServerError("needs float32, but the model's files have changed since the server started")
            self._float32_encoder = self._build_encoder(weights, None)
        return self._float32_encoder

    def apply_dense_layers(self, rows: np.ndarray) -> np.ndarray:
        return self._dense_layers(rows)

    @torch.inference_mode()
    def _fastest_accurate_encoder(self, weights: Weights, precisions: list[Precision], sample: np.ndarray) -> Encoder:
        # The reference encoder is not kept meanwhile, so that only one encoder is in memory at a time.
        expected = self._sample_vectors(self._build_encoder(weights, None), sample)
        if not all(vectors.isfinite().all() for vectors in expected):
            raise SetupError(f"{self._files.name} gives vectors that are not finite; its weights are damaged")
        for precision in precisions:
            try:
                encoder = self._build_encoder(weights, precision)
                if isinstance(encoder, PackedEncoder):
                    encoder.calibrate(sample)
                got = self._sample_vectors(encoder, sample)
            except torch.OutOfMemoryError:
                raise  # A slower path would need yet more memory for its weights.
            except Exception as error:
                log.warning("a fast path can't run here, and is not used: %s: %.300s", type(error).__name__, error)
                continue
            cosines = Cosines(*(F.cosine_similarity(*pair).min().item() for pair in zip(got, expected)))
            if cosines.reach(REQUIRED_COSINES[precision]):
                return encoder
            message = "%s (%s) is not used: its cosine to float32 is %.5f, and %.5f by token"
            log.warning(message, precision.value, encoder.library, *cosines)
        return self._build_encoder(weights, None)

    def _build_encoder(self, weights: Weights, fast_precision: Precision | None) -> Encoder:
        """With no precision, this builds the reference: plain torch in float32."""
        config, spec, device = self._files.config, self._spec, self.device
        if self._architecture is None:
            from umekomi_server.model.transformers_encoder import TransformersEncoder

            return TransformersEncoder(config, spec, weights, device.torch_device, fast_precision or Precision.FLOAT32)
        ops = device.ops(fast_precision) if fast_precision else Ops(device.torch_device)
        try:
            architecture = self._architecture(config, spec, weights, ops)
        except KeyError as error:
            message = f"the configuration of {self._files.name} lacks {error}; copy or download it again"
            raise SetupError(message) from None
        weights.refuse_unused(weights.untaken, spec.num_layers)
        if fast_precision:
            return device.packed_encoder(architecture, ops, spec.hidden_size)
        return PackedEncoder(architecture, ops)

    def _sample_vectors(self, encoder: Encoder, sample: np.ndarray) -> list[torch.Tensor]:
        """Return the sentences' vectors and the tokens' vectors, at the last layer and at the default layers."""
        batch = PackedBatch(sample, encoder.max_shards and 1, self.device.upload)
        count, each_token = self._spec.num_layers, np.arange(len(sample))
        layers = sorted({count - 1, *(layer % count for layer in self._spec.layers)})
        outputs = encoder.forward(batch, layers)
        return [
            torch.cat([batch.reduce(outputs[layer], each_token, offsets, "mean") for layer in layers]).cpu().double()
            for offsets in (batch.window_starts, each_token)
        ]
