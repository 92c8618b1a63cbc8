"""Runs users' functions in processes that can be killed, so that none can stall or crash a producer."""

import resource
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

GC_THRESHOLD = 100_000
"""Importing torch and transformers makes millions of lasting objects, and a large step brings the driver this many. At
Python's default of 700, searching them for garbage takes a third of the start-up, and grows faster than a step."""


def peak_bytes(device: "torch.device | None" = None) -> int:
    """The most memory that this process has held: on its accelerator, or else on the host."""
    if device is None or device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    import torch

    return torch.accelerator.max_memory_allocated(device)
