"""Who may use a server that asks for keys. It follows the key file while the server runs."""

from __future__ import annotations

import hashlib
import os

from umekomi_server.logs import log
from umekomi_server.serving.keys import KeyFile, Keys, public_key
from umekomi_shared.errors import SetupError

_READ_EVERY_SECONDS = 1


def key_id(public: bytes) -> str:
    """A connection is known by its key and not by its user's name, since a revoked name may be given a new key."""
    return hashlib.sha256(public).hexdigest()[:32]


class Users:
    def __init__(self, key_file: str) -> None:
        self._file = KeyFile(key_file)
        self._use(self._file.read_or_make())
        gateway_secret = os.urandom(32)
        self.gateway_credentials = public_key(self.keys.server) + gateway_secret
        self.gateway_id = key_id(public_key(gateway_secret))
        self.error = ""  # why the file is not being followed
        self._read_at = 0.0

    def follow_file(self, now: float) -> bool:
        """Return whether the users have changed. While the file can't be used, they stay as they were."""
        if now < self._read_at + _READ_EVERY_SECONDS:
            return False
        self._read_at, before = now, self.keys
        try:
            keys = self._file.read()
        except SetupError as error:
            self._report(f"the users stay as they were: {error}")
            return False
        if keys.server == before.server:
            self._report("")
        else:  # The socket can't take a new key, so the old ones go on working. A name can still be revoked.
            self._report(f"{self._file.path} was made anew; restart the server to take up its keys")
            keys = Keys(before.server, {name: before.users[name] for name in before.users if name in keys.users})
        if keys == before:
            return False
        self._use(keys)
        added, revoked = (
            [name for name, secret in one.users.items() if other.users.get(name) != secret]
            for one, other in ((keys, before), (before, keys))
        )
        log.info("keys revoked: %s; keys added: %s", ", ".join(revoked) or "none", ", ".join(added) or "none")
        return True

    def _report(self, error: str) -> None:
        if error and error != self.error:
            log.error("%s", error)
        self.error = error

    def _use(self, keys: Keys) -> None:
        self.keys = keys
        self.names = {key_id(public_key(secret)): name for name, secret in keys.users.items()}  # by key id
