"""Stats that merge exactly: every process records (sum, count, min, max) by name, and when it was in each phase.

Every reward's process imports this, so NumPy is imported on first use, and torch never.
"""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

Interval = tuple[float, float]  # start and end, in seconds since 1970
Tracks = dict[tuple[str, str], list[Interval]]  # by process and phase
Kind = Literal["spread", "total", "average", "minimum", "maximum"]

MOST_INTERVALS = 64  # that one process's phase carries from place to place


@dataclass
class Spans:
    """Intervals by process and phase. Spans of one phase that overlap, as concurrent episodes' do, count as one."""

    tracks: Tracks = field(default_factory=dict)

    @contextmanager
    def span(self, phase: str) -> Iterator[None]:
        start = time.time()
        try:
            yield
        finally:
            self.add(phase, start, time.time())

    def add(self, phase: str, start: float, end: float) -> None:
        self._extend("", phase, [(start, max(start, end))])

    def claim(self, process: str) -> None:
        """Says whose the spans recorded so far are. Those that nobody claims are the driver's."""
        for track in [track for track in self.tracks if not track[0]]:
            self._extend(process, track[1], self.tracks.pop(track))

    def merge(self, other: "Spans") -> None:
        for track, intervals in other.tracks.items():
            self._extend(*track, intervals)

    def _extend(self, process: str, phase: str, intervals: list[Interval]) -> None:
        mine = self.tracks.setdefault((process, phase), [])
        mine += intervals
        if len(mine) > MOST_INTERVALS:
            mine[:] = joined(mine, MOST_INTERVALS // 2)


def joined(intervals: list[Interval], most: int | None = None) -> list[Interval]:
    """In order, with none that overlap. If that leaves too many, the shortest gaps are closed too."""
    apart: list[Interval] = []
    for start, end in sorted(intervals):
        if apart and start <= apart[-1][1]:
            apart[-1] = (apart[-1][0], max(end, apart[-1][1]))
        else:
            apart.append((start, end))
    if most is None or len(apart) <= most:
        return apart
    by_gap = sorted(range(1, len(apart)), key=lambda index: apart[index - 1][1] - apart[index][0])
    cuts = [0, *sorted(by_gap[: most - 1]), len(apart)]
    return [(apart[first][0], apart[after - 1][1]) for first, after in pairwise(cuts)]


@dataclass
class Summary:
    """The sum, count and extremes of one name's values, and how to report them."""

    kind: Kind
    sum: float = 0.0
    count: int = 0
    min: float = math.inf
    max: float = -math.inf

    def report(self, name: str) -> dict[str, float]:
        mean = self.sum / self.count
        if self.kind == "spread":
            return {f"{name}/avg": mean, f"{name}/min": self.min, f"{name}/max": self.max}
        return {name: {"total": self.sum, "average": mean, "minimum": self.min, "maximum": self.max}[self.kind]}


@dataclass
class Stats:
    """Named summaries, and spans for the timeline. The method that records a name decides how `flatten` reports it.

    Values are a number, a list, an array or a tensor. Tensors are reduced on their device, and fetched all together
    when the stats are first read or pickled.
    """

    spans: Spans = field(default_factory=Spans)
    _summaries: dict[str, Summary] = field(default_factory=dict)
    _unread: list[tuple[dict[str, Kind], Any]] = field(default_factory=list)  # with a tensor of sum, count, min, max

    def spread(self, name: str, values: Any) -> None:
        """Reported as NAME/avg, NAME/min and NAME/max."""
        self.record({name: "spread"}, values)

    def total(self, name: str, values: Any) -> None:
        """Reported as NAME: the sum."""
        self.record({name: "total"}, values)

    def average(self, name: str, values: Any) -> None:
        """Reported as NAME: the mean."""
        self.record({name: "average"}, values)

    def maximum(self, name: str, values: Any) -> None:
        """Reported as NAME: the highest."""
        self.record({name: "maximum"}, values)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """A span, and the stat time/NAME: the sum within this object, averaged over the objects that are merged."""
        began = time.monotonic()
        try:
            with self.spans.span(name):
                yield
        finally:
            summary = self._summaries.setdefault(f"time/{name}", Summary("average", count=1))
            summary.sum += time.monotonic() - began

    def record(self, kinds: dict[str, Kind], values: Any, mask: Any = None) -> None:
        """Records under each name the values where the mask, which has their shape, is true."""
        if isinstance(values, int | float) and mask is None:
            self._add_all(kinds, float(values), 1, float(values), float(values))
        elif is_tensor(values):
            if values.numel():
                self._unread.append((kinds, _reduced(values, mask)))
        else:
            import numpy as np

            array = np.asarray(values, dtype=np.float64)
            array = array if mask is None else array[mask]
            if array.size:
                with np.errstate(invalid="ignore", over="ignore"):
                    self._add_all(kinds, float(array.sum()), array.size, float(array.min()), float(array.max()))

    def add(self, name: str, other: Summary) -> None:
        if not other.count:
            return
        mine = self._summaries.setdefault(name, Summary(other.kind))
        mine.sum += other.sum
        mine.count += other.count
        # A NaN wins whenever it comes, which `min` and `max` do not promise.
        if other.min < mine.min or math.isnan(other.min):
            mine.min = other.min
        if other.max > mine.max or math.isnan(other.max):
            mine.max = other.max

    def merge(self, other: "Stats", prefix: str = "") -> None:
        for name, summary in other._summaries.items():
            self.add(prefix + name, summary)
        for kinds, reduced in other._unread:
            self._unread.append(({prefix + name: kind for name, kind in kinds.items()}, reduced))
        self.spans.merge(other.spans)

    def take(self) -> "Stats":
        """Returns all that has been recorded, and starts afresh."""
        taken = Stats(self.spans, self._summaries, self._unread)
        self.spans = Spans()
        self._summaries = {}
        self._unread = []
        return taken

    @property
    def summaries(self) -> dict[str, Summary]:
        unread, self._unread = self._unread, []
        for device in dict.fromkeys(reduced.device for _, reduced in unread):
            here = [(kinds, reduced) for kinds, reduced in unread if reduced.device == device]
            rows = sys.modules["torch"].stack([reduced for _, reduced in here]).tolist()
            for (kinds, _), (total, count, lowest, highest) in zip(here, rows, strict=True):
                self._add_all(kinds, total, int(count), lowest, highest)
        return self._summaries

    def flatten(self) -> dict[str, float]:
        reports = (summary.report(name) for name, summary in sorted(self.summaries.items()))
        return {key: value for report in reports for key, value in report.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {"spans": self.spans, "_summaries": self.summaries, "_unread": []}

    def _add_all(self, kinds: dict[str, Kind], total: float, count: int, lowest: float, highest: float) -> None:
        for name, kind in kinds.items():
            self.add(name, Summary(kind, total, count, lowest, highest))


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _reduced(values: Any, mask: Any) -> Any:
    """Indexing by the mask would wait for the device, to learn the size of the result."""
    values = values.detach().double()
    if mask is None:
        parts = [values.sum(), values.new_full((), values.numel()), *values.aminmax()]
    else:
        lowest = values.where(mask, math.inf).min()
        highest = values.where(mask, -math.inf).max()
        parts = [values.where(mask, 0).sum(), mask.sum(dtype=values.dtype), lowest, highest]
    return sys.modules["torch"].stack(parts)
