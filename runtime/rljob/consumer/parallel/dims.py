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
    """This rank's place in a role's grid of pipeline x data x sequence x tensor, and the meshes over that grid."""

    def __init__(self, consumers: Consumers, device: torch.device) -> None:
        self.device = device
        self.rank = dist.get_rank()
        sizes = consumers.grid
        self.stages = sizes["pipeline"]
        self.data = sizes["data"]
        self.sequence = sizes["sequence"]
        self.tensor = sizes["tensor"]
        self.shards = self.data * self.sequence  # FSDP shards the weights over all ranks that have different tokens
        self.ranks_per_stage = self.shards * self.tensor

        place = consumers.coordinates(self.rank)
        self.stage = place["pipeline"]
        self.sequence_rank = place["sequence"]
        self.tensor_rank = place["tensor"]
        self.is_first_stage = self.stage == 0
        self.is_last_stage = self.stage == self.stages - 1
        # Of all the ranks that work on the same micro-batches, one reports their stats.
        self.is_logging_rank = self.is_last_stage and self.sequence_rank == 0 and self.tensor_rank == 0

        self.mesh = self._mesh(pipeline=self.stages, shard=self.shards, tensor=self.tensor)
        self.tensor_group = self.mesh.get_group("tensor") if self.tensor > 1 else None
        self.sequence_group = self._mesh(**sizes).get_group("sequence") if self.sequence > 1 else None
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
