"""An input file as bytes and as lines of text."""

from __future__ import annotations

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import chardet

from umekomi_shared.errors import InputError

_ENCODINGS = ["utf-8", "utf-8-sig", "cp932", "euc-jp", "iso-2022-jp", "utf-16", "utf-16-le", "utf-16-be"]
_SAMPLE_BYTES = 1 << 18


@dataclass(frozen=True)
class InputFile:
    """A file that can be opened again and again, on any file system."""

    name: str  # as messages show it; its suffix tells the format
    open_stored: Callable[[], Any]  # a binary stream, which may still be compressed
    version: Callable[[], object]  # changes whenever the file is saved

    @classmethod
    def local(cls, path: Path, name: str | None = None) -> InputFile:
        return cls(name or str(path), lambda: path.open("rb"), lambda: (path.stat().st_size, path.stat().st_mtime_ns))

    @property
    def suffix(self) -> str:
        """The suffix in lower case, once any .gz is taken off."""
        return PurePath(self.name.lower().removesuffix(".gz")).suffix

    @property
    def is_gzip(self) -> bool:
        return self.name.lower().endswith(".gz")

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        with self.open_stored() as stored:
            try:
                yield gzip.GzipFile(fileobj=stored, mode="rb") if self.is_gzip else stored
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise InputError(f"it is cut short, damaged or not gzip ({error})") from None

    def detect_encoding(self) -> str:
        with self.open() as stream:
            sample = stream.read(_SAMPLE_BYTES)
        # Text in kana alone has too few kinds of bytes for chardet to name an encoding, and is most often CP932.
        found = chardet.detect(sample, include_encodings=_ENCODINGS, no_match_encoding="cp932", compat_names=False)
        if found["encoding"] is None:
            raise InputError(
                "it is not text in UTF-8, CP932, EUC-JP, ISO-2022-JP or UTF-16; "
                "name its encoding with --encoding, or what it is with --format"
            )
        return found["encoding"]

    def lines(self, encoding: str, max_characters: int = -1) -> Generator[str, None, None]:
        """Yield each line, ending in LF. A line over `max_characters` comes in parts."""
        count = 0
        try:
            with self.open() as stream, io.TextIOWrapper(stream, codecs.lookup(encoding).name) as text:
                parts = text if max_characters < 0 else iter(lambda: text.readline(max_characters), "")
                for count, line in enumerate(parts, 1):
                    yield line.removeprefix("\ufeff") if count == 1 else line
        except LookupError:
            raise InputError(f"there is no encoding named {encoding}") from None
        except UnicodeError:
            where = f" beyond line {count}" if count else ""
            raise InputError(
                f"it can't be read as {encoding}{where}, so it is damaged, mixes two encodings, or is in another; "
                "name its encoding with --encoding"
            ) from None
