"""The driver's end of a weight update: which versions exist, and which chunks take a producer to each."""

from collections.abc import Sequence
from typing import Any

from rljob.weights.format import WeightShard


class WeightStore:
    def __init__(self) -> None:
        self._ranks: list[dict[int, WeightShard]] = []

    def add(self, version: int, shards: Sequence[WeightShard], keep: int | None = None) -> None:
        """Drops whatever is needed neither for the new version nor for `keep`."""
        self._ranks = self._ranks or [{} for _ in shards]
        for held, shard in zip(self._ranks, shards, strict=True):
            held[version] = shard
            needed = {*_chain(held, version), *(_chain(held, keep) if keep is not None and keep in held else ())}
            for other in held.keys() - needed:
                del held[other]

    def route(self, held: int, version: int) -> list[Any]:
        """The handles of the chunks that take a producer from one version to another, in order."""
        handles = []
        for shards in self._ranks:
            chain = _chain(shards, version)
            # An engine loads version 0 by itself, so that is no base for an exact delta.
            if held > 0 and held in chain:
                chain = range(held + 1, version + 1)
            handles += [handle for each in chain for handle in shards[each].handles]
        return handles


def _chain(shards: dict[int, WeightShard], version: int) -> range:
    snapshot = version
    while not shards[snapshot].is_snapshot:
        snapshot -= 1
    return range(snapshot, version + 1)
