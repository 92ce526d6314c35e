"""A vector for each chunk of a document. Each chunk is one window, and windows are not merged."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import msgpack
import numpy as np

from umekomi_server.outputs.groups import Groups
from umekomi_server.outputs.plan import EncodedTexts, refuse_pairs
from umekomi_server.outputs.pooled import PooledPlan
from umekomi_server.spec.model_spec import ModelSpec, with_pooling
from umekomi_server.spec.tokens import TEXT_START, TOKEN_BYTES, WINDOW_START, as_array
from umekomi_server.text.chunks import Chunk, Chunker, Line, lines_of
from umekomi_shared.errors import InputError, UmekomiError
from umekomi_shared.options import Options
from umekomi_shared.texts import Text

if TYPE_CHECKING:
    from umekomi_server.text.tokenizer import Tokenizer


class ChunksPlan(PooledPlan):
    one_row_per_text = False
    row_bytes_per_token = 0  # A chunk has a row as a text has.

    def __init__(self, spec: ModelSpec, options: Options) -> None:
        if (spec := with_pooling(spec, options)).strategy == "NONE":
            raise InputError("a chunk gets one vector; choose a pooling_strategy other than NONE")
        super().__init__(spec, options)
        self._max_tokens = min(options.chunk_tokens, spec.max_length)
        if options.overlap > self._max_tokens // 2:
            raise InputError(f"overlap is {options.overlap}; it may be half of a chunk's {self._max_tokens} tokens")

    def estimate_bytes(self, text_bytes: int, text_count: int) -> int:
        return 2 * TOKEN_BYTES * text_bytes + self.reply_bytes(text_count + text_bytes // self._max_tokens)

    def encode_texts(self, tokenizer: Tokenizer, texts: list[Text]) -> EncodedTexts:
        """A text's details are one list: the spans of its chunks."""
        if tokenizer.analyzed_lines:
            lines = (msgpack.unpackb(line, use_list=False) for line in tokenizer.analyzed_lines)
            found = [_joined(Chunk(*chunk) for chunks in lines for chunk in chunks)]
        else:
            refuse_pairs(texts, self.options)
            found = self._chunk_each(tokenizer, texts)
        return EncodedTexts([tokens for tokens, _ in found], [[spans] for _, spans in found])

    def cut_into_lines(self, tokenizer: Tokenizer, texts: list[Any]) -> list[bytes]:
        refuse_pairs(tokenizer.checked(texts, is_tokenized=False), self.options)
        return [msgpack.packb(line, buf_size=4096) for line in self._lines(texts[0])]

    def analyze_line(self, tokenizer: Tokenizer, line: bytes) -> bytes:
        return msgpack.packb(list(self._chunker(tokenizer).chunks(Line(*msgpack.unpackb(line)))))

    def count_rows(self, tokens: np.ndarray) -> int:
        return int(np.count_nonzero(tokens & WINDOW_START))

    def groups(self, tokens: np.ndarray) -> Groups:
        groups = super().groups(tokens)
        return groups._replace(starts_row=np.ones_like(groups.starts_row))

    def _chunk_each(self, tokenizer: Tokenizer, texts: list[Any]) -> list[tuple[bytes, list[tuple[int, int]]]]:
        # Most texts of so few characters are one chunk, which takes far less time to try than to work out.
        may_fit = [text if len(text) <= 2 * self._max_tokens else "" for text in texts]
        chunker, found = self._chunker(tokenizer), []
        for index, (text, tried, tokens) in enumerate(
            zip(texts, may_fit, tokenizer.encode(may_fit, self.text_options))
        ):
            if tried == text and len(tokens) <= TOKEN_BYTES * self._max_tokens:
                found.append((tokens, [(0, len(text))]))
                continue
            try:
                found.append(_joined(chunk for line in self._lines(text) for chunk in chunker.chunks(line)))
            except UmekomiError as error:
                raise error.shifted(index) from None
        return found

    def _lines(self, text: str) -> Iterable[Line]:
        return lines_of(text, self.text_options, self.options.overlap)

    def _chunker(self, tokenizer: Tokenizer) -> Chunker:
        return Chunker(tokenizer, self.text_options, self._max_tokens, self.options.overlap)


def _joined(chunks: Iterable[Chunk]) -> tuple[bytes, list[tuple[int, int]]]:
    """Return the tokens of all the chunks as one text's, and their spans."""
    spans, parts = zip(*chunks)
    tokens = as_array(b"".join(parts)) & ~TEXT_START
    tokens[0] |= TEXT_START
    return tokens.tobytes(), list(spans)
