"""Runs a sweep's setups in turn, and keeps their results in its folder. Whatever goes wrong with one is its result."""

import json
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from rljob.driver.loop import background_tasks
from rljob.driver.preflight import Plan
from rljob.driver.status import Monitor
from rljob.errors import ProducerCrashed, UserError, WorkerError, WorkerLost
from rljob.profiler.gauge import gib
from rljob.profiler.measure import Bench, Measurement
from rljob.profiler.preflight import SweepPlan
from rljob.profiler.setups import Failure, Line, Setup, digest, must_fail
from rljob.redaction import public_spec, redact
from rljob.storage import Folder, check_version, versioned

log = logging.getLogger(__name__)

TRIES = 2  # of a setup whose worker or driver dies, which the first time may be a preemption
_LENGTHS_KEPT = 256

SUMMARY = "profile.json"
SETUPS = "setups.jsonl"
RESULTS = "results.jsonl"
JOB = "job.yaml"
EARLIER = "earlier-results.jsonl"  # of setups that the plan no longer has, and may have again
STATE = "state.json"


class SweepFolder:
    """A sweep's files. Each is replaced whole, so that a reader or the next attempt never meets half of one."""

    def __init__(self, location: str) -> None:
        self.root = Folder(location)
        names = self.root.names()
        taken = {"run.json", SETUPS, RESULTS, JOB, STATE}.intersection(names)
        if taken and SUMMARY not in names:
            raise UserError(f"{self.root} holds {min(taken)}, and is no sweep's folder. Choose another output folder.")
        if SUMMARY in names:
            try:
                check_version(json.loads(self.root.read(SUMMARY)), self.root)
            except (ValueError, KeyError, TypeError):
                raise UserError(f"{self.root / SUMMARY} is not rljob's. Choose another output folder.") from None
        self.results = {line["id"]: line for name in (EARLIER, RESULTS) for line in self._read_lines(name)}
        state = next(iter(self._read_lines(STATE)), {})
        self.tries: dict[str, int] = state.get("tries", {})  # of setups that were begun and have no result
        self.lengths: dict[str, list[Any]] = state.get("lengths", {})

    def forget_crashes(self) -> None:
        self.results = {key: line for key, line in self.results.items() if line.get("failure") != "crash"}

    def write_plan(self, summary: Line, setups: list[Line]) -> None:
        try:
            self.write_summary(summary)
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise UserError(f"Cannot write to {self.root}: {error.strerror}. Choose another output folder.") from None
        planned = {setup["id"] for setup in setups}
        earlier = [line for key, line in self.results.items() if key not in planned]
        if earlier or self.root.has(EARLIER):
            self.write_results(self.results.values())  # so that each is in some file at every moment
            self._write_lines(EARLIER, earlier)
        self._write_lines(SETUPS, setups)

    def write_results(self, results: Iterable[Line]) -> None:
        self._write_lines(RESULTS, results)

    def write_state(self) -> None:
        self._write_lines(STATE, [{"tries": self.tries, "lengths": self.lengths}])

    def write_summary(self, summary: Line) -> None:
        if "spec" in summary:
            left_out = [_public(line) for line in summary["left_out"]]
            summary = summary | {"spec": public_spec(summary["spec"]), "left_out": left_out}
        self.root.write(SUMMARY, json.dumps(versioned(summary), indent=1).encode())

    def _write_lines(self, name: str, lines: Iterable[Line]) -> None:
        self.root.write(name, "".join(f"{json.dumps(_public(line))}\n" for line in lines).encode())

    def _read_lines(self, name: str) -> list[Line]:
        if not self.root.has(name):
            return []
        try:
            lines = [json.loads(line) for line in self.root.read(name).splitlines() if line.strip()]
        except ValueError:
            lines = [None]
        if not all(isinstance(line, dict) and (name == STATE or "id" in line) for line in lines):
            raise UserError(f"{self.root / name} is damaged. Keep one whole JSON object on each line, or remove it.")
        return lines


def _public(line: Line) -> Line:
    return line | {key: redact(line[key]) for key in ("error", "reason") if key in line}


def settled(plan: SweepPlan, folder: SweepFolder) -> dict[str, Line]:
    """The results that still hold, by id and in the plan's order."""
    held = {}
    for setup in plan.setups:
        line = folder.results.get(setup.id)
        if line and line.get("conditions") == _conditions(plan, folder, setup, failed="error" in line):
            held[setup.id] = line
    failures = {key for key, line in held.items() if "error" in line}
    return {key: line for key, line in held.items() if "implied_by" not in line or line["implied_by"] in failures}


@dataclass
class SweepRunner:
    """Gives a result to every setup that lacks one, and calls `changed` after each."""

    plan: SweepPlan
    folder: SweepFolder
    monitor: Monitor
    changed: Callable[[], object]
    _current: Setup | None = None

    async def run(self, bench: Bench) -> None:
        began = time.monotonic()
        count = 0
        # Asked anew each time, since new lengths from generation outdate the consumers' results.
        while len(done := settled(self.plan, self.folder)) < len(self.plan.setups):
            setup = next(setup for setup in self.plan.setups if setup.id not in done)
            outcome = self._implied(setup, done) or await self._settle(setup, bench)
            conditions = _conditions(self.plan, self.folder, setup, failed="error" in outcome)
            self.folder.results[setup.id] = setup.line | outcome | {"conditions": conditions}
            if self.folder.tries.pop(setup.id, None):
                self.folder.write_state()
            self.changed()
            log.info("%d/%d %s: %s", len(done) + 1, len(self.plan.setups), setup, _in_words(outcome))
            count += 1
            left = len(self.plan.setups) - len(done) - 1
            self.monitor.update(remaining_seconds=round((time.monotonic() - began) / count * left))

    def forgive(self) -> None:
        """Takes back the try under way, which the user ended and which says nothing about its setup."""
        if self._current and self.folder.tries.get(self._current.id):
            self.folder.tries[self._current.id] -= 1
            self.folder.write_state()

    def _implied(self, setup: Setup, results: dict[str, Line]) -> Line | None:
        """The result of a setup that need not be tried, since a smaller one has failed."""
        for other in self.plan.setups:
            line = results.get(other.id, {})
            if "failure" in line and must_fail(setup, other, line["failure"], line.get("while_loading", False)):
                verb = "ran out of memory" if line["failure"] == "out_of_memory" else "timed out"
                error = f"It asks for no less than setup {other.id}, which {verb}."
                return _failed("skipped", error) | {"implied_by": other.id}
        return None

    async def _settle(self, setup: Setup, bench: Bench) -> Line:
        tries = self.folder.tries
        outcome = _failed("crash", f"The sweep's attempt ended {TRIES} times during it.")
        while tries.get(setup.id, 0) < TRIES:
            job = self.plan.job_of(setup)
            await bench.acquire(setup, job)
            self.monitor.update(stage="Training")
            # Counted first, because a setup that gets its pod killed can take the whole attempt with it.
            tries[setup.id] = tries.get(setup.id, 0) + 1
            self._current = setup
            self.folder.write_state()
            outcome, died = await self._try(setup, job, bench)
            self._current = None
            if "error" in outcome:
                bench.discard()
            if not died:
                break
        return outcome

    async def _try(self, setup: Setup, job: Plan, bench: Bench) -> tuple[Line, bool]:
        """The outcome, and whether a worker died of no known cause."""
        measurement = Measurement(setup, job, self.plan.spec.sweep, bench, self.monitor.update)
        loading = True
        key = _lengths_key(self.plan, setup)
        known = self.folder.lengths.get(key, [])
        try:
            async with background_tasks() as tasks:
                tasks.create_task(bench.watch())
                await measurement.timed(bench.load(setup, job))
                loading = False
                outcome = await measurement.take(known)
        except TimeoutError:
            what = "Loading" if loading else "A run"
            seconds = self.plan.spec.sweep.timeout_seconds
            return _failed("timeout", f"{what} took over sweep.timeoutSeconds, which is {seconds:g}.", loading), False
        except (RuntimeError, UserError, WorkerLost) as error:
            cause = str(error).strip().rpartition("\n")[2][:1000]
            if isinstance(error, WorkerError) and error.out_of_memory:
                return _failed("out_of_memory", cause, loading), False
            log.warning("%s", error)
            died = isinstance(error, WorkerLost) and not isinstance(error, ProducerCrashed)
            return _failed("crash", cause, loading), died
        found = measurement.found[:_LENGTHS_KEPT]
        if not setup.dataset.prompt_tokens and len(known) < len(found):
            self.folder.lengths[key] = found
        return outcome, False


def _conditions(plan: SweepPlan, folder: SweepFolder, setup: Setup, failed: bool) -> str:
    """What a result depends on besides its setup. A failure holds only under the limits that it met."""
    has_lengths = setup.phase != "generate" and _lengths_key(plan, setup) in folder.lengths
    limits = failed and [plan.spec.sweep.memory_limit, plan.spec.sweep.timeout_seconds]
    return digest([plan.inputs[setup.workload[:2]], has_lengths, limits])


def _lengths_key(plan: SweepPlan, setup: Setup) -> str:
    return f"{setup.episodes}-{plan.inputs[setup.workload[:2]]}"


def _failed(failure: Failure, error: str, while_loading: bool = False) -> Line:
    return {"failure": failure, "error": error} | ({"while_loading": True} if while_loading else {})


def _in_words(outcome: Line) -> str:
    if "error" in outcome:
        return f"{outcome['failure'].replace('_', ' ')}. {outcome['error']}"
    figures = f"{outcome['tokens_per_second']:,.0f} tokens/s, {outcome['seconds']:.3g} s"
    failed = f", with {outcome['failed_groups']:g} failed groups a run" if outcome.get("failed_groups") else ""
    return f"{figures}, {gib(outcome['peak_memory_bytes'])}{failed}"
