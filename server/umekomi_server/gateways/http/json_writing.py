"""Writing results as JSON, in pieces that each take a millisecond or so."""

from __future__ import annotations

import base64
import dataclasses
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np
import orjson

from umekomi import InputError
from umekomi.calls import Answer
from umekomi.entities import entities_of
from umekomi.methods import sparse_vectors_of
from umekomi_shared.results import Morpheme, Tokenization, as_json

Pieces = Iterable[bytes]
_NUMBERS_AT_ONCE, _ITEMS_AT_ONCE = 32_768, 2048


class ArrayFormat(NamedTuple):
    convert: Callable[[np.ndarray], Any]  # into what orjson writes
    number_bytes: float  # about what each number then takes


def _base64(array: np.ndarray) -> Any:
    return base64.b64encode(array.tobytes()).decode() if array.ndim == 1 else list(map(_base64, array))


FLOATS = ArrayFormat(np.ascontiguousarray, 11)


def take_array_format(body: dict[str, Any]) -> ArrayFormat:
    """Take `encoding_format` out of the body."""
    name = body.pop("encoding_format", None) or "float"
    if name not in ("float", "base64"):
        raise InputError("encoding_format must be float or base64")
    return FLOATS if name == "float" else ArrayFormat(_base64, 4 / 3 * (2 if body.get("dtype") == "float16" else 4))


def dumps(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def with_commas(groups: Iterable[Pieces]) -> Iterator[bytes]:
    for at, group in enumerate(groups):
        if at:
            yield b","
        yield from group


def in_brackets(items: Pieces) -> Pieces:
    return itertools.chain([b"["], items, [b"]"])


def object_of(fields: dict[str, Pieces]) -> Pieces:
    named = (itertools.chain([b'"%s":' % name.encode()], value) for name, value in fields.items())
    return itertools.chain([b"{"], with_commas(named), [b"}"])


def value_of(result: Any, form: ArrayFormat) -> Pieces:
    """Of any method's result."""
    if isinstance(result, list) or (isinstance(result, np.ndarray) and result.ndim > 1):
        return in_brackets(items_of(result, form))
    return [dumps(as_json(result, form.convert))]


def items_of(results: Sequence[Any] | np.ndarray, form: ArrayFormat) -> Pieces:
    """Of a list of results or the rows of a matrix, without the brackets around them."""
    if isinstance(results, np.ndarray):
        step = max(1, _NUMBERS_AT_ONCE // (results.shape[1] or 1))
    elif results and isinstance(results[0], np.ndarray):
        return with_commas(value_of(array, form) for array in results)
    else:
        step = _ITEMS_AT_ONCE
    slices = (results[start : start + step] for start in range(0, len(results), step))
    return with_commas([dumps(as_json(some, form.convert))[1:-1]] for some in slices)


def sparse_vectors(answer: Answer, _: ArrayFormat) -> Pieces:
    return with_commas(value_of(vector, FLOATS) for vector in sparse_vectors_of(answer))


def list_of(results: Iterable[Any]) -> Pieces:
    """Of small results, which are made only as their turn comes."""
    slices = itertools.batched(results, _ITEMS_AT_ONCE)
    return in_brackets(with_commas(items_of(list(some), FLOATS) for some in slices))


def entities(answer: Answer, _: ArrayFormat) -> Pieces:
    return with_commas(map(list_of, entities_of(answer)))


# These read an answer's details straight from its msgpack. A long text's would be millions of Python objects.


def tokenizations(answer: Answer, _: ArrayFormat) -> Pieces:
    details = _Details(answer)
    *lists, last = (field.name for field in dataclasses.fields(Tokenization))
    return with_commas(
        object_of(
            {name: details.list_of(Morpheme._fields if name == "morphemes" else ()) for name in lists}
            | {last: details.value()}
        )
        for _ in details.texts()
    )


def token_offsets(answer: Answer) -> Pieces:
    details = _Details(answer)
    return with_commas(details.list_of(("id", "text", "special", "start", "stop")) for _ in details.texts())


def token_starts(answer: Answer, index: int) -> list[int | None]:
    """For each text, the byte at which its token of that index starts, if it has so many."""
    details = _Details(answer)
    return [token[3] if (token := details.item_of_list(index)) else None for _ in details.texts()]


def word_vectors(answer: Answer, form: ArrayFormat) -> Pieces:
    return _lists_with_vectors(answer, form, ["words", "spans"])


def chunk_vectors(answer: Answer, form: ArrayFormat) -> Pieces:
    return _lists_with_vectors(answer, form, ["spans"])


def _lists_with_vectors(answer: Answer, form: ArrayFormat, names: list[str]) -> Pieces:
    details, rows = _Details(answer), answer.array

    def vectors() -> Iterator[bytes]:
        nonlocal rows
        own, rows = rows[: details.last_length], rows[details.last_length :]
        yield from value_of(own, form)

    return with_commas(
        object_of({name: details.list_of() for name in names} | {"vectors": vectors()}) for _ in details.texts()
    )


class _Details:
    """Each method is a generator, which reads only when its turn to be written comes."""

    def __init__(self, answer: Answer) -> None:
        self._unpacker = msgpack.Unpacker(io.BytesIO(answer.reply.body), use_list=False, max_buffer_size=0)
        self.last_length = 0

    def texts(self) -> Iterator[int]:
        for _ in range(self._unpacker.read_array_header()):
            yield self._unpacker.read_array_header()

    def value(self) -> Iterator[bytes]:
        yield dumps(self._unpacker.unpack())

    def item_of_list(self, index: int) -> Any:
        """None if the list is shorter. This is no generator, and reads at once."""
        items = enumerate(itertools.islice(self._unpacker, self._unpacker.read_array_header()))
        return dict(item for item in items if item[0] == index).get(index)

    def list_of(self, names: Sequence[str] = ()) -> Iterator[bytes]:
        """With `names`, each item becomes an object that has them."""
        self.last_length = length = self._unpacker.read_array_header()
        yield b"["
        for start in range(0, length, _ITEMS_AT_ONCE):
            items = itertools.islice(self._unpacker, min(_ITEMS_AT_ONCE, length - start))
            yield b"," * bool(start) + dumps([dict(zip(names, item)) for item in items] if names else list(items))[1:-1]
        yield b"]"
