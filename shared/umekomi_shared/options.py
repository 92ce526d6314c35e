"""What a request may choose, checked as far as it can be without knowing the model."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgpack
import numpy as np

from umekomi_shared.errors import InputError

STRATEGIES = ("REDUCE_MEAN", "REDUCE_MAX", "REDUCE_MEAN_MAX", "CLS_TOKEN", "SEP_TOKEN", "CLS_POOLED", "NONE")
_OTHER_NAMES = {"CLS": "CLS_TOKEN", "FIRST_TOKEN": "CLS_TOKEN", "SEP": "SEP_TOKEN", "LAST_TOKEN": "SEP_TOKEN"}
OVERFLOWS = ("window", "truncate", "error")
MOST_LAYERS = 64

_TEXT = ("overflow", "prompt", "prompt_name", "is_tokenized")
_VECTOR = (*_TEXT, "pooling_layer", "layer_weights", "normalize", "dimensions", "dtype")
OPTIONS_OF = {
    "encode": (*_VECTOR, "pooling_strategy", "special_tokens"),
    "encode_with_tokens": ("is_tokenized",),  # for bert-serving-client, which may want them with any reply
    "encode_words": _VECTOR,
    "tokenize": _TEXT,
    "classify": _TEXT,
    "rerank": _TEXT,
    "neighbors": ("negatives", "top", "measure"),
}


@dataclass(frozen=True)
class Options:
    """None means the server's default. Build one with `Options.checked`."""

    method: str = "encode"
    pooling_layer: tuple[int, ...] | None = None
    pooling_strategy: str | None = None
    layer_weights: tuple[float, ...] | None = None
    special_tokens: bool = True
    normalize: bool | None = None
    dimensions: int | None = None
    dtype: str = "float32"
    overflow: str = "window"
    prompt: str | None = None
    prompt_name: str | None = None
    is_tokenized: bool = False
    negatives: int = 0
    top: int = 10
    measure: str = "cosine"

    @classmethod
    def checked(cls, method: str, given: Mapping[str, Any]) -> Options:
        allowed = OPTIONS_OF[_one_of(OPTIONS_OF)("method", method)]
        for name in given:
            if name not in allowed:
                raise InputError(f"{method} has no option {name!r}; it takes {', '.join(allowed)}")
        options = cls(
            method, **{name: _CHECKS[name](name, value) for name, value in given.items() if value is not None}
        )
        if options.prompt is not None and options.prompt_name is not None:
            raise InputError("give prompt or prompt_name, not both")
        if options.layer_weights and len(options.layer_weights) != len(options.pooling_layer or ()):
            raise InputError("layer_weights needs one weight for each layer in pooling_layer")
        return options

    @classmethod
    def unpack(cls, packed: bytes) -> Options:
        try:
            method, given = msgpack.unpackb(packed)
            given = dict(given)
        except (ValueError, TypeError) as error:
            raise InputError("the request's options can't be read") from error
        return cls.checked(method, given)

    @cached_property
    def packed(self) -> bytes:
        """Equal options give equal bytes, by which the server groups requests."""
        return msgpack.packb((self.method, {name: getattr(self, name) for name in OPTIONS_OF[self.method]}))


def _strategy(name: str, value: Any) -> str:
    upper = value.upper() if isinstance(value, str) else value
    chosen = _one_of((*STRATEGIES, *_OTHER_NAMES))(name, upper)
    return _OTHER_NAMES.get(chosen, chosen)


def _wrong(name: str, value: Any, wanted: str) -> InputError:
    shown = ascii(value)[:60] if isinstance(value, (str, numbers.Number)) else f"a {type(value).__name__}"
    return InputError(f"{name} is {shown}; it must be {wanted}")


def _one_of(choices: Collection[str]) -> Callable[[str, Any], str]:
    def check(name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise _wrong(name, value, "one of " + ", ".join(choices))
        return value

    return check


def _number(kind: type, low: int, high: int) -> Callable[[str, Any], Any]:
    accepted, noun = (numbers.Integral, "a whole number") if kind is int else (numbers.Real, "a number")

    def check(name: str, value: Any) -> Any:
        if isinstance(value, bool) or not isinstance(value, accepted) or not low <= value <= high:  # type: ignore[operator]
            raise _wrong(name, value, f"{noun} from {low:,} to {high:,}")
        return kind(value)

    return check


def _several(check_one: Callable[[str, Any], Any]) -> Callable[[str, Any], tuple[Any, ...]]:
    def check(name: str, value: Any) -> tuple[Any, ...]:
        values = value.tolist() if isinstance(value, np.ndarray) else value
        values = values if isinstance(values, (list, tuple, range)) else [values]
        if not 0 < len(values) <= MOST_LAYERS:
            raise InputError(f"{name} has {len(values)} entries; it must have 1 to {MOST_LAYERS}")
        return tuple(check_one(name, one) for one in values)

    return check


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise _wrong(name, value, "True or False")
    return bool(value)


def _prompt(name: str, value: Any) -> str:
    if not isinstance(value, str) or len(value) > 4096 or value != value.encode(errors="ignore").decode():
        raise _wrong(name, value, "valid text of at most 4,096 characters")
    return str(value)


def _dtype(name: str, value: Any) -> str:
    named = np.dtype(value).name if isinstance(value, (type, np.dtype)) else value
    return _one_of(("float32", "float16"))(name, named)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "pooling_layer": _several(_number(int, -1000, 1000)),
    "pooling_strategy": _strategy,
    "layer_weights": _several(_number(float, -1000, 1000)),
    "special_tokens": _flag,
    "normalize": _flag,
    "dimensions": _number(int, 1, 1_000_000),
    "dtype": _dtype,
    "overflow": _one_of(OVERFLOWS),
    "prompt": _prompt,
    "prompt_name": _prompt,
    "is_tokenized": _flag,
    "negatives": _number(int, 0, 100),
    "top": _number(int, 1, 10_000),
    "measure": _one_of(("cosine", "3cosmul")),
}
