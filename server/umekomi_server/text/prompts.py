"""Splitting a caller's input into a prompt and the stripped text."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from umekomi_server.spec.text_options import TextOptions
from umekomi_server.text.normalize import nfkc

_UP_TO_A_COLON = re.compile("[^:：]*[:：]")


class PromptedText(NamedTuple):
    prompt: str
    text: Any  # a str, or a list of words
    start: int  # where the text begins in what was given; a list of words counts as joined by spaces


def without_prompt(given: str | list[str]) -> PromptedText:
    """Only strip the text. The second text of a pair gets no prompt."""
    if isinstance(given, list):
        return PromptedText("", given, 0)
    return PromptedText("", given.strip(), len(given) - len(given.lstrip()))


def split_prompt(given: str | list[str], options: TextOptions) -> PromptedText:
    """A text that begins with one of the model's own prompts keeps that one. Any other gets the request's prompt."""
    _, text, start = without_prompt(given)
    for prompt in options.known_prompts:
        if isinstance(given, list):
            if count := _words_that_spell(prompt, given):
                return PromptedText(prompt, given[count:], sum(len(word) + 1 for word in given[:count]))
        elif length := _length_as_typed(prompt, given[start : start + 2 * len(prompt)]):
            _, text, more = without_prompt(given[start + length :])
            return PromptedText(prompt, text, start + length + more)
    return PromptedText(options.prompt, text, start)


def _length_as_typed(prompt: str, opening: str) -> int:
    """The length of the prompt at the start of a text, or 0 for none. People also type `文章：`, or `Query:`."""
    if opening.startswith(prompt):
        return len(prompt)
    label = _UP_TO_A_COLON.match(opening)
    return label.end() if label and _folded(label[0]) == _folded(prompt) else 0


def _folded(text: str) -> str:
    return "".join(nfkc(text).casefold().split())


def _words_that_spell(prompt: str, words: list[str]) -> int:
    """How many of the first words together spell the prompt, or 0 if they don't."""
    rest = _folded(prompt)
    for count, word in enumerate(words, 1):
        if not rest.startswith(word := _folded(word)):
            break
        if not (rest := rest[len(word) :]):
            return count
    return 0
