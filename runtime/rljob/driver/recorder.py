"""Gathers a trained step's stats, and hands them to the logs, the monitor and the resizer."""

import asyncio
import time

from rljob.driver.autoscaler import Autoscaler
from rljob.driver.buffer import TrainingStep
from rljob.driver.context import Context
from rljob.driver.measures import step_values
from rljob.stats.summary import Stats
from rljob_api.roles import PRODUCER


class Recorder:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._resizer = Autoscaler(context.spec, context.rollouts, context.monitor)
        self._step_began = time.monotonic()

    def start_clock(self) -> None:
        """The first step begins now. Of what the producers did before, only the timeline tells."""
        self._context.stats.spans.merge(self._context.rollouts.take_stats().spans)
        self._step_began = time.monotonic()

    async def record(self, step: TrainingStep) -> None:
        logs, episodes = self._context.logs, self._context.spec.tracking.episodes
        stats = self._take_stats(step)
        values = step_values(stats)
        logs.timeline.add(stats.spans)
        await asyncio.to_thread(logs.add_step, step.number, values, step.entries)
        if step.number == 1 or step.number % episodes.every_steps == 0:
            name = f"step-{step.number}"
            await asyncio.to_thread(logs.add_episodes, name, step.number, step.outcomes(), episodes.limit)
        self._context.monitor.step_done(step.number, step.total, values, step.entries)
        self._resizer.step_done(values)

    def _take_stats(self, step: TrainingStep) -> Stats:
        spec, stats = self._context.spec, self._context.stats.take()
        stats.merge(step.measure(spec))
        stats.merge(self._context.rollouts.take_stats())
        held = {role: pods.replicas * pods.gpus for role, pods in spec.worker_roles.items()}
        engines = self._context.monitor.progress.producers  # those that are up, whatever the spec says
        held[PRODUCER] = engines * spec.producers.parallelism.tensor if spec.producers.gpus else 0
        for role, count in held.items():
            stats.total(f"accelerators/{role}", count)
        began, self._step_began = self._step_began, time.monotonic()
        stats.total("time/step", self._step_began - began)
        return stats
