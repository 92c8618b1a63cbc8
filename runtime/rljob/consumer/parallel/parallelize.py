"""Divides a model that has no weights yet among the ranks."""

import torch

from rljob.consumer.layers import LayerForward, keep_experts_uncompiled
from rljob.consumer.model import ShardedModel
from rljob.consumer.parallel.expert import split_experts
from rljob.consumer.parallel.fsdp import apply_fsdp
from rljob.consumer.parallel.pipeline import keep_own_stage
from rljob.consumer.parallel.tensor import split_linear_layers
from rljob.models.loading import layers_of
from rljob.models.plans import pipeline_plan, text_decoder


def parallelize(model: ShardedModel) -> None:
    """Applies pipeline, tensor and expert parallelism, compilation, recomputation and FSDP, each around the last."""
    dims = model.dims
    if dims.stages > 1:
        keep_own_stage(model.lm, dims)
    if dims.tensor > 1:
        split_linear_layers(model.lm, dims.mesh["tensor"])
    split_experts(model.lm, dims)
    if model.compiler and model.dtype != torch.bfloat16:
        keep_experts_uncompiled(model.lm)
    layers = layers_of(model.lm)
    model.layer_forwards = [LayerForward(layer, model.routers.get(layer)) for layer in layers]
    decoder = text_decoder(model.lm)
    if model.compiler and dims.is_last_stage and (plan := pipeline_plan(decoder.config)):
        model.norm_forward = LayerForward(decoder.get_submodule(plan.last[-1]))
    apply_fsdp(model, layers)
