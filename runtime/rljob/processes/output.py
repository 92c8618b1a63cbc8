"""Passes what other processes print on to this one's standard error, without secrets."""

import contextlib
import os
import string
import threading

from rljob.redaction import redact

_LONGEST_LINE = 65_536  # characters; a longer one is passed on in pieces
_WORD_CHARACTERS = string.ascii_letters + string.digits + "-_"


class RedactedOutput:
    """A pipe. Give `descriptor` to processes as their output."""

    def __init__(self) -> None:
        reading, self.descriptor = os.pipe()
        self._thread = threading.Thread(target=_pass_on, args=(reading,), daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Returns when all is passed on. Call it once the processes have ended."""
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1
        self._thread.join(timeout=2)  # a process that could not be killed may hold the pipe open


def _pass_on(descriptor: int) -> None:
    unfinished = ""  # a piece's last word, which may be the first half of a secret
    with open(descriptor, encoding="utf-8", errors="replace") as pipe:
        while piece := pipe.readline(_LONGEST_LINE):
            text = unfinished + piece
            whole = text.rstrip(_WORD_CHARACTERS) or text
            unfinished = text[len(whole) :]
            _write(whole)
    _write(unfinished)


def _write(text: str) -> None:
    with contextlib.suppress(OSError), open(2, "wb", closefd=False) as errors:  # the pipe must be drained in any case
        errors.write(redact(text).encode())
