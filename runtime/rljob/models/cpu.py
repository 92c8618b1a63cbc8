"""Tuning that only CPUs need.

On AMD's, torch's default, MKL, keeps to AVX2 and runs at half that speed. With AVX2 alone it is the faster.

torch gives these to MKL, which rearranges the weights in every call. oneDNN can keep them rearranged.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_SUITS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_WORTHWHILE = 2**25  # multiplications. oneDNN compiles a kernel for each new shape.


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`, with no gradient."""
    if _SUITS and left.is_cpu and left.dtype == torch.float32 and left.numel() * len(right) >= _WORTHWHILE:
        return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return left @ right.T


def speed_up_linear_layers(model: nn.Module) -> None:
    for module in model.modules():
        if _SUITS and type(module) is nn.Linear:
            module.forward = partial(_forward, module)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    outputs = _Linear.apply(inputs.flatten(0, -2), layer.weight).unflatten(0, inputs.shape[:-1])
    return outputs if layer.bias is None else outputs + layer.bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return product(inputs, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        d_inputs = product(gradient, weight.T) if ctx.needs_input_grad[0] else None
        return d_inputs, product(gradient.T, inputs.T) if ctx.needs_input_grad[1] else None


_TYPICAL_ROWS = 32


def pack_linear_layers(model: Any) -> None:
    """Makes the layers compute with packed copies of their weights. Call it again whenever the weights change."""
    if (model.device.type, model.dtype) != ("cpu", torch.float32):
        return
    if not torch.backends.mkldnn.is_available() or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return
    for layer in model.modules():
        if type(layer) is torch.nn.Linear:
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, _TYPICAL_ROWS)
            layer.forward = partial(_linear, packed, layer.bias)  # type: ignore[method-assign]


def _linear(packed: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")
