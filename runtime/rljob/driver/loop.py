"""The training loop, synchronous or not, and the lifetimes around it. From the outside in:

train             attempts, each with a claim on the run folder, until one finishes
run_producers     the producers and the weight store, which outlast an attempt that only its trainers have ended
train_generation  one attempt's consumers, buffer, ledger and logs, all built from one checkpoint
Loop.run          the steps
"""

import asyncio
import gc
import logging
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from rljob.core.recipe import recipe_of
from rljob.driver import resuming
from rljob.driver.attempts import Attempts, keeps_producers
from rljob.driver.autoscaler import Autoscaler
from rljob.driver.buffer import Buffer, Ledger, LedgerState, TrainingStep
from rljob.driver.checkpointer import Checkpointer
from rljob.driver.checkpoints import Checkpoint, step_of
from rljob.driver.dispatcher import Dispatcher
from rljob.driver.evaluation import Evaluation, Evaluator
from rljob.driver.metrics import Logs, Recorder
from rljob.driver.prefetch import Prefetcher
from rljob.driver.preflight import Plan
from rljob.driver.protocols import Cluster, Consumers, StepSource
from rljob.driver.run_folder import RunFolder
from rljob.driver.status import Monitor, has_evaluation
from rljob.driver.supervised import DatasetSteps
from rljob.driver.train_step import train_packed
from rljob.errors import DamagedCheckpoint, Interrupted, TrainerLost, UserError, WorkerLost
from rljob.processes import GC_THRESHOLD
from rljob.stats.summary import Stats
from rljob.stats.timeline import Timeline
from rljob.weights.store import Publisher
from rljob_api.job import Spec

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(kw_only=True)
class Loop:
    """Trains the steps of a source. It alone decides the order in which the parts below are called."""

    spec: Spec
    source: StepSource
    consumers: Consumers
    prefetcher: Prefetcher
    recorder: Recorder
    autoscaler: Autoscaler
    evaluator: Evaluator
    publisher: Publisher
    checkpointer: Checkpointer
    monitor: Monitor
    timeline: Timeline
    stats: Stats  # of the step to come
    stop: asyncio.Event
    drained: asyncio.Task[BaseException]  # it ends when a pod of the consumers is told to stop
    wants_spares: bool

    async def run(self, start: Checkpoint | None) -> None:
        await self._between_steps(self._begin(start))
        last_step = step_of(start)
        while step := await self._between_steps(self._next_step()):
            async with self._turn():
                await self._train(step)
                # The step's line comes first, since its evaluation adds to it and its checkpoint holds it.
                values = await self.recorder.record(step)
                self.autoscaler.step_done(values)
                # Before the version is published, or producers could move past it and would have to go back.
                self.evaluator.start_if_due(step.number)
                # Before anything is written, so that producers load the version meanwhile.
                if self.spec.has_producers:
                    with self.stats.phase("publish_wait"):
                        await self.publisher.publish(step.number)
                await self.checkpointer.export_if_due()
            # It needs no turn, so colocated producers generate meanwhile. The last step is saved below.
            if not self.source.finished:
                await self.checkpointer.save_if_due()
                if self.wants_spares:  # no sooner, or their imports would slow the start
                    self.consumers.prepare_spares()
            last_step = step.number
            del step  # its groups are much of the driver's memory
        self.monitor.update(stage="Finishing")
        await self._between_steps(self.evaluator.finish(last_step))
        await self.checkpointer.finish(*self.source.settle())

    async def _begin(self, start: Checkpoint | None) -> None:
        self.evaluator.start_if_due(step_of(start))
        async with self.consumers.turn():
            with self.timeline.span("start"):
                for notice in await self.consumers.start(start.shards if start else None):
                    log.warning("%s", notice)
            if self.spec.has_producers:
                await self.publisher.publish(step_of(start))  # resumed producers wait for these weights
        self.monitor.training()
        self.recorder.start_clock()

    async def _next_step(self) -> TrainingStep | None:
        began = time.monotonic()
        step = await self.source.next_step()
        # Evaluations run one at a time, and colocated producers may have no group out in the consumers' turn.
        if step and (self.evaluator.is_due(step.number) or self.spec.producers.colocate):
            await self.evaluator.wait()
        self.stats.total("time/consumer_idle", time.monotonic() - began)
        return step

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        asked = time.monotonic()
        async with self.consumers.turn():
            began = time.monotonic()
            yield
            ended = time.monotonic()
        self.stats.total("time/handover", began - asked + time.monotonic() - ended)

    async def _train(self, step: TrainingStep) -> None:
        with self.stats.phase("train"):
            packed = await self.prefetcher.packed(step)
            stats = await train_packed(packed, self.spec, self.consumers.trainers, step.total)
        self.stats.merge(stats)
        await self.checkpointer.trained(step)

    async def _between_steps(self, work: Coroutine[Any, Any, T]) -> T:
        """Awaits the work. If a signal, a drain or an error ends the attempt meanwhile, it saves what is trained."""
        working = asyncio.ensure_future(work)
        stopping = asyncio.ensure_future(self.stop.wait())
        try:
            await asyncio.wait([working, stopping, self.drained], return_when=asyncio.FIRST_COMPLETED)
            if self.stop.is_set():
                raise Interrupted
            if self.drained.done():
                raise self.drained.result()
            return working.result()
        except (Interrupted, Exception) as error:
            working.cancel()
            if self.checkpointer.has_trained:
                if not isinstance(error, Interrupted | TrainerLost):
                    log.info("The run cannot go on. Saving what it has trained, before telling why.")
                await self.evaluator.wind_up()
                await self.checkpointer.save_now()
            raise
        finally:
            working.cancel()
            stopping.cancel()


@asynccontextmanager
async def run_producers(plan: Plan, cluster: Cluster, monitor: Monitor, alone: bool) -> AsyncIterator[Dispatcher]:
    """The outer lifetime: the producers, and the versions that they load. `alone` says that nothing will be trained."""
    monitor.update(producers=0)
    is_repeatable = plan.engine == "transformers" and (alone or plan.spec.staleness_bound == 0)
    async with cluster.producers(monitor.update, alone) as arrivals, background_tasks() as tasks:
        dispatcher = Dispatcher(monitor, tasks, plan.spec.rollout.timeout_seconds, lockstep=is_repeatable)
        if plan.spec.has_producers:  # otherwise none is started, since nothing waits for its arrival
            tasks.create_task(dispatcher.serve(arrivals))
        yield dispatcher


async def train_generation(
    start: Checkpoint | None,
    plan: Plan,
    run: RunFolder,
    cluster: Cluster,
    dispatcher: Dispatcher,
    autoscaler: Autoscaler,
    monitor: Monitor,
    stop: asyncio.Event,
    wants_spares: bool,
) -> None:
    """The inner lifetime: builds all that training changes, from a checkpoint if any, and trains to the end."""
    spec = plan.spec
    ledger_state = start.ledger_state if start else LedgerState()
    if recipe_of(spec).retire_above is None:  # taking the field away brings the prompts back
        ledger_state = replace(ledger_state, retired=frozenset())
    ledger = Ledger(ledger_state, plan.last_position, plan.data.train)
    buffer = Buffer(spec, plan.data.train.prompt, ledger, step_of(start))
    stats = Stats()
    take_over = partial(resuming.take_over, run, start)
    with dispatcher.weights.generation(), closing(Logs(run, spec.tracking, monitor.name)) as logs:
        history = logs.restore(start.folder) if start else []
        if run.has_begun:
            logs.open()
        monitor.begin(spec, history)
        monitor.update(stage="Starting", step=buffer.version, total_steps=buffer.total_steps)
        evaluated = {line["step"] for line in history if has_evaluation(line)}
        del history  # that of a long run is large
        async with cluster.consumers() as consumers, background_tasks() as tasks:
            with dispatcher.rollouts(buffer, evaluate_only=spec.is_supervised) as rollouts:
                source: StepSource = DatasetSteps(buffer, plan.demonstrations) if plan.demonstrations else rollouts
                tasks.create_task(consumers.watch())
                checkpointer = Checkpointer(plan, run, start, consumers, logs, monitor, stats, tasks, stop, take_over)
                loop = Loop(
                    spec=spec,
                    source=source,
                    consumers=consumers,
                    prefetcher=Prefetcher(spec, run.root.url, plan.rooms, source, consumers, tasks),
                    recorder=Recorder(spec, dispatcher, logs, monitor, stats),
                    autoscaler=autoscaler,
                    evaluator=Evaluator(spec, plan.data.eval, evaluated, dispatcher, logs, monitor, tasks),
                    publisher=Publisher(dispatcher.weights, consumers.publish, dispatcher.published, stats, tasks),
                    checkpointer=checkpointer,
                    monitor=monitor,
                    timeline=logs.timeline,
                    stats=stats,
                    stop=stop,
                    drained=tasks.create_task(consumers.drained()),
                    wants_spares=wants_spares,
                )
                await loop.run(start)


async def train(
    plan: Plan, run: RunFolder, cluster: Cluster, monitor: Monitor, stop: asyncio.Event, retries: int | None
) -> None:
    """Runs a job, with a new attempt when a worker is lost or out of memory, or a checkpoint proves damaged.

    `retries` is as in `Attempts`.
    """
    gc.set_threshold(GC_THRESHOLD)
    attempts = Attempts(plan, run, monitor, stop, retries)
    dispatcher = None
    async with AsyncExitStack() as producers:
        while True:
            try:
                start = await attempts.begin()
                plan = attempts.plan
                if not dispatcher:
                    dispatcher = await producers.enter_async_context(run_producers(plan, cluster, monitor, alone=False))
                    autoscaler = Autoscaler(plan.spec, dispatcher, monitor)  # what it knows is of these producers
                await train_generation(start, plan, run, cluster, dispatcher, autoscaler, monitor, stop, retries != 0)
                return
            except (DamagedCheckpoint, WorkerLost) as error:
                await attempts.go_on_after(error)
                if not keeps_producers(error):
                    await producers.aclose()
                    dispatcher = None
            finally:
                run.withdraw()


async def evaluate(evaluation: Evaluation, plan: Plan, cluster: Cluster, monitor: Monitor) -> None:
    """Runs an evaluation of version 0, the model as it is, with no consumers."""
    async with run_producers(plan, cluster, monitor, alone=True) as dispatcher:
        dispatcher.start_evaluation(evaluation)
        await dispatcher.wait_for_evaluation()
        dispatcher.check()
    values = evaluation.values()
    for name in plan.data.eval:
        if f"eval/{name}/reward/avg" not in values:
            raise UserError(f"Every prompt of {name} failed. The last cause: {evaluation.last_error}")


class _BodyDone(Exception):
    """Raised at the end of a task group's block, to cancel its tasks."""


@asynccontextmanager
async def background_tasks() -> AsyncIterator[asyncio.TaskGroup]:
    """Tasks that end with the block. The first error, theirs or the block's, ends all and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as tasks:
            yield tasks
            raise _BodyDone
    except BaseExceptionGroup as group:
        for error in group.exceptions:
            if not isinstance(error, _BodyDone):
                raise error from error.__cause__
