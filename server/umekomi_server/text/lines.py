"""Cutting a long text into lines that a segmenter can take."""

from __future__ import annotations

import re

SENTENCE_ENDS = "。！？!?｡"
CLOSERS = "」』）)】”’｣"
# Places to cut, the best kind first. Each pattern matches up to the last such place.
_PLACES = [
    re.compile(f"(?s).*(?:[{SENTENCE_ENDS}][{CLOSERS}]*|\n)"),
    re.compile(r"(?s).*[\s、，．]"),
    re.compile("(?s).+(?=[^\u0300-\u036f\u3099\u309aﾞﾟ])"),
]


def cut_lines(text: str, longest: int) -> list[str]:
    """Cut at sentence ends, else at spaces and commas, else anywhere but before a combining mark. Nothing is lost."""
    lines, start = [], 0
    while len(text) - start > longest:
        found = (place.match(text, start, start + longest) for place in _PLACES)
        end = next((match.end() for match in found if match), start + longest)
        lines.append(text[start:end])
        start = end
    return [*lines, text[start:]]
