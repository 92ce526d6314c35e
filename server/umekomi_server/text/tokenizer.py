"""A chunk of texts to pieces for the model, with what the client must know of them."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import msgpack
import numpy as np

from umekomi_server.outputs.plan import Recipe, check_reply
from umekomi_server.settings import ModelSettings
from umekomi_server.spec.files import Source
from umekomi_server.spec.fingerprint import digest_of
from umekomi_server.spec.model_spec import Card
from umekomi_server.spec.tokens import (
    ID,
    SKIP,
    STATIC_SPECIALS,
    WINDOW,
    WORD,
    Piece,
    Tokenized,
    as_array,
    as_bytes,
    in_pieces,
)
from umekomi_server.text.analyzer import Reader
from umekomi_server.text.descriptions import Describer
from umekomi_server.text.prompts import Parted, parted, trimmed
from umekomi_server.text.scheme import read_scheme
from umekomi_server.text.windows import Framer
from umekomi_shared.errors import InputError, UmekomiError
from umekomi_shared.options import Options
from umekomi_shared.texts import Text, check_lengths, checked, sides

# What a segmenter makes of these goes into the fingerprint, and the model checks its fast path on them.
SAMPLES = [
    "吾輩は猫である。名前はまだ無い。",
    "外国人参政権について、東京都庁で3月14日に話し合った。",
    "すもももももももものうち",
    "ﾊﾞｽでNew Yorkへ行ってみたいんだけど、どうかな？",
    "The quick brown fox jumps over the lazy dog.",
    "駅前の広場で、赤い傘を差した二人の女性が立ち話をしています。",
    "梅雨は、東アジアで初夏に見られる雨の多い時期である。北の冷たい空気と南の湿った空気がぶつかって前線ができ、"
    "それが一か月ほど列島の上にとどまるため、各地で曇りや雨の日が続く。稲作には欠かせないが、豪雨による災害も起きやすい。",
]


class Tokenizer:
    def __init__(self, source: Source, card: Card, settings: ModelSettings, static_words: list[str] | None = None):
        scheme = read_scheme(source, card, settings.segmenter, static_words)
        self.segmenter, self.normalization = scheme.segmenter, scheme.normalization
        self._card, self._settings = card, settings
        self._reader = Reader(scheme, settings)
        self._subwords = self._reader.subwords
        self._framer = functools.lru_cache(64)(self._new_framer)
        self._prompt = functools.lru_cache(64)(self._new_prompt)
        self.vocabulary_size = self._subwords.size
        self.sample = b"".join(self.frame(list(SAMPLES), Recipe(Options("tokenize"), prompt="")))
        entries = sorted(scheme.entries, key=scheme.entries.__getitem__)
        words = [reading.words for reading in self._reader.readings(SAMPLES, False, False)]
        self.digest = digest_of([entries, self.segmenter, self.normalization, words, self.sample], scheme.rules)

    @property
    def restarts(self) -> int:
        return self._reader.segmenter.restarts if self._reader.segmenter else 0

    def close(self) -> None:
        if self._reader.segmenter:
            self._reader.segmenter.close()

    def tokenize(self, chunks: list[list[Any]], recipe: Recipe, piece_tokens: int) -> list[Tokenized]:
        """Several chunks at once cost less than each alone. An error's index counts through them all."""
        options = recipe.options
        texts = checked(list(itertools.chain(*chunks)), options.is_tokenized)
        check_lengths(texts, self._settings.max_text_chars)
        described: list[Any] | None = None
        if options.method == "neighbors":
            return [self._looked_up(chunk) for chunk in chunks]
        if options.method in ("tokenize", "encode_words"):
            framed, described = self._frame_and_describe(texts, recipe)
        else:
            framed = self.frame(texts, recipe)
        if options.method == "encode_with_tokens":
            described = [self._subwords.names((as_array(text) & ID).tolist()) for text in framed]
        elif recipe.rows == "tokens":
            described = [int(np.count_nonzero(as_array(text) & SKIP == 0)) for text in framed]
        bounds = itertools.pairwise(itertools.accumulate(map(len, chunks), initial=0))
        return [
            self._chunk(framed[a:b], None if described is None else described[a:b], recipe, piece_tokens)
            for a, b in bounds
        ]

    def frame(self, texts: list[Text], recipe: Recipe) -> list[bytes]:
        """Each text's tokens, as the model reads them."""
        flat, counts, prompts = self._sides(texts, recipe)
        with _by_text(counts):
            bodies = self._reader.tokens(flat, recipe.options.is_tokenized)
        return self._framed(bodies, counts, prompts, recipe)

    def _frame_and_describe(self, texts: list[Text], recipe: Recipe) -> tuple[list[bytes], list[Any]]:
        options, by_word = recipe.options, recipe.rows == "words"
        flat, counts, prompts = self._sides(texts, recipe)
        if by_word and 2 in counts:
            raise InputError("is a pair; encode_words takes single texts", counts.index(2))
        with _by_text(counts):
            readings = self._reader.readings(flat, options.is_tokenized, with_morphemes=not by_word)
        framed = self._framed([reading.tokens for reading in readings], counts, prompts, recipe)
        describers = {
            prompt: Describer(self._subwords, self._framer(recipe, prompt), self._prompt(prompt, options.is_tokenized))
            for prompt in set(prompts)
        }
        described: list[Any] = []
        for index, (tokens, end, count) in enumerate(zip(framed, itertools.accumulate(counts), counts)):
            own, describer = readings[end - count : end], describers[prompts[index]]
            starts = [side.start for side in _parted_sides(texts[index], recipe)]
            if not by_word:
                described.append(describer.tokenization(tokens, own, starts))
            elif options.is_tokenized and len(own[0].words) < len(flat[index]):
                raise InputError("has a blank word, which can have no vector", index)
            else:
                described.append(describer.pooled_words(tokens, own[0], starts[0]))
        return framed, described

    def _sides(self, texts: list[Any], recipe: Recipe) -> tuple[list[Any], list[int], list[str]]:
        """The halves of pairs one after another, the first with the prompt; how many each text has; and its prompt."""
        is_tokenized = recipe.options.is_tokenized
        if not recipe.prompt and not is_tokenized and list not in set(map(type, texts)):
            return list(map(str.strip, texts)), [1] * len(texts), [""] * len(texts)
        flat, counts, prompts = [], [], []
        for text in texts:
            first, *rest = _parted_sides(text, recipe)
            flat += [self._prompt(first.prompt, is_tokenized) + first.text, *(side.text for side in rest)]
            counts.append(1 + len(rest))
            prompts.append(first.prompt)
        return flat, counts, prompts

    def _framed(self, bodies: list[bytes], counts: list[int], prompts: list[str], recipe: Recipe) -> list[bytes]:
        frames = {prompt: self._framer(recipe, prompt).frame for prompt in {recipe.prompt, *prompts}}
        framed, remaining = [], iter(bodies)
        try:
            for count, prompt in zip(counts, prompts):
                framed.append(frames[prompt](next(remaining), next(remaining) if count == 2 else None))
        except InputError as error:
            raise error.at(len(framed)) from None
        return framed

    def _new_framer(self, recipe: Recipe, prompt: str) -> Framer:
        is_tokenized = recipe.options.is_tokenized
        (tokens,) = self._reader.tokens([self._prompt(prompt, is_tokenized)], is_tokenized)
        return Framer(self._subwords, self._card, recipe, tokens)

    def _new_prompt(self, prompt: str, is_tokenized: bool) -> Any:
        return self._reader.as_words(prompt) if is_tokenized else prompt

    def _looked_up(self, words: list[Any]) -> Tokenized:
        ids: list[int] = []
        for index, word in enumerate(words):
            if not isinstance(word, str):
                raise InputError("is not a word", index)
            found = self._subwords.model.id_of(word)
            tokens = [found] if found else (as_array(self._reader.tokens([[word]], True)[0]) & ID).tolist()
            if len(tokens) != 1 or tokens[0] < len(STATIC_SPECIALS):
                raise InputError(f"{word[:40]!r} is not among this model's words")
            ids += tokens
        if not 0 < len(ids) <= 100:
            raise InputError("neighbors needs 1 to 100 words")
        return Tokenized([Piece(as_bytes(ids), 0)], b"", 0, len(ids), 0, 0)

    def _chunk(self, framed: list[bytes], described: list[Any] | None, recipe: Recipe, piece_tokens: int) -> Tokenized:
        tokens, details = as_array(b"".join(framed)), b""
        if described is not None:
            details = msgpack.packb(described)
        elif recipe.options.method == "classify":
            details = msgpack.packb((self._card.labels, self._card.scoring == "regression"), buf_size=1024)
        rows = windows = int(np.count_nonzero(tokens & WINDOW))
        if not recipe.has_row_a_text:
            is_row = tokens & (SKIP | WORD) == WORD if recipe.rows == "words" else tokens & SKIP == 0
            rows = int(np.count_nonzero(is_row))
        check_reply(recipe.reply_bytes(rows) + len(details), self._settings.max_reply_bytes)
        pieces = in_pieces(framed, piece_tokens, must_merge=recipe.rows != "tokens") if recipe.rows else []
        unknown = int(np.count_nonzero(tokens & ID == self._subwords.unknown))
        return Tokenized(pieces, details, rows, len(tokens), unknown, windows)


def _parted_sides(text: Text, recipe: Recipe) -> list[Parted]:
    first, *rest = sides(text, recipe.options.is_tokenized)
    return [parted(first, recipe), *map(trimmed, rest)]


@contextlib.contextmanager
def _by_text(counts: list[int]) -> Iterator[None]:
    """Turn the index of a side that failed into that of its text."""
    try:
        yield
    except UmekomiError as error:
        raise error.at(bisect.bisect(list(itertools.accumulate(counts)), error.index or 0)) from None
