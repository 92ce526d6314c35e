"""A request's options as flags."""

from __future__ import annotations

import argparse
import itertools
import re
from collections.abc import Collection
from typing import Any

from umekomi_shared.options import OVERFLOWS, STRATEGIES

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
_FLAGS: dict[str, dict[str, Any]] = {
    "pooling_layer": {"type": int, "nargs": "+", "metavar": "N", "help": "0 is the first layer and -1 the last"},
    "pooling_strategy": {"metavar": "S", "help": ", ".join(STRATEGIES)},
    "layer_weights": {"type": float, "nargs": "+", "metavar": "W", "help": "sum the layers with these weights"},
    "special_tokens": {"action": argparse.BooleanOptionalAction, "help": "whether [CLS] and [SEP] are pooled"},
    "normalize": {"action": argparse.BooleanOptionalAction, "help": "scale each vector to length 1"},
    "dimensions": {"type": int, "metavar": "N", "help": "keep this many leading dimensions"},
    "dtype": {"choices": ("float32", "float16")},
    "overflow": {"choices": OVERFLOWS, "help": "what is done with a text over the model's length"},
    "prompt": {"help": "put before each text"},
    "prompt_name": {"metavar": "NAME", "help": "one of the model's own prompts"},
}


def add_option_flags(parser: argparse.ArgumentParser, names: Collection[str]) -> None:
    group = parser.add_argument_group("options of the request")
    for name, rules in _FLAGS.items():
        if name in names:
            group.add_argument(_flag(name), **rules)


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in _FLAGS and value is not None}


def with_number_lists_last(words: list[str]) -> list[str]:
    """The command's words, with each flag that takes several numbers moved to the end.

    argparse gives such a flag every word up to the next flag, so `--pooling-layer -1 in.csv` would lose the file.
    """
    lists = [_flag(name) for name, rules in _FLAGS.items() if "nargs" in rules]
    end = words.index("--") if "--" in words else len(words)
    kept, moved, at = [], [], 0
    while at < end:
        # argparse also takes the beginning of a flag for the flag.
        is_list = words[at].startswith("--") and any(flag.startswith(words[at]) for flag in lists)
        if is_list and (numbers := list(itertools.takewhile(_NUMBER.fullmatch, words[at + 1 : end]))):
            moved += [words[at], *numbers]
            at += len(numbers)
        else:
            kept.append(words[at])
        at += 1
    return kept + moved + words[end:]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
