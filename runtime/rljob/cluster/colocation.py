"""The lock by which colocated producers and trainers take turns on the accelerators."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from typing import Protocol

from rljob.core.colocation import Residency
from rljob.errors import RanksOutOfStep, WorkerFailed, WorkerLost

SWITCH_SECONDS = 600  # for an engine to go to sleep, or to wake
DYING_SECONDS = 15  # until the processes of a dismissed engine have gone, and its memory with them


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
