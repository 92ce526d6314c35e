"""Reading a checkpoint's tensors, strictly, and without running anything in it."""

from __future__ import annotations

import hashlib
import io
import re
from collections.abc import Iterable, Mapping

import safetensors.torch
import torch

from umekomi_server.model import legacy_checkpoint
from umekomi_server.spec.files import ModelFiles
from umekomi_server.spec.hub import WEIGHT_FILES
from umekomi_shared.errors import SetupError

_PREFIX = re.compile(r"^(bert|roberta|model)\.")
# Weights that can't change the vectors: heads for pre-training or other tasks, and buffers that are never read.
_IGNORABLE = re.compile(
    r"""(^|\.)(cls|lm_head|(\w+_)?predictions|(sop_|pre_)?classifier|qa_outputs|generator_lm_head
    | vocab_(transform|layer_norm|projector)|pooler\.(dense|weight|bias))(\.|$)
    | ^head\.(dense|norm)\. | ^decoder\.(weight|bias)$
    | embeddings\.(position_embeddings\.|\w+_embeddings\._weight$|(position|token_type)_ids$) | \.inv_freq$
    | (^|\.)embeddings_project\.""",
    re.VERBOSE,
)
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}
_MISMATCH = "check that its config.json and its weights are of the same model"


class Weights:
    def __init__(self, files: ModelFiles, folder: str) -> None:
        self.origin = files.name
        # A sentence-transformers folder may ask for only the first layers of its checkpoint.
        self._has_fewer_layers = files.config.get("num_hidden_layers") != files.saved_config.get("num_hidden_layers")
        self.as_saved = {
            name: tensor for file in _weight_files(files, folder) for name, tensor in _load(files, file).items()
        }
        self._tensors = {_standard_name(name): tensor for name, tensor in self.as_saved.items()}
        self.untaken = set(self._tensors)
        # A checkpoint that was saved with a head has a prefix before its encoder's weights. An architecture sets this
        # if its own is not among those in _PREFIX, which can't grow because the names go into the fingerprint.
        self.optional_prefix = ""
        self.renames: Mapping[str, str] = {}  # For each part of a name that is asked for, what this model calls it.

    def __contains__(self, name: str) -> bool:
        return self._own_name(name) in self._tensors

    def take(self, name: str, *shape: int) -> torch.Tensor:
        """The tensor may be a view of the file, so a caller that keeps it must copy it."""
        if (name := self._own_name(name)) not in self._tensors:
            raise self.missing_error([name])
        if (found := tuple(self._tensors[name].shape)) != shape:
            raise self.wrong_shape_error(name, found, shape)
        self.untaken.discard(name)
        return self._tensors[name]

    def take_layer(self, name: str, *shape: int, bias: bool = True) -> tuple[torch.Tensor, torch.Tensor]:
        """A layer's weight and its bias, which is zero where the model has none."""
        weight = self.take(f"{name}.weight", *shape)
        return weight, self.take(f"{name}.bias", shape[0]) if bias else torch.zeros(shape[0])

    def pass_over(self, pattern: str) -> None:
        """Accept the weights whose names match, though they aren't taken."""
        self.untaken = {name for name in self.untaken if not re.search(pattern, name)}

    def refuse_unused(self, names: Iterable[str], num_layers: int) -> None:
        """Refuse weights that the encoder doesn't use, since its authors' vectors may depend on them."""
        for name in sorted(name for name in names if not _IGNORABLE.search(name)):
            layer = re.search(r"\blayers?\.(\d+)\.", name)
            if not layer or int(layer[1]) < num_layers:
                raise SetupError(
                    f"{self.origin} has the weight {name}, which umekomi doesn't run, so its vectors might not be "
                    "its authors'; to serve the encoder without it, load it with transformers' AutoModel and save that"
                )
            if not self._has_fewer_layers:
                where = f"beyond the {num_layers} layers of its configuration"
                raise SetupError(f"{self.origin} has the weight {name}, {where}; {_MISMATCH}")

    def missing_error(self, names: Iterable[str]) -> SetupError:
        return SetupError(f"{self.origin} lacks the weight {', '.join(sorted(names)[:5])}; {_MISMATCH}")

    def wrong_shape_error(self, name: str, found: Iterable[int], expected: Iterable[int]) -> SetupError:
        shapes = f"has shape {list(found)}, not {list(expected)}"
        return SetupError(f"the weight {name} of {self.origin} {shapes}; {_MISMATCH}")

    def digest(self) -> bytes:
        """It depends on the names and the numbers alone, and not on the file's format."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self._tensors.items()):
            digest.update(name.encode())
            digest.update(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)
        return digest.digest()

    def _own_name(self, name: str) -> str:
        for part, own in self.renames.items():
            name = name.replace(part, own)
        return prefixed if (prefixed := self.optional_prefix + name) in self._tensors else name


def _standard_name(name: str) -> str:
    stem, dot, last = _PREFIX.sub("", name).rpartition(".")
    return stem + dot + _OLD_NAMES.get(last, last)


def _weight_files(files: ModelFiles, folder: str) -> list[str]:
    for file in (folder + name for name in WEIGHT_FILES):
        if files.has(file):
            return [file]
        if index := files.json(file + ".index.json"):
            return sorted({folder + shard for shard in index["weight_map"].values()})
    raise SetupError(
        f"{files.name} has no {folder}model.safetensors or {folder}pytorch_model.bin; copy or download the whole model"
    )


def _load(files: ModelFiles, file: str) -> dict[str, torch.Tensor]:
    files.check(file)
    path = files.on_disk(file)
    try:
        if file.endswith(".safetensors"):
            return safetensors.torch.load_file(path) if path else safetensors.torch.load(files.read(file))
        with open(path, "rb") if path else io.BytesIO(files.read(file)) as stream:
            is_zip = stream.read(2) == b"PK"
            stream.seek(0)
            if not is_zip:
                return legacy_checkpoint.load(stream)
            found = torch.load(path or stream, map_location="cpu", weights_only=True, mmap=bool(path))
        return {name: tensor.detach() for name, tensor in found.items()}
    except Exception as error:
        raise SetupError(
            f"{file} of {files.name} is damaged, or holds more than tensors ({type(error).__name__}); "
            "download it again, or save it as safetensors, since no code in a checkpoint is run"
        ) from error
