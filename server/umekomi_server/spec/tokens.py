"""What passes from the tokenizers to the model: int32 tokens laid end to end, each an id and a few flags.

The flags carry all the structure, so joining two runs of tokens is joining their bytes.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from umekomi_shared.texts import runs

ID = (1 << 26) - 1
TEXT = 1 << 26  # begins a text
WINDOW = 1 << 27  # begins what the model reads as one sequence
WORD = 1 << 28  # begins a word
SECOND = 1 << 29  # lies in the second half of a pair
SKIP = 1 << 30  # is left out of the pooling

# A word2vec model's ids begin with these, and its own words follow.
WORD_VECTOR_SPECIALS = ("[CLS]", "[UNK]", "[SEP]")


class Piece(NamedTuple):
    """Whole texts, or some whole windows of one long text."""

    tokens: bytes
    first: int  # the place of its first text in the chunk
    partial: bool = False  # its rows must be merged with those of the text's other pieces


class Tokenized(NamedTuple):
    """A chunk, ready for the model."""

    pieces: list[Piece]
    details: bytes  # for the client: what it needs beside the array
    rows: int  # before windows are merged
    tokens: int
    unknown: int
    windows: int


def as_array(tokens: bytes) -> np.ndarray:
    return np.frombuffer(tokens, np.int32)


def as_bytes(tokens: list[int] | np.ndarray) -> bytes:
    return np.asarray(tokens, np.int32).tobytes()


def split_at(tokens: bytes, flag: int) -> list[bytes]:
    """Cut before each token that has the flag."""
    starts = [0, *(4 * np.flatnonzero(as_array(tokens)[1:] & flag) + 4).tolist(), len(tokens)]
    return [tokens[start:end] for start, end in itertools.pairwise(starts)]


def in_pieces(texts: list[bytes], most_tokens: int, must_merge: bool = True) -> list[Piece]:
    """Cut between texts, and inside a text that is too long by itself, between its windows."""
    most, lengths = 4 * most_tokens, list(map(len, texts))
    if sum(lengths) <= most:
        return [Piece(b"".join(texts), 0)] if texts else []
    pieces = []
    for start, end in runs(lengths, most):
        if lengths[start] <= most:
            pieces.append(Piece(b"".join(texts[start:end]), start))
        else:
            windows = split_at(texts[start], WINDOW)
            parts = [b"".join(windows[low:high]) for low, high in runs(list(map(len, windows)), most)]
            pieces += [Piece(part, start, must_merge and len(parts) > 1) for part in parts]
    return pieces
