"""The roles that train or serve training, each as a group of ranks, and the lock that colocated producers share."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from typing import Any, Protocol

import ray
from numpy.typing import NDArray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rljob.cluster.actors import ConsumerActor, ServiceActor, WorkerConfig, answer, spawn
from rljob.cluster.placement import DeviceInfo, Placement
from rljob.core.batching import ForwardResult, RankBatch
from rljob.core.roles import TRAINER_ROLES
from rljob.driver.status import waiting_for
from rljob.errors import WorkerLost
from rljob.stats.summary import Stats
from rljob.weights.format import WeightShard
from rljob_api.roles import CONSUMER, CRITIC, VISION

SWITCH_SECONDS = 600
DYING_SECONDS = 15  # until the processes of a dismissed engine have gone, and its memory with them


class ColocatedEngine(Protocol):
    async def sleep(self) -> None: ...

    async def wake(self) -> None: ...

    def dismiss(self) -> None: ...


class ColocationLock:
    """Groups need no guard: in a synchronous run none is out while a step trains. Starts and loads come at any time."""

    def __init__(self) -> None:
        self.producers: set[ColocatedEngine] = set()  # those that are up
        self._open = asyncio.Event()
        self._quiet = asyncio.Event()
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

    async def pause_producers(self) -> None:
        self._open.clear()
        await self._quiet.wait()
        await asyncio.gather(*(_switch(producer, awake=False) for producer in self.producers))

    async def resume_producers(self) -> None:
        await asyncio.gather(*(_switch(producer, awake=True) for producer in self.producers))
        self._open.set()


async def _switch(producer: ColocatedEngine, awake: bool) -> None:
    try:
        await asyncio.wait_for(producer.wake() if awake else producer.sleep(), SWITCH_SECONDS)
    except (WorkerLost, TimeoutError):
        producer.dismiss()
        await asyncio.sleep(DYING_SECONDS)


log = logging.getLogger(__name__)

PATIENCE_SECONDS = 15  # before we say what we are waiting for
DEATH_NOTICE_SECONDS = 3
_RANKS_NAMED = 8
_TASKS = {  # by method, where its name does not say it
    "open_rendezvous": "start",
    "device_info": "start",
    "start": "load the model",
    "capture": "copy the weights",
    "published": "publish the weights",
    "save": "copy a checkpoint",
    "saved": "write a checkpoint",
    "export": "export the model",
    "train": "train a step",
}


class RankGroup:
    def __init__(
        self, role: str, placement: Placement, setup: Callable[..., WorkerConfig], kind: type | None = None
    ) -> None:
        """`setup` takes `threads` and `accelerated`. `kind` is the actors' class, if not the role's usual one."""
        self.role, self.pods = role, placement.spec.worker_roles[role]
        self.actors: list[Any] = []
        self.placed = asyncio.Event()
        self._placement = placement
        self._setup = setup
        self._is_collective = role in TRAINER_ROLES
        self._kind = kind or (ConsumerActor if self._is_collective else ServiceActor)
        self.threads = 1
        self._reservation: Any = None

    async def place(self, nodes: Sequence[str] = ()) -> None:
        """`nodes` has one for each pod, or leaves the choice to Ray."""
        while not (found := await asyncio.to_thread(self._placement.rank_resources, self.role)):
            await asyncio.sleep(1)
        resources, self.threads = found
        if resources:
            await self._reserve({name: amount * self.pods.ranks_per_pod for name, amount in resources.items()}, nodes)
        for rank in range(self.pods.ranks):
            pod = rank // self.pods.ranks_per_pod
            strategy = PlacementGroupSchedulingStrategy(self._reservation, pod) if resources else "DEFAULT"
            self.actors.append(spawn(self._kind, resources, strategy))
        self.placed.set()

    async def start(self, shards: str | None = None) -> list[str]:
        """Loads the role's model, and then these shards. Returns what the user should be told."""
        setup = self._setup(threads=self.threads, accelerated=self.pods.gpus > 0)
        if not self._is_collective:
            await self._all("start", (actor.start.remote(setup, self.role) for actor in self.actors))
            return []
        [rendezvous] = await self._all("open_rendezvous", [self.actors[0].open_rendezvous.remote()])
        starts = (actor.start.remote(setup, self.role, i, rendezvous, shards) for i, actor in enumerate(self.actors))
        return (await self._all("start", starts))[0]

    async def call(self, method: str, arguments: Sequence[tuple]) -> list[Any]:
        """Calls a method of each rank's trainer or encoder, with that rank's arguments."""
        # Ranks that hold parts of one copy of the model get the same share, which then goes into the store once.
        firsts = [own[0] for own in arguments if own]
        uses = Counter(map(id, firsts))
        stored = {key: ray.put(first) for key, first in {id(first): first for first in firsts}.items() if uses[key] > 1}
        sent = ([stored.get(id(argument), argument) for argument in own] for own in arguments)
        calls = (actor.call.remote(method, *own) for actor, own in zip(self.actors, sent, strict=True))
        return await self._all(method, calls)

    async def forward(self, batches: Sequence[RankBatch]) -> list[ForwardResult]:
        return await self.call("forward", [(batch,) for batch in batches])

    async def train(self, batches: Sequence[RankBatch]) -> list[Stats]:
        return await self.call("train", [(batch,) for batch in batches])

    async def encode(self, prompts: Sequence[Sequence[Sequence[bytes]]]) -> list[list[NDArray]]:
        return await self.call("encode", [(own,) for own in prompts])

    async def each(self, method: str, *arguments: Any) -> list[Any]:
        """Calls a method of each actor."""
        calls = (getattr(actor, method).remote(*arguments) for actor in self.actors)
        return await self._all(arguments[0] if method == "call" else method, calls)

    async def device_info(self) -> list[DeviceInfo]:
        return await self.each("device_info")

    async def watch(self) -> None:
        await self.placed.wait()
        await self.each("watch")

    async def _all(self, method: str, calls: Iterable[Awaitable[Any]]) -> list[Any]:
        name = self.role.capitalize()
        answers = [asyncio.ensure_future(answer(call, f"{name} rank {rank}")) for rank, call in enumerate(calls)]

        def awaited() -> str:
            late = [str(rank) for rank, each in enumerate(answers) if not each.done()]
            more = f" and {len(late) - _RANKS_NAMED} more" if len(late) > _RANKS_NAMED else ""
            ranks = f"rank{'s' * (len(late) > 1)} {', '.join(late[:_RANKS_NAMED])}{more}"
            return f"{self.role} {ranks} to {_TASKS.get(method, method)}"

        try:
            with nullcontext() if method == "watch" else waiting_for(awaited):
                return await asyncio.gather(*answers)
        except RuntimeError:
            # A rank's death breaks the others' collectives, and their errors can arrive first. If that was the
            # cause, `watch` ends the attempt during this wait.
            await asyncio.sleep(DEATH_NOTICE_SECONDS)
            raise

    def close(self) -> None:
        for actor in self.actors:
            ray.kill(actor)
        if self._reservation:
            ray.util.remove_placement_group(self._reservation)

    async def _reserve(self, pod: dict[str, float], nodes: Sequence[str]) -> None:
        selectors = [{"ray.io/node-id": node} for node in nodes] or None
        self._reservation = ray.util.placement_group(
            [pod] * self.pods.replicas, "PACK", bundle_label_selector=selectors
        )
        notice = asyncio.get_running_loop().call_later(PATIENCE_SECONDS, self._say_what_is_awaited, pod)
        try:
            await self._reservation.ready()
        finally:
            notice.cancel()

    def _say_what_is_awaited(self, pod: dict[str, float]) -> None:
        free = {name: ray.available_resources().get(name, 0) for name in pod}
        log.warning("Waiting for room for %d x %s, for the %s role. Free: %s", self.pods.replicas, pod, self.role, free)


async def place_all(groups: Iterable[RankGroup], nodes: Mapping[str, Sequence[str]] | None = None) -> None:
    """On the nodes chosen for each role, if any, and the largest pods first."""
    for group in sorted(groups, key=lambda group: -group.pods.gpus):
        await group.place((nodes or {}).get(group.role, ()))


class RayConsumers:
    def __init__(
        self, groups: Mapping[str, RankGroup], lock: ColocationLock | None, nodes: Mapping[str, list[str]]
    ) -> None:
        """`lock` is for producers that share the consumers' accelerators. `nodes` are those chosen for roles."""
        self.trainers = {role: groups[role] for role in TRAINER_ROLES if role in groups}
        self.encoders = groups.get(VISION, groups[CONSUMER])
        self.ranks = groups[CONSUMER]
        self.placed = asyncio.Event()
        self._groups = list(groups.values())
        self._learners = [groups[role] for role in (CONSUMER, CRITIC) if role in groups]
        self._lock, self._nodes = lock, nodes

    async def start(self, shards: str | None) -> list[str]:
        await place_all(self._groups, self._nodes)
        self.placed.set()
        notices = await asyncio.gather(*(group.start(shards) for group in self._groups))
        return list(dict.fromkeys(notice for own in notices for notice in own))

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        if not self._lock:
            yield
            return
        await self._lock.pause_producers()
        await self.ranks.each("call", "onload")  # before the first turn there are no ranks yet
        yield
        await self.ranks.each("call", "offload")
        await self._lock.resume_producers()

    async def publish(self, version: int) -> Awaitable[list[WeightShard]]:
        await self.ranks.each("capture", version)
        return self.ranks.each("published")

    async def save(self, url: str) -> Awaitable[None]:
        await asyncio.gather(*(group.each("save", url) for group in self._learners))
        return self._saved()

    async def export(self, url: str, adapter_url: str) -> None:
        if errors := [error for error in await self.ranks.each("export", url, adapter_url) if error]:
            raise OSError(errors[0])

    async def watch(self) -> None:
        await asyncio.gather(*(group.watch() for group in self._groups))

    def close(self) -> None:
        for group in self._groups:
            group.close()

    async def _saved(self) -> None:
        answers = await asyncio.gather(*(group.each("saved") for group in self._learners))
        if errors := [error for own in answers for error in own if error]:
            raise OSError(errors[0])
