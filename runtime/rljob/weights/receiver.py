"""An engine's end of a weight update.

A `Receiver` verifies a version's chunks and gives the slices to apply, with a LoRA adapter merged in. The transformers
engine writes them into its model, with a `ParameterWriter`. vLLM's workers reload them from a `StagingBuffer`.
"""

import math
import mmap
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rljob.models.conversion import to_checkpoint
from rljob.models.loading import ModelFiles, empty_model, named_tensors
from rljob.models.lora import add_adapter, merged, saved_adapter
from rljob.models.resolve import compute_dtype
from rljob.weights.format import Chunk, SliceKey, TensorSlice
from rljob_api.model import Model

StagedTensors = dict[str, tuple[int, Sequence[int], str]]  # name -> offset in bytes, shape, dtype


class Receiver:
    """Verifies that an update is whole, undamaged and made for the weights that the engine holds."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], required: Iterable[str]) -> None:
        """Takes every tensor that the model has, and the names of those that each version must hold."""
        self._shapes = shapes
        self._required = set(required)
        self._checksums: dict[SliceKey, int] = {}
        self._lengths: dict[SliceKey, int] = {}

    def initial_slices(self) -> list[TensorSlice]:
        """What makes version 0 out of the model's files."""
        return []

    def receive(self, version: int, chunks: Sequence[Chunk]) -> list[TensorSlice]:
        """The slices to apply, in order, without those that later ones overwrite. ValueError if anything is amiss."""
        chains: dict[SliceKey, list[TensorSlice]] = {}
        reached: dict[SliceKey, int] = {}
        for chunk in chunks:
            for each in chunk.slices:
                if self._shapes.get(each.name) != each.shape:
                    raise ValueError(f"the model has no {each.name} of shape {each.shape}")
                if each.gaps is None:
                    chains[each.key] = []
                    self._lengths[each.key] = len(each.values)
                elif each.base != self._checksums.get(each.key):
                    raise ValueError(f"version {chunk.version} of {each.name} is a difference from other weights")
                chains.setdefault(each.key, []).append(each)
                self._checksums[each.key] = each.checksum
                reached[each.key] = chunk.version
        self._require_all(version, [key for key in reached if reached[key] == version])
        slices = [each for key in sorted(chains) for each in chains[key]]
        for each in slices:
            if each.compute_digest() != each.digest:
                raise ValueError(f"{each.name} does not match its checksum")
        return slices

    def _require_all(self, version: int, keys: Iterable[SliceKey]) -> None:
        elements: Counter[str] = Counter()
        for name, offset in keys:
            elements[name] += self._lengths[name, offset]
        for name in sorted(self._required.union(name for name, _ in self._lengths)):
            if elements[name] != math.prod(self._shapes[name]):
                raise ValueError(f"version {version} lacks {name}")


class LoraReceiver(Receiver):
    """Receives versions of a LoRA adapter, and gives the base model's tensors with the adapter merged in."""

    def __init__(self, model: Model, device: torch.device) -> None:
        assert model.lora
        self._lora = model.lora
        self._device = device
        self._dtype = compute_dtype(model, device.type)
        lm = empty_model(model, self._dtype)
        self._files = ModelFiles(model, lm)
        self._due = set(named_tensors(lm))  # an engine's first update must bring every tensor
        shapes = add_adapter(lm, model.lora)
        self._adapter = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        if model.lora.path:
            self._adapter = {name: each.contiguous().numpy().copy() for name, each in saved_adapter(model).items()}
        super().__init__(shapes, shapes)

    def initial_slices(self) -> list[TensorSlice]:
        return self._merge() if self._lora.path else []

    def receive(self, version: int, chunks: Sequence[Chunk]) -> list[TensorSlice]:
        for each in super().receive(version, chunks):
            self._adapter[each.name].reshape(-1).view(np.int32)[each.positions()] = each.values
        return self._merge()

    def _merge(self) -> list[TensorSlice]:
        adapter = {name: torch.from_numpy(values).to(self._device) for name, values in self._adapter.items()}
        slices = []
        for name, tensor in merged(self._files, self._due, adapter, self._lora.scale, self._dtype):
            for key, stored in self._files.as_stored(name, tensor).items():
                bits = stored.reshape(-1).view(getattr(torch, f"int{8 * stored.element_size()}")).numpy()
                shape = tuple(stored.shape)
                dtype = str(stored.dtype).removeprefix("torch.")
                slices.append(TensorSlice(key, shape, dtype, (0,) * len(shape), shape, bits))
        self._due = {name.replace(".lora_A.", ".") for name in adapter}
        return slices


def make_receiver(model: Model, device: torch.device) -> Receiver:
    """The receiver for this model's versions. `device` is where an adapter is merged."""
    if model.lora:
        return LoraReceiver(model, device)
    # The names are those of these very files. One class of model has checkpoints with and without some prefixes.
    empty = empty_model(model, torch.float32)
    files = ModelFiles(model, empty)
    stored = {name: files.as_stored(name, tensor.to("meta")) for name, tensor in named_tensors(empty).items()}
    shapes = {key: tuple(tensor.shape) for tensors in stored.values() for key, tensor in tensors.items()}
    return Receiver(shapes, (key for name in files.parameters for key in stored[name]))


class ParameterWriter:
    """Writes slices into a transformers model, whose parameters may be named and fused unlike its checkpoint."""

    def __init__(self, model: Any) -> None:
        # By the checkpoint's name: a flat view of a parameter, and each element's index in it if they are permuted.
        self._views: dict[str, torch.Tensor] = {}
        self._indices: dict[str, torch.Tensor] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            tensor.data = tensor.data.contiguous()
            self._locate(model, name, tensor.data)

    def write(self, slices: Sequence[TensorSlice]) -> None:
        for each in slices:
            view = self._views[each.name]
            positions: Any = each.positions()
            if not isinstance(positions, slice):
                positions = torch.from_numpy(positions).to(view.device)
            if each.name in self._indices:
                positions = self._indices[each.name][positions]
            # from_numpy would warn that the array is read-only.
            view[positions] = torch.from_dlpack(each.values).view(getattr(torch, each.dtype)).to(view)

    def _locate(self, model: Any, name: str, tensor: torch.Tensor) -> None:
        """Converts the elements' indices as saving the model would convert the elements."""
        flat = tensor.view(-1)
        stand_in = tensor.to("meta")
        (key, saved), *others = to_checkpoint(model, name, stand_in).items()
        if saved is stand_in and not others:
            self._views[key] = flat
            return
        numbered = torch.arange(len(flat), device=tensor.device).view(tensor.shape)
        for key, saved in to_checkpoint(model, name, numbered).items():
            indices = saved.flatten()
            if (indices.diff() == 1).all():
                self._views[key] = flat[indices[0] : indices[-1] + 1]
            else:
                self._views[key] = flat
                self._indices[key] = indices


class StagingBuffer:
    """A copy of the whole model on the host, which other processes map from `path`.

    vLLM can also patch its parameters sparsely, but only where they keep the checkpoint's layout. Its CPU kernels,
    several of its expert kernels and quantisation all rearrange them. Reloading whole tensors is right in every case.
    """

    def __init__(self) -> None:
        # A file with no name vanishes with its last user, and does not count against /dev/shm's size.
        self._file = open(os.memfd_create("rljob-weights"), "r+b")  # noqa: SIM115
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        self.memory: mmap.mmap | None = None
        self.tensors: StagedTensors = {}

    def write(self, slices: Sequence[TensorSlice]) -> None:
        """Applies the slices. The first that come must make up every tensor."""
        for each in slices:
            if self.memory is None:
                self.memory = self._allocate(slices)
            offset, shape, _ = self.tensors[each.name]
            np.frombuffer(self.memory, each.values.dtype, math.prod(shape), offset)[each.positions()] = each.values

    def close(self) -> None:
        self._file.close()
        self.memory = None

    def _allocate(self, slices: Sequence[TensorSlice]) -> mmap.mmap:
        size = 0
        for each in slices:
            if each.name not in self.tensors:
                self.tensors[each.name] = size, each.shape, each.dtype
                size += math.prod(each.shape) * each.values.itemsize
                size += -size % 64
        self._file.truncate(size)
        return mmap.mmap(self._file.fileno(), size)


def read_staged(memory: mmap.mmap, tensors: StagedTensors) -> Iterator[tuple[str, torch.Tensor]]:
    """A staging buffer's tensors, as views of its memory."""
    for name, (offset, shape, dtype) in tensors.items():
        flat = torch.frombuffer(memory, dtype=getattr(torch, dtype), count=math.prod(shape), offset=offset)
        yield name, flat.view(tuple(shape))
