"""A table's rows as they were when a job began, whatever happens to its file afterwards."""

from __future__ import annotations

import hashlib
import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from umekomi.files.rows import Row

# The digest of these groups is stored in OUT.partial.json, so a change would make interrupted jobs start over.
_GROUP_ROWS = 128


class Snapshot:
    """It is kept in a nameless temporary file in `folder`, which the system removes even if the job is killed."""

    def __init__(self, rows: Iterable[Row], folder: Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.digest, self.count, self.blank_count = hashlib.sha256(), 0, 0
        source = iter(rows)
        while group := list(itertools.islice(source, _GROUP_ROWS)):
            line = json.dumps(group).encode()
            self.digest.update(line)
            self._file.write(line + b"\n")
            self.count += len(group)
            self.blank_count += sum(not cells[0].strip() for _, cells in group)

    def __iter__(self) -> Iterator[Row]:
        position = 0  # Each iteration keeps its own, so that two may overlap.
        while True:
            self._file.seek(position)
            if not (line := self._file.readline()):
                return
            position += len(line)
            yield from json.loads(line)

    def close(self) -> None:
        self._file.close()
