"""Publishes one rank's share of each weight version while the next step trains."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from rljob.weights.format import MAX_CHUNK_BYTES, ChunkStore, SliceKey, TensorSlice, WeightShard, deltas, pack, split

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class WeightSender:
    """Holds two host copies of the share, which take turns at being the latest capture and the one before."""

    def __init__(self, store: ChunkStore, chunk_bytes: int = MAX_CHUNK_BYTES) -> None:
        self._store = store
        self._chunk_bytes = chunk_bytes
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="publisher")
        self._pending: Future[WeightShard] | None = None
        self._buffers: tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]] = ({}, {})
        self._previous: list[TensorSlice] = []
        self._checksums: dict[SliceKey, int] = {}

    def capture(self, version: int, tensors: Iterator[tuple[str, torch.Tensor]], whole: bool) -> Future[WeightShard]:
        """Copies the tensors to the host and returns. With `whole`, the version is a snapshot whatever its size."""
        if self._pending:
            self._pending.exception()  # waits; a failure is for that future's holder to report
        buffers = self._buffers[0]
        pieces: list[TensorSlice] = []
        device = torch.device("cpu")
        for name, tensor in tensors:
            device = device if tensor.is_cpu else tensor.device
            if name not in buffers:
                buffers[name] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=not tensor.is_cpu)
            # The copy is queued on the training stream, ahead of anything that could overwrite the tensor.
            buffers[name].copy_(tensor.detach(), non_blocking=True)
            bits = buffers[name].view(-1).view(_INTEGERS[tensor.element_size()]).numpy()
            pieces += split(
                name, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), bits, self._chunk_bytes
            )
        copied = None if device.type == "cpu" else torch.accelerator.current_stream(device).record_event()
        self._buffers = self._buffers[::-1]
        self._pending = self._thread.submit(self._publish, version, pieces, whole, copied)
        return self._pending

    def _publish(self, version: int, pieces: list[TensorSlice], whole: bool, copied: torch.Event | None) -> WeightShard:
        previous, self._previous = self._previous, []  # so that a snapshot follows a failure
        if copied is not None:
            copied.synchronize()
        sparse = deltas(previous, pieces, self._checksums) if previous and not whole else None
        handles, size = [], 0
        for chunk in pack(version, sparse or pieces, self._chunk_bytes):
            handles.append(self._store.put(chunk))
            size += chunk.size
            self._checksums.update((piece.key, piece.checksum) for piece in chunk.slices)
        self._previous = pieces
        return WeightShard(handles, size, is_snapshot=sparse is None)
