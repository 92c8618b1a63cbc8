"""Gathers a trained step's stats, and hands them to the logs, the monitor and the resizer."""

import asyncio
import time

from rljob.driver.buffer import TrainingStep
from rljob.driver.dispatcher import Dispatcher
from rljob.driver.logs import Logs
from rljob.driver.measures import step_stats, step_values
from rljob.driver.status import Monitor
from rljob.stats.summary import Stats
from rljob_api.job import Spec
from rljob_api.roles import PRODUCER


class Recorder:
    """Gathers a trained step's stats, and hands them to the logs and the monitor."""

    def __init__(self, spec: Spec, dispatcher: Dispatcher, logs: Logs, monitor: Monitor, stats: Stats) -> None:
        """`stats` is where the driver's other parts record theirs, for the step to come."""
        self._spec = spec
        self._dispatcher = dispatcher
        self._logs = logs
        self._monitor = monitor
        self._stats = stats
        self._step_began = time.monotonic()

    def start_clock(self) -> None:
        """The first step begins now. Of what the producers did before, only the timeline tells."""
        self._stats.spans.merge(self._dispatcher.take_stats().spans)
        self._step_began = time.monotonic()

    async def record(self, step: TrainingStep) -> dict[str, float]:
        """Returns the step's line of `metrics.jsonl`."""
        stats = self._take_stats(step)
        values = step_values(stats)
        self._logs.timeline.add(stats.spans)
        await asyncio.to_thread(self._logs.add_step, step.number, values, step.entries)
        episodes = self._spec.tracking.episodes
        if step.number == 1 or step.number % episodes.every_steps == 0:
            name = f"step-{step.number}"
            await asyncio.to_thread(self._logs.add_episodes, name, step.number, step.outcomes(), episodes.limit)
        self._monitor.step_done(step.number, step.total, values, step.entries)
        return values

    def _take_stats(self, step: TrainingStep) -> Stats:
        spec = self._spec
        stats = self._stats.take()
        stats.merge(step_stats(step, spec))
        stats.merge(self._dispatcher.take_stats())
        held = {role: pods.replicas * pods.gpus for role, pods in spec.worker_roles.items()}
        engines = self._dispatcher.producer_count  # those that are up, whatever the spec says
        held[PRODUCER] = engines * spec.producers.parallelism.tensor if spec.producers.gpus else 0
        for role, count in held.items():
            stats.total(f"accelerators/{role}", count)
        now = time.monotonic()
        stats.total("time/step", now - self._step_began)
        self._step_began = now
        return stats
