"""The memory plan: how a rank spends its device's memory on speed, and the estimate that it is chosen by.

Memory buys three things: layers that are not recomputed, larger micro-batches, and weights and gradients that FSDP
leaves whole through an update. The plan is the fastest mix of them that fits. It is arithmetic on the models' shapes,
so every rank comes to the same plan, and `rljob check` can show it.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product, starmap

from rljob.consumer.footprint import Footprint
from rljob.core.batching import StepSizes, compiles, microbatch_tokens
from rljob.core.roles import loaded_models, trainer_roles
from rljob_api.job import Spec
from rljob_api.roles import CONSUMER

Bytes = dict[str, float]  # by their use

CONTEXT_BYTES = 2**30  # an accelerator's own context, kernels and communicators
_USABLE = 0.92  # of the room. The rest is for fragmentation, and for what the estimate misses
_AFTER_RUNNING_OUT = 0.6  # of the bytes that the failed plan took beyond the leanest

# What a micro-batch costs whatever its size, in tokens that take as long, by an H100's ratio of arithmetic to bytes.
_FIXED_TOKENS = 300  # launching its kernels, and the prompts that it repeats
_ACCUMULATE_TOKENS = 400  # adding to the float32 gradients
_GATHER_TOKENS = 500
_REDUCE_TOKENS = 700
_BETWEEN_PODS = 8  # how much longer the last two take where FSDP's ranks are in several pods
_RECOMPUTE_TIME = 1 / 3  # of a layer's forward and backward pass


@dataclass(frozen=True)
class MemoryPlan:
    """How the ranks of a role run a step. No plan changes its gradient."""

    microbatch_tokens: int  # on one rank. A longer episode goes alone
    recomputed_layers: int  # of each pipeline stage
    keeps_weights: bool  # gathered, through all of an update's micro-batches
    keeps_gradients: bool  # unreduced, until an update's last micro-batch

    def __str__(self) -> str:
        gathers = "update" if self.keeps_weights else "micro-batch"
        reduces = "update" if self.keeps_gradients else "micro-batch"
        return (
            f"micro-batches of up to {self.microbatch_tokens:,} tokens, {self.recomputed_layers} layers recomputed, "
            f"weights gathered for each {gathers} and gradients reduced for each {reduces}"
        )


def plan_memory(spec: Spec, room: float | None, sizes: StepSizes | None = None, role: str = CONSUMER) -> MemoryPlan:
    """The plan of a role whose ranks each have `room` bytes of a device. Left out, `sizes` are a typical step's."""
    budget = microbatch_tokens(spec, trainer_roles(spec)[role])
    return RankMemory(spec, role).plan(room, sizes or StepSizes(budget, budget, budget / 8, keys_per_token=2))


class RankMemory:
    """The estimate of one rank of a role that runs a trainer, and the plans that follow from it."""

    def __init__(self, spec: Spec, role: str = CONSUMER) -> None:
        self.role = trainer_roles(spec)[role]
        self.syncs_every_microbatch = spec.training.sync_every_microbatch  # None leaves it to the plan
        self.is_compiled = compiles(spec, self.role.gpus > 0)
        self._named = loaded_models(spec, role)
        self._spec = spec
        self._training = spec.training

    @cached_property
    def models(self) -> list[Footprint]:
        return [Footprint(self._spec, named, self.role, self.is_compiled) for named in self._named]

    @cached_property
    def state(self) -> Bytes:
        """What the device holds under any plan. The optimiser's part includes the gradients' shards."""
        trained = sum(model.trained for model in self.models)
        frozen = sum(model.width * model.frozen for model in self.models)
        published = sum(model.published for model in self.models) if self._training.weight_delta == "device" else 0
        optimiser = (4 if self._training.offload else 12) * trained
        return {"weights": 4 * trained + frozen, "optimiser": optimiser, "published": published}

    def passes(self, plan: MemoryPlan, sizes: StepSizes) -> Bytes:
        """What the largest of the models' passes adds to the state."""
        added = []
        for model in self.models:
            activations = model.activations(plan.recomputed_layers, _largest(plan, sizes), sizes.keys_per_token)
            gathered = model.gathered(plan.keeps_weights, plan.keeps_gradients, activations)
            added.append({"gathered": gathered, "activations": activations})
        return max(added, key=lambda parts: sum(parts.values()))

    def room_for(self, plan: MemoryPlan, sizes: StepSizes) -> float:
        """The least room in which a plan is taken to fit."""
        context = CONTEXT_BYTES if self.role.gpus else 0
        return (context + sum(self.state.values()) + sum(self.passes(plan, sizes).values())) / _USABLE

    def plan(self, room: float | None, sizes: StepSizes, has_run_out: bool = False) -> MemoryPlan:
        """The fastest plan that fits in `room` bytes, or else the leanest. What the manifest sets is kept.

        With no `room`, a CPU recomputes nothing and an accelerator everything. Micro-batches are made smaller than
        `maxTokensPerMicrobatch` asks only once the role `has_run_out` of memory.
        """
        if room is None:
            asked = self._training.activation_checkpointing
            recomputes = self.role.gpus > 0 if asked is None else asked
            keeps = self.syncs_every_microbatch is False
            return MemoryPlan(sizes.budget, self._layers if recomputes else 0, keeps, keeps)
        may_shrink = has_run_out or self._training.max_tokens_per_microbatch is None
        candidates = self._candidates(sizes, may_shrink)
        if room <= self.room_for(candidates[-1], sizes) + 1:  # by a byte, for rounding
            return candidates[-1]
        fitting = [plan for plan in candidates if self.room_for(plan, sizes) <= room]
        return min(fitting, key=lambda plan: self._time_lost(plan, sizes))

    def room_after(self, failed: MemoryPlan, sizes: StepSizes) -> float | None:
        """The room to plan for once a plan has run out of memory, or None if there is no leaner one."""
        leanest = self._candidates(sizes, may_shrink=True)[-1]
        is_as_small = _largest(failed, sizes) <= _largest(leanest, sizes)
        if is_as_small and replace(failed, microbatch_tokens=leanest.microbatch_tokens) == leanest:
            return None
        least = self.room_for(leanest, sizes)
        return least + _AFTER_RUNNING_OUT * (self.room_for(failed, sizes) - least)

    @property
    def _layers(self) -> int:
        """The most that can be recomputed."""
        return max((model.layers for model in self.models if model.named.is_trained), default=0)

    def _candidates(self, sizes: StepSizes, may_shrink: bool) -> list[MemoryPlan]:
        """The plans that the manifest allows. The last is the leanest."""
        budgets = [sizes.budget]
        while may_shrink and budgets[-1] > max(1, sizes.longest):
            budgets.append(budgets[-1] // 2)
        recomputes = self._training.activation_checkpointing
        counts = range(self._layers + 1) if recomputes is None else [self._layers if recomputes else 0]
        syncs = self.syncs_every_microbatch
        keeps = [True, False] if syncs is None and self.role.gpus else [syncs is False]
        return list(starmap(MemoryPlan, product(budgets, counts, keeps, keeps)))

    def _time_lost(self, plan: MemoryPlan, sizes: StepSizes) -> float:
        """The time that a plan adds to the passes' needed arithmetic, as a share of that. It only ranks plans."""
        model = self.models[0]
        moved = 0.0 if plan.keeps_weights else _GATHER_TOKENS
        if not plan.keeps_gradients:
            moved += _REDUCE_TOKENS * model.trained / (model.trained + model.frozen)
        if self.role.shards * self.role.parallelism.tensor > self.role.ranks_per_pod:
            moved *= _BETWEEN_PODS
        overhead = _FIXED_TOKENS + model.sparsity * (_ACCUMULATE_TOKENS + moved)
        recomputed = plan.recomputed_layers / max(1, self._layers)
        # By the plan's own size, as only the micro-batches of the longest episodes are larger.
        return overhead / max(1, min(plan.microbatch_tokens, sizes.largest)) + _RECOMPUTE_TIME * recomputed


def _largest(plan: MemoryPlan, sizes: StepSizes) -> float:
    """The tokens of the step's largest micro-batch under a plan."""
    return min(sizes.largest, max(plan.microbatch_tokens, sizes.longest))
