"""An output that is still being written, from which an interrupted job goes on."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from umekomi.files.lock import locked
from umekomi.files.writers import Columns, Writer
from umekomi_shared.errors import InputError

_SAVE_SECONDS = 1.0


def check_writable(output: Path, overwrite: bool) -> None:
    if not output.parent.is_dir():
        raise InputError(f"there is no folder {output.parent}")
    if output.is_dir():
        raise InputError(f"{output} is a folder")
    if output.exists() and not overwrite:
        raise InputError(f"{output} exists; pass --overwrite to replace it")


@contextlib.contextmanager
def writing(
    output: Path, writer: Writer, job: str, overwrite: bool, can_resume: bool = True
) -> Iterator[PartialOutput]:
    """The output appears, whole, when the block ends well. Until then no other run can touch any of its files."""
    with locked(output):
        check_writable(output, overwrite)  # Another run may have finished while this one read its input.
        partial = PartialOutput(output, writer, job)
        try:
            with contextlib.closing(partial):
                yield partial
        except BaseException:
            if not (can_resume and partial.rows):
                partial.remove()
            raise
        partial.publish(overwrite)


class PartialOutput:
    """OUT.partial holds the rows, and OUT.partial.json how many of them are safely on disk, and for what job."""

    def __init__(self, output: Path, writer: Writer, job: str) -> None:
        self._output, self._writer = output, writer
        self._path = output.with_name(output.name + ".partial")
        self._state_path = output.with_name(output.name + ".partial.json")
        self._stream = os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666), "r+b")
        self._state: dict[str, Any] = {"job": job, "rows": 0, "bytes": len(self._writer.start), "shape": None}
        self.is_restarted = False
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads(self._state_path.read_bytes())
            self.is_restarted = saved["job"] != job
            if not self.is_restarted and saved["bytes"] <= self._path.stat().st_size:
                self._state = saved
        self._save()  # This comes first, so that a crash can't leave an earlier job's state beside the new rows.
        self._stream.truncate(self._state["bytes"])
        self._stream.write(self._writer.start)
        self._stream.seek(self._state["bytes"])

    @property
    def rows(self) -> int:
        return self._state["rows"]

    def close(self) -> None:
        with self._stream:
            self._save()

    def publish(self, overwrite: bool) -> None:
        whole = self._path.with_name(self._path.name + ".whole")
        try:
            finished = self._writer.finish(self._path, whole, self.rows, self._state["shape"])
            if self._output.exists() and not overwrite:  # Other programs know nothing of the lock.
                raise InputError(
                    f"{self._output} appeared during the job; move it away or pass --overwrite, "
                    "and the same command will finish with the rows that it has"
                )
            finished.replace(self._output)
        finally:
            whole.unlink(missing_ok=True)
        self.remove()

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
        self._state_path.unlink()

    def write(self, columns: Columns) -> None:
        data, (*_, last) = self._writer.encode(columns, not self.rows), columns.values()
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
