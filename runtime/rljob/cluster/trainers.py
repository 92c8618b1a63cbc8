"""The roles that train or serve training, each as a group of ranks, and the lock that colocated producers share."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, Concatenate, Generic, Protocol, TypeVar

import ray
from numpy.typing import NDArray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rljob.cluster.actors import ConsumerActor, EncoderActor, Worker, WorkerConfig
from rljob.cluster.calls import Handle, P, T
from rljob.cluster.placement import Placement, Slot, colocated_slots, in_device_order
from rljob.core.batching import Batch, ForwardResult, RankBatch
from rljob.core.colocation import Residency, choose_residency
from rljob.core.roles import learning_roles, trainer_roles
from rljob.driver.status import waiting_for
from rljob.errors import RanksOutOfStep, WorkerFailed, WorkerLost
from rljob.stats.summary import Stats
from rljob.weights.format import WeightShard
from rljob_api.roles import CONSUMER, VISION

log = logging.getLogger(__name__)

A = TypeVar("A")
W = TypeVar("W", bound=Worker, covariant=True)

PATIENCE_SECONDS = 15  # before we say that we are waiting for room
DEATH_NOTICE_SECONDS = 3
SWITCH_SECONDS = 600  # for an engine to go to sleep, or to wake
DYING_SECONDS = 15  # until the processes of a dismissed engine have gone, and its memory with them
_RANKS_NAMED = 8


class RankGroup(Generic[W]):
    """The actors of one role, on pods that are reserved for them. Results come in the order of the ranks.

    A call's `task` is what the log says that we wait for, should it take long.
    """

    def __init__(self, kind: type[W], role: str, placement: Placement) -> None:
        self.role = role
        self.pods = placement.spec.worker_roles[role]
        self.actors: list[Handle[W]] = []
        self.threads = 1  # of each actor
        self._kind = kind
        self._placement = placement
        self._placed = asyncio.Event()
        self._reservation: Any = None

    async def place(self, nodes: Sequence[str] = ()) -> None:
        """Reserves the pods and starts the actors. `nodes` has one for each pod, or leaves the choice to Ray."""
        while not (found := await asyncio.to_thread(self._placement.rank_resources, self.role)):
            await asyncio.sleep(1)
        rank_resources, rank_threads = found
        size, actor_resources, pod_resources = self._demands(rank_resources)
        self.threads = rank_threads * size
        if pod_resources:
            await self._reserve(pod_resources, nodes)
        for index in range(self.pods.ranks // size):
            pod = index * size // self.pods.ranks_per_pod
            strategy = PlacementGroupSchedulingStrategy(self._reservation, pod) if pod_resources else "DEFAULT"
            self.actors.append(Handle(self._kind, f"{self.role.capitalize()} rank {index}", actor_resources, strategy))
        if self.pods.gpus and len(self.actors) > 1:
            names = [actor.name for actor in self.actors]
            order = in_device_order(await self.each("start", Worker.device_info))
            self.actors = [self.actors[index] for index in order]
            for actor, name in zip(self.actors, names, strict=True):
                actor.name = name
        self._placed.set()

    def configured(self, job: WorkerConfig) -> WorkerConfig:
        """The job's config, for these actors."""
        return replace(job, role=self.role, threads=self.threads)

    async def each(
        self, task: str, method: Callable[Concatenate[W, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> list[T]:
        """Calls every actor, with the same arguments."""
        return await self._gather(task, [actor.call(method, *args, **kwargs) for actor in self.actors])

    async def scatter(self, task: str, method: Callable[[W, A], Awaitable[T]], inputs: Sequence[A]) -> list[T]:
        """Calls every actor, with its own input."""
        # Ranks that hold parts of one copy of the model get the same batch, which then goes into the store once.
        uses = Counter(map(id, inputs))
        shared = {id(each): each for each in inputs if uses[id(each)] > 1}
        stored = {key: ray.put(each) for key, each in shared.items()}
        calls = [actor.call(method, stored.get(id(own), own)) for actor, own in zip(self.actors, inputs, strict=True)]
        return await self._gather(task, calls)

    async def watch(self) -> None:
        """Never returns, and raises WorkerLost when an actor dies."""
        await self._placed.wait()
        await asyncio.gather(*(actor.call(Worker.watch) for actor in self.actors))

    def close(self) -> None:
        for actor in self.actors:
            actor.kill()
        if self._reservation:
            ray.util.remove_placement_group(self._reservation)

    def _demands(self, rank: dict[str, float]) -> tuple[int, dict[str, float], dict[str, float]]:
        """From a rank's resources: the ranks in one actor, that actor's resources, and a pod's."""
        return 1, rank, {name: amount * self.pods.ranks_per_pod for name, amount in rank.items()}

    async def _gather(self, task: str, calls: Sequence[Awaitable[T]]) -> list[T]:
        results = [asyncio.ensure_future(call) for call in calls]

        def awaited() -> str:
            late = [str(rank) for rank, each in enumerate(results) if not each.done()]
            more = f" and {len(late) - _RANKS_NAMED} more" if len(late) > _RANKS_NAMED else ""
            return f"{self.role} rank{'s' * (len(late) > 1)} {', '.join(late[:_RANKS_NAMED])}{more} to {task}"

        try:
            with waiting_for(awaited):
                return await asyncio.gather(*results)
        except RuntimeError:
            # A rank's death breaks the others' collectives, and their errors can arrive first. If that was the
            # cause, `watch` ends the attempt during this wait.
            await asyncio.sleep(DEATH_NOTICE_SECONDS)
            raise

    async def _reserve(self, pod: dict[str, float], nodes: Sequence[str]) -> None:
        # A sweep's nodes were chosen for the job's engines, and one that holds an engine may not hold a whole pod.
        selectors = [{"ray.io/node-id": node} for node in nodes] if len(nodes) == self.pods.replicas else None
        bundles = [pod] * self.pods.replicas
        self._reservation = ray.util.placement_group(bundles, "PACK", bundle_label_selector=selectors)
        notice = asyncio.get_running_loop().call_later(PATIENCE_SECONDS, self._say_what_is_awaited, pod)
        try:
            await self._reservation.ready()
        finally:
            notice.cancel()

    def _say_what_is_awaited(self, pod: dict[str, float]) -> None:
        free = {name: ray.available_resources().get(name, 0) for name in pod}
        log.warning("Waiting for room for %d x %s, for the %s role. Free: %s", self.pods.replicas, pod, self.role, free)


async def place_all(groups: Iterable[RankGroup], nodes: Mapping[str, Sequence[str]]) -> None:
    """Places the groups, the largest pods first, on the nodes that were chosen for each role, if any."""
    for group in sorted(groups, key=lambda group: -group.pods.gpus):
        await group.place(nodes.get(group.role, ()))


class RayTrainers(RankGroup[ConsumerActor]):
    """The step's `TrainerGroup`, on Ray: the ranks of one role, which share a process group."""

    async def start(self, job: WorkerConfig, shards: str | None = None) -> list[str]:
        """Loads the role's models, and then these shards. Returns what the user should be told."""
        config = self.configured(job)
        [rendezvous] = await self._gather("start", [self.actors[0].call(ConsumerActor.open_rendezvous)])
        ranks = enumerate(self.actors)
        starts = [actor.call(ConsumerActor.start, config, rank, rendezvous, shards) for rank, actor in ranks]
        notices = await self._gather("load the model", starts)
        return notices[0]

    async def hold(self, batches: Sequence[RankBatch]) -> None:
        await self.scatter("receive the next step's batch", ConsumerActor.hold, batches)

    async def forward(self, batches: Sequence[Batch]) -> list[ForwardResult]:
        return await self.scatter("run a step's forward passes", ConsumerActor.forward, batches)

    async def train(self, batches: Sequence[Batch]) -> list[Stats]:
        return await self.scatter("train a step", ConsumerActor.train, batches)

    async def publish(self, version: int) -> Awaitable[list[WeightShard]]:
        """Returns once the weights are copied. The rest goes on in the background."""
        await self.each("copy the weights", ConsumerActor.capture, version)
        return self.each("publish the weights", ConsumerActor.published)

    async def leave_room(self, job: WorkerConfig, residency: Residency) -> None:
        """Has the ranks plan their steps for the memory that is left beside a sleeping engine."""
        if job.demand:
            await self.each("plan its memory", ConsumerActor.leave_room, residency.beside_trainer(job.demand))


class RayConsumers:
    """The driver's `Consumers`, on Ray: every role that runs a trainer, and the image encoders."""

    def __init__(
        self, job: WorkerConfig, placement: Placement, nodes: Mapping[str, list[str]], lock: "ColocationLock | None"
    ) -> None:
        """`nodes` are those chosen for each role. There is a `lock` if producers share the accelerators."""
        self.trainers = {role: RayTrainers(ConsumerActor, role, placement) for role in trainer_roles(job.spec)}
        self._policy_ranks = self.trainers[CONSUMER]
        self.encoders = self
        self.placed = asyncio.Event()
        self._job = job
        self._nodes = nodes
        self._lock = lock
        self._vision = RankGroup(EncoderActor, VISION, placement) if VISION in job.spec.worker_roles else None
        self._groups: list[RankGroup] = [*self.trainers.values(), *filter(None, [self._vision])]
        self._learners = [self.trainers[role] for role in learning_roles(job.spec)]

    async def start(self, shards: str | None) -> list[str]:
        await place_all(self._groups, self._nodes)
        self.placed.set()
        starts = asyncio.gather(*(group.start(self._job, shards) for group in self.trainers.values()))
        notices, _ = await asyncio.gather(starts, self._start_encoders())
        if self._lock:
            self._lock.residency = await self._share_accelerators()
        return list(dict.fromkeys(notice for own in notices for notice in own))

    async def colocated_slots(self) -> set[Slot]:
        """Where engines that share the consumers' accelerators go."""
        ranks = await self._policy_ranks.each("start", Worker.device_info)
        return colocated_slots(self._job.spec, ranks, self._policy_ranks.threads)

    async def encode(self, files: Sequence[Sequence[bytes]]) -> list[list[NDArray]]:
        if self._vision:
            return await self._vision.scatter("encode", EncoderActor.encode, files)
        return await self._policy_ranks.scatter("encode", ConsumerActor.encode, files)

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        if not self._lock:
            yield
            return
        async with self._lock.training():
            await self._policy_ranks.each("onload", ConsumerActor.onload)  # before the first turn there are no ranks
            yield
            await self._policy_ranks.each("offload", ConsumerActor.offload, self._lock.residency.offloaded)

    async def publish(self, version: int) -> Awaitable[list[WeightShard]]:
        return await self._policy_ranks.publish(version)

    async def save(self, url: str) -> Awaitable[None]:
        await asyncio.gather(*(group.each("copy a checkpoint", ConsumerActor.save, url) for group in self._learners))
        return self._saved()

    async def export(self, url: str, adapter_url: str) -> None:
        _raise_first(await self._policy_ranks.each("export the model", ConsumerActor.export, url, adapter_url))

    async def watch(self) -> None:
        await asyncio.gather(*(group.watch() for group in self._groups))

    def close(self) -> None:
        for group in self._groups:
            group.close()

    async def _share_accelerators(self) -> Residency:
        """Chooses what stays on the accelerators, by the smallest. The engines start later, in their first turn."""
        sizes = await self._policy_ranks.each("report its memory", ConsumerActor.device_bytes)
        residency = choose_residency(self._job.spec, self._job.demand, min(sizes))
        await self._policy_ranks.leave_room(self._job, residency)
        if self._job.demand:
            log.info("Taking turns on %.0f GiB. %s", min(sizes) / 2**30, residency.describe(self._job.demand))
        return residency

    async def _start_encoders(self) -> None:
        if self._vision:
            await self._vision.each("load the model", EncoderActor.start, self._vision.configured(self._job))

    async def _saved(self) -> None:
        saves = (group.each("write a checkpoint", ConsumerActor.saved) for group in self._learners)
        for errors in await asyncio.gather(*saves):
            _raise_first(errors)


def _raise_first(errors: Iterable[str | None]) -> None:
    for error in filter(None, errors):
        raise OSError(error)


class ColocatedEngine(Protocol):
    """What the lock needs of a producer."""

    async def sleep(self, keep_weights: bool) -> None: ...

    async def wake(self) -> None: ...

    def dismiss(self) -> None: ...


class ColocationLock:
    """Gives the accelerators to the trainers or to the engines. `residency` is what each side leaves there.

    A producer's start and its loads come at any time, and take the lock. Groups need not: in a synchronous run none is
    out while a step trains.
    """

    def __init__(self, is_accelerated: bool = False) -> None:
        self.was_crowded = False  # the engines' weights left the consumers too little memory
        self._is_accelerated = is_accelerated
        self.producers: set[ColocatedEngine] = set()  # those that are up
        self.residency = Residency()  # the consumers choose it, before the producers' first turn
        self._open = asyncio.Event()  # it is the producers' turn
        self._quiet = asyncio.Event()  # no producer holds the lock
        self._quiet.set()
        self._users = 0

    @asynccontextmanager
    async def producing(self) -> AsyncIterator[None]:
        """Waits for the producers' turn, which then lasts at least as long as the block."""
        while not self._open.is_set():
            await self._open.wait()
        self._users += 1
        self._quiet.clear()
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._quiet.set()

    @asynccontextmanager
    async def training(self) -> AsyncIterator[None]:
        """The consumers' turn. If they run out of memory beside the engines' weights, it asks for a new attempt."""
        await self.pause_producers()
        try:
            yield
        except WorkerFailed as error:
            could_free_more = self._is_accelerated and self.producers and self.residency.keeps_engine_weights
            if not (error.out_of_memory and could_free_more):
                raise
            self.was_crowded = True
            raise RanksOutOfStep(
                "A consumer ran out of memory beside the engine's weights. New ranks go on from the last checkpoint, "
                "and the engines now free their weights for each step."
            ) from error
        await self.resume_producers()

    async def pause_producers(self) -> None:
        self._open.clear()
        await self._quiet.wait()
        keep_weights = self.residency.keeps_engine_weights
        await asyncio.gather(*(_switch(producer, producer.sleep(keep_weights)) for producer in self.producers))

    async def resume_producers(self) -> None:
        await asyncio.gather(*(_switch(producer, producer.wake()) for producer in self.producers))
        self._open.set()


async def _switch(producer: ColocatedEngine, change: Awaitable[None]) -> None:
    """Ends an engine that cannot go to sleep or wake, since it may hold the accelerator."""
    try:
        await asyncio.wait_for(change, SWITCH_SECONDS)
    except (WorkerLost, TimeoutError):
        producer.dismiss()
        await asyncio.sleep(DYING_SECONDS)
