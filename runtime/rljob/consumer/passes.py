"""Runs a rank's passes under the step's memory plan, and again under a leaner one if any rank runs out of memory.

What is tried again is one run of passes: an update's, or those with no gradient. It changes no weight, and ranks agree
that it has succeeded before any of them updates. So each update is applied once.

A rank that fails must not leave the others waiting in a collective. Under data parallelism it makes the rest of FSDP's
collectives on empty micro-batches. Those of model and expert parallelism have sizes that depend on the tokens, so
there the driver replaces the ranks, and the new ones go on from the last checkpoint.
"""

import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch.distributed.fsdp import FSDPModule

from rljob.consumer.memory import CONTEXT_BYTES, MemoryPlan, RankMemory
from rljob.consumer.microbatch import Microbatch, Microbatches
from rljob.consumer.model import ModelOutput, ShardedModel
from rljob.consumer.parallel.dims import ParallelDims
from rljob.consumer.parallel.fsdp import CollectiveCounter, deferred_sync, discard_passes
from rljob.consumer.parallel.gradients import reduce_gradients
from rljob.consumer.parallel.pipeline import LossFunction, forward_backward, forward_only
from rljob.consumer.self_check import deferring_unsupported_reason
from rljob.core.batching import RankBatch
from rljob.errors import RanksOutOfStep, is_lasting, is_out_of_memory
from rljob.stats.summary import Stats
from rljob_api.job import Spec

log = logging.getLogger(__name__)
log.setLevel(logging.INFO)  # workers otherwise show only warnings

T = TypeVar("T")


class PassRunner:
    """Chooses each step's memory plan, and runs micro-batches by it. All ranks of a role make the same calls."""

    def __init__(self, spec: Spec, role: str, dims: ParallelDims) -> None:
        self.room: float | None = _device_room(dims)  # the bytes to plan for. All ranks must have the same
        self.may_retry = True
        self.loss_stats = Stats()  # for losses to record in. Take them after each run: a failed one empties them
        self.plan: MemoryPlan  # of the step under way
        self._role = role
        self._dims = dims
        self._memory = RankMemory(spec, role)
        self._room_left: float | None = None  # what running out of memory has lowered `room` to
        self._retries = 0
        self._announced: set[MemoryPlan] = set()

    def leave_room(self, size: float) -> None:
        """Plans from now on without this many bytes of the device, which a sleeping engine will hold."""
        if self.room:
            self.room -= size

    def check_deferred_sync(self, model: ShardedModel, packed: bool) -> list[str]:
        """Checks that FSDP may gather and reduce once an update, or rules that out and returns a notice."""
        syncs = self._memory.syncs_every_microbatch
        may_defer = self._memory.role.gpus > 0 if syncs is None else not syncs
        # A stage with nothing to cast has no FSDP, and the check is a collective.
        if not may_defer or not any(self._dims.all_gather(isinstance(model, FSDPModule))):
            return []
        reason = deferring_unsupported_reason(model, packed)
        if not reason:
            return []
        self._memory.syncs_every_microbatch = True
        return [f"FSDP gathers and reduces the {model.name} for every micro-batch, which is slower, because {reason}."]

    def begin(self, batch: RankBatch, packed: bool) -> None:
        """Chooses the plan for a step."""
        self._step = batch.step
        self._packed = packed
        self._sizes = batch.sizes
        if not packed:  # each episode goes alone, and whole
            longest = batch.sizes.longest * self._dims.sequence
            self._sizes = replace(batch.sizes, largest=longest, longest=longest)
        self._room_left = _least(self._room_left, batch.room)
        self.plan = self._plan_for(self._room_left)
        if (self.room or self._room_left) and self._dims.rank == 0 and self.plan not in self._announced:
            self._announced.add(self.plan)
            log.info("The %s ranks run step %d with %s.", self._role, self._step, self.plan)

    def forward(self, model: ShardedModel, batches: Microbatches) -> list[ModelOutput]:
        """The output of each micro-batch, with no gradient."""

        def run(batches: Sequence[Microbatch]) -> list[ModelOutput]:
            with deferred_sync(model, self.plan.keeps_weights, keeps_gradients=False):
                return forward_only(model, batches)

        return self._until_it_fits(model, batches, run) if batches else []

    def backward(self, model: ShardedModel, batches: Microbatches, loss_of: LossFunction) -> None:
        """Gives the model the gradient of one update."""

        def run(batches: Sequence[Microbatch]) -> None:
            model.set_recomputed_layers(self.plan.recomputed_layers)
            with deferred_sync(model, self.plan.keeps_weights, self.plan.keeps_gradients):
                forward_backward(model, batches, loss_of)

        self._until_it_fits(model, batches, run)
        reduce_gradients(model)

    def take_retries(self) -> int:
        """How many runs have been repeated since the last call."""
        retries, self._retries = self._retries, 0
        return retries

    def _until_it_fits(self, model: ShardedModel, batches: Microbatches, run: Callable[[Sequence[Microbatch]], T]) -> T:
        counted = len(model.passes)
        while True:
            batches.fit(self.plan.microbatch_tokens)
            collectives = CollectiveCounter(model) if self._can_catch_up else None
            has_failed = False
            try:
                result = run(batches)
            except Exception as error:
                if not (self.may_retry and is_out_of_memory(error) and self._leaner_room()):
                    raise
                if is_lasting(error):
                    raise self._out_of_step() from None
                has_failed = True
            if has_failed:  # out here, where no traceback holds the pass's tensors
                self._catch_up(model, len(batches), run, collectives)
            failures = self._dims.all_gather(has_failed) if self._can_catch_up else []
            if not any(failures):
                return result
            discard_passes(model)
            # torch's cache now holds the whole device. NCCL and kernels that load on first use allocate beside it.
            if self._dims.device.type != "cpu":
                torch.accelerator.empty_cache()
            self.loss_stats.take()
            del model.passes[counted:]
            self._retries += 1
            self._room_left = self._leaner_room()
            self.plan = self._plan_for(self._room_left)
            self._announced.add(self.plan)
            if self._dims.rank == 0:
                log.warning("%s Trying again, with %s.", self._what_happened(failures.index(True)), self.plan)

    @property
    def _can_catch_up(self) -> bool:
        split = self._memory.role.parallelism
        return split.ranks_per_copy == 1 and split.expert == 1

    def _catch_up(
        self,
        model: ShardedModel,
        count: int,
        run: Callable[[Sequence[Microbatch]], object],
        collectives: CollectiveCounter | None,
    ) -> None:
        """Makes the collectives that are left of a failed run of `count` micro-batches, or asks for new ranks."""
        if not (collectives and collectives.is_exact):
            raise self._out_of_step()
        discard_passes(model)
        gc.collect()
        if self._dims.shards == 1:
            return
        collectives.rewind()
        try:
            run([Microbatch([], self._dims, self._packed)] * count)
        except Exception as error:
            if is_out_of_memory(error):
                raise self._out_of_step() from None
            raise

    def _out_of_step(self) -> RanksOutOfStep:
        room = self._leaner_room()
        assert room
        remedy = f"New ranks go on from the last checkpoint, with {self._plan_for(room)}."
        return RanksOutOfStep(f"{self._what_happened(self._dims.rank)} {remedy}", {self._role: room})

    def _what_happened(self, rank: int) -> str:
        return f"{self._role.capitalize()} rank {rank} ran out of memory in step {self._step}."

    def _leaner_room(self) -> float | None:
        return self._memory.room_after(self.plan, self._sizes)

    def _plan_for(self, room_left: float | None) -> MemoryPlan:
        return self._memory.plan(_least(self.room, room_left), self._sizes, has_run_out=room_left is not None)


def _least(*rooms: float | None) -> float | None:
    return min((room for room in rooms if room is not None), default=None)


def _device_room(dims: ParallelDims) -> float | None:
    """The bytes that the role's smallest accelerator has for its rank, without what other processes hold."""
    if dims.device.type == "cpu":
        return None
    dims.all_reduce(0)  # NCCL takes its buffers at a group's first use, which must not come at the peak of a step
    free, total = torch.accelerator.get_memory_info(dims.device)
    room = min(total, free + torch.accelerator.memory_reserved(dims.device) + CONTEXT_BYTES)
    return min(dims.all_gather(room))
