"""Divides a model that has no weights yet among the ranks."""

from rljob.consumer.layers import LayerForward
from rljob.consumer.model import ShardedModel
from rljob.consumer.parallel.fsdp import apply_fsdp
from rljob.consumer.parallel.pipeline import keep_own_stage
from rljob.consumer.parallel.tensor import split_linear_layers
from rljob.models.loading import layers_of


def parallelize(model: ShardedModel) -> None:
    """Applies pipeline and tensor parallelism, compilation, activation checkpointing and FSDP, each around the last."""
    dims = model.dims
    if dims.stages > 1:
        keep_own_stage(model.lm, dims)
    if dims.tensor > 1:
        split_linear_layers(model.lm, dims.mesh["tensor"])
    layers = layers_of(model.lm)
    model.layer_forwards = [LayerForward(layer) for layer in layers]
    apply_fsdp(model, layers)
