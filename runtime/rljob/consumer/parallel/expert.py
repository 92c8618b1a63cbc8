"""Expert parallelism, and the even sharding of a layer's fused experts over any number of ranks.

A rank keeps a run of each layer's experts, and transformers' own dispatcher sends them their tokens by all-to-all. FSDP
then shards what a rank keeps. It gives ranks whole rows of the first dimension, which would leave most of them empty
where experts are few, and it cuts another dimension only into equal parts. So a tensor with no dimension that the ranks
divide is padded with rows of zeros. Only FSDP and the optimiser see those: the experts' forward pass and the model's
`state_dict` get views without them.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.nn.utils.stateless import _reparametrize_module
from transformers import PreTrainedModel
from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

from rljob.consumer.parallel.dims import ParallelDims, leading_box, local_shard, sum_over
from rljob.models.experts import fused_experts

_PADDED_DIM = 1  # not the last, whose length must keep the rows aligned for grouped products


def split_experts(lm: PreTrainedModel, dims: ParallelDims) -> None:
    """Leaves this rank its own experts, in shapes that FSDP can shard evenly."""
    for experts in fused_experts(lm).values():
        unpadded: dict[str, torch.Size] = {}
        for name, parameter in list(experts.named_parameters()):
            count, *sizes = parameter.shape
            _, *padded = padded_shape((count // dims.expert, *sizes), dims.expert_shards)
            if padded != sizes:
                unpadded[name] = parameter.shape
            blank = parameter.new_empty(count, *padded)
            if dims.expert > 1:
                blank = distribute_tensor(blank, dims.expert_mesh["expert"], [Shard(0)], src_data_rank=None)
            path, _, own_name = name.rpartition(".")
            experts.get_submodule(path).register_parameter(own_name, nn.Parameter(blank, parameter.requires_grad))
        if unpadded:
            experts.register_state_dict_post_hook(partial(_hide_padding, unpadded))
        if unpadded or dims.expert > 1:
            experts.forward = partial(_on_local_tensors, experts, experts.forward, unpadded)
            if dims.expert > 1:
                _dispatch_tokens(experts, dims)
            experts.forward = torch.compiler.disable(experts.forward)


def padded_shape(shape: Sequence[int], shards: int) -> list[int]:
    """The shape in which FSDP gets a tensor of a rank's own experts: as it is, if some dimension can be cut evenly."""
    padded = list(shape)
    if all(size % shards for size in shape):
        padded[_PADDED_DIM] += -shape[_PADDED_DIM] % shards
    return padded


def even_dim(shape: Sequence[int], shards: int) -> int:
    """The first dimension along which a `padded_shape` falls into equal shards."""
    return next(dim for dim, size in enumerate(shape) if size % shards == 0)


def _dispatch_tokens(experts: Any, dims: ParallelDims) -> None:
    """Has the experts' forward pass send each token to the ranks of its experts, and bring their outputs back."""
    experts.num_experts //= dims.expert
    ALL_PARALLEL_STYLES["ep_dispatch_experts"].install_forward(experts, dims.expert_mesh["expert"])
    if dims.tensor_group:
        experts.forward = partial(_on_own_tokens, experts.forward, dims.tensor_group)


def _on_own_tokens(
    forward: Callable[..., Tensor], group: dist.ProcessGroup, hidden: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """Tensor-parallel ranks have the same tokens, so each sends a share. [tokens, hidden], with [tokens, top k] twice.

    transformers' own way to do so has a backward pass that is not its transpose, which `gradients.py` relies on.
    """
    start = len(hidden) * group.rank() // group.size()
    stop = len(hidden) * (group.rank() + 1) // group.size()
    outputs = forward(hidden[start:stop], chosen[start:stop], weights[start:stop])
    return sum_over(nn.functional.pad(outputs, (0, 0, start, len(hidden) - stop)), group)


def _on_local_tensors(
    experts: nn.Module, forward: Callable[..., Tensor], unpadded: Mapping[str, torch.Size], *args: Any, **kwargs: Any
) -> Tensor:
    """Runs the experts with plain tensors for their parameters: this rank's experts, without the padding."""
    local: dict[str, Tensor] = {}
    for name, parameter in experts.named_parameters():
        local[name] = parameter.to_local() if isinstance(parameter, DTensor) else parameter
        if name in unpadded:
            local[name] = local[name].narrow(_PADDED_DIM, 0, unpadded[name][_PADDED_DIM])
    with _reparametrize_module(experts, local):
        return forward(*args, **kwargs)


def _hide_padding(
    unpadded: Mapping[str, torch.Size], experts: nn.Module, state: dict[str, Any], prefix: str, metadata: Any
) -> None:
    """Puts views of the true shapes in a `state_dict`. The last ranks' shards are then shorter, or empty."""
    for name, shape in unpadded.items():
        padded = state[prefix + name]
        mesh = padded.device_mesh
        own, _ = compute_local_shape_and_global_offset(shape, mesh, padded.placements)
        stride = torch.empty(shape, device="meta").stride()
        view = DTensor.from_local(
            leading_box(local_shard(padded), own), mesh, padded.placements, shape=shape, stride=stride
        )
        state[prefix + name] = view.requires_grad_(padded.requires_grad)
