"""Signs of progress in a worker's process, and a look from outside at one that gives none."""

import faulthandler
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import psutil

COLLECTIVE_TIMEOUT = timedelta(days=7)
"""A rank may wait for another's download or step for as long as that moves. The driver ends those that hang."""

IO_BYTES_PER_SECOND = 2**16  # more than a log or a heartbeat makes
CHILDREN_CORES = 0.2  # more than a compiler's idle workers use
EXIT_SECONDS = 30
_DUMP_SECONDS = 1
_DUMP_SIGNAL = signal.SIGUSR2

_beats = 0


def beat() -> None:
    """Notes that a piece of work has ended, such as a micro-batch or a tensor's load. Any thread may call it."""
    global _beats
    _beats += 1


@dataclass(frozen=True)
class Pulse:
    """A process's answer to whether it moves."""

    has_moved: bool  # since the last pulse
    is_busy: bool = False
    place: str = ""  # the innermost frame of the busy thread


@dataclass(frozen=True)
class WorkerProcess:
    """Names a process to others on its node."""

    pid: int
    born: float
    stack_file: str

    def is_stopped(self) -> bool:
        with suppress(psutil.NoSuchProcess):
            return self._found().status() == psutil.STATUS_STOPPED
        return False

    def stack(self) -> str:
        """The stacks of its threads that are in our code, or else of the main one. It wakes a stopped process."""
        with suppress(psutil.NoSuchProcess, OSError):
            process = self._found()
            process.send_signal(_DUMP_SIGNAL)
            process.resume()
            time.sleep(_DUMP_SECONDS)
            threads = Path(self.stack_file).read_text(errors="replace").strip().split("\n\n")
            return "\n".join([thread for thread in threads if f"{os.sep}rljob{os.sep}" in thread] or threads[-1:])
        return ""

    def kill(self) -> None:
        """Returns once it has gone, and its accelerator's memory with it."""
        with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            process = self._found()
            process.kill()
            process.wait(EXIT_SECONDS)

    def _found(self) -> psutil.Process:
        process = psutil.Process(self.pid)
        if abs(process.create_time() - self.born) > EXIT_SECONDS:  # it follows the clock, which may be set
            raise psutil.NoSuchProcess(self.pid)
        return process


class Heartbeat:
    """Tells whether this process moves. Its own CPU time says nothing, since a rank spins while it waits for NCCL.

    It moves if it beats, if it reads or writes files, or if its busy thread is where it has not been since the last
    beat or has child processes working for it, as in a compilation. A wait or an endless loop soon does none of these.
    """

    def __init__(self) -> None:
        self._own = psutil.Process()
        # The handler needs no interpreter lock, so it also serves a process that is stuck in C.
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115
        faulthandler.register(_DUMP_SIGNAL, self._stacks)
        stack_file = f"/proc/{self._own.pid}/fd/{self._stacks.fileno()}"
        self.process = WorkerProcess(self._own.pid, self._own.create_time(), stack_file)
        self._thread: int | None = None
        self._beats = _beats
        self._seen: set[int] = set()
        self._overhead = 0  # the bytes that measuring has read
        self._usage = self._measure()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """The calling thread does work that the driver waits for."""
        beat()
        self._thread = threading.get_ident()
        try:
            yield
        finally:
            self._thread = None
            beat()

    def pulse(self) -> Pulse:
        frame = sys._current_frames().get(self._thread or 0)
        stack = [(each.f_code.co_filename, line) for each, line in traceback.walk_stack(frame)] if frame else []
        has_beaten = self._beats != _beats
        self._beats = _beats
        if has_beaten:
            self._seen.clear()
        key = hash(tuple(stack))
        is_new = bool(stack) and key not in self._seen
        self._seen.add(key)
        has_moved = has_beaten or is_new or self._is_working(is_busy=bool(stack))
        return Pulse(has_moved, bool(stack), "{}:{}".format(*stack[0]) if stack else "")

    def _is_working(self, is_busy: bool) -> bool:
        before = self._usage
        self._usage = self._measure()
        seconds, size, children_seconds = (now - then for now, then in zip(self._usage, before, strict=True))
        return size > IO_BYTES_PER_SECOND * seconds or (is_busy and children_seconds > CHILDREN_CORES * seconds)

    def _measure(self) -> tuple[float, float, float]:
        """The time, the bytes read and written, and the children's CPU time. Finding the children reads files too."""
        size = self._io_bytes()
        times = self._own.cpu_times()
        children_seconds = times.children_user + times.children_system
        for child in self._own.children(recursive=True):
            with suppress(psutil.Error):
                children_seconds += sum(child.cpu_times()[:4])
        own = size - self._overhead
        self._overhead += self._io_bytes() - size
        return time.monotonic(), own, children_seconds

    def _io_bytes(self) -> int:
        """`read_bytes` has the pages of mapped files. Not every system counts."""
        with suppress(AttributeError, OSError, psutil.Error):
            counters = self._own.io_counters()
            return counters.read_chars + counters.write_chars + counters.read_bytes
        return 0
