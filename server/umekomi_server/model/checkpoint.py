"""A transformer's checkpoint as a model, run by the fastest encoder that proves accurate on this device."""

from __future__ import annotations

import gc
import logging
import math
import time

import numpy as np
import torch
import torch.nn.functional as F

from umekomi_server.model import probe
from umekomi_server.model.architectures import architecture_of
from umekomi_server.model.batch import PackedBatch
from umekomi_server.model.dense import DenseLayers
from umekomi_server.model.devices.base import Device
from umekomi_server.model.devices.ops import BorrowingOps, Ops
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
# A rival must be this much faster than the device's usual operations, since other work on the device can skew a timing.
_LEAD = 1.25


class CheckpointModel(Model):
    def __init__(
        self,
        files: ModelFiles,
        spec: ModelSpec,
        settings: ModelSettings,
        device: Device,
        sample: np.ndarray,
        vocabulary_size: int,
    ) -> None:
        """`sample` holds the tokens of a few texts, on which each fast path is compared with float32."""
        self._files, self._spec, self.device = files, spec, device
        # Whatever can be refused without the weights is refused before they are downloaded.
        self._architecture = architecture_of(files)
        if self._architecture is None:
            from umekomi_server.model.transformers_encoder import model_class_of

            model_class_of(files.name, files.config, with_head=bool(spec.labels))
            if spec.sparse_width:
                raise SetupError(f"{files.name} is a variant of {files.config['model_type']} that can't run as SPLADE")
        asked = None if settings.precision == "auto" else Precision(settings.precision)
        precisions = device.fast_precisions(asked, self._architecture)

        files.fetch_weights(settings.revision, [files.encoder_folder, *(f"{folder}/" for folder in spec.dense)])
        self._dense_layers = DenseLayers(files, spec)
        weights = Weights(files, files.encoder_folder)
        self._weights_digest = weights.digest()
        digest = model_digest(files.config, self._weights_digest, self._dense_layers.digest)
        random = probe.random_windows(device.probe_tokens, sample, vocabulary_size, spec.max_length)
        try:
            encoder = self._fastest_accurate_encoder(weights, precisions, sample, random)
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
    def _fastest_accurate_encoder(
        self, weights: Weights, precisions: list[Precision], sample: np.ndarray, random: np.ndarray
    ) -> Encoder:
        inputs = [sample, random] if precisions and len(random) else [sample]
        encoder: Encoder | None = self._build_encoder(weights, None, is_kept=False)
        expected = [self._sample_vectors(encoder, tokens) for tokens in inputs if encoder]
        if not all(vectors.isfinite().all() for vectors in expected[0]):
            raise SetupError(f"{self._files.name} gives vectors that are not finite; its weights are damaged")
        encoder = None  # Only one is in memory at a time.
        for precision in precisions:
            rival, rival_seconds = self.device.rival_ops(precision) if self._architecture else None, None
            if rival and (encoder := self._accurate_encoder(weights, precision, rival, inputs, expected)):
                rival_seconds, encoder = self._seconds(encoder, inputs[-1]), None
            encoder = self._accurate_encoder(weights, precision, None, inputs, expected)
            if rival_seconds is not None and (
                not encoder or _LEAD * rival_seconds < self._seconds(encoder, inputs[-1])
            ):
                encoder = None
                encoder = self._accurate_encoder(weights, precision, rival, inputs, expected)
            if encoder:
                return encoder
        return self._build_encoder(weights, None)

    def _accurate_encoder(
        self,
        weights: Weights,
        precision: Precision,
        ops: Ops | None,
        inputs: list[np.ndarray],
        expected: list[list[torch.Tensor]],
    ) -> Encoder | None:
        """With no `ops`, it has the device's usual ones."""
        try:
            for split_layers in self._split_layer_counts(precision):
                encoder = None
                encoder = self._build_encoder(weights, precision, split_layers, ops=ops)
                if isinstance(encoder, PackedEncoder):
                    encoder.calibrate(inputs[0])
                if not (shortfall := self._shortfall(encoder, inputs, expected)):
                    return encoder
            log.warning("%s is not used: %s", precision.value, shortfall)
        except Exception as error:  # It may be for want of memory, as graphs take more than the reference does.
            log.warning("a fast path can't run here, and is not used: %s: %.300s", type(error).__name__, str(error))
        return None

    def _seconds(self, encoder: Encoder, tokens: np.ndarray) -> float:
        batch, last = PackedBatch(tokens, encoder.max_shards, self.device.upload), self._spec.num_layers - 1
        times = []
        for _ in range(5):
            began = time.perf_counter()
            encoder.forward(batch, [last])[last][0, 0].item()  # Reading a number waits for the device.
            times.append(time.perf_counter() - began)
        return min(times)

    def _split_layer_counts(self, precision: Precision) -> list[int]:
        """The values of `Ops.split_layers` to try. What the first layers round off is multiplied the most."""
        if precision is not Precision.FLOAT16 or self._architecture is None:
            return [0]
        return sorted({math.ceil(self._spec.num_layers * thirds / 3) for thirds in range(4)})

    def _shortfall(self, encoder: Encoder, inputs: list[np.ndarray], expected: list[list[torch.Tensor]]) -> str | None:
        """Say how the encoder is too far from float32, if it is. `inputs` are the sample, and then any probe."""
        on_sample, *on_probe = (
            [F.cosine_similarity(*pair) for pair in zip(self._sample_vectors(encoder, tokens), vectors)]
            for tokens, vectors in zip(inputs, expected)
        )
        lowest = Cosines(*(cosines.min().item() for cosines in on_sample))
        if not lowest.reach(REQUIRED_COSINES[encoder.precision]):
            return f"its cosine to float32 is {lowest.sentence:.5f}, and {lowest.token:.5f} by token"
        if not all(probe.is_passed(token_cosines) for _, token_cosines in on_probe):
            return "this model multiplies its rounding"
        return None

    def _build_encoder(
        self,
        weights: Weights,
        fast_precision: Precision | None,
        split_layers: int = 0,
        is_kept: bool = True,
        ops: Ops | None = None,
    ) -> Encoder:
        """With no precision, this builds the reference: plain torch in float32. It copies no weight unless kept."""
        config, spec, device = self._files.config, self._spec, self.device
        if torch.cuda.is_initialized():  # What the last encoder held must count as free, since graphs are sized by it.
            gc.collect()
            torch.cuda.empty_cache()
        if self._architecture is None:
            from umekomi_server.model.transformers_encoder import TransformersEncoder

            return TransformersEncoder(config, spec, weights, device.torch_device, fast_precision or Precision.FLOAT32)
        reference = Ops if is_kept else BorrowingOps
        ops = ops or (device.ops(fast_precision) if fast_precision else reference(device.torch_device))
        ops.split_layers = split_layers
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
