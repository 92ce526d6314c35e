"""A request's options as command-line flags, for both commands."""

from __future__ import annotations

import argparse
import itertools
import re
from collections.abc import Collection
from typing import Any

from umekomi_shared.options import OPTIONS

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")


def add_option_flags(parser: argparse.ArgumentParser, names: Collection[str]) -> None:
    group = parser.add_argument_group("options of the request")
    for name, option in OPTIONS.items():
        if name in names and name != "is_tokenized":  # A cell of a file is never a list of words.
            group.add_argument(flag_of(name), help=option.help, **option.type.flag())


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in OPTIONS and value is not None}


def with_number_lists_last(words: list[str]) -> list[str]:
    """The command's words, with each flag that takes several numbers moved to the end.

    argparse gives such a flag every word up to the next flag, so `--pooling-layer -1 in.csv` would lose the file.
    """
    lists = [flag_of(name) for name, option in OPTIONS.items() if "nargs" in option.type.flag()]
    end = words.index("--") if "--" in words else len(words)
    kept, moved, at = [], [], 0
    while at < end:
        # argparse also accepts a flag that is cut short, such as --pooling-l.
        is_list = words[at].startswith("--") and any(flag.startswith(words[at]) for flag in lists)
        if is_list and (numbers := list(itertools.takewhile(_NUMBER.fullmatch, words[at + 1 : end]))):
            moved += [words[at], *numbers]
            at += len(numbers)
        else:
            kept.append(words[at])
        at += 1
    return kept + moved + words[end:]


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")
