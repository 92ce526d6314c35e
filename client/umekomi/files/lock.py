"""One run at a time for each output."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from umekomi_shared.errors import InputError


@contextlib.contextmanager
def locked(output: Path) -> Iterator[None]:
    """The lock is a hidden file beside the output. The system releases it if the process is killed."""
    path = output.with_name(f".{output.name}.lock")
    try:
        descriptor = _acquire(path)
    except (BlockingIOError, FileExistsError):
        raise InputError(f"another run is writing {output}") from None
    try:
        yield
    finally:
        if sys.platform != "win32":
            path.unlink(missing_ok=True)
        os.close(descriptor)


def _acquire(path: Path) -> int:
    if sys.platform == "win32":
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)  # removed when it is closed
    import fcntl

    while True:
        with contextlib.ExitStack() as on_failure:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            on_failure.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have removed this file since it was opened, and then it keeps nobody out.
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    on_failure.pop_all()
                    return descriptor
