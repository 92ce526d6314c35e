"""What `tokenize` and `encode_words` tell the client of a text's words. The prompt's words are left out."""

from __future__ import annotations

from typing import Any

import numpy as np

from umekomi_server.spec.tokens import ID, SKIP, WINDOW, WORD, as_array
from umekomi_server.text.analyzer import Analysis
from umekomi_server.text.spans import Span, shifted
from umekomi_server.text.subwords import Subwords
from umekomi_server.text.windows import WindowBuilder


class Describer:
    def __init__(self, subwords: Subwords, framer: WindowBuilder, prompt: str | list[str]) -> None:
        self._subwords, self._framer = subwords, framer
        self._prompt_chars = len(prompt) if isinstance(prompt, str) else sum(len(word) + 1 for word in prompt)

    def tokenization(self, framed: bytes, sides: list[Analysis], starts: list[int]) -> tuple[Any, ...]:
        """The fields of a `Tokenization`. Each half of a pair has spans of its own, which count on from its start."""
        words, spans, morphemes, unknown = [], [], [], []
        for side, start in zip([self._without_prompt(sides[0]), *sides[1:]], starts):
            words += side.words
            spans += shifted(side.spans, start)
            morphemes += side.morphemes
            tokens = as_array(side.tokens)
            owners = (np.cumsum(tokens & WORD != 0) - 1)[tokens & ID == self._subwords.unknown]
            unknown += [side.text[slice(*side.spans[at])] for at in dict.fromkeys(owners.tolist())]
        tokens = as_array(framed)
        ids = (tokens & ID).tolist()
        return words, spans, morphemes, self._subwords.names(ids), ids, unknown, int(np.count_nonzero(tokens & WINDOW))

    def pooled_words(self, framed: bytes, analysis: Analysis, start: int) -> tuple[list[str], list[Span]]:
        """The words that get a vector: not those truncated away, nor those that word vectors lack."""
        analysis, tokens = self._without_prompt(analysis), as_array(framed)
        kept = np.flatnonzero(tokens[tokens & WORD != 0] & SKIP == 0).tolist()
        return [analysis.words[at] for at in kept], shifted([analysis.spans[at] for at in kept], start)

    def _without_prompt(self, analysis: Analysis) -> Analysis:
        if not (shift := self._prompt_chars):
            return analysis
        prompt, body = self._framer.split_prompt(analysis.tokens)
        first = int(np.count_nonzero(prompt & WORD))
        spans = [(max(0, start - shift), max(0, end - shift)) for start, end in analysis.spans[first:]]
        return Analysis(
            analysis.text[shift:], body.tobytes(), analysis.words[first:], spans, analysis.morphemes[first:]
        )
