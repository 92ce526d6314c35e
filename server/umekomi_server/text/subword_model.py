"""What turns a word, or raw text, into ids: a `tokenizers` pipeline or a SentencePiece model."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np
from tokenizers import Tokenizer, models

from umekomi_server.spec.tokens import SECOND_SEGMENT
from umekomi_server.text.spans import Span


class SpecialTokens(NamedTuple):
    """The special tokens before and after a text, and between and after the texts of a pair."""

    head: list[int]
    tail: list[int]
    middle: list[int]
    pair_tail: list[int]
    second: int  # the flag of the tokens of a pair's second text

    @classmethod
    def of(cls, post_processor: Any) -> SpecialTokens:
        """Learnt by having it frame a text of one token."""
        probe = Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
        if post_processor is not None:
            probe.post_processor = post_processor
        single, pair = probe.encode("a"), probe.encode("a", "a")
        first = single.special_tokens_mask.index(0)
        second = pair.special_tokens_mask.index(0, first + 1)
        framed = [id | (SECOND_SEGMENT if segment else 0) for id, segment in zip(pair.ids, pair.type_ids)]
        head, tail = single.ids[:first], single.ids[first + 1 :]
        return cls(head, tail, framed[first + 1 : second], framed[second + 1 :], framed[second] & SECOND_SEGMENT)

    @property
    def are_like_bert(self) -> bool:
        """A pair is framed as [CLS] A [SEP] B [SEP], with B in a segment of its own."""
        return (self.middle, self.pair_tail, self.second) == (
            self.tail,
            [id | SECOND_SEGMENT for id in self.tail],
            SECOND_SEGMENT,
        )

    def in_one_segment(self) -> SpecialTokens:
        """For a model that is given no segment ids."""
        middle, pair_tail = ([id & ~SECOND_SEGMENT for id in ids] for ids in (self.middle, self.pair_tail))
        return self._replace(middle=middle, pair_tail=pair_tail, second=0)


class SubwordModel(Protocol):
    """It adds no special tokens, and takes any `[SEP]` in a text as mere text."""

    size: int  # one more than the highest id
    unknown: int  # or -1, where no text is unknown to it
    special_tokens: SpecialTokens

    def encode(self, texts: list[str]) -> tuple[np.ndarray, list[int]]:
        """The int32 ids of all the texts, end to end, and how many each has."""

    def encode_with_spans(self, text: str) -> tuple[list[int], list[Span]]: ...
    def name_of(self, id: int) -> str: ...
    def id_of(self, name: str) -> int | None: ...
