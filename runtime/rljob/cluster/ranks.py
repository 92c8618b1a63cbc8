"""A role's actors as a group of ranks: their reservation, their calls, and their replacement."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Concatenate, Generic, TypeVar

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from rljob.cluster.actors import RankActor, Worker, WorkerConfig
from rljob.cluster.calls import Handle, P, T
from rljob.cluster.placement import DeviceInfo, Placement, in_device_order
from rljob.driver.status import waiting_for
from rljob.errors import WorkerLost
from rljob.processes.heartbeat import EXIT_SECONDS

log = logging.getLogger(__name__)

A = TypeVar("A")
W = TypeVar("W", bound=Worker, covariant=True)
R = TypeVar("R", bound=RankActor, covariant=True)

PATIENCE_SECONDS = 15  # before we say that we are waiting for room
DEATH_NOTICE_SECONDS = 3
NODE_CHECK_SECONDS = 0.5  # Ray tells a driver nothing when a node joins, drains or dies
_RANKS_NAMED = 8


class RankGroup(Generic[W]):
    """The actors of one role, on pods that are reserved for them. Results come in the order of the ranks.

    A call's `task` is what the log says that we wait for, should it take long.
    """

    def __init__(self, kind: type[W], role: str, placement: Placement) -> None:
        self.role = role
        self.pods = placement.spec.worker_roles[role]
        self.actors: list[Handle[W]] = []
        self.locations: list[DeviceInfo] = []  # of the actors, once `locate` has returned
        self.lost: tuple[int, WorkerLost] | None = None  # the first rank that has died, and the error
        self.threads = 1  # of each actor
        self._kind = kind
        self._placement = placement
        self._placed = asyncio.Event()
        self._reservation: Any = None

    async def place(self, nodes: Sequence[str] = ()) -> None:
        """Reserves the pods and starts the actors. `nodes` has one for each pod, or leaves the choice to Ray."""
        while not (found := await asyncio.to_thread(self._placement.rank_resources, self.role)):
            await asyncio.sleep(NODE_CHECK_SECONDS)
        rank_resources, rank_threads = found
        size, actor_resources, pod_resources = self._demands(rank_resources)
        self.threads = rank_threads * size
        strategies = await self._reserve(pod_resources, nodes) if pod_resources else ["DEFAULT"] * self.pods.replicas
        for index in range(self.pods.ranks // size):
            pod = index * size // self.pods.ranks_per_pod
            self.actors.append(Handle(self._kind, self._name(index), actor_resources, strategies[pod]))
        if self.pods.gpus and len(self.actors) > 1:
            await self.locate()
            order = in_device_order(self.locations)
            self.actors = [self.actors[index] for index in order]
            self.locations = [self.locations[index] for index in order]
            for rank, actor in enumerate(self.actors):
                actor.name = self._name(rank)
        self._placed.set()

    async def locate(self) -> None:
        """Waits until the actors' processes have started."""
        self.locations = self.locations or await self.each("start", Worker.device_info)

    def configured(self, job: WorkerConfig, rank: int | None = None) -> WorkerConfig:
        """The job's config for these actors, or for one that has been located."""
        env = tuple(self.locations[rank].devices.items()) if rank is not None and self.locations else ()
        return replace(job, role=self.role, threads=self.threads, env=env)

    async def each(
        self, task: str, method: Callable[Concatenate[W, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> list[T]:
        """Calls every actor, with the same arguments."""
        return await self.gather(task, [actor.call(method, *args, **kwargs) for actor in self.actors])

    async def scatter(self, task: str, method: Callable[[W, A], Awaitable[T]], inputs: Sequence[A]) -> list[T]:
        """Calls every actor, with its own input."""
        # Ranks that hold parts of one copy of the model get the same batch, which then goes into the store once.
        uses = Counter(map(id, inputs))
        shared = {id(each): each for each in inputs if uses[id(each)] > 1}
        stored = {key: ray.put(each) for key, each in shared.items()}
        calls = [actor.call(method, stored.get(id(own), own)) for actor, own in zip(self.actors, inputs, strict=True)]
        return await self.gather(task, calls)

    async def watch(self) -> None:
        """Never returns, and raises WorkerLost when an actor dies."""
        await self._placed.wait()
        await self._results([asyncio.ensure_future(actor.call(Worker.watch)) for actor in self.actors])

    def close(self) -> None:
        self._end_actors()
        if self._reservation:
            ray.util.remove_placement_group(self._reservation)
            self._reservation = None

    def _end_actors(self) -> None:
        for actor in self.actors:
            actor.kill()
        self.actors = []
        self.locations = []
        self.lost = None
        self._placed.clear()

    def _name(self, rank: int) -> str:
        return f"{self.role.capitalize()} rank {rank}"

    def _demands(self, rank: dict[str, float]) -> tuple[int, dict[str, float], dict[str, float]]:
        """From a rank's resources: the ranks in one actor, that actor's resources, and a pod's."""
        return 1, rank, {name: amount * self.pods.ranks_per_pod for name, amount in rank.items()}

    async def gather(self, task: str, calls: Sequence[Awaitable[T]]) -> list[T]:
        """Awaits a call for each rank."""
        results = [asyncio.ensure_future(call) for call in calls]

        def awaited() -> str:
            late = [str(rank) for rank, each in enumerate(results) if not each.done()]
            more = f" and {len(late) - _RANKS_NAMED} more" if len(late) > _RANKS_NAMED else ""
            return f"{self.role} rank{'s' * (len(late) > 1)} {', '.join(late[:_RANKS_NAMED])}{more} to {task}"

        try:
            with waiting_for(awaited):
                return await self._results(results)
        except RuntimeError:
            # A rank's death breaks the others' collectives, and their errors can arrive first. If that was the
            # cause, `watch` ends the attempt during this wait.
            await asyncio.sleep(DEATH_NOTICE_SECONDS)
            raise

    async def _results(self, calls: Sequence[asyncio.Future[T]]) -> list[T]:
        """Takes a call for each rank. It notes a rank that dies, and gives up the other calls at an error."""
        called = self.actors  # a call may outlast them, and their dismissal is no loss of their successors
        try:
            return await asyncio.gather(*calls)
        except WorkerLost as error:
            if isinstance(error.__cause__, RayError) and called is self.actors and not self.lost:
                self.lost = next(i for i, call in enumerate(calls) if call.done() and call.exception() is error), error
            raise
        finally:
            for call in calls:
                call.cancel()

    async def _reserve(self, pod: dict[str, float], nodes: Sequence[str]) -> list[Any]:
        """Waits until there is room for all the pods. Returns the scheduling strategy of each."""
        notice = asyncio.get_running_loop().call_later(PATIENCE_SECONDS, self._say_what_is_awaited, pod)
        try:
            return await (self._own_nodes(pod) if self._placement.managed else self._bundles(pod, nodes))
        finally:
            notice.cancel()

    async def _own_nodes(self, pod: dict[str, float]) -> list[NodeAffinitySchedulingStrategy]:
        """The operator's pods are this role's alone, so they need no placement group, which a lost node can jam."""
        while len(nodes := await asyncio.to_thread(self._placement.nodes_for, pod)) < self.pods.replicas:
            await asyncio.sleep(NODE_CHECK_SECONDS)
        return [NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes]

    async def _bundles(self, pod: dict[str, float], nodes: Sequence[str]) -> list[PlacementGroupSchedulingStrategy]:
        # A sweep's nodes were chosen for the job's engines, and one that holds an engine may not hold a whole pod.
        selectors = [{"ray.io/node-id": node} for node in nodes] if len(nodes) == self.pods.replicas else None
        bundles = [pod] * self.pods.replicas
        self._reservation = ray.util.placement_group(bundles, "PACK", bundle_label_selector=selectors)
        await self._reservation.ready()
        return [PlacementGroupSchedulingStrategy(self._reservation, index) for index in range(len(bundles))]

    def _say_what_is_awaited(self, pod: dict[str, float]) -> None:
        free = {name: ray.available_resources().get(name, 0) for name in pod}
        log.warning("Waiting for room for %d x %s, for the %s role. Free: %s", self.pods.replicas, pod, self.role, free)


class ReplaceableGroup(RankGroup[R]):
    """A group whose ranks can be dismissed, and placed again on the same accelerators.

    Their pods stay the group's. So a successor asks Ray for nothing but the node, and is told its predecessor's
    accelerator. That lets it start early, as a spare.
    """

    def __init__(self, kind: type[R], role: str, placement: Placement) -> None:
        super().__init__(kind, role, placement)
        self._vacancies: list[DeviceInfo] = []
        self._spares: list[Handle[R]] = []

    async def place(self, nodes: Sequence[str] = ()) -> None:
        if not self._vacancies:
            await super().place(nodes)
            return
        if not self._spares:
            self._spares = self._successors(self._vacancies)
        self.locations = self._vacancies
        self.actors, self._spares = self._spares, []
        self.locations = await self.gather("start", [self._take_over(rank) for rank in range(len(self.actors))])
        self._placed.set()

    def prepare_spares(self, job: WorkerConfig) -> None:
        if self._spares:
            return
        self._spares = self._successors(self.locations)
        for rank, spare in enumerate(self._spares):
            spare.send(RankActor.stand_by, self.configured(job, rank))

    def dismiss(self) -> None:
        """Ends the ranks, which must have been located, and keeps their places."""
        self._vacancies = self.locations
        self._end_actors()

    def close(self) -> None:
        super().close()
        for spare in self._spares:
            spare.kill()
        self._spares = []
        self._vacancies = []

    def _successors(self, locations: Sequence[DeviceInfo]) -> list[Handle[R]]:
        return [self._successor(rank, location) for rank, location in enumerate(locations)]

    def _successor(self, rank: int, location: DeviceInfo) -> Handle[R]:
        return Handle(self._kind, self._name(rank), {}, NodeAffinitySchedulingStrategy(location.node, soft=False))

    async def _take_over(self, rank: int) -> DeviceInfo:
        vacancy = self._vacancies[rank]
        with suppress(WorkerLost, TimeoutError):  # a spare that was lost as it waited is no new failure
            return await asyncio.wait_for(self.actors[rank].call(RankActor.succeed, vacancy), 2 * EXIT_SECONDS)
        self.actors[rank].kill()
        self.actors[rank] = self._successor(rank, vacancy)
        return await self.actors[rank].call(RankActor.succeed, vacancy)


async def place_all(groups: Iterable[RankGroup], nodes: Mapping[str, Sequence[str]]) -> None:
    """Places the groups, the largest pods first, on the nodes that were chosen for each role, if any."""
    for group in sorted(groups, key=lambda group: -group.pods.gpus):
        await group.place(nodes.get(group.role, ()))
