"""Counts and prices torch's operations on a fake accelerator, whose tensors are on the meta device.

A matrix product costs its FLOPs at 700 TFLOP/s, or its bytes if those take longer. Every other operation costs the
bytes that it reads and writes, at 2.7 TB/s. Collectives, copies between host and device, and waits have no price.
"""

import math
import sys
import weakref
from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

FLOPS = 700e12
BANDWIDTH = 2.7e12
GPUS_PER_NODE = 8
CHANGED_SHARE = 0.02  # of the elements that `count_nonzero` looks at, as only the search for changed weights does

PRODUCTS = "products"
_SOURCES = ("rljob.", "transformers.", "torch.distributed.fsdp.")
_SMALL = 2**22  # elements. Integers from the host are followed in tensors up to this size, for attention's bounds

_MATRIX_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "set_", "resize_"}
_FREE |= {"wait_tensor", "_wrap_tensor_autograd", "record_stream"}
_FIRST_NOT_READ = {"copy_", "_foreach_copy_", "fill_", "zero_", "_foreach_zero_", "zeros_like", "ones_like"}
_FIRST_NOT_READ |= {"full_like", "new_zeros", "new_ones", "new_full"}
_GATHERS = {"index", "index_select", "gather", "embedding", "take"}
_SCATTERS = {"index_put_", "_index_put_impl_", "index_copy_", "index_add_", "scatter_", "scatter_add_"}
_SCATTERS |= {"index_fill_"}


@dataclass
class Counts:
    """What one rank did. A source is the innermost module of rljob, transformers or FSDP that ran an operation."""

    seconds: Counter = field(default_factory=Counter)  # by source, or `PRODUCTS`, and operation
    host_bytes: Counter = field(default_factory=Counter)  # by source and direction
    waits: Counter = field(default_factory=Counter)  # by source and operation
    within_node: Counter = field(default_factory=Counter)  # bytes that the rank sends, by collective
    between_nodes: Counter = field(default_factory=Counter)  # bytes that its whole node sends, by collective

    def add(self, other: "Counts", times: int = 1) -> None:
        for each in fields(self):
            vars(self)[each.name].update({key: value * times for key, value in vars(other)[each.name].items()})


class DeviceMemory:
    """The bytes of the accelerator's live tensors, and their peak."""

    def __init__(self) -> None:
        self.peak = 0
        self._live = 0
        self._sizes: dict[int, int] = {}  # by a storage's id

    def note(self, storage: torch.UntypedStorage) -> None:
        """Takes a storage that may be new, or have a new size."""
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._free, id(storage))
        self._live += storage.nbytes() - self._sizes.get(id(storage), 0)
        self._sizes[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, self._live)

    def note_tensors(self, values: Any) -> None:
        for each in _leaves(values):
            if isinstance(each, Tensor) and each.is_meta:
                self.note(each.untyped_storage())

    def _free(self, key: int) -> None:
        self._live -= self._sizes.pop(key)


class Counting(TorchDispatchMode):
    """Runs operations on the host's tensors as they are, and counts those on the accelerator's.

    What the host reads from the accelerator is zero, unless it is small and follows from the host's own tensors.
    """

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counts()
        self.memory = DeviceMemory()
        self.fused = False  # within a compiled graph, whose kernels' bytes are given to `add_kernel`
        self._values = torch.utils.weak.WeakTensorKeyDictionary()
        self._layouts: dict[Any, tuple] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @staticmethod
    def is_product(func: Any) -> bool:
        is_operation = isinstance(func, torch._ops.OpOverload)
        return is_operation and (func.namespace == "torch_attn" or func.overloadpacket.__name__ in _MATRIX_PRODUCTS)

    def take(self) -> Counts:
        """The counts since the last call."""
        counts = self.counts
        self.counts = Counts()
        return counts

    def add_kernel(self, name: str, size: int) -> None:
        self.counts.seconds[f"{_source()}, compiled", name] += size / BANDWIDTH

    def add_wait(self, name: str = "synchronize") -> None:
        self.counts.waits[_source(), name] += 1

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(each, DTensor) for each in types):
            return NotImplemented  # it comes back as operations on its shard
        kwargs = dict(kwargs or {})
        if types or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # torch's own shape inference
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if name == "_pin_memory":
            return args[0].clone()
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        leaves = _leaves((*args, *kwargs.values()))
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        if func.namespace in ("c10d", "_c10d_functional") and name not in _FREE:
            return self._collective(func, args, kwargs, tensors)
        target = kwargs.get("device")
        if not any(each.is_meta for each in tensors) and not (target and target.type == "meta"):
            return func(*args, **kwargs)

        if name == "_local_scalar_dense":
            self.add_wait("item")
            return self._read(args[0]).item()
        if name == "_to_copy" and target and (target.type == "meta") != args[0].is_meta:
            return self._move(func, args[0], kwargs)
        if name == "copy_" and args[0].is_meta != args[1].is_meta:
            return self._copy(*args, **kwargs)
        result = self._run(func, args, kwargs, leaves)
        self._follow_values(func, args, kwargs, tensors, result)
        if name == "count_nonzero":
            self._values[result] = torch.tensor(math.ceil(args[0].numel() * CHANGED_SHARE))
        if not func.is_view and not self.fused:
            self.memory.note_tensors(result)
        if not func.is_view and name not in _FREE:
            self._price(func, args, kwargs, result)
        return result

    def _run(self, func, args, kwargs, leaves):
        """Runs an operation. Most of torch's shape functions are slow Python, so their results are remembered."""
        if func.is_view or func._schema.is_mutable or func.overloadpacket.__name__ in _FREE:
            return func(*args, **kwargs)
        key = func, *kwargs, *(_layout(each) if isinstance(each, Tensor) else (type(each), each) for each in leaves)
        if key not in self._layouts:
            result = func(*args, **kwargs)
            if not isinstance(result, Tensor):
                return result
            self._layouts[key] = _layout(result)
        shape, strides, dtype = self._layouts[key]
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")

    def _price(self, func, args, kwargs, result) -> None:
        name = func.overloadpacket.__name__
        seconds = _bytes_moved(func, args, kwargs, result) / BANDWIDTH
        if func.namespace == "torch_attn":
            self.counts.seconds[PRODUCTS, name] += max(seconds, self._attention_flops(func, args) / FLOPS)
        elif self.is_product(func):
            flops = 2 * result.numel() * [each for each in args if isinstance(each, Tensor)][-1].shape[-2]
            self.counts.seconds[PRODUCTS, name] += max(seconds, flops / FLOPS)
        elif not self.fused:
            self.counts.seconds[_source(), name] += seconds

    def _attention_flops(self, func, args) -> int:
        """Of causal attention: two products forward, and five backward, where the kernel computes the scores again."""
        named = _named(func, args, {})
        queries, keys = (self._values[named[bounds]].long().diff() for bounds in ("cu_seq_q", "cu_seq_k"))
        pairs = int((queries * (keys - queries) + queries * (queries + 1) // 2).sum())
        return (5 if "grad_out" in named else 2) * 2 * pairs * named["query"].shape[1:].numel()

    # Between host and device.

    def _move(self, func, source: Tensor, kwargs: dict) -> Tensor:
        if source.is_meta:
            result = self._read(source).to(kwargs.get("dtype") or source.dtype)
        else:
            result = func(source, **kwargs)
        return self._copy(result, source, kwargs.get("non_blocking", False))

    def _copy(self, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        self.counts.host_bytes[_source(), "to the device" if target.is_meta else "to the host"] += target.nbytes
        if not non_blocking:
            self.add_wait("copy")
        if target.numel() <= _SMALL:
            if target.is_meta:
                self._values[target] = source.to(target.dtype, copy=True)
            else:
                target.copy_(self._read(source))
        return target

    def _read(self, tensor: Tensor) -> Tensor:
        if tensor in self._values:
            return self._values[tensor].clone()
        untouched = torch.from_numpy(np.zeros(max(8, tensor.nbytes), np.uint8))  # which takes no memory
        return untouched[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)

    def _follow_values(self, func, args, kwargs, tensors: list[Tensor], result: Any) -> None:
        if func._schema.is_mutable:
            for each in _written(func, args, kwargs):
                self._values.pop(each, None)
        elif tensors and all(each in self._values for each in tensors):
            outputs = _leaves(result)
            if all(each.numel() <= _SMALL and not each.is_floating_point() for each in outputs):
                args, kwargs = tree_map_only(Tensor, self._values.__getitem__, (args, kwargs))
                kwargs.pop("device", None)
                self._values.update(zip(outputs, _leaves(func(*args, **kwargs)), strict=True))

    # Between ranks.

    def _collective(self, func, args, kwargs, tensors: list[Tensor]):
        """Counts what a ring, an all-to-all or a send sends, where every node's ranks do as this one does."""
        result = func(*args, **kwargs)
        named = _named(func, args, kwargs)
        group = named["process_group" if func.namespace == "c10d" else "group_name"]
        if isinstance(group, torch.ScriptObject):
            group = dist.ProcessGroup.unbox(group)
        ranks = dist.get_process_group_ranks(_resolve_process_group(group) if isinstance(group, str) else group)
        near = sum(rank < GPUS_PER_NODE for rank in ranks)  # this is rank 0
        name = func.overloadpacket.__name__.strip("_")
        whole = max((each.nbytes for each in _leaves((tensors, result)) if isinstance(each, Tensor)), default=0)
        if "reduce" in name and "scatter" not in name:
            whole *= 2  # a reduce-scatter and an all-gather
        sent = whole * (len(ranks) - 1) / len(ranks)
        if name == "recv":
            sent = away = 0
        elif name == "send":
            sent = whole
            away = whole if ranks[named["dst"]] >= GPUS_PER_NODE else 0
        elif name.replace("_", "").startswith("alltoall"):
            away = whole * (len(ranks) - near) / len(ranks)
        else:
            away = sent / near if near < len(ranks) else 0  # a ring leaves the node once
        self.counts.within_node[name] += sent - away
        self.counts.between_nodes[name] += away * GPUS_PER_NODE
        return result


def _source() -> str:
    frame = sys._getframe(1)
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(_SOURCES):
            return module if module.startswith("rljob.") else "FSDP" if "fsdp" in module else "transformers"
        frame = frame.f_back
    return "other"


def _leaves(value: Any) -> list:
    """The values in nested lists and tuples. torch's own `tree_leaves` is several times slower."""
    if not isinstance(value, list | tuple):
        return [value]
    return [leaf for each in value for leaf in (_leaves(each) if isinstance(each, list | tuple) else (each,))]


def _layout(tensor: Tensor) -> tuple:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def _named(func, args, kwargs) -> dict[str, Any]:
    return dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs


def _written(func, args, kwargs) -> list[Tensor]:
    named = _named(func, args, kwargs)
    changed = [named.get(each.name) for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]
    return [each for each in _leaves(changed) if isinstance(each, Tensor)]


def _size(values: Any) -> int:
    """The bytes of the accelerator's tensors among the values. A broadcast dimension counts once."""
    return sum(
        each.itemsize * math.prod(size for size, stride in zip(each.shape, each.stride(), strict=True) if stride)
        for each in _leaves(values)
        if isinstance(each, Tensor) and each.is_meta
    )


def _bytes_moved(func, args, kwargs, result) -> int:
    name = func.overloadpacket.__name__
    written = _size(_written(func, args, kwargs) if func._schema.is_mutable else result)
    if name in _GATHERS:
        return _size(args[1:]) + 2 * written
    if name in _SCATTERS:
        return 3 * _size(args[1:])  # each value is read, and so is its place, which is then written
    read = args[1:] if name in _FIRST_NOT_READ else args
    return _size((read, [value for key, value in kwargs.items() if key != "out"])) + written
