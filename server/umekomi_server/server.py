"""A whole server, started from Python."""

from __future__ import annotations

import dataclasses
import signal
import subprocess
from typing import Any

from umekomi import BertClient
from umekomi_server.processes.child import Child
from umekomi_server.processes.messages import Failed, FrontSetup
from umekomi_server.settings import DEFAULT_MODEL, Settings
from umekomi_shared.addresses import Address
from umekomi_shared.errors import SetupError


class Server:
    """It is ready when the constructor returns, and stops with the `with` block, on `close`, or with this process.

    The keywords are the flags of `umekomi-server serve`, except that `port` defaults to a free one.
    """

    def __init__(self, model: Any = DEFAULT_MODEL, **settings: Any) -> None:
        chosen = Settings(model, **{"port": 0, **settings})
        self._child = Child("umekomi_server.serving.front")
        try:
            self._child.channel.send(FrontSetup(dataclasses.asdict(chosen)))
            ready = self._child.channel.receive()
            if isinstance(ready, Failed):
                raise SetupError(ready.reason)
        except BaseException as error:
            self.close(signal.SIGINT)
            raise SetupError("the server died while starting") if isinstance(error, EOFError) else error from None
        self.pid: int = self._child.process.pid
        self.address: str = ready.address  # with the key, if there is one
        self.bearer_key: str | None = ready.bearer_key
        self.bert_serving_ports: tuple[int, int] | None = ready.ports.get("bert-serving")
        self.http_url: str | None = None
        if ports := ready.ports.get("http"):
            self.http_url = chosen.http_url(Address.parse(self.address).host, ports[0])

    def client(self, **options: float) -> BertClient:
        return BertClient(self.address, **options)

    def close(self, how: signal.Signals = signal.SIGTERM) -> None:
        if self._child.process.poll() is None:
            self._child.process.send_signal(how)
        try:
            self._child.process.wait(None if hasattr(self, "pid") else 2)
        except subprocess.TimeoutExpired:
            pass  # It failed to start and is still downloading, so it has no workers to wait for.
        finally:
            self._child.kill()
            self._child.process.wait()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.close(signal.SIGINT if kind else signal.SIGTERM)
