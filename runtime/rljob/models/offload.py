"""CPU offload: moves tensors between an accelerator and pinned host memory, which is allocated once."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor, UntypedStorage

_ALIGNMENT = 64  # bytes


def host_buffers(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Empty contiguous tensors like these on the host, in one allocation that is pinned for copies with `device`."""
    starts = [0, *accumulate(tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors)]
    memory = torch.empty(starts.pop(), dtype=torch.uint8, pin_memory=device.type != "cpu")
    return [
        memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for start, tensor in zip(starts, tensors, strict=True)
    ]


def wait_for(device: torch.device) -> None:
    """Returns once the device has done all that is queued. Until then, a non-blocking copy has not arrived."""
    if device.type != "cpu":
        torch.accelerator.synchronize()


class CpuOffload:
    """Moves tensors to the host and back. It frees and refills their storages, so all views of them stay valid."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies: dict[UntypedStorage, Tensor] = {}  # [elements], by the device's own storage
        self._offloaded: list[Tensor] = []  # [elements]: a view of each freed storage

    def offload(self, changing: Iterable[Tensor], frozen: Iterable[Tensor]) -> None:
        """What is frozen is copied only the first time. None of the tensors may be used until `onload`."""
        if self._offloaded:
            return
        outdated = _whole_storages(changing)
        wholes = _whole_storages(frozen) | outdated
        if not wholes:
            return
        if wholes.keys() != self._copies.keys():  # FSDP replaces some storages on first use
            self._copies = {}
            self._copies = dict(zip(wholes, host_buffers(list(wholes.values()), self._device), strict=True))
            outdated = wholes
        for storage, whole in outdated.items():
            self._copies[storage].copy_(whole, non_blocking=True)
        wait_for(self._device)
        for storage, whole in wholes.items():
            storage.resize_(0)
            self._offloaded.append(whole)

    def onload(self) -> None:
        if not self._offloaded:
            return
        while self._offloaded:
            whole = self._offloaded[-1]
            copy = self._copies[whole.untyped_storage()]
            whole.untyped_storage().resize_(copy.nbytes)
            whole.copy_(copy, non_blocking=True)
            self._offloaded.pop()  # only now, as the device may have had no room
        wait_for(self._device)

    def readable(self, tensor: Tensor) -> Tensor:
        """The tensor itself, or while it is offloaded, a view of its values on the host."""
        storage = tensor.untyped_storage()
        if storage.nbytes() or storage not in self._copies:
            return tensor
        copy = self._copies[storage]
        return copy.as_strided(tensor.shape, tensor.stride(), copy.storage_offset() + tensor.storage_offset())


def _whole_storages(tensors: Iterable[Tensor]) -> dict[UntypedStorage, Tensor]:
    """A flat view of all of each tensor's storage. One that NumPy has seen cannot be freed, and is on the host."""
    return {
        storage: tensor.data.as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0)
        for tensor in tensors
        if (storage := tensor.untyped_storage()).nbytes() and storage.resizable()
    }
