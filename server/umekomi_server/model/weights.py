"""Reading a checkpoint's tensors, strictly, and without running anything in it."""

from __future__ import annotations

import hashlib
import io
import re
from collections.abc import Iterable

import safetensors.torch
import torch

from umekomi_server.source import Source
from umekomi_shared.errors import SetupError

_PREFIX = re.compile(r"^(bert|roberta|model)\.")
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}


class Weights:
    def __init__(self, source: Source, folder: str) -> None:
        self._origin = source.name
        self.as_saved = {
            name: tensor for file in _files(source, folder) for name, tensor in _load(source, file).items()
        }
        self._tensors = {_plain(name): tensor for name, tensor in self.as_saved.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def take(self, name: str, *shape: int) -> torch.Tensor:
        """It may be a view of the file, so whoever keeps it must copy it."""
        if name not in self._tensors:
            raise self.missing([name])
        if (found := tuple(self._tensors[name].shape)) != shape:
            raise self.misshapen(name, found, shape)
        return self._tensors[name]

    def pair(self, name: str, *shape: int, bias: bool = True) -> tuple[torch.Tensor, torch.Tensor]:
        """A layer's weight and its bias, which is zero where the model has none."""
        weight = self.take(f"{name}.weight", *shape)
        return weight, self.take(f"{name}.bias", shape[0]) if bias else torch.zeros(shape[0])

    def check_depth(self, depth: int) -> None:
        beyond = re.compile(rf"\blayers?\.{depth}\.")
        if extra := next(filter(beyond.search, self._tensors), None):
            raise SetupError(f"{self._origin} has the weight {extra}, beyond the {depth} layers of its configuration")

    def missing(self, names: Iterable[str]) -> SetupError:
        return SetupError(f"{self._origin} lacks the weight {', '.join(sorted(names)[:5])}")

    def misshapen(self, name: str, found: Iterable[int], expected: Iterable[int]) -> SetupError:
        return SetupError(f"the weight {name} of {self._origin} has shape {list(found)}, not {list(expected)}")

    def digest(self) -> bytes:
        """The same for the same numbers, whatever the file's format."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self._tensors.items()):
            digest.update(name.encode())
            digest.update(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)
        return digest.digest()


def _plain(name: str) -> str:
    stem, dot, last = _PREFIX.sub("", name).rpartition(".")
    return stem + dot + _OLD_NAMES.get(last, last)


def _files(source: Source, folder: str) -> list[str]:
    for file in (folder + "model.safetensors", folder + "pytorch_model.bin"):
        if source.has(file):
            return [file]
        if index := source.json(file + ".index.json"):
            return sorted({folder + shard for shard in index["weight_map"].values()})
    raise SetupError(f"{source.name} has no {folder}model.safetensors or {folder}pytorch_model.bin")


def _load(source: Source, file: str) -> dict[str, torch.Tensor]:
    path = source.on_disk(file)
    try:
        if file.endswith(".safetensors"):
            return safetensors.torch.load_file(path) if path else safetensors.torch.load(source.read(file))
        found = torch.load(path or io.BytesIO(source.read(file)), map_location="cpu", weights_only=True)
        return {name: tensor.detach() for name, tensor in found.items()}
    except Exception as error:
        raise SetupError(
            f"{file} of {source.name} is damaged, or holds more than tensors ({type(error).__name__}); "
            "no code in a checkpoint is run"
        ) from error
