"""Runs a command to its end, from a pool's process that has adopted orphans."""

import collections
import contextlib
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from typing import IO

from rljob.errors import UserError
from rljob.processes.lifetime import kill_children

LONGEST_LINE = 2**20  # bytes
_QUOTED_LINES = 3
_QUOTED_CHARACTERS = 500


def last_line_of(command: list[str], given: bytes, environment: Mapping[str, str]) -> bytes:
    """The last line that the command prints, cut to `LONGEST_LINE`. Raises UserError unless it exits with 0.

    `given` is its standard input. What it prints goes on to our standard error, and what it starts ends with it.
    """
    with tempfile.TemporaryFile() as stdin:  # unlike a pipe, it need not be read
        stdin.write(given)
        stdin.seek(0)
        process = subprocess.Popen(
            command, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment
        )
    with process:
        output = _Tail(process.stdout)
        errors = _Tail(process.stderr)
        code = process.wait()
        kill_children()  # which would keep the pipes open
        output.join()
        errors.join()
    if code:
        said = b" ".join(errors.lines or output.lines).decode(errors="replace").split()
        quoted = " ".join(_last_words(said))
        raise UserError(f"{_how_it_ended(code)}{quoted and ': '}{quoted}")
    return output.lines[-1] if output.lines else b""


class _Tail(threading.Thread):
    """Copies a pipe to our standard error, and keeps the beginnings of its last lines that are not blank."""

    def __init__(self, pipe: IO[bytes] | None) -> None:
        super().__init__(daemon=True)
        assert pipe
        self.lines: collections.deque[bytes] = collections.deque(maxlen=_QUOTED_LINES)
        self._pipe = pipe
        self.start()

    def run(self) -> None:
        starts_line = True
        while piece := self._pipe.readline(LONGEST_LINE):
            if starts_line and piece.strip():
                self.lines.append(piece)
            starts_line = piece.endswith(b"\n")
            with contextlib.suppress(OSError):
                sys.stderr.buffer.write(piece)


def _last_words(words: list[str]) -> list[str]:
    """As many as a message has room for. None is cut, since half a secret could not be recognised."""
    kept: list[str] = []
    room = _QUOTED_CHARACTERS
    for word in reversed(words):
        room -= len(word) + 1
        if room < 0:
            break
        kept.append(word)
    return kept[::-1]


def _how_it_ended(code: int) -> str:
    return f"it exited with code {code}" if code > 0 else f"it was ended by signal {-code} ({signal.strsignal(-code)})"
