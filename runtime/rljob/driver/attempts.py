"""One life of a run's workers, and what follows when it ends."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import replace

from rljob.driver import resuming
from rljob.driver.buffer import Buffer
from rljob.driver.checkpoints import Checkpoint, latest_checkpoint
from rljob.driver.context import Context
from rljob.driver.dispatcher import Rollouts
from rljob.driver.evaluation import Evaluation
from rljob.driver.ledger import Bookmark, Ledger
from rljob.driver.logs import Logs
from rljob.driver.loop import Loop
from rljob.driver.preflight import Plan
from rljob.driver.protocols import Cluster
from rljob.driver.run_folder import RunFolder
from rljob.driver.status import Monitor
from rljob.errors import DamagedCheckpoint, Interrupted, ProducerCrashed, UserError, WorkerLost
from rljob.inlining import user_sources
from rljob.processes import GC_THRESHOLD

log = logging.getLogger(__name__)


async def train(
    plan: Plan, run: RunFolder, cluster: Cluster, monitor: Monitor, stop: asyncio.Event, retries: int
) -> None:
    """After the loss of a consumer, starts again from the last checkpoint, and after damage from the one before.

    `retries` limits the attempts that committed no checkpoint. With 0, any loss is left to whoever started us.
    """
    gc.set_threshold(GC_THRESHOLD)
    failures = 0
    while True:
        saved_before = _saved_step(run)
        try:
            return await _attempt(plan, run, cluster, monitor, stop)
        except DamagedCheckpoint:
            pass
        except WorkerLost as error:
            if stop.is_set():
                raise Interrupted from error
            failures += _saved_step(run) == saved_before
            if not retries or failures > retries or isinstance(error, ProducerCrashed):  # which was retried already
                raise
            log.warning("%s Starting a new attempt.", error)
            plan = _with_current_modules(plan)


async def evaluate(plan: Plan, cluster: Cluster, monitor: Monitor) -> dict[str, float]:
    """Evaluates the model as it is, with no consumers."""
    evaluation = Evaluation(plan.spec, plan.data.eval, version=0)
    async with cluster.producers(alone=True) as arrivals, _background() as tasks:
        rollouts = Rollouts(plan, None, monitor, tasks)
        rollouts.start_evaluation(evaluation)
        tasks.create_task(rollouts.serve(arrivals))
        await rollouts.wait_for_evaluation()
        rollouts.check()
    values = evaluation.stats.flatten()
    for name in plan.data.eval:
        if f"eval/{name}/reward/avg" not in values:
            raise UserError(f"Every prompt of {name} failed. The last cause: {evaluation.last_error}")
    return values


def _saved_step(run: RunFolder) -> int:
    checkpoint = latest_checkpoint(run.root, run.damaged)
    return checkpoint.step if checkpoint else 0


def _with_current_modules(plan: Plan) -> Plan:
    """New workers import the user's modules as they are now."""
    modules = plan.provenance.modules | user_sources(plan.spec, plan.code_folder)
    return replace(plan, provenance=replace(plan.provenance, modules=modules))


async def _attempt(plan: Plan, run: RunFolder, cluster: Cluster, monitor: Monitor, stop: asyncio.Event) -> None:
    run.claim(plan.spec, plan.data.train.fingerprint, plan.data_seed, plan.provenance)
    start = None
    try:
        start = resuming.starting_point(plan, run)
        resuming.announce(plan, run, start)
        await _train_from(start, plan, run, cluster, monitor, stop)
    except DamagedCheckpoint as error:
        assert start
        resuming.pass_over(plan, run, start, error)
        raise
    finally:
        run.withdraw()


async def _train_from(
    start: Checkpoint | None, plan: Plan, run: RunFolder, cluster: Cluster, monitor: Monitor, stop: asyncio.Event
) -> None:
    monitor.update(last_checkpoint=start.step if start and resuming.is_own(start, run) else None, producers=0)
    step, bookmark = (start.step, start.bookmark) if start else (0, Bookmark())
    ledger = Ledger(bookmark, plan.last_position, plan.data.train.skips)
    buffer = Buffer(plan.spec, plan.data.train.prompt, ledger, step)
    with closing(Logs(run, start.folder if start else None, plan.spec.tracking, monitor.name)) as logs:
        if run.has_begun:
            logs.open()
        monitor.begin(plan.spec, logs.history())
        async with cluster.producers() as arrivals, cluster.consumers() as consumers, _background() as tasks:
            rollouts = Rollouts(plan, buffer, monitor, tasks)
            tasks.create_task(rollouts.serve(arrivals))
            tasks.create_task(consumers.watch())
            await Loop(Context(plan, run, logs, monitor, buffer, rollouts, consumers, tasks), start, stop).run()


class _BodyDone(Exception):
    pass


@asynccontextmanager
async def _background() -> AsyncIterator[asyncio.TaskGroup]:
    """Tasks that end with the block. The first error, theirs or the block's, ends all and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as tasks:
            yield tasks
            raise _BodyDone
    except BaseExceptionGroup as group:
        for error in group.exceptions:
            if not isinstance(error, _BodyDone):
                raise error from error.__cause__
