"""The tokenizer: from texts to the tokens that a model reads, with prompts, special tokens and windows."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from umekomi_server.settings import ModelSettings
from umekomi_server.spec.fingerprint import digest_of
from umekomi_server.spec.model_spec import ModelSpec
from umekomi_server.spec.text_options import Detail, TextOptions
from umekomi_server.spec.tokens import ID_MASK, WORD_START, as_array
from umekomi_server.text import long_texts
from umekomi_server.text.analyzer import Analysis, Analyzer
from umekomi_server.text.lines import LONGEST_LINE
from umekomi_server.text.long_texts import AnalyzedSide
from umekomi_server.text.normalize import LONGEST_LIGATURE, nfkc, nfkc_growth
from umekomi_server.text.prompts import PromptedText, split_prompt, without_prompt
from umekomi_server.text.scheme import Scheme
from umekomi_server.text.spans import shifted
from umekomi_server.text.windows import WindowBuilder
from umekomi_shared.errors import InputError, LimitError, UmekomiError
from umekomi_shared.texts import Text, characters, check_lengths, checked, sides

_MAX_GROWTH = 1.25  # of the longest text, by normalising. Ordinary ones grow a little, as … becomes three full stops.

# The words and tokens of these go into the fingerprint, so they must never change. The model also checks its fast
# paths on them.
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


class AnalyzedText(NamedTuple):
    tokens: bytes  # as `Tokenizer.encode` gives them
    # Its lines, and then those of a pair's second text. They leave out the prompt, and can be read only once.
    lines: Iterable[Analysis]  # Spans are offsets into the input.


class _Sides(NamedTuple):
    """Some texts as one flat list, in which a pair takes two places."""

    texts: list[Any]  # The first side of each text begins with its prompt.
    counts: list[int]  # for each text, how many sides it has
    prompts: list[str]  # for each text


class Tokenizer:
    def __init__(self, scheme: Scheme, spec: ModelSpec, settings: ModelSettings) -> None:
        self.segmenter, self.normalization, self.word_form = scheme.segmenter, scheme.normalization, scheme.word_form
        self._spec, self.settings = spec, settings
        self._analyzer = Analyzer(scheme, settings)
        self._subwords = self._analyzer.subwords
        self._window_builder = functools.lru_cache(64)(self._new_window_builder)
        self._prefix = functools.lru_cache(64)(self._new_prefix)
        self.vocabulary_size, self.unknown_id = self._subwords.size, self._subwords.unknown
        self.special_tokens = self._subwords.special_tokens
        self.analyzed_lines: Sequence[bytes] = ()
        ligature, spelled_out = self._analyzer.tokens([LONGEST_LIGATURE, nfkc(LONGEST_LIGATURE)], is_tokenized=False)
        self._expands_ligatures = ligature == spelled_out
        self.sample = b"".join(self.encode(list(SAMPLES), TextOptions()))
        entries = sorted(scheme.entries, key=scheme.entries.__getitem__)
        words = [analysis.words for analysis in self._analyzer.analyze(SAMPLES, False, False)]
        self.digest = digest_of([entries, self.segmenter, self.normalization, words, self.sample], scheme.rules)

    @property
    def segmenter_restarts(self) -> int:
        return self._analyzer.segmenter.restarts if self._analyzer.segmenter else 0

    def close(self) -> None:
        if self._analyzer.segmenter:
            self._analyzer.segmenter.close()

    def checked(self, texts: list[Any], is_tokenized: bool) -> list[Text]:
        """Return the texts if all are valid and within the limit of length."""
        if self.analyzed_lines:  # Their text was checked when it was cut.
            return texts
        texts = checked(texts, is_tokenized)
        check_lengths(texts, self.settings.max_text_chars)
        limit = int(self.settings.max_text_chars * _MAX_GROWTH)
        if self._expands_ligatures and max(map(characters, texts), default=0) * len(nfkc(LONGEST_LIGATURE)) > limit:
            for index, text in enumerate(texts):
                whole = "".join("".join(side) if is_tokenized else side for side in sides(text, is_tokenized))
                if (length := characters(text) + nfkc_growth(whole)) > limit:
                    allowed = f"the limit is then {limit:,} (--max-text-chars, and a quarter more)"
                    raise LimitError(f"has {length:,} characters once it is normalised; {allowed}", index)
        return texts

    def encode(self, texts: list[Text], options: TextOptions) -> list[bytes]:
        """Return each text's tokens, window after window."""
        flat = self._flatten(texts, options)
        with _errors_indexed_by_text(flat):
            if by_line := self._by_line(flat, options):
                tokens = [side.tokens for side in by_line]
            else:
                tokens = self._analyzer.tokens(flat.texts, options.is_tokenized)
        return self._in_windows(tokens, flat, options)

    def analyze(self, texts: list[Text], options: TextOptions) -> list[AnalyzedText]:
        """Return the same tokens as `encode`, along with the words that they came from."""
        flat, with_morphemes = self._flatten(texts, options), options.detail is Detail.MORPHEMES
        with _errors_indexed_by_text(flat):
            found = self._by_line(flat, options) or [
                AnalyzedSide(analysis.tokens, [analysis])
                for analysis in self._analyzer.analyze(flat.texts, options.is_tokenized, with_morphemes)
            ]
        in_windows = self._in_windows([side.tokens for side in found], flat, options)
        analyzed, remaining = [], iter(found)
        for text, tokens in zip(texts, in_windows):
            given = zip(sides(text, options.is_tokenized), _split_prompts(text, options))
            lines = itertools.chain(*[self._as_given(next(remaining), *side, options) for side in given])
            analyzed.append(AnalyzedText(tokens, lines))
        return analyzed

    # A server's tokenizers share a long text among them, in these three steps.

    def cut_into_lines(self, texts: list[Any], options: TextOptions) -> list[bytes]:
        flat = self._flatten(self.checked(texts, options.is_tokenized), options)
        return long_texts.cut(self._analyzer, flat.texts, options.is_tokenized)

    def analyze_line(self, line: bytes, options: TextOptions) -> bytes:
        return long_texts.analyze_line(self._analyzer, line, options)

    @contextlib.contextmanager
    def given(self, analyzed_lines: Sequence[bytes]) -> Iterator[None]:
        """Within the block, `encode` and `analyze` take these for the lines of their text."""
        self.analyzed_lines = analyzed_lines
        try:
            yield
        finally:
            self.analyzed_lines = ()

    def words_of(self, line: str) -> Analysis:
        """The words and tokens of a text of ordinary length, with no prompt or special tokens."""
        return self._analyzer.analyze([line], is_tokenized=False, with_morphemes=False)[0]

    def names_of(self, ids: list[int]) -> list[str]:
        return self._subwords.names(ids)

    def ids_of_word(self, word: str) -> list[int]:
        """The id of the word as it is typed, or failing that its ids once it is normalised."""
        if found := self._subwords.model.id_of(word):
            return [found]
        return (as_array(self._analyzer.tokens([[word]], is_tokenized=True)[0]) & ID_MASK).tolist()

    def _by_line(self, flat: _Sides, options: TextOptions) -> list[AnalyzedSide] | None:
        """None if no text is long."""
        analyzed: Iterable[bytes] = self.analyzed_lines
        if not analyzed:
            if max(map(characters if options.is_tokenized else len, flat.texts), default=0) <= LONGEST_LINE:
                return None
            lines = long_texts.cut(self._analyzer, flat.texts, options.is_tokenized)
            analyzed = (self.analyze_line(line, options) for line in lines)
        return long_texts.joined(analyzed, len(flat.texts))

    def _flatten(self, texts: list[Any], options: TextOptions) -> _Sides:
        if not options.prompt and not options.is_tokenized and list not in set(map(type, texts)):  # the usual case
            return _Sides(list(map(str.strip, texts)), [1] * len(texts), [""] * len(texts))
        self._window_builder(options, options.prompt)  # A prompt that is too long is refused before any text is read.
        flat = _Sides([], [], [])
        for text in texts:
            first, *rest = _split_prompts(text, options)
            flat.texts.append(self._prefix(first.prompt, options.is_tokenized) + first.text)
            flat.texts.extend(side.text for side in rest)
            flat.counts.append(1 + len(rest))
            flat.prompts.append(first.prompt)
        return flat

    def _in_windows(self, tokens_of_sides: list[bytes], flat: _Sides, options: TextOptions) -> list[bytes]:
        build = {prompt: self._window_builder(options, prompt).build for prompt in {options.prompt, *flat.prompts}}
        built, remaining = [], iter(tokens_of_sides)
        try:
            for count, prompt in zip(flat.counts, flat.prompts):
                built.append(build[prompt](next(remaining), next(remaining) if count == 2 else None))
        except InputError as error:
            raise error.at(len(built)) from None
        return built

    def _as_given(
        self, found: AnalyzedSide, given: Text, side: PromptedText, options: TextOptions
    ) -> Iterator[Analysis]:
        """Take the prompt's words out of a side's lines, and make their spans offsets into the text as it was given."""
        text = given if isinstance(given, str) else " ".join(given)
        if prefix := self._prefix(side.prompt, options.is_tokenized):
            length = len(prefix) if isinstance(prefix, str) else sum(len(word) + 1 for word in prefix)
            prompt_bytes = self._window_builder(options, side.prompt).split_prompt_tokens(found.tokens)[0].nbytes
        for _, tokens, words, spans, morphemes, has_blank_word in found.lines:
            if prefix:
                first = int(np.count_nonzero(as_array(tokens[:prompt_bytes]) & WORD_START))
                tokens, prompt_bytes = tokens[prompt_bytes:], max(0, prompt_bytes - len(tokens))
                words, morphemes = words[first:], morphemes[first:]
                spans = [(max(0, start - length), max(0, end - length)) for start, end in spans[first:]]
            yield Analysis(text, tokens, words, shifted(spans, side.start), morphemes, has_blank_word)

    def _new_window_builder(self, options: TextOptions, prompt: str) -> WindowBuilder:
        (tokens,) = self._analyzer.tokens([self._prefix(prompt, options.is_tokenized)], options.is_tokenized)
        return WindowBuilder(self._subwords, self._spec, options, tokens)

    def _new_prefix(self, prompt: str, is_tokenized: bool) -> Any:
        """The prompt in the same form as the text that it goes before: a str, or a list of words."""
        return self._analyzer.as_words(prompt) if is_tokenized else prompt


def _split_prompts(text: Text, options: TextOptions) -> list[PromptedText]:
    first, *rest = sides(text, options.is_tokenized)
    return [split_prompt(first, options), *map(without_prompt, rest)]


@contextlib.contextmanager
def _errors_indexed_by_text(flat: _Sides) -> Iterator[None]:
    """Turn the index of a side that failed into the index of its text."""
    try:
        yield
    except UmekomiError as error:
        raise error.at(bisect.bisect(list(itertools.accumulate(flat.counts)), error.index or 0)) from None
