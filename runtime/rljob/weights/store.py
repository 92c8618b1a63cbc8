"""The weight versions that stay available: one snapshot and a bounded chain of differences after it."""

from collections.abc import Sequence
from typing import Any

from rljob.weights.format import WeightShard

MAX_CHAIN = 32


class WeightStore:
    def __init__(self) -> None:
        self._parts: dict[int, Sequence[WeightShard]] = {}

    @property
    def wants_snapshot(self) -> bool:
        """Whether the chain has become too long or too heavy for a producer that joins late."""
        if not self._parts:
            return True
        snapshot, *chain = (sum(part.size for part in self._parts[v]) for v in self._chain(max(self._parts)))
        return len(chain) >= MAX_CHAIN or sum(chain) > snapshot

    def add(self, version: int, parts: Sequence[WeightShard], keep: int | None = None) -> None:
        """Drops whatever is needed neither for the new version nor for `keep`."""
        self._parts[version] = parts
        needed = {*self._chain(version), *(self._chain(keep) if keep is not None and keep in self._parts else ())}
        self._parts = {v: self._parts[v] for v in needed}

    def route(self, held: int, version: int) -> list[Any]:
        """The handles of the chunks that take a producer from one version to another, in order."""
        chain = self._chain(version)
        # An engine loads version 0 by itself, so that is no base for an exact difference.
        if held > 0 and held in chain:
            chain = range(held + 1, version + 1)
        return [handle for v in chain for part in self._parts[v] for handle in part.handles]

    def _chain(self, version: int) -> range:
        snapshot = version
        while not all(part.is_snapshot for part in self._parts[snapshot]):
            snapshot -= 1
        return range(snapshot, version + 1)
