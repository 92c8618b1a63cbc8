"""Actions for `support.ranks` in which a rank runs out of memory."""

import asyncio
import resource
from contextlib import nullcontext

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rljob.consumer import passes
from rljob.driver.train_step import pack_step, train_packed
from rljob_api.roles import CONSUMER
from support.episodes import OwnRank
from support.ranks import train


def train_under_cap(trainer, groups, step, rank, spare):
    """A step in which the kernel gives this rank only `spare` bytes more than it has."""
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
    passes.CollectiveCounter = lambda model: counters.append(original(model)) or counters[-1]
    try:
        train(trainer, groups)
    finally:
        passes.CollectiveCounter = original
    return counters[-1]._made
