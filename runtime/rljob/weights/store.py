"""The driver's end of a weight update: names each version, and knows which chunks take a producer to it."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from rljob.stats.summary import Stats
from rljob.weights.format import WeightShard


class Version(NamedTuple):
    """The name of one set of weights. Trainers that go back to a checkpoint train a step anew, in a new generation.

    Only the driver tells generations apart, and it gives no work to a producer that holds an earlier one. So chunks,
    tokens, logs and metrics need only the step.
    """

    generation: int
    step: int


BASE_MODEL = Version(0, 0)  # what a new producer holds


class WeightStore:
    """The versions that producers can load: for each trainer rank, its last snapshot and the deltas since."""

    def __init__(self) -> None:
        self.pinned: int | None = None  # the step of an earlier version that must stay, for an evaluation
        self._generation = 0
        self._shards: dict[int, dict[int, WeightShard]] = defaultdict(dict)  # by rank, and then by step

    @contextmanager
    def generation(self) -> Iterator[None]:
        """The life of one group of trainers. Their chunks go with them, and their versions' names are never reused."""
        try:
            yield
        finally:
            self._generation += 1
            self._shards.clear()
            self.pinned = None

    def version_at(self, step: int) -> Version:
        return Version(self._generation, step)

    def add(self, step: int, shards: Sequence[WeightShard]) -> Version:
        """Takes each rank's shard, and drops those that neither the new version nor the pinned one needs."""
        for rank, shard in enumerate(shards):
            kept = self._shards[rank] | {step: shard}
            needed = set(_chain(kept, step))
            if self.pinned in kept:
                needed.update(_chain(kept, self.pinned))
            self._shards[rank] = {each: kept[each] for each in needed}
        return self.version_at(step)

    def route(self, held: Version, wanted: Version) -> list[Any]:
        """The handles of the chunks that take a producer from one version to another, in order."""
        # An engine loads step 0 by itself, so that is no base for an exact delta.
        is_base = held.generation == wanted.generation and held.step > 0
        handles = []
        for shards in self._shards.values():
            steps = _chain(shards, wanted.step)
            if is_base and held.step in steps:
                steps = range(held.step + 1, wanted.step + 1)
            handles += [handle for step in steps for handle in shards[step].handles]
        return handles


def _chain(shards: dict[int, WeightShard], step: int) -> range:
    """The steps from a rank's last snapshot to `step`."""
    snapshot = step
    while not shards[snapshot].is_snapshot:
        snapshot -= 1
    return range(snapshot, step + 1)


@dataclass
class Publisher:
    """Takes versions from the trainers into the store, one at a time, while the next step trains."""

    store: WeightStore
    capture: Callable[[int], Awaitable[Awaitable[list[WeightShard]]]]  # has the trainers copy a step's weights
    announce: Callable[[Version], None]  # is told of each version that producers can load
    stats: Stats
    tasks: asyncio.TaskGroup
    _storing: asyncio.Task[None] | None = None

    async def publish(self, step: int) -> None:
        """Returns once the weights are copied, and training can go on."""
        if self._storing:
            await asyncio.wait([self._storing])
        began = time.monotonic()
        sending = await self.capture(step)
        self._storing = self.tasks.create_task(self._store_when_sent(step, sending, began))

    async def _store_when_sent(self, step: int, sending: Awaitable[list[WeightShard]], began: float) -> None:
        shards = await sending
        self.announce(self.store.add(step, shards))
        self.stats.average("weights/bytes", sum(shard.size for shard in shards))
        self.stats.average("time/publish", time.monotonic() - began)
