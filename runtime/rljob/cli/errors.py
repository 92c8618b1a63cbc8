"""Turns however a command ends into one message, an exit code and, for the operator, an outcome."""

import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from rljob.errors import Interrupted, Superseded, UserError, WorkerLost
from rljob.redaction import RedactingFormatter, redact
from rljob_api.driver import OUTCOME_ENV, Outcome, Progress
from rljob_api.errors import ExitCode

SIGNALS = (signal.SIGINT, signal.SIGTERM)
OUTCOME_BYTES = 4096
_LEAST_MESSAGE = 500  # characters, for which the warnings give way


@dataclass
class Ending:
    """How a command ends: with a message, an exit code and an outcome. A long one sets the source of its progress."""

    progress: Callable[[], Progress] = Progress

    def exit(self, code: ExitCode, message: str = "") -> NoReturn:
        message = redact(message)
        if message:
            print(message if code == ExitCode.INTERRUPTED else f"Error: {message}", file=sys.stderr)
        if path := os.environ.get(OUTCOME_ENV):
            with suppress(OSError):
                Path(path).write_bytes(_fitted(message, self.progress()))
        sys.exit(code)


class _CurrentStderr:
    """A stream that writes to whatever `sys.stderr` is now, since the live display replaces it."""

    def write(self, text: str) -> None:
        sys.stderr.write(text)


@contextmanager
def handling_errors(streams: bool = False) -> Iterator[Ending]:
    """Sets up logging and signals for a command, reports its error once, and exits with its code.

    `streams` is for a command whose only work is its output, which a reader such as `head` may cut short.
    """
    handler = logging.StreamHandler(_CurrentStderr())
    handler.setFormatter(RedactingFormatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("rljob")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    for number in SIGNALS:
        signal.signal(number, _interrupt)
    ending = Ending()
    try:
        yield ending
    except UserError as error:
        ending.exit(ExitCode.USER_ERROR, str(error))
    except Interrupted:
        step = ending.progress().last_checkpoint
        resuming = "" if step is None else f" The same command resumes from step {step}."
        ending.exit(ExitCode.INTERRUPTED, f"Interrupted.{resuming}")
    except (WorkerLost, Superseded, OSError) as error:
        if not (streams and isinstance(error, BrokenPipeError)):
            ending.exit(ExitCode.CRASHED, str(error))
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        print(redact(traceback.format_exc()), end="", file=sys.stderr)
        ending.exit(ExitCode.CRASHED, str(error).strip().rpartition("\n")[2] or repr(error))
    ending.exit(ExitCode.DONE)


def _interrupt(number: int, frame: object) -> None:
    raise Interrupted


def _fitted(message: str, progress: Progress) -> bytes:
    progress = progress.model_copy(update={"diagnosis": None, "needs": Progress().needs})  # room is short
    while True:
        text = Outcome(message=message, progress=progress).model_dump_json().encode()
        if len(text) <= OUTCOME_BYTES or not (message or progress.warnings):
            return text
        if progress.warnings and len(message) <= _LEAST_MESSAGE:
            progress = progress.model_copy(update={"warnings": progress.warnings[:-1]})
        else:
            message = message[: len(message) * 3 // 4]
