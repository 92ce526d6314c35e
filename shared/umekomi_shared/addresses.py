"""Connection strings: `host:port`, or `KEY@host:port` for a server that asks for a key."""

from __future__ import annotations

import base64
import ipaddress
import os
import re
from dataclasses import dataclass, field

from umekomi_shared.errors import InputError

DEFAULT_PORT = 5550
_FORM = re.compile(r"(?:tcp://)?(?:(?P<key>[^@]*)@)?(?P<host>\[[0-9a-fA-F:.]+\]|[\w.-]+)(?::(?P<port>[0-9]{1,5}))?")

# If the @ is left out, the key would be taken for a host name: sent to DNS, and quoted in error messages.
_KEY_AS_HOST = re.compile(r"[^\W_]{40}")
_PART_OF_A_KEY = re.compile(r"[^\W_]{12,}")


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    key: bytes = field(default=b"", repr=False)  # the server's public key, then the client's secret key

    @classmethod
    def parse(cls, text: str | None = None) -> Address:
        text = text or os.environ.get("UMEKOMI_SERVER") or "localhost"
        match = _FORM.fullmatch(text.strip())
        if not match or not 0 < int(match["port"] or DEFAULT_PORT) < 65536 or _KEY_AS_HOST.search(match["host"]):
            shown = _PART_OF_A_KEY.sub("…", text.rpartition("@")[2])
            hint = "" if text.isascii() else ", in half-width characters"
            raise InputError(f"{shown!r} is not an address; write host:port, or KEY@host:port{hint}")
        key = match["key"]
        if key is not None and not re.fullmatch(r"[A-Z2-7]{103}", key):
            raise InputError("the key before the @ is cut short or mistyped; copy it again from `umekomi-server key`")
        secret = base64.b32decode(key + "=") if key else b""
        return cls(match["host"].strip("[]"), int(match["port"] or DEFAULT_PORT), secret)

    def __str__(self) -> str:
        """The address without its key, for messages."""
        return f"[{self.host}]:{self.port}" if self.is_ipv6 else f"{self.host}:{self.port}"

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    @property
    def connection_string(self) -> str:
        # Base 32 has no character that a shell or an option parser would take for its own.
        return f"{base64.b32encode(self.key).decode().rstrip('=')}@{self}" if self.key else str(self)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
