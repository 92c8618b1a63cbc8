"""Keeps what `rljob run` prints, and its report, in the run folder, where they outlive the terminal and the pods."""

import logging
import os
import re
import socket
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, cast

from rljob.errors import Interrupted, Superseded
from rljob.redaction import redact, remember_secrets
from rljob_api.transfer import LOGS, POD_NAME_ENV, REPORT, log_name

if TYPE_CHECKING:
    from rljob.driver.run_folder import RunFolder
    from rljob.storage import Folder

log = logging.getLogger(__name__)

APPEND_SECONDS = 1.0
UPLOAD_SECONDS = 5.0
PART_BYTES = 2**18  # an object store cannot append, so each upload repeats the last part
LAST_WRITE_SECONDS = 20.0
REPORT_SECONDS = 30.0
_MOST_WRITES = 200_000  # that wait in memory for a folder, or for the end of its outage
_MOST_BYTES = 2**24
_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class _Tee:
    """A stream that also puts its text on a queue. That takes no lock, so signal handlers and forks may print."""

    def __init__(self, stream: TextIO, writes: deque[tuple[int, str]]) -> None:
        self.stream = stream
        self._writes = writes

    def write(self, text: str) -> int:
        count = self.stream.write(text)
        self._writes.append((id(self), text))
        return count

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


class Transcript:
    """All that this process prints, with the lines that Ray forwards. It stays in memory until it is given a folder."""

    def __init__(self) -> None:
        self._started = datetime.now(UTC)
        self._writes: deque[tuple[int, str]] = deque(maxlen=_MOST_WRITES)
        self._open_lines: defaultdict[int, str] = defaultdict(str)
        self._unsaved = b""
        self._part = 1
        self._saved_of_part = b""
        self._writer: threading.Thread | None = None
        self._ended = threading.Event()

    @contextmanager
    def copying(self) -> Iterator[None]:
        """Copies the present `sys.stdout` and `sys.stderr`. Enter it again inside whatever replaces those."""
        with redirect_stdout(self._tee(sys.stdout)), redirect_stderr(self._tee(sys.stderr)):
            yield

    def keep_in(self, folder: "Folder") -> None:
        if self._writer is None:
            # Users' code may print a key that came from `envFrom` or the shell, of which the spec knows nothing.
            remember_secrets({"args": {name: value.strip() for name, value in os.environ.items() if name != "PWD"}})
            self._writer = threading.Thread(target=self._keep_writing, args=[folder / LOGS], name="log", daemon=True)
            self._writer.start()

    def close(self) -> None:
        self._ended.set()
        if self._writer:
            self._writer.join(LAST_WRITE_SECONDS)

    def _tee(self, stream: TextIO) -> TextIO:
        return stream if isinstance(stream, _Tee) else cast(TextIO, _Tee(stream, self._writes))

    def _keep_writing(self, folder: "Folder") -> None:
        while True:
            is_last = self._ended.is_set()
            self._unsaved = (self._unsaved + self._take_lines(is_last))[-_MOST_BYTES:]
            if self._unsaved:
                with suppress(OSError):  # it catches up later, and the checkpoints tell of an outage
                    self._save(folder)
            if is_last:
                return
            self._ended.wait(APPEND_SECONDS if folder.is_local else UPLOAD_SECONDS)

    def _take_lines(self, is_last: bool) -> bytes:
        """Only whole lines can be redacted. Of a progress bar, which returns to its line's start, the end is kept."""
        lines = []
        for _ in range(len(self._writes)):
            stream, text = self._writes.popleft()
            *whole, rest = (self._open_lines[stream] + text).split("\n")
            lines += whole
            self._open_lines[stream] = rest[max(rest.rfind("\r", 0, -1), 0) :]
        if is_last:
            lines += filter(None, self._open_lines.values())
        text = "".join(line.rstrip("\r").rpartition("\r")[2] + "\n" for line in lines)
        return redact(_TERMINAL_CODE.sub("", text)).encode(errors="backslashreplace")

    def _save(self, folder: "Folder") -> None:
        name = log_name(self._started, os.environ.get(POD_NAME_ENV) or socket.gethostname(), self._part)
        if folder.is_local:
            Path(folder.path).mkdir(parents=True, exist_ok=True)
            with open(Path(folder.path, name), "ab", buffering=0) as file:
                while self._unsaved:
                    self._unsaved = self._unsaved[file.write(self._unsaved) :]
            return
        folder.write(name, self._saved_of_part + self._unsaved)
        self._saved_of_part += self._unsaved
        self._unsaved = b""
        if len(self._saved_of_part) >= PART_BYTES:
            self._part += 1
            self._saved_of_part = b""


transcript = Transcript()
"""There is one for the process, as there is one `sys.stderr`."""


@contextmanager
def transcribing() -> Iterator[None]:
    """Surrounds the whole command, so that the log has its first line and its error."""
    global transcript
    transcript = Transcript()
    try:
        with transcript.copying():
            yield
    finally:
        with suppress(Interrupted):
            transcript.close()


def uncopied(stream: TextIO) -> TextIO:
    """Where to draw the live display, which is no part of the log."""
    return stream.stream if isinstance(stream, _Tee) else stream


@contextmanager
def copying_live_output() -> Iterator[None]:
    """For inside the live display, which takes over the streams on a terminal."""
    with transcript.copying():
        yield


def keep_log_if_own(run: "RunFolder") -> None:
    """Keeps the log even if the preflight fails, but only in a folder that already holds this RLJob's run."""
    if run.job and run.record and run.record.get("job") == run.job:
        transcript.keep_in(run.root)


@contextmanager
def keeping_log_and_report(run: "RunFolder") -> Iterator[None]:
    """For the time in which this driver holds the folder's lease. The report is written however that time ends."""
    transcript.keep_in(run.root)
    try:
        yield
    finally:
        if run.attempt:
            # Signals are ignored by now, and the storage that has ended the run may never answer.
            writer = threading.Thread(target=_write_report, args=[run], name="report", daemon=True)
            writer.start()
            writer.join(REPORT_SECONDS)
            if writer.is_alive():
                _warn_of_report(run, f"it takes over {REPORT_SECONDS:.0f} s")


def _write_report(run: "RunFolder") -> None:
    from rljob.report.page import page_of

    try:
        page = page_of([run.root.url])
        run.fence()
        run.root.write(REPORT, page)
    except Superseded:
        pass  # the report is the later attempt's to write
    except Exception as error:  # it must not hide how the run ended
        _warn_of_report(run, error)


def _warn_of_report(run: "RunFolder", cause: object) -> None:
    log.warning("Could not write %s/%s (%s). `rljob report` makes one.", run.root, REPORT, cause)
