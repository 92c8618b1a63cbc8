"""A sweep's actors: a job's own, with a gauge, and able to load another model in the same process.

The profiler's `Bench`, on Ray. Only the workers of one phase are up at a time.
"""

import asyncio
import importlib
import logging
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rljob.cluster.actors import ConsumerActor, ProducerActor, RayStore, Worker, WorkerConfig, spawn
from rljob.cluster.placement import Placement
from rljob.cluster.ray_internals import container_memory_bytes
from rljob.cluster.trainers import RankGroup, place_all
from rljob.core.episode import Task
from rljob.core.roles import TRAINER_ROLES
from rljob.errors import GroupFailed
from rljob.producer.engines.base import Request
from rljob.profiler.gauge import Gauge, Lengths, lengths_of
from rljob_api.driver import role_resource
from rljob_api.pods import bytes_of
from rljob_api.profile import Sweep
from rljob_api.roles import CONSUMER, PRODUCER, reward_role

if TYPE_CHECKING:  # these import the hub's client, which a worker may do only once its environment is set
    from rljob.driver.preflight import Plan
    from rljob.profiler.setups import Setup

_HOST_SHARE = 0.9  # so that the gauge ends a setup before the kernel ends its whole pod


class Gauged(Worker):
    _gauge: Gauge

    async def warm(
        self, setup: WorkerConfig, modules: Sequence[str], limit: int | None, peers: int, apart: bool
    ) -> None:
        """Imports and downloads, whose time says nothing about a setup. `peers` share this worker's host."""
        self._device = self._prepare(setup)
        from rljob.models.resolve import model_folder  # the hub reads the environment as it is imported

        for module in modules:
            importlib.import_module(module)
        model_folder(setup.spec.model)
        if not hasattr(self, "_gauge"):
            self._gauge = Gauge(self._device, limit, int(container_memory_bytes() * _HOST_SHARE / peers), apart)

    async def watch(self) -> None:
        await asyncio.wrap_future(self._gauge.exceeded)

    async def reset_peak(self) -> None:
        self._gauge.reset()

    async def memory(self) -> tuple[int, int]:
        return self._gauge.peak(), self._gauge.capacity


class MeasuredProducer(Gauged, ProducerActor):
    async def start(self, setup: WorkerConfig, reward_models: Mapping[str, Sequence[Any]]) -> None:
        if hasattr(self, "_producer"):
            await self.close()
            del self._producer, self._engine
            self._gauge.reset()
        if share := self._gauge.share_for_children:
            from rljob.producer.engines.vllm.launch import vllm_memory_settings

            rollout, total = setup.spec.rollout, round(self._gauge.capacity / share)
            unlimited = vllm_memory_settings(setup.spec, self._device.type, total) | rollout.engine_args
            asked = unlimited["gpu_memory_utilization"]
            arguments = {"engine_args": rollout.engine_args | {"gpu_memory_utilization": min(asked, share)}}
            setup = replace(setup, spec=setup.spec.model_copy(update={"rollout": rollout.model_copy(update=arguments)}))
        await super().start(setup, reward_models)

    async def call(self, method: str, *arguments: Any) -> Any:
        return await getattr(self, method)(*arguments)

    async def generate(self, tasks: Sequence[Task]) -> list[Lengths | GroupFailed]:
        async def one(task: Task) -> Lengths | GroupFailed:
            try:
                return lengths_of(await self._producer.generate(task))
            except GroupFailed as error:
                return error

        return await asyncio.gather(*map(one, tasks))

    async def complete(self, groups: Sequence[Sequence[Request]]) -> list[Lengths]:
        async def one(requests: Sequence[Request]) -> Lengths:
            completions = await asyncio.gather(*map(self._engine.generate, requests))
            return len(requests[0].tokens), [(len(each.tokens), len(each.tokens)) for each in completions]

        return await asyncio.gather(*map(one, groups))

    async def hand_over(self) -> None:
        await self.sleep()
        await self.wake()


class MeasuredRank(Gauged, ConsumerActor):
    def _start(
        self, setup: WorkerConfig, role: str, rank: int, rendezvous: tuple[str, int], shards: str | None
    ) -> list[str]:
        if not hasattr(self, "_trainer"):
            return super()._start(setup, role, rank, rendezvous, shards)
        from rljob.consumer.trainer import Trainer
        from rljob.weights.sender import WeightSender

        del self._trainer, self._publisher
        self._gauge.reset()
        self._trainer, self._publisher = Trainer(setup.spec, self._device, role), WeightSender(RayStore())
        return self._trainer.notices


log = logging.getLogger(__name__)

_MODULES = {
    "trainer": ["rljob.consumer.trainer"],
    "transformers": ["rljob.producer.producer", "rljob.producer.engines.transformers.engine"],
    "vllm": ["rljob.producer.producer"],  # vLLM reads its settings as the engine imports it
}


class EngineGroup(RankGroup):
    """Engines of any size on the pods that they have in the job, which are marked for the job's own size."""

    async def place(self, nodes: Sequence[str] = ()) -> None:
        while not (found := await asyncio.to_thread(self._placement.rank_resources, self.role)):
            await asyncio.sleep(1)
        spec, mark = self._placement.spec, role_resource(self.role)
        resources, tensor = found[0], spec.producers.parallelism.tensor
        self.threads = found[1] * tensor
        if resources:
            pod: dict[str, float] = {name: 1 if name == mark else self.pods.gpus for name in resources}
            # Nodes were chosen for the job's engines, and one that holds an engine may not hold a whole pod.
            await self._reserve(pod, nodes if len(nodes) == self.pods.replicas else ())
        own = {name: float(tensor) for name in resources if name != mark} or resources
        for index in range(self.pods.ranks // tensor):
            strategy = PlacementGroupSchedulingStrategy(self._reservation, index // spec.engines_per_pod)
            self.actors.append(spawn(MeasuredProducer, own, strategy if resources else "DEFAULT"))
        self.placed.set()


class RayBench:
    def __init__(self, placement: Placement, sweep: Sweep) -> None:
        self._placement = placement
        self._limit = bytes_of(sweep.memory_limit) if sweep.memory_limit else None
        self._groups: dict[str, RankGroup] = {}
        self._job: Plan  # of the latest setup
        self._loaded: tuple[object, ...] | None = None

    @property
    def engines(self) -> RankGroup:
        return self._groups[PRODUCER]

    @property
    def trainers(self) -> dict[str, RankGroup]:
        return {role: self._groups[role] for role in TRAINER_ROLES if role in self._groups}

    @property
    def shares_cores(self) -> bool:
        spec = self._placement.spec
        return self._placement.embedded and not spec.consumers.gpus and not spec.engine_pods.gpus

    async def gather(self, setup: "Setup", job: "Plan") -> None:
        if setup.loaded == self._loaded:
            return
        self._job, spec, generating = job, job.spec, setup.phase == "generate"
        if generating:
            wanted = [reward_role(index) for index in range(len(spec.rewards))]
            roles = [PRODUCER, *(role for role in wanted if role in spec.worker_roles)]
        else:
            roles = [role for role in TRAINER_ROLES if role in spec.worker_roles]
        # On an accelerator, communicators and graphs outlive their model, and would count against the next.
        if roles != list(self._groups) or any(group.pods.gpus for group in self._groups.values()):
            self.discard()
        if not self._groups:
            placement = replace(self._placement, spec=spec)
            self._groups = {role: self._group(role, placement) for role in roles}
            await place_all(self._groups.values(), await asyncio.to_thread(placement.chosen_nodes))
        kind = job.engine if generating else "trainer"
        await asyncio.gather(*(self._warm(group, kind) for group in self._gauged()))

    async def load(self, setup: "Setup", job: "Plan") -> None:
        if setup.loaded != self._loaded:
            others = {role: group for role, group in self._groups.items() if role != PRODUCER}
            for notices in await asyncio.gather(*(group.start() for group in others.values())):
                for notice in notices:
                    log.warning("%s", notice)
            if engines := self._groups.get(PRODUCER):
                reward_models = {role: group.actors for role, group in others.items()}
                await engines.each("start", self._setup(engines.threads, engines.pods.gpus > 0), reward_models)
            self._loaded = setup.loaded
        await asyncio.gather(*(group.each("reset_peak") for group in self._gauged()))

    async def publish(self, version: int) -> Awaitable[Any]:
        await self._groups[CONSUMER].each("capture", version)
        return self._groups[CONSUMER].each("published")

    async def memory(self) -> tuple[int, int]:
        return max(await self._gauged()[0].each("memory"))

    async def watch(self) -> None:
        await asyncio.gather(*(group.watch() for group in self._groups.values()))

    def discard(self) -> None:
        for group in self._groups.values():
            group.close()
        self._groups, self._loaded = {}, None

    def _group(self, role: str, placement: Placement) -> RankGroup:
        if role == PRODUCER:
            return EngineGroup(CONSUMER if placement.spec.producers.colocate else PRODUCER, placement, self._setup)
        return RankGroup(role, placement, self._setup, MeasuredRank if role in TRAINER_ROLES else None)

    def _gauged(self) -> list[RankGroup]:
        """All but the reward models, beginning with the engines or the consumers."""
        return [group for role, group in self._groups.items() if role == PRODUCER or role in TRAINER_ROLES]

    def _setup(self, threads: int, accelerated: bool) -> WorkerConfig:
        return WorkerConfig(self._job.spec, self._job.code_folder, self._job.context_length, threads, accelerated)

    async def _warm(self, group: RankGroup, kind: str) -> None:
        peers = len(group.actors) // (1 if self._placement.embedded else group.pods.replicas)
        setup = self._setup(group.threads, group.pods.gpus > 0)
        await group.each("warm", setup, _MODULES[kind], self._limit, peers, kind == "vllm")
