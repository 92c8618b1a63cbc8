"""FSDP: sharding a model, gathering and reducing once an update, and going on after a pass has failed.

Only this module uses FSDP's private parts.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter
from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, ShardPlacementResult
from torch.distributed.tensor import Shard

from rljob.consumer.model import ShardedModel
from rljob.consumer.parallel.dims import local_shard
from rljob.consumer.parallel.expert import even_dim
from rljob.models.experts import fused_experts


def apply_fsdp(model: ShardedModel, layers: list[nn.Module]) -> None:
    """Shards each layer, and the rest of the model, within this rank's replica."""
    dims = model.dims
    # FSDP also casts the master weights. With nothing to shard or to cast, it would only copy them.
    if not dims.is_sharded and all(parameter.dtype == model.dtype for parameter in model.parameters()):
        return
    precision = MixedPrecisionPolicy(model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    placements = _expert_placements(model)
    for module in [*layers, model]:
        sharded = fully_shard(module, mesh=dims.mesh["shard"], mp_policy=precision, shard_placement_fn=placements.get)
        # Where experts are modules of their own, ranks would otherwise each reduce those that they had used.
        sharded.set_reduce_scatter_unused_params(True, recurse=False)


def _expert_placements(model: ShardedModel) -> dict[nn.Parameter, Any]:
    """How FSDP cuts each fused tensor of experts, and under expert parallelism over which ranks."""
    dims = model.dims
    placements: dict[nn.Parameter, Any] = {
        parameter: Shard(even_dim(local_shard(parameter).shape, dims.expert_shards))
        for experts in fused_experts(model.lm).values()
        for parameter in experts.parameters()
    }
    if dims.expert == 1:
        return placements
    ranks = FSDPMeshInfo(dims.expert_mesh["expert_shard"], shard_mesh_dim=0)
    return {parameter: ShardPlacementResult(placement, ranks) for parameter, placement in placements.items()}


@contextmanager
def deferred_sync(
    model: ShardedModel, keeps_weights: bool, keeps_gradients: bool, only: nn.Module | None = None
) -> Iterator[None]:
    """Leaves weights gathered, or gradients unreduced in float32, from pass to pass until `last_backward`.

    With `only`, just that layer does so.
    """
    for module in _sharded_modules(model if only is None else only):
        _keep_weights(module, keeps_weights)
        _keep_gradients(module, keeps_gradients)
    try:
        yield
    finally:
        for module in _sharded_modules(model):
            _keep_weights(module, False)
            _keep_gradients(module, False)


@contextmanager
def last_backward(model: ShardedModel) -> Iterator[None]:
    """Has the backward pass inside reduce all that has been accumulated, layer by layer, and free the whole weights."""
    modules = _sharded_modules(model)
    if model.dims.is_sharded:
        for module in modules:
            _keep_weights(module, False)
            _keep_gradients(module, False)
            _fill_unused(module)
        yield
        return
    # A lone rank's whole gradients are its shards, which FSDP would copy twice.
    for module in modules:
        _keep_weights(module, False)
    yield
    for each in chain(*map(_fsdp_parameters, modules)):
        if each.unsharded_accumulated_grad is not None:
            each.sharded_param.grad = each.to_sharded_dtensor(each.unsharded_accumulated_grad_data.contiguous())
            each.unsharded_accumulated_grad = None


def _fill_unused(module: FSDPModule) -> None:
    """FSDP reduces a layer's gradients in one dtype, and that of a parameter unused so far would be bfloat16."""
    trained = [each for each in _fsdp_parameters(module) if each.sharded_param.requires_grad]
    unused = [each for each in trained if each.unsharded_accumulated_grad is None]
    if len(unused) < len(trained):
        for each in unused:
            each.unsharded_accumulated_grad = torch.zeros_like(each.unsharded_param, dtype=torch.float32)


def discard_passes(model: ShardedModel) -> None:
    """Frees all that unfinished passes have left, and every gradient."""
    model.end_passes()
    model.zero_grad()
    for module in _sharded_modules(model):
        for each in _fsdp_parameters(module):  # FSDP's own reset leaves these, and would add the next pass's to them
            each.unsharded_accumulated_grad = None
            if _has_run(each):
                each.unsharded_param.grad = None


class CollectiveCounter:
    """Counts a model's all-gathers and reduce-scatters, so that a rank whose pass has failed can make the rest.

    Their order and sizes do not depend on the tokens. So the rank starts over on empty micro-batches, and leaves out
    as many collectives as it has made already. The other ranks notice nothing.
    """

    def __init__(self, model: ShardedModel) -> None:
        self.is_exact = True  # unless a collective itself has failed
        self._made = 0
        self._to_skip = 0
        for module in _sharded_modules(model):
            module.set_custom_all_gather(_CountedAllGather(self))
            module.set_custom_reduce_scatter(_CountedReduceScatter(self))

    def rewind(self) -> None:
        """Leaves out as many of the next collectives as have been made."""
        self._to_skip = self._made

    def make(self, collective: Callable[..., Any], output: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._to_skip:
            self._to_skip -= 1
            output.zero_()
            return None
        self.is_exact = False
        work = collective(output, *args, **kwargs)
        self.is_exact = True
        self._made += 1
        return work


class _CountedAllGather(DefaultAllGather):
    def __init__(self, counter: CollectiveCounter) -> None:
        self._counter = counter

    def __call__(self, output_tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._counter.make(super().__call__, output_tensor, *args, **kwargs)


class _CountedReduceScatter(DefaultReduceScatter):
    def __init__(self, counter: CollectiveCounter) -> None:
        self._counter = counter

    def __call__(self, output_tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._counter.make(super().__call__, output_tensor, *args, **kwargs)


def _keep_weights(module: FSDPModule, keeps: bool) -> None:
    if not isinstance(module, ShardedModel):  # whose own weights are needed again at once
        module.set_reshard_after_forward(not keeps, recurse=False)
    module.set_reshard_after_backward(not keeps, recurse=False)


def _keep_gradients(module: FSDPModule, keeps: bool) -> None:
    # FSDP fails to accumulate in a layer that has never run, as one for images does not on text.
    accumulates = keeps and all(map(_has_run, _fsdp_parameters(module)))
    module.set_requires_gradient_sync(not accumulates, recurse=False)


def _has_run(fsdp_parameter: Any) -> bool:
    return hasattr(fsdp_parameter, "_unsharded_param")


def _sharded_modules(model: nn.Module) -> list[FSDPModule]:
    if not isinstance(model, FSDPModule):
        return []
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def _fsdp_parameters(module: FSDPModule) -> list[Any]:
    return [each for group in module._get_fsdp_state()._fsdp_param_groups for each in group.fsdp_params]
