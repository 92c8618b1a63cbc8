"""Tells the operator how many producer pods to keep, and drains those that are to go."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path

from pydantic import TypeAdapter

from rljob.driver.autoscaler import Autoscaler, Pace
from rljob.driver.dispatcher import Rollouts
from rljob.driver.status import Monitor
from rljob_api.driver import AUTOSCALE_ENV, PRODUCER_PODS_ENV
from rljob_api.job import Spec
from rljob_api.roles import Autoscale

log = logging.getLogger(__name__)

_BOUNDS: TypeAdapter[Autoscale | None] = TypeAdapter(Autoscale | None)


class Resizer:
    def __init__(self, spec: Spec, rollouts: Rollouts, monitor: Monitor) -> None:
        self._spec, self._rollouts, self._monitor = spec, rollouts, monitor
        self._first_size = int(os.environ.get(PRODUCER_PODS_ENV) or spec.producers.replicas)
        self._autoscaler: Autoscaler | None = None
        self._leaving: set[str] = set()
        self._named: set[str] = set()  # to the operator, so they cannot be kept after all

    def step_done(self, values: Mapping[str, float]) -> None:
        bounds, work = _bounds(), self._rollouts.work_by_pod()
        if bounds is None:
            self._first_size = len(work)  # `kubectl scale` may have changed it
            if self._autoscaler:
                self._autoscaler, self._leaving, self._named = None, set(), set()
                self._tell(None)
            return
        has_grown = self._first_size > bounds.clamp(self._spec.producers.replicas)
        autoscaler = self._autoscaler or Autoscaler(self._first_size, self._spec.staleness_bound, has_grown)
        self._autoscaler, before = autoscaler, autoscaler.wanted
        pods = len(work.keys() - self._leaving)
        autoscaler.observe(
            Pace(pods, *(values[f"time/{key}"] for key in ("step", "consumer_idle", "producer_idle"))), bounds
        )
        if (wanted := autoscaler.wanted) is None:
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
        self._rollouts.drain(self._leaving)
        self._monitor.update(wanted_producers=wanted, drained_pods=sorted(self._named))


def _bounds() -> Autoscale | None:
    """As they are now. Only the operator can resize, so without it there are none."""
    path = os.environ.get(AUTOSCALE_ENV)
    return _BOUNDS.validate_json(Path(path).read_bytes()) if path else None
