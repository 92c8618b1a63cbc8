"""A checkpoint's shards: each rank's boxes of each tensor, which any other layout can read back.

Rank N writes `rank-N.bin`, the boxes' bytes end to end, and then `rank-N.json`, which says where each lies in its whole
tensor. A critic with pods of its own writes `critic-rank-N` beside them. Writing needs no collective, so one rank's
full disk cannot hang the others, and reading unpickles nothing.
"""

import json
import math
import os
import re
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rljob.errors import DamagedCheckpoint, UnfitCheckpoint
from rljob.models.offload import host_buffers, wait_for
from rljob.processes.heartbeat import beat
from rljob.storage import Folder, check_version, versioned


@dataclass(frozen=True)
class Shard:
    """A box within a whole tensor."""

    name: str
    whole_shape: tuple[int, ...]
    offset: tuple[int, ...]  # stored as `corner`
    values: Tensor
    is_lent: bool = False  # it is on the host, and stays as it is until it is written. So it needs no copy


class ShardWriter:
    """Copies a rank's shards to the host, and writes them from a thread of its own."""

    def __init__(self, device: torch.device) -> None:
        self.thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self.keeps_buffers = device.type != "cpu"  # pinning memory takes longer than copying into it
        self._device = device
        self._buffers: list[Tensor] = []
        self._writing: Future[None] | None = None

    def write(self, url: str, stem: str, shards: list[Shard], state: dict[str, Any]) -> Future[None]:
        """Takes shards of the same shapes each time, which may change once it returns unless they are lent."""
        copies = iter(self._copies([shard.values for shard in shards if not shard.is_lent]))
        shards = [shard if shard.is_lent else replace(shard, values=next(copies)) for shard in shards]
        self._writing = self.thread.submit(write_shards, url, stem, shards, state)
        return self._writing

    def _copies(self, tensors: list[Tensor]) -> list[Tensor]:
        if not self.keeps_buffers:
            return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        if not self._writing or not self._writing.done():  # one that has stalled still reads its own
            self._buffers = host_buffers(tensors, self._device)
        for buffer, tensor in zip(self._buffers, tensors, strict=True):
            buffer.copy_(tensor, non_blocking=True)
        wait_for(self._device)
        return self._buffers


def write_shards(url: str, stem: str, shards: list[Shard], state: dict[str, Any]) -> None:
    """Writes one rank's two files. It empties `shards` as it goes, to free their memory."""
    folder = Folder(url)
    index = []
    start = 0
    if folder.is_local:
        os.makedirs(folder.path, exist_ok=True)
    path = f"{folder.path}/{stem}.bin"
    try:
        with open(path, "wb") if folder.is_local else folder.fs.open(path, "wb") as file:
            while shards:
                shard = shards.pop()
                content = shard.values.contiguous().view(-1).view(torch.uint8).numpy().data
                file.write(content)
                index.append(
                    {
                        "name": shard.name,
                        "dtype": str(shard.values.dtype).removeprefix("torch."),
                        "wholeShape": shard.whole_shape,
                        "corner": shard.offset,
                        "shape": shard.values.shape,
                        "bytes": [start, start + len(content)],
                        "crc32": zlib.crc32(content),
                    }
                )
                start += len(content)
                beat()
            if folder.is_local:
                file.flush()
                os.fsync(file.fileno())
    finally:
        shards.clear()  # an error's traceback would keep them alive
    folder.write(f"{stem}.json", json.dumps(versioned({"state": state, "shards": index})).encode())


class SavedShards:
    """Reads a checkpoint's shards, and the `state` that its ranks saved beside them."""

    def __init__(self, url: str) -> None:
        self._folder = Folder(url)
        self._entries: dict[str, list[dict[str, Any]]] = {}
        self.state: dict[str, Any] = {}
        names = [name for name in self._folder.names() if re.fullmatch(r"(critic-)?rank-\d+\.json", name)]
        if not any(name.startswith("rank-") for name in names):
            raise self._damaged("it has no shards")
        with ThreadPoolExecutor(8) as pool:
            for name, content in zip(names, pool.map(self._folder.read, names), strict=True):
                self._add_index(name, content)

    def whole(self, name: str, like: Tensor) -> Tensor:
        """A whole tensor, on the host."""
        tensor = torch.empty_like(like, device="cpu")
        self.fill([Shard(name, tuple(tensor.shape), (0,) * tensor.ndim, tensor)])
        return tensor

    def fill(self, shards: list[Shard]) -> None:
        """Copies the saved values into each shard, from whichever saved shards overlap it."""
        with ThreadPoolExecutor(2 if self._folder.is_local else 8) as pool:
            list(pool.map(self._fill, shards))

    def _add_index(self, name: str, content: bytes) -> None:
        try:
            index = json.loads(content)
            check_version(index, f"The checkpoint {self._folder}")
            self.state |= index["state"]
            for entry in index["shards"]:
                _check_entry(entry)
                self._entries.setdefault(entry["name"], []).append(entry | {"file": name.replace(".json", ".bin")})
        except (ValueError, KeyError, TypeError, AttributeError):
            raise self._damaged(f"{name} is not whole") from None

    def _fill(self, shard: Shard) -> None:
        if shard.name not in self._entries:
            raise UnfitCheckpoint(f"Cannot load {self._folder}: it has no tensor {shard.name}, which the model has.")
        filled = 0
        for entry in self._entries[shard.name]:
            if tuple(entry["wholeShape"]) != shard.whole_shape:
                raise UnfitCheckpoint(
                    f"Cannot load {self._folder}: {shard.name} has the shape {entry['wholeShape']} there, and "
                    f"{list(shard.whole_shape)} in the model."
                )
            boxes = zip(shard.offset, shard.values.shape, entry["corner"], entry["shape"], strict=True)
            overlap = [(max(a, b), min(a + a_size, b + b_size)) for a, a_size, b, b_size in boxes]
            if all(start < end for start, end in overlap):
                _within(shard.values, shard.offset, overlap).copy_(_within(self._read(entry), entry["corner"], overlap))
                filled += math.prod(end - start for start, end in overlap)
        if filled != shard.values.numel():
            raise self._damaged(f"its shards do not add up to {shard.name}")

    def _read(self, entry: dict[str, Any]) -> Tensor:
        start, end = entry["bytes"]
        try:
            content = self._folder.fs.cat_file(f"{self._folder.path}/{entry['file']}", start=start, end=end)
        except FileNotFoundError:
            raise self._damaged(f"{entry['file']} is missing") from None
        if len(content) != end - start or zlib.crc32(content) != entry["crc32"]:
            raise self._damaged(f"{entry['file']} is damaged")
        beat()
        return torch.frombuffer(bytearray(content), dtype=getattr(torch, entry["dtype"])).view(entry["shape"])

    def _damaged(self, reason: str) -> DamagedCheckpoint:
        return DamagedCheckpoint(f"Cannot load {self._folder}: {reason}.")


def _check_entry(entry: dict[str, Any]) -> None:
    """The checksums cover the tensors alone, so damage to the index shows only in its not making sense."""
    start, end = entry["bytes"]
    boxes = zip(entry["corner"], entry["shape"], entry["wholeShape"], strict=True)
    is_inside = all(0 <= corner <= whole - size for corner, size, whole in boxes)
    size = math.prod(entry["shape"]) * getattr(torch, entry["dtype"]).itemsize
    if not is_inside or end - start != size or "crc32" not in entry:
        raise ValueError(entry["name"])


def _within(values: Tensor, corner: tuple[int, ...], box: list[tuple[int, int]]) -> Tensor:
    return values[tuple(slice(start - origin, end - origin) for origin, (start, end) in zip(corner, box, strict=True))]
