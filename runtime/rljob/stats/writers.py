"""Lines of `metrics.jsonl` as TensorBoard's events and as a Weights & Biases run."""

import io
import math
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from rljob.redaction import public_spec
from rljob.storage import Folder
from rljob_api.outputs import Tracking

Line = dict[str, Any]

UPLOAD_SECONDS = 30  # between two writes of a file that cannot be appended to
UPLOAD_BYTES = 2**20  # beyond which further events go to a further file

_CONFIG_SECTIONS = "model data rewards algorithm reference critic rollout training evaluation producers consumers"
# Free-form fields, in which users put keys and passwords, and bulky ones.
_NOT_CONFIG = {"args", "engineArgs", "chatTemplateArgs", "podTemplate", "agent", "rows", "chatTemplate"}


@dataclass(frozen=True)
class TrackedRun:
    id: str  # the same in every attempt
    job: str
    folder: str
    config: dict[str, Any]


class Writer(Protocol):
    def catch_up(self, history: list[Line]) -> None:
        """Called first, with the steps before this attempt."""

    def write(self, lines: list[Line]) -> None:
        """Called about once a second, even with no lines."""

    def close(self) -> None: ...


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


class TensorboardWriter:
    """Replaces the run's earlier events, so that the steps which a resume repeats appear once."""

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
        self._events, self._stored = io.BytesIO(), 0
        self._add(file_version="brain.Event:2")

    def _add_line(self, line: Line, moment: float) -> None:
        values = [
            {"tag": key, "simple_value": math.nan if value is None else value}
            for key, value in line.items()
            if key != "step"
        ]
        self._add(moment, step=line["step"], summary={"value": values})

    def _add(self, moment: float | None = None, **fields: Any) -> None:
        # Not TensorBoard's own file writer, which knows few of fsspec's stores and imports TensorFlow if it can.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        RecordWriter(self._events).write(Event(wall_time=moment or time.time(), **fields).SerializeToString())

    def _store(self) -> None:
        if self._events.tell() == self._stored:
            return
        if self._folder.is_local:
            os.makedirs(self._folder.path, exist_ok=True)
            with Path(self._folder.path, self._name).open("ab") as file:
                file.write(self._events.getvalue())
            self._events = io.BytesIO()
            return
        self._folder.write(self._name, self._events.getvalue())
        self._uploaded, self._stored = time.monotonic(), self._events.tell()
        if self._stored > UPLOAD_BYTES:
            self._next_file()
            self._stored = self._events.tell()


class WandbWriter:
    """Charts are drawn against our `step`. W&B's own only ever rises, and would drop a late evaluation."""

    def __init__(self, run: TrackedRun, tracking: Tracking) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        assert tracking.wandb
        settings, self._id = tracking.wandb, run.id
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
            print(f"See {self._run.url}", flush=True)

    def catch_up(self, history: list[Line]) -> None:
        """Offline, each attempt writes the whole run anew. Online, it adds what the server lacks."""
        known = -1 if self._copies or not self._run.resumed else self._run.summary.get("step", -1)
        self.write([line for line in history if line["step"] > known])

    def write(self, lines: list[Line]) -> None:
        for line in lines:
            if len(line) > 1:
                self._run.log({key: math.nan if value is None else value for key, value in line.items()})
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


WRITERS: dict[str, Callable[[TrackedRun, Tracking], Writer]] = {"tensorboard": TensorboardWriter, "wandb": WandbWriter}
