"""Cutting texts into words and those into tokens: normalising, the segmenter, and then the subword model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from umekomi_server.settings import ModelSettings
from umekomi_server.text.lines import cut_lines
from umekomi_server.text.normalize import BLANK, NORMALIZERS, WIDE_SPACE
from umekomi_server.text.scheme import Scheme
from umekomi_server.text.segmenters.space_words import WithSpaceWords
from umekomi_server.text.spans import Span, covering, find_words, in_original
from umekomi_server.text.subwords import Subwords
from umekomi_shared.errors import UmekomiError
from umekomi_shared.results import Morpheme

T = TypeVar("T")
# Longer texts are cut into lines, as normalising and MeCab both take quadratic time on some long runs of characters.
_LONGEST_LINE = 8192


class Segmenter(Protocol):
    @property
    def restarts(self) -> int: ...
    def words(self, texts: list[str]) -> list[list[str]]: ...
    def morphemes(self, texts: list[str]) -> list[list[Morpheme]]: ...
    def close(self) -> None: ...


class Analysis(NamedTuple):
    """A text's tokens. Each word is the run of tokens from one WORD_START flag to the next."""

    text: str
    tokens: bytes
    words: list[str]
    spans: list[Span]
    morphemes: list[Morpheme]
    has_blank_word: bool = False  # A word that was given has no tokens, and is missing here.


class Analyzer:
    def __init__(self, scheme: Scheme, settings: ModelSettings) -> None:
        self.subwords = Subwords(scheme)
        self._normalize = NORMALIZERS[scheme.normalization]
        self.segmenter: Segmenter | None = None
        if scheme.segmenter == "jumanpp":
            from umekomi_server.text.segmenters.jumanpp import Jumanpp

            self.segmenter = Jumanpp(settings.jumanpp, settings.stuck_seconds / 6)
        elif scheme.segmenter != "none":
            from umekomi_server.text.segmenters.mecab import Mecab

            self.segmenter = Mecab(scheme.segmenter)
        self._has_space_words = scheme.normalization == "wide-spaces"
        if self.segmenter and self._has_space_words:
            self.segmenter = WithSpaceWords(self.segmenter)

    def tokens(self, texts: list[Any], is_tokenized: bool) -> list[bytes]:
        """Return each text's tokens, without special tokens. This is all that most requests need."""
        if is_tokenized:
            return [self.subwords.of_words(self._given_words(words)) for words in texts]
        if self.segmenter is None:
            return self.subwords.of_raw(list(map(self._normalize, texts)))
        of_words = self.subwords.of_words
        if max(map(len, texts), default=0) <= _LONGEST_LINE:
            return list(map(of_words, self.segmenter.words(list(map(self._normalize, texts)))))
        return [b"".join(of_words(words) for _, words in lines) for lines in self._by_line(texts, self.segmenter.words)]

    def analyze(self, texts: list[Any], is_tokenized: bool, with_morphemes: bool) -> list[Analysis]:
        """Return the same tokens as `tokens`, with the words and their spans."""
        if is_tokenized:
            return list(map(self._analyze_given, texts))
        if self.segmenter is None:
            return list(map(self._analyze_raw, texts))
        segment: Any = self.segmenter.morphemes if with_morphemes else self.segmenter.words
        analyses = []
        for text, lines in zip(texts, self._by_line(texts, segment)):
            words: list[str] = []
            morphemes: list[Morpheme] = []
            spans, offset = [], 0
            for line, found in lines:
                surfaces = [morpheme.surface for morpheme in found] if with_morphemes else found
                words += surfaces
                spans += find_words(surfaces, line, self._normalize, offset)
                morphemes += found if with_morphemes else []
                offset += len(line)
            if not all(map(self.subwords.__getitem__, words)):
                # A word that the subword step deletes, such as a zero-width space, is covered by its neighbour's span.
                kept = [at for at, word in enumerate(words) if self.subwords[word]]
                words, spans = [words[at] for at in kept], covering([spans[at] for at in kept], text)
                morphemes = [morphemes[at] for at in kept] if with_morphemes else []
            analyses.append(Analysis(text, self.subwords.of_words(words), words, spans, morphemes))
        return analyses

    def as_words(self, prompt: str) -> list[str]:
        """The prompt as a list of words, to put before a text that is given as words."""
        return self.analyze([prompt], False, False)[0].words if self.segmenter else [prompt] * bool(prompt)

    def _by_line(self, texts: list[str], segment: Callable[[list[str]], list[T]]) -> list[list[tuple[str, T]]]:
        lines = [(index, line) for index, text in enumerate(texts) for line in cut_lines(text, _LONGEST_LINE)]
        try:
            found = segment([self._normalize(line) for _, line in lines])
        except UmekomiError as error:
            raise error.at(lines[error.index or 0][0]) from None
        results: list[list[tuple[str, T]]] = [[] for _ in texts]
        for (index, line), analysis in zip(lines, found):
            results[index].append((line, analysis))
        return results

    def _analyze_raw(self, text: str) -> Analysis:
        normal = self._normalize(text)
        tokens, words, spans = self.subwords.of_raw_with_spans(normal)
        if normal != text:
            spans = in_original(spans, text, self._normalize)
        return Analysis(text, tokens, words, covering(spans, text), [])

    def _analyze_given(self, given: list[str]) -> Analysis:
        """Analyse a text that was given as words. Its spans are offsets into those words joined by spaces."""
        words, spans, start = [], [], 0
        for typed, word in zip(given, self._given_words(given)):
            if self.subwords[word]:
                words.append(word)
                spans.append((start, start + len(typed)))
            start += len(typed) + 1
        return Analysis(" ".join(given), self.subwords.of_words(words), words, spans, [], len(words) < len(given))

    def _given_words(self, words: list[str]) -> list[str]:
        if self._has_space_words:
            parts = (self._normalize(word).split(WIDE_SPACE) for word in words)
            return [f" {WIDE_SPACE} ".join(BLANK.sub(" ", part) for part in own).strip(" ") for own in parts]
        return [BLANK.sub(" ", self._normalize(word)) for word in words]
