"""Builds this rank's shard of a model: first without weights, then divided, and only then loaded."""

from collections.abc import Iterable
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from rljob.consumer.compiler import Compiler
from rljob.consumer.model import ShardedModel
from rljob.consumer.parallel.dims import ParallelDims, global_offset, local_shard
from rljob.consumer.parallel.parallelize import parallelize
from rljob.core.batching import compiles
from rljob.core.roles import POLICY, NamedModel
from rljob.cpu_tuning import speed_up_linear_layers
from rljob.models.families import disable_cudnn_attention
from rljob.models.loading import ModelFiles, empty_model, named_tensors, vision_parts
from rljob.models.lora import add_adapter, initial_adapter, saved_adapter
from rljob.models.resolve import compute_dtype, resolve_lora
from rljob.models.shape import compiles_lean
from rljob.processes.heartbeat import beat
from rljob_api.job import Spec


def build_model(named: NamedModel, spec: Spec, dims: ParallelDims, is_resumed: bool = False) -> ShardedModel:
    """A model with its starting weights. A collective. If it `is_resumed`, a checkpoint is to fill its `tensors`."""
    disable_cudnn_attention()
    lora = resolve_lora(named.model.lora) if named.model.lora else None
    source = named.model.model_copy(update={"lora": lora})
    dtype = compute_dtype(source, dims.device.type)
    has_master_weights = named.is_trained and not lora
    lm = empty_model(source, torch.float32 if has_master_weights else dtype)
    trains_tower = spec.trains_tower and named.name == POLICY
    files = ModelFiles(source, lm, trains_tower)

    if not (trains_tower and dims.is_first_stage):
        for part in vision_parts(lm):  # images arrive as features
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
    model.compiler = Compiler(is_lean=compiles_lean(model.config.hidden_size)) if is_compiled else None
    parallelize(model)

    adapter = saved_adapter(source).items() if lora and lora.path else initial_adapter(lm, spec.training.seed)
    materialize(model, lm, () if is_resumed else adapter, dims.device)
    saved = model.tensors() if is_resumed else {}
    for name, tensor in named_tensors(lm).items():
        if name in files.shapes and f"lm.{name}" not in saved:
            read_shard(files, name, tensor)
            beat()
    return model


@torch.no_grad()
def read_shard(files: ModelFiles, name: str, tensor: Tensor) -> None:
    """Fills this rank's shard of a tensor from the model's files. A collective where the shards cut stored rows.

    Those ranks would all read the same pages. So each reads some of the rows whole, and they all-gather them.
    """
    shard = local_shard(tensor)
    offset = global_offset(tensor)
    inner = files.inner_dim(name)
    group = _group_that_cuts(tensor, inner)
    if group is None or inner is None:
        files.read_into(name, shard, offset)
        return
    outer = max(set(range(shard.ndim)) - {inner}, key=lambda dim: shard.shape[dim])
    parts = shard.tensor_split(group.size(), outer)  # what each of the group's ranks reads of this shard
    extent = list(parts[0].shape)  # the largest
    extent[inner] = tensor.shape[inner]
    if 0 in extent:
        return
    start = list(offset)
    start[inner] = 0
    start[outer] += sum(part.shape[outer] for part in parts[: group.rank()])
    own = shard.new_empty(extent)
    files.read_into(name, own.narrow(outer, 0, parts[group.rank()].shape[outer]), tuple(start))
    gathered = shard.new_empty([group.size(), *extent])
    dist.all_gather_single(gathered.flatten(0, 1), own, group)
    for part, rows in zip(parts, gathered, strict=True):
        part.copy_(rows.narrow(outer, 0, part.shape[outer]).narrow(inner, offset[inner], part.shape[inner]))


def _group_that_cuts(tensor: Tensor, dim: int | None) -> dist.ProcessGroup | None:
    """The ranks that divide one dimension of a matrix or a stack of them, and have the same part of the others."""
    if not isinstance(tensor, DTensor) or dim is None or tensor.ndim < 2:
        return None
    mesh = tensor.device_mesh
    axes = [axis for axis, placement in enumerate(tensor.placements) if placement.is_shard(dim) and mesh.size(axis) > 1]
    return mesh.get_group(max(axes, key=mesh.size)) if axes else None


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
