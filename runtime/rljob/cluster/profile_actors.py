"""A sweep's actors: a job's own, with a gauge, and able to load another model in the same process."""

import asyncio
import importlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rljob.cluster.actors import ConsumerActor, ProducerActor, RayStore, Setup, Worker
from rljob.cluster.ray_internals import container_memory_bytes
from rljob.core.episode import Task
from rljob.errors import GroupFailed
from rljob.producer.engines.base import Request
from rljob.profiler.batches import Lengths, lengths_of
from rljob.profiler.gauge import Gauge

_HOST_SHARE = 0.9  # so that the gauge ends a setup before the kernel ends its whole pod


class Gauged(Worker):
    _gauge: Gauge

    async def warm(self, setup: Setup, modules: Sequence[str], limit: int | None, peers: int, apart: bool) -> None:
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
    async def start(self, setup: Setup, judges: Mapping[str, Sequence[Any]]) -> None:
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
        await super().start(setup, judges)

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
    def _start(self, setup: Setup, role: str, rank: int, meeting: tuple[str, int], shards: str | None) -> list[str]:
        if not hasattr(self, "_trainer"):
            return super()._start(setup, role, rank, meeting, shards)
        from rljob.consumer.trainer import Trainer
        from rljob.weights.sender import WeightSender

        del self._trainer, self._publisher
        self._gauge.reset()
        self._trainer, self._publisher = Trainer(setup.spec, self._device, role), WeightSender(RayStore())
        return self._trainer.notices
