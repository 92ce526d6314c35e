"""Juman++, as one long-lived child process that is sent many lines at a time."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import resource
import select
import shlex
import subprocess
import sys
import time
from collections.abc import Callable

from umekomi_server.text.segmenters import jumanpp_format
from umekomi_server.text.segmenters.jumanpp_format import END, OutOfSyncError
from umekomi_shared.errors import ServerError, SetupError
from umekomi_shared.results import Morpheme

_MAX_MEMORY_BYTES = 4 << 30
_MAX_ANSWER_BYTES = 16 << 20
_TRIES = 3
_ADVICE = (
    "install Juman++ 2 (https://github.com/ku-nlp/jumanpp), or name its command with --jumanpp. "
    "Failing that, --segmenter mecab-juman gives similar words, and so slightly different vectors"
)


class Jumanpp:
    def __init__(self, command: str, timeout: float) -> None:
        self._command, self._timeout = shlex.split(command), timeout
        self._child: subprocess.Popen[bytes] | None = None
        self.restarts = 0
        self._check_program()
        jumanpp_format.parser()  # A broken install of pyknp should stop the start, and not fail a request later.

    def words(self, texts: list[str]) -> list[list[str]]:
        return self._analyze(texts, jumanpp_format.read_words)

    def morphemes(self, texts: list[str]) -> list[list[Morpheme]]:
        return self._analyze(texts, jumanpp_format.read_morphemes)

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            with child:
                child.kill()

    def _analyze[T](self, texts: list[str], read: Callable[[bytes, str, str], list[T]]) -> list[list[T]]:
        lines = [(index, line) for index, text in enumerate(texts) for line in jumanpp_format.safe_lines(text)]
        results: list[list[T]] = [[] for _ in texts]
        done = failures = 0
        while done < len(lines):
            waiting = lines[done:]
            sent = [jumanpp_format.escaped(line) for _, line in waiting]
            with contextlib.suppress(OutOfSyncError):
                for (index, line), as_sent, answer in zip(waiting, sent, self._exchange(sent)):
                    results[index] += read(answer, as_sent, line)
                    done, failures = done + 1, 0
            if done < len(lines):
                self.close()
                self.restarts, failures = self.restarts + 1, failures + 1
                if failures == _TRIES:
                    raise ServerError(f"made Juman++ fail {_TRIES} times", lines[done][0])
        return results

    def _exchange(self, lines: list[str]) -> list[bytes]:
        """Send the lines, and return their answers. There are fewer answers if the child dies or stalls."""
        child = self._child or self._start()
        assert child.stdin and child.stdout
        child_input, child_output = child.stdin.fileno(), child.stdout.fileno()
        unsent = memoryview("\n".join([*lines, ""]).encode())
        answers: list[bytes] = []
        rest = b""
        # `self._child` is unset until every answer is read, so an interruption can't leave stale answers behind.
        self._child = None
        try:
            poll = select.poll()
            poll.register(child_output, select.POLLIN)
            poll.register(child_input, select.POLLOUT)
            began = time.monotonic()
            deadline = began + self._timeout
            while len(answers) < len(lines) and len(rest) < _MAX_ANSWER_BYTES:
                ready = dict(poll.poll(max(0.0, deadline - time.monotonic()) * 1000))
                if child_input in ready:
                    unsent = unsent[os.write(child_input, unsent) :]
                    if not unsent:
                        poll.unregister(child_input)
                elif data := ready and os.read(child_output, 1 << 18):
                    *whole, rest = (rest + data).split(END)
                    if whole:
                        answers += whole
                        deadline = time.monotonic() + self._timeout
                    # Juman++ flushes after each line, and waking up for each would slow it by a tenth. So sleep through
                    # most of the time that the remaining lines should take.
                    seconds_left = (
                        (time.monotonic() - began) * (len(lines) / len(answers) - 1) if len(answers) > 3 else 0
                    )
                    if seconds_left > 0.0004 and not unsent:
                        time.sleep(min(0.7 * seconds_left, 0.01))
                else:
                    break
        except BrokenPipeError:
            pass
        finally:
            self._child = child
            if len(answers) != len(lines) or rest:
                self.close()
        return answers

    def _start(self) -> subprocess.Popen[bytes]:
        # Its stderr quotes users' text, so it goes nowhere.
        child = subprocess.Popen(
            self._command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        assert child.stdin and child.stdout
        os.set_blocking(child.stdin.fileno(), False)
        if sys.platform == "linux":
            with contextlib.suppress(OSError, ValueError):  # It has died already, or the system's limits are lower.
                resource.prlimit(child.pid, resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
                fcntl.fcntl(child.stdout, fcntl.F_SETPIPE_SZ, 1 << 18)
        return child

    def _check_program(self) -> None:
        version = self._run_once(["-v"], "")
        if re.search(rb"(?i)juman\+\+\D{0,12}1\.\d", version.stdout + version.stderr):
            raise SetupError(
                f"{self._command[0]} is Juman++ 1, which cuts otherwise and is 300 times slower; {_ADVICE}"
            )
        sentence = "吾輩は猫である。"
        run = self._run_once([], f"# 17\n{sentence}\n")
        with contextlib.suppress(OutOfSyncError):
            answer = run.stdout.removeprefix(b"# 17\n").removesuffix(END)
            if run.stdout.startswith(b"# 17\n") and len(jumanpp_format.read_words(answer, sentence, sentence)) > 1:
                return
        complaint = run.stderr.decode(errors="replace").strip()[:200]
        raise SetupError(
            f"{self._command[0]} did not analyse a test sentence as Juman++ 2 does "
            f"({complaint or 'no message'}); {_ADVICE}"
        )

    def _run_once(self, flags: list[str], text: str) -> subprocess.CompletedProcess[bytes]:
        try:
            return subprocess.run([*self._command, *flags], input=text.encode(), capture_output=True, timeout=60)
        except (OSError, IndexError, subprocess.TimeoutExpired) as error:
            raise SetupError(f"this model needs Juman++, which can't be run ({error}); {_ADVICE}") from None
