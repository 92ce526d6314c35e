"""A call of a method: cutting its texts into chunks, and gathering the answers into its result."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, Sized
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import msgpack
import numpy as np

from umekomi.repeats import Repeats
from umekomi_shared.errors import InputError, UmekomiError
from umekomi_shared.messages import ModelConfig, Reply, RequestKind
from umekomi_shared.model_names import requested_model
from umekomi_shared.options import Options
from umekomi_shared.texts import Text, characters, check_lengths, checked, split_by_total

CHUNK_TEXTS = 128
CHUNK_CHARS = 4096


class Chunk(NamedTuple):
    offset: int  # of its first text in the call
    texts: list[Text]
    places: list[int] | None = None  # of its texts, counted from `offset`, if repeats were left out between them

    def locate_error(self, error: UmekomiError) -> UmekomiError:
        """Return the error with its text's index in the call."""
        is_moved = self.places is not None and error.index is not None and error.index < len(self.places)
        return (error.at(self.places[error.index]) if is_moved else error).shifted(self.offset)  # type: ignore[index]


@dataclass
class Answer:
    """The reply to one chunk."""

    reply: Reply
    frames: Sequence[Any]
    dtype: str
    text_count: int

    @property
    def array(self) -> np.ndarray:
        data = self.frames[0] if len(self.frames) == 1 else bytearray().join(self.frames)
        array = np.frombuffer(data, np.dtype(self.dtype).newbyteorder("<")).reshape(-1, self.reply.width)
        return array if array.flags.writeable else array.copy()

    @cached_property
    def details(self) -> Any:
        # Tuples unpack faster than lists. A status, which has no texts, reaches the user as it is, so it gets lists.
        return msgpack.unpackb(self.reply.body, use_list=self.text_count == 0) if self.reply.body else None


@dataclass
class Call[T]:
    options: Options
    texts: Iterable[Any]
    read: Callable[[Answer], Any]  # turns one chunk's answer into results: an array or a list
    finish: Callable[[Any], T]  # turns all the results into what the method returns
    progress: bool = False
    timeout: float | None = None
    model: str | None = None  # None is the client's choice, and "" the server's default
    is_stream: bool = False  # The texts are read and checked as they are needed, not beforehand.
    caller: str | None = None  # set by a gateway, so that each of its users gets a share
    kind: RequestKind = RequestKind.WORK
    has_row_per_token: bool = False  # A row for each token or word makes replies large, so chunks are smaller.
    is_one_query: bool = False  # The texts have one answer between them, so they must be in one chunk.
    # `similarity` has texts from two arguments: their names, and where the texts of the second begin.
    arguments: tuple[str, str] | None = None
    second_argument_start: int = 0
    max_numbers: int = 0  # set by a gateway, as in `Request`
    token_count: int = 0  # how many the server has read for this call so far
    fingerprint: str = ""  # of the model that has answered
    then: Callable[[Any], Any] | None = None  # takes each chunk's results, and returns what is kept of them
    repeats: Repeats | None = None  # set by `Results`

    @staticmethod
    def over(method: str, texts: Any, read: Callable[[Answer], Any], given: dict[str, Any], **fields: Any) -> Call[Any]:
        """A call of a method over some texts. `given` holds the user's keywords."""
        progress, timeout = given.pop("progress", False), given.pop("timeout", None)
        model = chosen_model(given.pop("model", None))
        options = Options.checked(method, given) if given else _default_options(method)
        finish = _first if isinstance(texts, str) else _all
        return Call(
            options, checked_list(texts, options.is_tokenized), read, finish, progress, timeout, model, **fields
        )

    def streamed(self, texts: Any) -> Call[T]:
        """The same call over any iterable, which is read only as the answers come."""
        return replace(self, texts=_iterable(texts), is_stream=True)

    def chunks(self, config: ModelConfig) -> Iterator[Chunk]:
        """An empty call has one empty chunk, so that its options are checked and its width is known."""
        by_token = self.has_row_per_token or (self.options.pooling_strategy or config.default_strategy) == "NONE"
        max_chars = min(CHUNK_CHARS // 4 if by_token else CHUNK_CHARS, config.max_text_chars)
        offset = 0
        for group in self._groups():
            lengths = list(map(characters, group))
            if prompt := self.options.prompt:  # The server reads it again with each text.
                lengths = [length + len(prompt) for length in lengths]
            if sum(lengths) <= max_chars or self.is_one_query:
                yield self._chunk(offset, group, sum(lengths), by_token)
            else:
                for start, end in split_by_total(lengths, max_chars):
                    check_lengths(group[start : start + 1], config.max_text_chars, offset + start)
                    yield self._chunk(offset + start, group[start:end], sum(lengths[start:end]), by_token)
            offset += len(group)
        if not offset:
            yield self._chunk(0, [], 0, by_token)

    def locate_error(self, error: UmekomiError) -> UmekomiError:
        """Return the error with the name of the argument that held the text, and its index in that argument."""
        if self.arguments is None or error.index is None:
            return error
        is_second = error.index >= self.second_argument_start
        return type(error)(
            error.reason, error.index - is_second * self.second_argument_start, self.arguments[is_second]
        )

    def _chunk(self, offset: int, texts: list[Text], length: int, by_token: bool) -> Chunk:
        if self.repeats is None:
            return Chunk(offset, texts)
        # Only vectors are one row for each text. Other results are taken to grow with the text's length.
        is_one_row = self.options.method in ("encode", "classify", "rerank") and not by_token
        places = self.repeats.leave_out(texts, max(len(texts), length // (256 if is_one_row else 1)))
        return Chunk(offset, texts if places is None else [texts[place] for place in places], places)

    def _groups(self) -> Iterator[list[Text]]:
        source = iter(self.texts)
        for offset in itertools.count(0, CHUNK_TEXTS):
            group: list[Any] = []
            try:
                group.extend(itertools.islice(source, CHUNK_TEXTS))
            except Exception:
                yield from self._valid_part(group, offset)  # What was read before the iterable failed is not lost.
                raise
            if not group:
                return
            yield from self._valid_part(group, offset) if self.is_stream else [group]

    def _valid_part(self, group: list[Any], offset: int) -> Iterator[list[Text]]:
        """Yield the texts before the first bad one, and then raise for that one."""
        try:
            valid = checked(group, self.options.is_tokenized)
        except InputError as error:
            yield checked(group[: error.index], self.options.is_tokenized)
            raise error.shifted(offset) from None
        yield valid


class Results[T]:
    """Reads a call's answers as they come, and moves its progress bar."""

    def __init__(self, call: Call[T], sends_repeats: bool = False) -> None:
        self._call, call.repeats = call, None
        if call.is_stream and not sends_repeats:
            call.repeats = Repeats()
        elif isinstance(call.texts, list) and len(call.texts) > 1 and not (sends_repeats or call.is_one_query):
            call.repeats = Repeats.within(call.texts)
        self._total = len(call.texts) if isinstance(call.texts, Sized) else None
        self._rows: Any = None
        self._filled = 0
        self._bar = None
        if call.progress:
            from tqdm.auto import tqdm

            self._bar = tqdm(total=self._total, unit="text")

    def __enter__(self) -> Results[T]:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def read(self, answer: Answer) -> Any:
        self._call.token_count += answer.reply.token_count
        self._call.fingerprint = answer.reply.fingerprint
        results, count = self._call.read(answer), answer.text_count
        if self._call.repeats:
            count = len(results := self._call.repeats.put_back(results))
        if self._bar is not None:
            self._bar.update(count)
        return self._call.then(results) if self._call.then else results

    def keep(self, answer: Answer) -> None:
        rows = self.read(answer)
        if isinstance(rows, list):
            self._rows = self._rows or []
            self._rows += rows
        elif len(rows) == self._total:
            self._rows = rows
        else:
            if self._rows is None:
                self._rows = np.empty((self._total, *rows.shape[1:]), rows.dtype)
            self._rows[self._filled : self._filled + len(rows)] = rows
            self._filled += len(rows)

    def finish(self) -> T:
        return self._call.finish(self._rows)


def chosen_model(name: Any) -> str | None:
    return None if name is None else requested_model(name)


def as_list(texts: Any, argument: str = "texts") -> list[Any]:
    iterable = _iterable(texts, argument)
    return iterable.tolist() if hasattr(iterable, "tolist") else list(iterable)


def checked_list(texts: Any, is_tokenized: bool, argument: str = "texts") -> list[Text]:
    items, plain = as_list(texts, argument), []
    for offset in range(0, len(items), 1024):
        try:
            plain += checked(items[offset : offset + 1024], is_tokenized)
        except InputError as error:
            raise type(error)(error.reason, error.index, argument).shifted(offset) from None
    return plain


def _iterable(texts: Any, argument: str = "texts") -> Iterable[Any]:
    if type(texts) is list:
        return texts
    if isinstance(texts, str):
        return [texts]
    if hasattr(texts, "columns"):
        raise InputError(f'{argument} is a whole table; pass one column, such as table["text"]')
    if isinstance(texts, (bytes, Mapping, Set)) or not isinstance(texts, Iterable) or getattr(texts, "ndim", 1) == 0:
        raise InputError(
            f"{argument} is of type {type(texts).__name__}; pass a str, or texts in an order, such as a list"
        )
    return texts


@lru_cache
def _default_options(method: str) -> Options:
    return Options(method)


def _first(results: Any) -> Any:
    return results[0]


def _all(results: Any) -> Any:
    return results
