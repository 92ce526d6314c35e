"""Making text safe to send to Juman++, and reading its answers."""

from __future__ import annotations

import functools
import itertools
import re
import warnings
from typing import Any

from umekomi_server.text.lines import cut_lines
from umekomi_server.text.normalize import BLANK
from umekomi_shared.errors import SetupError
from umekomi_shared.results import Morpheme

END = b"\nEOS\n"
_LONGEST_LINE = 1000  # characters; it refuses a line over 4,096 bytes
_LONGEST_RUN = 64
# Juman++ needs gigabytes for a long run of one script. These cover its own classes: kana, kanji, letters, numbers.
_SCRIPTS = (
    "\u3040-\u30ff〜～∼ｦ-ﾟ",
    "\u4e00-\u9fff々〇○",
    "@-\\[`-{\xbf-\u0100\u0370-\u04ff＠-［｀-｛",
    "0-9０-９○〇零一二三四五六七八九十百千万億兆数何幾,，.．・·/／:：分のぶん",
)
_LONG_RUN = re.compile("|".join(f"[{script}]{{{_LONGEST_RUN}}}(?=[{script}])" for script in _SCRIPTS))
# Juman++ takes these for comments or markers, or changes them. Each is swapped for one harmless character.
_RISKY = re.compile(f'{BLANK.pattern}|[#@"<>\\\\]')
_SAFE = {"#": "＃", "@": "＠", '"': "”", "<": "＜", ">": "＞", "\\": "＼"}
_SURFACE = re.compile(rb"\n([^@ \n][^ \n]*)")  # Lines that begin with @ are other readings.


class OutOfSyncError(Exception):
    """An answer is not the analysis of the line that was sent."""


def safe_lines(text: str) -> list[str]:
    """The text as lines that are short enough, have no long run, and are not empty."""
    if len(text) <= _LONGEST_RUN:
        return [text] if text else []
    lines = []
    for line in cut_lines(text, _LONGEST_LINE):
        cuts = [0, *(run.end() for run in _LONG_RUN.finditer(line)), len(line)]
        lines += [line[start:end] for start, end in itertools.pairwise(cuts) if start < end]
    return lines


def escaped(line: str) -> str:
    return _RISKY.sub(_swapped, line)


def read_words(answer: bytes, sent: str, line: str) -> list[str]:
    """Return the words of `line`, which was escaped and sent as `sent`. White space is never a word."""
    spaced = b" ".join(_SURFACE.findall(b"\n" + answer)).decode(errors="replace")
    if sent == line and spaced.replace(" ", "") == sent:
        return spaced.split()
    return [word for words in _unescaped(spaced.split(" "), sent, line) for word in words]


def read_morphemes(answer: bytes, sent: str, line: str) -> list[Morpheme]:
    """Return a morpheme for each of the words that `read_words` gives."""
    # pyknp takes a line that begins with white space for a blank one, so it gets one morpheme's line at a time.
    rows = [row for row in answer.decode(errors="replace").split("\n") if not row.startswith("@")]
    morphemes = []
    for row, words in zip(rows, _unescaped([row.partition(" ")[0] for row in rows], sent, line)):
        if words:
            try:
                (parsed,) = parser()(row).mrph_list()
            except ValueError:
                raise OutOfSyncError from None
            morphemes += [Morpheme(word, parsed.yomi, parsed.genkei, parsed.hinsi, parsed.bunrui) for word in words]
    return morphemes


def _unescaped(surfaces: list[str], sent: str, line: str) -> list[list[str]]:
    """Undo the escaping in each surface form, and split it at any white space inside it."""
    if "".join(surfaces) != sent:
        raise OutOfSyncError
    shown = BLANK.sub(" ", line)
    ends = itertools.accumulate(map(len, surfaces), initial=0)
    return [shown[start:end].split() for start, end in itertools.pairwise(ends)]


def _swapped(match: re.Match[str]) -> str:
    return _SAFE.get(match[0], "\u3000")


@functools.cache
def parser() -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "pkg_resources is deprecated")
        warnings.filterwarnings("ignore", "invalid escape sequence")  # pyknp causes this when it is first compiled.
        try:
            from pyknp import MList
        except ImportError as error:
            raise SetupError(f"pyknp can't be imported ({error}); pip install pyknp 'setuptools<81'") from None
    return MList
