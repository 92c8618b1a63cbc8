"""A trainer rank's end of a weight update: sends its shard of each version while the next step trains."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rljob.weights.delta import BLOCK_ELEMENTS, Baseline, in_blocks
from rljob.weights.format import (
    GAP_BYTES,
    MAX_CHUNK_BYTES,
    Chunk,
    SliceKey,
    StoredShard,
    TensorSlice,
    WeightShard,
    pack,
)

Put = Callable[[Chunk], object]
"""Stores a chunk, and returns its handle. It must copy, as pickling does, since the sender reuses the arrays."""

MAX_DELTAS = 32  # in a row
_ALIGNMENT = 8  # bytes


class _Found(NamedTuple):
    """One block's share of a version, in host memory."""

    slices: list[TensorSlice]  # [boxes], still without values
    checksums: Tensor  # [boxes]
    values: Tensor  # [elements]
    gaps: Tensor | None = None  # [elements], in a delta
    firsts: Tensor | None = None  # [boxes]: where each box's elements begin, in a delta


class _Outbox:
    """The host memory that one version after another is copied into. It is pinned, so no copy waits for the device."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._memory = torch.empty(size, dtype=torch.uint8, pin_memory=device.type != "cpu")
        self.used = 0  # bytes

    def copy(self, tensor: Tensor) -> Tensor:
        place = self._memory[self.used : self.used + tensor.nbytes].view(tensor.dtype)
        self.used += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        return place.copy_(tensor, non_blocking=True)


class WeightSender:
    """Finds a rank's delta on its device, copies only that to the host, and stores it from a thread of its own."""

    def __init__(self, put: Put, chunk_bytes: int = MAX_CHUNK_BYTES, max_deltas: int = MAX_DELTAS) -> None:
        self._put = put
        self._chunk_bytes = chunk_bytes
        self._max_deltas = max_deltas
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="weight-sender")
        self._sending: Future[WeightShard] | None = None
        self._baselines: list[Baseline] = []  # one for each block
        self._checksums: dict[SliceKey, int] = {}  # of the baselines, if they reached the store
        self._delta_sizes: list[int] = []  # since the last snapshot

    @property
    def published(self) -> list[Tensor]:
        """The last version's bits, on the device. Only `capture` uses them, so they may be offloaded in between."""
        return [baseline.bits for baseline in self._baselines]

    def capture(self, version: int, shards: Iterable[StoredShard]) -> Future[WeightShard]:
        """Takes the same boxes each time, which may change once it returns. The future is done when they are stored."""
        shards = list(shards)
        if self._sending:
            self._sending.exception()  # waits; a failure is for that future's holder to report
        bases = self._checksums
        self._checksums = {}  # so that a snapshot follows a failure
        widest = max((shard.dtype.itemsize for shard in shards), default=0)
        blocks = list(in_blocks(shards, min(BLOCK_ELEMENTS, self._chunk_bytes // (widest + GAP_BYTES))))
        if not self._sending:
            self._allocate(blocks)
        counts = self._choose_delta(blocks) if bases else None
        self._outbox.used = 0
        found = [self._find(*each) for each in zip(self._baselines, blocks, counts or [0] * len(blocks), strict=True)]
        # The copies are queued on the training stream, ahead of anything that could overwrite the weights.
        copied = None if self._device.type == "cpu" else torch.accelerator.current_stream(self._device).record_event()
        self._sending = self._thread.submit(self._send, version, found, bases if counts else None, copied)
        return self._sending

    def _allocate(self, blocks: Sequence[Sequence[StoredShard]]) -> None:
        boxes = [box for block in blocks for box in block]
        self._device = next((box.values.device for box in boxes if not box.values.is_cpu), torch.device("cpu"))
        self._baselines = [Baseline(block, self._device) for block in blocks]
        self._snapshot_size = sum(baseline.bits.nbytes for baseline in self._baselines)
        # A box also has a checksum and a first element, and a block's values and gaps are each aligned.
        self._outbox = _Outbox(self._snapshot_size + 4 * _ALIGNMENT * len(boxes), self._device)

    def _choose_delta(self, blocks: Sequence[Sequence[StoredShard]]) -> list[int] | None:
        """Each block's number of values in a delta, or None for a snapshot. This is a capture's one wait."""
        # A producer that joins late fetches the last snapshot and every delta since, so those are bounded.
        if len(self._delta_sizes) >= self._max_deltas or sum(self._delta_sizes) > self._snapshot_size:
            return None
        counts = torch.stack(list(map(Baseline.count_changes, self._baselines, blocks))).tolist()
        size = sum(count * (block[0].dtype.itemsize + GAP_BYTES) for count, block in zip(counts, blocks, strict=True))
        return counts if size < self._snapshot_size else None

    def _find(self, baseline: Baseline, boxes: Sequence[StoredShard], count: int) -> _Found:
        """Queues the work for one block: a delta of `count` values, or a snapshot if that is zero."""
        if count:
            parts: Sequence[Tensor] = baseline.take_changes(boxes, count)
        else:
            baseline.take_all(boxes)
            parts = [baseline.bits]
        return _Found(list(map(_blank_slice, boxes)), *map(self._outbox.copy, [baseline.checksums(boxes), *parts]))

    def _send(
        self, version: int, found: list[_Found], bases: dict[SliceKey, int] | None, copied: torch.Event | None
    ) -> WeightShard:
        if copied is not None:
            copied.synchronize()
        slices = [each for block in found for each in _filled_slices(block, bases or {})]
        handles = [self._put(chunk) for chunk in pack(version, slices, self._chunk_bytes)]
        size = sum(each.size for each in slices)
        self._checksums = {each.key: each.checksum for each in slices}
        self._delta_sizes = [*self._delta_sizes, size] if bases else []
        return WeightShard(handles, size, is_snapshot=not bases)


def _blank_slice(box: StoredShard) -> TensorSlice:
    dtype = str(box.dtype).removeprefix("torch.")
    return TensorSlice(box.name, box.shape, dtype, box.offset, tuple(box.values.shape), np.empty(0, np.int8))


def _filled_slices(found: _Found, bases: dict[SliceKey, int]) -> Iterator[TensorSlice]:
    """A block's slices, as views of the outbox."""
    if found.firsts is None or found.gaps is None:
        cuts = np.cumsum([np.prod(each.extent, dtype=np.int64) for each in found.slices[:-1]], dtype=np.int64)
        gaps: Sequence = [None] * len(found.slices)
    else:
        cuts = found.firsts.numpy()[1:]
        gaps = np.split(found.gaps.numpy().view(np.uint16), cuts)
    values = np.split(found.values.numpy(), cuts)
    for index, (each, checksum) in enumerate(zip(found.slices, found.checksums.tolist(), strict=True)):
        yield replace(each, values=values[index], gaps=gaps[index], checksum=checksum, base=bases.get(each.key))
