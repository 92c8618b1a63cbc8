"""Divides a model that has no weights yet among the ranks, and then loads each rank's part."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rljob.consumer.parallel.dims import ParallelDims, global_offset, local_shard, shared, summed
from rljob.models.loading import decoder_of, layers_of, named_tensors


class Elsewhere(nn.Module):
    """Stands in for a layer of another pipeline stage, so that the others keep their names."""

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return hidden


def keep_stage(lm: PreTrainedModel, dims: ParallelDims) -> None:
    """Drops what belongs to other stages. The last one keeps a tied embedding, as its head."""
    base = decoder_of(lm)
    count = len(base.layers)
    for index in range(count):
        if index * dims.stages // count != dims.stage:
            base.layers[index] = Elsewhere()
    if not dims.is_last_stage:
        base.norm, lm.lm_head = nn.Identity(), None
    if not dims.is_first_stage and (lm.lm_head is None or lm.lm_head.weight is not base.embed_tokens.weight):
        base.embed_tokens = Elsewhere()


def split_layers(lm: PreTrainedModel, dims: ParallelDims) -> None:
    """Tensor parallelism, by the model's own plan. Experts stay whole on each of its ranks.

    Weights are DTensors and activations are not: DTensor plans each operation anew for each shape, and remembers the
    plan, while no two micro-batches have the same shape.
    """
    plan = {path.removeprefix("layers.*."): style for path, style in decoder_of(lm).config.base_model_tp_plan.items()}
    for layer in layers_of(lm):
        for path, module in layer.named_modules():
            if (style := plan.get(path)) not in ("colwise", "rowwise"):
                continue
            _split_linear(module, style, dims)
            # Of an adapter, the matrix that meets the divided side is divided in the same way.
            if half := getattr(module, "lora_B" if style == "colwise" else "lora_A", None):
                _split_linear(half, style, dims)
            if style == "rowwise":  # the end of a block that is split from its input on
                block = layer.get_submodule(path.rpartition(".")[0])
                block.forward = partial(_split_block, block.forward, dims)


def _split_linear(module: nn.Module, style: str, dims: ParallelDims) -> None:
    for name, whole in list(module.named_parameters(recurse=False)):
        if style == "colwise" or name == "weight":
            placement = Shard(0 if style == "colwise" else 1)
            part = distribute_tensor(whole, dims.mesh["tensor"], [placement], src_data_rank=None)
            setattr(module, name, nn.Parameter(part, whole.requires_grad))
    module.forward = partial(_own_outputs, module) if style == "colwise" else partial(_own_inputs, module, dims)


def _split_block(forward: Callable, dims: ParallelDims, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    return forward(shared(hidden_states, dims.tensor_group), *args, **kwargs)


def _own_outputs(layer: Any, inputs: Tensor) -> Tensor:
    return nn.functional.linear(inputs, layer.weight.to_local(), None if layer.bias is None else layer.bias.to_local())


def _own_inputs(layer: Any, dims: ParallelDims, inputs: Tensor) -> Tensor:
    outputs = summed(nn.functional.linear(inputs, layer.weight.to_local()), dims.tensor_group)
    return outputs if layer.bias is None else outputs + layer.bias


def recompute_layers(lm: PreTrainedModel) -> None:
    for layer in layers_of(lm):
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)


def shard(root: nn.Module, lm: PreTrainedModel, dims: ParallelDims, dtype: torch.dtype) -> None:
    """FSDP, which also casts master weights to `dtype`. With neither to do, it would only copy them."""
    if dims.shards > 1 or any(parameter.dtype != dtype for parameter in root.parameters()):
        precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in [*layers_of(lm), root]:
            sharded = fully_shard(module, mesh=dims.mesh["shard"], mp_policy=precision)
            # Where experts are modules of their own, ranks would otherwise each reduce those that they had used.
            sharded.set_reduce_scatter_unused_params(True, recurse=False)


@torch.no_grad()
def materialize(
    root: nn.Module, lm: PreTrainedModel, values: Iterable[tuple[str, Tensor]], device: torch.device
) -> None:
    """Gives this rank's parts memory and fills them. `values` are whole tensors of `lm`; the others start at zero."""
    for parameter in root.parameters():  # swapped in place, which keeps tied ones tied
        blank: Tensor = torch.zeros_like(local_shard(parameter), device=device)
        if isinstance(parameter, DTensor):
            mesh, placements = parameter.device_mesh, parameter.placements
            blank = DTensor.from_local(blank, mesh, placements, shape=parameter.shape, stride=parameter.stride())
        torch.utils.swap_tensors(parameter, nn.Parameter(blank, parameter.requires_grad))
    for module in root.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))

    tensors = named_tensors(lm)
    for name, whole in values:
        part = local_shard(tensors[name])
        if part.numel():
            box = zip(global_offset(tensors[name]), part.shape, strict=True)
            part.copy_(whole[tuple(slice(start, start + size) for start, size in box)])
