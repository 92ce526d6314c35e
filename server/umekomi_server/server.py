"""A whole server, started from Python."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from typing import Any

from umekomi import BertClient
from umekomi_server.processes.child import Child
from umekomi_server.processes.messages import Failed, FrontSetup
from umekomi_shared.errors import SetupError


class Server:
    """It is ready when the constructor returns, and stops with the `with` block, on `close`, or with this process.

    The keywords are the flags of `umekomi-server serve`, except that `port` defaults to a free one. For several models,
    `model` is a list such as ["embed=NAME", "rank=NAME"], or `config` is a TOML file.
    """

    def __init__(self, model: Any = None, *, config: Any = None, **settings: Any) -> None:
        flags = {name: _plain(value) for name, value in {"model": model, **settings}.items() if value is not None}
        setup = FrontSetup(flags, _plain(config))
        self._child = Child("umekomi_server.serving.front")
        try:
            self._child.channel.send(setup)
            ready = self._child.channel.receive()
            if isinstance(ready, Failed):
                raise SetupError(ready.reason)
        except BaseException as error:
            self.close(signal.SIGINT)
            raise SetupError("the server died while starting") if isinstance(error, EOFError) else error from None
        self.pid: int = self._child.process.pid
        self.address: str = ready.address  # with the key, if there is one
        self.bearer_key: str | None = ready.bearer_key
        self.bert_serving_ports: tuple[int, int] | None = ready.bert_serving_ports
        self.http_url: str | None = ready.http_url

    def client(self, **options: Any) -> BertClient:
        return BertClient(self.address, **options)

    def reload(self) -> None:
        """Do what SIGHUP does, and wait for it. If it fails, raise the cause; the server then runs as it did."""
        with self.client() as client:
            count = client.status()["reload"]["count"]
            self._child.process.send_signal(signal.SIGHUP)
            while (reload := client.status()["reload"])["count"] == count:
                time.sleep(0.05)
        if reload["error"]:
            raise SetupError(reload["error"])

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


def _plain(value: Any) -> Any:
    """In the types that msgpack can send."""
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value
