"""Where this rank stands among the consumers, and what it exchanges with the others."""

from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from rljob_api.roles import Consumers


class ParallelDims:
    """Ranks form a grid of pipeline x data x sequence x tensor, so that those that talk most are neighbours."""

    def __init__(self, consumers: Consumers, device: torch.device) -> None:
        split = consumers.parallelism
        self.device, self.rank = device, dist.get_rank()
        self.stages, self.sequence, self.tensor = split.pipeline, split.sequence, split.tensor
        self.shards = consumers.data_parallel * split.sequence  # ranks with different tokens share out the weights
        self.ranks_per_stage = self.shards * self.tensor
        self.stage = self.rank // self.ranks_per_stage
        self.sequence_rank = self.rank // self.tensor % self.sequence
        self.tensor_rank = self.rank % self.tensor
        self.is_first_stage, self.is_last_stage = self.stage == 0, self.stage == self.stages - 1
        # Of all the ranks that work on a share, one speaks for it.
        self.is_logging_rank = self.is_last_stage and self.sequence_rank == self.tensor_rank == 0

        self.mesh = self._mesh(pipeline=self.stages, shard=self.shards, tensor=self.tensor)
        self.tensor_group = self.mesh.get_group("tensor") if self.tensor > 1 else None
        self.sequence_group = None
        if self.sequence > 1:
            finer = self._mesh(rest=self.stages * consumers.data_parallel, sequence=self.sequence, tensor=self.tensor)
            self.sequence_group = finer.get_group("sequence")
        if self.stages > 1:  # NCCL needs all of a group's ranks in its first operation
            dist.all_reduce(torch.zeros(1, device=device), group=self.mesh.get_group("pipeline"))

    def all_reduce(self, *numbers: float | Tensor, op: Any = dist.ReduceOp.SUM) -> list[float]:
        """Each number, summed over all ranks."""
        sums = torch.tensor([float(number) for number in numbers], dtype=torch.float64, device=self.device)
        dist.all_reduce(sums, op)
        return sums.tolist()

    def all_gather(self, value: Any) -> list[Any]:
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    def send_recv(self, stage: int, send: Tensor | None = None, receive: Tensor | None = None) -> Tensor | None:
        """Sends to and receives from this rank's counterpart in another stage, at once, which cannot deadlock."""
        peer, group = self.rank + (stage - self.stage) * self.ranks_per_stage, self.mesh.get_group("pipeline")
        operations = [dist.P2POp(dist.isend, send.detach().contiguous(), peer, group)] if send is not None else []
        operations += [dist.P2POp(dist.irecv, receive, peer, group)] if receive is not None else []
        for work in dist.batch_isend_irecv(operations) if operations else []:
            work.wait()
        return receive

    def _mesh(self, **sizes: int) -> DeviceMesh:
        return _mesh_of(dist.group.WORLD, self.device.type, **sizes)


@cache
def _mesh_of(world: dist.ProcessGroup, device_type: str, **sizes: int) -> DeviceMesh:
    """A sweep builds many trainers in one process, and a group keeps its accelerator memory as long as `world`."""
    return init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def global_offset(tensor: Tensor) -> tuple[int, ...]:
    """Where this rank's part begins in the whole tensor."""
    if not isinstance(tensor, DTensor):
        return (0,) * tensor.ndim
    return tuple(compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1])


def is_tensor_parallel(tensor: Tensor) -> bool:
    """Whether tensor parallelism divides it, as opposed to keeping a copy on each of its ranks."""
    return isinstance(tensor, DTensor) and "tensor" in (tensor.device_mesh.mesh_dim_names or ())


def summed(values: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """The sum over the group. All its ranks go on to compute the same loss, so its gradient counts once for each."""
    return values if group is None else _Summed.apply(values, group)


def shared(values: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Values that every rank of the group has, and of which each goes on to use a part. The inverse of `summed`."""
    return values if group is None else _Shared.apply(values, group)


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.ranks = group.size()
        dist.all_reduce(total := values.clone(memory_format=torch.contiguous_format), group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.ranks, None


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        dist.all_reduce(mean := gradient.contiguous() / ctx.group.size(), group=ctx.group)
        return mean, None
