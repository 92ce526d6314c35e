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

from umekomi_server.outputs.plan import Plan, check_reply
from umekomi_server.settings import ModelSettings
from umekomi_server.spec.files import ModelFiles
from umekomi_server.spec.fingerprint import digest_of
from umekomi_server.spec.model_spec import ModelSpec
from umekomi_server.spec.tokens import (
    ID,
    SKIP,
    WINDOW,
    WORD,
    WORD_VECTOR_SPECIALS,
    Piece,
    Tokenized,
    as_array,
    as_bytes,
    in_pieces,
)
from umekomi_server.text.analyzer import Analyzer
from umekomi_server.text.descriptions import Describer
from umekomi_server.text.prompts import PromptedText, split_prompt, trimmed
from umekomi_server.text.scheme import read_scheme
from umekomi_server.text.windows import WindowBuilder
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
    def __init__(
        self, files: ModelFiles, spec: ModelSpec, settings: ModelSettings, static_words: list[str] | None = None
    ):
        scheme = read_scheme(files, spec, settings.segmenter, static_words)
        self.segmenter, self.normalization = scheme.segmenter, scheme.normalization
        self._spec, self._settings = spec, settings
        self._analyzer = Analyzer(scheme, settings)
        self._subwords = self._analyzer.subwords
        self._framer = functools.lru_cache(64)(self._new_framer)
        self._prompt = functools.lru_cache(64)(self._new_prompt)
        self.vocabulary_size = self._subwords.size
        self.sample = b"".join(self.frame(list(SAMPLES), Plan(Options("tokenize"), prompt="")))
        entries = sorted(scheme.entries, key=scheme.entries.__getitem__)
        words = [analysis.words for analysis in self._analyzer.analyses(SAMPLES, False, False)]
        self.digest = digest_of([entries, self.segmenter, self.normalization, words, self.sample], scheme.rules)

    @property
    def restarts(self) -> int:
        return self._analyzer.segmenter.restarts if self._analyzer.segmenter else 0

    def close(self) -> None:
        if self._analyzer.segmenter:
            self._analyzer.segmenter.close()

    def tokenize(self, chunks: list[list[Any]], plan: Plan, piece_tokens: int) -> list[Tokenized]:
        """Several chunks at once cost less than each alone. An error's index counts through them all."""
        options = plan.options
        texts = checked(list(itertools.chain(*chunks)), options.is_tokenized)
        check_lengths(texts, self._settings.max_text_chars)
        described: list[Any] | None = None
        if options.method == "neighbors":
            return [self._looked_up(chunk) for chunk in chunks]
        if options.method in ("tokenize", "encode_words"):
            framed, described = self._frame_and_describe(texts, plan)
        else:
            framed = self.frame(texts, plan)
        if options.method == "encode_with_tokens":
            described = [self._subwords.names((as_array(text) & ID).tolist()) for text in framed]
        elif plan.rows == "tokens":
            described = [int(np.count_nonzero(as_array(text) & SKIP == 0)) for text in framed]
        bounds = itertools.pairwise(itertools.accumulate(map(len, chunks), initial=0))
        return [
            self._chunk(framed[a:b], None if described is None else described[a:b], plan, piece_tokens)
            for a, b in bounds
        ]

    def frame(self, texts: list[Text], plan: Plan) -> list[bytes]:
        """Each text's tokens, as the model reads them."""
        flat, counts, prompts = self._sides(texts, plan)
        with _by_text(counts):
            bodies = self._analyzer.tokens(flat, plan.options.is_tokenized)
        return self._framed(bodies, counts, prompts, plan)

    def _frame_and_describe(self, texts: list[Text], plan: Plan) -> tuple[list[bytes], list[Any]]:
        options, by_word = plan.options, plan.rows == "words"
        flat, counts, prompts = self._sides(texts, plan)
        if by_word and 2 in counts:
            raise InputError("is a pair; encode_words takes single texts", counts.index(2))
        with _by_text(counts):
            analyses = self._analyzer.analyses(flat, options.is_tokenized, with_morphemes=not by_word)
        framed = self._framed([analysis.tokens for analysis in analyses], counts, prompts, plan)
        describers = {
            prompt: Describer(self._subwords, self._framer(plan, prompt), self._prompt(prompt, options.is_tokenized))
            for prompt in set(prompts)
        }
        described: list[Any] = []
        for index, (tokens, end, count) in enumerate(zip(framed, itertools.accumulate(counts), counts)):
            own, describer = analyses[end - count : end], describers[prompts[index]]
            starts = [side.start for side in _parted_sides(texts[index], plan)]
            if not by_word:
                described.append(describer.tokenization(tokens, own, starts))
            elif options.is_tokenized and len(own[0].words) < len(flat[index]):
                raise InputError("has a blank word, which can have no vector", index)
            else:
                described.append(describer.pooled_words(tokens, own[0], starts[0]))
        return framed, described

    def _sides(self, texts: list[Any], plan: Plan) -> tuple[list[Any], list[int], list[str]]:
        """The halves of pairs one after another, the first with the prompt; how many each text has; and its prompt."""
        is_tokenized = plan.options.is_tokenized
        if not plan.prompt and not is_tokenized and list not in set(map(type, texts)):
            return list(map(str.strip, texts)), [1] * len(texts), [""] * len(texts)
        flat, counts, prompts = [], [], []
        for text in texts:
            first, *rest = _parted_sides(text, plan)
            flat += [self._prompt(first.prompt, is_tokenized) + first.text, *(side.text for side in rest)]
            counts.append(1 + len(rest))
            prompts.append(first.prompt)
        return flat, counts, prompts

    def _framed(self, bodies: list[bytes], counts: list[int], prompts: list[str], plan: Plan) -> list[bytes]:
        special_tokens = {prompt: self._framer(plan, prompt).frame for prompt in {plan.prompt, *prompts}}
        framed, remaining = [], iter(bodies)
        try:
            for count, prompt in zip(counts, prompts):
                framed.append(special_tokens[prompt](next(remaining), next(remaining) if count == 2 else None))
        except InputError as error:
            raise error.at(len(framed)) from None
        return framed

    def _new_framer(self, plan: Plan, prompt: str) -> WindowBuilder:
        is_tokenized = plan.options.is_tokenized
        (tokens,) = self._analyzer.tokens([self._prompt(prompt, is_tokenized)], is_tokenized)
        return WindowBuilder(self._subwords, self._spec, plan, tokens)

    def _new_prompt(self, prompt: str, is_tokenized: bool) -> Any:
        return self._analyzer.as_words(prompt) if is_tokenized else prompt

    def _looked_up(self, words: list[Any]) -> Tokenized:
        ids: list[int] = []
        for index, word in enumerate(words):
            if not isinstance(word, str):
                raise InputError("is not a word", index)
            found = self._subwords.model.id_of(word)
            tokens = [found] if found else (as_array(self._analyzer.tokens([[word]], True)[0]) & ID).tolist()
            if len(tokens) != 1 or tokens[0] < len(WORD_VECTOR_SPECIALS):
                raise InputError(f"{word[:40]!r} is not among this model's words")
            ids += tokens
        if not 0 < len(ids) <= 100:
            raise InputError("neighbors needs 1 to 100 words")
        return Tokenized([Piece(as_bytes(ids), 0)], b"", 0, len(ids), 0, 0)

    def _chunk(self, framed: list[bytes], described: list[Any] | None, plan: Plan, piece_tokens: int) -> Tokenized:
        tokens, details = as_array(b"".join(framed)), b""
        if described is not None:
            details = msgpack.packb(described)
        elif plan.options.method == "classify":
            details = msgpack.packb((self._spec.labels, self._spec.scoring == "regression"), buf_size=1024)
        rows = windows = int(np.count_nonzero(tokens & WINDOW))
        if not plan.one_row_per_text:
            is_row = tokens & (SKIP | WORD) == WORD if plan.rows == "words" else tokens & SKIP == 0
            rows = int(np.count_nonzero(is_row))
        check_reply(plan.reply_bytes(rows) + len(details), self._settings.max_reply_bytes)
        pieces = in_pieces(framed, piece_tokens, must_merge=plan.rows != "tokens") if plan.rows else []
        unknown = int(np.count_nonzero(tokens & ID == self._subwords.unknown))
        return Tokenized(pieces, details, rows, len(tokens), unknown, windows)


def _parted_sides(text: Text, plan: Plan) -> list[PromptedText]:
    first, *rest = sides(text, plan.options.is_tokenized)
    return [split_prompt(first, plan), *map(trimmed, rest)]


@contextlib.contextmanager
def _by_text(counts: list[int]) -> Iterator[None]:
    """Turn the index of a side that failed into that of its text."""
    try:
        yield
    except UmekomiError as error:
        raise error.at(bisect.bisect(list(itertools.accumulate(counts)), error.index or 0)) from None
