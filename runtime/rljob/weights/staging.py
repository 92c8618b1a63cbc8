"""Host memory that a producer shares with its engine's processes: a copy of the model, and a mailbox for deltas."""

import math
import mmap
import os
import pickle
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch

from rljob.weights.format import TensorSlice
from rljob.weights.placement import Placement, dtype_named

StagedTensors = dict[str, tuple[int, Sequence[int], str]]  # name -> offset in bytes, shape, dtype
Letter = tuple[str, list[tuple[int, int]]]  # a mailbox's path, and the offset and size of each part of its message
_ALIGNMENT = 64  # bytes


class SharedFile:
    """Memory that other processes map from `path`."""

    def __init__(self) -> None:
        # A file with no name vanishes with its last user, and does not count against /dev/shm's size.
        self._file = open(os.memfd_create("rljob-weights"), "r+b")  # noqa: SIM115
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        self.memory: mmap.mmap | None = None

    def close(self) -> None:
        self._file.close()
        self.memory = None

    def _at_least(self, size: int) -> mmap.mmap:
        if self.memory is None or len(self.memory) < size:
            self._file.truncate(size)
            self.memory = mmap.mmap(self._file.fileno(), size)
        return self.memory


class StagingBuffer(SharedFile):
    """A copy of the whole model, in the checkpoint's layout, from which an engine can reload any tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: StagedTensors = {}
        self._size = 0  # in bytes

    def write(self, slices: Iterable[TensorSlice]) -> None:
        """Applies the slices, one at a time. The first that come must make up every tensor."""
        is_first = not self.tensors
        for each in slices:
            if is_first and each.name not in self.tensors:
                self._allocate(each)
            assert self.memory is not None
            [(_, whole)] = read_staged(self.memory, {each.name: self.tensors[each.name]})
            Placement((0,) * len(each.shape), whole).write(each)
        if is_first:
            self._file.truncate(self._size)  # since the workers pin all of it

    def forget(self) -> None:
        """Undoes a first write that was cut short."""
        self.tensors = {}
        self._size = 0

    def _allocate(self, first: TensorSlice) -> None:
        self.tensors[first.name] = self._size, first.shape, first.dtype
        self._size += _aligned(math.prod(first.shape) * first.values.itemsize)
        if self.memory is None or len(self.memory) < self._size:
            self._at_least(2 * self._size)  # which takes no memory until it is written


def read_staged(memory: mmap.mmap, tensors: StagedTensors) -> Iterator[tuple[str, torch.Tensor]]:
    """A staging buffer's tensors, as views of its memory."""
    for name, (offset, shape, dtype) in tensors.items():
        flat = torch.frombuffer(memory, dtype=dtype_named(dtype), count=math.prod(shape), offset=offset)
        yield name, flat.view(tuple(shape))


class Mailbox(SharedFile):
    """Passes one message after another to any number of processes. Its arrays are copied once, and read in place."""

    def post(self, message: object) -> Letter:
        """Overwrites the last message."""
        buffers: list[pickle.PickleBuffer] = []
        header = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
        parts = [memoryview(header), *(buffer.raw() for buffer in buffers)]
        *offsets, size = accumulate((_aligned(len(part)) for part in parts), initial=0)
        memory = self._at_least(size)
        for offset, part in zip(offsets, parts, strict=True):
            memory[offset : offset + len(part)] = part
        return self.path, [(offset, len(part)) for offset, part in zip(offsets, parts, strict=True)]


def open_letter(letter: Letter) -> Any:
    """A mailbox's message, which is good until the next is posted."""
    path, parts = letter
    with open(path, "rb") as file:
        memory = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    header, *buffers = (memory[offset : offset + size] for offset, size in parts)
    return pickle.loads(header, buffers=buffers)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
