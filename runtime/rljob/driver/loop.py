"""The one training loop, synchronous or not.

One life of a run's workers, and what follows when it ends.
"""

import asyncio
import gc
import logging
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from typing import Any, TypeVar

from rljob.driver import resuming
from rljob.driver.buffer import Buffer, Ledger, LedgerState, TrainingStep
from rljob.driver.checkpoints import Checkpoint, latest_checkpoint
from rljob.driver.context import Context
from rljob.driver.dispatcher import Dispatcher
from rljob.driver.evaluation import Evaluation
from rljob.driver.evaluator import Evaluator
from rljob.driver.logs import Logs
from rljob.driver.preflight import Plan
from rljob.driver.protocols import Cluster
from rljob.driver.publisher import Publisher
from rljob.driver.recorder import Recorder
from rljob.driver.run_folder import RunFolder
from rljob.driver.saver import Checkpointer
from rljob.driver.status import Monitor
from rljob.driver.train_step import train_step
from rljob.errors import DamagedCheckpoint, Interrupted, ProducerCrashed, UserError, WorkerLost
from rljob.processes import GC_THRESHOLD
from rljob.usercode import user_sources

log = logging.getLogger(__name__)
T = TypeVar("T")


class Loop:
    def __init__(self, context: Context, start: Checkpoint | None, stop: asyncio.Event) -> None:
        self._start = start
        self._context, self._stop = context, stop
        self._evaluator, self._publisher = Evaluator(context), Publisher(context)
        self._recorder = Recorder(context)
        self._saver = Checkpointer(context, start, stop)

    async def run(self) -> None:
        await self._between_steps(self._begin(self._start))
        while step := await self._between_steps(self._next_step()):
            async with self._turn():
                await self._train(step)
                await self._recorder.record(step)
                self._evaluator.start_if_due(step.number)
                await self._publisher.publish(step.number)
                await self._saver.export_if_due()
            await self._saver.save_if_due()
            del step  # its groups are much of the driver's memory
        self._context.monitor.update(stage="Finishing")
        await self._between_steps(self._evaluator.finish(self._context.buffer.version))
        await self._saver.finish()

    async def _begin(self, start: Checkpoint | None) -> None:
        consumers, buffer, monitor = self._context.consumers, self._context.buffer, self._context.monitor
        monitor.update(stage="Starting", step=buffer.version, total_steps=buffer.total_steps)
        self._evaluator.start_if_due(buffer.version)
        async with consumers.turn():
            with self._context.logs.timeline.span("start"):
                for notice in await consumers.start(start.shards if start else None):
                    log.warning("%s", notice)
            await self._publisher.start(buffer.version)  # resumed producers wait for these weights
        monitor.update(stage="Training")
        self._recorder.start_clock()

    async def _next_step(self) -> TrainingStep | None:
        began = time.monotonic()
        step = await self._context.rollouts.next_step()
        # Evaluations run one at a time, and colocated producers may have no group out in the consumers' turn.
        if step and (self._evaluator.is_due(step.number) or self._context.spec.producers.colocate):
            await self._evaluator.wait()
        self._context.stats.total("time/consumer_idle", time.monotonic() - began)
        return step

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        asked = time.monotonic()
        async with self._context.consumers.turn():
            began = time.monotonic()
            yield
            ended = time.monotonic()
        self._context.stats.total("time/handover", began - asked + time.monotonic() - ended)

    async def _train(self, step: TrainingStep) -> None:
        context = self._context
        consumers, folder = context.consumers, context.run.root.url
        with context.stats.phase("train"):
            context.stats.merge(
                await train_step(
                    step.groups, context.spec, consumers.trainers, consumers.encoders, step.number, step.total, folder
                )
            )
        await self._saver.trained(step)

    async def _between_steps(self, work: Coroutine[Any, Any, T]) -> T:
        """If the run ends during this work, at a signal or an error, what it has trained is saved first."""
        working, stopping = asyncio.ensure_future(work), asyncio.ensure_future(self._stop.wait())
        try:
            await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
            if self._stop.is_set():
                raise Interrupted
            return working.result()
        except (Interrupted, Exception) as error:
            working.cancel()
            if self._saver.has_trained:
                if not isinstance(error, Interrupted):
                    log.info("The run cannot go on. Saving what it has trained, before telling why.")
                await self._evaluator.wind_up()
                await self._saver.save_now()
            raise
        finally:
            working.cancel()
            stopping.cancel()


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
        rollouts = Dispatcher(plan, None, monitor, tasks)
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
    step, ledger_state = (start.step, start.ledger_state) if start else (0, LedgerState())
    ledger = Ledger(ledger_state, plan.last_position, plan.data.train.skips)
    buffer = Buffer(plan.spec, plan.data.train.prompt, ledger, step)
    with closing(Logs(run, start.folder if start else None, plan.spec.tracking, monitor.name)) as logs:
        if run.has_begun:
            logs.open()
        monitor.begin(plan.spec, logs.history())
        async with cluster.producers() as arrivals, cluster.consumers() as consumers, _background() as tasks:
            rollouts = Dispatcher(plan, buffer, monitor, tasks)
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
