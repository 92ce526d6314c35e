"""ZeroMQ's CURVE encryption, and the check of each client's key."""

from __future__ import annotations

from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from umekomi_server.logs import log
from umekomi_server.serving.users import Users, key_id


class Authenticator:
    """Turns CURVE on, and answers ZeroMQ's question of whether a client's key is a user's (ZAP, RFC 27)."""

    def __init__(self, router: zmq.Socket[Any], users: Users) -> None:
        self._router, self._users = router, users
        self._questions = router.context.socket(zmq.REP)
        self._questions.bind("inproc://zeromq.zap.01")
        # A client with no key, or with another server's, fails before ZeroMQ asks. Only this shows it, with no address.
        self._failures = router.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL)
        self.descriptors = [self._questions.fileno(), self._failures.fileno()]
        router.curve_server, router.curve_secretkey = True, users.keys.server

    def answer(self) -> None:
        """Call this when one of `descriptors` is readable. ZeroMQ puts the key's id on that client's every message."""
        while self._questions.poll(0):
            version, request, _domain, address, _identity, _mechanism, *credentials = self._questions.recv_multipart()
            id = key_id(b"".join(credentials))
            is_known = id in self._users.names or id == self._users.gateway_id
            if not is_known:
                log.warning("refused a key that is no user's, from %(address)s", {"address": address.decode()})
            self._questions.send_multipart([version, request, b"200" if is_known else b"400", b"", id.encode(), b""])
        while self._failures.poll(0):
            recv_monitor_message(self._failures)
            log.warning("refused a client that has no key, or another server's")

    def close(self) -> None:
        self._router.disable_monitor()
