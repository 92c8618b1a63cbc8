"""Copies arrays to a device without making the host wait."""

from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ALIGNMENT = 64  # bytes. Compiled kernels copy an input that is not aligned


def to_device(device: torch.device, *arrays: NDArray) -> list[Tensor]:
    """The arrays as tensors, by one copy from pinned memory. From pageable memory each would wait for the device."""
    starts = [0, *accumulate(array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays)]
    places = [slice(start, start + array.nbytes) for start, array in zip(starts, arrays, strict=False)]
    host = np.zeros(starts[-1] + _ALIGNMENT, np.uint8)
    for place, array in zip(places, arrays, strict=True):
        host[place].view(array.dtype)[:] = array.ravel()
    staged = torch.from_numpy(host)
    copied = staged if device.type == "cpu" else staged.pin_memory().to(device, non_blocking=True)
    # As views they would share a version counter, and a user's loss that changed one in place would spoil them all.
    return [
        copied[place].view(torch.from_numpy(np.zeros(0, array.dtype)).dtype).view(array.shape).data
        for place, array in zip(places, arrays, strict=True)
    ]
