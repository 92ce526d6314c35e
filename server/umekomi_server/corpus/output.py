"""The folder that a corpus job writes, on any file system.

Each file holds a run of consecutive rows, and is named after their positions in the input. So the names alone say
which rows a stopped job has left to do.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.fs
import pyarrow.parquet

from umekomi.files.record import Record
from umekomi_server.corpus.reading import POSITION_COLUMN, files_under
from umekomi_shared.errors import InputError, ModelChangedError, ServerError

_JOB, _RUNNING, _WRITING = "_JOB", "_RUNNING-", "_WRITING-"
_PART = re.compile(r"part-([0-9a-f]{16})-(\d+)\.parquet")
# A running job renews its mark. One that was killed on another machine is known by a mark that has grown old.
_RENEW_SECONDS, _STALE_SECONDS = 20, 300


class OutputFolder:
    def __init__(self, location: str) -> None:
        self._location = location
        self._filesystem, self._path = pyarrow.fs.FileSystem.from_uri(location)

    @contextlib.contextmanager
    def claimed(self, job: str) -> Iterator[None]:
        """Keep other jobs out. `job` identifies the input and the options; a stopped job's must be the same.

        Object stores have no locks. So a job leaves a mark first and looks for other files second, and of two jobs
        that start together, at least one sees the other's mark.
        """
        mark, has_ended = _RUNNING + uuid.uuid4().hex, threading.Event()

        def renew() -> None:
            while not has_ended.wait(_RENEW_SECONDS):
                with contextlib.suppress(InputError):
                    self._write(mark, _own_process())

        self._refuse_others(mark, job)
        self._write(mark, _own_process())
        (renewing := threading.Thread(target=renew, daemon=True)).start()
        try:
            self._refuse_others(mark, job)
            try:
                yield
            finally:
                if not self._has_parts():
                    self._delete(_JOB)
        finally:
            has_ended.set()
            renewing.join()
            self._delete(mark)

    def begin(self, job: str, fingerprint: str) -> np.ndarray:
        """Return the runs of rows that are done already, as their first positions and the positions after them."""
        if not (runs := self._runs()).size:
            self._write(_JOB, json.dumps({"job": job, "fingerprint": fingerprint}))
        elif (earlier := json.loads(self._read(_JOB))["fingerprint"]) != fingerprint:
            raise ModelChangedError(
                f"{self._location} has a stopped job's vectors with the fingerprint {earlier}, and this model has "
                f"{fingerprint}; use that model, or remove the folder"
            )
        return runs

    def write(self, table: Any, record: Record) -> None:
        """A file appears only when it is whole."""
        positions = table[POSITION_COLUMN].to_numpy()
        table = table.drop_columns(POSITION_COLUMN).replace_schema_metadata(record.metadata)
        bounds = [0, *(1 + np.flatnonzero(np.diff(positions) != 1)).tolist(), len(table)]
        for start, end in itertools.pairwise(bounds if len(table) else ()):
            unfinished = f"{self._path}/{_WRITING}{uuid.uuid4().hex}"
            pyarrow.parquet.write_table(table[start:end], unfinished, filesystem=self._filesystem, use_dictionary=False)
            self._filesystem.move(unfinished, f"{self._path}/part-{positions[start]:016x}-{end - start}.parquet")

    def mark_success(self, fingerprint: str) -> None:
        starts, ends = self._runs()
        if (starts[1:] < ends[:-1]).any():
            raise ServerError(f"two jobs have written some of the same rows into {self._location}; remove it")
        for name in self._names():
            if name.startswith(_WRITING):
                self._delete(name)
        self._write("_SUCCESS", f"{fingerprint}\n")
        self._delete(_JOB)

    def remove_vectors(self) -> None:
        for name in self._names():
            if _PART.fullmatch(name) or name.startswith(_WRITING):
                self._delete(name)

    def _runs(self) -> np.ndarray:
        parts = filter(None, map(_PART.fullmatch, self._names()))
        runs = sorted((int(part[1], 16), int(part[1], 16) + int(part[2])) for part in parts)
        return np.array(runs, np.int64).reshape(-1, 2).T

    def _has_parts(self) -> bool:
        return any(map(_PART.fullmatch, self._names()))

    def _names(self) -> list[str]:
        return [file.base_name for file in files_under(self._location)]

    def _refuse_others(self, mark: str, job: str) -> None:
        names = []
        for file in files_under(self._location):
            if not file.base_name.startswith(_RUNNING):
                names += [] if file.base_name.startswith(_WRITING) else [file.base_name]
            elif file.base_name != mark:
                if time.time() - file.mtime_ns / 1e9 < _STALE_SECONDS and not _has_died(self._read(file.base_name)):
                    raise InputError(
                        f"another job is writing {self._location}; if it was killed on another machine, "
                        f"try again in {_STALE_SECONDS // 60} minutes"
                    )
                self._delete(file.base_name)
        if names and (_JOB not in names or "_SUCCESS" in names):
            raise InputError(f"{self._location} is not empty; remove it, or choose another output")
        if any(map(_PART.fullmatch, names)) and json.loads(self._read(_JOB))["job"] != job:
            raise InputError(
                f"{self._location} has a stopped job whose input or options were not these; remove it to start over"
            )

    def _read(self, name: str) -> str:
        with self._filesystem.open_input_stream(f"{self._path}/{name}") as stream:
            return stream.read().decode()

    def _write(self, name: str, content: str) -> None:
        try:
            self._filesystem.create_dir(self._path)
            with self._filesystem.open_output_stream(f"{self._path}/{name}") as stream:
                stream.write(content.encode())
        except OSError as error:
            raise InputError(f"{self._location} can't be written: {error}") from None

    def _delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._filesystem.delete_file(f"{self._path}/{name}")


def _own_process() -> str:
    return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')} {os.getpid()}"


def _has_died(process: str) -> bool:
    """That can be told only of a process on this machine, and in this container."""
    machine, _, pid = process.rpartition(" ")
    return machine == _own_process().rpartition(" ")[0] and not Path("/proc", pid).exists()
