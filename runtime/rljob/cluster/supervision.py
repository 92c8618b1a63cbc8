"""Watches workers from the driver: takes their pulses, and finds and examines a rank that hangs."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rljob.cluster.actors import Worker
from rljob.cluster.calls import Handle, T
from rljob.cluster.placement import DeviceInfo
from rljob.driver.hangs import HangDetector, hang_seconds
from rljob.processes.heartbeat import Pulse, WorkerProcess

log = logging.getLogger(__name__)

PULSE_SECONDS = 5
STOPPED_SECONDS = 15  # of silence, after which a rank is looked at from outside
EXAMINE_SECONDS = 30


@dataclass(frozen=True, eq=False)
class Rank:
    """An actor of a role, and where it runs."""

    role: str
    actor: Handle[Worker]
    location: DeviceInfo


class Supervisor:
    """Takes the workers' pulses, and calls `moved` whenever one has moved."""

    def __init__(self, progress_deadline_seconds: float, moved: Callable[[], None]) -> None:
        self._limit = hang_seconds(progress_deadline_seconds)
        self._period = min(PULSE_SECONDS, self._limit / 10)
        self._moved = moved
        self._detector: HangDetector[Rank] = HangDetector([], self._limit)

    @asynccontextmanager
    async def following(self, actors: Iterable[Handle[Worker]]) -> AsyncIterator[None]:
        """For other workers while they load a model. A trainer may be waiting for the same download."""

        def heard(pulse: Pulse) -> None:
            if pulse.has_moved:
                self._detector.moved()

        pulses = asyncio.gather(*(self._take_pulses(actor, heard) for actor in actors))
        try:
            yield
        finally:
            _cancel(pulses)

    async def hung_rank(self, ranks: Sequence[Rank]) -> tuple[Rank, str]:
        """Returns once a rank hangs, with a sentence on it. Its stack is then in the log."""
        detector = self._detector = HangDetector(ranks, self._limit)
        pulses = asyncio.gather(*(self._take_pulses(rank.actor, partial(detector.heard, rank)) for rank in ranks))
        try:
            rank, symptom = await self._first_hang(detector)
        finally:
            _cancel(pulses)
        stack = await _from_outside(rank, WorkerProcess.stack)
        log.warning("The stack of %s:\n%s", rank.actor.name, stack or "It could not be read.")
        return rank, f"{rank.actor.name} hangs: {symptom}."

    async def _first_hang(self, detector: HangDetector[Rank]) -> tuple[Rank, str]:
        examined: set[Rank] = set()  # in their present silence
        while True:
            await asyncio.sleep(self._period)
            detector.tick(self._period)
            if rank := detector.culprit():
                return rank, f"no trainer has made progress for {self._limit:.0f} s"
            silent = detector.silent_for(STOPPED_SECONDS)
            examined.intersection_update(silent)
            if rank := next((each for each in silent if each not in examined), None):
                examined.add(rank)
                if await _from_outside(rank, WorkerProcess.is_stopped):
                    return rank, "its process has been stopped"

    async def _take_pulses(self, actor: Handle[Worker], heard: Callable[[Pulse], None]) -> None:
        with suppress(RayError):  # its death is for others to report
            while True:
                pulse = await actor.send(Worker.pulse)
                heard(pulse)
                if pulse.has_moved:
                    self._moved()
                await asyncio.sleep(self._period)


def _cancel(gathered: asyncio.Future) -> None:
    gathered.cancel()
    gathered.add_done_callback(lambda done: done.cancelled() or done.exception())  # or asyncio would log it


@ray.remote(num_cpus=0, max_retries=0)
def _examine(look: Callable[[WorkerProcess], T], process: WorkerProcess) -> T:
    return look(process)


async def _from_outside(rank: Rank, look: Callable[[WorkerProcess], T]) -> T | None:
    """Looks at a rank's process from another on its node. None if the node does not answer."""
    strategy = NodeAffinitySchedulingStrategy(rank.location.node, soft=False)
    with suppress(RayError, TimeoutError):
        async with asyncio.timeout(EXAMINE_SECONDS):
            return await _examine.options(scheduling_strategy=strategy).remote(look, rank.location.process)
    return None
