"""Labelled texts from a file, and their split into training and validation."""

from __future__ import annotations

import argparse
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from umekomi.files.inputs import InputFile
from umekomi.files.labels import as_score, comparable, label_column
from umekomi.files.layout import Layout
from umekomi.files.tables import Column, Table, text_column
from umekomi_server.settings import TrainingSettings
from umekomi_server.training.objectives import Classes, Objective, Scores
from umekomi_shared.errors import InputError
from umekomi_shared.texts import Text

_NAMES_CLASSES = re.compile("(?i)class|category|分類|カテゴリ")
_NAMES_SCORES = re.compile("(?i)score|スコア|点数")


class Example(NamedTuple):
    text: Text
    label: str
    origin: str  # for messages


def read_split(
    arguments: argparse.Namespace, settings: TrainingSettings
) -> tuple[list[Example], list[Example], Objective]:
    """The training examples, the validation examples, and what is to be learnt of them."""
    examples, column = _read(arguments.file, arguments)
    validation = _read(arguments.validation, arguments)[0] if arguments.validation else []
    if settings.task == "regression" or (settings.task == "auto" and _are_scores(examples, column)):
        if wrong := next((one for one in examples + validation if as_score(one.label) is None), None):
            raise InputError(f"{wrong.origin} has the label {wrong.label[:40]!r}, and a regression needs a number")
        if len({as_score(one.label) for one in examples}) < 2:
            raise InputError(f"{arguments.file} has only the score {examples[0].label}; a regression needs several")
        if not validation:
            examples, validation = stratified(examples, [""] * len(examples), settings)
        return examples, validation, Scores(column, [one.label for one in examples])
    usual = _usual_spellings([example.label for example in examples], [example.label for example in validation])
    examples, validation = ([one._replace(label=usual[one.label]) for one in part] for part in (examples, validation))
    counts = Counter(example.label for example in examples)
    if len(counts) < 2:
        raise InputError(f"{arguments.file} has only the label {examples[0].label!r}; a classifier needs two or more")
    if validation:
        if unseen := next((example for example in validation if example.label not in counts), None):
            raise InputError(f"{unseen.origin} has the label {unseen.label!r}, which no training text has")
    else:
        examples, validation = stratified(examples, [one.label for one in examples], settings)
    return examples, validation, Classes([one.label for one in examples], settings.class_weights)


def _are_scores(examples: list[Example], column: str) -> bool:
    """Whole numbers may as well name classes, so for those the user is asked, unless something else tells."""
    labels = {comparable(example.label) for example in examples}
    scores = {score for score in map(as_score, labels) if score is not None}
    # A stray "N/A" among many numbers doesn't make each of them a class.
    if len(scores) <= max(2, len(labels) / 2) or _NAMES_CLASSES.search(column):
        return False
    if _NAMES_SCORES.search(column) or any(score % 1 for score in scores):
        return True
    if scores == {0, 1, 2}:
        return False
    raise InputError(
        f"the labels are {len(scores)} whole numbers from {min(scores):g} to {max(scores):g}; "
        "pass --task regression if they are scores, or --task classification if they name classes"
    )


def stratified(
    examples: list[Example], strata: list[str], settings: TrainingSettings
) -> tuple[list[Example], list[Example]]:
    """Each stratum gives its share, and has at least one example on each side."""
    share, seed = settings.validation_share, settings.seed
    classes: dict[str, list[int]] = {}
    for at in np.random.default_rng(seed).permutation(len(examples)).tolist():
        classes.setdefault(strata[at], []).append(at)
    validation: set[int] = set()
    for label, members in classes.items():
        if len(members) < 2:
            raise InputError(
                f"the label {label[:40]!r} has one text ({examples[members[0]].origin}), too few to split; "
                "add more, remove it, or pass --validation"
            )
        validation.update(members[: min(len(members) - 1, max(1, round(share * len(members))))])
    return [one for at, one in enumerate(examples) if at not in validation], [examples[at] for at in sorted(validation)]


def _read(path: Path, arguments: argparse.Namespace) -> tuple[list[Example], str]:
    """Also return the name of the labels' column."""
    columns = [
        text_column("--text-column", arguments.text_column),
        *([Column("--pair-column", arguments.pair_column)] if arguments.pair_column else []),
        label_column(arguments.label_column),
    ]
    try:
        table = Table(InputFile.local(path), columns, Layout.of(arguments))
    except InputError as error:  # Only a file with no usual column of labels is looked at for one of scores.
        scores = columns[-1]._replace(usual=("score", "スコア", "点数"))
        try:
            table = Table(InputFile.local(path), [*columns[:-1], scores], Layout.of(arguments))
        except InputError:
            raise error from None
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
    return examples, table.chosen_names[-1]


def _usual_spellings(training: list[str], validation: list[str]) -> dict[str, str]:
    """Map each label to its class's commonest spelling in the training file, and print which labels were joined."""
    counts = Counter(training)
    classes: dict[str, list[str]] = {}
    for label in sorted(dict.fromkeys(training + validation), key=counts.__getitem__, reverse=True):
        classes.setdefault(comparable(label), []).append(label)
    for spellings in classes.values():
        if len(spellings) > 1:
            print(f"the labels {' and '.join(map(repr, spellings))} are taken as one class, {spellings[0]!r}")
    return {label: spellings[0] for spellings in classes.values() for label in spellings}
