"""What a vocabulary shows of the text that its model was trained on."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

_KANJI = "\u4e00-\u9fff"
# An entry of several characters with a kanji. BERT's own tokenizer cuts at every kanji, so it would never use one.
_KANJI_WORD = re.compile(f"(?!##.$)(?=.*[{_KANJI}])..")
_PARTICLES = "のはをがに"


def is_of_segmented_text(entries: Mapping[str, int], is_wordpiece: bool) -> bool:
    if is_wordpiece:
        return sum(1 for entry in entries if _KANJI_WORD.match(entry)) > len(entries) / 20
    # SentencePiece ranks its pieces by frequency, and only in segmented text does a space come before a particle.
    early = max(400, len(entries) // 50)
    return sum(entries.get(f"▁{word}", early) < min(early, entries.get(word, early)) for word in _PARTICLES) >= 2


def normalization_of(entries: Collection[str]) -> str:
    """Widen text if the vocabulary's letters and digits are all full-width, and apply NFKC if all are half-width."""
    narrow, wide = (any(character in entries for character in sample) for sample in ("aeA12", "ａｅＡ１２"))
    return "none" if narrow == wide else "widen" if wide else "nfkc"
