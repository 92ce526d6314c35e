"""Wraps a segmenter so that each full-width space becomes a word, where segmenters would drop it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from umekomi_server.text.normalize import WIDE_SPACE
from umekomi_shared.results import Morpheme

_SPACE = Morpheme(WIDE_SPACE, WIDE_SPACE, WIDE_SPACE, "特殊", "空白")  # as Juman++ analyses it


class WithSpaceWords:
    def __init__(self, segmenter: Any) -> None:
        self._segmenter = segmenter

    @property
    def restarts(self) -> int:
        return self._segmenter.restarts

    def words(self, texts: list[str]) -> list[list[str]]:
        return [_with_spaces(text, found, str, WIDE_SPACE) for text, found in zip(texts, self._segmenter.words(texts))]

    def morphemes(self, texts: list[str]) -> list[list[Morpheme]]:
        analysed = zip(texts, self._segmenter.morphemes(texts))
        return [_with_spaces(text, found, lambda morpheme: morpheme.surface, _SPACE) for text, found in analysed]

    def close(self) -> None:
        self._segmenter.close()


def _with_spaces[T](text: str, found: list[T], surface_of: Callable[[T], str], space: T) -> list[T]:
    if WIDE_SPACE not in text:
        return found
    result: list[T] = []
    end = 0
    for word in found:
        start = text.index(surface_of(word), end)
        result += [*[space] * text.count(WIDE_SPACE, end, start), word]
        end = start + len(surface_of(word))
    return result + [space] * text.count(WIDE_SPACE, end)
