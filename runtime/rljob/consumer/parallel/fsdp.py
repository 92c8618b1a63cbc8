"""FSDP: sharding a model, and gathering and reducing once an update. Only this module uses FSDP's private parts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from rljob.consumer.model import ShardedModel


def apply_fsdp(model: ShardedModel, layers: list[nn.Module]) -> None:
    """Shards each layer, and the rest of the model, within this rank's replica."""
    # FSDP also casts the master weights. With nothing to shard or to cast, it would only copy them.
    if model.dims.shards == 1 and all(parameter.dtype == model.dtype for parameter in model.parameters()):
        return
    precision = MixedPrecisionPolicy(model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in [*layers, model]:
        sharded = fully_shard(module, mesh=model.dims.mesh["shard"], mp_policy=precision)
        # Where experts are modules of their own, ranks would otherwise each reduce those that they had used.
        sharded.set_reduce_scatter_unused_params(True, recurse=False)


@contextmanager
def deferred_sync(model: ShardedModel, keeps_weights: bool, keeps_gradients: bool) -> Iterator[None]:
    """Leaves weights gathered, or gradients unreduced in float32, from pass to pass until `sync_next_backward`."""
    _set_keeping(model, keeps_weights, keeps_gradients)
    try:
        yield
    finally:
        _set_keeping(model, False, False)


def sync_next_backward(model: ShardedModel) -> None:
    """Has the next backward pass reduce all that has been accumulated, layer by layer, and free the whole weights."""
    _set_keeping(model, False, False)
    for module in _sharded_modules(model):
        trained = [each for each in _fsdp_parameters(module) if each.sharded_param.requires_grad]
        missing = [each for each in trained if each.unsharded_accumulated_grad is None]
        # FSDP reduces a layer's gradients in one dtype, and that of a parameter unused so far would be bfloat16.
        for each in missing if len(missing) < len(trained) else []:
            each.unsharded_accumulated_grad = torch.zeros_like(each.unsharded_param, dtype=torch.float32)


def _set_keeping(model: ShardedModel, weights: bool, gradients: bool) -> None:
    for module in _sharded_modules(model):
        if module is not model:  # whose own weights are needed again at once
            module.set_reshard_after_forward(not weights, recurse=False)
        module.set_reshard_after_backward(not weights, recurse=False)
        module.set_requires_gradient_sync(not gradients, recurse=False)


def _sharded_modules(model: ShardedModel) -> list[FSDPModule]:
    if not isinstance(model, FSDPModule):
        return []
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def _fsdp_parameters(module: FSDPModule) -> list[Any]:
    return [each for group in module._get_fsdp_state()._fsdp_param_groups for each in group.fsdp_params]
