"""What a sweep measures inside a worker: its memory, and the lengths of its groups."""

import gc
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING

import psutil

from rljob.cpu_tuning import trim
from rljob.errors import WorkerLost

if TYPE_CHECKING:
    import torch

_SAMPLE_SECONDS = 0.02
MIB = 2**20
GIB = 2**30


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / MIB:.0f} MiB"


Lengths = tuple[int, Sequence[tuple[int, int]]]
"""A group's lengths: its prompt's tokens, and for each episode the tokens that followed and how many were sampled."""


class Gauge:
    """Watches one worker's memory: its peak, and whether it keeps to the limit.

    On an accelerator, torch keeps the peak and enforces the limit. On a CPU we sample the resident memory.
    """

    def __init__(self, device: "torch.device", limit: int | None, room: int, in_children: bool = False) -> None:
        """`room` is this worker's share of the host's memory. vLLM does its work `in_children`."""
        import torch

        self.exceeded: Future[None] = Future()  # only ever fails
        self._device = device
        self._in_children = in_children
        self._peak = 0
        self.share_for_children: float | None = None  # of the accelerator, which they must be told to keep to
        if device.type == "cpu":
            self.capacity = limit or room
            threading.Thread(target=self._sample, daemon=True).start()
            return
        self._module = torch.get_device_module(device.type)
        total = self._module.get_device_properties(device).total_memory
        self.capacity = min(limit or total, total)
        if self.capacity < total and in_children:
            self.share_for_children = self.capacity / total
        elif self.capacity < total:
            self._module.set_per_process_memory_fraction(self.capacity / total, device)

    def reset(self) -> None:
        """Gives back what earlier setups have left, so that it does not count against the next."""
        gc.collect()
        trim()
        self._peak = 0
        if self._device.type != "cpu" and not self._in_children:
            self._module.empty_cache()
            self._module.reset_peak_memory_stats(self._device)

    def peak(self) -> int:
        if self.exceeded.done():
            self.exceeded.result()
        if self._device.type == "cpu":
            return max(self._peak, self._resident())
        if self._in_children:  # vLLM takes all of its memory as it starts
            return self._module.device_memory_used(self._device)
        free, total = self._module.mem_get_info(self._device)
        context = max(0, total - free - self._module.memory_reserved(self._device))
        return self._module.max_memory_allocated(self._device) + context

    def _resident(self) -> int:
        process = psutil.Process()
        size = 0
        for each in (process, *(process.children(recursive=True) if self._in_children else ())):
            with suppress(psutil.Error):
                size += each.memory_info().rss
        return size

    def _sample(self) -> None:
        while (size := self._resident()) <= self.capacity:
            self._peak = max(self._peak, size)
            time.sleep(_SAMPLE_SECONDS * (10 if self._in_children else 1))  # finding children reads every process
        message = f"A worker ran out of memory: it may use {gib(self.capacity)}."
        self.exceeded.set_exception(WorkerLost(message, out_of_memory=True))
