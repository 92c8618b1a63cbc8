"""Finds what changed in a rank's shards since it last published them, on the device that holds them.

The shards are laid end to end in blocks, so that one kernel serves many small tensors and scratch memory stays bounded.
Nothing here waits for the device.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from rljob.weights.checksum import checksum
from rljob.weights.format import MAX_GAP, StoredShard, bits_of, split

BLOCK_ELEMENTS = 2**24


def in_blocks(shards: Iterable[StoredShard], limit: int) -> Iterator[list[StoredShard]]:
    """Cuts the shards into boxes, and groups those of one dtype into blocks of at most `limit` elements."""
    block: list[StoredShard] = []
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


class Baseline:
    """The bits that a block had when it was last published. Each method takes the block's boxes as they are now."""

    def __init__(self, boxes: Sequence[StoredShard], device: torch.device) -> None:
        self.lengths = [box.values.numel() for box in boxes]
        self.bits = bits_of(torch.empty(sum(self.lengths), dtype=boxes[0].dtype, device=device))  # [elements]
        bounds = list(accumulate(self.lengths, initial=0))
        self._starts = torch.tensor(bounds[:-1], device=device)  # [boxes]
        # Sending a few unchanged elements lets every gap fit in two bytes, and gives each box a first one of zero.
        ranges = map(range, bounds[:-1], bounds[1:], [MAX_GAP] * len(boxes))
        self._always_sent = torch.tensor([position for each in ranges for position in each], device=device)

    def count_changes(self, boxes: Sequence[StoredShard]) -> Tensor:
        """The number of values that a delta would have, int64 []."""
        return torch.count_nonzero(self._changed(self._cast(boxes, torch.empty_like(self.bits))))

    def take_all(self, boxes: Sequence[StoredShard]) -> None:
        """Moves on to the boxes' values."""
        self._cast(boxes, self.bits)

    def take_changes(self, boxes: Sequence[StoredShard], count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Moves on to the boxes' values. Returns the delta's values and gaps, [count], and each box's first, [boxes].

        The gaps are the bits of uint16, which few kernels support.
        """
        new = self._cast(boxes, torch.empty_like(self.bits))
        positions = torch.nonzero_static(self._changed(new), size=count).squeeze(1)
        self.bits.copy_(new)
        firsts = torch.searchsorted(positions, self._starts)
        gaps = positions.diff(prepend=positions[:1]).to(torch.int16).index_fill_(0, firsts, 0)
        return new.index_select(0, positions), gaps, firsts

    def checksums(self, boxes: Sequence[StoredShard]) -> Tensor:
        """The checksum of each box as it was last taken, int64 [boxes]."""
        parts = zip(boxes, self.bits.split(self.lengths), strict=True)
        return torch.stack([checksum(bits.view(box.values.shape), box.offset) for box, bits in parts])

    def _cast(self, boxes: Sequence[StoredShard], bits: Tensor) -> Tensor:
        for box, place in zip(boxes, bits.view(boxes[0].dtype).split(self.lengths), strict=True):
            place.view(box.values.shape).copy_(box.values, non_blocking=not place.is_cpu)
        return bits

    def _changed(self, new: Tensor) -> Tensor:
        return (new != self.bits).index_fill_(0, self._always_sent, True)
