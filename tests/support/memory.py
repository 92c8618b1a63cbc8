"""Actions for `support.ranks` in which a rank runs out of memory."""

import asyncio
import resource
from contextlib import nullcontext
from unittest import mock

import psutil
import torch
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.utils._python_dispatch import TorchDispatchMode

from rljob.consumer import passes
from rljob.consumer.trainer import Trainer
from rljob.driver.train_step import pack_step, train_packed
from rljob_api.roles import CONSUMER
from support.episodes import OwnRank
from support.ranks import train


def train_under_cap(trainer, groups, step, rank, spare):
    """A step in which the kernel, or a GPU's allocator, gives this rank only `spare` bytes more than it has."""
    if trainer.dims.device.type == "cuda":
        if trainer.dims.rank == rank:
            torch.cuda.empty_cache()
            _, total = torch.cuda.mem_get_info()
            torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + spare) / total)
        return train(trainer, groups, step)
    limits = resource.getrlimit(resource.RLIMIT_AS)
    if trainer.dims.rank == rank:
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + spare, limits[1]))
    try:
        return train(trainer, groups, step)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


class FailingProducts(TorchDispatchMode):
    """Counts matrix products, and fails those whose numbers are given."""

    def __init__(self, numbers):
        super().__init__()
        self.numbers = numbers
        self.count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.mm.default:
            self.count += 1
            if self.count in self.numbers:
                raise torch.OutOfMemoryError("CUDA out of memory.")
        return function(*args, **kwargs or {})


def train_and_fail(trainer, groups, step, failures):
    """A step in which products fail: `failures` has their numbers, by rank."""
    numbers = failures.get(trainer.dims.rank)
    with FailingProducts(numbers) if numbers else nullcontext():
        return train(trainer, groups, step)


def train_in_rooms(trainer, groups, rooms):
    """The first step of ranks whose predecessors have run out of memory. Returns its plan."""

    async def step():
        packed = await pack_step(groups, trainer.spec, None, 1, 10, None, rooms)
        await train_packed(packed, trainer.spec, {CONSUMER: OwnRank(trainer)}, 10)

    asyncio.run(step())
    return trainer.runner.plan


def plan(trainer):
    return trainer.runner.plan


def count_collectives(trainer, groups):
    """How many all-gathers and reduce-scatters FSDP makes in a step's last update."""
    counters = []
    original = passes.CollectiveCounter
    with (
        mock.patch.object(passes, "CollectiveCounter", lambda model: counters.append(original(model)) or counters[-1]),
        mock.patch.object(passes.PassRunner, "_can_catch_up", True),  # only such a runner counts
    ):
        train(trainer, groups)
    return counters[-1]._made


def train_without_an_mlp_at_first(trainer, groups, step):
    """The first MLP, like an expert that is a module, is used only from an update's last micro-batch on."""
    if not trainer.dims.is_first_stage:
        return train(trainer, groups, step)
    mlp = trainer.policy.lm.model.layers[0].mlp
    forward = mlp.forward
    original = passes.forward_backward

    def forward_backward(model, batches, loss_of):
        mlp.forward = lambda hidden: forward(hidden) if len(model.passes) == len(batches) else hidden * 0
        original(model, batches, loss_of)

    with mock.patch.object(passes, "forward_backward", forward_backward):
        return train(trainer, groups, step)


def start_with_a_lossy_sync(trainer, groups):
    """Starts another trainer, whose FSDP forgets unreduced gradients. Returns its notices and its first plan."""
    with mock.patch.object(FSDPParam, "to_accumulated_grad_if_needed", lambda each: each.unsharded_param.grad.zero_()):
        other = Trainer(trainer.spec, trainer.dims.device)
    train(other, groups)
    return other.notices, other.runner.plan
