"""Framing a text's tokens as the sequences that the model reads: one, or several windows for a long text."""

from __future__ import annotations

import itertools

import numpy as np

from umekomi_server.outputs.plan import Plan
from umekomi_server.spec.model_spec import ModelSpec
from umekomi_server.spec.tokens import ID, SKIP, TEXT, WINDOW, WORD, as_array, as_bytes
from umekomi_server.text.subwords import Subwords
from umekomi_shared.errors import InputError

# What is repeated in each window may fill this much of it, so a text costs at most four times its length.
_MOST_REPEATED = 0.75


def cuts(quality: np.ndarray, room: int) -> list[int]:
    """The bounds of the fewest windows, of near-equal length, at the best places near their ideal ones."""
    length, bounds = len(quality), [0]
    for left in range(-(-length // room), 1, -1):
        start = bounds[-1]
        ideal = start + (length - start) / left
        low = max(length - (left - 1) * room, int(ideal - room / 4), start + 1)
        near = np.arange(low, min(start + room, int(ideal + room / 4) + 1, length - 1) + 1)
        bounds.append(int(near[np.argmax(quality[near] * 2.0 * room - np.abs(near - ideal))]))
    return [*bounds, length]


class WindowBuilder:
    """Frames texts for one recipe."""

    def __init__(self, subwords: Subwords, spec: ModelSpec, plan: Plan, prompt: bytes) -> None:
        self._subwords, self._limit, self._overflow = subwords, spec.max_length, plan.options.overflow
        self._prompt = as_array(prompt)
        self._skips_specials = spec.is_static or plan.rows == "words" or not plan.options.special_tokens
        self._skips_prompt = len(prompt) > 0 and not spec.pool_prompt and plan.rows in ("all", "first", "last")
        self._by_word = plan.rows == "words"
        self._is_static = spec.is_static
        self._keeps_blank = plan.rows == "all" and not spec.is_static
        self._is_plain = not (self._skips_specials or self._skips_prompt)
        self._head = as_bytes([subwords.head[0] | TEXT | WINDOW, *subwords.head[1:]])
        self._tail = as_bytes(subwords.tail)
        self._room = self._limit - len(subwords.head) - len(subwords.tail)
        if len(self._prompt) > self._room * _MOST_REPEATED:
            raise InputError(
                f"the prompt has {len(self._prompt)} tokens, too many for a model that reads {self._limit}"
            )

    def frame(self, first: bytes, second: bytes | None = None) -> bytes:
        """`first` begins with the prompt."""
        if second is None and self._is_plain and len(first) <= 4 * self._room:
            return self._head + first + self._tail
        if self._is_static:
            first, second = self._skipping_unknown(first), second and self._skipping_unknown(second)
        prompt, body = self.split_prompt(first)
        if second is None:
            windows = [self._window(prompt, part) for part in self._single(body, self._room - len(prompt))]
        else:
            room = self._limit - sum(map(len, (self._subwords.head, self._subwords.middle, self._subwords.pair_tail)))
            windows = [self._window(prompt, *parts) for parts in self._pair(body, as_array(second), room, len(prompt))]
        windows[0][0] |= TEXT
        return np.concatenate(windows).tobytes()

    def split_prompt(self, first: bytes) -> list[np.ndarray]:
        """The prompt's tokens and the text's. A word that runs from one into the other counts as text."""
        tokens = as_array(first)
        end = int(np.argmin(np.append(tokens[: len(self._prompt)] & ~SKIP == self._prompt[: len(tokens)], False)))
        while 0 < end < len(tokens) and not tokens[end] & WORD:
            end -= 1
        return [tokens[:end], tokens[end:]]

    def _skipping_unknown(self, text: bytes) -> bytes:
        """A given word with a space in it is several of a word2vec file's, and needs them all."""
        tokens = as_array(text)
        words = np.cumsum(tokens & WORD != 0)
        return as_bytes(tokens | SKIP * np.isin(words, words[tokens & ID == self._subwords.unknown]))

    def _single(self, body: np.ndarray, room: int) -> list[np.ndarray]:
        return self._parts(body, room) if self._may_window(len(body) - room) else [body[:room]]

    def _pair(self, first: np.ndarray, second: np.ndarray, room: int, prompt: int) -> list[tuple[np.ndarray, ...]]:
        if not self._may_window(prompt + len(first) + len(second) - room):
            # Tokens go from the longer text first, as in `tokenizers`.
            is_longer = prompt + len(first) > len(second)
            kept = max(room - len(second), (room + is_longer) // 2)
            first = first[: max(0, kept - prompt)]
            return [(first, second[: room - prompt - len(first)])]
        room -= prompt
        if len(first) <= min(len(second), room * _MOST_REPEATED):
            return [(first, part) for part in self._parts(second, room - len(first))]
        if len(second) <= room * _MOST_REPEATED:
            return [(part, second) for part in self._parts(first, room - len(second))]
        # Neither can be repeated, so they go along side by side.
        firsts, seconds = self._parts(first, max(1, room // 2)), self._parts(second, max(1, room // 2))
        count = max(len(firsts), len(seconds))
        return [(firsts[n * len(firsts) // count], seconds[n * len(seconds) // count]) for n in range(count)]

    def _may_window(self, excess: int) -> bool:
        if excess > 0 and self._overflow == "error":
            raise InputError(
                f"has {self._limit + excess:,} tokens, and the model reads {self._limit:,}; "
                'overflow="window" reads it all, and "truncate" its beginning'
            )
        return excess > 0 and self._overflow == "window"

    def _parts(self, body: np.ndarray, room: int) -> list[np.ndarray]:
        return [body[start:end] for start, end in itertools.pairwise(cuts(self._subwords.cut_quality(body), room))]

    def _window(self, prompt: np.ndarray, first: np.ndarray, second: np.ndarray | None = None) -> np.ndarray:
        subwords = self._subwords
        is_blank = not len(first) and (second is None or not len(second))
        skip = SKIP if self._skips_specials and not (is_blank and self._keeps_blank) else 0
        head, middle, tail, pair_tail = (
            np.array(ids, np.int32) | skip
            for ids in (subwords.head, subwords.middle, subwords.tail, subwords.pair_tail)
        )
        rest = [tail] if second is None else [middle, second | subwords.second, pair_tail]
        window = np.concatenate([head, prompt & ~WORD | SKIP if self._by_word else prompt, first, *rest])
        if self._skips_prompt:  # As sentence-transformers counts it, which takes in the first special token.
            window[: min(len(head) + len(self._prompt), len(window) - 1)] |= SKIP
        window[0] |= WINDOW
        return window
