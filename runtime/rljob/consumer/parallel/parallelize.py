"""Divides a model that has no weights yet among the ranks."""

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from rljob.consumer.layers import LayerForward
from rljob.consumer.model import ShardedModel
from rljob.consumer.parallel.pipeline import keep_own_stage
from rljob.consumer.parallel.tensor import split_linear_layers
from rljob.models.loading import layers_of


def parallelize(model: ShardedModel, recompute: bool) -> None:
    """Applies pipeline parallelism, tensor parallelism, activation checkpointing and FSDP, each around the last."""
    dims = model.dims
    if dims.stages > 1:
        keep_own_stage(model.lm, dims)
    if dims.tensor > 1:
        split_linear_layers(model.lm, dims.mesh["tensor"])
    layers = layers_of(model.lm)
    model.layer_forwards = [LayerForward(layer) for layer in layers]
    model.set_recomputed_layers(len(layers) if recompute else 0)
    # FSDP also casts the master weights. With nothing to shard or to cast, it would only copy them.
    if dims.shards > 1 or any(parameter.dtype != model.dtype for parameter in model.parameters()):
        _apply_fsdp(model, layers)


def _apply_fsdp(model: ShardedModel, layers: list[nn.Module]) -> None:
    precision = MixedPrecisionPolicy(model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in [*layers, model]:
        sharded = fully_shard(module, mesh=model.dims.mesh["shard"], mp_policy=precision)
        # Where experts are modules of their own, ranks would otherwise each reduce those that they had used.
        sharded.set_reduce_scatter_unused_params(True, recurse=False)
