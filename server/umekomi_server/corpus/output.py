"""The folder that a corpus job writes, on any file system."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterator

import pyarrow.fs

from umekomi_server.corpus.reading import files_under
from umekomi_shared.errors import InputError


class OutputFolder:
    def __init__(self, location: str) -> None:
        self._location = location
        self._filesystem, self._path = pyarrow.fs.FileSystem.from_uri(location)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other jobs out.

        Object stores have no locks. So a job leaves a mark first and looks for other files second, and of two jobs
        that start together, at least one sees the other's mark.
        """
        mark = f"_RUNNING-{uuid.uuid4().hex}"
        self._refuse_files_other_than(mark)
        self._write(mark, "")
        try:
            self._refuse_files_other_than(mark)
            yield
        finally:
            with contextlib.suppress(FileNotFoundError):
                self._filesystem.delete_file(f"{self._path}/{mark}")

    def mark_success(self, fingerprint: str) -> None:
        self._write("_SUCCESS", f"{fingerprint}\n")

    def remove_vectors(self) -> None:
        for file in files_under(self._location):
            if file.extension == "parquet":
                self._filesystem.delete_file(file.path)

    def _refuse_files_other_than(self, mark: str) -> None:
        others = [file for file in files_under(self._location) if file.base_name != mark]
        if any(file.base_name.startswith("_RUNNING-") for file in others):
            raise InputError(f"another job is writing {self._location}; if that job was killed, remove the folder")
        if others:
            raise InputError(f"{self._location} is not empty; remove it, or choose another output")

    def _write(self, name: str, content: str) -> None:
        try:
            self._filesystem.create_dir(self._path)
            with self._filesystem.open_output_stream(f"{self._path}/{name}") as stream:
                stream.write(content.encode())
        except OSError as error:
            raise InputError(f"{self._location} can't be written: {error}") from None
