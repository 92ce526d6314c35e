"""A request's options, settled against a model's card. The tokenizers and the model both follow the result."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from umekomi_server.spec.model_spec import ModelSpec, with_pooling
from umekomi_shared.errors import InputError, LimitError
from umekomi_shared.options import Options

# An encoder's outputs beside its layers. They have a row for each window, where a layer has one for each token.
POOLER, LOGITS = -1, -2

_STRATEGIES = {
    "REDUCE_MEAN": ("all", ("mean",)),
    "REDUCE_MAX": ("all", ("max",)),
    "REDUCE_MEAN_MAX": ("all", ("mean", "max")),
    "CLS_TOKEN": ("first", ("mean",)),
    "SEP_TOKEN": ("last", ("mean",)),
    "CLS_POOLED": ("head", ("mean",)),
    "NONE": ("tokens", ("mean",)),
}


@dataclass(frozen=True, eq=False)
class Plan:
    options: Options
    prompt: str
    known_prompts: tuple[str, ...] = ()  # Where `prompt` is only the default, a text may bring one of these instead.
    layers: tuple[int, ...] = ()  # counted from 0, or POOLER or LOGITS
    rows: str = ""  # what a row is pooled from: all, first or last of a text's tokens; its head; tokens; words
    reductions: tuple[str, ...] = ("mean",)
    dense: bool = False
    normalize: bool = False
    width: int = 0  # of a row of the reply
    pooled_width: int = 0  # of a row before it is merged and cut to its dimensions
    share: float = 1.0  # of the model's layers that must run

    @property
    def one_row_per_text(self) -> bool:
        return self.rows not in ("tokens", "words")

    def reply_bytes(self, rows: int) -> int:
        """At their largest, which is how they are held until a long text's last piece is done."""
        return 4 * rows * max(self.width, self.pooled_width)


def planner(spec: ModelSpec) -> Callable[[bytes], Plan]:
    """From packed options to their recipe. Equal bytes give the same object."""
    return functools.lru_cache(256)(lambda packed: _settle(spec, Options.unpack(packed)))


def check_reply(size: int, limit: int, index: int | None = 0) -> None:
    if size > limit:
        subject = "the reply would have" if index is None else "begins a reply of"
        raise LimitError(f"{subject} {size:,} bytes; the limit is {limit:,} (--max-reply-bytes)", index)


def _settle(spec: ModelSpec, options: Options) -> Plan:
    plan = Plan(options, _prompt(spec, options))
    if spec.default_prompt and options.prompt is None and options.prompt_name is None:
        known = (prompt for _, prompt in spec.prompts if prompt.strip())
        plan = replace(plan, known_prompts=tuple(sorted(known, key=len, reverse=True)))
    if options.method == "tokenize":
        return plan
    if options.method == "neighbors":
        if not spec.is_static:
            raise InputError("neighbors needs word vectors; serve a word2vec file")
        return plan
    if options.method in ("classify", "rerank"):
        if not spec.labels:
            raise InputError(
                f"this model has no classification head, so it can't {options.method}; "
                "serve a sequence-classification model, or make one with `umekomi-server train`"
            )
        reductions = ("max",) if options.method == "rerank" else ("mean",)
        return replace(plan, layers=(LOGITS,), rows="head", reductions=reductions, width=len(spec.labels))
    if not options.method.startswith("encode"):
        raise InputError("there is no such method")
    return _with_vectors(plan, spec, options)


def _with_vectors(plan: Plan, spec: ModelSpec, options: Options) -> Plan:
    by_word = options.method == "encode_words"
    spec = with_pooling(spec, replace(options, pooling_strategy="NONE") if by_word else options)
    rows, reductions = ("words", ("mean",)) if by_word else _STRATEGIES[spec.strategy]
    if spec.is_static and rows in ("first", "last", "head"):
        raise InputError(f"word vectors have no {spec.strategy}; use REDUCE_MEAN, REDUCE_MAX or REDUCE_MEAN_MAX")
    layers = (POOLER,) if rows == "head" else tuple(layer % spec.num_layers for layer in spec.layers)
    pooled_width = spec.hidden_size * len(reductions) * (1 if options.layer_weights else len(layers))
    width = spec.dense_width or pooled_width
    if options.dimensions and options.dimensions > width:
        raise InputError(f"dimensions is {options.dimensions}, but these vectors have only {width}")
    return replace(
        plan,
        layers=layers,
        rows=rows,
        reductions=reductions,
        dense=bool(spec.dense),
        normalize=spec.normalize if options.normalize is None else options.normalize,
        width=min(width, options.dimensions or spec.dimensions or width),
        pooled_width=pooled_width,
        share=1.0 if rows == "head" else (max(layers) + 1) / spec.num_layers,
    )


def _prompt(spec: ModelSpec, options: Options) -> str:
    if options.prompt_name is None:
        return spec.default_prompt if options.prompt is None else options.prompt
    prompts = dict(spec.prompts)
    if options.prompt_name not in prompts:
        known = f"its prompts are {', '.join(prompts)}" if prompts else "it has none, so pass the text as prompt="
        raise InputError(f"this model has no prompt named {options.prompt_name[:40]!r}; {known}")
    return prompts[options.prompt_name]
