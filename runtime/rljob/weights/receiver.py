"""An engine's end of a weight update: checks each version, merges a LoRA adapter, and stages the result on the host.

vLLM can also patch its parameters sparsely, but only where they keep the checkpoint's layout. Its CPU kernels, several
of its expert kernels and quantisation all rearrange them. Reloading whole tensors is right in every case.
"""

import math
import mmap
import os
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from rljob.models.loading import ModelFiles, empty_model, named_tensors
from rljob.models.lora import add_adapter, merged, saved_adapter
from rljob.models.resolve import compute_dtype
from rljob.weights.format import Chunk, Lineage, TensorSlice
from rljob_api.model import Model


class MergingLineage(Lineage):
    def __init__(self, model: Model, device: torch.device) -> None:
        assert model.lora
        self._scale, self._device, self._dtype = model.lora.scale, device, compute_dtype(model, device.type)
        lm = empty_model(model, self._dtype)
        self._files = ModelFiles(model, lm)
        self._due = set(named_tensors(lm))  # an engine's first update must bring every tensor
        add_adapter(lm, model.lora)
        shapes = {name: tuple(each.shape) for name, each in lm.named_parameters() if each.requires_grad}
        self._adapter = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        if model.lora.path:
            self._adapter = {name: each.contiguous().numpy().copy() for name, each in saved_adapter(model).items()}
        super().__init__(shapes, shapes)

    def advance(self, version: int, chunks: Sequence[Chunk]) -> list[TensorSlice]:
        """Takes the adapter's chunks, and returns the model's tensors that they change."""
        for piece in super().advance(version, chunks):
            self._adapter[piece.name].reshape(-1).view(np.int32)[piece.positions()] = piece.values
        return self.changes()

    def changes(self) -> list[TensorSlice]:
        """Before any update, these make version 0 out of the base model and `lora.path`."""
        adapter = {name: torch.from_numpy(values).to(self._device) for name, values in self._adapter.items()}
        tensors = merged(self._files, self._due, adapter, self._scale, self._dtype)
        pieces = [_piece(*part) for whole in tensors for part in self._files.as_stored(*whole).items()]
        self._due = {name.replace(".lora_A.", ".") for name in adapter}
        return pieces


def _piece(name: str, tensor: torch.Tensor) -> TensorSlice:
    bits = tensor.reshape(-1).view(getattr(torch, f"int{8 * tensor.element_size()}")).numpy()
    return TensorSlice(name, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), 0, bits)


def start_lineage(model: Model, device: torch.device) -> tuple[Lineage, list[TensorSlice]]:
    """The lineage, and the pieces that make version 0 out of the model's files: none, unless `lora.path` is set."""
    if model.lora:
        merging = MergingLineage(model, device)
        return merging, merging.changes() if model.lora.path else []
    # The names are those of these very files. One class of model has checkpoints with and without some prefixes.
    empty = empty_model(model, torch.float32)
    files = ModelFiles(model, empty)
    stored = {name: files.as_stored(name, tensor.to("meta")) for name, tensor in named_tensors(empty).items()}
    shapes = {key: tuple(part.shape) for parts in stored.values() for key, part in parts.items()}
    return Lineage(shapes, (key for name in files.parameters for key in stored[name])), []


Layout = dict[str, tuple[int, Sequence[int], str]]  # name -> offset in bytes, shape, dtype


class Mirror:
    """Lives in a file with no name, which vanishes with its last user and does not count against /dev/shm's size."""

    def __init__(self) -> None:
        self._file = open(os.memfd_create("rljob-weights"), "r+b")  # noqa: SIM115
        self.memory: mmap.mmap | None = None
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        self.layout: Layout = {}

    def write(self, pieces: Sequence[TensorSlice]) -> None:
        """The first call must bring every tensor."""
        if self.memory is None:
            self.memory = self._allocate(pieces)
        for piece in pieces:
            offset, shape, _ = self.layout[piece.name]
            np.frombuffer(self.memory, piece.values.dtype, math.prod(shape), offset)[piece.positions()] = piece.values

    def close(self) -> None:
        self._file.close()
        self.memory = None

    def _allocate(self, pieces: Sequence[TensorSlice]) -> mmap.mmap:
        size = 0
        for piece in pieces:
            if piece.name not in self.layout:
                self.layout[piece.name] = size, piece.shape, piece.dtype
                size += math.prod(piece.shape) * piece.values.itemsize
                size += -size % 64
        self._file.truncate(size)
        return mmap.mmap(self._file.fileno(), size)


def read(memory: mmap.mmap, layout: Layout) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors, as views of a mirror's memory."""
    for name, (offset, shape, dtype) in layout.items():
        flat = torch.frombuffer(memory, dtype=getattr(torch, dtype), count=math.prod(shape), offset=offset)
        yield name, flat.view(tuple(shape))
