"""Learns where vLLM keeps each of a checkpoint's tensors, by watching its own loaders reload them."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rljob.weights.format import Index

_COPY = torch.ops.aten.copy_.default
_FILLS = (torch.ops.aten.fill_.Scalar, torch.ops.aten.zero_.default)  # of padding


class LoadedBox(NamedTuple):
    """A box of a checkpoint's tensor that a loader copied as it was, and where that lies in its new storage."""

    name: str
    offset: Index
    extent: Index
    strides: Index
    storage_offset: int

    def view_of(self, parameter: Tensor) -> Tensor:
        return parameter.data.as_strided(self.extent, self.strides, self.storage_offset)


class LoadTracer(TorchDispatchMode):
    """Follows tensors through a reload, which copies them into new parameters, processes those, and copies them back.

    A tensor is *derived from* if anything but such a copy touches it on the way: it is then quantised or repacked, or
    has a second form somewhere, and a patch would not do all that a reload does.
    """

    def __init__(self) -> None:
        super().__init__()
        self.read: set[str] = set()  # vLLM's loaders pass over what they do not expect, such as any bias
        self.derived_from: set[str] = set()
        self._sources: WeakKeyDictionary[UntypedStorage, tuple[str, torch.Size, int]] = WeakKeyDictionary()
        self._boxes: WeakKeyDictionary[UntypedStorage, set[LoadedBox]] = WeakKeyDictionary()
        self._computed_with: WeakSet[UntypedStorage] = WeakSet()

    def watched(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """The same tensors, now watched. Each must be contiguous, with a storage of its own, which its views share."""
        for name, tensor in tensors:
            self._sources[tensor.untyped_storage()] = name, tensor.shape, int(tensor.storage_offset())
            yield name, tensor

    def boxes_in(self, model: nn.Module) -> dict[str, set[LoadedBox]]:
        """What the reload left in each of the model's parameters and buffers, by their names."""
        tensors = (*model.named_parameters(), *model.named_buffers())
        return {path: boxes for path, tensor in tensors if (boxes := self._boxes_of(tensor))}

    def layers_of(self, model: nn.Module) -> Iterator[tuple[list[str], bool]]:
        """The tensors that each layer holds, and whether it holds nothing else. A reload takes a layer as a whole."""
        for layer in model.modules():
            tensors = (*layer.parameters(recurse=False), *layer.buffers(recurse=False))
            if names := {box.name for tensor in tensors for box in self._boxes_of(tensor)}:
                yield sorted(names), all(map(self._boxes_of, layer.parameters(recurse=False)))

    def __torch_dispatch__(self, operation: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = operation(*args, **kwargs or {})
        is_rehearsal = isinstance(result, Tensor) and result.is_meta  # a reload first counts a layer's elements so
        storages = _storages_in(args, kwargs)
        # Such an operation as `contiguous` is declared a view, and may yet copy.
        is_view = operation.is_view and _storages_in(result) <= storages
        if is_rehearsal or is_view or operation in _FILLS:
            return result
        if not (operation is _COPY and self._follow(*args[:2])):
            self.note_computation(storages)
        return result

    def note_computation(self, storages: set[UntypedStorage]) -> None:
        names = {self._sources[storage][0] for storage in storages if storage in self._sources}
        self.read |= names
        self.derived_from |= names.union(box.name for each in storages for box in self._boxes.get(each, ()))
        self._computed_with.update(storages)

    def _follow(self, target: Tensor, source: Tensor) -> bool:
        """Notes where a copy takes a checkpoint's values. False if it does anything else."""
        if not (_has_storage(target) and _has_storage(source)):
            return False
        origin = source.untyped_storage()
        if origin in self._sources:
            box = _loaded_box(*self._sources[origin], source, target)
            boxes = {box} if box else set()
            self.read.add(self._sources[origin][0])
        else:
            boxes = self._boxes_of(source) if _is_whole_copy(target, source) else set()
        if target.untyped_storage() in self._computed_with:
            self.derived_from.update(box.name for box in boxes)
        self._boxes.setdefault(target.untyped_storage(), set()).update(boxes)
        return bool(boxes)

    def _boxes_of(self, tensor: Tensor) -> set[LoadedBox]:
        return self._boxes.get(tensor.untyped_storage(), set()) if _has_storage(tensor) else set()


class KernelWatcher(TorchFunctionMode):
    """Tells a tracer of what may pass it by: an extension's operators, and kernels that take a tensor's address."""

    def __init__(self, tracer: LoadTracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        is_operator = isinstance(function, OpOverload | OpOverloadPacket)
        if function is Tensor.data_ptr or (is_operator and not str(function).startswith("aten.")):
            self._tracer.note_computation(_storages_in(args, kwargs))
        return function(*args, **kwargs or {})


def _loaded_box(name: str, shape: torch.Size, start: int, source: Tensor, target: Tensor) -> LoadedBox | None:
    """The box of a checkpoint's tensor that `source` views. None if it is no box, as when heads are interleaved."""
    if source.shape != target.shape or not source.numel():
        return None
    offset = tuple(map(int, np.unravel_index(int(source.storage_offset()) - start, shape)))
    dims = {shape[dim + 1 :].numel(): dim for dim, size in enumerate(shape) if size > 1}  # by their strides
    extent = [1] * len(shape)
    strides = [1] * len(shape)
    for size, source_stride, target_stride in zip(source.shape, source.stride(), target.stride(), strict=True):
        if size > 1:
            dim = dims.pop(source_stride, None)
            if dim is None or offset[dim] + size > shape[dim]:
                return None
            extent[dim] = size
            strides[dim] = target_stride
    return LoadedBox(name, offset, tuple(extent), tuple(strides), int(target.storage_offset()))


def _is_whole_copy(target: Tensor, source: Tensor) -> bool:
    """Whether all of the source's storage goes to the same places in the target's."""
    layouts = {(each.shape, each.stride(), each.storage_offset(), each.dtype) for each in (target, source)}
    return len(layouts) == 1 and source.nbytes == source.untyped_storage().nbytes()


def _storages_in(*values: Any) -> set[UntypedStorage]:
    return {each.untyped_storage() for each in tree_leaves(values) if _has_storage(each)}


def _has_storage(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided  # oneDNN's packed tensors have none
