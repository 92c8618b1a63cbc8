"""The memory plan: how a rank spends its device's memory on speed, and the estimate that it is chosen by.

Memory buys three things: layers that are not recomputed, larger micro-batches, and weights and gradients that FSDP
leaves whole through an update. The plan is the fastest mix of them that fits. It is arithmetic on the models' configs,
so every rank comes to the same plan, and `rljob check` can show it.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product, starmap

from rljob.core.batching import StepSizes, compiles, microbatch_tokens
from rljob.core.roles import POLICY, NamedModel, loaded_models, trainer_roles
from rljob.models.shape import Shape, number_bytes
from rljob_api.job import Spec
from rljob_api.roles import CONSUMER, Consumers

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


class ModelMemory:
    """What one model takes of one rank's device."""

    def __init__(self, named: NamedModel, role: Consumers, is_compiled: bool) -> None:
        self.named = named
        self.shape = shape = Shape.of(named.model)
        self.width = number_bytes(named.model, role)
        self._role = role
        self._is_compiled = is_compiled
        split = role.parallelism
        self.layers = math.ceil(shape.layers / split.pipeline)
        # These are numbers of parameters. The first three are whole, and the others are FSDP's shards.
        self._layer = shape.divided / split.tensor + shape.experts
        self._ends = shape.embedding * (1 if shape.tied or split.pipeline > 1 or named.has_value_head else 2)
        self._stage = self.layers * self._layer + self._ends
        self.trained = 0.0
        self.frozen = self._stage / role.shards
        if named.is_trained and named.model.lora:
            self.trained = self.layers * shape.adapter / role.shards
        elif named.is_trained:
            self.trained, self.frozen = self.frozen, 0.0
        self.published = 0.0  # the bytes of this rank's shard of a weight version, which replicas divide
        if named.name == POLICY:
            self.frozen += shape.tower
            self.published = self.trained * (4 if named.model.lora else self.width) / split.replicate

    def passes(self, plan: MemoryPlan, sizes: StepSizes) -> Bytes:
        """What the step's largest micro-batch adds to the state."""
        activations = self._activations(plan, _largest(plan, sizes), sizes.keys_per_token)
        return {"gathered": self._gathered(plan, activations), "activations": activations}

    def _gathered(self, plan: MemoryPlan, activations: float) -> float:
        """The bytes of the whole weights and gradients that FSDP holds."""
        role = self._role
        if role.shards == 1 and (self.width == 4 or not self.trained):  # nothing to shard or to cast
            return 0
        total = self.width * (self._stage if plan.keeps_weights else self._ends + 2 * self._layer)
        if self.named.is_trained and not self.named.model.lora:  # a whole gradient is reduced in float32
            of_layers = self.width * self.shape.embedding + (self.width + 8) * self._layer
            of_ends: float = (self.width + 4) * self._ends
            if role.gpus and role.parallelism.pipeline == 1:  # they come last, in the activations' place
                of_ends -= activations
            total += max(of_layers, of_ends)
        if plan.keeps_gradients:  # each gives way to its shard
            total += 4 * self.trained * (role.shards - 1)
        if role.shards > 1 and not role.gpus:  # measured: malloc keeps about two of each layer's buffers
            total += 2 * self.width * self._stage
        return total

    def _activations(self, plan: MemoryPlan, tokens: float, keys_per_token: float) -> float:
        """The bytes of one micro-batch on its way through the model."""
        from rljob.models.logprobs import chunk_logits

        shape = self.shape
        split = self._role.parallelism
        layer = tokens * self.layer_bytes(keys_per_token)
        recomputed = min(plan.recomputed_layers, self.layers)
        total = layer
        if self.named.is_trained:  # the first stage has a micro-batch in flight for each stage
            inputs = tokens * shape.hidden * self.width
            total += split.pipeline * (recomputed * inputs + (self.layers - recomputed) * layer)
        if self.named.has_value_head:
            return total
        logits = tokens / split.tensor * shape.vocabulary
        chunk = min(logits, chunk_logits(self._role.gpus > 0))
        if not self._is_compiled:
            return total + 8 * chunk
        # Only the last stage has logits, and it has fewer layers' activations by a stage's.
        keeps_logits = self.named.is_trained and recomputed < self.layers and split.pipeline == 1
        return total + self.width * (chunk + (logits if keeps_logits else chunk))

    def layer_bytes(self, keys_per_token: float) -> float:
        """What one layer keeps of one token for the backward pass."""
        shape = self.shape
        # Compiled code keeps no float32 input of a norm, and computes the activation function again.
        norms = 2 * shape.hidden * (2 * self.width + (0 if self._is_compiled else 4))
        mlp = shape.fused_mlp if self._is_compiled else shape.mlp
        if self._is_compiled and shape.compiles_lean:  # it keeps neither the norms' outputs nor the MLP's last input
            norms //= 2
            mlp -= shape.active_units
        divided = self.width * (3 * shape.queries + mlp + 2 * keys_per_token * shape.keys)
        return norms + divided / self._role.parallelism.tensor


class RankMemory:
    """The estimate of one rank of a role that runs a trainer, and the plans that follow from it."""

    def __init__(self, spec: Spec, role: str = CONSUMER) -> None:
        self.role = trainer_roles(spec)[role]
        self.syncs_every_microbatch = spec.training.sync_every_microbatch  # None leaves it to the plan
        self.is_compiled = compiles(spec, self.role.gpus > 0)
        self._named = loaded_models(spec, role)
        self._training = spec.training

    @cached_property
    def models(self) -> list[ModelMemory]:
        return [ModelMemory(named, self.role, self.is_compiled) for named in self._named]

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
        return max((model.passes(plan, sizes) for model in self.models), key=lambda parts: sum(parts.values()))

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
        sparsity = (model.shape.divided + model.shape.experts) / model.shape.active
        overhead = _FIXED_TOKENS + sparsity * (_ACCUMULATE_TOKENS + moved)
        recomputed = plan.recomputed_layers / max(1, self._layers)
        # By the plan's own size, as only the micro-batches of the longest episodes are larger.
        return overhead / max(1, min(plan.microbatch_tokens, sizes.largest)) + _RECOMPUTE_TIME * recomputed


def _largest(plan: MemoryPlan, sizes: StepSizes) -> float:
    """The tokens of the step's largest micro-batch under a plan."""
    return min(sizes.largest, max(plan.microbatch_tokens, sizes.longest))
