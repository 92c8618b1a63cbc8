"""Keeps a producer in every slot, for as long as the slot exists.

The driver's `Cluster`, on Ray.
"""

import asyncio
import contextlib
import itertools
import logging
import pickle
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, closing
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rljob.cluster.actors import ProducerActor, WorkerConfig, answer, spawn
from rljob.cluster.placement import Placement, Slot, colocated_slots
from rljob.cluster.trainers import ColocationLock, RankGroup, RayConsumers, place_all
from rljob.core.episode import Group, Task
from rljob.driver.preflight import Plan
from rljob.driver.protocols import Consumers, ProducerHandle
from rljob.errors import ProducerCrashed, UserError, WorkerFailed, WorkerLost
from rljob_api.roles import CONSUMER, CRITIC, REFERENCE, VISION, reward_role

log = logging.getLogger(__name__)

SLOT_CHECK_SECONDS = 1  # Ray tells a driver nothing when a node joins
FAILED_STARTS = 3  # in a row in one slot
CLOSE_SECONDS = 5
COLOCATED_START_SECONDS = 1800  # training waits for such a start


class RayProducer:
    def __init__(self, name: str, actor: Any, pod: str = "", lock: ColocationLock | None = None) -> None:
        self.name, self.pod = name, pod
        self._actor = actor
        self._turn = lock.producing if lock else contextlib.nullcontext
        self._start_seconds = COLOCATED_START_SECONDS if lock else None
        self._keys = itertools.count()
        self._submissions: dict[int, Awaitable[None]] = {}

    async def start(self, setup: WorkerConfig, reward_models: Mapping[str, Sequence[Any]] | None = None) -> None:
        """`reward_models` has the actors of each reward model's role."""
        try:
            async with self._turn(), asyncio.timeout(self._start_seconds):
                await answer(self._actor.start.remote(setup, reward_models or {}), self.name)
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
        self,
        placement: Placement,
        setup: Callable[..., WorkerConfig],
        reward_models: Mapping[str, RankGroup],
        lock: ColocationLock | None,
    ) -> None:
        """`reward_models` are the reward models that have pods of their own."""
        self._placement = placement
        self._setup = setup
        self._reward_models = reward_models
        self._lock = lock
        self._keepers: dict[Slot, asyncio.Task[None]] = {}
        self._watchers: list[asyncio.Task[None]] = []
        self._up: set[Any] = lock.producers if lock else set()
        self._any_started = False
        self._arrivals: asyncio.Queue[RayProducer | Exception] = asyncio.Queue()
        self._numbers = itertools.count()

    async def start(self, slots: set[Slot] | None, nodes: Mapping[str, list[str]]) -> None:
        """With no slots given, they are where the placement finds them, now and later. `nodes` are the reward_models'."""
        await place_all(self._reward_models.values(), nodes)
        self._fill(slots or await asyncio.to_thread(self._placement.slots))
        self._watchers += [
            asyncio.create_task(self._watch_reward_model(group)) for group in self._reward_models.values()
        ]
        if self._placement.managed and not slots:
            self._watchers.append(asyncio.create_task(self._watch_slots()))
        await asyncio.gather(*(group.start() for group in self._reward_models.values()))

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
        for group in self._reward_models.values():
            group.close()

    async def _watch_reward_model(self, group: RankGroup) -> None:
        try:
            await group.watch()
        except WorkerLost as error:
            self._arrivals.put_nowait(error)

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
        threads = slot.threads or self._placement.shared_threads(slots)
        setup = self._setup(threads=threads, accelerated=self._placement.spec.engine_pods.gpus > 0, env=slot.env)
        reward_models = {role: group.actors for role, group in self._reward_models.items()}
        strategy = NodeAffinitySchedulingStrategy(slot.node, soft=False) if slot.node else "DEFAULT"
        failures = 0
        while True:
            actor = spawn(ProducerActor, self._placement.producer_resources(slot), strategy)
            producer = RayProducer(f"producer {next(self._numbers)}", actor, slot.pod, self._lock)
            try:
                await producer.start(setup, reward_models)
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


class RayCluster:
    def __init__(self, plan: Plan, embedded: bool, managed: bool) -> None:
        self.placement = Placement(plan.spec, embedded, managed)
        self.setup = partial(WorkerConfig, plan.spec, plan.code_folder, plan.context_length)
        self._spec = plan.spec
        self._consumers: asyncio.Queue[RayConsumers] = asyncio.Queue()  # for the producers, which wait for their places
        self._lock: ColocationLock | None = None
        self._nodes: dict[str, list[str]] = {}

    @asynccontextmanager
    async def producers(self, alone: bool = False) -> AsyncIterator[AsyncIterator[Sequence[ProducerHandle]]]:
        self._lock = ColocationLock() if self._spec.producers.colocate and not alone else None
        self._nodes = await asyncio.to_thread(self.placement.chosen_nodes)
        self._consumers = asyncio.Queue()
        reward_models = self._groups([reward_role(index) for index in range(len(self._spec.rewards))])
        async with (
            aclosing(ProducerPool(self.placement, self.setup, reward_models, self._lock)) as pool,
            aclosing(self._arrivals(pool, alone)) as arrivals,
        ):
            yield arrivals

    @asynccontextmanager
    async def consumers(self) -> AsyncIterator[Consumers]:
        consumers = RayConsumers(self._groups((CONSUMER, REFERENCE, CRITIC, VISION)), self._lock, self._nodes)
        self._consumers.put_nowait(consumers)
        with closing(consumers):
            yield consumers

    async def _arrivals(self, pool: ProducerPool, alone: bool) -> AsyncGenerator[list[RayProducer], None]:
        consumers = None if alone else await self._consumers.get()
        slots = None
        # Where roles share nodes, scattered producers could leave no node with room for a consumer.
        if consumers and (self._lock or not self.placement.managed):
            await consumers.placed.wait()
        if consumers and self._lock:
            slots = colocated_slots(self._spec, await consumers.ranks.device_info(), consumers.ranks.threads)
        await pool.start(slots, self._nodes)
        # Which producers share the first prompts must not depend on timing if a run is to repeat.
        yield await pool.next_arrivals(everyone=self.placement.embedded)
        while True:
            yield await pool.next_arrivals()

    def _groups(self, roles: Collection[str]) -> dict[str, RankGroup]:
        return {role: RankGroup(role, self.placement, self.setup) for role in self._spec.worker_roles if role in roles}
