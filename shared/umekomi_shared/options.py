"""The options of a request, declared once. The checks, the command-line flags and the OpenAPI schema come from here."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import msgpack

from umekomi_shared.errors import InputError
from umekomi_shared.option_types import (
    Boolean,
    Choice,
    DtypeChoice,
    Number,
    OneOrMore,
    OptionType,
    String,
    UpperCaseChoice,
)

_STRATEGIES = ("REDUCE_MEAN", "REDUCE_MAX", "REDUCE_MEAN_MAX", "CLS_TOKEN", "SEP_TOKEN", "CLS_POOLED", "NONE")
_STRATEGY_ALIASES = {"CLS": "CLS_TOKEN", "FIRST_TOKEN": "CLS_TOKEN", "SEP": "SEP_TOKEN", "LAST_TOKEN": "SEP_TOKEN"}
_MAX_LAYERS = 64

_PROMPT_OPTIONS = ("prompt", "prompt_name", "input_type")
_TEXT_OPTIONS = ("overflow", *_PROMPT_OPTIONS, "is_tokenized")
_POOLING_OPTIONS = ("pooling_layer", "layer_weights", "normalize", "dimensions", "dtype")
_STRATEGY_OPTIONS = ("pooling_strategy", "special_tokens")
_VECTOR_OPTIONS = (*_TEXT_OPTIONS, *_POOLING_OPTIONS)
_OPTIONS_BY_METHOD = {
    "encode": (*_VECTOR_OPTIONS, *_STRATEGY_OPTIONS),
    "encode_with_tokens": ("is_tokenized",),
    "token_offsets": (*_PROMPT_OPTIONS, "special_tokens"),
    "encode_words": _VECTOR_OPTIONS,
    "encode_chunks": (*_PROMPT_OPTIONS, *_POOLING_OPTIONS, *_STRATEGY_OPTIONS, "chunk_tokens", "overlap"),
    "classify": (*_TEXT_OPTIONS, "raw_scores"),
    "rerank": (*_TEXT_OPTIONS, "raw_scores"),
    "neighbors": ("negatives", "top", "measure"),
}


def options_of(method: str) -> tuple[str, ...]:
    """The names of the options that a method takes. Most take only those that say how a text is read."""
    return _OPTIONS_BY_METHOD.get(method, _TEXT_OPTIONS)


class Option(NamedTuple):
    default: Any
    type: OptionType
    help: str


def _option(default: Any, type: OptionType, help: str, repr: bool = True) -> Any:
    return dataclasses.field(default=default, repr=repr, metadata={"option": Option(default, type, help)})


@dataclasses.dataclass(frozen=True)
class Options:
    """Build one with `Options.checked`. None stands for the model's own default."""

    method: str = "encode"
    pooling_layer: tuple[int, ...] | None = _option(
        None,
        OneOrMore(Number(int, -1000, 1000), _MAX_LAYERS),
        "0 is the first layer and -1 the last; several are concatenated",
    )
    pooling_strategy: str | None = _option(
        None,
        UpperCaseChoice(*_STRATEGIES, aliases=_STRATEGY_ALIASES),
        f"how a text's tokens become one vector: {', '.join(_STRATEGIES)}",
    )
    layer_weights: tuple[float, ...] | None = _option(
        None, OneOrMore(Number(float, -1000, 1000), _MAX_LAYERS), "sum the layers with these weights"
    )
    special_tokens: bool = _option(True, Boolean(), "whether [CLS] and [SEP] are pooled")
    normalize: bool | None = _option(None, Boolean(), "scale each vector to length 1")
    dimensions: int | None = _option(None, Number(int, 1, 1_000_000), "keep this many leading dimensions")
    dtype: str = _option("float32", DtypeChoice("float32", "float16"), "the type of the numbers")
    overflow: str = _option(
        "window", Choice("window", "truncate", "error"), "what is done with a text over the model's length"
    )
    prompt: str | None = _option(None, String(4096), "text to put before each text")
    prompt_name: str | None = _option(None, String(4096), "the name of one of the model's own prompts")
    is_tokenized: bool = _option(False, Boolean(), "each text is a list of words")
    negatives: int = _option(0, Number(int, 0, 100), "how many of the words, at the end, are subtracted")
    top: int = _option(10, Number(int, 1, 10_000), "how many words")
    measure: str = _option("cosine", Choice("cosine", "3cosmul"), "how nearness is measured")
    # Unfinished jobs on users' disks are known by the repr of their options, so later ones stay out of it.
    chunk_tokens: int = _option(
        128, Number(int, 8, 1_000_000), "the most tokens in a chunk, with its special tokens and prompt", repr=False
    )
    overlap: int = _option(0, Number(int, 0, 500_000), "the most tokens that a chunk repeats from the last", repr=False)
    input_type: str | None = _option(
        None, String(4096), "query or document: the model's prompt for that, if it has one", repr=False
    )
    raw_scores: bool = _option(False, Boolean(), "give the logits, with no softmax or sigmoid", repr=False)

    @classmethod
    def checked(cls, method: str, given: Mapping[str, Any]) -> Options:
        """Check the options as far as that is possible without knowing the model."""
        allowed = options_of(method)
        for name in given:
            if name not in allowed:
                raise InputError(f"{method} has no option {name!r}; it takes {', '.join(allowed)}")
        values = {name: OPTIONS[name].type.check(name, value) for name, value in given.items() if value is not None}
        options = cls(method, **values)
        if options.prompt is not None and options.prompt_name is not None:
            raise InputError("give prompt or prompt_name, not both")
        if options.layer_weights and len(options.layer_weights) != len(options.pooling_layer or ()):
            raise InputError("layer_weights needs one weight for each layer in pooling_layer")
        return options

    @classmethod
    def unpack(cls, packed: bytes, methods: Iterable[str]) -> Options:
        """`methods` are those that the server has."""
        try:
            method, given = msgpack.unpackb(packed)
            given = dict(given)
        except (ValueError, TypeError) as error:
            raise InputError("the request's options can't be read") from error
        return cls.checked(Choice(*methods).check("method", method), given)

    @property
    def set_outside_repr(self) -> dict[str, Any]:
        fields = (field for field in dataclasses.fields(self) if not field.repr)
        return {field.name: value for field in fields if (value := getattr(self, field.name)) != field.default}

    @cached_property
    def packed(self) -> bytes:
        """Equal options give equal bytes, so the server can group requests by them."""
        return msgpack.packb((self.method, {name: getattr(self, name) for name in options_of(self.method)}))


OPTIONS: dict[str, Option] = {
    field.name: field.metadata["option"] for field in dataclasses.fields(Options) if field.metadata
}
