"""Feeds TensorBoard and Weights & Biases from one follower: a process that reads a spool, with a thread for each sink.

So the driver only ever appends to that file, and no failure, hang or signal handler of theirs can reach it.
"""

import io
import json
import logging
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

from rljob.errors import UserError
from rljob.processes.lifetime import Watchdog, kill_group
from rljob.redaction import public_spec
from rljob.storage import Folder
from rljob_api.outputs import Tracking

log = logging.getLogger(__name__)

Line = dict[str, Any]

UPLOAD_SECONDS = 30  # between two writes of a file that cannot be appended to
UPLOAD_BYTES = 2**20  # beyond which further events go to a further file
CLOSE_SECONDS = 30  # that the end of an attempt waits for its sinks
POLL_SECONDS = 1
RETRY_SECONDS = (10, 600)  # at first and at most
COMMAND = [sys.executable, "-P", "-m", __name__]  # -P, or a run's own `wandb/` could be taken for the package
_RUN_LINK = "tracking.wandb: See"
_CONFIG_SECTIONS = (
    "model data rewards algorithm reference critic teacher rollout training evaluation producers consumers"
)
# Free-form fields, in which users put keys and passwords, and bulky ones.
_NOT_CONFIG = {"args", "engineArgs", "chatTemplateArgs", "podTemplate", "agent", "rows", "chatTemplate"}


@dataclass(frozen=True)
class TrackedRun:
    """A run as the sinks know it."""

    id: str  # the same in every attempt
    job: str
    folder: str
    config: dict[str, Any]


def public_config(spec: dict[str, Any]) -> dict[str, Any]:
    """The settings that runs are compared by, with nothing that may hold a secret."""

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: cleaned(each) for name, each in value.items() if name not in _NOT_CONFIG and each is not None}
        if isinstance(value, list):
            return [cleaned(each) for each in value]
        return value

    spec = public_spec(spec)
    config = {name: cleaned(spec[name]) for name in _CONFIG_SECTIONS.split() if spec.get(name)}
    return config | {"agent": {name: spec.get("agent", {}).get(name) for name in ("maxTurns", "timeoutSeconds")}}


def _null_as_nan(line: Line) -> Line:
    return {key: math.nan if value is None else value for key, value in line.items()}


class TensorboardWriter:
    """Writes event files. It replaces the run's earlier ones, so that the steps which a resume repeats appear once."""

    def __init__(self, run: TrackedRun, tracking: Tracking) -> None:
        assert tracking.tensorboard
        self._folder = Folder(tracking.tensorboard.path or f"{run.folder}/tensorboard")
        self._suffix = f".rljob-{run.id}"
        self._uploaded = -math.inf
        self._next_file()

    def catch_up(self, history: list[Line]) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog

        for name in self._folder.names():
            if name.endswith(self._suffix):
                self._folder.remove(name)
        self._add(step=0, session_log=SessionLog(status=SessionLog.START))  # an open TensorBoard forgets the old ones
        moment = time.time() - sum(line.get("time/step") or 0 for line in history)
        for line in history:
            moment += line.get("time/step") or 0
            self._add_line(line, moment)

    def write(self, lines: list[Line]) -> None:
        for line in lines:
            self._add_line(line, time.time())
        if self._folder.is_local or time.monotonic() - self._uploaded > UPLOAD_SECONDS:
            self._store()

    def close(self) -> None:
        self._store()

    def _next_file(self) -> None:
        self._name = f"events.out.tfevents.{time.time():.6f}{self._suffix}"
        self._events = io.BytesIO()
        self._add(file_version="brain.Event:2")

    def _add_line(self, line: Line, moment: float) -> None:
        values = [{"tag": key, "simple_value": value} for key, value in _null_as_nan(line).items() if key != "step"]
        self._add(moment, step=line["step"], summary={"value": values})

    def _add(self, moment: float | None = None, **fields: Any) -> None:
        # Not TensorBoard's own file writer, which knows few of fsspec's stores and imports TensorFlow if it can.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        RecordWriter(self._events).write(Event(wall_time=moment or time.time(), **fields).SerializeToString())
        self._has_news = True

    def _store(self) -> None:
        if not self._has_news:
            return
        if self._folder.is_local:
            os.makedirs(self._folder.path, exist_ok=True)
            with Path(self._folder.path, self._name).open("ab") as file:
                file.write(self._events.getvalue())
            self._events = io.BytesIO()
        else:
            self._folder.write(self._name, self._events.getvalue())
            self._uploaded = time.monotonic()
            if self._events.tell() > UPLOAD_BYTES:
                self._next_file()
        self._has_news = False


class WandbWriter:
    """Writes a W&B run. Charts use our `step`, since W&B's own only ever rises and would drop a late evaluation."""

    def __init__(self, run: TrackedRun, tracking: Tracking) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        assert tracking.wandb
        settings = tracking.wandb
        self._id = run.id
        mode: Any = "offline" if settings.mode == "offline" else os.environ.get("WANDB_MODE") or "online"
        self._copies = Folder(run.folder) / "wandb" if mode in ("offline", "dryrun") else None
        self._uploaded = time.monotonic()
        self._scratch = tempfile.TemporaryDirectory(prefix="rljob-wandb-", ignore_cleanup_errors=True)
        for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR"):  # a pod's home may be read-only
            os.environ[name] = self._scratch.name
        self._run = wandb.init(
            id=run.id,
            resume=None if self._copies else "allow",
            project=settings.project,
            entity=settings.entity,
            name=settings.name or run.job,
            group=settings.group,
            tags=settings.tags,
            mode=mode,
            dir=self._scratch.name,
            # What W&B would gather itself describes only this process, and in part comes from a metadata service.
            settings=wandb.Settings(
                console="off",
                silent=True,
                disable_git=True,
                save_code=False,
                x_save_requirements=False,
                x_disable_meta=True,
                x_disable_stats=True,
                x_disable_machine_info=True,
                x_stats_coreweave_metadata_base_url="http://127.0.0.1:9",
            ),
        )
        self._run.config.update(run.config, allow_val_change=True)
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")
        if mode == "online":
            _tell(f"{_RUN_LINK} {self._run.url}")

    def catch_up(self, history: list[Line]) -> None:
        """Offline, each attempt writes the whole run anew. Online, it adds what the server lacks."""
        known = -1 if self._copies or not self._run.resumed else self._run.summary.get("step", -1)
        self.write([line for line in history if line["step"] > known])

    def write(self, lines: list[Line]) -> None:
        for line in lines:
            if len(line) > 1:
                self._run.log(_null_as_nan(line))
        if lines and time.monotonic() - self._uploaded > 10 * UPLOAD_SECONDS:
            self._copy()

    def close(self) -> None:
        with self._scratch:
            self._run.finish()
            self._copy()

    def _copy(self) -> None:
        self._uploaded = time.monotonic()
        if self._copies:
            self._copies.write(f"run-{self._id}.wandb", Path(self._run.settings.sync_file).read_bytes())


# Each gets `catch_up` with the steps before this attempt, then `write` about once a second even with no lines.
WRITERS: dict[str, type[TensorboardWriter | WandbWriter]] = {"tensorboard": TensorboardWriter, "wandb": WandbWriter}


def _names(tracking: Tracking) -> list[str]:
    return [name for name in WRITERS if getattr(tracking, name)]


def check_sinks(tracking: Tracking) -> None:
    """Raises UserError if a sink lacks its package or cannot open its folder."""
    for name in _names(tracking):
        found = find_spec(name)
        if not (found and found.origin):  # a mere folder of that name has no origin
            raise UserError(f"tracking.{name} needs a package. Install rljob's {name} extra, or remove the field.")
    if tracking.tensorboard and tracking.tensorboard.path:
        Folder(tracking.tensorboard.path)


class Sinks:
    """One attempt's spool and follower. The sinks get the run's history first, so they can show one unbroken run."""

    def __init__(self, tracking: Tracking, run: TrackedRun, history: list[bytes]) -> None:
        names = _names(tracking)
        self._label = " or ".join(f"tracking.{name}" for name in names)
        self._spool: IO[bytes] | None = None
        self._follower: subprocess.Popen[bytes] | None = None
        if not names:
            return
        try:
            # No name and no buffer: nothing is left after a crash, and `send` is seen at once.
            self._spool = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            head = {"run": asdict(run), "tracking": tracking.model_dump(mode="json"), "history": len(history)}
            self.send(b"".join([json.dumps(head).encode() + b"\n", *history]))
            if self._spool:
                self._start(self._spool.fileno(), names)
        except OSError as error:
            log.warning("%s cannot start, and training goes on without: %s", self._label, error)

    def send(self, lines: bytes) -> None:
        """Appends lines as in `metrics.jsonl`. A step may come again, with further keys."""
        try:
            if self._spool and self._spool.write(lines) < len(lines):
                raise OSError("the disk is full")
        except OSError as error:
            log.warning("TensorBoard and W&B get no more stats in this attempt: %s", error)
            self._close_spool()

    def close(self, wait: bool = True) -> None:
        """Lets the follower write what is left, or without `wait` kills it."""
        self._close_spool()
        follower = self._follower
        self._follower = None
        if not follower:
            return
        assert follower.stdin
        if not wait and follower.poll() is None:
            kill_group(follower.pid)
        follower.stdin.close()
        try:
            follower.wait(CLOSE_SECONDS if wait else None)
        except subprocess.TimeoutExpired:
            log.warning("%s did not finish in %d s, so it may lack stats.", self._label, CLOSE_SECONDS)
            kill_group(follower.pid)
            follower.wait()
        self._relay.join(POLL_SECONDS)
        self._watchdog.dismiss()

    def _start(self, spool: int, names: list[str]) -> None:
        self._watchdog = Watchdog(grace_seconds=4 * CLOSE_SECONDS)  # a killed driver cannot end a follower that hangs
        self._follower = subprocess.Popen(
            [*COMMAND, str(spool), *names],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[spool],
            env=os.environ | self._watchdog.env,
            start_new_session=True,  # so Ctrl-C leaves it to write the last steps
        )
        self._relay = threading.Thread(target=self._log_output, args=[self._follower], name="sinks", daemon=True)
        self._relay.start()

    def _log_output(self, follower: "subprocess.Popen[bytes]") -> None:
        """The follower's own lines begin with their sink's field. Any other comes from a library."""
        assert follower.stdout
        with follower.stdout:
            for line in follower.stdout:
                text = line.decode(errors="replace").rstrip()
                text = text if text.startswith("tracking.") else f"{self._label}: {text}"
                log.log(logging.INFO if text.startswith(_RUN_LINK) else logging.WARNING, "%s", text)
        if follower.wait() and self._follower:
            log.warning("%s ended with code %d, and training goes on without it.", self._label, follower.returncode)

    def _close_spool(self) -> None:
        if self._spool:
            self._spool.close()
        self._spool = None


def follow(name: str, spool: int, ended: threading.Event) -> None:
    """Writes the spool's lines to one sink until the driver has ended. After a failure it starts again from the top."""
    pause = RETRY_SECONDS[0]
    while True:
        is_last_try = ended.is_set()
        try:
            return _write_all(name, spool, ended)
        except Exception as error:
            cause = " ".join(str(error).split()).rstrip(".")
            again = "" if is_last_try else f" Training goes on, and this is tried again in {pause:g} s."
            _tell(f"tracking.{name}: {type(error).__name__}: {cause}.{again}")
            if is_last_try:
                return None
        ended.wait(pause)
        pause = min(2 * pause, RETRY_SECONDS[1])


def _write_all(name: str, spool: int, ended: threading.Event) -> None:
    offset = 0

    def new_lines() -> list[Line]:
        nonlocal offset
        # `pread`, since the file's own position is shared with the driver.
        text = os.pread(spool, os.fstat(spool).st_size - offset, offset)
        whole = text[: text.rfind(b"\n") + 1]
        offset += len(whole)
        return [json.loads(line) for line in whole.splitlines()]

    head, *lines = new_lines()
    with closing(WRITERS[name](TrackedRun(**head["run"]), Tracking.model_validate(head["tracking"]))) as writer:
        writer.catch_up(lines[: head["history"]])
        writer.write(lines[head["history"] :])
        while not ended.wait(POLL_SECONDS):
            writer.write(new_lines())
        writer.write(new_lines())


def _tell(text: str) -> None:
    """Gives the driver a line to log. One write, so that two threads' lines do not mix."""
    os.write(1, f"{text}\n".encode(errors="replace"))


def _main(spool: str, *names: str) -> None:
    """The follower. Its input closes however the driver ends."""
    import google.protobuf.internal.builder  # noqa: F401 - both sinks need it, and its circular imports would race

    ended = threading.Event()
    with ThreadPoolExecutor(len(names)) as threads:
        for name in names:
            threads.submit(follow, name, int(spool), ended)
        os.read(0, 1)
        ended.set()


if __name__ == "__main__":
    _main(*sys.argv[1:])
