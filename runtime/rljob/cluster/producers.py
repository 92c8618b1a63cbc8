"""The producers on Ray: a pool that keeps one in every slot, and the `Cluster` that puts the trainers beside them."""

import asyncio
import itertools
import logging
import math
import pickle
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, closing, nullcontext, suppress
from dataclasses import replace
from typing import Any

from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rljob.cluster.actors import ProducerActor, RewardModelActor, RewardModelCopies, WorkerConfig
from rljob.cluster.calls import Handle, T, result_of
from rljob.cluster.colocation import ColocationLock
from rljob.cluster.placement import Placement, Slot
from rljob.cluster.ranks import RankGroup, place_all
from rljob.cluster.supervision import Supervisor
from rljob.cluster.trainers import RayConsumers
from rljob.core.episode import Group, Task
from rljob.driver.protocols import Consumers, ProducerHandle
from rljob.errors import ProducerCrashed, ProducerLeft, UserError, WorkerFailed, WorkerLost
from rljob_api.roles import reward_role

log = logging.getLogger(__name__)

SLOT_CHECK_SECONDS = 1  # Ray tells a driver nothing when a node joins
FAILED_STARTS = 3  # in a row in one slot
CLOSE_SECONDS = 5
COLOCATED_START_SECONDS = 1800  # training waits for such a start


class RayProducer:
    """The driver's `ProducerHandle`, on Ray."""

    def __init__(self, actor: Handle[ProducerActor], pod: str, lock: ColocationLock | None) -> None:
        self.name = actor.name
        self.pod = pod
        self.has_left = False  # its slot has gone
        self._actor = actor
        self._lock = lock
        self._turn = lock.producing if lock else nullcontext
        self._start_seconds = COLOCATED_START_SECONDS if lock else None
        self._keys = itertools.count()
        self._submissions: dict[int, Awaitable[None]] = {}

    async def start(self, config: WorkerConfig, reward_models: RewardModelCopies) -> None:
        if self._lock:
            await self._actor.call(ProducerActor.warm_up, config)
        try:
            async with self._turn(), asyncio.timeout(self._start_seconds):
                if self._lock:
                    config = config.beside(self._lock.residency)
                await self._actor.call(ProducerActor.start, config, reward_models)
        except TimeoutError:
            raise WorkerLost(f"{self.name} did not start within {COLOCATED_START_SECONDS} s.") from None

    def submit(self, tasks: Sequence[Task]) -> list[int]:
        keyed = {next(self._keys): task for task in tasks}
        self._submissions |= dict.fromkeys(keyed, self._actor.send(ProducerActor.submit, keyed))
        return list(keyed)

    async def result(self, key: int) -> Group:
        try:
            await self._result(self._submissions.pop(key))  # an async actor may take calls out of order
            return pickle.loads(await self._result(self._actor.send(ProducerActor.result, key)))
        except asyncio.CancelledError:
            self._actor.send(ProducerActor.abandon, key)
            raise

    async def load(self, version: int, handles: Sequence[Any]) -> None:
        async with self._turn():
            await self._result(self._actor.send(ProducerActor.load, version, list(handles)))

    async def sleep(self, keep_weights: bool) -> None:
        await self._result(self._actor.send(ProducerActor.sleep, keep_weights))

    async def wake(self) -> None:
        await self._result(self._actor.send(ProducerActor.wake))

    async def watch(self) -> None:
        await self._result(self._actor.send(ProducerActor.watch))

    def dismiss(self) -> None:
        self._actor.kill()

    async def close(self) -> None:
        with suppress(WorkerLost, TimeoutError):
            await asyncio.wait_for(self._result(self._actor.send(ProducerActor.close)), CLOSE_SECONDS)

    async def _result(self, call: Awaitable[T]) -> T:
        try:
            return await result_of(call, self.name)
        except WorkerFailed as error:  # nothing is known of its state now, and a new one costs little
            raise ProducerCrashed(str(error), error.out_of_memory) from None
        except WorkerLost:
            if self.has_left:
                raise ProducerLeft(f"{self.name.capitalize()} has left with its pod.") from None
            raise


def reward_model_groups(placement: Placement) -> dict[int, RankGroup[RewardModelActor]]:
    """The reward models that have pods of their own, by the reward's index."""
    spec = placement.spec
    apart = [index for index in range(len(spec.rewards)) if reward_role(index) in spec.worker_roles]
    return {index: RankGroup(RewardModelActor, reward_role(index), placement) for index in apart}


async def start_reward_models(groups: Iterable[RankGroup[RewardModelActor]], job: WorkerConfig) -> None:
    starts = (group.each("load the model", RewardModelActor.start, group.configured(job)) for group in groups)
    await asyncio.gather(*starts)


class ProducerPool:
    """Keeps a producer in every slot for as long as the slot exists, and the reward models that they share."""

    def __init__(
        self, job: WorkerConfig, placement: Placement, lock: ColocationLock | None, supervisor: Supervisor
    ) -> None:
        self._supervisor = supervisor
        self._job = job
        self._placement = placement
        self._lock = lock
        self._reward_models = reward_model_groups(placement)
        self._keepers: dict[Slot, asyncio.Task[None]] = {}
        self._watchers: list[asyncio.Task[None]] = []
        self._up: set[Any] = lock.producers if lock else set()
        self._any_started = False
        self._last_start_failed = False  # in any slot
        self._arrivals: asyncio.Queue[RayProducer | Exception] = asyncio.Queue()
        self._numbers = itertools.count()

    async def start(self, colocated: asyncio.Queue[set[Slot]] | None, nodes: Mapping[str, list[str]]) -> None:
        """Fills the slots that the queue brings, or else the placement, now and later. `nodes` are chosen by role."""
        await place_all(self._reward_models.values(), nodes)
        self._fill(await (colocated.get() if colocated else asyncio.to_thread(self._placement.slots)))
        for group in self._reward_models.values():
            self._watchers.append(asyncio.create_task(self._watch_reward_model(group)))
        if colocated:
            self._watchers.append(asyncio.create_task(self._follow_consumers(colocated)))
        elif self._placement.managed:
            self._watchers.append(asyncio.create_task(self._watch_slots()))
        async with self._supervisor.following(each for group in self._reward_models.values() for each in group.actors):
            await start_reward_models(self._reward_models.values(), self._job)

    async def next_arrivals(self, everyone: bool = False) -> list[RayProducer]:
        """Waits for one more producer to come up, or for one in every slot. Raises what made the pool give up."""
        producers: list[RayProducer] = []
        while len(producers) < (len(self._keepers) if everyone else 1):
            arrival = await self._arrivals.get()
            if isinstance(arrival, Exception):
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
        for group in self._reward_models.values():
            group.close()

    async def _watch_reward_model(self, group: RankGroup) -> None:
        try:
            await group.watch()
        except WorkerLost as error:
            self._arrivals.put_nowait(error)

    async def _follow_consumers(self, slots: asyncio.Queue[set[Slot]]) -> None:
        while True:
            self._fill(await slots.get())

    async def _watch_slots(self) -> None:
        while True:
            await asyncio.sleep(SLOT_CHECK_SECONDS)
            try:
                self._fill(await asyncio.to_thread(self._placement.slots))
            except Exception as error:
                self._arrivals.put_nowait(WorkerLost(f"The Ray head does not answer: {error}"))
                return

    def _fill(self, slots: set[Slot]) -> None:
        for slot in self._keepers.keys() - slots:
            self._keepers.pop(slot).cancel()
        for slot in slots - self._keepers.keys():
            self._keepers[slot] = asyncio.create_task(self._keep(slot, len(slots)))

    async def _keep(self, slot: Slot, slots: int) -> None:
        """Starts a producer in the slot, and another whenever that one ends. The pool has `slots` in all."""
        config = replace(self._job, threads=slot.threads or self._placement.shared_threads(slots), env=slot.env)
        reward_models = {index: group.actors for index, group in self._reward_models.items()}
        strategy = NodeAffinitySchedulingStrategy(slot.node, soft=False) if slot.node else "DEFAULT"
        failures = 0
        while True:
            name = f"producer {next(self._numbers)}"
            actor = Handle(ProducerActor, name, self._placement.producer_resources(slot), strategy)
            producer = RayProducer(actor, slot.pod, self._lock)
            try:
                # Starts that die again and again must not hold the job's progress deadline off.
                async with self._supervisor.following([] if self._last_start_failed else [actor]):
                    await producer.start(config, reward_models)
                failures = 0
                await self._serve(producer)
            except asyncio.CancelledError:
                producer.has_left = True
                raise
            except (UserError, WorkerLost, RuntimeError) as error:
                self._last_start_failed = True
                if slot.pod:  # if that was being removed, this task is cancelled meanwhile
                    await asyncio.sleep(2 * SLOT_CHECK_SECONDS)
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
        died = isinstance(error.__cause__, RayError)
        return failures >= FAILED_STARTS and not died and not self._up

    async def _serve(self, producer: RayProducer) -> None:
        self._any_started = True
        self._last_start_failed = False
        self._up.add(producer)
        self._arrivals.put_nowait(producer)
        try:
            with suppress(WorkerLost):
                await producer.watch()
        finally:
            self._up.remove(producer)


class RayCluster:
    """The driver's `Cluster`, on Ray."""

    def __init__(self, job: WorkerConfig, embedded: bool, managed: bool) -> None:
        self.placement = Placement(job.spec, embedded, managed)
        self._job = job
        self._consumers: RayConsumers
        self._lock: ColocationLock | None = None
        self._nodes: dict[str, list[str]] = {}

    @asynccontextmanager
    async def producers(
        self, moved: Callable[[], None], alone: bool = False
    ) -> AsyncIterator[AsyncIterator[Sequence[ProducerHandle]]]:
        demand = self._job.demand
        if demand and self._lock and self._lock.was_crowded:  # in the last attempt
            self._job = replace(self._job, demand=replace(demand, training=math.inf))
        self._lock = ColocationLock(bool(demand)) if self._job.spec.takes_turns and not alone else None
        self._nodes = await asyncio.to_thread(self.placement.chosen_nodes)
        supervisor = Supervisor(self._job.spec.progress_deadline_seconds, moved)
        self._consumers = RayConsumers(self._job, self.placement, self._nodes, self._lock, supervisor)
        with closing(self._consumers):
            async with (
                aclosing(ProducerPool(self._job, self.placement, self._lock, supervisor)) as pool,
                aclosing(self._arrivals(pool, alone)) as arrivals,
            ):
                yield arrivals

    @asynccontextmanager
    async def consumers(self) -> AsyncIterator[Consumers]:
        async with self._consumers.generation():
            yield self._consumers

    async def _arrivals(self, pool: ProducerPool, alone: bool) -> AsyncGenerator[list[RayProducer], None]:
        # Where roles share nodes, scattered producers could leave no node with room for a consumer.
        if not alone and (self._lock or not self.placement.managed):
            await self._consumers.placed.wait()
        await pool.start(self._consumers.colocated_slots if self._lock else None, self._nodes)
        # Which producers share the first prompts must not depend on timing if a run is to repeat.
        yield await pool.next_arrivals(everyone=self.placement.embedded)
        while True:
            yield await pool.next_arrivals()
