"""Autoscaling of producers: works out how many pods keep the consumers busy, and drains those that are to go."""

import logging
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from rljob.driver.dispatcher import Dispatcher
from rljob.driver.status import Monitor
from rljob_api.driver import AUTOSCALE_ENV, PRODUCER_PODS_ENV
from rljob_api.job import Spec
from rljob_api.roles import Autoscale

log = logging.getLogger(__name__)

_BOUNDS: TypeAdapter[Autoscale | None] = TypeAdapter(Autoscale | None)
IDLE_SHARE = 0.1  # of the consumers' time, above which more producers are tried
STARVED_SHARE = 0.25  # above which fewer are tried, if more cannot be had and none has been seen to help
BUSY_SHARE = 0.85  # of the producers' time, which shrinking aims at
SPARE_SHARE = 0.7  # and below which it is tried
MARGIN = 1.05  # over the pods that would just fill that time
WORTH = 0.25  # pods pay if the speed rises by at least this power of their number: by 19% for twice as many
CHANGED = 1.25  # a change in the work
LEAST_STEPS = 4  # that a measurement takes
LEAST_SECONDS = 20  # likewise
PATIENCE_FACTOR = 3  # times as long, after each change of direction
MOST_PATIENCE = 9


@dataclass(frozen=True)
class Pace:
    """The times of one step, in seconds, and the pods that it had."""

    pods: int
    step: float
    consumer_idle: float
    producer_idle: float


@dataclass(frozen=True)
class _Measurement:
    """The pace of several steps with one number of pods."""

    pods: int
    slowdown: float  # a step's time over the time that the consumers work in it, so it ignores how large steps are
    busy: float  # the producers' share

    @property
    def idle(self) -> float:
        return 1 - 1 / self.slowdown

    def differs_from(self, other: "_Measurement") -> bool:
        pairs = ((self.slowdown, other.slowdown), (self.busy, other.busy))
        return any(max(pair) > CHANGED * min(pair) for pair in pairs)


class ScalingPolicy:
    """Chooses the number of pods by hill climbing. It has no clock and does no I/O.

    Each move is a trial. One that does not pay, as when rewards are slow however many producers wait for them, is
    taken back, and is not tried again until the work has changed.
    """

    def __init__(self, replicas: int, staleness: int, has_grown: bool = False) -> None:
        """`has_grown` says that an earlier attempt found `replicas` worth having."""
        self.wanted: int | None = None
        self._replicas = replicas
        self._lag = staleness + 1  # steps that still show the size before
        self._paces: list[Pace] = []
        self._patience = 1
        self._last_move = 0
        self._pods_have_paid = has_grown
        self._trial_from: _Measurement | None = None
        self._forget_limits()

    def _forget_limits(self) -> None:
        self._floor = 1
        self._ceiling = math.inf
        self._learnt_at: _Measurement | None = None  # the work that floor and ceiling hold for

    def observe(self, pace: Pace, bounds: Autoscale) -> None:
        if self.wanted is not None:
            self.wanted = bounds.clamp(self.wanted)
        now = self._measure(pace)
        if not now:
            return
        wanted = self.wanted or max(bounds.clamp(self._replicas), now.pods)
        if now.pods == wanted:
            wanted = bounds.clamp(self._decide(now, bounds))
            if (wanted - now.pods) * self._last_move < 0:  # noise may have had a part in turning back
                self._patience = min(PATIENCE_FACTOR * self._patience, MOST_PATIENCE)
            self._last_move = wanted - now.pods or self._last_move
        elif now.pods < wanted and now.idle < IDLE_SHARE / 2:
            wanted = now.pods  # the pods that have not come are not needed
            self._trial_from = None
        self.wanted = bounds.clamp(wanted)

    def _measure(self, pace: Pace) -> _Measurement | None:
        self._paces = [each for each in self._paces if each.pods == pace.pods] + [pace]
        paces = self._paces[self._lag :]
        seconds = sum(each.step for each in paces)
        if not pace.pods or len(paces) < LEAST_STEPS * self._patience or seconds < LEAST_SECONDS * self._patience:
            return None
        del self._paces[self._lag :]
        working = max(seconds - sum(each.consumer_idle for each in paces), seconds / 1e6)
        return _Measurement(pace.pods, seconds / working, 1 - sum(each.producer_idle for each in paces) / seconds)

    def _decide(self, now: _Measurement, bounds: Autoscale) -> int:
        before = self._trial_from
        self._trial_from = None
        if before and before.pods != now.pods:
            fewer, more = sorted((before, now), key=lambda measurement: measurement.pods)
            if fewer.slowdown / more.slowdown > (more.pods / fewer.pods) ** WORTH:
                self._pods_have_paid = True
                self._floor = fewer.pods + 1 if more is now else more.pods
                self._learnt_at = more
            else:
                self._ceiling = fewer.pods if more is now else more.pods - 1
                self._learnt_at = fewer
            if self._learnt_at is before:
                return before.pods
        elif self._learnt_at and now.differs_from(self._learnt_at):
            self._forget_limits()
        self._trial_from = now
        return self._next_trial(now, min(self._ceiling, bounds.max_replicas))

    def _next_trial(self, now: _Measurement, most: float) -> int:
        half = max(self._floor, now.pods // 2)
        if now.idle <= IDLE_SHARE:
            enough = math.ceil(now.pods * now.busy / BUSY_SHARE)
            return min(now.pods, max(half, enough)) if now.busy < SPARE_SHARE else now.pods
        if not self._pods_have_paid and now.idle > STARVED_SHARE and (now.pods >= most or self._ceiling < math.inf):
            return half
        return int(max(now.pods, min(most, 2 * now.pods, math.ceil(now.pods * now.slowdown * MARGIN))))


class Autoscaler:
    """Tells the operator how many producer pods to keep, and names those to remove once they hold no work."""

    def __init__(self, spec: Spec, dispatcher: Dispatcher, monitor: Monitor) -> None:
        self._spec = spec
        self._dispatcher = dispatcher
        self._monitor = monitor
        self._first_size = int(os.environ.get(PRODUCER_PODS_ENV) or spec.producers.replicas)
        self._policy: ScalingPolicy | None = None
        self._leaving: set[str] = set()
        self._named: set[str] = set()  # to the operator, so they cannot be kept after all

    def step_done(self, values: Mapping[str, float]) -> None:
        bounds = _bounds()
        work = self._dispatcher.work_by_pod()
        if bounds is None:
            self._first_size = len(work)  # `kubectl scale` may have changed it
            if self._policy:
                self._policy = None
                self._leaving.clear()
                self._named.clear()
                self._tell(None)
            return
        has_grown = self._first_size > bounds.clamp(self._spec.producers.replicas)
        self._policy = self._policy or ScalingPolicy(self._first_size, self._spec.staleness_bound, has_grown)
        before = self._policy.wanted
        pods = len(work.keys() - self._leaving)
        pace = Pace(pods, values["time/step"], values["time/consumer_idle"], values["time/producer_idle"])
        self._policy.observe(pace, bounds)
        wanted = self._policy.wanted
        if wanted is None:
            return
        if wanted != (before or pods):
            log.info("Asking for %d producer pods, in place of %d", wanted, before or pods)
        self._named &= work.keys()
        staying = sorted(work.keys() - self._named, key=lambda pod: (pod in self._leaving, -work[pod], pod))
        draining = set(staying[wanted:])
        self._named |= {pod for pod in draining if not work[pod]}
        self._leaving = draining | self._named
        self._tell(wanted + len(draining - self._named))

    def _tell(self, wanted: int | None) -> None:
        self._dispatcher.drain(self._leaving)
        self._monitor.update(wanted_producers=wanted, drained_pods=sorted(self._named))


def _bounds() -> Autoscale | None:
    """`producers.autoscale` as it is now. Only the operator can resize, so without it there is none."""
    path = os.environ.get(AUTOSCALE_ENV)
    return _BOUNDS.validate_json(Path(path).read_bytes()) if path else None
