"""What runs inside vLLM's workers."""

import logging
import mmap
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from rljob.models.loading import read_tensors
from rljob.producer.engines.memory import peak_bytes
from rljob.weights.receiver import StagedTensors, read_staged


class ReadWatcher(TorchDispatchMode):
    """Notes which tensors' values are used. vLLM's loaders pass over what they do not expect, such as any bias."""

    def __init__(self) -> None:
        super().__init__()
        self.read: set[str] = set()
        self._names: WeakKeyDictionary[UntypedStorage, str] = WeakKeyDictionary()

    def watched(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Each must have a storage of its own, which its views share."""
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
    """vLLM mixes this into each worker, whose loaders take their own slice of every tensor."""

    _staging: mmap.mmap | None = None

    def peak_bytes(self: Any) -> int:
        return peak_bytes(self.device)

    def allow_chunked_prefill_on_cpu(self: Any) -> None:
        """After a chunk of a prompt, vLLM winds its request's generator back, which a CPU's refuses by raising."""
        bookkeeping = self.model_runner._bookkeeping_sync

        def without_generators(*arguments: Any, **options: Any) -> Any:
            batch = self.model_runner.input_batch
            generators = batch.generators
            batch.generators = {}
            try:
                return bookkeeping(*arguments, **options)
            finally:
                batch.generators = generators

        self.model_runner._bookkeeping_sync = without_generators

    def reload_staged(self: Any, path: str, tensors: StagedTensors) -> None:
        if self._staging is None:
            with open(path, "r+b") as file:
                self._staging = mmap.mmap(file.fileno(), 0)
        self._reload_in_place(read_staged(self._staging, tensors))

    def unread_on_reload(self: Any, files: dict[str, str]) -> list[str]:
        """Reloads these tensors, each from its file. Returns those that this worker made no use of."""
        with ReadWatcher() as watcher:
            self._reload_in_place(watcher.watched(read_tensors(files)))
        return sorted(files.keys() - watcher.read)

    def _reload_in_place(self: Any, tensors: Iterator[tuple[str, Tensor]]) -> None:
        # At each update it would warn of layers with nothing to load. The receiver has seen that all is there.
        logging.getLogger("vllm.model_executor.model_loader.reload.layerwise").setLevel(logging.ERROR)
        # The CPU's kernels compute with packed weights, and a reload forgets to pack two kinds of layer again.
        layers = list(self.get_model().modules()) if self.device.type == "cpu" else []
        for layer in layers:
            if isinstance(getattr(layer, "quant_method", None), UnquantizedFusedMoEMethod):
                layer.quant_method.moe_kernel = None  # experts are packed only when their kernel is built
        # A reload would drop images' features behind the scheduler's back. They stay right, as the encoder is frozen.
        self.model_runner.reset_encoder_cache = lambda: None
        self.reload_weights(weights_iterator=tensors)
        del self.model_runner.reset_encoder_cache
        for layer in layers:
            if isinstance(layer, ParallelLMHead):  # which a reload skips if it is tied
                layer.quant_method.process_weights_after_loading(layer)
