"""A rank's place among its role's ranks, their device meshes, and the collectives between them."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from rljob.processes.heartbeat import COLLECTIVE_TIMEOUT
from rljob_api.roles import Consumers


class ParallelDims:
    """This rank's place in a role's grid of pipeline x data x sequence x tensor, and the meshes over that grid.

    Under expert parallelism, the experts have a mesh of their own: it arranges the same shard x tensor ranks as
    expert_shard x expert.
    """

    def __init__(self, consumers: Consumers, device: torch.device) -> None:
        self.device = device
        self.rank = dist.get_rank()
        sizes = consumers.grid
        self.stages = sizes["pipeline"]
        self.sequence = sizes["sequence"]
        self.tensor = sizes["tensor"]
        self.replicas = consumers.parallelism.replicate  # of the sharded model, which divide the data axis
        self.shards = consumers.shards
        self.expert = consumers.parallelism.expert
        self.expert_shards = consumers.expert_shards
        self.is_sharded = self.shards > 1 or self.expert_shards > 1  # FSDP has something to gather and to reduce
        self.ranks_per_stage = self.replicas * self.shards * self.tensor

        place = consumers.coordinates(self.rank)
        self.stage = place["pipeline"]
        self.rank_in_stage = self.rank % self.ranks_per_stage
        self.replica = self.rank_in_stage // (self.shards * self.tensor)
        self.sequence_rank = place["sequence"]
        self.tensor_rank = place["tensor"]
        self.is_first_stage = self.stage == 0
        self.is_last_stage = self.stage == self.stages - 1
        # Of all the ranks that work on the same micro-batches, one reports their stats.
        self.is_logging_rank = self.is_last_stage and self.sequence_rank == 0 and self.tensor_rank == 0

        mesh_of = partial(_mesh_of, dist.group.WORLD, device.type)
        self.mesh = mesh_of(pipeline=self.stages, replicate=self.replicas, shard=self.shards, tensor=self.tensor)
        self.expert_mesh = self.mesh
        if self.expert > 1:
            self.expert_mesh = mesh_of(
                pipeline=self.stages, replicate=self.replicas, expert_shard=self.expert_shards, expert=self.expert
            )
        self.replica_group = self.mesh.get_group("replicate") if self.replicas > 1 else None
        self.tensor_group = self.mesh.get_group("tensor") if self.tensor > 1 else None
        self.sequence_group = mesh_of(**sizes).get_group("sequence") if self.sequence > 1 else None
        if self.stages > 1:  # NCCL needs all of a group's ranks in its first operation
            dist.all_reduce(torch.zeros(1, device=device), group=self.mesh.get_group("pipeline"))

    def all_reduce(self, *numbers: float | Tensor, op: Any = dist.ReduceOp.SUM) -> list[float]:
        """Each number, reduced over all ranks. It waits for the device once."""
        zero = torch.zeros((), dtype=torch.float64, device=self.device)
        values = torch.stack([zero + number for number in numbers])
        dist.all_reduce(values, op)
        return values.tolist()

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's Python object, in their order. It goes between the hosts, and waits for no device."""
        if dist.get_world_size() == 1:
            return [value]
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    def send_recv(self, stage: int, send: Tensor | None = None, receive: Tensor | None = None) -> None:
        """Sends to and receives from this rank's peer in another stage, at once, which cannot deadlock."""
        group = self.mesh.get_group("pipeline")
        operations = []
        if send is not None:
            operations.append(dist.P2POp(dist.isend, send.detach().contiguous(), group=group, group_peer=stage))
        if receive is not None:
            operations.append(dist.P2POp(dist.irecv, receive.detach(), group=group, group_peer=stage))
        if operations:
            for work in dist.batch_isend_irecv(operations):
                work.wait()


@cache
def _mesh_of(world: dist.ProcessGroup, device_type: str, **sizes: int) -> DeviceMesh:
    """Cached, as a sweep builds many trainers, and a group keeps its accelerator memory as long as `world` lives."""
    mesh = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    if "fake" not in dist.get_backend(world):  # torch's stand-in for ranks, which has no time-out to set
        for group in mesh.get_all_groups():  # a new group has torch's default, and not that of `world`
            group.set_timeout(COLLECTIVE_TIMEOUT)
    return mesh


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's shard of a tensor, sharing its memory."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def global_offset(tensor: Tensor) -> tuple[int, ...]:
    """Where this rank's shard begins in the whole tensor."""
    if not isinstance(tensor, DTensor):
        return (0,) * tensor.ndim
    return tuple(compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1])


def is_expert_parallel(tensor: Tensor) -> bool:
    """Whether a tensor lies on the experts' own mesh."""
    return isinstance(tensor, DTensor) and "expert" in (tensor.device_mesh.mesh_dim_names or ())


def is_tensor_parallel(tensor: Tensor) -> bool:
    """Whether the tensor-parallel ranks each hold a different part of a tensor, as opposed to a copy."""
    is_on_axis = isinstance(tensor, DTensor) and "tensor" in (tensor.device_mesh.mesh_dim_names or ())
    return is_on_axis or is_expert_parallel(tensor)


def leading_box(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A view of a tensor's first elements along each dimension. Unlike a slice, it can be taken while offloaded."""
    return torch.ops.aten._reshape_alias(tensor, shape, tensor.stride())


def sum_over(values: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """An all-reduce with a gradient, which is again an all-reduce. None is a group of this rank alone."""
    if group is None:
        return values
    return funcol.wait_tensor(funcol.all_reduce(values, "sum", group))
