"""A run's metrics: the stats of a step's groups, and the logs in the run folder that keep them."""

import asyncio
import hashlib
import json
import logging
import math
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import IO, Any, get_args

import numpy as np

from rljob.core.episode import Group, StopReason
from rljob.core.staleness import stale_tokens
from rljob.driver.buffer import LedgerEntry, Outcome, TrainingStep
from rljob.driver.dispatcher import Dispatcher
from rljob.driver.run_folder import RunFolder
from rljob.driver.status import Monitor
from rljob.errors import Superseded
from rljob.processes import peak_bytes
from rljob.stats.sinks import Sinks, TrackedRun, public_config
from rljob.stats.summary import Stats, Tracks
from rljob.stats.timeline import TRACE, Timeline, read_trace
from rljob.storage import Folder
from rljob_api.job import Spec
from rljob_api.outputs import Tracking
from rljob_api.roles import PRODUCER

log = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
LEDGER = "ledger.jsonl"
REWRITE_SECONDS = 30  # where appending is not possible, as on an object store, a log is written whole this often
TRACE_SHARE = 0.002  # of the run's time, that writing the timeline may take


class Logs:
    """Writes `metrics.jsonl`, `ledger.jsonl`, `episodes/` and `trace.json`, and feeds the sinks, once it is `open`.

    It keeps its own copy of the first two, which nothing that another attempt writes can spoil. A checkpoint holds
    both as they were at its step. The methods block, and may be called from any thread.
    """

    def __init__(self, run: RunFolder, tracking: Tracking | None = None, job: str = "") -> None:
        self._run = run
        self._job = job
        self._sinks: Sinks | None = None
        self._held_episodes: dict[str, bytes] = {}
        self._tracking = tracking or Tracking()
        self.timeline = Timeline(self._tracking.trace.max_spans, _earlier_spans(run.root))
        self._trace_due = time.monotonic() + REWRITE_SECONDS
        self._lock = threading.RLock()
        self._copies = {name: tempfile.TemporaryFile() for name in (METRICS, LEDGER)}  # noqa: SIM115
        self._appenders: dict[str, IO[bytes]] = {}

    def restore(self, checkpoint: Folder) -> list[dict[str, Any]]:
        """Starts from a checkpoint's logs, and returns its metrics."""
        history = list(_with_late_results(checkpoint, self._run.root))
        self._copies[METRICS].writelines(map(_line, history))
        self._copies[LEDGER].write(checkpoint.read(LEDGER))
        return history

    def open(self) -> None:
        """Replaces the folder's logs with this attempt's."""
        with self._lock:
            self.flush()
            while self._held_episodes:
                self._run.root.write(*self._held_episodes.popitem())
            self._sinks = Sinks(self._tracking, _tracked_run(self._run, self._job), self._lines(METRICS))

    def add_step(self, step: int, values: dict[str, float] | None, entries: Sequence[LedgerEntry]) -> None:
        lines = {
            LEDGER: b"".join(_line({"step": step, **entry.fields()}) for entry in entries),
            METRICS: b"" if values is None else _line({"step": step, **_nan_as_null(values)}),
        }
        with self._lock:
            for name, text in lines.items():
                self._copies[name].write(text)
            if not self._sinks:
                return
            with self._tolerating_outages():
                self._run.fence()
                for name, appender in self._appenders.items():
                    if appender.write(lines[name]) < len(lines[name]):
                        raise OSError(f"{name} was cut off")
            self._sinks.send(lines[METRICS])
        if not self._appenders and time.monotonic() - self._flushed > REWRITE_SECONDS:
            with self._tolerating_outages():
                self.flush()
        if time.monotonic() > self._trace_due:
            self._write_trace()

    def amend(self, step: int, values: dict[str, float]) -> None:
        """Adds to a step's line, as when its evaluation ends while later steps are trained."""
        with self._lock:
            lines = [
                _line(json.loads(line) | _nan_as_null(values)) if _step_of(line) == step else line
                for line in self._lines(METRICS)
            ]
            self._copies[METRICS].seek(0)
            self._copies[METRICS].writelines(lines)
            self._copies[METRICS].truncate()
            if not self._sinks:
                return
            self._sinks.send(_line({"step": step, **_nan_as_null(values)}))
        with self._tolerating_outages():
            self.flush()

    def metrics_of(self, steps: Collection[int]) -> list[dict[str, Any]]:
        """These steps' lines, with the evaluations that have ended so far."""
        with self._lock:
            return [json.loads(line) for line in self._lines(METRICS) if _step_of(line) in steps]

    def copy_to(self, folder: Folder, step: int) -> None:
        for name in self._copies:
            with self._lock:
                text = b"".join(line for line in self._lines(name) if _step_of(line) <= step)
            folder.write(name, text)

    def flush(self) -> None:
        """Writes both logs whole, and from then on appends to them where that is possible."""
        with self._lock:
            self._flushed = time.monotonic()
            self._stop_appending()
            self._run.fence()
            for name in self._copies:
                self._run.root.write(name, b"".join(self._lines(name)))
            if self._run.root.is_local:
                # Kept open: once a later attempt has replaced a file, what this one adds goes nowhere.
                paths = (Path(self._run.root.path, name) for name in self._copies)
                self._appenders = {path.name: path.open("ab", buffering=0) for path in paths}

    def add_episodes(self, name: str, step: int, groups: Iterable[tuple[Group, str]], limit: int | None) -> None:
        """Writes a file of `episodes/`. Each group comes with its outcome."""
        text = b"".join(islice(episode_lines(step, groups), limit))
        if not text:
            return
        with self._lock:
            if not self._sinks:
                self._held_episodes[f"episodes/{name}.jsonl"] = text
                return
        with self._tolerating_outages():
            self._run.root.write(f"episodes/{name}.jsonl", text)

    def close(self) -> None:
        if self._sinks:
            try:
                self._write_trace()
                with suppress(OSError):
                    self._run.fence()
            except Superseded:
                self._sinks.close(wait=False)  # or they would write over the next attempt's
            self._sinks.close()
        with self._lock:
            self._stop_appending()
            for copy in self._copies.values():
                copy.close()

    def _write_trace(self) -> None:
        began = time.monotonic()
        if self._tracking.trace.max_spans:
            with self._tolerating_outages():
                self._run.fence()
                self._run.root.write(TRACE, self.timeline.render())
        self._trace_due = time.monotonic() + max(REWRITE_SECONDS, (time.monotonic() - began) / TRACE_SHARE)

    @contextmanager
    def _tolerating_outages(self) -> Iterator[None]:
        """A full disk or an outage must not stop training. The logs are written whole again later."""
        try:
            yield
        except OSError as error:
            log.warning("Cannot write the logs in %s just now: %s", self._run.root, error)
            with self._lock:
                self._stop_appending()

    def _stop_appending(self) -> None:
        while self._appenders:
            self._appenders.popitem()[1].close()

    def _lines(self, name: str) -> list[bytes]:
        self._copies[name].seek(0)
        return self._copies[name].readlines()


@dataclass
class Recorder:
    """Gathers a trained step's stats, and hands them to the logs and the monitor."""

    spec: Spec
    dispatcher: Dispatcher
    logs: Logs
    monitor: Monitor
    stats: Stats  # where the driver's other parts record theirs, for the step to come
    _step_began: float = field(default_factory=time.monotonic)

    def start_clock(self) -> None:
        """The first step begins now. Of what the producers did before, only the timeline tells."""
        self.stats.spans.merge(self.dispatcher.take_stats().spans)
        self._step_began = time.monotonic()

    async def record(self, step: TrainingStep) -> dict[str, float]:
        """Returns the step's line of `metrics.jsonl`."""
        stats = self._take_stats(step)
        values = step_values(stats)
        self.logs.timeline.merge(stats.spans)
        await asyncio.to_thread(self.logs.add_step, step.number, values, step.entries)
        episodes = self.spec.tracking.episodes
        if step.number == 1 or step.number % episodes.every_steps == 0:
            name = f"step-{step.number}"
            await asyncio.to_thread(self.logs.add_episodes, name, step.number, step.outcomes(), episodes.limit)
        self.monitor.step_done(step.number, step.total, values, step.entries)
        return values

    def _take_stats(self, step: TrainingStep) -> Stats:
        spec = self.spec
        stats = self.stats.take()
        stats.merge(step_stats(step, spec))
        stats.merge(self.dispatcher.take_stats())
        held = {role: pods.replicas * pods.gpus for role, pods in spec.worker_roles.items()}
        engines = self.dispatcher.producer_count  # those that are up, whatever the spec says
        held[PRODUCER] = engines * spec.producers.parallelism.tensor if spec.producers.gpus else 0
        for role, count in held.items():
            stats.total(f"accelerators/{role}", count)
        now = time.monotonic()
        stats.total("time/step", now - self._step_began)
        self._step_began = now
        return stats


def step_values(stats: Stats) -> dict[str, float]:
    """A step's line of `metrics.jsonl`, from all that was recorded for it."""
    values = stats.flatten()

    def derive(key: str, part: str, *whole: str, most: float = math.inf) -> None:
        divisor = math.prod(values.get(each, 0) for each in whole)
        if part in values and divisor:
            values[key] = min(most, values[part] / divisor)

    derive("throughput/generated", "tokens/generated", "time/step")
    derive("throughput/packed", "tokens/packed", "time/train")
    derive("flops/utilization", "flops/step", "flops/peak", "time/train")
    derive("idle/consumer", "time/consumer_idle", "time/step", most=1)
    derive("idle/producer", "time/producer_idle", "time/step", most=1)
    for key in [key for key in values if key.startswith("accelerators/")]:
        values[key.replace("accelerators/", "accelerator_seconds/", 1)] = values[key] * values["time/step"]
    values["memory/driver_peak_bytes"] = peak_bytes()
    return dict(sorted(values.items()))


def step_stats(step: TrainingStep, spec: Spec) -> Stats:
    """The stats of a step's groups, those that were not trained on included."""
    groups = [*step.groups, *step.filtered, *step.stale]
    oldest = spec.oldest_version(step.number)
    stats = _length_stats(groups) if spec.is_supervised else episode_stats(groups)
    for group in groups if len(spec.data.train) > 1 else []:
        stats.total(f"source/{group.prompt.source}/groups", 1)
        if not spec.is_supervised:
            stats.spread(f"source/{group.prompt.source}/reward", [episode.reward for episode in group.episodes])
    if not spec.is_supervised:
        ages = [step.number - 1 - min(each for each in group.versions if each >= oldest) for group in step.groups]
        stats.spread("staleness", ages)
    masks = spec.rollout.when_stale == "mask"
    if masks:
        stats.total("tokens/stale", sum(stale_tokens(group, oldest) for group in [*step.groups, *step.stale]))
        stats.total("groups/displaced", step.displaced)
    for outcome in (each for each in get_args(Outcome) if masks or each != "stale"):
        stats.total(f"groups/{outcome}", sum(entry.outcome == outcome for entry in step.entries))
    if retired := sum(entry.retired for entry in step.entries):
        stats.total("prompts/retired", retired)
    return stats


def _length_stats(groups: Sequence[Group]) -> Stats:
    stats = Stats()
    stats.spread("length", [episode.length for group in groups for episode in group.episodes])
    stats.spread("prompt_length", [len(group.prompt_tokens) for group in groups])
    stats.total("episodes", [len(group.episodes) for group in groups])
    return stats


def episode_stats(groups: Sequence[Group]) -> Stats:
    stats = _length_stats(groups)
    episodes = [episode for group in groups for episode in group.episodes]
    lengths = [episode.length for episode in episodes]
    stats.spread("reward", [episode.reward for episode in episodes])
    stats.average("accuracy", [episode.is_correct for episode in episodes if episode.is_correct is not None])
    stats.total("tokens/generated", lengths)
    stats.average("group_reward_std", [np.std([episode.reward for episode in group.episodes]) for group in groups])
    parts = defaultdict(list)
    for episode in episodes:
        for name, score in episode.reward_parts.items():
            parts[name].append(score)
    for name, scores in parts.items():
        stats.spread(f"reward/{name}", scores)
    for reason in StopReason:
        stats.average(f"stop/{reason}", [episode.stop_reason == reason for episode in episodes])
    for group in groups:
        stats.merge(group.stats)
    return stats


def _tracked_run(run: RunFolder, job: str) -> TrackedRun:
    record = run.record or {}
    identity = hashlib.sha256(f"{job} {record.get('started')} {run.root}".encode()).hexdigest()[:16]
    return TrackedRun(identity, job, run.root.url, public_config(record.get("spec", {})))


def _earlier_spans(run: Folder) -> Tracks:
    with suppress(OSError, ValueError):
        return read_trace(run.read(TRACE))
    return {}


def _with_late_results(checkpoint: Folder, run: Folder) -> Iterator[dict[str, Any]]:
    """The checkpoint's metrics, with the evaluations of its steps that ended after it was saved."""
    later = {}
    logged = run.read(METRICS) if run.has(METRICS) else b""
    for line in logged.splitlines():
        with suppress(ValueError):  # a line that a crash cut off
            fields = json.loads(line)
            later[fields["step"]] = fields
    for line in checkpoint.read(METRICS).splitlines():
        saved = json.loads(line)
        fuller = later.get(saved["step"], saved)
        yield fuller if saved.items() <= fuller.items() else saved


def _line(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, ensure_ascii=False, default=str).encode(errors="backslashreplace") + b"\n"


def _step_of(line: bytes) -> int:
    """Every line begins with its step, so a long ledger need not be parsed."""
    return int(line.partition(b",")[0].removeprefix(b'{"step": ').rstrip(b"}\n"))


def _nan_as_null(values: dict[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def episode_lines(step: int, groups: Iterable[tuple[Group, str]]) -> Iterator[bytes]:
    """The lines of a file of episodes. Each group comes with its outcome."""
    for group, outcome in groups:
        prompt = group.prompt
        for episode in group.episodes:
            about: dict[str, Any] = {"step": step, "source": prompt.source, "row": prompt.row, "outcome": outcome}
            added = {
                "completion": episode.completion,
                "messages": episode.messages,
                "reward": episode.reward,
                "reward_parts": episode.reward_parts,
                "reward_notes": episode.reward_notes,
                "stop_reason": episode.stop_reason,
                "rljob": about,
            }
            if episode.branches:
                about["branches"] = len(episode.branches)
                added["branches"] = [vars(branch) for branch in episode.branches]
            if overwritten := {name: prompt.fields[name] for name in added if name in prompt.fields}:
                about["columns"] = overwritten
            yield _line(prompt.fields | added)
