"""Starting a child process. A child is a module with a function `run(channel)`, which this module calls."""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import socket
import subprocess
import sys
import threading

from umekomi_server.logs import log, log_fault, logging_arguments, start_logging
from umekomi_server.processes.channel import Channel
from umekomi_server.processes.messages import Failed
from umekomi_shared.errors import UmekomiError


class Child:
    """It has a process group of its own. So Ctrl-C reaches only its parent, and `kill` also ends its own children."""

    def __init__(self, module: str, environment: dict[str, str] | None = None) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, module, str(theirs.fileno()), *logging_arguments()],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env={"PYTHONSAFEPATH": "1", **(environment or {}), **os.environ},
            )
        self.channel = Channel(ours)

    def kill(self) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        assert self.process.stdin
        self.process.stdin.close()
        self.channel.socket.close()


def _die_with_parent() -> None:
    os.read(0, 1)  # The parent never writes to this pipe, so the read returns only when the parent is gone.
    os.killpg(0, signal.SIGKILL)


def _main(module: str, descriptor: str, log_level: str, log_format: str) -> None:
    # A service manager may signal every process at once. The parent decides when each one stops.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    start_logging(log_level, log_format)
    channel = Channel(socket.socket(fileno=int(descriptor)))
    channel.socket.set_inheritable(False)
    try:
        importlib.import_module(module).run(channel)
    except (EOFError, ConnectionError):
        pass
    except UmekomiError as error:
        channel.send(Failed(str(error)))
    except Exception as error:
        if channel.has_sent_ready:
            log_fault(module, error)
        else:
            log.exception("%s could not start", module)
            channel.send(Failed(f"{type(error).__name__}: {error}"))
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _main(*sys.argv[1:])
