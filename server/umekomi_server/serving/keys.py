"""The key file, which holds the server's secret key and each user's."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import zmq
from zmq.utils import z85

from umekomi_shared.errors import SetupError

SHARED_USER = "shared"  # the user of a key that was made with no name
_USER_NAME = re.compile(r"\w[\w.@-]{0,63}")


@dataclass(frozen=True, repr=False)
class Keys:
    server: bytes
    users: dict[str, bytes]

    @classmethod
    def new(cls) -> Keys:
        return cls(os.urandom(32), {})

    def with_new_key(self, user: str) -> Keys:
        if not _USER_NAME.fullmatch(user):
            raise SetupError(f"{user[:80]!r} can't be a user's name; use up to 64 letters, digits and . _ - @")
        return Keys(self.server, self.users | {user: os.urandom(32)})

    def without(self, user: str) -> Keys:
        return Keys(self.server, {name: secret for name, secret in self.users.items() if name != user})

    def credentials(self, user: str) -> bytes:
        """What a connection string holds."""
        return public_key(self.server) + self.users[user]

    def bearer(self, user: str) -> str:
        """The key for HTTP. That may be unencrypted, so the ZeroMQ key can't be worked out from it."""
        return hashlib.sha256(b"bearer" + self.users[user]).hexdigest()[:48]


class KeyFile:
    def __init__(self, name: str) -> None:
        try:
            self.path = Path(name).expanduser().absolute()
        except RuntimeError:
            raise SetupError(f"there is no home folder to keep {name} in; set HOME, or choose a --key-file") from None

    def exists(self) -> bool:
        with self._explained_errors():
            return self.path.exists()

    def read(self) -> Keys:
        if not self.exists():
            raise SetupError(f"there is no key file {self.path}; name the server's with --key-file or --config")
        try:
            with self._explained_errors():
                if self.path.stat().st_mode & 0o077:
                    advice = "chmod 600 it, and if any may have, run `umekomi-server key --replace`"
                    raise SetupError(f"other users can read {self.path}; {advice}")
                saved = json.loads(self.path.read_bytes())
            users = {SHARED_USER: saved["client"]} if saved["format"] == 1 else saved["users"]
            keys = Keys(bytes.fromhex(saved["server"]), {name: bytes.fromhex(users[name]) for name in users})
            sizes = {len(keys.server), *map(len, keys.users.values())}
            if saved["format"] not in (1, 2) or sizes != {32} or not all(map(_USER_NAME.fullmatch, users)):
                raise ValueError
        except (ValueError, KeyError, TypeError):
            raise SetupError(f"{self.path} is not a umekomi key; `umekomi-server key --replace` makes one") from None
        return keys

    def read_or_make(self) -> Keys:
        if not self.exists():
            with self.locked():
                if not self.exists():  # Another server that shares the file may have just made it.
                    self.write(Keys.new().with_new_key(SHARED_USER))
        return self.read()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold this from reading to writing, or one change could undo another, such as a revocation."""
        with self._explained_errors():
            self.path.resolve().parent.mkdir(0o700, parents=True, exist_ok=True)
            folder = os.open(self.path.resolve().parent, os.O_RDONLY)
            try:
                fcntl.flock(folder, fcntl.LOCK_EX)
                yield
            finally:
                os.close(folder)

    def write(self, keys: Keys) -> None:
        """A reader sees the old file or the new one, whole. Call this under `locked`."""
        target, users = self.path.resolve(), {name: secret.hex() for name, secret in keys.users.items()}
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            temporary = Path(folder, "key")
            temporary.touch(0o600)
            with temporary.open("w") as file:
                json.dump({"format": 2, "server": keys.server.hex(), "users": users}, file, indent=1)
                file.flush()
                os.fsync(file.fileno())
            if (
                target.exists() and os.geteuid() == 0
            ):  # After sudo, the server's own user must still be able to read it.
                os.chown(temporary, target.stat().st_uid, target.stat().st_gid)
            temporary.replace(target)

    @contextlib.contextmanager
    def _explained_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(f"the key can't be kept at {self.path} ({error.strerror}); choose a --key-file") from None


def public_key(secret: bytes) -> bytes:
    return z85.decode(zmq.curve_public(z85.encode(secret)))
