"""The format of a weight version: a snapshot or an exact sparse delta, as tensor slices in chunks.

**Slices.** A slice is a box of one tensor, under the checkpoint's name and in the checkpoint's layout: `extent`
elements from `offset`, along each dimension. Each trainer rank publishes the boxes of its own shards. A version's boxes
cover each tensor exactly once, and are the same in every version of one group of trainers. A row-parallel shard is a
range of columns, so a box need not be contiguous in its tensor.

**Snapshots and deltas.** A snapshot's slice has all the values of its box, in row-major order. A delta's has those that
changed and a few that did not, each with its gap from the one before, counted in that order from the box's start. Each
rank chooses for itself, so one version may have both kinds. Values travel as their bits, in integer arrays, so that
nothing is rounded and NumPy can carry bfloat16.

**Checks.** `digest` is a hash of the slice as it was sent. `checksum` is that of the whole box in this version, as the
trainer's device computed it (see `checksum.py`), and a delta's `base` is that of the box that it applies to. The
checksums of a tensor's boxes add up to the tensor's, so an engine can prove what it holds however it divides it.

**Adapters.** With LoRA a version has only the adapter, in float32 and unscaled. The names are those of peft, for the
class that is trained and without the `base_model.model.` of its files: `model.layers.0.mlp.up_proj.lora_A.weight`. The
experts' factors are as `LoraExperts` has them, such as `model.layers.0.mlp.experts.lora_A.down_proj`. An engine serves
the adapter as such, or merges it into the base model's weights by itself.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

MAX_CHUNK_BYTES = 512_000_000
CHUNKS_AHEAD = 8  # that a producer fetches while it applies one
MAX_PATCH_BYTES = 32 * 2**30  # of the deltas that vLLM takes as patches in one update, and so holds at once
GAP_BYTES = 2
MAX_GAP = 2**16 - 1

Bits = NDArray[np.signedinteger]
Index = tuple[int, ...]  # a number for each dimension
SliceKey = tuple[str, Index]  # a slice's name and offset


@dataclass(frozen=True)
class TensorSlice:
    """A box of one tensor: all its elements in a snapshot, or those that changed in a delta."""

    name: str  # the checkpoint's own
    shape: Index  # of the whole tensor
    dtype: str  # torch's name for it
    offset: Index
    extent: Index
    values: Bits  # [elements]
    gaps: NDArray[np.uint16] | None = None  # [elements], to each value's position from the last; None in a snapshot
    checksum: int = 0  # of the box, in this version
    base: int | None = None  # the checksum of the box that a delta applies to
    digest: int = 0  # of all the above

    @property
    def key(self) -> SliceKey:
        return self.name, self.offset

    @property
    def size(self) -> int:
        return self.values.nbytes + (0 if self.gaps is None else self.gaps.nbytes)

    @property
    def box(self) -> tuple[slice, ...]:
        return box_at(self.offset, self.extent)

    def positions(self) -> slice | NDArray[np.int64]:
        """Where the values belong in the flattened whole tensor."""
        start = sum(first * math.prod(self.shape[dim + 1 :]) for dim, first in enumerate(self.offset))
        is_contiguous = self.extent[1:] == self.shape[1:]
        if self.gaps is None and is_contiguous:
            return slice(start, start + len(self.values))
        inside = np.arange(len(self.values)) if self.gaps is None else np.cumsum(self.gaps, dtype=np.int64)
        if not is_contiguous:
            inside = np.ravel_multi_index(np.unravel_index(inside, self.extent), self.shape)
        inside += start
        return inside

    def compute_digest(self) -> int:
        header = self.name, self.shape, self.dtype, self.offset, self.extent, self.checksum, self.base
        digest = xxhash.xxh3_64(repr(header).encode())
        digest.update(self.values.data)
        if self.gaps is not None:
            digest.update(self.gaps.data)
        return digest.intdigest()


@dataclass(frozen=True)
class Chunk:
    """The unit of transfer: some slices of one version."""

    version: int
    slices: tuple[TensorSlice, ...]

    @property
    def size(self) -> int:
        return sum(each.size for each in self.slices)


@dataclass(frozen=True)
class WeightShard:
    """What one rank published of one version."""

    handles: list[Any]  # of its chunks, each of which lives as long as someone holds its handle
    size: int  # in bytes
    is_snapshot: bool  # True if it needs no earlier version


def box_at(offset: Index, extent: Index) -> tuple[slice, ...]:
    """The index that takes a box out of a tensor."""
    return tuple(slice(start, start + size) for start, size in zip(offset, extent, strict=True))


def pack(version: int, slices: Iterable[TensorSlice], limit: int) -> Iterator[Chunk]:
    """Gives the slices their digests, and packs them in chunks of at most `limit` bytes."""
    held: list[TensorSlice] = []
    size = 0
    for each in slices:
        if held and size + each.size > limit:
            yield Chunk(version, tuple(held))
            held = []
            size = 0
        held.append(replace(each, digest=each.compute_digest()))
        size += each.size
    if held:
        yield Chunk(version, tuple(held))
