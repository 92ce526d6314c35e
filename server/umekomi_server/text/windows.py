"""Windows, the sequences that a model reads. A text that fits is one window, and a long text is several."""

from __future__ import annotations

import itertools

import numpy as np

from umekomi_server.spec.model_spec import ModelSpec
from umekomi_server.spec.text_options import PromptPooling, TextOptions
from umekomi_server.spec.tokens import (
    ID_MASK,
    NOT_POOLED,
    TEXT_START,
    TOKEN_BYTES,
    WINDOW_START,
    WORD_START,
    as_array,
    as_bytes,
)
from umekomi_server.text.subwords import Subwords
from umekomi_shared.errors import InputError, TextTooLongError

# A prompt, or the shorter text of a pair, is repeated in each window. It may fill this share of a window, so a text
# costs at most four times its length.
_MAX_REPEATED_SHARE = 0.75
_FIRST_TOKEN_FLAGS = (TEXT_START | WINDOW_START) >> 24  # in a token's last byte, which is its highest


def window_bounds(quality: np.ndarray, room: int) -> list[int]:
    """Return the bounds of the fewest windows of at most `room` tokens, of near-equal length.

    `quality` says how good a cut before each token is. Each cut is the best one near its evenly spaced place.
    """
    length, bounds = len(quality), [0]
    for left in range(-(-length // room), 1, -1):
        start = bounds[-1]
        ideal = start + (length - start) / left
        low = max(length - (left - 1) * room, int(ideal - room / 4), start + 1)
        near = np.arange(low, min(start + room, int(ideal + room / 4) + 1, length - 1) + 1)
        bounds.append(int(near[np.argmax(quality[near] * 2.0 * room - np.abs(near - ideal))]))
    return [*bounds, length]


class WindowBuilder:
    """Puts special tokens around a text's tokens, and cuts a long text into windows that each repeat the prompt."""

    def __init__(self, subwords: Subwords, spec: ModelSpec, options: TextOptions, prompt: bytes) -> None:
        self._subwords, self._limit, self._overflow = subwords, spec.max_length, options.overflow
        self._special = subwords.special_tokens
        self._prompt, self._prompt_pooling = as_array(prompt), options.prompt_pooling
        self._pools_unknown_words = spec.has_unknown_token
        self._pools_specials = spec.has_special_tokens and options.pool_special_tokens
        self._pools_specials_if_blank = spec.has_special_tokens and options.pool_special_tokens_if_blank
        self._excludes_prompt = len(prompt) > 0 and options.prompt_pooling is PromptPooling.EXCLUDED
        self._before, self._after = as_bytes(self._special.before), as_bytes(self._special.after)
        pools_every_special = self._pools_specials or not (self._before or self._after)
        pools_prompt = not prompt or options.prompt_pooling is PromptPooling.INCLUDED
        self._pools_every_token = pools_every_special and self._pools_unknown_words and pools_prompt
        self._room = self._limit - len(self._special.before) - len(self._special.after)
        if len(self._prompt) > self._room * _MAX_REPEATED_SHARE:
            raise InputError(
                f"the prompt has {len(self._prompt)} tokens, too many for a model that reads {self._limit}"
            )

    def build(self, first: bytes, second: bytes | None = None) -> bytes:
        """Return all the windows of a text or a pair. `first` begins with the prompt."""
        if second is None and self._pools_every_token and 0 < len(first) <= TOKEN_BYTES * self._room:
            window = bytearray(self._before + first + self._after)
            window[TOKEN_BYTES - 1] |= _FIRST_TOKEN_FLAGS
            return bytes(window)
        if not self._pools_unknown_words:
            first, second = self._without_unknown_words(first), second and self._without_unknown_words(second)
        prompt, body = self.split_prompt_tokens(first)
        if second is None:
            windows = [self._window(prompt, part) for part in self._single(body, self._room - len(prompt))]
        else:
            room = self._limit - sum(map(len, (self._special.before, self._special.between, self._special.after_pair)))
            windows = [self._window(prompt, *parts) for parts in self._pair(body, as_array(second), room, len(prompt))]
        windows[0][0] |= TEXT_START
        return np.concatenate(windows).tobytes()

    def split_prompt_tokens(self, first: bytes) -> list[np.ndarray]:
        """Return the prompt's tokens and the text's. A word that runs from one into the other counts as text."""
        tokens = as_array(first)
        differences = (tokens[: len(self._prompt)] ^ self._prompt[: len(tokens)]) & ~NOT_POOLED
        end = int(np.argmin(np.append(differences == 0, False)))
        while 0 < end < len(tokens) and not tokens[end] & WORD_START:
            end -= 1
        return [tokens[:end], tokens[end:]]

    def _without_unknown_words(self, text: bytes) -> bytes:
        """Leave out of the pooling every word with an unknown token. A given word with spaces has several tokens."""
        tokens = as_array(text)
        words = np.cumsum(tokens & WORD_START != 0)
        return as_bytes(tokens | NOT_POOLED * np.isin(words, words[tokens & ID_MASK == self._subwords.unknown]))

    def _single(self, body: np.ndarray, room: int) -> list[np.ndarray]:
        return self._parts(body, room) if self._needs_windows(len(body) - room) else [body[: self._cut_at(body, room)]]

    def _pair(self, first: np.ndarray, second: np.ndarray, room: int, prompt: int) -> list[tuple[np.ndarray, ...]]:
        if room - prompt < 2:
            raise InputError(f"is a pair, and the prompt leaves no room for one in a window of {self._limit} tokens")
        if not self._needs_windows(prompt + len(first) + len(second) - room):
            # Truncate the longer text first, as the `tokenizers` library does.
            is_longer = prompt + len(first) > len(second)
            kept = max(room - len(second), (room + is_longer) // 2)
            first = first[: self._cut_at(first, max(0, kept - prompt))]
            return [(first, second[: self._cut_at(second, room - prompt - len(first))])]
        room -= prompt
        if len(first) <= min(len(second), room * _MAX_REPEATED_SHARE):
            return [(first, part) for part in self._parts(second, room - len(first))]
        if len(second) <= room * _MAX_REPEATED_SHARE:
            return [(part, second) for part in self._parts(first, room - len(second))]
        # Both texts are too long to repeat. So both are cut, and each window gets the parts at the same relative place.
        firsts, seconds = self._parts(first, max(1, room // 2)), self._parts(second, max(1, room // 2))
        count = max(len(firsts), len(seconds))
        return [(firsts[n * len(firsts) // count], seconds[n * len(seconds) // count]) for n in range(count)]

    def _needs_windows(self, excess: int) -> bool:
        if excess > 0 and self._overflow == "error":
            raise TextTooLongError(
                f"has {self._limit + excess:,} tokens, and the model reads {self._limit:,}; "
                'overflow="window" reads it all, and "truncate" its beginning'
            )
        return excess > 0 and self._overflow == "window"

    def _parts(self, body: np.ndarray, room: int) -> list[np.ndarray]:
        bounds = [self._cut_at(body, at) for at in window_bounds(self._subwords.cut_quality(body), room)]
        return [body[start:end] for start, end in itertools.pairwise(bounds) if start < end or not len(body)]

    def _cut_at(self, body: np.ndarray, at: int) -> int:
        """A model that spells words can't read part of one. It has no positions, so its windows may run a word over."""
        while self._subwords.spells_words and 0 < at < len(body) and not body[at] & WORD_START:
            at -= 1
        return at

    def _window(self, prompt: np.ndarray, first: np.ndarray, second: np.ndarray | None = None) -> np.ndarray:
        is_blank = not len(first) and (second is None or not len(second))
        flag = 0 if self._pools_specials or (is_blank and self._pools_specials_if_blank) else NOT_POOLED
        before, between, after, after_pair = (
            np.array(ids, np.int32) | flag
            for ids in (self._special.before, self._special.between, self._special.after, self._special.after_pair)
        )
        rest = [after] if second is None else [between, second | self._special.second_text_flag, after_pair]
        if self._prompt_pooling is PromptPooling.NOT_WORDS:
            prompt = prompt & ~WORD_START | NOT_POOLED
        window = np.concatenate([before, prompt, first, *rest])
        if not len(window):  # The text is blank, and the model has no special tokens. A window can't be empty.
            window = np.array([max(self._subwords.unknown, 0) | NOT_POOLED], np.int32)
        if self._excludes_prompt:
            window[: min(len(before) + len(self._prompt), len(window) - 1)] |= NOT_POOLED
        window[0] |= WINDOW_START
        return window
