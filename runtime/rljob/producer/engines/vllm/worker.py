"""What runs inside vLLM's workers."""

import mmap
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rljob.models.loading import read_tensors
from rljob.processes import peak_bytes
from rljob.producer.engines.vllm import internals
from rljob.weights.receiver import StagedTensors, read_staged


class ReadWatcher(TorchDispatchMode):
    """Notes which tensors' values are used. vLLM's loaders pass over what they do not expect, such as any bias."""

    def __init__(self) -> None:
        super().__init__()
        self.read: set[str] = set()
        self._names: WeakKeyDictionary[UntypedStorage, str] = WeakKeyDictionary()

    def watched(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """The same tensors, now watched. Each must have a storage of its own, which its views share."""
        for name, tensor in tensors:
            self._names[tensor.untyped_storage()] = name
            yield name, tensor

    def __torch_dispatch__(self, operation: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = operation(*args, **kwargs or {})
        is_rehearsal = isinstance(result, Tensor) and result.is_meta  # a reload first counts a layer's elements so
        if not operation.is_view and not is_rehearsal:
            storages = [each.untyped_storage() for each in tree_leaves((args, kwargs)) if _is_on_host(each)]
            self.read.update(self._names[storage] for storage in storages if storage in self._names)
        return result


def _is_on_host(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.layout == torch.strided  # packed ones have no storage


class WorkerExtension:
    """The methods that vLLM adds to each worker for us. Its loaders take their own slice of every tensor."""

    _staging: mmap.mmap | None = None

    def peak_bytes(self: Any) -> int:
        return peak_bytes(self.device)

    def allow_chunked_prefill_on_cpu(self) -> None:
        internals.allow_chunked_prefill_on_cpu(self)

    def empty_cache(self) -> None:
        torch.accelerator.empty_cache()

    def reload_staged(self: Any, path: str, tensors: StagedTensors, files: dict[str, str]) -> None:
        """Loads a version from the producer's staging buffer, and other tensors each from its file."""
        if tensors and self._staging is None:
            with open(path, "r+b") as file:
                self._staging = mmap.mmap(file.fileno(), 0)
        with internals.reload_workarounds(self):
            self.reload_weights(weights_iterator=chain(read_staged(self._staging, tensors), read_tensors(files)))

    def unread_on_reload(self: Any, files: dict[str, str]) -> list[str]:
        """Reloads these tensors, each from its file. Returns those that this worker made no use of."""
        with ReadWatcher() as watcher, internals.reload_workarounds(self):
            self.reload_weights(weights_iterator=watcher.watched(read_tensors(files)))
        return sorted(files.keys() - watcher.read)
