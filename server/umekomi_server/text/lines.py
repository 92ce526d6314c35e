"""Cutting a long text into lines that a segmenter or a subword model can take."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

# Normalising and MeCab take quadratic time on some long runs, and subword models hundreds of bytes for each character.
LONGEST_LINE = 8192
LONGEST_RAW_TEXT = 4 * LONGEST_LINE  # Up to here a subword model reads a text whole, which any one window is.
_CONTEXT = 200  # more than the longest word that WordPiece reads
SENTENCE_ENDS = "。！？!?｡"
CLOSERS = "」』）)】”’｣"
COMBINING = "\u0300-\u036f\u3099\u309aﾞﾟ"
# Places to cut, the best kind first. Each pattern matches up to the last such place.
_PLACES = [
    re.compile(f"(?s).*(?:[{SENTENCE_ENDS}][{CLOSERS}]*|\n)"),
    re.compile(r"(?s).*[\s、，．]"),
    re.compile(f"(?s).+(?=[^{COMBINING}])"),
]


def cut_lines(text: str, longest: int) -> list[str]:
    """Cut at sentence ends, else at spaces and commas, else anywhere but before a combining mark. Nothing is lost."""
    lines, start = [], 0
    while len(text) - start > longest:
        end = _line_end(text, start, longest)
        lines.append(text[start:end])
        start = end
    return [*lines, text[start:]]


def cut_between_tokens(text: str, encode: Callable[[str], bytes]) -> Iterator[tuple[str, str]]:
    """Yield each line after its context: the characters before it, without which it would read as a text's start.

    A cut is made where what follows doesn't change the tokens before it, so the lines give the whole text's tokens.
    Only in an unbroken run of hundreds of digits or of one character may they give others, which spell the same.
    """

    def is_between_tokens(at: int) -> bool:
        return encode(text[at - _CONTEXT : at + _CONTEXT]).startswith(encode(text[at - _CONTEXT : at]))

    start = 0
    while len(text) - start > (LONGEST_LINE if start else LONGEST_RAW_TEXT):
        end = _line_end(text, start + LONGEST_LINE // 2, LONGEST_LINE // 2)
        end = next(filter(is_between_tokens, range(end, end - _CONTEXT, -1)), end)
        yield text[max(0, start - _CONTEXT) : start], text[start:end]
        start = end
    yield text[max(0, start - _CONTEXT) : start], text[start:]


def tokens_after(context: str, line: str, encode: Callable[[str], bytes]) -> tuple[str, bytes]:
    """Return the context that was used, and the line's tokens. Inside an endless word, it may have to go without."""
    before, both = encode(context), encode(context + line)
    return (context, both[len(before) :]) if both.startswith(before) else ("", encode(line))


def _line_end(text: str, start: int, longest: int) -> int:
    found = (place.match(text, start, start + longest) for place in _PLACES)
    return next((match.end() for match in found if match), start + longest)
