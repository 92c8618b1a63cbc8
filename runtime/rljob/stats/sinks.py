"""Feeds TensorBoard and Weights & Biases, each through a process of its own that follows a local file.

So the driver only ever appends to that file, and no failure, hang or signal handler of theirs can reach it.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from importlib.util import find_spec
from typing import IO

from rljob.errors import UserError
from rljob.processes.lifetime import Watchdog, kill_group
from rljob.stats.writers import WRITERS, TrackedRun, Writer
from rljob.storage import Folder
from rljob_api.outputs import Tracking

log = logging.getLogger(__name__)

CLOSE_SECONDS = 30  # that the end of an attempt waits for its sinks
POLL_SECONDS = 1
RETRY_SECONDS = (10, 600)  # at first and at most
COMMAND = [sys.executable, "-P", "-m", __name__]  # -P, or a run's own `wandb/` could be taken for the package


def check_sinks(tracking: Tracking) -> None:
    for name in WRITERS:
        # A mere folder of that name has no origin.
        if getattr(tracking, name) and not ((found := find_spec(name)) and found.origin):
            raise UserError(f"tracking.{name} needs a package. Install rljob's {name} extra, or remove the field.")
    if tracking.tensorboard and tracking.tensorboard.path:
        Folder(tracking.tensorboard.path)


class Sinks:
    """Those of one attempt. They get the run's history first, so they can show one unbroken run."""

    def __init__(self, tracking: Tracking, run: TrackedRun, history: list[bytes]) -> None:
        self._followers: dict[str, tuple[subprocess.Popen[bytes], threading.Thread]] = {}
        self._spool: IO[bytes] | None = None
        self._watchdog: Watchdog | None = None
        if not (names := [name for name in WRITERS if getattr(tracking, name)]):
            return
        try:
            # No name and no buffer: nothing is left after a crash, and `send` is seen at once.
            self._spool = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            head = {"run": asdict(run), "tracking": tracking.model_dump(mode="json"), "history": len(history)}
            self.send(b"".join([json.dumps(head).encode() + b"\n", *history]))
            # A driver that was killed cannot end a sink that hangs.
            self._watchdog = Watchdog(grace_seconds=4 * CLOSE_SECONDS)
            with self._watchdog.watching():
                for name in names if self._spool else ():
                    self._followers[name] = _start(name, self._spool.fileno())
        except OSError as error:
            log.warning("tracking.%s cannot start, and training goes on without: %s", " and ".join(names), error)

    def send(self, lines: bytes) -> None:
        """Lines as in `metrics.jsonl`. A step may come again, with further keys."""
        try:
            if self._spool and self._spool.write(lines) < len(lines):
                raise OSError("the disk is full")
        except OSError as error:
            log.warning("TensorBoard and W&B get no more stats in this attempt: %s", error)
            self._close_spool()

    def close(self, wait: bool = True) -> None:
        deadline = time.monotonic() + CLOSE_SECONDS
        for process, _ in self._followers.values():
            assert process.stdin
            if wait:
                process.stdin.close()
        for name, (process, relay) in self._followers.items():
            try:
                process.wait(max(0, deadline - time.monotonic()) if wait else 0)
            except subprocess.TimeoutExpired:
                if wait:
                    log.warning("tracking.%s did not finish in %d s, so it may lack stats.", name, CLOSE_SECONDS)
                kill_group(process.pid)
                process.wait()
            assert process.stdin
            process.stdin.close()
            relay.join(POLL_SECONDS)
        self._followers.clear()
        if self._watchdog:
            self._watchdog.dismiss()
        self._close_spool()

    def _close_spool(self) -> None:
        if self._spool:
            self._spool.close()
        self._spool = None


def _start(name: str, spool: int) -> tuple["subprocess.Popen[bytes]", threading.Thread]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    # In a session of its own, Ctrl-C leaves it to write the last steps.
    process = subprocess.Popen([*COMMAND, name, str(spool)], pass_fds=[spool], start_new_session=True, **pipes)  # type: ignore[call-overload]

    def relay() -> None:
        with process.stdout:
            for line in process.stdout:
                text = line.decode(errors="replace").rstrip()
                log.log(logging.INFO if text.startswith("See ") else logging.WARNING, "tracking.%s: %s", name, text)
        if (code := process.wait()) and not process.stdin.closed:
            log.warning("tracking.%s ended with code %d, and training goes on without it.", name, code)

    thread = threading.Thread(target=relay, name=name, daemon=True)
    thread.start()
    return process, thread


def follow(make_writer: Callable[[TrackedRun, Tracking], Writer], spool: int, ended: threading.Event) -> None:
    """Writes the spool's lines until the driver has ended. After a failure it starts again from the top."""
    pause = RETRY_SECONDS[0]
    while True:
        is_last_try = ended.is_set()
        try:
            return _write_all(make_writer, spool, ended)
        except Exception as error:
            again = "" if is_last_try else f" Training goes on, and this is tried again in {pause:g} s."
            print(f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}.{again}", flush=True)
            if is_last_try:
                return None
        ended.wait(pause)
        pause = min(2 * pause, RETRY_SECONDS[1])


def _write_all(make_writer: Callable[[TrackedRun, Tracking], Writer], spool: int, ended: threading.Event) -> None:
    offset = 0

    def new_lines() -> Iterable[dict]:
        nonlocal offset
        # `pread`, since the file's own position is shared with the driver.
        text = os.pread(spool, os.fstat(spool).st_size - offset, offset)
        whole = text[: text.rfind(b"\n") + 1]
        offset += len(whole)
        return map(json.loads, whole.splitlines())

    head, *lines = new_lines()
    writer = make_writer(TrackedRun(**head["run"]), Tracking.model_validate(head["tracking"]))
    try:
        writer.catch_up(lines[: head["history"]])
        writer.write(lines[head["history"] :])
        while not ended.wait(POLL_SECONDS):
            writer.write(list(new_lines()))
        writer.write(list(new_lines()))
    finally:
        writer.close()


def _main(name: str, spool: str) -> None:
    ended = threading.Event()

    def await_end_of_input() -> None:
        os.read(0, 1)
        ended.set()

    threading.Thread(target=await_end_of_input, daemon=True).start()
    follow(WRITERS[name], int(spool), ended)


if __name__ == "__main__":
    _main(*sys.argv[1:])
