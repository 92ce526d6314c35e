"""An output that is still being written, from which an interrupted job goes on."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from umekomi.files.writers import Batch, format_of
from umekomi_shared.errors import InputError

_SAVE_SECONDS = 1.0


class PartialOutput:
    """OUT.partial holds the rows, and OUT.partial.json how many of them are safely on disk, and for what job."""

    def __init__(self, output: Path, job: str) -> None:
        self._output, self._format = output, format_of(output)
        self._path = output.with_name(output.name + ".partial")
        self._state_path = output.with_name(output.name + ".partial.json")
        self._stream = os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666), "r+b")
        self._lock()
        self._state: dict[str, Any] = {"job": job, "rows": 0, "bytes": len(self._format.start), "shape": None}
        self.is_restarted = False
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads(self._state_path.read_bytes())
            self.is_restarted = saved["job"] != job
            if not self.is_restarted and saved["bytes"] <= self._path.stat().st_size:
                self._state = saved
        self._save()  # First, so that no other job's state is left to describe these bytes.
        self._stream.truncate(self._state["bytes"])
        self._stream.write(self._format.start)
        self._stream.seek(self._state["bytes"])

    @property
    def rows(self) -> int:
        return self._state["rows"]

    def __enter__(self) -> PartialOutput:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with self._stream:
            self._save()
        if kind is None:
            self._format.finish(self._path, self.rows, self._state["shape"]).replace(self._output)
        if kind is None or not self.rows:
            self._path.unlink(missing_ok=True)
            self._state_path.unlink()

    def write(self, batch: Batch) -> None:
        data, (*_, last) = self._format.encode(batch), batch.values()
        self._stream.write(data)
        shape = (last.dtype.str, last.shape[1:]) if isinstance(last, np.ndarray) else None
        self._state = self._state | {
            "rows": self.rows + len(last),
            "bytes": self._state["bytes"] + len(data),
            "shape": shape,
        }
        if time.monotonic() - self._saved > _SAVE_SECONDS:
            self._save()

    def _save(self) -> None:
        self._stream.flush()
        os.fsync(self._stream.fileno())
        fresh = self._state_path.with_suffix(".new")
        fresh.write_text(json.dumps(self._state))
        fresh.replace(self._state_path)
        self._saved = time.monotonic()

    def _lock(self) -> None:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._stream.close()
                raise InputError(f"another run is writing {self._output}") from None
