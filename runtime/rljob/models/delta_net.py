"""Gated delta nets (Qwen3.5, Qwen3-Next) on a packed micro-batch: a branch starts from its parent's state.

That state has two parts: the recurrence's matrix, and the last inputs of the short convolution before it. The layers
keep transformers' own modules, and only their forward pass is ours.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, pad, softplus
from transformers.activations import ACT2FN

from rljob.models.delta_rule import (
    DeltaInputs,
    DeltaRule,
    DeltaShape,
    fla_delta_rule,
    fla_unsupported_reason,
    torch_delta_rule,
    use_torch_functions,
)
from rljob.models.segments import Segments, all_to_all, repeat_heads

Mixer = Callable[[Any, DeltaInputs], Tensor]
"""A layer's convolution and recurrence, from its projections to [tokens, heads, width]."""


def _project_qwen3_5(layer: Any, hidden: Tensor) -> tuple[Tensor, ...]:
    query, key, value = layer.in_proj_qkv(hidden).split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
    return query, key, value, layer.in_proj_z(hidden), layer.in_proj_b(hidden), layer.in_proj_a(hidden)


def _project_qwen3_next(layer: Any, hidden: Tensor) -> tuple[Tensor, ...]:
    return layer.fix_query_key_value_ordering(layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden))


# By a layer's class. Each gives the query, key, value, output gate, and the logits of beta and of the decay.
_PROJECTIONS = {
    "Qwen3_5GatedDeltaNet": _project_qwen3_5,
    "Qwen3_5MoeGatedDeltaNet": _project_qwen3_5,
    "Qwen3NextGatedDeltaNet": _project_qwen3_next,
}


def delta_nets_of(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__ in _PROJECTIONS]


def adapt_delta_nets(
    model: nn.Module, dtype: torch.dtype, device: torch.device, backward: bool, use_fla: bool | None = None
) -> list[str]:
    """Has a model's delta nets take `segments`, or a `Mixer` as `delta_mixer`, and chooses their kernels.

    Returns notices. With neither keyword, a layer runs as transformers wrote it. `use_fla` is the field
    `flashLinearAttention`.
    """
    layers = delta_nets_of(model)
    reason = None
    tries_fla = _is_gpu(device) and use_fla is not False
    if layers and tries_fla:
        first = layers[0]
        shape = DeltaShape(first.num_k_heads, first.head_k_dim, first.num_v_heads, first.head_v_dim)
        reason = fla_unsupported_reason(shape, dtype, device, backward)
    is_torch = bool(reason) or not tries_fla
    if is_torch:
        use_torch_functions(model)
    for layer in layers:
        layer.project = _PROJECTIONS[type(layer).__name__]
        layer.delta_rule = torch_delta_rule if is_torch else fla_delta_rule
        layer.forward = MethodType(_forward, layer)
    notice = f"Delta nets run without flash-linear-attention's kernels, which is much slower, because {reason}."
    return [notice] if reason else []


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _forward(
    layer: Any, hidden_states: Tensor, segments: Segments | None = None, delta_mixer: Mixer | None = None, **others: Any
) -> Tensor:
    """From [rows, tokens, hidden] to the same."""
    if segments is None and delta_mixer is None:
        return type(layer).forward(layer, hidden_states, **others)
    query, key, value, gate, beta, decay = layer.project(layer, hidden_states)
    inputs = (
        query.reshape(-1, layer.num_k_heads, layer.head_k_dim).contiguous(),
        key.reshape(-1, layer.num_k_heads, layer.head_k_dim).contiguous(),
        value.reshape(-1, layer.num_v_heads, layer.head_v_dim).contiguous(),
        -layer.A_log.float().exp() * softplus(decay.flatten(0, 1).float() + layer.dt_bias),
        beta.flatten(0, 1).sigmoid(),
    )
    mixed = delta_mixer(layer, DeltaInputs(*inputs)) if delta_mixer else _mix_tree(layer, segments, *inputs)
    gated = layer.norm(mixed, gate.reshape(-1, layer.num_v_heads, layer.head_v_dim))
    return layer.out_proj(gated.view(*hidden_states.shape[:2], layer.value_dim))


def filters_of(layer: Any) -> list[Tensor]:
    """The convolution's weights for the query, the key and the value, each [taps, heads, width]."""
    query, key, value = layer.conv1d.weight.squeeze(1).T.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=1)
    keys = [each.unflatten(1, (layer.num_k_heads, -1)) for each in (query, key)]
    return [*keys, value.unflatten(1, (layer.num_v_heads, -1))]


def convolve(layer: Any, states: Tensor, filters: Tensor) -> Tensor:
    """The short convolution and its activation, from [rows, taps - 1 + tokens, heads, width] to `tokens` of them."""
    weight = filters.flatten(1).T[:, None]  # [channels, 1, taps]
    output = conv1d(states.flatten(2).mT, weight, groups=len(weight))
    return ACT2FN[layer.activation](output).mT.unflatten(2, filters.shape[1:])


@torch.compiler.disable  # or each tree would be compiled
def _mix_tree(layer: Any, segments: Segments, *projected: Tensor) -> Tensor:
    """The `Mixer` of a packed micro-batch."""
    ranks = segments.ranks
    filters = filters_of(layer)
    if ranks:  # from this rank's shard of the row with all heads, to the whole row with some heads
        count = ranks.size()
        projected = tuple(all_to_all(repeat_heads(each, count), ranks, scatter=1, gather=0) for each in projected)
        filters = [repeat_heads(each, count).chunk(count, dim=1)[ranks.rank()] for each in filters]
    levels = segments.levels
    windows, ends = segments.windows(layer.conv_kernel_size - 1)

    def convolved(states: Tensor, own_filters: Tensor) -> Tensor:
        row = pad(states, (0, 0, 0, 0, 0, 1)).index_select(0, windows)
        return convolve(layer, row[None], own_filters).squeeze(0).index_select(0, ends)

    gates = (each.index_select(0, levels.order) for each in projected[3:])
    inputs = DeltaInputs(*map(convolved, projected, filters), *gates)
    output = _recur(layer.delta_rule, inputs, segments).index_select(0, levels.inverse)
    return all_to_all(output, ranks, scatter=0, gather=1) if ranks else output


def _recur(rule: DeltaRule, inputs: DeltaInputs, segments: Segments) -> Tensor:
    """The recurrence, with one call for each depth of the trees. Tokens are in the order of `Levels`."""
    levels = segments.levels
    sizes = [sum(lengths) for lengths in levels.lengths]
    states = inputs.blank_states(1)
    outputs = []
    for lengths, parents, *own in zip(levels.lengths, levels.parents, *(x.split(sizes) for x in inputs), strict=True):
        output, states = rule(DeltaInputs(*own), lengths, states.index_select(0, parents))
        outputs.append(output)
    return torch.cat(outputs)
