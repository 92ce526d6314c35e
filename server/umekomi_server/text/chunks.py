"""Cutting a document into chunks, each of which is then read as a text of its own.

Cuts are chosen by the tokens that the words have within the document. A chunk alone may have a few more, so each is
tokenized to be sure, and cut again if it is too long.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from umekomi_server.spec.text_options import TextOptions
from umekomi_server.spec.tokens import TOKEN_BYTES, WORD_START, as_array
from umekomi_server.text.lines import CLOSERS, COMBINING, LONGEST_LINE, SENTENCE_ENDS, cut_lines
from umekomi_server.text.prompts import split_prompt
from umekomi_shared.errors import InputError

if TYPE_CHECKING:
    from umekomi_server.text.tokenizer import Tokenizer


class _Cut(enum.IntEnum):
    """How good a place is for a cut."""

    BEFORE_A_MARK = 0
    IN_A_WORD = 1
    BETWEEN_WORDS = 2
    AFTER_A_COMMA = 3
    AFTER_A_SENTENCE = 4


_COMMA = re.compile(r"[、，､；]\s*|[,;]\s+")
_SENTENCE_END = re.compile(
    rf"""(?: [{SENTENCE_ENDS}]++ | ．(?!\d) )
        (?: (?![{CLOSERS}]) | [{CLOSERS}]++ (?![とっがのをはにも、]) ) \s*  # not before a particle
    | (?<!\b[A-Z]) (?<!\b[DM][rs]) (?<!\bMrs) \. [{CLOSERS}"']* \s+  # not in 3.14, example.com or Dr. Jones
    | \n \s*""",
    re.VERBOSE,
)
_SPACE = re.compile(r"\s*")
_MARK = re.compile(f"[{COMBINING}]")
_CONTEXT_PER_TOKEN = 8  # characters of the line before, for each token of overlap


class Line(NamedTuple):
    """A part of a document that is cut into chunks by itself."""

    offset: int  # of `text` in the document
    text: str
    start: int  # Up to here `text` is of the line before, which the first chunk may overlap.
    typed_prompt: str  # that the document begins with. It goes before each later chunk too.


class Chunk(NamedTuple):
    span: tuple[int, int]
    tokens: bytes


def lines_of(document: str, options: TextOptions, overlap: int) -> Iterator[Line]:
    typed_prompt, start = document[: split_prompt(document, options).start].lstrip(), 0
    for line in cut_lines(document, LONGEST_LINE):
        offset = max(0, start - min(LONGEST_LINE // 2, _CONTEXT_PER_TOKEN * overlap))
        yield Line(offset, document[offset : start + len(line)], start - offset, typed_prompt)
        start += len(line)


class Chunker:
    def __init__(self, tokenizer: Tokenizer, options: TextOptions, max_tokens: int, overlap: int) -> None:
        self._tokenizer, self._options, self._max_tokens, self._overlap = tokenizer, options, max_tokens, overlap

    def chunks(self, line: Line) -> Iterator[Chunk]:
        room = self._max_tokens - len(self._tokens(line.typed_prompt)) // TOKEN_BYTES
        if room <= self._overlap:
            raise InputError(
                f"chunks of {self._max_tokens} tokens have room for {max(0, room)} beside the special tokens and the "
                f"prompt, which must be more than the overlap of {self._overlap}"
            )
        places, done = _Places(line.text, self._tokenizer), line.start
        while True:
            yield (chunk := self._next_chunk(line, places, done, room))
            if (done := chunk.span[1] - line.offset) == len(line.text):
                return

    def _next_chunk(self, line: Line, places: _Places, done: int, room: int) -> Chunk:
        while True:
            # White space around a chunk is never read, so it takes no room, and is never a chunk of its own.
            first = _after_space(line.text, done)
            start, end = places.next_span(first, room, min(self._overlap, room - 1))
            start, end = min(start, done), _after_space(line.text, end)
            text = line.text[start:end]
            tokens = self._tokens(line.typed_prompt + text.lstrip() if line.offset + start else text)
            if (excess := len(tokens) // TOKEN_BYTES - self._max_tokens) <= 0:
                return Chunk((line.offset + start, line.offset + end), tokens)
            if len(text.strip()) <= 1:
                raise InputError(f"has the character {text.strip()!r}, which alone is over chunk_tokens", 0)
            room = min(room - 1, int(places.tokens_between(start, end)) - excess)

    def _tokens(self, text: str) -> bytes:
        return self._tokenizer.encode([text], self._options)[0]


def _after_space(text: str, at: int) -> int:
    return _SPACE.match(text, at).end()  # type: ignore[union-attr]


class _Places:
    """For the place before each character: the tokens up to there, and how good a cut it is."""

    def __init__(self, text: str, tokenizer: Tokenizer) -> None:
        words = tokenizer.words_of(text)
        tokens, spans = as_array(words.tokens), np.array(words.spans, np.intp).reshape(-1, 2)
        bounds = np.append(np.flatnonzero(tokens & WORD_START), len(tokens))
        # A word's tokens are spread evenly over its characters.
        edges, counts = np.maximum.accumulate(np.append(0, spans)), bounds.repeat(2)[:-1]
        self._tokens = np.interp(np.arange(len(text) + 1), edges, counts)
        self._cuts = cuts = np.full(len(text) + 1, _Cut.IN_A_WORD)
        cuts[spans[:, 0]] = _Cut.BETWEEN_WORDS
        cuts[[found.end() for found in _COMMA.finditer(text)]] = _Cut.AFTER_A_COMMA
        cuts[[found.end() for found in _SENTENCE_END.finditer(text)]] = _Cut.AFTER_A_SENTENCE
        cuts[[found.start() for found in _MARK.finditer(text)]] = _Cut.BEFORE_A_MARK
        cuts[[0, -1]] = _Cut.AFTER_A_SENTENCE

    def tokens_between(self, start: int, end: int) -> float:
        return self._tokens[end] - self._tokens[start]

    def next_span(self, done: int, room: int, overlap: int) -> tuple[int, int]:
        """Whole sentences come before overlap: a sentence that fits only without it gets less."""
        start = self._start_before(done, overlap)
        reach, farthest = self._last_within(start, room), self._last_within(done, room)
        ends = done + 1 + np.flatnonzero(self._cuts[done + 1 : farthest + 1] == _Cut.AFTER_A_SENTENCE)
        if len(ends):
            end = int(ends[max(0, int(np.count_nonzero(ends <= reach)) - 1)])
        elif reach > done:  # The last of the best places in the latter half.
            end = reach - int(np.argmax(self._cuts[reach : (done + reach) // 2 : -1]))
        else:
            end = min(done + 1, len(self._cuts) - 1)
        return start if end <= reach else self._start_before(done, room - self.tokens_between(done, end)), end

    def _start_before(self, done: int, overlap: float) -> int:
        """The first of the best places within the overlap."""
        earliest = int(np.searchsorted(self._tokens, self._tokens[done] - overlap))
        if overlap < 1 or earliest >= done:
            return done
        start = earliest + int(np.argmax(self._cuts[earliest:done]))
        return start if self._cuts[start] >= _Cut.BETWEEN_WORDS else done

    def _last_within(self, start: int, tokens: int) -> int:
        return int(np.searchsorted(self._tokens, self._tokens[start] + tokens, "right")) - 1
