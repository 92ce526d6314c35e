"""From a checkpoint to encoders: the fast ones that this device may run, and the plain one in float32."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import torch

from umekomi_server.model.architectures import BERTS, Bert, architecture_of
from umekomi_server.model.devices.ops import Ops
from umekomi_server.model.encoder import Encoder, PackedEncoder
from umekomi_server.model.weights import Weights
from umekomi_server.spec.files import ModelFiles
from umekomi_server.spec.model_spec import ModelSpec
from umekomi_server.spec.sentence_folder import dense_activation
from umekomi_shared.errors import SetupError


def torch_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda:0" if torch.cuda.is_available() else "cpu"
    device = torch.device("cuda:0" if name == "cuda" else name)
    if device.type == "cuda":
        if device.index >= torch.cuda.device_count():
            raise SetupError(f"there is no GPU {name}: torch {torch.__version__} sees {torch.cuda.device_count()}")
        torch.cuda.set_device(device)
    return device


def has_bfloat16() -> bool:
    """Without these instructions oneDNN emulates bfloat16, more slowly than float32."""
    return _uses_avx512() and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def has_vnni() -> bool:
    """Without these instructions oneDNN's int8 sums saturate, and are no faster."""
    return _uses_avx512() and torch.cpu._is_vnni_supported()


def check_runnable(files: ModelFiles, spec: ModelSpec, device: torch.device, precision: str) -> None:
    """All that can be refused before the weights are fetched."""
    kind, positions = files.config["model_type"], files.config.get("position_embedding_type") or "absolute"
    if kind in BERTS and positions != "absolute":  # transformers ignores it
        raise SetupError(
            f"{files.name} has position_embedding_type {positions}, which umekomi lacks; choose another model"
        )
    architecture = architecture_of(files.config)
    if architecture is None:
        from umekomi_server.model.transformers_encoder import model_class_of

        model_class_of(files.name, files.config, with_head=bool(spec.labels))
    if precision == "int8" and not (architecture is Bert and device.type == "cpu" and has_vnni()):
        raise SetupError("--precision int8 is for BERT, RoBERTa and XLM-RoBERTa, on a CPU with AVX-512 VNNI")
    if precision == "bfloat16" and not (device.type == "cpu" and has_bfloat16()):
        raise SetupError("--precision bfloat16 is for a CPU with AVX-512 bfloat16 or AMX")


def plain_encoder(files: ModelFiles, spec: ModelSpec, weights: Weights, device: torch.device) -> Encoder:
    return _encoder(files, spec, weights, Ops(device), torch.float32)


def fast_encoders(
    files: ModelFiles, spec: ModelSpec, weights: Weights, device: torch.device, precision: str
) -> list[Callable[[], Encoder]]:
    """The fastest first. Each may fail to build or to run."""
    build, architecture = functools.partial(_encoder, files, spec, weights), architecture_of(files.config)
    if device.type == "cuda":
        return [lambda: build(_gpu_ops(device), torch.float16)] if precision == "auto" else []

    def on_cpu(dtype: torch.dtype, is_int8: bool = False) -> Callable[[], Encoder]:
        return lambda: build(_cpu_ops(dtype, is_int8) if architecture else Ops(device), dtype)

    # `auto` never takes bfloat16. It moves a few real texts far, and no sample at start-up finds those.
    chosen = [on_cpu(torch.bfloat16)] if precision == "bfloat16" else []
    if precision == "int8":
        chosen = [on_cpu(torch.bfloat16 if has_bfloat16() else torch.float32, is_int8=True)]
    return chosen + ([on_cpu(torch.float32)] if architecture and torch.backends.mkldnn.is_available() else [])


def dense_layers(files: ModelFiles, spec: ModelSpec) -> tuple[Callable[[np.ndarray], np.ndarray], bytes]:
    """A sentence-transformers model's dense layers as one function, and their digest."""
    layers, digest, width = [], b"", spec.hidden_size
    for folder in spec.dense:
        config, weights = files.json(f"{folder}/config.json"), Weights(files, f"{folder}/")
        activation = dense_activation(files, folder)
        pair = weights.pair("linear", config["out_features"], width, bias=config.get("bias", True))
        weights.refuse_unrun(weights.untaken, spec.num_layers)
        layers += [Ops(torch.device("cpu")).linear(*pair), getattr(torch.nn, activation)()]
        digest, width = digest + weights.digest() + activation.encode(), config["out_features"]

    def apply(rows: np.ndarray) -> np.ndarray:
        return functools.reduce(lambda x, layer: layer(x), layers, torch.tensor(rows)).numpy()

    return apply, digest


def _uses_avx512() -> bool:
    """It is false also where torch has been held to an older instruction set."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def _gpu_ops(device: torch.device) -> Ops:
    from umekomi_server.model.devices.cuda.kernels import TritonOps  # Only a GPU needs Triton, and only a CPU Numba.

    return TritonOps(device)


def _cpu_ops(dtype: torch.dtype, is_int8: bool) -> Ops:
    from umekomi_server.model.devices.cpu.int8 import Int8Ops
    from umekomi_server.model.devices.cpu.onednn import OneDnnOps

    return Int8Ops(dtype) if is_int8 else OneDnnOps(dtype)


def _encoder(files: ModelFiles, spec: ModelSpec, weights: Weights, ops: Ops, dtype: torch.dtype) -> Encoder:
    architecture = architecture_of(files.config)
    if architecture is None:
        from umekomi_server.model.transformers_encoder import TransformersEncoder

        return TransformersEncoder(files.config, spec, weights, ops.device, dtype)
    try:
        model = architecture(files.config, spec, weights, ops)
    except KeyError as error:
        raise SetupError(f"the configuration of {files.name} lacks {error}; copy or download it again") from None
    weights.refuse_unrun(weights.untaken, spec.num_layers)
    if ops.device.type == "cuda" and ops.bears_capture:
        from umekomi_server.model.devices.cuda.graphs import GraphedEncoder

        return GraphedEncoder(model, ops, spec.hidden_size)
    return PackedEncoder(model, ops)
