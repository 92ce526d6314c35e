"""Sending a text once when it comes several times in a call, and giving its result for each."""

from __future__ import annotations

import copy
from collections import Counter, deque
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

# A stream remembers between one and two times so many rows of results, or so many bytes of vectors if that is less.
_REMEMBERED_ROWS, _REMEMBERED_BYTES = 8192, 32 << 20


class _Results:
    """Of those texts of one chunk that may come again. `rows` is set when the chunk has been answered."""

    rows: Any

    def __init__(self, keys: list[Hashable], places: list[int] | None) -> None:
        self.keys, self.places = keys, places  # in the chunk as it was sent; None is all of it


class _Plan(NamedTuple):
    """How the results of a chunk as it was sent become those of the chunk as it was given."""

    kept: _Results | None
    sent_places: list[int] | None  # in the given chunk; None is all of it
    repeats: list[tuple[int, _Results, Hashable]]  # each with its place in the given chunk


class Repeats:
    """Each chunk goes through `leave_out` before it is sent, and its results through `put_back`, in the same order."""

    def __init__(self, repeated: set[Hashable] | None = None) -> None:
        """`repeated` has the keys of all the texts that will come again. For a stream that isn't known."""
        self._repeated = repeated
        self._recent: dict[Hashable, _Results] = {}
        self._older: dict[Hashable, _Results] = {}
        self._recent_rows, self._max_rows = 0, _REMEMBERED_ROWS
        self._plans: deque[_Plan] = deque()

    @classmethod
    def within(cls, texts: list[Any]) -> Repeats | None:
        """None if they are all different."""
        keys = _keys(texts)
        if len(set(keys)) == len(keys):
            return None
        return cls({key for key, count in Counter(keys).items() if count > 1})

    def leave_out(self, texts: list[Any], rows: int) -> list[int] | None:
        """Return the places of the texts to send, or None for all. Their results will have about so many rows."""
        keys, own = _keys(texts), _Results([], None)
        new = dict.fromkeys(keys, own)
        places, repeats = None, []
        if len(new) < len(keys) or not (self._recent.keys().isdisjoint(new) and self._older.keys().isdisjoint(new)):
            places, new = [], {}
            for place, key in enumerate(keys):
                if earlier := new.get(key) or self._recent.get(key) or self._older.get(key):
                    repeats.append((place, earlier, key))
                else:
                    new[key] = own
                    places.append(place)
        own.keys = list(new)
        if self._repeated is not None:
            own.places = [place for place, key in enumerate(new) if key in self._repeated]
            own.keys = [own.keys[place] for place in own.places]
            self._recent.update(dict.fromkeys(own.keys, own))
        elif rows <= self._max_rows:
            self._remember(new, rows * len(new) // max(1, len(keys)))
        is_needed = self._repeated is not None or rows <= self._max_rows or repeats
        self._plans.append(_Plan(own if is_needed else None, places, repeats))
        return places

    def put_back(self, results: Any) -> Any:
        """`results` is an array or a list. An array is copied to be kept, since a caller may change what it gets."""
        kept, places, repeats = self._plans.popleft()
        is_array = isinstance(results, np.ndarray)
        if len(results) and isinstance(results[0], np.ndarray):  # Only now is the width of the vectors known.
            self._max_rows = min(_REMEMBERED_ROWS, _REMEMBERED_BYTES // (results[0].shape[-1] * results[0].itemsize))
        if kept and is_array:
            kept.rows = results.copy() if kept.places is None else results[kept.places]
        elif kept:
            chosen: Iterable[Any] = results if kept.places is None else (results[place] for place in kept.places)
            kept.rows = [one.copy() if isinstance(one, np.ndarray) else one for one in chosen]
        if places is None:
            return results
        count = len(places) + len(repeats)
        whole: Any = np.empty((count, *results.shape[1:]), results.dtype) if is_array else [None] * count
        for place, result in zip(places, results):
            whole[place] = result
        for place, earlier, key in repeats:
            result = earlier.rows[earlier.keys.index(key)]
            whole[place] = result if is_array else copy.deepcopy(result)
        return whole

    def _remember(self, new: dict[Hashable, _Results], rows: int) -> None:
        if self._recent_rows + rows > self._max_rows:
            self._older, self._recent, self._recent_rows = self._recent, {}, 0
        self._recent.update(new)
        self._recent_rows += rows


def _keys(texts: list[Any]) -> list[Hashable]:
    """Pairs and lists of words become tuples."""
    if list not in set(map(type, texts)):
        return texts
    return [tuple(_keys(text)) if type(text) is list else text for text in texts]
