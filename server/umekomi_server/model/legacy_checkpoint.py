"""Reading the checkpoints that torch wrote before 1.6, such as Kyoto BERT's, without running anything in them.

torch itself now reads them only as trusted pickles. Such a file is five pickles: three of header, the tensors'
descriptions, and the keys of their storages. Each storage follows, as its length in an int64 and then its numbers.
"""

from __future__ import annotations

import collections
import io
import pickle
import struct
from typing import Any

import torch

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_DTYPES = {
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "DoubleStorage": torch.float64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


# This is the unpickler that is written in Python. That in C would take gigabytes for one damaged index.
class _Descriptions(pickle._Unpickler):
    """It makes only plain containers. A tensor becomes its storage's key, its offset, its shape and its strides."""

    def __init__(self, stream: io.BufferedIOBase, dtypes: dict[str, torch.dtype]) -> None:
        super().__init__(stream, encoding="utf-8")
        self._dtypes = dtypes

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *description: description[:4]
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch" | "torch.cuda", _ if name in _DTYPES:
                return name
        raise pickle.UnpicklingError(f"{module}.{name} is no part of a tensor")

    def persistent_load(self, saved: Any) -> str:
        _, kind, key, _, _, view = saved
        if view is not None:
            raise pickle.UnpicklingError("a storage is a view of another")
        self._dtypes[key] = _DTYPES[kind]
        return key


def load(stream: io.BufferedIOBase) -> dict[str, torch.Tensor]:
    dtypes: dict[str, torch.dtype] = {}
    magic_number, _, _, tensors, keys = (_Descriptions(stream, dtypes).load() for _ in range(5))
    if magic_number != _MAGIC_NUMBER:
        raise pickle.UnpicklingError("this is no checkpoint")
    storages = {}
    for key in keys:
        storages[key] = storage = torch.empty(struct.unpack("<q", stream.read(8)), dtype=dtypes[key])
        if stream.readinto(storage.view(torch.uint8).numpy().data) != storage.nbytes:
            raise EOFError("the file is cut short")
    # `as_strided` refuses a tensor that reaches outside its storage.
    return {
        str(name): storages[key].as_strided(shape, strides, offset)
        for name, (key, offset, shape, strides) in tensors.items()
    }
