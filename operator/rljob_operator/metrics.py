"""The operator's `/metrics`. A job's series last as long as the job, so its final values outlive its driver."""

from collections import Counter as Tally
from collections.abc import Iterator
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from rljob_api.status import Phase, ProfileStatus, Status
from rljob_operator.children.blueprint import Blueprint
from rljob_operator.kube.kinds import OWNERS, RLJOB, RLPROFILE, Key
from rljob_operator.kube.objects import Observed
from rljob_operator.policy.decide import Decision
from rljob_operator.policy.job import Job

_ROLES = ("Driver", "Head", "Consumer", "Reference", "Critic", "Teacher", "Vision", "Reward")
# These start at 0, since `increase` misses the first count of a series that appears with it.
_CAUSES = ["Preempted", "ClusterLost", "Stalled", "OOMKilled", "DiskLimitExceeded"]
_CAUSES += [f"{role}{how}" for role in _ROLES for how in ("Lost", "Crashed")]
_JOB = ("namespace", "rljob")
_FINISHED = (*_JOB, "phase")
GAUGES = {
    "operator_jobs": (("kind", "phase"), "Jobs and profiles in each phase."),
    "job_phase": ((*_JOB, "phase", "reason"), "1, with the job's phase and what it is doing or waiting for."),
    "job_restarts": (_JOB, "Attempts begun after a crash or a preemption."),
    "job_accelerators": ((*_JOB, "role"), "Accelerators in those of the role's pods that have a node."),
    "finished_step": (_FINISHED, "A finished job's last step."),
    "finished_reward": (_FINISHED, "The mean reward of a finished job's last step."),
    "finished_tokens_per_second": (_FINISHED, "A finished job's last throughput."),
    "finished_active_seconds": (_FINISHED, "How long a finished job took, less its time queued or suspended."),
    "finished_timestamp_seconds": (_FINISHED, "When the job completed or failed."),
}


class Metrics(Collector):
    """The operator's own metrics, and a collector of each job's latest status."""

    def __init__(self) -> None:
        disable_created_metrics()
        self.registry = CollectorRegistry()
        self._jobs: dict[Key, tuple[Status, dict[str, int]]] = {}  # with the accelerators of each role
        own: dict[str, Any] = {"namespace": "rljob_operator", "registry": self.registry}
        self._restarts = Counter("restarts", "Attempts begun after a crash or a preemption.", ["cause"], **own)
        self._start_seconds = Histogram(
            "start_seconds",
            "From an attempt's beginning until it runs, with any time in a queue.",
            buckets=(15, 30, 60, 120, 240, 480, 900, 1800, 3600, 4 * 3600),
            **own,
        )
        self.reconcile_seconds = Histogram("reconcile_seconds", "The time of one pass over one job.", **own)
        self.reconcile_errors = Counter("reconcile_errors", "Passes that failed, and will be tried again.", **own)
        self.waiting_jobs = Gauge("waiting_jobs", "Jobs that wait for a pass.", **own)
        for cause in _CAUSES:
            self._restarts.labels(cause)
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def record(self, key: Key, job: Job, blueprint: Blueprint | None, seen: Observed, decision: Decision) -> None:
        """Notes a pass's result. Call it once the status is written, so that nothing is counted twice."""
        before = job.status.attempt
        after = decision.status.attempt
        if decision.restarted_for:
            self._restarts.labels(decision.restarted_for).inc()
        if before and after and after.start_time and after.training and not before.training:
            self._start_seconds.observe((decision.time - after.start_time).total_seconds())
        placed = Tally(pod.role for pod in seen.pods if pod.node and pod.live(decision.time))
        roles = blueprint.workers.values() if blueprint and not decision.status.finished else ()
        self._jobs[key] = decision.status, {role.name: role.gpus * placed[role.name] for role in roles}

    def forget(self, key: Key) -> None:
        self._jobs.pop(key, None)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        gauges = {name: GaugeMetricFamily(f"rljob_{name}", text, labels=keys) for name, (keys, text) in GAUGES.items()}
        for name, labels, value in self._samples():
            if value is not None:
                gauges[name].add_metric(labels, value)
        yield from gauges.values()

    def _samples(self) -> Iterator[tuple[str, tuple[str, ...], float | None]]:
        counts = {(kind, phase): 0 for kind in OWNERS for phase in get_args(Phase)}
        for key, (status, accelerators) in list(self._jobs.items()):
            kind = RLPROFILE if isinstance(status, ProfileStatus) else RLJOB
            counts[kind.name, status.phase] += 1
            progressing = status.condition("Progressing")
            yield "job_phase", (*key, status.phase, progressing.reason if progressing else ""), 1
            yield "job_restarts", key, status.restarts
            yield from (("job_accelerators", (*key, role), count) for role, count in accelerators.items())
            if status.completion_time and kind is RLJOB:
                for field in ("step", "reward", "tokens_per_second", "active_seconds"):
                    yield f"finished_{field}", (*key, status.phase), getattr(status, field)
                yield "finished_timestamp_seconds", (*key, status.phase), status.completion_time.timestamp()
        yield from (("operator_jobs", labels, count) for labels, count in counts.items())
