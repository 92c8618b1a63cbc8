"""Keeps a producer in every seat, for as long as the seat exists."""

import asyncio
import contextlib
import itertools
import logging
import pickle
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rljob.cluster.actors import ProducerActor, Setup
from rljob.cluster.calls import answer, spawn
from rljob.cluster.placement import Placement, Seat
from rljob.cluster.trainers import RankGroup, Turns, place_all
from rljob.core.episode import Group, Task
from rljob.errors import ProducerCrashed, UserError, WorkerFailed, WorkerLost

log = logging.getLogger(__name__)

SEAT_CHECK_SECONDS = 1  # Ray tells a driver nothing when a node joins
FAILED_STARTS = 3  # in a row in one seat
CLOSE_SECONDS = 5
COLOCATED_START_SECONDS = 1800  # training waits for such a start


class RayProducer:
    def __init__(self, name: str, actor: Any, pod: str = "", turns: Turns | None = None) -> None:
        self.name, self.pod = name, pod
        self._actor = actor
        self._turn = turns.producing if turns else contextlib.nullcontext
        self._start_seconds = COLOCATED_START_SECONDS if turns else None
        self._keys = itertools.count()
        self._submissions: dict[int, Awaitable[None]] = {}

    async def start(self, setup: Setup, judges: Mapping[str, Sequence[Any]] | None = None) -> None:
        """`judges` has the actors of each reward model's role."""
        try:
            async with self._turn(), asyncio.timeout(self._start_seconds):
                await answer(self._actor.start.remote(setup, judges or {}), self.name)
        except TimeoutError:
            raise WorkerLost(f"{self.name} did not start within {COLOCATED_START_SECONDS} s.") from None

    def submit(self, tasks: Sequence[Task]) -> list[int]:
        keyed = {next(self._keys): task for task in tasks}
        self._submissions |= dict.fromkeys(keyed, self._actor.submit.remote(keyed))
        return list(keyed)

    async def result(self, key: int) -> Group:
        try:
            await self._call(self._submissions.pop(key))  # an async actor may take calls out of order
            return pickle.loads(await self._call(self._actor.result.remote(key)))
        except asyncio.CancelledError:
            self._actor.abandon.remote(key)
            raise

    async def load(self, version: int, handles: Sequence[Any]) -> None:
        async with self._turn():
            await self._call(self._actor.load.remote(version, list(handles)))

    async def sleep(self) -> None:
        await self._call(self._actor.sleep.remote())

    async def wake(self) -> None:
        await self._call(self._actor.wake.remote())

    async def watch(self) -> None:
        await self._call(self._actor.watch.remote())

    def dismiss(self) -> None:
        ray.kill(self._actor)

    async def close(self) -> None:
        with contextlib.suppress(WorkerLost, TimeoutError):
            await asyncio.wait_for(self._call(self._actor.close.remote()), CLOSE_SECONDS)

    async def _call(self, call: Awaitable[Any]) -> Any:
        try:
            return await answer(call, self.name)
        except WorkerFailed as error:  # nothing is known of its state now, and a new one costs little
            raise ProducerCrashed(str(error), error.out_of_memory) from None


class ProducerPool:
    def __init__(
        self, placement: Placement, setup: Callable[..., Setup], judges: Mapping[str, RankGroup], turns: Turns | None
    ) -> None:
        """`judges` are the reward models that have pods of their own."""
        self._placement = placement
        self._setup = setup
        self._judges = judges
        self._turns = turns
        self._keepers: dict[Seat, asyncio.Task[None]] = {}
        self._watchers: list[asyncio.Task[None]] = []
        self._up: set[Any] = turns.producers if turns else set()
        self._any_started = False
        self._arrivals: asyncio.Queue[RayProducer | Exception] = asyncio.Queue()
        self._numbers = itertools.count()

    async def start(self, seats: set[Seat] | None, nodes: Mapping[str, list[str]]) -> None:
        """With no seats given, they are where the placement finds them, now and later. `nodes` are the judges'."""
        await place_all(self._judges.values(), nodes)
        self._fill(seats or await asyncio.to_thread(self._placement.seats))
        self._watchers += [asyncio.create_task(self._watch_judge(group)) for group in self._judges.values()]
        if self._placement.managed and not seats:
            self._watchers.append(asyncio.create_task(self._watch_seats()))
        await asyncio.gather(*(group.start() for group in self._judges.values()))

    async def next_arrivals(self, everyone: bool = False) -> list[RayProducer]:
        producers: list[RayProducer] = []
        while len(producers) < (len(self._keepers) if everyone else 1):
            if isinstance(arrival := await self._arrivals.get(), Exception):
                raise arrival
            producers.append(arrival)
        return producers

    async def aclose(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*(producer.close() for producer in self._up))
        for keeper in self._keepers.values():
            keeper.cancel()
        await asyncio.gather(*self._keepers.values(), return_exceptions=True)
        for group in self._judges.values():
            group.close()

    async def _watch_judge(self, group: RankGroup) -> None:
        try:
            await group.watch()
        except WorkerLost as error:
            self._arrivals.put_nowait(error)

    async def _watch_seats(self) -> None:
        while True:
            await asyncio.sleep(SEAT_CHECK_SECONDS)
            try:
                self._fill(await asyncio.to_thread(self._placement.seats))
            except Exception as error:
                self._arrivals.put_nowait(WorkerLost(f"The Ray head does not answer: {error}"))
                return

    def _fill(self, seats: set[Seat]) -> None:
        for seat in self._keepers.keys() - seats:
            self._keepers.pop(seat).cancel()
        for seat in seats - self._keepers.keys():
            self._keepers[seat] = asyncio.create_task(self._keep(seat, len(seats)))

    async def _keep(self, seat: Seat, seats: int) -> None:
        threads = seat.threads or self._placement.shared_threads(seats)
        setup = self._setup(threads=threads, accelerated=self._placement.spec.engine_pods.gpus > 0, env=seat.env)
        judges = {role: group.actors for role, group in self._judges.items()}
        strategy = NodeAffinitySchedulingStrategy(seat.node, soft=False) if seat.node else "DEFAULT"
        failures = 0
        while True:
            actor = spawn(ProducerActor, self._placement.producer_resources(seat), strategy)
            producer = RayProducer(f"producer {next(self._numbers)}", actor, seat.pod, self._turns)
            try:
                await producer.start(setup, judges)
                failures = 0
                await self._serve(producer)
            except (UserError, WorkerLost, RuntimeError) as error:
                failures += 1
                if self._is_hopeless(error, failures):
                    self._arrivals.put_nowait(error)
                    return
                log.warning("A producer did not start, and will be tried again: %s", error)
            finally:
                producer.dismiss()
            await asyncio.sleep(min(2**failures - 1, 60))

    def _is_hopeless(self, error: Exception, failures: int) -> bool:
        if isinstance(error, UserError) and not self._any_started:
            return True
        if not self._placement.managed:
            return failures >= FAILED_STARTS
        # A pod that dies is the operator's to replace or report, and one bad node must not end a run that has others.
        died = isinstance(error.__cause__, ray.exceptions.RayError)
        return failures >= FAILED_STARTS and not died and not self._up

    async def _serve(self, producer: RayProducer) -> None:
        self._any_started = True
        self._up.add(producer)
        self._arrivals.put_nowait(producer)
        try:
            with contextlib.suppress(WorkerLost):
                await producer.watch()
        finally:
            self._up.remove(producer)
