"""Runs a rank's passes under the step's memory plan."""

import logging
from dataclasses import replace

import torch

from rljob.consumer.memory import CONTEXT_BYTES, MemoryPlan, RankMemory
from rljob.consumer.microbatch import Microbatches
from rljob.consumer.model import ModelOutput, ShardedModel
from rljob.consumer.parallel.dims import ParallelDims
from rljob.consumer.parallel.fsdp import deferred_sync
from rljob.consumer.parallel.pipeline import LossFunction, accumulate_gradients, forward_only
from rljob.core.batching import RankBatch
from rljob_api.job import Spec

log = logging.getLogger(__name__)
log.setLevel(logging.INFO)  # workers otherwise show only warnings


class PassRunner:
    """Chooses each step's memory plan, and runs micro-batches by it. All ranks of a role make the same calls."""

    def __init__(self, spec: Spec, role: str, dims: ParallelDims) -> None:
        self.room: float | None = _device_room(dims)  # the bytes to plan for. All ranks must have the same
        self.plan: MemoryPlan  # of the step under way
        self._role = role
        self._dims = dims
        self._memory = RankMemory(spec, role)
        self._announced: set[MemoryPlan] = set()

    def leave_room(self, size: float) -> None:
        """Plans from now on without this many bytes of the device, which a sleeping engine will hold."""
        if self.room:
            self.room -= size

    def begin(self, batch: RankBatch, packed: bool) -> None:
        """Chooses the plan for a step."""
        self._sizes = batch.sizes
        if not packed:  # each episode goes alone, and whole
            longest = batch.sizes.longest * self._dims.sequence
            self._sizes = replace(batch.sizes, largest=longest, longest=longest)
        self.plan = self._memory.plan(self.room, self._sizes)
        if self.room and self._dims.rank == 0 and self.plan not in self._announced:
            self._announced.add(self.plan)
            log.info(
                "Step %d, with %.1f GiB for each %s rank: %s.", batch.step, self.room / 2**30, self._role, self.plan
            )

    def forward(self, model: ShardedModel, batches: Microbatches) -> list[ModelOutput]:
        """The output of each micro-batch, with no gradient."""
        batches.fit(self.plan.microbatch_tokens)
        with deferred_sync(model, self.plan.keeps_weights, False):
            return forward_only(model, batches)

    def backward(self, model: ShardedModel, batches: Microbatches, loss_of: LossFunction) -> None:
        """Gives the model the gradient of one update."""
        batches.fit(self.plan.microbatch_tokens)
        model.set_recomputed_layers(self.plan.recomputed_layers)
        with deferred_sync(model, self.plan.keeps_weights, self.plan.keeps_gradients):
            accumulate_gradients(model, batches, loss_of)


def _device_room(dims: ParallelDims) -> float | None:
    """The bytes that the role's smallest accelerator has for its rank, without what other processes hold."""
    if dims.device.type == "cpu":
        return None
    free, total = torch.accelerator.get_memory_info(dims.device)
    room = min(total, free + torch.accelerator.memory_reserved(dims.device) + CONTEXT_BYTES)
    return min(dims.all_gather(room))
