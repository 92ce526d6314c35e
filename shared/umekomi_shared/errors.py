"""Every error that umekomi raises, and the form in which one crosses a socket."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

PackedError = tuple[str, str, "int | None"]


class UmekomiError(Exception):
    """The base of all umekomi's errors. Where one text is at fault, `index` is its place in the call."""

    def __init__(self, reason: str, index: int | None = None, argument: str = "texts") -> None:
        super().__init__(reason, index, argument)
        self.reason, self.index, self.argument = reason, index, argument

    def __str__(self) -> str:
        return self.reason if self.index is None else f"{self.argument}[{self.index}] {self.reason}"

    def shifted(self, offset: int) -> Self:
        """The same error, for texts that begin at `offset` of a longer list."""
        return self if self.index is None else self.at(self.index + offset)

    def at(self, index: int) -> Self:
        return type(self)(self.reason, index, self.argument)

    def pack(self) -> PackedError:
        return type(self).__name__, self.reason, self.index


class InputError(UmekomiError, ValueError):
    """A text, an option or a file can't be used as it is."""


class LimitError(InputError):
    """A request is over one of the server's stated limits."""

    @classmethod
    def of_message(cls, size: int, limit: int, index: int | None = 0) -> LimitError:
        subject = "the request has at least" if index is None else "begins a message of"
        return cls(f"{subject} {size:,} bytes; the limit is {limit:,} (--max-message-bytes)", index)


class TextTooLongError(InputError):
    """A text is longer than the model reads, and the request wants neither windows nor truncation."""


class UnknownModelError(InputError):
    """The server has no model of that name."""


class ServerError(UmekomiError):
    """The server accepted the work and could not do it."""


class SetupError(UmekomiError):
    """A model, a segmenter or a setting keeps the server from starting."""


class ModelChangedError(UmekomiError):
    """A model now gives other vectors than it gave this client before."""


class CallTimeoutError(UmekomiError):
    """The call's `timeout` passed."""

    @classmethod
    def after(cls, seconds: float | None) -> CallTimeoutError:
        return cls(f"the call did not finish within its timeout of {seconds} s")


class UnreachableError(UmekomiError):
    """No usable server answers at the address."""


class AuthError(UnreachableError):
    """The key is wrong, missing or revoked."""


class ProtocolError(UnreachableError):
    """The other side sent something that this version can't read."""


_SENT_BY_SERVER = (
    InputError,
    LimitError,
    TextTooLongError,
    UnknownModelError,
    ServerError,
    SetupError,
    AuthError,
    ProtocolError,
)
_BY_NAME = {kind.__name__: kind for kind in _SENT_BY_SERVER}


def unpack_error(packed: Sequence[Any]) -> UmekomiError:
    name, reason, index = packed
    return _BY_NAME.get(name, ServerError)(reason, index)
