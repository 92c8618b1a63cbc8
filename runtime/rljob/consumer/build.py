"""Builds this rank's shard of a model."""

import torch

from rljob.consumer.model import ShardedModel
from rljob.consumer.parallel.dims import ParallelDims
from rljob.core.roles import Part
from rljob.models.resolve import resolve_lora
from rljob_api.job import Spec
from rljob_api.model import Model


def build_model(name: Part, model: Model, spec: Spec, dims: ParallelDims) -> ShardedModel:
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would compile a plan for each new length
    resolved = model.model_copy(update={"lora": model.lora and resolve_lora(model.lora)})
    return ShardedModel(name, resolved, spec, dims)
