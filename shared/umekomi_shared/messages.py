"""The wire protocol. A message is a msgpack array that begins with the version; raw arrays may follow a reply."""

from __future__ import annotations

from typing import Any, NamedTuple

import msgpack

from umekomi_shared.errors import ProtocolError

VERSION = 1

# Requests. PING and CANCEL carry a list of request ids.
WORK, PING, CANCEL, STATUS = range(4)
# Replies. BUSY means "not taken, send it again"; PROBE only tests that the client is still there.
ANSWER, PONG, ERROR, BUSY, PROBE = range(5)

LONGEST_CALLER = 200
HEADER_BYTES = 32 * 1024  # room for everything in a request but its texts


class Request(NamedTuple):
    kind: int
    id: int
    caller: str = ""
    options: bytes = b""
    rows: int = 0
    body: bytes = b""


class Reply(NamedTuple):
    kind: int
    id: int
    fingerprint: str = ""  # empty while the server is starting
    body: bytes = b""
    tokens: int = 0
    width: int = 0


class ServerConfig(NamedTuple):
    """What a client must know to send work. It comes with every PONG."""

    max_text_chars: int
    max_message_bytes: int
    window: int  # the chunks that one call should keep in flight
    default_strategy: str


_REQUEST_TYPES = [int, int, str, bytes, int, bytes]
_REPLY_TYPES = [int, int, str, bytes, int, int]


def pack(message: Request | Reply) -> bytes:
    # msgpack's default buffer is large enough to cost more than the packing.
    return msgpack.packb((VERSION, *message), buf_size=len(message.body) + 256)


def read_request(frame: bytes) -> Request:
    request = Request._make(_fields(frame, _REQUEST_TYPES, "client", "server"))
    if len(request.caller) > LONGEST_CALLER or len(request.options) > HEADER_BYTES or request.rows < 0:
        raise ProtocolError("the client sent a malformed message")
    return request


def read_reply(frame: bytes) -> Reply:
    return Reply._make(_fields(frame, _REPLY_TYPES, "server", "client"))


def read_ids(body: bytes) -> list[int]:
    ids = _unpacked(body, len(body))
    if type(ids) is not list or any(type(one) is not int for one in ids):
        raise ProtocolError("the client sent a malformed list of ids")
    return ids


def _fields(frame: bytes, types: list[type], sender: str, reader: str) -> list[Any]:
    fields = _unpacked(frame, 32)
    if type(fields) is list and fields and type(fields[0]) is int:
        version = fields.pop(0)
        if version != VERSION:
            older = sender if version < VERSION else reader
            raise ProtocolError(
                f"the {sender} speaks protocol version {version} and the {reader} version {VERSION}; "
                f"upgrade umekomi on the {older}"
            )
        if list(map(type, fields)) == types:
            return fields
    raise ProtocolError(f"the {sender} sent a malformed message")


def _unpacked(data: bytes, most_items: int) -> Any:
    try:
        return msgpack.unpackb(data, max_array_len=most_items, max_map_len=32)
    except (ValueError, TypeError):
        return None
