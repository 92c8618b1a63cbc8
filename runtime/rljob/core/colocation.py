"""Residency: what each side of a colocated job keeps on the accelerator during the other's turn.

The two turns are planned apart. While the trainer runs, the engine's KV cache is always free, and its weights stay if
the trainer has room beside them. While the engine runs, the trainer keeps whatever leaves the engine a useful cache.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from itertools import combinations

from rljob_api.job import Spec

_GIB = 2**30
_SLEEPING_ENGINE_BYTES = 3 * _GIB  # its context, CUDA graphs and workspaces, which no sleep frees
_ENGINE_WORK_SHARE = 0.1  # of the device, for a running engine's activations too. vLLM batches more on a larger one
_USEFUL_CACHE_SHARE = 0.3  # of the device. A larger KV cache is not worth moving the trainer for


class TrainerState(Enum):
    """The parts of what a trainer holds between steps. Each leaves the accelerator whole, or stays."""

    WEIGHTS = "trained weights"
    MOMENTS = "optimiser state"
    FROZEN = "frozen weights"
    PUBLISHED = "last published weights"


@dataclass(frozen=True)
class Demand:
    """What the two sides ask of one accelerator, in bytes unless it is a share."""

    state: Mapping[TrainerState, float]
    training: float  # the least room in which the trainer runs micro-batches of full size, with all its state
    engine_weights: float
    reward_weights: float  # of the reward models in the producer, which stay and leave with the engine's weights
    step_cache: float  # the KV cache of all the episodes that one engine samples for a step
    episode_cache: float  # that of the longest episode, without which the engine cannot serve the job
    reserved: float  # for others while the engine runs, even if the trainer keeps no state
    usable_share: float  # of the device, for the engine and all of these
    takes_share: bool = True  # the engine is given its share. Otherwise it goes by the memory that it finds free
    asked_share: float | None = None  # the job's own `gpu_memory_utilization`
    asked_cache: float = 0  # and its own size of the KV cache


@dataclass(frozen=True)
class Residency:
    """What stays on the accelerator through the other side's turn. By default all does, as on a CPU."""

    offloaded: frozenset[TrainerState] = frozenset()  # while the engine runs
    keeps_engine_weights: bool = True  # while the trainer runs
    engine_share: float | None = None  # of the device, where the trainer's state lowers the engine's default

    def beside_trainer(self, demand: Demand) -> float:
        """The bytes that the sleeping engine holds."""
        return _SLEEPING_ENGINE_BYTES + self.keeps_engine_weights * (demand.engine_weights + demand.reward_weights)

    def describe(self, demand: Demand) -> str:
        """The choice, for the log."""
        sizes = {part: f"{part.value} {size / _GIB:.1f} GiB" for part, size in demand.state.items() if size}
        kept = ", ".join(size for part, size in sizes.items() if part not in self.offloaded)
        moved = ", ".join(size for part, size in sizes.items() if part in self.offloaded)
        trainer = [f"keeps {kept}"] * bool(kept) + [f"offloads {moved}"] * bool(moved)
        engine = "keeps" if self.keeps_engine_weights else "frees"
        share = f" vLLM gets {self.engine_share:.0%} of each accelerator." if self.engine_share else ""
        return (
            f"While the engine generates, the trainer {' and '.join(trainer)}.{share} "
            f"While the trainer runs, the engine {engine} its weights, {demand.engine_weights / _GIB:.1f} GiB."
        )


NOTHING_RESIDENT = Residency(frozenset(TrainerState), keeps_engine_weights=False)


def choose_residency(spec: Spec, demand: Demand | None, device_bytes: int) -> Residency:
    """A colocated job's residency. On CPUs there is no `demand`."""
    if spec.producers.offload:
        return NOTHING_RESIDENT
    return plan_residency(demand, device_bytes) if demand else Residency()


def plan_residency(demand: Demand, device_bytes: int) -> Residency:
    """The residency that fits in an accelerator with the fewest bytes moved in a step."""
    usable = demand.usable_share * device_bytes - demand.reserved
    room = max(0.0, usable - engine_bytes(demand, device_bytes))
    parts = [part for part, size in demand.state.items() if size]
    choices = [frozenset(each) for count in range(len(parts) + 1) for each in combinations(parts, count)]
    fitting = [choice for choice in choices if resident_bytes(demand, choice) <= room]
    offloaded = min(fitting, key=lambda choice: moved_bytes(demand, choice))

    share = None
    resident = resident_bytes(demand, offloaded)
    if resident and demand.takes_share and demand.asked_share is None:
        share = math.floor(1000 * (usable - resident) / device_bytes) / 1000
    keeps_weights = demand.training + Residency().beside_trainer(demand) <= device_bytes
    return Residency(offloaded, keeps_weights, share)


def engine_bytes(demand: Demand, device_bytes: int) -> float:
    """What the running engine is to have at least: what the job asks for it, or else enough for a useful KV cache."""
    without_cache = demand.engine_weights + max(_SLEEPING_ENGINE_BYTES, _ENGINE_WORK_SHARE * device_bytes)
    asked = (demand.asked_share or 0) * device_bytes  # vLLM starts only if this is free, whatever its cache
    if demand.asked_cache:
        return max(asked, without_cache + demand.asked_cache)
    useful_cache = max(demand.episode_cache, min(demand.step_cache, _USEFUL_CACHE_SHARE * device_bytes))
    return asked or without_cache + useful_cache


def resident_bytes(demand: Demand, offloaded: frozenset[TrainerState]) -> float:
    """What the trainer's state holds of the accelerator while the engine runs."""
    return sum(size for part, size in demand.state.items() if part not in offloaded)


def moved_bytes(demand: Demand, offloaded: frozenset[TrainerState]) -> float:
    """What the trainer copies in each step. Frozen weights only come back, since the host still has them."""
    return sum(demand.state.get(part, 0) * (1 if part is TrainerState.FROZEN else 2) for part in offloaded)
