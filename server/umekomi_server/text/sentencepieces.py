"""SentencePiece vocabularies, run by SentencePiece itself.

The conversions in `tokenizers` and transformers depart from it. They don't join ﾊ to a following ﾞ, and depending on
the tokenizer class they lose the byte pieces, the unknown id or an offset of the ids.
"""

from __future__ import annotations

import itertools
import re
from typing import Any

import numpy as np
import sentencepiece
from tokenizers import normalizers

from umekomi_server.text.spans import Span, in_original, shifted
from umekomi_server.text.subword_model import SpecialTokens

SPACE = "▁"


class SentencePiece:
    def __init__(
        self, proto: Any, entries: dict[str, int], special_tokens: SpecialTokens, steps: list[Any], specials: set[str]
    ) -> None:
        """`entries` has the model's id of each piece and added token, and `steps` the normalisers that come first."""
        pieces = [piece.piece for piece in proto.pieces]
        for piece in (proto.pieces[at] for at, name in enumerate(pieces) if name in specials):
            if piece.type in (piece.NORMAL, piece.USER_DEFINED):
                piece.type = piece.CONTROL  # SentencePiece never matches text to a control piece.
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
        self.special_tokens, self.size = special_tokens, 1 + max(entries.values())
        self.unknown = entries[pieces[self._processor.unk_id()]]
        self._ids = np.array([entries.get(piece, self.unknown) for piece in pieces], np.int32)
        self._names = [""] * self.size
        for name, id in entries.items():
            self._names[id] = name
        self._prepare = normalizers.Sequence(steps).normalize_str if steps else str
        # Tokens that were added after SentencePiece was trained are found first, the longest before the others.
        self._added = {self._prepare(name): entries[name] for name in entries.keys() - set(pieces) - specials}
        longest_first = sorted(filter(None, self._added), key=len, reverse=True)
        self._added_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})") if longest_first else None

    def encode(self, texts: list[str]) -> tuple[np.ndarray, list[int]]:
        if self._added_pattern:
            found = [self.encode_with_spans(text)[0] for text in texts]
            return np.fromiter(itertools.chain(*found), np.int32), list(map(len, found))
        prepared = list(map(self._prepare, texts))
        # Given a list, SentencePiece starts a thread, which costs more than it saves for a few texts.
        encode = self._processor.encode
        found = encode(prepared, num_threads=1) if len(texts) > 16 else list(map(encode, prepared))
        return self._ids[np.fromiter(itertools.chain(*found), np.intp)], list(map(len, found))

    def encode_with_spans(self, text: str) -> tuple[list[int], list[Span]]:
        prepared = self._prepare(text)
        ids: list[int] = []
        spans: list[Span] = []
        offset = 0
        for at, part in enumerate(self._added_pattern.split(prepared) if self._added_pattern else [prepared]):
            own_ids, own_spans = ([self._added[part]], [(0, len(part))]) if at % 2 else self._pieces_with_spans(part)
            ids += own_ids
            spans += shifted(own_spans, offset)
            offset += len(part)
        return ids, spans if prepared == text else in_original(spans, text, self._prepare)

    def name_of(self, id: int) -> str:
        return self._names[id]

    def id_of(self, name: str) -> int | None:
        return self._names.index(name) if name in self._names else None

    def _pieces_with_spans(self, text: str) -> tuple[list[int], list[Span]]:
        """Where one character such as ㍿ gives several pieces, all get its span. SentencePiece gives it to the last."""
        processor = self._processor
        ids, pieces = processor.encode(text), processor.encode(text, out_type=str)
        # `starts` has each normalised character's position in the text, and `ends` maps such a start to its end.
        normal, starts = processor.normalize(text, with_offsets=True)
        bounds = sorted({*starts, len(text)})
        ends = dict(itertools.pairwise([*bounds, len(text)]))
        spans, at = [], 0
        for id, piece in zip(ids, pieces):
            length = len(piece)
            if processor.is_byte(id):  # such as <0xE3>. A character's later bytes share its first byte's span.
                length = int(not 0x80 <= int(piece[1:-1], 16) < 0xC0)
            at += length
            start, end = starts[at - max(length, 1)], ends[starts[at - 1]]
            is_added_space = at == 1 and normal[0] == SPACE and len(normal) > 1 and starts[1] == start
            spans.append((start, start if is_added_space else end))
        return self._ids[ids].tolist(), spans
