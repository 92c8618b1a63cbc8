"""Saves what a run has trained: when a checkpoint or an export is due, and what follows if it cannot be written."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import ParamSpec

from rljob.driver.buffer import LedgerEntry, LedgerState, TrainingStep
from rljob.driver.checkpoint_interval import MEASURED_SAVES, interval_seconds
from rljob.driver.checkpoints import Checkpoint, commit, own_step, prune, remove_drafts, step_of, whole_steps
from rljob.driver.keep_best import evaluated_every, ranked_steps, steps_to_keep
from rljob.driver.metrics import METRICS, Logs
from rljob.driver.preflight import Plan
from rljob.driver.protocols import Consumers
from rljob.driver.run_folder import RunFolder
from rljob.driver.status import Monitor
from rljob.errors import Interrupted, UserError
from rljob.models.fingerprint import model_fingerprint
from rljob.stats.summary import Stats
from rljob.storage import Folder

log = logging.getLogger(__name__)

RETRY_SECONDS = (1.0, 15.0)  # between two tries at what must be written, at first and at most
CHECKPOINT_RETRY_SECONDS = 60  # of training, before a checkpoint that failed is tried again
REMINDER_SECONDS = 60
DRAFTS = "attempts/export"  # where a model is written while an older one is in its place

P = ParamSpec("P")
Action = Callable[[], Awaitable[object]]


@dataclass
class Write:
    """Something that must reach the run folder, as actions that are each repeated until they succeed."""

    what: str
    place: Folder
    actions: list[Action]


@dataclass
class Checkpointer:
    """Keeps what has been trained: checkpoints, one at a time and in the background, exports and the final model."""

    plan: Plan
    run: RunFolder
    start: Checkpoint | None
    consumers: Consumers
    logs: Logs
    monitor: Monitor
    stats: Stats
    tasks: asyncio.TaskGroup
    stop: asyncio.Event
    take_over: Callable[[], None]  # makes an earlier run's folder this attempt's
    has_trained: bool = False  # since `start`

    def __post_init__(self) -> None:
        self._settings = self.plan.spec.checkpoint
        # As last trained. The buffer and the ledger run ahead of that.
        self._step = step_of(self.start)
        self._ledger_state = LedgerState()
        self._last_checkpoint = own_step(self.start, self.run)
        self._is_open = self.run.has_begun
        self._pauses = self.start.pauses if self.start else ()
        self._last_save = time.monotonic()  # when it began
        self._copied = self._last_save  # when training went on after it
        self._retry = math.inf  # when one that failed is tried again
        self._deadline = math.inf  # for trying again
        self._committing: asyncio.Task[None] | None = None
        self.monitor.expect_checkpoints(self._interval)

    @property
    def _interval(self) -> float:
        return self._settings.every_seconds or interval_seconds(self._pauses)

    async def trained(self, step: TrainingStep) -> None:
        await self._open()
        if self.plan.cache and not self.has_trained:
            with suppress(OSError):  # it only saves the next attempt time
                await asyncio.to_thread(self.plan.cache.save, self.run.root)
        self.has_trained = True
        self._step = step.number
        self._ledger_state = step.ledger_state

    async def save_if_due(self) -> None:
        """Starts a checkpoint, and returns when training can go on."""
        is_ranked = self._is_at(evaluated_every(self.plan.spec))
        is_writing = self._committing and not self._committing.done()
        # Only a save that the user asked for is worth waiting for the one before.
        may_start = self._settings.every_seconds or not is_writing
        is_time = may_start and time.monotonic() >= min(self._last_save + self._interval, self._retry)
        if is_time or self._is_at(self._settings.every_steps) or is_ranked:
            with self.stats.phase("checkpoint"):
                await self._wait_for_commit()  # the ranks have room for one copy of their state
                self._committing = self.tasks.create_task(self._commit_or_warn(*await self._copy_state()))

    async def export_if_due(self) -> None:
        """Writes `exports/step-N`, in the consumers' turn."""
        if self._is_at(self._settings.export_every_steps):
            name = f"exports/step-{self._step}"
            await self._check_base()
            with self.stats.phase("checkpoint"), suppress(Interrupted):  # the loop still has to save
                await self._write_with_retries(self._export(name, f"{name}/adapter"))

    async def save_now(self) -> None:
        """Saves the last trained step and the logs, for a run that ends early. Returns then, or when it gives up."""
        logs = Write("the logs", self.run.root, [_threaded(self.logs.flush)])
        with suppress(Interrupted):
            await self._write_with_retries(self._checkpoint(), logs)

    async def finish(self, entries: list[LedgerEntry], ledger_state: LedgerState) -> None:
        """Writes the last checkpoint and the model. With `epochs`, `entries` may be settled after the last step."""
        await self._open()
        self._ledger_state = ledger_state
        await asyncio.to_thread(self.logs.add_step, self._step, None, entries)
        checkpoint = self._checkpoint()
        await _try_each([checkpoint])  # a first try, which needs no turn
        await self._check_base()
        async with self.consumers.turn():
            await self._write_with_retries(checkpoint, self._export("model", "adapter"))
        ending = [_threaded(self.logs.flush), _threaded(self.run.finish, self._step, self._ledger_state.settled)]
        await self._write_with_retries(Write("the logs and run.json", self.run.root, ending))
        self.monitor.finish(self._step, str(self.run.root / "model"))

    def _is_at(self, every_steps: int | None) -> bool:
        return bool(every_steps and self._step % every_steps == 0)

    async def _check_base(self) -> None:
        """Refuses a base model that has changed, since an export takes whatever was not trained from its folder."""
        model = self.plan.spec.model
        then = self.plan.provenance.models.get("model")
        if not then:
            return
        now = None
        with suppress(UserError, OSError):
            now = await asyncio.to_thread(model_fingerprint, model)
        if not now or now["weights"] != then["weights"]:
            await self.save_now()
            raise UserError(
                f"model.name: the model in {model.name} was changed or removed during the run, and an export needs "
                f"it. Put it back, and run the job again. {self._what_is_saved()}"
            )

    async def _open(self) -> None:
        """Takes over an earlier run's folder, which stays as it is until this attempt has something to add."""
        if self._is_open:
            return
        actions = [_threaded(remove_drafts, self.run), _threaded(self.take_over), _threaded(self.logs.open)]
        await self._write_with_retries(Write("run.json and the logs", self.run.root, actions))
        self._is_open = True

    async def _write_with_retries(self, *writes: Write) -> None:
        """Tries until all are written, since the weights last only as long as the workers. Raises Interrupted if not.

        A signal during the wait ends it after one more try. One before it leaves the job's grace period.
        """
        began = time.monotonic()
        failures = await _try_each(writes)
        if not failures:
            return
        is_stopping = self.stop.is_set()
        if is_stopping:
            self._deadline = min(self._deadline, began + self.plan.spec.termination_grace_period_seconds)
        until = "terminationGracePeriodSeconds is over" if is_stopping else "the run is stopped"
        pause = RETRY_SECONDS[0]
        told = -math.inf
        while time.monotonic() + pause < self._deadline:
            if time.monotonic() - told >= REMINDER_SECONDS:
                told = time.monotonic()
                log.warning("%s The weights are still in memory. Trying again until it works or %s.", failures, until)
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.Future() if is_stopping else self.stop.wait(), pause)
            if self.stop.is_set() and not is_stopping:
                self._deadline = time.monotonic()
            failures = await _try_each(writes)
            if not failures:
                log.info("%s can be written again.", self.run.root)
                return
            pause = min(2 * pause, RETRY_SECONDS[1])
        log.error("%s Giving up. %s", failures, self._what_is_saved())
        raise Interrupted

    def _what_is_saved(self) -> str:
        if self._last_checkpoint is None:
            return "The run has no checkpoint."
        return f"The last checkpoint is that of step {self._last_checkpoint}."

    def _export(self, model: str, adapter: str) -> Write:
        """The write of an export. An older one stays until it is whole, and none loads without its config.json."""
        root = self.run.root
        drafts = f"{DRAFTS}-{self.run.attempt}"
        names = [model] if adapter.startswith(f"{model}/") else [adapter, model]

        async def write() -> None:
            await asyncio.to_thread(self.run.fence)
            for name in await asyncio.to_thread((root / "attempts").names):
                if f"attempts/{name}".startswith(DRAFTS):
                    await asyncio.to_thread(root.remove, f"attempts/{name}")
            is_taken = await asyncio.to_thread(lambda: any((root / name).sizes() for name in names))
            folder = root / drafts if is_taken else root
            try:
                await self.consumers.export((folder / model).url, (folder / adapter).url)
            except OSError:
                for name in names:  # a checkpoint may need the room
                    with suppress(OSError):
                        await asyncio.to_thread(folder.remove, name)
                raise
            if is_taken:
                export.actions.append(_threaded(self.run.fence))
                for name in names:
                    export.actions.append(_threaded(root.remove, name))
                    export.actions.append(_threaded(root.move, f"{drafts}/{name}", name, "config.json"))
                export.actions.append(_threaded(root.remove, drafts))

        export = Write("the model", root / model, [write])
        return export

    def _checkpoint(self) -> Write:
        async def write() -> None:
            await self._wait_for_commit()
            if self._step > (self._last_checkpoint or 0):
                await self._commit(*await self._copy_state())

        return Write("the checkpoint", self.run.root / f"checkpoints/step-{self._step}", [write])

    async def _wait_for_commit(self) -> None:
        if self._committing:
            await asyncio.wait([self._committing])

    async def _copy_state(self) -> tuple[Checkpoint, Awaitable[None]]:
        folder = self.run.root / f"checkpoints/step-{self._step}/attempt-{self.run.attempt}"
        draft = Checkpoint(self._step, self._ledger_state, folder)
        self._last_save = time.monotonic()
        self._retry = math.inf
        writing = await self.consumers.save(draft.shards)
        self._copied = time.monotonic()
        return draft, writing

    async def _commit_or_warn(self, draft: Checkpoint, writing: Awaitable[None]) -> None:
        try:
            await self._commit(draft, writing)
            self.monitor.expect_checkpoints(max(self._interval, time.monotonic() - self._last_save))
        except OSError as error:
            self._retry = time.monotonic() + CHECKPOINT_RETRY_SECONDS
            log.warning(
                "Cannot write the checkpoint to %s: %s. %s Training goes on, and will try again.",
                *(draft.home, _cause(error), self._what_is_saved()),
            )

    async def _commit(self, draft: Checkpoint, writing: Awaitable[None]) -> None:
        try:
            with self.logs.timeline.span("commit"):
                await writing
                self._note_pause()
                await asyncio.to_thread(self.logs.copy_to, draft.folder, draft.step)
                await asyncio.to_thread(commit, self.run, replace(draft, pauses=self._pauses))
        except OSError:
            with suppress(OSError):  # should the manifest be there after all, it names missing files and is skipped
                await asyncio.to_thread(draft.home.remove, f"attempt-{self.run.attempt}")
            raise
        self._last_checkpoint = draft.step
        self.monitor.update(last_checkpoint=draft.step)
        log.info("Saved step %d", draft.step)
        try:
            await asyncio.to_thread(self._prune, draft.step)
        except OSError as error:
            log.warning("Cannot remove old checkpoints from %s: %s.", self.run.root, _cause(error))
        with suppress(OSError):  # the next checkpoint tries again
            await asyncio.to_thread(self.run.note_checkpoint, draft.step)

    def _note_pause(self) -> None:
        """Offloaded moments are written from where they are, so the next update may wait for all of the writing."""
        ended = time.monotonic() if self.plan.spec.training.offload else self._copied
        self._pauses = (*self._pauses, round(ended - self._last_save, 3))[-MEASURED_SAVES:]

    def _prune(self, latest: int) -> None:
        best = self._settings.keep_best
        kept: set[int] = set()
        if best:
            steps = [step for step in whole_steps(self.run.root, self.run.damaged) if step <= latest]
            ranked = ranked_steps(best, self.logs.metrics_of(steps), steps)
            kept = steps_to_keep(self.plan.spec, ranked, latest)
            if not ranked and len(steps) > self._settings.keep:
                log.warning("checkpoint.keepBest: no saved step has %s. Look for it in %s.", best.metric, METRICS)
        prune(self.run, latest, self._settings.keep, kept)


async def _try_each(writes: Sequence[Write]) -> str:
    """Goes on with every write, since one may succeed where another fails. Returns what failed, in words."""
    failures = []
    for write in writes:
        try:
            while write.actions:
                await write.actions[0]()
                del write.actions[0]
        except OSError as error:
            failures.append(f"Cannot write {write.what} to {write.place}: {_cause(error)}.")
    return " ".join(failures)


def _threaded(function: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> Action:
    return partial(asyncio.to_thread, function, *args, **kwargs)


def _cause(error: OSError) -> str:
    return (str(error) or repr(error)).rstrip(".")
