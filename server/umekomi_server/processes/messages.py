"""The messages between a process and its children, and their form in msgpack."""

from __future__ import annotations

import enum
import functools
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from umekomi_server.pipeline import ModelInfo, TokenizerInfo
from umekomi_server.spec.tokens import TokenizedChunk
from umekomi_shared.errors import PackedError, UmekomiError

_LARGE_BYTES = 1 << 16

# Starting. A child gets one setup message, and answers that it is ready or that it has failed.
# Each `settings` holds the fields of a `ServedModelSettings`, or for a gateway of a `ServerSettings`.


class FrontSetup(NamedTuple):
    flags: dict[str, Any]
    config_file: str | None


class FrontReady(NamedTuple):
    address: str
    bearer_key: str | None
    http_url: str | None
    bert_serving_ports: tuple[int, int] | None


class TokenizerSetup(NamedTuple):
    settings: dict[str, Any]
    path: str  # of the model's files
    model_info: ModelInfo | None  # if the model is loaded first


class TokenizerReady(NamedTuple):
    info: TokenizerInfo


class DevicesFound(NamedTuple):
    """A model worker sends this before it gets its setup. The front process has no torch to look for devices with."""

    names: Sequence[str]


class ModelSetup(NamedTuple):
    settings: dict[str, Any]
    path: str
    tokenizer_info: TokenizerInfo | None  # if the tokenizer is loaded first
    device: str
    threads: int


class ModelReady(NamedTuple):
    info: ModelInfo


class GatewaySetup(NamedTuple):
    settings: dict[str, Any]
    address: str  # of the front process, with its key
    caller_prefix: str  # by which the front process knows the callers that come through its own gateways
    earlier_ports: Sequence[int] | None  # A gateway that replaces another must take the same ports.


class GatewayReady(NamedTuple):
    ports: Sequence[int]


class Failed(NamedTuple):
    reason: str


class Route(NamedTuple):
    """How a gateway reaches a served model. The id stays with that model even when a reload has replaced it."""

    name: str
    deployment_id: str
    fingerprint: str
    max_reply_bytes: int
    max_length: int
    methods: tuple[str, ...]
    prompts: tuple[tuple[str, str], ...]
    labels: tuple[str, ...]
    gives_logits: bool  # Its head's scores have no softmax or sigmoid.


class HttpUser(NamedTuple):
    name: str
    key_id: str
    bearer_digest: bytes  # SHA-256


class Directory(NamedTuple):
    """A gateway gets this after its setup, and again whenever the models or the users change."""

    routes: Sequence[Route]  # The first is the default.
    users: Sequence[HttpUser]


class RouteReleased(NamedTuple):
    """A gateway's answer for each route that has left the directory, once no request of its own still uses it."""

    deployment_id: str


class RequestFailed(NamedTuple):
    """From a gateway, since many of its requests fail before they reach the front process."""

    user: str
    model: str


HEARTBEAT_SECONDS = 1


class Heartbeat(NamedTuple):
    """A gateway's event loop is still turning."""


class Stop(NamedTuple):
    """Tells a gateway to answer the requests that it has, and then to exit."""


# Working. A worker answers each batch with one message, in the order in which it got them.
# A batch that may pause is the exception: while it is paused, the worker takes and answers others.


class Blob:
    """Large bytes in a message. A channel sends them with no copy, and the other side gets a memoryview."""

    def __init__(self, data: bytes | memoryview) -> None:
        self.data = memoryview(data)

    def __len__(self) -> int:
        return len(self.data)


def blob(data: Any) -> Any:
    """Use this for each field of bytes that may be large."""
    return Blob(data) if isinstance(data, (bytes, memoryview)) and len(data) > _LARGE_BYTES else data


class TextTaskKind(enum.IntEnum):
    WHOLE = 0  # Tokenize a chunk.
    CUT = 1  # Cut a chunk of one long text into lines.
    LINE = 2  # Analyse one of those.
    JOIN = 3  # Tokenize that chunk, given all its analysed lines.


class TextTask(NamedTuple):
    options: bytes
    text_count: int
    kind: int
    texts: bytes  # in msgpack, as the client sent them; or for LINE, the line
    analyzed_lines: Sequence[bytes]  # for JOIN


class TokenizeBatch(NamedTuple):
    tasks: Sequence[TextTask]
    piece_tokens: int  # the size of the pieces to cut
    reports_progress: bool  # The batch has crashed a worker before, so the front must learn which text does that.


class ModelTaskKind(enum.IntEnum):
    WHOLE = 0  # Run a piece of whole texts.
    PARTIAL = 1  # Run some windows of a long text, and return their partial rows.
    FOLD = 2  # Merge the partial rows of some pieces into fewer, which are still partial.
    MERGE = 3  # Merge partial rows into rows of the reply.


class ModelTask(NamedTuple):
    options: bytes
    kind: int
    payload: bytes  # tokens, or for FOLD and MERGE partial rows


class ComputeBatch(NamedTuple):
    tasks: Sequence[ModelTask]
    reports_progress: bool
    may_pause: bool = False  # It is one task that takes longer than a batch should, such as a window of 8,192 tokens.


class Paused(NamedTuple):
    """The worker has put its batch aside, and takes others until it gets `Resume`."""


class Resume(NamedTuple):
    """For the batch that paused last."""

    is_dropped: bool  # Nobody waits for it any more, so it is to be answered at once, with no rows.


class Progress(NamedTuple):
    text_index: int | None  # of the text that the worker is about to run; None once it has run them all


class TaskError(NamedTuple):
    task_index: int
    error: PackedError


class Tokenized(NamedTuple):
    results: Sequence[TokenizedChunk | None]  # None for a task that failed, or that gives lines
    errors: Sequence[TaskError]
    segmenter_restarts: int
    lines: Sequence[tuple[int, Sequence[bytes]]] = ()  # after a task's index: all of a CUT's, or a LINE's one


class Computed(NamedTuple):
    results: Sequence[bytes | None]
    errors: Sequence[TaskError]


Message = (
    FrontSetup | FrontReady | TokenizerSetup | TokenizerReady | DevicesFound | ModelSetup | ModelReady | GatewaySetup
    | GatewayReady | Directory | RouteReleased | RequestFailed | Failed | Heartbeat | Stop
    | TokenizeBatch | ComputeBatch | Paused | Resume | Progress | Tokenized | Computed
)  # fmt: skip


def split_errors(results: list[Any]) -> tuple[list[Any], list[TaskError]]:
    """Turn a list of results and errors into the first two fields of `Tokenized` or `Computed`."""
    errors = [TaskError(at, result.pack()) for at, result in enumerate(results) if isinstance(result, UmekomiError)]
    for error in errors:
        results[error.task_index] = None
    return list(map(blob, results)), errors


def to_wire(message: Message) -> tuple[int, Message]:
    return _TYPE_NUMBERS[type(message)], message


def from_wire(unpacked: tuple[int, Any]) -> Message:
    type_number, fields = unpacked
    return _READERS[type_number](fields)


def _reader(annotation: Any) -> Callable[[Any], Any] | None:
    """msgpack turns named tuples into plain ones. Return a function that restores them in a value of this type.

    None means that the type holds no named tuple.
    """
    if hasattr(annotation, "_fields"):
        readers = enumerate(map(_reader, typing.get_type_hints(annotation).values()))
        nested = [(at, read) for at, read in readers if read]
        make = functools.partial(tuple.__new__, annotation)  # It is `annotation._make`, but runs no Python code.

        def read_fields(fields: Any) -> Any:
            values = list(fields)
            for at, read in nested:
                values[at] = read(values[at])
            return make(values)

        return read_fields if nested else make
    origin = typing.get_origin(annotation)
    if origin not in (Sequence, types.UnionType) or not (inner := _reader(typing.get_args(annotation)[0])):
        return None
    if origin is Sequence:
        return lambda items: list(map(inner, items))
    return lambda value: None if value is None else inner(value)


_TYPE_NUMBERS = {kind: number for number, kind in enumerate(typing.get_args(Message))}
_READERS: list[Any] = list(map(_reader, _TYPE_NUMBERS))
