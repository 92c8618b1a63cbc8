"""Decides from their pulses whether the trainers hang, and which rank is to blame. It has no clock and does no I/O."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

from rljob.processes.heartbeat import Pulse

R = TypeVar("R", bound=Hashable)

HANG_SECONDS = 600
_COLLECTIVES = "torch/distributed/"


def hang_seconds(progress_deadline_seconds: float) -> float:
    """How long the trainers may stand still. It is well within the operator's deadline, and grows with a long one."""
    return min(progress_deadline_seconds / 2, max(HANG_SECONDS, progress_deadline_seconds / 6))


class HangDetector(Generic[R]):
    """The trainers hang when one has work or does not answer, and none has moved for `limit` seconds.

    Ranks wait for each other, so one that moves excuses all.
    """

    def __init__(self, ranks: Iterable[R], limit: float) -> None:
        self._limit = limit
        self._still = 0.0
        self._silent = dict.fromkeys(ranks, 0.0)
        self._pulses = dict.fromkeys(self._silent, Pulse(has_moved=False))

    def tick(self, seconds: float) -> None:
        """Time is counted in ticks, so that a driver which was itself held up blames no rank."""
        self._still += seconds
        for rank in self._silent:
            self._silent[rank] += seconds

    def moved(self) -> None:
        self._still = 0

    def heard(self, rank: R, pulse: Pulse) -> None:
        self._silent[rank] = 0
        self._pulses[rank] = pulse
        if pulse.has_moved:
            self.moved()

    def silent_for(self, seconds: float) -> list[R]:
        return [rank for rank, silence in self._silent.items() if silence >= seconds]

    def culprit(self) -> R | None:
        """If the trainers hang: a rank that is silent, or else the one that is not where the others wait for it."""
        if self._still < self._limit:
            return None
        if silent := self.silent_for(self._limit):
            return silent[0]
        if self.silent_for(self._limit / 2):  # it may have begun a call since it was last heard
            return None
        places = {rank: pulse.place for rank, pulse in self._pulses.items() if pulse.is_busy}
        company = Counter(places.values())
        return min(places, key=lambda rank: (_COLLECTIVES in places[rank], company[places[rank]]), default=None)
