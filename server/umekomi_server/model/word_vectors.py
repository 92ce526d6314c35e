"""word2vec's vectors as an encoder of one layer, and their nearest words."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection

import numpy as np
import torch
from gensim.models import KeyedVectors

from umekomi_server.model.batch import PackedBatch
from umekomi_server.spec.files import ModelFiles
from umekomi_server.spec.tokens import WORD_VECTOR_SPECIALS
from umekomi_shared.errors import SetupError
from umekomi_shared.options import Options


class WordVectorEncoder:
    device, precision = torch.device("cpu"), "float32 (word vectors)"
    shards, has_pooler = 0, False

    def __init__(self, files: ModelFiles) -> None:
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
        self._vectors = table.vectors[:count]
        self._norms = np.sqrt(np.einsum("ij,ij->i", self._vectors, self._vectors)).clip(1e-30)

    def digest(self) -> bytes:
        return hashlib.sha256(self._vectors.data).digest()

    def states(self, batch: PackedBatch, wanted: Collection[int]) -> dict[int, torch.Tensor]:
        # The special ids get some word's row, and are never pooled.
        return {0: torch.from_numpy(self._vectors.take(batch.table[0] - len(WORD_VECTOR_SPECIALS), 0, mode="clip"))}

    def neighbors(self, ids: np.ndarray, options: Options) -> list[tuple[str, float]]:
        """The last `options.negatives` words count against. 3CosMul is that of Levy and Goldberg (2014)."""
        given = ids - len(WORD_VECTOR_SPECIALS)
        units = self._vectors[given] / self._norms[given, None]
        signs = np.where(np.arange(len(given)) < len(given) - options.negatives, 1, -1).astype(np.float32)
        if options.measure == "cosine":
            query = signs @ units
            scores = self._vectors @ (query / max(np.linalg.norm(query), np.float32(1e-30))) / self._norms
        else:
            products = np.ones((2, len(self._norms)), np.float32)
            for unit, sign in zip(units, signs):
                products[int(sign < 0)] *= (1 + self._vectors @ unit / self._norms) / 2
            scores = products[0] / (products[1] + 1e-6)
        scores[given] = -np.inf
        count = min(options.top, len(scores) - len(set(given.tolist())))
        best = np.argpartition(-scores, count)[:count]
        return [(self.words[at], float(scores[at])) for at in best[np.argsort(-scores[best], kind="stable")]]
