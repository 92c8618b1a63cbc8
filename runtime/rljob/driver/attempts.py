"""A driver's attempts: each claims the run folder and starts from a checkpoint, and an error decides on the next."""

import asyncio
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from rljob.driver import resuming
from rljob.driver.checkpoints import Checkpoint, latest_checkpoint, own_step, remove_drafts, step_of
from rljob.driver.preflight import Plan
from rljob.driver.run_folder import RunFolder
from rljob.driver.status import Monitor
from rljob.errors import DamagedCheckpoint, Interrupted, ProducerCrashed, RanksOutOfStep, TrainerLost, WorkerLost
from rljob.usercode import user_sources

log = logging.getLogger(__name__)

# Beyond `backoffLimit`. Some of a driver's crashes are evictions, but an operator that cannot reach it counts none.
UNCOUNTED_CRASHES = 10


def keeps_producers(error: DamagedCheckpoint | WorkerLost) -> bool:
    """Whether new trainers are enough. Ranks that ask for no leaner plan of their own need leaner engines."""
    if isinstance(error, RanksOutOfStep):
        return bool(error.rooms)
    return isinstance(error, TrainerLost | DamagedCheckpoint)


@dataclass
class Attempts:
    """Begins attempts, and counts those that were lost with no checkpoint committed.

    `retries` limits these. With 0, any loss is left to whoever started us. With None, the operator counts lost
    trainers, and any other loss is left to it, as is a long row of crashes.
    """

    plan: Plan
    run: RunFolder
    monitor: Monitor
    stop: asyncio.Event
    retries: int | None
    _start: Checkpoint | None = None
    _failures: int = 0
    _loss: TrainerLost | None = None  # that the next attempt recovers from
    _threads: ThreadPoolExecutor | None = None

    async def begin(self) -> Checkpoint | None:
        """Claims the folder, and returns the checkpoint to start from."""
        plan = self.plan
        run = self.run
        is_rollback = bool(self._threads) and run.has_begun
        run.claim(plan.spec, plan.data.train.fingerprint, plan.data_seed, plan.provenance)
        self._threads = ThreadPoolExecutor(thread_name_prefix=f"attempt-{run.attempt}")
        asyncio.get_running_loop().set_default_executor(self._threads)
        start = self._start = resuming.starting_point(plan, run)
        self.monitor.update(last_checkpoint=own_step(start, run))
        if self._loss:
            self.monitor.recovering(self._loss, step_of(start))
            self._loss = None
        resuming.announce(plan, run, start)
        resuming.note_parent(plan, run, start)
        if is_rollback:  # otherwise the folder is an earlier driver's, and stays as it is until a step is trained
            await asyncio.to_thread(self._roll_back, start)
        return start

    async def go_on_after(self, error: DamagedCheckpoint | WorkerLost) -> None:
        """Prepares the next attempt, or raises if there is to be none."""
        if isinstance(error, WorkerLost) and self.stop.is_set():
            raise Interrupted from error
        if isinstance(error, DamagedCheckpoint):
            assert self._start
            resuming.skip_damaged(self.plan, self.run, self._start, error)
        elif isinstance(error, RanksOutOfStep):  # it cannot go on for ever, since each plan is leaner than the last
            log.warning("%s", error)
            self.plan = replace(self.plan, rooms=self.plan.rooms | error.rooms)
        elif isinstance(error, ProducerCrashed) or not self._may_retry(error):  # the former was retried already
            raise error
        else:
            self._loss = error if isinstance(error, TrainerLost) else None
            log.warning("%s %s", error, "Replacing the trainers." if self._loss else "Starting a new attempt.")
            # New workers import the user's modules as they are now.
            modules = self.plan.provenance.modules | user_sources(self.plan.spec, self.plan.code_folder)
            self.plan = replace(self.plan, provenance=replace(self.plan.provenance, modules=modules))
        await self._wait_for_threads()

    def _may_retry(self, error: WorkerLost) -> bool:
        saved = step_of(latest_checkpoint(self.run.root, self.run.damaged))
        is_fruitless = saved == (own_step(self._start, self.run) or 0)
        cause = error.cause if isinstance(error, TrainerLost) else None
        if self.retries is None:
            self._failures = self._failures + (cause in ("Crashed", "Hung")) if is_fruitless else 0
            return cause is not None and self._failures <= self.plan.spec.backoff_limit + UNCOUNTED_CRASHES
        self._failures += is_fruitless and cause != "Drained"
        return bool(self.retries) and self._failures <= self.retries

    async def _wait_for_threads(self) -> None:
        """A cancelled task's thread runs on, and could commit or prune a checkpoint under the next attempt."""
        assert self._threads
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor())
        await asyncio.to_thread(self._threads.shutdown)

    def _roll_back(self, start: Checkpoint | None) -> None:
        """Takes the folder back to the checkpoint. Its logs follow as they are opened."""
        remove_drafts(self.run)
        resuming.take_over(self.run, start)
        episodes = self.run.root / "episodes"
        for name in episodes.names():
            found = re.fullmatch(r"(?:eval-)?step-(\d+)\.jsonl", name)
            if found and int(found[1]) > step_of(start):
                episodes.remove(name)
