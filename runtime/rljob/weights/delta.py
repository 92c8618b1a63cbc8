"""Finds what changed in a rank's shards since it last published them, on the device that holds them.

The shards are laid end to end in blocks, so that one kernel serves many small tensors and scratch memory stays bounded.
No method of a `Baseline` waits for the device.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rljob.weights.checksum import checksum
from rljob.weights.format import MAX_GAP
from rljob.weights.tensors import StoredShard, bits_of, split

BLOCK_ELEMENTS = 2**24

Block = list[StoredShard]  # boxes of one dtype


def in_blocks(shards: Iterable[StoredShard], limit: int) -> Iterator[Block]:
    """Cuts the shards into boxes, and groups those of one dtype into blocks of at most `limit` elements."""
    block: Block = []
    room = limit
    for shard in sorted(shards, key=lambda shard: str(shard.dtype)):
        for values, offset in split(shard.values.detach(), shard.offset, limit):
            if block and (values.numel() > room or shard.dtype != block[0].dtype):
                yield block
                block = []
                room = limit
            if values.numel():
                block.append(shard._replace(values=values, offset=offset))
                room -= values.numel()
    if block:
        yield block


class Taken(NamedTuple):
    """One block's part of a version."""

    checksums: Tensor  # [boxes]
    firsts: Tensor  # [boxes]: where each box's values begin
    values: Tensor  # [values]
    gaps: Tensor | None = None  # [values], in a delta: the bits of uint16, which few kernels support


class Baseline:
    """The bits that a block had when it was last published. Each method takes the block's boxes as they are now."""

    def __init__(self, boxes: Block, device: torch.device) -> None:
        self._lengths = [box.values.numel() for box in boxes]
        self.bits = bits_of(torch.empty(sum(self._lengths), dtype=boxes[0].dtype, device=device))  # [elements]
        bounds = list(accumulate(self._lengths, initial=0))
        self._starts = torch.tensor(bounds[:-1], device=device)  # [boxes]
        # Sending a few unchanged elements lets every gap fit in two bytes, and gives each box a first one of zero.
        always_sent = [position for start, stop in pairwise(bounds) for position in range(start, stop, MAX_GAP)]
        self._always_sent = torch.tensor(always_sent, device=device)

    def count_changes(self, boxes: Block) -> Tensor:
        """The number of values that a delta would have, int64 []."""
        return torch.count_nonzero(self._changed(self._cast(boxes, torch.empty_like(self.bits))))

    def take_all(self, boxes: Block) -> Taken:
        """Moves on to the boxes' values, and returns a snapshot of them."""
        self._cast(boxes, self.bits)
        return Taken(self._checksums(boxes), self._starts, self.bits)

    def take_changes(self, boxes: Block, count: int) -> Taken:
        """Moves on to the boxes' values, and returns the delta that leads there. `count` is from `count_changes`."""
        new = self._cast(boxes, torch.empty_like(self.bits))
        positions = torch.nonzero_static(self._changed(new), size=count).squeeze(1)
        self.bits.copy_(new)
        firsts = torch.searchsorted(positions, self._starts)
        gaps = positions.diff(prepend=positions[:1]).to(torch.int16).index_fill_(0, firsts, 0)
        return Taken(self._checksums(boxes), firsts, new.index_select(0, positions), gaps)

    def _checksums(self, boxes: Block) -> Tensor:
        """From all the new bits and not from the delta, so that an engine's check also proves the delta."""
        parts = zip(boxes, self.bits.split(self._lengths), strict=True)
        return torch.stack([checksum(bits.view(box.values.shape), box.offset) for box, bits in parts])

    def _cast(self, boxes: Block, bits: Tensor) -> Tensor:
        for box, place in zip(boxes, bits.view(boxes[0].dtype).split(self._lengths), strict=True):
            place.view(box.values.shape).copy_(box.values, non_blocking=not place.is_cpu)
        return bits

    def _changed(self, new: Tensor) -> Tensor:
        return (new != self.bits).index_fill_(0, self._always_sent, True)


def delta_unsupported_reason(device: torch.device) -> str | None:
    """The start-up check: why this device cannot find deltas, if it differs from NumPy on a small one."""
    generator = torch.Generator().manual_seed(0)
    old = torch.randn(700, 300, generator=generator)
    new = old + (torch.rand(old.shape, generator=generator) < 0.02)
    expected = bits_of(new.T.bfloat16())
    rebuilt = bits_of(old.T.bfloat16()).flatten().numpy()
    try:
        before = [StoredShard("trial", (305, 707), (5, 7), old.to(device).T, torch.bfloat16)]
        after = [before[0]._replace(values=new.to(device).T)]
        baseline = Baseline(before, device)
        baseline.take_all(before)
        taken = baseline.take_changes(after, int(baseline.count_changes(after)))
        assert taken.gaps is not None
        rebuilt[np.cumsum(taken.gaps.cpu().numpy().view(np.uint16), dtype=np.int64)] = taken.values.cpu().numpy()
    except (RuntimeError, IndexError) as error:
        return f"a trial on the device failed: {error}"
    if not np.array_equal(rebuilt, expected.flatten().numpy()):
        return "a trial on the device gave a wrong delta"
    if int(taken.checksums) != int(checksum(expected, (5, 7))):
        return "a trial on the device gave a wrong checksum"
    return None
