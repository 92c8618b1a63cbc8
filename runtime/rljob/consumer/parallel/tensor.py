"""Tensor parallelism: column-parallel and row-parallel linear layers.

Weights are DTensors and activations are not: DTensor plans each operation anew for each shape, and remembers the plan,
while no two micro-batches have the same shape.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import PreTrainedModel

from rljob.consumer.parallel.dims import sum_over
from rljob.models.loading import decoder_of, layers_of, replace_modules
from rljob.models.lora import LoraLinear

_sum_between_graphs = torch.compiler.disable(sum_over)


class ColumnParallelLinear(nn.Module):
    """A linear layer that gives each rank a share of the outputs: [..., in] to [..., out / ranks]."""

    def __init__(self, linear: nn.Linear, mesh: DeviceMesh) -> None:
        super().__init__()
        self.weight = _sharded(linear.weight, mesh, dim=0)
        self.bias = None if linear.bias is None else _sharded(linear.bias, mesh, dim=0)

    def forward(self, inputs: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to_local()
        return nn.functional.linear(inputs, self.weight.to_local(), bias)


class RowParallelLinear(nn.Module):
    """A linear layer that takes each rank's share of the inputs, and all-reduces: [..., in / ranks] to [..., out]."""

    def __init__(self, linear: nn.Linear, mesh: DeviceMesh) -> None:
        super().__init__()
        self.weight = _sharded(linear.weight, mesh, dim=1)
        self.bias = linear.bias
        self.group = mesh.get_group()

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = _sum_between_graphs(nn.functional.linear(inputs, self.weight.to_local()), self.group)
        return outputs if self.bias is None else outputs + self.bias


def split_linear_layers(lm: PreTrainedModel, mesh: DeviceMesh) -> None:
    """Divides the layers that the model's own plan names. Experts stay whole on each rank."""
    plan = decoder_of(lm).config.base_model_tp_plan
    replacements: dict[nn.Module, nn.Module] = {}
    for layer in layers_of(lm):
        for path, module in layer.named_modules():
            style = plan.get(f"layers.*.{path}")
            if style not in ("colwise", "rowwise"):
                continue
            parallel = ColumnParallelLinear if style == "colwise" else RowParallelLinear
            linears = [module]
            if isinstance(module, LoraLinear):  # of the adapter, the matrix that meets the divided side is divided
                linears = [module.frozen_linear, module.lora_B if style == "colwise" else module.lora_A]
            replacements |= {linear: parallel(linear, mesh) for linear in linears}
    replace_modules(lm, replacements)


def _sharded(whole: Tensor, mesh: DeviceMesh, dim: int) -> Any:
    """A parameter that is a DTensor."""
    return nn.Parameter(distribute_tensor(whole, mesh, [Shard(dim)], src_data_rank=None), whole.requires_grad)
