"""The roles that train or serve training, each as a group of ranks, through any number of recoveries."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager

from numpy.typing import NDArray
from ray.exceptions import ActorUnschedulableError, RayError

from rljob.cluster.actors import ConsumerActor, EncoderActor, WorkerConfig
from rljob.cluster.colocation import ColocationLock
from rljob.cluster.network import log_transports
from rljob.cluster.placement import Placement, Slot, colocated_slots
from rljob.cluster.ranks import NODE_CHECK_SECONDS, ReplaceableGroup, place_all
from rljob.cluster.ray_internals import draining_nodes, is_head_leaving
from rljob.cluster.supervision import Rank, Supervisor
from rljob.core.batching import Batch, ForwardResult, RankBatch
from rljob.core.colocation import Residency, choose_residency
from rljob.core.roles import learning_roles, trainer_roles
from rljob.errors import Interrupted, TrainerLost, WorkerError, WorkerFailed, WorkerLost
from rljob.stats.summary import Stats
from rljob.weights.format import WeightShard
from rljob_api.roles import CONSUMER, VISION

log = logging.getLogger(__name__)


class RayTrainers(ReplaceableGroup[ConsumerActor]):
    """The step's `TrainerGroup`, on Ray: the ranks of one role, which share a process group."""

    async def start(self, job: WorkerConfig, shards: str | None = None) -> list[str]:
        """Loads the role's models, and then these shards. Returns what the user should be told."""
        [rendezvous] = await self.gather("start", [self.actors[0].call(ConsumerActor.open_rendezvous)])
        starts = [
            actor.call(ConsumerActor.start, self.configured(job, rank), rank, rendezvous, shards)
            for rank, actor in enumerate(self.actors)
        ]
        notices = await self.gather("load the model", starts)
        log_transports(self.role, await self.each("report its network", ConsumerActor.transport))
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
        self,
        job: WorkerConfig,
        placement: Placement,
        nodes: Mapping[str, list[str]],
        lock: ColocationLock | None,
        supervisor: Supervisor,
    ) -> None:
        """`nodes` are those chosen for each role. There is a `lock` if producers share the accelerators."""
        self.trainers = {role: RayTrainers(ConsumerActor, role, placement) for role in trainer_roles(job.spec)}
        self._policy_ranks = self.trainers[CONSUMER]
        self.encoders = self
        self.placed = asyncio.Event()  # for the first time
        self.colocated_slots: asyncio.Queue[set[Slot]] = asyncio.Queue()  # the engines' places, after each placing
        self._job = job
        self._placement = placement
        self._nodes = dict(nodes)
        self._lock = lock
        self._supervisor = supervisor
        self._located = asyncio.Event()
        self._vision = ReplaceableGroup(EncoderActor, VISION, placement) if VISION in job.spec.worker_roles else None
        self._groups: list[ReplaceableGroup] = [*self.trainers.values(), *filter(None, [self._vision])]
        self._learners = [self.trainers[role] for role in learning_roles(job.spec)]

    @asynccontextmanager
    async def generation(self) -> AsyncIterator[None]:
        """The life of one set of ranks. After an error, a role whose nodes all stay keeps its places and spares."""
        gone: set[str] = set()
        try:
            yield
        except WorkerError as error:
            if not (isinstance(error, TrainerLost | WorkerFailed) or any(group.lost for group in self._groups)):
                raise  # nothing points to a trainer, and the head may be what has gone
            ranks = self._ranks()
            lost = await asyncio.to_thread(self._placement.lost_nodes, {rank.location.node for rank in ranks})
            gone = lost | await asyncio.to_thread(draining_nodes)
            if loss := await self._loss_behind(error, [rank for rank in ranks if rank.location.node in lost]):
                raise loss from error
            raise
        finally:
            self._located.clear()
            for group in self._groups:
                if group.locations and gone.isdisjoint(location.node for location in group.locations):
                    group.dismiss()
                else:
                    group.close()
                    self._nodes.pop(group.role, None)  # a reservation on one that has gone would wait for ever

    async def start(self, shards: str | None) -> list[str]:
        while await asyncio.to_thread(self._placement.may_choose_a_lost_node):
            await asyncio.sleep(NODE_CHECK_SECONDS)
        await place_all(self._groups, self._nodes)
        self.placed.set()
        await asyncio.gather(*(group.locate() for group in self._groups))
        self._located.set()
        if self._lock:
            ranks = self._policy_ranks
            self.colocated_slots.put_nowait(colocated_slots(self._job.spec, ranks.locations, ranks.threads))
        starts = asyncio.gather(*(group.start(self._job, shards) for group in self.trainers.values()))
        notices, _ = await asyncio.gather(starts, self._start_encoders())
        if self._lock:
            self._lock.residency = await self._share_accelerators(has_engines=bool(self._lock.producers))
        return list(dict.fromkeys(notice for own in notices for notice in own))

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
        watchers = [asyncio.create_task(group.watch()) for group in self._groups]
        watchers.append(asyncio.create_task(self._watch_for_hangs()))
        try:
            await asyncio.gather(*watchers)
        finally:
            for watcher in watchers:
                watcher.cancel()

    async def drained(self) -> BaseException:
        if self._placement.embedded:
            await asyncio.Event().wait()
        while True:
            try:
                leaving = await asyncio.to_thread(draining_nodes)
                head_leaves = await asyncio.to_thread(is_head_leaving)
            except RayError as error:
                return WorkerLost(f"The Ray head does not answer: {error}")
            if head_leaves:
                log.info("The Ray head was told to stop. Stopping, once the last trained step is saved.")
                return Interrupted()
            if rank := next((rank for rank in self._ranks() if rank.location.node in leaving), None):
                message = f"The node of {rank.actor.name.lower()} was told to stop."
                log.info("%s It stays until the last trained step is saved.", message)
                return await self._loss_of(rank, "Drained", message)
            await asyncio.sleep(NODE_CHECK_SECONDS)

    def prepare_spares(self) -> None:
        for group in self._groups:
            group.prepare_spares(self._job)

    def close(self) -> None:
        for group in self._groups:
            group.close()

    def _ranks(self) -> list[Rank]:
        """Those that have been located."""
        return [
            Rank(group.role, actor, location)
            for group in self._groups
            for actor, location in zip(group.actors, group.locations, strict=False)
        ]

    async def _watch_for_hangs(self) -> None:
        await self._located.wait()
        rank, message = await self._supervisor.hung_rank(self._ranks())
        raise await self._loss_of(rank, "Hung", message)

    async def _loss_behind(self, error: WorkerError, on_lost_nodes: Sequence[Rank]) -> TrainerLost | None:
        """The loss of a trainer that has led to the error, if any. It may be another rank's broken collective."""
        if isinstance(error, TrainerLost) and error.cause == "Drained":
            return None
        if on_lost_nodes:
            rank = on_lost_nodes[0]
            return await self._loss_of(rank, "Lost", f"The node of {rank.actor.name.lower()} was lost.")
        for group in self._groups:
            if not group.lost:
                continue
            index, death = group.lost
            if not group.locations:
                cause = "Lost" if isinstance(death.__cause__, ActorUnschedulableError) else "Crashed"
                return TrainerLost(death, cause, group.role)
            rank = Rank(group.role, group.actors[index], group.locations[index])
            message = str(death) if death.out_of_memory else f"{rank.actor.name} died."
            return await self._loss_of(rank, "Crashed", message)
        return None

    async def _loss_of(self, rank: Rank, cause: str, message: str) -> TrainerLost:
        pod = await asyncio.to_thread(self._placement.pod_of, rank.location.node)
        return TrainerLost(f"{message} Its pod: {pod}." if pod else message, cause, rank.role, pod)

    async def _share_accelerators(self, has_engines: bool) -> Residency:
        """Chooses what stays on the accelerators, by the smallest. The engines start later, in their first turn."""
        sizes = await self._policy_ranks.each("report its memory", ConsumerActor.device_bytes)
        residency = choose_residency(self._job.spec, self._job.demand, min(sizes))
        if has_engines:  # after a recovery. The ranks have then measured their room beside the sleeping engines
            return residency
        await self._policy_ranks.leave_room(self._job, residency)
        if self._job.demand:
            log.info("Taking turns on %.0f GiB. %s", min(sizes) / 2**30, residency.describe(self._job.demand))
        return residency

    async def _start_encoders(self) -> None:
        if vision := self._vision:
            actors = enumerate(vision.actors)
            starts = [actor.call(EncoderActor.start, vision.configured(self._job, rank)) for rank, actor in actors]
            await vision.gather("load the model", starts)

    async def _saved(self) -> None:
        saves = (group.each("write a checkpoint", ConsumerActor.saved) for group in self._learners)
        for errors in await asyncio.gather(*saves):
            _raise_first(errors)


def _raise_first(errors: Iterable[str | None]) -> None:
    for error in filter(None, errors):
        raise OSError(error)
