"""Tensor parallelism: column-parallel and row-parallel linear layers.

Weights are DTensors and activations are not: DTensor plans each operation anew for each shape, and remembers the plan,
while no two micro-batches have the same shape.
"""

from functools import cache
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from transformers import PreTrainedModel

from rljob.consumer.parallel.dims import sum_over
from rljob.models.loading import replace_modules
from rljob.models.plans import Split, split_linears, tensor_plan, text_decoder

_sum_between_graphs = torch.compiler.disable(sum_over)


class ColumnParallelLinear(nn.Module):
    """A linear layer that gives each rank a share of the outputs, [..., in] to [..., out / ranks], or `gathers` all."""

    def __init__(self, linear: nn.Linear, mesh: DeviceMesh, gathers: bool) -> None:
        super().__init__()
        self.weight = _sharded(linear.weight, mesh, dim=0)
        self.bias = None if linear.bias is None else _sharded(linear.bias, mesh, dim=0)
        self.gathers = gathers
        self.group = mesh.get_group()

    def forward(self, inputs: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to_local()
        outputs = nn.functional.linear(inputs, self.weight.to_local(), bias)
        return _gather_between_graphs(outputs, self.group) if self.gathers else outputs


class RowParallelLinear(nn.Module):
    """A linear layer that takes each rank's share of the inputs, and all-reduces: [..., in / ranks] to [..., out].

    If it `cuts`, it is given the whole inputs.
    """

    def __init__(self, linear: nn.Linear, mesh: DeviceMesh, cuts: bool) -> None:
        super().__init__()
        self.weight = _sharded(linear.weight, mesh, dim=1)
        self.bias = linear.bias
        self.cuts = cuts
        self.group = mesh.get_group()
        self.ranks = mesh.size()
        self.rank = mesh.get_local_rank()

    def forward(self, inputs: Tensor) -> Tensor:
        share = inputs.chunk(self.ranks, -1)[self.rank] if self.cuts else inputs
        outputs = _sum_between_graphs(nn.functional.linear(share, self.weight.to_local()), self.group)
        return outputs if self.bias is None else outputs + self.bias


def split_linear_layers(lm: PreTrainedModel, mesh: DeviceMesh) -> None:
    """Divides the layers that the model's own plan names."""
    plan = tensor_plan(lm)
    assert not plan.unknown, plan.unknown  # the preflight refuses those
    for path in plan.vectors:
        owner, _, name = path.rpartition(".")
        module = text_decoder(lm).get_submodule(owner)
        kind: type = type(module)
        module.__class__ = _reading_own_share(kind, name, mesh.get_local_rank(), mesh.size())
    replacements: dict[nn.Module, nn.Module] = {}
    for linear, split in split_linears(lm):
        if split.dim == 0:
            replacements[linear] = ColumnParallelLinear(linear, mesh, gathers=split == Split.GATHERED_COLUMNS)
        else:
            replacements[linear] = RowParallelLinear(linear, mesh, cuts=split == Split.ROWS_OF_WHOLE)
    replace_modules(lm, replacements)


@cache  # so that layers still have one class, and share their compiled graphs
def _reading_own_share(kind: type, name: str, rank: int, ranks: int) -> type:
    """A subclass whose code sees only this rank's share of a parameter, which it holds whole under the same name."""

    def share(module: nn.Module) -> Tensor:
        whole = module._parameters[name]
        assert whole is not None
        is_running = not whole.is_meta and not isinstance(whole, DTensor)  # at other times it is FSDP that asks
        return whole.chunk(ranks)[rank] if is_running else whole

    return type(kind.__name__, (kind,), {name: property(share)})


@torch.compiler.disable
def _gather_between_graphs(share: Tensor, group: dist.ProcessGroup) -> Tensor:
    """From [..., width / ranks] to [..., width]. Its gradient is a reduce-scatter."""
    shares = funcol.wait_tensor(funcol.all_gather_single(share.unsqueeze(0).contiguous(), 0, group))
    return torch.cat(shares.unbind(), -1)


def _sharded(whole: Tensor, mesh: DeviceMesh, dim: int) -> Any:
    """A parameter that is a DTensor."""
    return nn.Parameter(distribute_tensor(whole, mesh, [Shard(dim)], src_data_rank=None), whole.requires_grad)
