"""Builds this rank's shard of a model: first without weights, then divided, and only then loaded."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from rljob.consumer.compiler import Compiler
from rljob.consumer.model import ShardedModel
from rljob.consumer.parallel.dims import ParallelDims, global_offset, local_shard
from rljob.consumer.parallel.parallelize import parallelize
from rljob.core.batching import compiles
from rljob.core.roles import NamedModel
from rljob.cpu_tuning import speed_up_linear_layers
from rljob.models.families import disable_cudnn_attention
from rljob.models.loading import ModelFiles, empty_model, named_tensors, vision_parts
from rljob.models.lora import add_adapter, initial_adapter, saved_adapter
from rljob.models.resolve import compute_dtype, resolve_lora
from rljob.models.shape import Shape
from rljob_api.job import Spec


def build_model(named: NamedModel, spec: Spec, dims: ParallelDims) -> ShardedModel:
    """A model with its starting weights, ready to run. A collective."""
    disable_cudnn_attention()
    lora = resolve_lora(named.model.lora) if named.model.lora else None
    source = named.model.model_copy(update={"lora": lora})
    dtype = compute_dtype(source, dims.device.type)
    has_master_weights = named.is_trained and not lora
    lm = empty_model(source, torch.float32 if has_master_weights else dtype)
    files = ModelFiles(source, lm)

    for part in vision_parts(lm):  # images arrive as embeddings
        setattr(lm.base_model, part, None)
    for name, parameter in lm.named_parameters():
        # Text gives a tower no gradient, but weight decay would wear it down.
        parameter.requires_grad_(named.is_trained and name not in files.towers)
    if lora:
        add_adapter(lm, lora)
    is_compiled = compiles(spec, dims.device.type != "cpu")
    if dims.device.type == "cpu" and dtype == torch.float32 and not is_compiled:
        speed_up_linear_layers(lm)

    model = ShardedModel(replace(named, model=source), lm, files, dims, spec.rollout)
    model.compiler = Compiler(is_lean=Shape.of(source, lm.config).compiles_lean) if is_compiled else None
    parallelize(model)

    own = named_tensors(lm)
    adapter = saved_adapter(source).items() if lora and lora.path else initial_adapter(lm, spec.training.seed)
    materialize(model, lm, chain(files.read(own), adapter), dims.device)
    return model


@torch.no_grad()
def materialize(
    root: nn.Module, lm: PreTrainedModel, values: Iterable[tuple[str, Tensor]], device: torch.device
) -> None:
    """Gives this rank's shards memory, and fills them from whole tensors of `lm`. The others start at zero."""
    for parameter in root.parameters():  # swapped in place, which keeps tied ones tied
        blank: Tensor = torch.zeros_like(local_shard(parameter), device=device)
        if isinstance(parameter, DTensor):
            blank = DTensor.from_local(
                blank, parameter.device_mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride()
            )
        torch.utils.swap_tensors(parameter, nn.Parameter(blank, parameter.requires_grad))
    for module in root.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))

    tensors = named_tensors(lm)
    for name, whole in values:
        if name not in tensors:  # another stage's
            continue
        shard = local_shard(tensors[name])
        if shard.numel():
            box = zip(global_offset(tensors[name]), shard.shape, strict=True)
            shard.copy_(whole[tuple(slice(start, start + size) for start, size in box)])
