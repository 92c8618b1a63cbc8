"""The profiler's `Bench`, on Ray: a job's own actors, with a memory gauge and able to load another model."""

import asyncio
import importlib
import logging
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rljob.cluster.actors import ConsumerActor, ProducerActor, RewardModelActor, RewardModelCopies, Worker, WorkerConfig
from rljob.cluster.placement import Placement
from rljob.cluster.producers import reward_model_groups, start_reward_models
from rljob.cluster.ranks import RankGroup, place_all
from rljob.cluster.ray_internals import container_memory_bytes
from rljob.cluster.trainers import RayTrainers
from rljob.core.batching import RankBatch
from rljob.core.colocation import Residency, choose_residency
from rljob.core.episode import Task
from rljob.core.roles import trainer_roles
from rljob.errors import GroupFailed
from rljob.profiler.gauge import Gauge, Lengths
from rljob_api.driver import role_resource
from rljob_api.pods import bytes_of
from rljob_api.profile import Sweep
from rljob_api.roles import CONSUMER, PRODUCER

if TYPE_CHECKING:  # these import the hub's client, which a worker may do only once its environment is set
    from rljob.driver.preflight import Plan
    from rljob.profiler.measure import Order
    from rljob.profiler.setups import Setup

log = logging.getLogger(__name__)

_HOST_SHARE = 0.9  # so that the gauge ends a setup before the kernel ends its whole pod
_MODULES = {
    "trainer": ["rljob.consumer.trainer"],
    "transformers": ["rljob.producer.producer", "rljob.producer.engines.transformers.engine"],
    "vllm": ["rljob.producer.producer"],  # vLLM reads its settings as the engine imports it
}


class Gauged(Worker):
    """What a sweep adds to an actor: a gauge of its memory, which fails `watch` at the limit."""

    _gauge: Gauge

    async def warm(self, config: WorkerConfig, program: str, limit: int | None, peers: int) -> None:
        """Imports and downloads, whose time says nothing about a setup. `peers` share this worker's host."""
        self._device = self._prepare(config)
        from rljob.models.resolve import model_folder

        for module in _MODULES[program]:
            importlib.import_module(module)
        model_folder(config.spec.model)
        if not hasattr(self, "_gauge"):
            room = int(container_memory_bytes() * _HOST_SHARE / peers)
            self._gauge = Gauge(self._device, limit, room, in_children=program == "vllm")

    async def watch(self) -> None:
        await asyncio.wrap_future(self._gauge.exceeded)

    async def reset_peak(self) -> None:
        self._gauge.reset()

    async def memory(self) -> tuple[int, int]:
        return self._gauge.peak(), self._gauge.capacity


class MeasuredProducer(Gauged, ProducerActor):
    """A producer that returns only its groups' lengths."""

    async def start(self, config: WorkerConfig, reward_models: RewardModelCopies) -> None:
        if hasattr(self, "_producer"):
            await self.close()
            del self._producer, self._engine
            self._gauge.reset()
        share = self._gauge.share_for_children
        if share:
            from rljob.producer.engines.vllm.launch import vllm_memory_settings

            spec = config.spec.model_copy(deep=True)
            arguments = spec.rollout.engine_args
            unlimited = vllm_memory_settings(spec, self._device.type, round(self._gauge.capacity / share)) | arguments
            arguments["gpu_memory_utilization"] = min(unlimited["gpu_memory_utilization"], share)
            config = replace(config, spec=spec)
        await super().start(config, reward_models)

    async def generate(self, orders: Sequence["Order"]) -> list[Lengths | GroupFailed]:
        return await asyncio.gather(*map(self._lengths, orders))

    async def _lengths(self, order: "Order") -> Lengths | GroupFailed:
        if not isinstance(order, Task):
            completions = await asyncio.gather(*map(self._engine.generate, order))
            return len(order[0].tokens), [(len(each.tokens), len(each.tokens)) for each in completions]
        try:
            group = await self._producer.generate(order)
        except GroupFailed as error:
            return error
        return len(group.prompt_tokens), [(len(each.tokens), each.length) for each in group.episodes]


class MeasuredRank(Gauged, ConsumerActor):
    """A rank that keeps its process group when it is started again."""

    async def infer(self, batch: RankBatch) -> None:
        await self._compute(self._trainer.infer, batch)

    def _join(self, config: WorkerConfig, rank: int, rendezvous: tuple[str, int]) -> None:
        if hasattr(self, "_trainer"):
            del self._trainer, self._sender
            self._gauge.reset()
        else:
            super()._join(config, rank, rendezvous)

    def _load(self, config: WorkerConfig, shards: str | None) -> list[str]:
        notices = super()._load(config, shards)
        runner = self._trainer.runner
        runner.may_retry = False  # or another setup would be timed than the one that is reported
        runner.room = runner.room and min(runner.room, self._gauge.capacity)
        return notices


class EngineGroup(RankGroup[MeasuredProducer]):
    """Engines of any size on the pods that they have in the job, which are marked for the job's own size."""

    def _demands(self, rank: dict[str, float]) -> tuple[int, dict[str, float], dict[str, float]]:
        mark = role_resource(self.role)
        tensor = self._placement.spec.producers.parallelism.tensor
        engine = {name: float(tensor) for name in rank if name != mark} or rank
        return tensor, engine, {name: 1 if name == mark else self.pods.gpus for name in rank}


class RayBench:
    """The workers of one phase at a time: engines with their reward models, or trainers."""

    def __init__(self, placement: Placement, sweep: Sweep) -> None:
        self.trainers: dict[str, RayTrainers] = {}
        on_cpus = not placement.spec.consumers.gpus and not placement.spec.engine_pods.gpus
        self.shares_cores = placement.embedded and on_cpus
        self._placement = placement
        self._limit = bytes_of(sweep.memory_limit) if sweep.memory_limit else None
        self._engines: EngineGroup | None = None
        self._reward_models: dict[int, RankGroup[RewardModelActor]] = {}
        self._load_key: tuple[object, ...] | None = None  # of the models that the workers hold
        self._residency = Residency()

    async def acquire(self, setup: "Setup", job: "Plan") -> None:
        if setup.load_key == self._load_key:
            return
        placement = replace(self._placement, spec=job.spec)
        generates = setup.phase == "generate"
        roles = [] if generates else list(trainer_roles(job.spec))
        # On an accelerator, communicators and graphs outlive their model, and would count against the next.
        if roles != list(self.trainers) or any(group.pods.gpus for group in self._groups):
            self.discard()
        if not self._groups:
            self.trainers = {role: RayTrainers(MeasuredRank, role, placement) for role in roles}
            if generates:
                pods = CONSUMER if job.spec.producers.colocate else PRODUCER
                self._engines = EngineGroup(MeasuredProducer, pods, placement)
                self._reward_models = reward_model_groups(placement)
            await place_all(self._groups, await asyncio.to_thread(placement.chosen_nodes))
        program = job.engine if generates else "trainer"
        await asyncio.gather(*(self._warm(group, WorkerConfig.of(job), program) for group in self._gauged))

    async def load(self, setup: "Setup", job: "Plan") -> None:
        if setup.load_key != self._load_key:
            config = WorkerConfig.of(job)
            _, capacity = await self.memory()
            self._residency = choose_residency(job.spec, config.demand, capacity)
            for notices in await asyncio.gather(*(group.start(config) for group in self.trainers.values())):
                for notice in notices:
                    log.warning("%s", notice)
            if self.trainers:
                await self.trainers[CONSUMER].leave_room(config, self._residency)
            if self._engines:
                await start_reward_models(self._reward_models.values(), config)
                copies = {index: group.actors for index, group in self._reward_models.items()}
                config = self._engines.configured(config).beside(self._residency)
                await self._engines.each("load the model", MeasuredProducer.start, config, copies)
            self._load_key = setup.load_key
        await asyncio.gather(*(group.each("reset its peak", Gauged.reset_peak) for group in self._gauged))

    async def generate(self, orders: Sequence[Sequence["Order"]]) -> list[list[Lengths | GroupFailed]]:
        return await self._gauged[0].scatter("generate", MeasuredProducer.generate, orders)

    async def infer(self, batches: Sequence[RankBatch]) -> None:
        await self._gauged[0].scatter("run the forward passes", MeasuredRank.infer, batches)

    async def publish(self, version: int) -> Awaitable[Any]:
        return await self.trainers[CONSUMER].publish(version)

    async def hand_over(self) -> None:
        if self._engines:
            await self._engines.each("sleep", ProducerActor.sleep, self._residency.keeps_engine_weights)
            await self._engines.each("wake", ProducerActor.wake)
        else:
            await self.trainers[CONSUMER].each("offload", ConsumerActor.offload, self._residency.offloaded)
            await self.trainers[CONSUMER].each("onload", ConsumerActor.onload)

    async def memory(self) -> tuple[int, int]:
        return max(await self._gauged[0].each("report its memory", Gauged.memory))

    async def watch(self) -> None:
        await asyncio.gather(*(group.watch() for group in self._groups))

    def discard(self) -> None:
        for group in self._groups:
            group.close()
        self.trainers = {}
        self._engines = None
        self._reward_models = {}
        self._load_key = None

    @property
    def _gauged(self) -> list[RankGroup]:
        """The engines, or else the trainers, beginning with the consumers."""
        return [self._engines] if self._engines else list(self.trainers.values())

    @property
    def _groups(self) -> list[RankGroup]:
        return [*self._gauged, *self._reward_models.values()]

    async def _warm(self, group: RankGroup[Gauged], job: WorkerConfig, program: str) -> None:
        peers = len(group.actors) // (1 if self._placement.embedded else group.pods.replicas)
        await group.each("warm up", Gauged.warm, group.configured(job), program, self._limit, peers)
