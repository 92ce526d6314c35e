"""A plan says what one kind of request, with its options, needs from each stage of the server.

The front process, the tokenizers and the model workers each make the same plan from a request's options, and ask it
what to do. So none of them knows one kind of output from another.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from umekomi_server.outputs.details import packed
from umekomi_server.outputs.groups import Groups, group_by_window
from umekomi_server.spec.model_spec import ModelSpec
from umekomi_server.spec.text_options import Detail, TextOptions
from umekomi_server.spec.tokens import (
    ID_MASK,
    TOKEN_BYTES,
    WINDOW_START,
    Piece,
    TokenizedChunk,
    as_array,
    cut_into_pieces,
)
from umekomi_shared.errors import InputError, LimitError
from umekomi_shared.options import Options
from umekomi_shared.prompt_kinds import prompt_for
from umekomi_shared.texts import Text, sides

if TYPE_CHECKING:
    from torch import Tensor

    from umekomi_server.model.model import Model
    from umekomi_server.text.tokenizer import Tokenizer

Reduction = Literal["mean", "max"]
MAX_BATCH_ROW_BYTES = 32 << 20  # Only a single window's rows may take more.


class EncodedTexts(NamedTuple):
    tokens: list[bytes]  # of each text
    details: list[Any] | None = None  # of each text, for the client; see `details.packed`


class Plan:
    """The constructor of a subclass raises an InputError if the model can't do what the options ask."""

    layers: tuple[int, ...] = ()  # to pool from: layer numbers counted from 0, or one `Head`
    reductions: tuple[Reduction, ...] = ("mean",)  # The result of each is concatenated.
    token_logits = 0  # If set, a row is the max of so many logits of the model's token head, in place of its vectors.
    one_row_per_text = True
    least_text_cost = 0  # When pieces are cut, a text counts as at least so many tokens.
    detail = Detail.TOKENS  # that the tokenizer must find
    pooled_width = 0  # of a row as it is pooled
    width = 0  # of a row of the reply

    def __init__(self, spec: ModelSpec, options: Options) -> None:
        self.spec, self.options = spec, options
        self.text_options = TextOptions(
            prompt=_chosen_prompt(spec, options),
            known_prompts=_known_prompts(spec, options),
            is_tokenized=options.is_tokenized,
            overflow=options.overflow,
            pool_special_tokens=options.special_tokens,
            detail=self.detail,
        )

    # In the front process.

    def reply_bytes(self, rows: int) -> int:
        """The most that so many rows take. Until a long text's last piece is done, they are held as pooled."""
        return 4 * rows * max(self.width, self.pooled_width)

    def estimate_bytes(self, text_bytes: int, text_count: int) -> int:
        """The most memory that a chunk is likely to hold, guessed before it is tokenized."""
        # A Japanese character is three bytes and at most one token, and each text gets two special tokens.
        rows = text_count if self.one_row_per_text else 2 * text_count + text_bytes // 3
        return TOKEN_BYTES * text_bytes + self.reply_bytes(rows)

    @cached_property
    def prompt_bytes(self) -> int:
        """What a tokenizer reads with each text."""
        return len(self.text_options.prompt.encode())

    def cost_of(self, tokens: bytes) -> int:
        """A piece's work, in tokens that a model reads."""
        return len(tokens) // TOKEN_BYTES

    @cached_property
    def row_bytes_per_token(self) -> int:
        """0 where a text has only one row."""
        return 0 if self.one_row_per_text else self.reply_bytes(1)

    @cached_property
    def layer_fraction(self) -> float:
        """The share of the model's layers that must run. A head needs them all."""
        return (max(self.layers) + 1) / self.spec.num_layers if self.layers and min(self.layers) >= 0 else 1.0

    # In a tokenizer.

    def tokenize(self, tokenizer: Tokenizer, chunks: list[list[Any]], piece_tokens: int) -> list[TokenizedChunk]:
        """Several chunks at once are faster than each alone. An error's index counts through all their texts."""
        texts = tokenizer.checked(list(itertools.chain(*chunks)), self.options.is_tokenized)
        tokens, details = self.encode_texts(tokenizer, texts)
        return [
            self._as_chunk(tokenizer, tokens[start:end], details and details[start:end], piece_tokens)
            for start, end in itertools.pairwise(itertools.accumulate(map(len, chunks), initial=0))
        ]

    def encode_texts(self, tokenizer: Tokenizer, texts: list[Text]) -> EncodedTexts:
        return EncodedTexts(tokenizer.encode(texts, self.text_options))

    def cut_into_lines(self, tokenizer: Tokenizer, texts: list[Any]) -> list[bytes]:
        """A long text's lines go to all the tokenizers. `encode_texts` then runs with `tokenizer.analyzed_lines`."""
        return tokenizer.cut_into_lines(texts, self.text_options)

    def analyze_line(self, tokenizer: Tokenizer, line: bytes) -> bytes:
        return tokenizer.analyze_line(line, self.text_options)

    def pack_details(self, details: list[Any] | None) -> bytes:
        return b"" if details is None else packed(details)

    def count_rows(self, tokens: np.ndarray) -> int:
        """How many rows the tokens give. A plan must say this unless it has `one_row_per_text`."""
        raise NotImplementedError

    def pieces(self, texts: list[bytes], piece_tokens: int) -> list[Piece]:
        def continues(tokens: bytes) -> bool:
            return not self.groups(as_array(tokens)).starts_row[:1].all()

        max_tokens = min(piece_tokens, MAX_BATCH_ROW_BYTES // 2 // (self.row_bytes_per_token or 1))
        return cut_into_pieces(texts, max_tokens, continues, self.least_text_cost)

    def _as_chunk(
        self, tokenizer: Tokenizer, texts: list[bytes], details: list[Any] | None, piece_tokens: int
    ) -> TokenizedChunk:
        tokens, packed_details = as_array(b"".join(texts)), self.pack_details(details)
        windows = int(np.count_nonzero(tokens & WINDOW_START))
        rows = windows if self.one_row_per_text else self.count_rows(tokens)  # Windows are merged only later.
        check_reply_size(self.reply_bytes(rows) + len(packed_details), tokenizer.settings.max_reply_bytes)
        return TokenizedChunk(
            pieces=self.pieces(texts, piece_tokens) if self.layers else [],
            details=packed_details,
            row_count=rows,
            token_count=len(tokens),
            unknown_count=int(np.count_nonzero(tokens & ID_MASK == tokenizer.unknown_id)),
            window_count=windows,
        )

    # In a model worker.

    def groups(self, tokens: np.ndarray) -> Groups:
        """Which tokens are pooled into each row."""
        return group_by_window(tokens)

    def after_pooling(self, rows: Tensor) -> Tensor:
        """A step on the device, before the rows of each text's windows are merged."""
        return rows

    def after_merging(self, rows: np.ndarray, model: Model) -> np.ndarray:
        """The last step, which gives the rows of the reply."""
        return rows

    def reply_frame(self, rows: np.ndarray, model: Model) -> bytes | memoryview:
        """How rows are sent. The frames of consecutive rows must be readable when they are joined."""
        return rows.reshape(-1).view(np.uint8).data

    def answer_without_layers(self, tokens: np.ndarray, model: Model, pause: Callable[[], None]) -> bytes:
        """The reply to a piece, for a plan that makes pieces but has no `layers`. Long work calls `pause` often."""
        raise NotImplementedError


def check_reply_size(size: int, limit: int, index: int | None = 0) -> None:
    if size > limit:
        subject = "the reply would have" if index is None else "begins a reply of"
        raise LimitError(f"{subject} {size:,} bytes; the limit is {limit:,} (--max-reply-bytes)", index)


def refuse_pairs(texts: list[Text], options: Options) -> None:
    for index, text in enumerate(texts):
        if len(sides(text, options.is_tokenized)) > 1:
            raise InputError(f"is a pair; {options.method} takes single texts", index)


def _chosen_prompt(spec: ModelSpec, options: Options) -> str:
    if options.prompt is not None:
        return options.prompt
    prompts = dict(spec.prompts)
    if options.prompt_name is None:
        return prompt_for(options.input_type, prompts, spec.default_prompt)
    if options.prompt_name not in prompts:
        known = f"its prompts are {', '.join(prompts)}" if prompts else "it has none, so pass the text as prompt="
        raise InputError(f"this model has no prompt named {options.prompt_name[:40]!r}; {known}")
    return prompts[options.prompt_name]


def _known_prompts(spec: ModelSpec, options: Options) -> tuple[str, ...]:
    if options.prompt is not None or options.prompt_name is not None or not _chosen_prompt(spec, options):
        return ()
    return tuple(sorted((prompt for _, prompt in spec.prompts if prompt.strip()), key=len, reverse=True))
