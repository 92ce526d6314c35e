"""word2vec's vectors as an encoder of one layer."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection

import numpy as np
import torch

from umekomi_server.model.batch import PackedBatch
from umekomi_server.model.devices.ops import Function
from umekomi_server.model.precision import Precision
from umekomi_server.spec.files import ModelFiles
from umekomi_server.spec.tokens import WORD_VECTOR_SPECIALS
from umekomi_shared.errors import SetupError


class WordVectorEncoder:
    precision, library = Precision.FLOAT32, "word vectors"
    max_shards: int | None = None
    has_pooler = False
    token_head: Function | None = None

    def __init__(self, files: ModelFiles) -> None:
        try:
            from gensim.models import KeyedVectors
        except ImportError:
            raise SetupError(
                "a word2vec file needs gensim: in the umekomi folder, run scripts/install-gensim"
            ) from None
        is_binary = bool(re.search(r"\.bin(\.gz|\.bz2)?$", files.path))
        try:
            table = KeyedVectors.load_word2vec_format(files.path, binary=is_binary)
        except (ValueError, EOFError, IndexError, OSError) as error:
            form = "binary" if is_binary else "text"
            raise SetupError(
                f"{files.name} can't be read in word2vec's {form} format ({str(error)[:200]}); "
                "it must be UTF-8, and a binary file's name must end in .bin"
            ) from None
        count = len(table.key_to_index)  # A repeated word leaves an empty slot at the end.
        self.words: list[str] = table.index_to_key[:count]
        self.vectors = table.vectors[:count]
        self.norms = np.sqrt(np.einsum("ij,ij->i", self.vectors, self.vectors)).clip(1e-30)

    def digest(self) -> bytes:
        return hashlib.sha256(self.vectors.data).digest()

    def forward(self, batch: PackedBatch, wanted: Collection[int]) -> dict[int, torch.Tensor]:
        # The special tokens have no vectors. They get the first word's, which does no harm, as they are never pooled.
        return {0: torch.from_numpy(self.vectors.take(batch.table[0] - len(WORD_VECTOR_SPECIALS), 0, mode="clip"))}
