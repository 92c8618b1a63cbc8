"""The one training loop, synchronous or not."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from rljob.driver.buffer import Step
from rljob.driver.checkpoints import Checkpoint
from rljob.driver.context import Context
from rljob.driver.evaluator import Evaluator
from rljob.driver.publisher import Publisher
from rljob.driver.recorder import Recorder
from rljob.driver.saver import Saver
from rljob.driver.train_step import train_step
from rljob.errors import Interrupted

log = logging.getLogger(__name__)
T = TypeVar("T")


class Loop:
    def __init__(self, context: Context, start: Checkpoint | None, stop: asyncio.Event) -> None:
        self._start = start
        self._context, self._stop = context, stop
        self._evaluator, self._publisher = Evaluator(context), Publisher(context)
        self._recorder = Recorder(context)
        self._saver = Saver(context, start, stop)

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

    async def _next_step(self) -> Step | None:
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

    async def _train(self, step: Step) -> None:
        context = self._context
        workers, folder = context.consumers.workers, context.run.root.url
        with context.stats.phase("train"):
            context.stats.merge(await train_step(step.groups, context.spec, workers, step.number, step.total, folder))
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
