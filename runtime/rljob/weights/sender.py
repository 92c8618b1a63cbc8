"""A trainer rank's end of a weight update: sends its shard of each version while the next step trains."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, pairwise, starmap

import numpy as np
import torch
from torch import Tensor

from rljob.models.offload import CpuOffload
from rljob.weights.delta import BLOCK_ELEMENTS, Baseline, Block, Taken, delta_unsupported_reason, in_blocks
from rljob.weights.format import GAP_BYTES, MAX_CHUNK_BYTES, Chunk, SliceKey, TensorSlice, WeightShard, pack
from rljob.weights.tensors import StoredShard
from rljob_api.training import WeightDelta

Put = Callable[[Chunk], object]
"""Stores a chunk, and returns its handle. It must copy, as pickling does, since the sender reuses the arrays."""

MAX_DELTAS = 32  # in a row
_ALIGNMENT = 8  # bytes
_HOST = torch.device("cpu")


class _Outbox:
    """The host memory that one version after another is copied into. It is pinned, so no copy waits for the device."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._memory = torch.empty(size, dtype=torch.uint8, pin_memory=device.type != "cpu")
        self.used = 0  # bytes

    def copy(self, taken: Taken) -> Taken:
        """Queues the copies on the training stream, ahead of anything that could overwrite their sources."""
        return Taken(*(self._copy(tensor) for tensor in taken if tensor is not None))

    def _copy(self, tensor: Tensor) -> Tensor:
        place = self._memory[self.used : self.used + tensor.nbytes].view(tensor.dtype)
        self.used += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        return place.copy_(tensor, non_blocking=True)


class WeightSender:
    """Finds a rank's delta on its device, copies only that to the host, and stores it from a thread of its own."""

    def __init__(
        self,
        put: Put,
        chunk_bytes: int = MAX_CHUNK_BYTES,
        max_deltas: int = MAX_DELTAS,
        mode: WeightDelta = "device",
    ) -> None:
        self._put = put
        self._chunk_bytes = chunk_bytes
        self._max_deltas = max_deltas
        self._mode = mode
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="weight-sender")
        self._sending: Future[WeightShard] | None = None
        self._baselines: list[Baseline] = []  # one for each block
        self._checksums: dict[SliceKey, int] = {}  # of the baselines, if they reached the store
        self._delta_sizes: list[int] = []  # since the last snapshot

    @property
    def published(self) -> list[Tensor]:
        """The last version's bits, if they stay on the device. The caller may offload them until the next capture."""
        return [baseline.bits for baseline in self._baselines if self._mode == "device"]

    def check(self, device: torch.device) -> list[str]:
        """The start-up check, before the first capture. Falls back to the host if need be, and returns notices."""
        reason = None if self._mode == "host" else delta_unsupported_reason(device)
        if not reason:
            return []
        self._mode = "host"
        return [f"Comparing weight versions on the host, which is slower, because {reason}."]

    def capture(self, version: int, shards: Iterable[StoredShard]) -> Future[WeightShard]:
        """Takes the same boxes each time, which may change once it returns. The future is done when they are stored."""
        shards = list(shards)
        blocks = self._in_blocks([shard for shard in shards if not shard.is_frozen])
        if self._sending:
            self._sending.exception()  # waits; a failure is for that future's holder to report
        else:
            self._allocate(blocks, self._in_blocks([shard for shard in shards if shard.is_frozen]))
        bases = self._checksums
        self._checksums = {}  # so that a snapshot follows a failure
        self._offload.onload()  # between steps there are no gradients, so there is room
        counts = self._choose_delta(blocks) if bases else None

        self._outbox.used = 0
        taken = []
        for index, (baseline, boxes) in enumerate(zip(self._baselines, blocks, strict=True)):
            on_device = baseline.take_all(boxes) if counts is None else baseline.take_changes(boxes, counts[index])
            taken.append(self._outbox.copy(on_device))
        copied = None if self._device.type == "cpu" else torch.accelerator.current_stream(self._device).record_event()
        self._sending = self._thread.submit(self._send, version, taken, {} if counts is None else bases, copied)
        if self._mode == "offload":
            self._offload.offload([baseline.bits for baseline in self._baselines], frozen=[])
        return self._sending

    def _in_blocks(self, shards: Sequence[StoredShard]) -> list[Block]:
        """Neither a box nor its delta exceeds a chunk."""
        widest = max((shard.dtype.itemsize for shard in shards), default=0)
        return list(in_blocks(shards, min(BLOCK_ELEMENTS, self._chunk_bytes // (widest + GAP_BYTES))))

    def _allocate(self, blocks: Sequence[Block], frozen: Sequence[Block]) -> None:
        boxes = list(chain(*blocks))
        self._device = boxes[0].values.device if boxes and self._mode != "host" else _HOST
        self._baselines = [Baseline(block, self._device) for block in blocks]
        self._offload = CpuOffload(self._device)
        self._blanks = list(map(_blank_slices, blocks))
        self._snapshot_size = sum(baseline.bits.nbytes for baseline in self._baselines)
        # A box also has a checksum and a first value, and a block's values and gaps are each aligned.
        self._outbox = _Outbox(self._snapshot_size + 4 * _ALIGNMENT * len(boxes), self._device)
        self._frozen: list[TensorSlice] = []  # read once, and kept on the host
        for block in frozen:
            self._frozen += _filled(_blank_slices(block), Baseline(block, _HOST).take_all(block))

    def _choose_delta(self, blocks: Sequence[Block]) -> list[int] | None:
        """Each block's number of values in a delta, or None for a snapshot. This is the one wait for the device."""
        # A producer that joins late fetches the last snapshot and every delta since, so those are bounded. By the
        # same bounds, snapshots add to a step no more on average than a delta does, or a 33rd of the weights.
        if not blocks or len(self._delta_sizes) >= self._max_deltas or sum(self._delta_sizes) > self._snapshot_size:
            return None
        counts = torch.stack(list(map(Baseline.count_changes, self._baselines, blocks))).tolist()
        size = sum(count * (block[0].dtype.itemsize + GAP_BYTES) for count, block in zip(counts, blocks, strict=True))
        return counts if size < self._snapshot_size else None

    def _send(
        self, version: int, taken: list[Taken], bases: dict[SliceKey, int], copied: torch.Event | None
    ) -> WeightShard:
        """A snapshot has no `bases`."""
        if copied is not None:
            copied.synchronize()
        slices = list(chain(*map(_filled, self._blanks, taken)))
        if bases:
            slices += [replace(each, values=each.values[:1], gaps=np.zeros(1, np.uint16)) for each in self._frozen]
            slices = [replace(each, base=bases[each.key]) for each in slices]
        else:
            slices += self._frozen
        handles = [self._put(chunk) for chunk in pack(version, slices, self._chunk_bytes)]
        size = sum(each.size for each in slices)
        self._checksums = {each.key: each.checksum for each in slices}
        self._delta_sizes = [*self._delta_sizes, size] if bases else []
        return WeightShard(handles, size, is_snapshot=not bases)


def _blank_slices(boxes: Block) -> list[TensorSlice]:
    """A block's slices, still without values."""
    dtype = str(boxes[0].dtype).removeprefix("torch.")
    nothing = np.empty(0, np.int8)
    return [TensorSlice(box.name, box.shape, dtype, box.offset, tuple(box.values.shape), nothing) for box in boxes]


def _filled(blanks: Sequence[TensorSlice], taken: Taken) -> Iterator[TensorSlice]:
    """A block's slices, as views of what was taken. That must be on the host."""
    values = taken.values.numpy()
    gaps = None if taken.gaps is None else taken.gaps.numpy().view(np.uint16)
    parts = starmap(slice, pairwise([*taken.firsts.tolist(), len(values)]))
    for each, part, checksum in zip(blanks, parts, taken.checksums.tolist(), strict=True):
        yield replace(each, values=values[part], gaps=None if gaps is None else gaps[part], checksum=checksum)
