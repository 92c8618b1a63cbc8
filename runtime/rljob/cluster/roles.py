"""The driver's `Cluster`, on Ray."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Sequence
from contextlib import aclosing, asynccontextmanager, closing
from functools import partial

from rljob.cluster.actors import Setup
from rljob.cluster.placement import Placement, colocated_seats
from rljob.cluster.producers import ProducerPool, RayProducer
from rljob.cluster.trainers import RankGroup, RayConsumers, Turns
from rljob.driver.preflight import Plan
from rljob.driver.protocols import Consumers, ProducerHandle
from rljob_api.roles import CONSUMER, CRITIC, REFERENCE, VISION, reward_role


class RayRoles:
    def __init__(self, plan: Plan, embedded: bool, managed: bool) -> None:
        self.placement = Placement(plan.spec, embedded, managed)
        self.setup = partial(Setup, plan.spec, plan.code_folder, plan.context_length)
        self._spec = plan.spec
        self._consumers: asyncio.Queue[RayConsumers] = asyncio.Queue()  # for the producers, which wait for their places
        self._turns: Turns | None = None
        self._nodes: dict[str, list[str]] = {}

    @asynccontextmanager
    async def producers(self, alone: bool = False) -> AsyncIterator[AsyncIterator[Sequence[ProducerHandle]]]:
        self._turns = Turns() if self._spec.producers.colocate and not alone else None
        self._nodes = await asyncio.to_thread(self.placement.chosen_nodes)
        self._consumers = asyncio.Queue()
        judges = self._groups([reward_role(index) for index in range(len(self._spec.rewards))])
        async with (
            aclosing(ProducerPool(self.placement, self.setup, judges, self._turns)) as pool,
            aclosing(self._arrivals(pool, alone)) as arrivals,
        ):
            yield arrivals

    @asynccontextmanager
    async def consumers(self) -> AsyncIterator[Consumers]:
        consumers = RayConsumers(self._groups((CONSUMER, REFERENCE, CRITIC, VISION)), self._turns, self._nodes)
        self._consumers.put_nowait(consumers)
        with closing(consumers):
            yield consumers

    async def _arrivals(self, pool: ProducerPool, alone: bool) -> AsyncGenerator[list[RayProducer], None]:
        consumers = None if alone else await self._consumers.get()
        seats = None
        # Where roles share nodes, scattered producers could leave no node with room for a consumer.
        if consumers and (self._turns or not self.placement.managed):
            await consumers.placed.wait()
        if consumers and self._turns:
            seats = colocated_seats(self._spec, await consumers.ranks.whereabouts(), consumers.ranks.threads)
        await pool.start(seats, self._nodes)
        # Which producers share the first prompts must not depend on timing if a run is to repeat.
        yield await pool.next_arrivals(everyone=self.placement.embedded)
        while True:
            yield await pool.next_arrivals()

    def _groups(self, roles: Collection[str]) -> dict[str, RankGroup]:
        return {role: RankGroup(role, self.placement, self.setup) for role in self._spec.worker_roles if role in roles}
