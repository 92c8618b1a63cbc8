"""The start-up check that a mixture's grouped matrix products give what a loop over its experts gives.

It runs a few made-up experts of the model's own class, widths and precision, on the rank's device. The whole model
would take minutes in a loop, and rounding would send some of its tokens to other experts.
"""

from copy import copy
from typing import Any

import torch
from torch import Tensor

from rljob.consumer.layers import keep_experts_uncompiled
from rljob.consumer.model import ShardedModel
from rljob.errors import first_line, is_out_of_memory
from rljob.models.experts import GROUPED, fused_experts
from rljob.models.loading import named_tensors
from rljob.models.lora import LoraExperts

_LOOP = "eager"
_EXPERTS = 4
# The second expert gets no token, and no other gets a number that suits a kernel.
_ROUTES = [[0, 2], [3, 0], [2, 3], [3, 2], [0, 3], [2, 0], [3, 2]] * 3
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}  # on a difference's norm, relative to the tensor's


def check_grouped_products(model: ShardedModel) -> list[str]:
    """Checks them, or has the model loop over its experts and returns a notice. A collective."""
    if model.config._experts_implementation != GROUPED:
        return []
    experts = next(iter(fused_experts(model.lm).values()), None)  # a pipeline's stage may have none
    own = _unsupported_reason(model, experts) if experts else None
    reason = next(filter(None, model.dims.all_gather(own)), None)
    if not reason:
        return []
    model.lm.set_experts_implementation(_LOOP)
    keep_experts_uncompiled(model.lm)
    return [f"The {model.name} runs its experts one by one, which is slower, because grouped products {reason}."]


def _unsupported_reason(model: ShardedModel, experts: Any) -> str | None:
    plain = _run_trial(model, experts, _LOOP)
    try:
        grouped = _run_trial(model, experts, GROUPED)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return f"fail ({first_line(error)})"
    for name, expected in plain.items():
        share = ((grouped[name] - expected).norm() / expected.norm()).item()
        if not share <= _TOLERANCE[model.dtype]:  # or is NaN
            return f"differ by {share:.0%}, in {name}"
    return None


@torch.enable_grad()
def _run_trial(model: ShardedModel, experts: Any, implementation: str) -> dict[str, Tensor]:
    """The outputs and gradients of the made-up experts, which are the same each time."""
    device = model.dims.device
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=model.dtype, device=device)

    trial = copy(experts.frozen_linear if isinstance(experts, LoraExperts) else experts)
    trial.config = copy(trial.config)
    trial.config._experts_implementation = implementation
    trial.num_experts = _EXPERTS
    shapes = {name.removeprefix("frozen_linear."): each.shape[1:] for name, each in named_tensors(experts).items()}
    trial._parameters = {name: random(_EXPERTS, *shapes[name]) / max(shapes[name]) ** 0.5 for name in trial._parameters}

    up = shapes["gate_up_proj" if trial.has_gate else "up_proj"]
    hidden = random(len(_ROUTES), up[0 if trial.is_transposed else 1])
    weights = random(len(_ROUTES), 2)
    leaves = {"the inputs": hidden, "the routing weights": weights, **trial._parameters}
    for leaf in leaves.values():
        leaf.requires_grad_()
    outputs = type(trial).forward(trial, hidden, torch.tensor(_ROUTES, device=device), weights)
    gradients = torch.autograd.grad(outputs, list(leaves.values()), random(*outputs.shape))
    names = [f"the gradient of {name}" for name in leaves]
    return {"the outputs": outputs.detach(), **dict(zip(names, gradients, strict=True))}
