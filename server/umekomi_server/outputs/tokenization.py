"""The words, morphemes and tokens of each text. The model doesn't run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from umekomi_server.outputs.plan import EncodedTexts, Plan
from umekomi_server.spec.tokens import ID_MASK, WINDOW_START, WORD_START, as_array
from umekomi_shared.texts import Text

if TYPE_CHECKING:
    from umekomi_server.text.tokenizer import AnalyzedText, Tokenizer


class TokenizationPlan(Plan):
    def estimate_bytes(self, text_bytes: int, text_count: int) -> int:
        return 32 * text_bytes  # Each word comes back with its span, reading, lemma, part of speech and tokens.

    def encode_texts(self, tokenizer: Tokenizer, texts: list[Text]) -> EncodedTexts:
        analyzed = tokenizer.analyze(texts, self.text_options, with_morphemes=True)
        return EncodedTexts([text.tokens for text in analyzed], [_fields(text, tokenizer) for text in analyzed])


def _fields(text: AnalyzedText, tokenizer: Tokenizer) -> tuple[Any, ...]:
    """Those of the client's `Tokenization`, in order."""
    words, spans, morphemes, unknown_words = [], [], [], []
    for side in text.sides:
        words += side.words
        spans += side.spans
        morphemes += side.morphemes
        tokens = as_array(side.tokens)
        word_of_token = np.cumsum(tokens & WORD_START != 0) - 1
        unknown = dict.fromkeys(word_of_token[tokens & ID_MASK == tokenizer.unknown_id].tolist())
        unknown_words += [side.text[slice(*side.spans[word])] for word in unknown]
    tokens = as_array(text.tokens)
    ids, windows = (tokens & ID_MASK).tolist(), int(np.count_nonzero(tokens & WINDOW_START))
    return words, spans, morphemes, tokenizer.names_of(ids), ids, unknown_words, windows
