"""Labelled texts from a file, and their split into training and validation."""

from __future__ import annotations

import argparse
import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from umekomi.files.inputs import InputFile
from umekomi.files.layout import Layout
from umekomi.files.tables import Column, Table, text_column
from umekomi_server.settings import TrainingSettings
from umekomi_shared.errors import InputError
from umekomi_shared.texts import Text


class Example(NamedTuple):
    text: Text
    label: str
    origin: str  # for messages


def read_split(
    arguments: argparse.Namespace, settings: TrainingSettings
) -> tuple[list[Example], list[Example], list[str]]:
    """The training examples, the validation examples, and the labels."""
    examples = _read(arguments.file, arguments)
    validation = _read(arguments.validation, arguments) if arguments.validation else []
    usual = _usual_spellings([example.label for example in examples], [example.label for example in validation])
    examples, validation = ([one._replace(label=usual[one.label]) for one in part] for part in (examples, validation))
    counts = Counter(example.label for example in examples)
    if len(counts) < 2:
        raise InputError(f"{arguments.file} has only the label {examples[0].label!r}; a classifier needs two or more")
    if validation:
        if unseen := next((example for example in validation if example.label not in counts), None):
            raise InputError(f"{unseen.origin} has the label {unseen.label!r}, which no training text has")
        return examples, validation, sorted(counts)
    return *stratified(examples, settings.validation_share, settings.seed), sorted(counts)


def stratified(examples: list[Example], share: float, seed: int) -> tuple[list[Example], list[Example]]:
    """Each class gives its share, and has at least one example on each side."""
    classes: dict[str, list[int]] = {}
    for at in np.random.default_rng(seed).permutation(len(examples)).tolist():
        classes.setdefault(examples[at].label, []).append(at)
    validation: set[int] = set()
    for label, members in classes.items():
        if len(members) < 2:
            raise InputError(
                f"the label {label[:40]!r} has one text ({examples[members[0]].origin}), too few to split; "
                "add more, remove it, or pass --validation"
            )
        validation.update(members[: min(len(members) - 1, max(1, round(share * len(members))))])
    return [one for at, one in enumerate(examples) if at not in validation], [examples[at] for at in sorted(validation)]


def _read(path: Path, arguments: argparse.Namespace) -> list[Example]:
    columns = [
        text_column("--text-column", arguments.text_column),
        *([Column("--pair-column", arguments.pair_column)] if arguments.pair_column else []),
        Column("--label-column", arguments.label_column, ("label", "class", "category", "ラベル", "分類", "カテゴリ")),
    ]
    table = Table(InputFile.local(path), columns, Layout.of(arguments))
    print(table.describe())
    examples, blank = [], 0
    for number, (*sides, label) in table:
        if not all(sides):
            blank += 1
            continue
        if not label:
            raise InputError(f"{path}: row {number} has no label")
        examples.append(Example(sides if arguments.pair_column else sides[0], label, f"{path}: row {number}"))
    if not examples:
        raise InputError(f"{path} has no texts")
    if blank:
        print(f"{path}: {blank:,} rows with a blank text skipped")
    return examples


def _usual_spellings(training: list[str], validation: list[str]) -> dict[str, str]:
    """Map each label to its class's commonest spelling in the training file, and print which labels were joined."""
    counts = Counter(training)
    classes: dict[str, list[str]] = {}
    for label in sorted(dict.fromkeys(training + validation), key=counts.__getitem__, reverse=True):
        classes.setdefault(_comparable(label), []).append(label)
    for spellings in classes.values():
        if len(spellings) > 1:
            print(f"the labels {' and '.join(map(repr, spellings))} are taken as one class, {spellings[0]!r}")
    return {label: spellings[0] for spellings in classes.values() for label in spellings}


def _comparable(label: str) -> str:
    """The label without case, width, invisible characters, or the .0 that pandas adds to whole numbers."""
    visible = "".join(character for character in label if unicodedata.category(character) != "Cf")
    return re.sub(r"^(-?\d+)\.0+$", r"\1", " ".join(unicodedata.normalize("NFKC", visible).casefold().split()))
