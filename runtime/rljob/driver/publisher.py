"""Takes weight versions from the consumers to the producers, one at a time, while the next step trains."""

import asyncio
import time
from collections.abc import Awaitable

from rljob.driver.context import Context
from rljob.weights.format import WeightShard


class Publisher:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._offering: asyncio.Task[None] | None = None

    async def publish(self, version: int) -> None:
        """After a step. Returns when training can go on."""
        with self._context.stats.phase("publish_wait"):
            if self._offering:
                await asyncio.wait([self._offering])
            await self.start(version)

    async def start(self, version: int) -> None:
        """Returns once the weights are copied. No earlier version may be under way."""
        began = time.monotonic()
        parts = await self._context.consumers.publish(version)
        self._offering = self._context.tasks.create_task(self._offer(version, parts, began))

    async def _offer(self, version: int, publishing: Awaitable[list[WeightShard]], began: float) -> None:
        parts = await publishing
        self._context.rollouts.publish(version, parts)
        self._context.stats.average("weights/bytes", sum(part.size for part in parts))
        self._context.stats.average("time/publish", time.monotonic() - began)
