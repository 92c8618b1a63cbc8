"""Builds this rank's shard of a model."""

from rljob.consumer.model import ShardedModel
from rljob.consumer.parallel.dims import ParallelDims
from rljob.models.families import disable_cudnn_attention
from rljob.models.resolve import resolve_lora
from rljob_api.job import Spec
from rljob_api.model import Model


def build_model(name: str, model: Model, spec: Spec, dims: ParallelDims) -> ShardedModel:
    disable_cudnn_attention()
    resolved = model.model_copy(update={"lora": model.lora and resolve_lora(model.lora)})
    return ShardedModel(name, resolved, spec, dims)
