"""A trainer rank's end of a weight update: sends its shard of each version while the next step trains."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from rljob.weights.format import MAX_CHUNK_BYTES, Chunk, SliceKey, TensorSlice, WeightShard, deltas, pack, split

Put = Callable[[Chunk], object]
"""Stores a chunk, and returns its handle. It must copy, as pickling does, since the sender reuses the arrays."""

MAX_DELTAS = 32  # in a row
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class WeightSender:
    """Copies a rank's tensors to the host, and puts them in a store from a thread of its own.

    It is double-buffered: one host copy takes the new version, and the other holds the one before, for the delta.
    """

    def __init__(self, put: Put, chunk_bytes: int = MAX_CHUNK_BYTES, max_deltas: int = MAX_DELTAS) -> None:
        self._put = put
        self._chunk_bytes = chunk_bytes
        self._max_deltas = max_deltas
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="weight-sender")
        self._sending: Future[WeightShard] | None = None
        self._buffers: tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]] = ({}, {})
        self._previous: list[TensorSlice] = []
        self._checksums: dict[SliceKey, int] = {}
        self._delta_sizes: list[int] = []  # since the last snapshot

    def capture(self, version: int, tensors: Iterator[tuple[str, torch.Tensor]]) -> Future[WeightShard]:
        """Returns once the tensors are copied. The future is done when their chunks are in the store."""
        if self._sending:
            self._sending.exception()  # waits; a failure is for that future's holder to report
        buffers = self._buffers[0]
        slices: list[TensorSlice] = []
        accelerator = None
        for name, tensor in tensors:
            if not tensor.is_cpu:
                accelerator = tensor.device
            if name not in buffers:
                buffers[name] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=not tensor.is_cpu)
            # The copy is queued on the training stream, ahead of anything that could overwrite the tensor.
            buffers[name].copy_(tensor.detach(), non_blocking=True)
            bits = buffers[name].view(-1).view(_INTEGERS[tensor.element_size()]).numpy()
            dtype = str(tensor.dtype).removeprefix("torch.")
            slices += split(name, tuple(tensor.shape), dtype, bits, self._chunk_bytes)
        copied = torch.accelerator.current_stream(accelerator).record_event() if accelerator else None
        self._buffers = self._buffers[::-1]
        self._sending = self._thread.submit(self._send, version, slices, copied)
        return self._sending

    def _send(self, version: int, slices: list[TensorSlice], copied: torch.Event | None) -> WeightShard:
        previous = self._previous
        self._previous = []  # so that a snapshot follows a failure
        if copied is not None:
            copied.synchronize()
        delta = self._choose_delta(previous, slices)
        handles = []
        size = 0
        for chunk in pack(version, delta or slices, self._chunk_bytes):
            handles.append(self._put(chunk))
            size += chunk.size
            self._checksums.update((each.key, each.checksum) for each in chunk.slices)
        self._previous = slices
        self._delta_sizes = [*self._delta_sizes, size] if delta else []
        return WeightShard(handles, size, is_snapshot=not delta)

    def _choose_delta(self, previous: list[TensorSlice], slices: list[TensorSlice]) -> list[TensorSlice] | None:
        """Chooses between a delta and a snapshot, which is None. Each rank chooses for its own shard."""
        # A producer that joins late fetches the last snapshot and every delta since, so those are bounded.
        too_many = len(self._delta_sizes) >= self._max_deltas
        too_large = sum(self._delta_sizes) > sum(each.size for each in slices)
        if not previous or too_many or too_large:
            return None
        return deltas(previous, slices, self._checksums)
