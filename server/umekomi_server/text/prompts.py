"""Parting what was given into a prompt and the text proper, which has no white space around it."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from umekomi_server.outputs.plan import Plan
from umekomi_server.text.normalize import nfkc

_UP_TO_A_COLON = re.compile("[^:：]*[:：]")


class PromptedText(NamedTuple):
    prompt: str
    text: Any  # a str, or a list of words
    start: int  # of the text in what was given; for words, in those joined by spaces


def trimmed(given: str | list[str]) -> PromptedText:
    """With no prompt, as the second text of a pair has none."""
    if isinstance(given, list):
        return PromptedText("", given, 0)
    return PromptedText("", given.strip(), len(given) - len(given.lstrip()))


def split_prompt(given: str | list[str], plan: Plan) -> PromptedText:
    """A text that begins with one of the model's prompts has that in place of the default."""
    _, text, start = trimmed(given)
    for prompt in plan.known_prompts:
        if isinstance(given, list):
            if count := _words_that_spell(prompt, given):
                return PromptedText(prompt, given[count:], sum(len(word) + 1 for word in given[:count]))
        elif length := _length_as_typed(prompt, given[start : start + 2 * len(prompt)]):
            _, text, more = trimmed(given[start + length :])
            return PromptedText(prompt, text, start + length + more)
    return PromptedText(plan.prompt, text, start)


def _length_as_typed(prompt: str, opening: str) -> int:
    """That of the prompt at the start of a text, or 0. People also type `文章：`, or `Query:`."""
    if opening.startswith(prompt):
        return len(prompt)
    label = _UP_TO_A_COLON.match(opening)
    return label.end() if label and _folded(label[0]) == _folded(prompt) else 0


def _folded(text: str) -> str:
    return "".join(nfkc(text).casefold().split())


def _words_that_spell(prompt: str, words: list[str]) -> int:
    """How many of the first words do, or 0."""
    rest = _folded(prompt)
    for count, word in enumerate(words, 1):
        if not rest.startswith(word := _folded(word)):
            break
        if not (rest := rest[len(word) :]):
            return count
    return 0
