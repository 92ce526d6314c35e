"""The server's key, and ZeroMQ's CURVE encryption with it."""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import zmq
from zmq.utils import z85

from umekomi_shared.errors import SetupError


@dataclass(frozen=True, repr=False)
class Key:
    """The server's own secret key, and the secret key that all its users share."""

    server: bytes
    client: bytes

    @classmethod
    def load(cls, file: str, replace: bool = False) -> Key:
        """Read the key file, and make it first if there is none."""
        try:
            path = Path(file).expanduser()
        except RuntimeError:
            raise SetupError(f"there is no home folder to keep {file} in; set HOME, or choose a --key-file") from None
        try:
            if replace or not path.exists():
                _write_new_key(path, replace)
            if path.stat().st_mode & 0o077:
                raise SetupError(f"other users can read {path}; run `umekomi-server key --replace`, or chmod 600 it")
            saved = json.loads(path.read_text())
            key = cls(bytes.fromhex(saved["server"]), bytes.fromhex(saved["client"]))
            if saved["format"] != 1 or {len(key.server), len(key.client)} != {32}:
                raise ValueError
        except OSError as error:
            raise SetupError(f"the key can't be kept at {path} ({error.strerror}); choose a --key-file") from None
        except (ValueError, KeyError, TypeError):
            raise SetupError(f"{path} is not a umekomi key; `umekomi-server key --replace` makes one") from None
        return key

    @property
    def for_clients(self) -> bytes:
        return _public(self.server) + self.client

    @property
    def bearer(self) -> str:
        """The key for HTTP. That may be unencrypted, so the ZeroMQ key can't be worked out from it."""
        return hashlib.sha256(b"bearer" + self.client).hexdigest()[:48]


class Authenticator:
    """Turns CURVE on, and answers ZeroMQ's question of whether a client's key is the right one (ZAP, RFC 27)."""

    def __init__(self, router: zmq.Socket[Any], key: Key) -> None:
        self._allowed = _public(key.client)
        self.socket = router.context.socket(zmq.REP)
        self.socket.bind("inproc://zeromq.zap.01")
        router.curve_server, router.curve_secretkey = True, key.server

    def answer(self) -> None:
        while self.socket.poll(0):
            version, request, _domain, _address, _identity, _mechanism, *credentials = self.socket.recv_multipart()
            status = b"200" if hmac.compare_digest(b"".join(credentials), self._allowed) else b"400"
            self.socket.send_multipart([version, request, status, b"", b"", b""])


def _public(secret: bytes) -> bytes:
    return z85.decode(zmq.curve_public(z85.encode(secret)))


def _write_new_key(path: Path, replace: bool) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        temporary = Path(folder, "key")
        temporary.touch(0o600)
        temporary.write_text(json.dumps({"format": 1, "server": os.urandom(32).hex(), "client": os.urandom(32).hex()}))
        if replace:
            temporary.replace(path)
        else:
            with contextlib.suppress(FileExistsError):  # Another server that shares the file has just made it.
                os.link(temporary, path)
