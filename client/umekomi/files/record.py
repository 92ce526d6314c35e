"""What a Parquet file of vectors says of how they were made."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from umekomi_shared.errors import InputError, ModelChangedError
from umekomi_shared.option_flags import flag_of
from umekomi_shared.options import OPTIONS, Options

HASH_COLUMN = "text_hash"
_KEY, _FORMAT = b"umekomi", 1


class Record(NamedTuple):
    model: str
    fingerprint: str
    options: Options

    @classmethod
    def from_metadata(cls, metadata: dict[bytes, bytes] | None) -> Record | None:
        """None for a file that has none, as those of 0.1.0 and of other programs."""
        if _KEY not in (metadata or {}):
            return None
        found = json.loads(metadata[_KEY])  # type: ignore[index]
        if found["format"] != _FORMAT:
            raise InputError("a newer umekomi wrote it; upgrade to read it")
        return cls(found["model"], found["fingerprint"], Options.checked(found["method"], found["options"]))

    @property
    def metadata(self) -> dict[bytes, bytes]:
        values = dataclasses.asdict(self.options)
        options = {name: value for name, value in values.items() if name in OPTIONS and value != OPTIONS[name].default}
        found = {"format": _FORMAT, "model": self.model, "fingerprint": self.fingerprint, "method": values["method"]}
        return {_KEY: json.dumps(found | {"options": options}).encode()}

    def refuse_other(self, wanted: Record, file: str, ignored: Iterable[str] = ()) -> None:
        """Raise unless this file's vectors are those that `wanted` would give."""
        if self.fingerprint != wanted.fingerprint:
            raise ModelChangedError(
                f"{file} has the vectors of {self.model} with the fingerprint {self.fingerprint}, and the server's "
                f"{wanted.model} has {wanted.fingerprint}; choose that model with --model, or encode the texts again"
            )
        ours, theirs = dataclasses.asdict(wanted.options), dataclasses.asdict(self.options)
        if different := [name for name in ours if ours[name] != theirs[name] and name not in ignored]:
            listed = "; ".join(
                f"{'the command' if name == 'method' else flag_of(name)} was {_shown(theirs[name])}, and is now "
                f"{_shown(ours[name])}"
                for name in different
            )
            raise InputError(f"{file} was made with other options ({listed}); give the same, or encode the texts again")


def text_hashes(texts: Iterable[str | list[str]]) -> np.ndarray:
    """The first 8 bytes of each text's SHA-256, as a little-endian int64. The byte FF joins a pair's two texts."""
    encoded = (
        b"\xff".join(side.encode(errors="surrogatepass") for side in ([text] if isinstance(text, str) else text))
        for text in texts
    )
    return np.frombuffer(b"".join([hashlib.sha256(data).digest()[:8] for data in encoded]), "<i8")


def _shown(value: Any) -> str:
    return "not given" if value is None else " ".join(map(str, value)) if isinstance(value, tuple) else repr(value)
