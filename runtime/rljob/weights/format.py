"""The format of a weight version: a snapshot or an exact sparse delta, as tensor slices in chunks.

Weights travel as their bits, in integer arrays, so that nothing is rounded and NumPy can carry bfloat16.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

MAX_CHUNK_BYTES = 512_000_000
_GAP_BYTES = 2
_MAX_GAP = 2**16 - 1

Bits = NDArray[np.signedinteger]
SliceKey = tuple[str, int]  # a slice's name and start, which are the same in every version


@dataclass(frozen=True)
class TensorSlice:
    """A contiguous range of one flattened tensor: all its elements in a snapshot, or those that changed in a delta."""

    name: str  # the checkpoint's own
    shape: tuple[int, ...]  # of the whole tensor
    dtype: str  # torch's name for it
    start: int
    values: Bits  # [elements]
    gaps: NDArray[np.uint16] | None = None  # [elements], from each value's position to the next; None in a snapshot
    base: int | None = None  # the checksum of the slice that a delta applies to
    checksum: int = 0  # covers `base`, so it names the slice's whole history

    @property
    def key(self) -> SliceKey:
        return self.name, self.start

    @property
    def size(self) -> int:
        return self.values.nbytes + (0 if self.gaps is None else self.gaps.nbytes)

    def positions(self) -> slice | NDArray[np.int64]:
        """Where the values belong in the flattened tensor."""
        if self.gaps is None:
            return slice(self.start, self.start + len(self.values))
        return self.start + np.cumsum(self.gaps, dtype=np.int64)

    def digest(self) -> int:
        digest = xxhash.xxh3_64(repr((self.name, self.shape, self.dtype, self.start, self.base)).encode())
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


def split(name: str, shape: tuple[int, ...], dtype: str, bits: Bits, limit: int) -> Iterator[TensorSlice]:
    """Cuts a flattened tensor into slices that are views of it. Neither they nor their deltas exceed `limit` bytes."""
    length = limit // (bits.itemsize + _GAP_BYTES)
    for start in range(0, len(bits), length):
        yield TensorSlice(name, shape, dtype, start, bits[start : start + length])


def deltas(
    old: Sequence[TensorSlice], new: Sequence[TensorSlice], checksums: Mapping[SliceKey, int]
) -> list[TensorSlice] | None:
    """The deltas from `old`, which was sent with these checksums, to `new`. None unless they are smaller than `new`."""
    # Counting first is cheap, and spares building a delta that would be thrown away.
    room = sum(each.size for each in new)
    for before, after in zip(old, new, strict=True):
        room -= int(np.count_nonzero(_changed(before, after))) * (after.values.itemsize + _GAP_BYTES)
        if room <= 0:
            return None
    slices = []
    for before, after in zip(old, new, strict=True):
        positions = np.flatnonzero(_changed(before, after))
        gaps = np.diff(positions, prepend=0).astype(np.uint16)
        slices.append(replace(after, values=after.values[positions], gaps=gaps, base=checksums[after.key]))
    return slices


def _changed(before: TensorSlice, after: TensorSlice) -> NDArray[np.bool_]:
    changed = before.values != after.values
    changed[::_MAX_GAP] = True  # sending a few unchanged elements lets every gap fit in two bytes
    return changed


def pack(version: int, slices: Iterable[TensorSlice], limit: int) -> Iterator[Chunk]:
    """Gives the slices their checksums, and packs them in chunks of at most `limit` bytes."""
    held: list[TensorSlice] = []
    size = 0
    for each in slices:
        if held and size + each.size > limit:
            yield Chunk(version, tuple(held))
            held = []
            size = 0
        held.append(replace(each, checksum=each.digest()))
        size += each.size
    if held:
        yield Chunk(version, tuple(held))
