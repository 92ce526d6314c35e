"""A text's tokens in one run, with their places in its UTF-8, as Text Embeddings Inference gives them."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import msgpack
import numpy as np

from umekomi_server.outputs.details import PackedList
from umekomi_server.outputs.plan import EncodedTexts, Plan, refuse_pairs
from umekomi_server.spec.model_spec import ModelSpec
from umekomi_server.spec.text_options import Detail, PromptPooling
from umekomi_server.spec.tokens import ID_MASK, WORD_START, as_array
from umekomi_shared.options import Options
from umekomi_shared.texts import Text

if TYPE_CHECKING:
    from umekomi_server.text.tokenizer import AnalyzedText, Tokenizer


class TokenOffsetsPlan(Plan):
    detail = Detail.WORDS

    def __init__(self, spec: ModelSpec, options: Options) -> None:
        super().__init__(spec, options)
        # Only the prompt is read from the window. The text's own tokens come from its lines, and so are all there.
        self.text_options = self.text_options._replace(overflow="truncate", prompt_pooling=PromptPooling.NOT_WORDS)

    def estimate_bytes(self, text_bytes: int, text_count: int) -> int:
        return 16 * text_bytes

    def encode_texts(self, tokenizer: Tokenizer, texts: list[Text]) -> EncodedTexts:
        refuse_pairs(texts, self.options)
        analyzed, packer = tokenizer.analyze(texts, self.text_options), msgpack.Packer()
        details = [PackedList(packer) for _ in texts]
        for text, found, fields in zip(texts, analyzed, details):
            self._write(str(text), found, tokenizer, fields.add_list())
        return EncodedTexts([text.tokens for text in analyzed], details)

    def _write(self, text: str, found: AnalyzedText, tokenizer: Tokenizer, out: PackedList) -> None:
        def add(ids: list[int], is_special: bool, spans: list[list[int]] | None = None) -> None:
            places = itertools.repeat((None, None)) if spans is None else spans
            out.extend([(id, name, is_special, *span) for id, name, span in zip(ids, tokenizer.names_of(ids), places)])

        before, after = list(tokenizer.special_tokens.before), list(tokenizer.special_tokens.after)
        window = as_array(found.tokens)
        body = window[len(before) : len(window) - len(after)]
        add(before if self.options.special_tokens else [], True)
        add((body[np.cumsum(body & WORD_START) == 0] & ID_MASK).tolist(), False)  # the prompt
        codes = np.frombuffer(text.encode() + b"\0", np.uint8)
        byte_offsets = np.flatnonzero(codes & 0xC0 != 0x80)
        for line in found.lines:
            tokens = as_array(line.tokens)
            spans = np.array(line.spans, np.intp).reshape(-1, 2)[np.cumsum(tokens & WORD_START != 0) - 1]
            add((tokens & ID_MASK).tolist(), False, byte_offsets[spans].tolist())
        add(after if self.options.special_tokens else [], True)
