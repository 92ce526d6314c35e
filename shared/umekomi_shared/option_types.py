"""The types that an option can have. Each type checks a value, and describes itself to argparse and OpenAPI."""

from __future__ import annotations

import argparse
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from umekomi_shared.errors import InputError


class OptionType(Protocol):
    def check(self, name: str, value: Any) -> Any:
        """Return the value in its standard form, or raise an InputError that names the option."""

    def flag(self) -> dict[str, Any]:
        """Return the keywords for argparse's `add_argument`."""

    def schema(self) -> dict[str, Any]:
        """Return the JSON Schema."""


class Boolean:
    def check(self, name: str, value: Any) -> bool:
        if not isinstance(value, (bool, np.bool_)):
            raise _wrong_value(name, value, "True or False")
        return bool(value)

    def flag(self) -> dict[str, Any]:
        return {"action": argparse.BooleanOptionalAction}

    def schema(self) -> dict[str, Any]:
        return {"type": "boolean"}


@dataclass(frozen=True)
class Number:
    kind: type  # int or float
    minimum: int
    maximum: int

    def check(self, name: str, value: Any) -> Any:
        accepted, noun = (numbers.Integral, "a whole number") if self.kind is int else (numbers.Real, "a number")
        is_number = isinstance(value, accepted) and not isinstance(value, bool)
        if not is_number or not self.minimum <= value <= self.maximum:
            raise _wrong_value(name, value, f"{noun} from {self.minimum:,} to {self.maximum:,}")
        return self.kind(value)

    def flag(self) -> dict[str, Any]:
        return {"type": self.kind, "metavar": "N" if self.kind is int else "X"}

    def schema(self) -> dict[str, Any]:
        return {"type": "integer" if self.kind is int else "number", "minimum": self.minimum, "maximum": self.maximum}


COUNT = Number(int, 1, 2**31)


@dataclass(frozen=True)
class OneOrMore:
    """One number or a list of them, which becomes a tuple."""

    item: Number
    max_items: int

    def check(self, name: str, value: Any) -> tuple[Any, ...]:
        values = value.tolist() if isinstance(value, np.ndarray) else value
        values = values if isinstance(values, (list, tuple, range)) else [values]
        if not 0 < len(values) <= self.max_items:
            raise InputError(f"{name} has {len(values)} entries; it must have 1 to {self.max_items}")
        return tuple(self.item.check(name, one) for one in values)

    def flag(self) -> dict[str, Any]:
        return self.item.flag() | {"nargs": "+"}

    def schema(self) -> dict[str, Any]:
        return {"anyOf": [self.item.schema(), {"type": "array", "items": self.item.schema()}]}


@dataclass(frozen=True)
class String:
    max_length: int

    def check(self, name: str, value: Any) -> str:
        # Encoding drops lone surrogates, which are not valid Unicode.
        if (
            not isinstance(value, str)
            or len(value) > self.max_length
            or value != value.encode(errors="ignore").decode()
        ):
            raise _wrong_value(name, value, f"valid text of at most {self.max_length:,} characters")
        return str(value)

    def flag(self) -> dict[str, Any]:
        return {}

    def schema(self) -> dict[str, Any]:
        return {"type": "string"}


class Choice:
    def __init__(self, *choices: str) -> None:
        self.choices = choices

    def check(self, name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in self.choices:
            raise _wrong_value(name, value, "one of " + ", ".join(self.choices))
        return value

    def flag(self) -> dict[str, Any]:
        return {"choices": self.choices}

    def schema(self) -> dict[str, Any]:
        return {"type": "string", "enum": list(self.choices)}


class UpperCaseChoice(Choice):
    """A choice that may be typed in any case, or under another name."""

    def __init__(self, *choices: str, aliases: Mapping[str, str]) -> None:
        super().__init__(*choices, *aliases)
        self._aliases = aliases

    def check(self, name: str, value: Any) -> str:
        chosen = super().check(name, value.upper() if isinstance(value, str) else value)
        return self._aliases.get(chosen, chosen)

    def flag(self) -> dict[str, Any]:
        return {"metavar": "NAME"}  # With `choices`, argparse would refuse lower case.


class DtypeChoice(Choice):
    """A choice of numpy type, given by its name or as the type itself."""

    def check(self, name: str, value: Any) -> str:
        return super().check(name, np.dtype(value).name if isinstance(value, (type, np.dtype)) else value)


def _wrong_value(name: str, value: Any, wanted: str) -> InputError:
    shown = ascii(value)[:60] if isinstance(value, (str, numbers.Number)) else f"a {type(value).__name__}"
    return InputError(f"{name} is {shown}; it must be {wanted}")
