"""The only use of transformers' loader internals: it translates between a model's tensors and its checkpoint's.

They differ where transformers renames or merges tensors as it loads them, as with a mixture's experts.
"""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers import core_model_loading as loader
from transformers.conversion_mapping import get_model_conversion_mapping


class StoredPart(NamedTuple):
    """A checkpoint's tensor that is one of the model's, or a part of one."""

    key: str
    pattern: str | None  # of the converter that merges it with others, if one does


class Conversion:
    """How one checkpoint's keys map to an empty model's tensors. The model remembers it, for `to_checkpoint`."""

    def __init__(self, empty: PreTrainedModel, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Takes the shape of each stored tensor."""
        self._empty = empty
        self._match(shapes)
        self.keys = {part.key for parts in self.sources.values() for part in parts}  # those that the model holds
        if len(self.keys) < len(shapes):  # the others, such as MTP layers, may be stored in another way
            self._match(self.keys)
        state = empty.state_dict(keep_vars=True)
        for name, ((key, pattern), *_) in self.sources.items():
            if pattern is not None:
                _settle_transpose(self._converters[pattern], shapes[key] != state[name].shape)

    def _match(self, keys: Iterable[str]) -> None:
        empty = self._empty
        rules = get_model_conversion_mapping(empty)
        renamings = [rule for rule in rules if isinstance(rule, loader.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loader.WeightConverter)]
        self._converters = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        state = empty.state_dict(keep_vars=True)
        self.sources: dict[str, list[StoredPart]] = {}  # by the model's name for the tensor
        for key in sorted(keys, key=loader.dot_natural_key):
            name, pattern = loader.rename_source_key(key, renamings, converters, empty.base_model_prefix, state)
            if name in state:
                self.sources.setdefault(name, []).append(StoredPart(key, pattern))
            elif key in state:
                self.sources.setdefault(key, []).append(StoredPart(key, None))
        empty._weight_conversions = [rule for rule in rules if rule.was_used()]

    def from_checkpoint(self, name: str, stored: Mapping[StoredPart, Tensor]) -> Tensor:
        """One of the model's tensors, made of its stored parts."""
        first = next(iter(stored))
        if first.pattern is None:
            return stored[first]
        converter = deepcopy(self._converters[first.pattern])
        for part, tensor in stored.items():
            converter.add_tensor(name, part.key, part.pattern, tensor)
        merged = converter.convert(name, model=self._empty, config=self._empty.config)[name]
        return merged[0] if isinstance(merged, list) else merged


def _settle_transpose(converter: loader.WeightConverter, is_transposed: bool) -> None:
    """Qwen3-VL's experts are transposed if their shape is not the model's. That is decided once, for the stored ones.

    Decided each time, they would never be turned back, and would be turned wrongly once the model's are padded.
    """
    for operation in converter.operations:
        if isinstance(operation, loader.Transpose) and operation.check_dims:
            operation.check_dims = False
            if not is_transposed:
                operation.dim1 = operation.dim0


def to_checkpoint(model: PreTrainedModel, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """One of the model's tensors, under its checkpoint's names and in that layout. They may be views."""
    if model._weight_conversions == []:
        return {name: tensor}
    return loader.revert_weight_conversion(model, {name: tensor})


class StoredView(NamedTuple):
    """A checkpoint's tensor that is a box of one of the model's, perhaps transposed: such as one expert's matrix."""

    shape: tuple[int, ...]  # in the checkpoint
    start: tuple[int, ...]  # of the box, in the model's tensor
    dims: tuple[int | None, ...]  # for each dimension of `shape`, the model's. None where the size is 1

    def part_in(self, shard: Tensor, offset: tuple[int, ...]) -> tuple[tuple[int, ...], Tensor] | None:
        """What a shard of the model's tensor holds of this one: its offset here, and a view. None if that is empty."""
        if not shard.numel():
            return None
        sizes = dict(zip(self.dims, self.shape, strict=True))
        firsts = list(map(max, self.start, offset))
        for dim, first in enumerate(firsts):
            stop = min(self.start[dim] + sizes.get(dim, 1), offset[dim] + shard.shape[dim])
            if stop <= first:
                return None
            shard = shard.narrow(dim, first - offset[dim], stop - first)
        extent = [1 if dim is None else shard.shape[dim] for dim in self.dims]
        strides = [1 if dim is None else shard.stride(dim) for dim in self.dims]
        inside = tuple(0 if dim is None else firsts[dim] - self.start[dim] for dim in self.dims)
        return inside, shard.as_strided(extent, strides)


class _WithoutCopies(TorchFunctionMode):
    """Skips the copies that only tidy a tensor's strides, so that those still tell where its elements came from."""

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function in (Tensor.contiguous, Tensor.clone, torch.clone):
            return args[0]
        return function(*args, **kwargs or {})


def stored_views(model: PreTrainedModel, name: str, shape: torch.Size) -> dict[str, StoredView] | None:
    """Where `to_checkpoint` takes each of its tensors from. None unless all are boxes, as when it interleaves rows."""
    whole = torch.empty(shape, device="meta")
    try:
        with _WithoutCopies():
            parts = to_checkpoint(model, name, whole)
    except RuntimeError:  # a `view` needed one of the copies
        return None
    if whole._version:  # one of the copies was to be changed in place
        return None
    dim_of_stride = {whole.stride(dim): dim for dim, size in enumerate(shape) if size > 1}
    views = {}
    for key, part in parts.items():
        if part is not whole and part._base is not whole:
            return None
        start = tuple(int(part.storage_offset()) // whole.stride(dim) % size for dim, size in enumerate(shape))
        dims = tuple(dim_of_stride.get(part.stride(dim)) if size > 1 else None for dim, size in enumerate(part.shape))
        for dim, size in zip(dims, part.shape, strict=True):
            if size > 1 and (dim is None or dims.count(dim) > 1 or start[dim] + size > shape[dim]):
                return None
        views[key] = StoredView(tuple(part.shape), start, dims)
    return views
