"""The operator's `/metrics`. A job's series last as long as the job, so its final values outlive its driver."""

from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rljob_api.status import Phase, ProfileStatus, Status
from rljob_api.usage import Usage
from rljob_operator.kube.kinds import OWNERS, RLJOB, RLPROFILE, Key
from rljob_operator.kube.objects import Observed, Pod
from rljob_operator.policy.actions import Decision
from rljob_operator.policy.job import Job, Placement
from rljob_operator.policy.usage import accelerators, accrue

LINGER = timedelta(minutes=10)  # for which a deleted job's counters stay, so that their last values are scraped

_ROLES = ("Driver", "Head", "Consumer", "Reference", "Critic", "Teacher", "Vision", "Reward")
# These start at 0, since `increase` misses the first count of a series that appears with it.
_RESTART_CAUSES = [
    "Preempted",
    "ClusterLost",
    "Stalled",
    "OOMKilled",
    "DiskLimitExceeded",
    "PartlyScheduled",
    "Evicted",
]
_RESTART_CAUSES += [f"{role}{how}" for role in _ROLES for how in ("Lost", "Crashed")]
_RECOVERY_CAUSES = ["OOMKilled", "DiskLimitExceeded", "Evicted"]
_RECOVERY_CAUSES += [f"{role}{how}" for role in _ROLES[2:] for how in ("Lost", "Crashed", "Hung")]
_JOB = ("namespace", "rljob")
_FINISHED = (*_JOB, "phase")
_ACCOUNT = (*_JOB, "uid", "pool", "queue")
# Labels and meaning. A name that ends in `_total` is a counter's.
JOB_METRICS = {
    "operator_jobs": (("kind", "phase"), "Jobs and profiles in each phase."),
    "job_phase": ((*_JOB, "phase", "reason"), "1, with the job's phase and what it is doing or waiting for."),
    "job_restarts": (_JOB, "Attempts begun after a crash or a preemption."),
    "job_recoveries": (_JOB, "Times that the trainers were replaced within an attempt."),
    "job_accelerators": ((*_JOB, "role"), "Accelerators in those of the role's pods that have a node."),
    "job_held_accelerator_seconds_total": (_ACCOUNT, "Accelerators times the time for which their pods had a node."),
    "job_timed_accelerator_seconds_total": (_ACCOUNT, "The part of those held under drivers that time their steps."),
    "job_kept_accelerator_seconds_total": (_ACCOUNT, "The part of those timed that went into steps which are saved."),
    "job_kept_ratio": (_JOB, "status.usage.keptPercent, from 0 to 1."),
    "finished_step": (_FINISHED, "A finished job's last step."),
    "finished_reward": (_FINISHED, "The mean reward of a finished job's last step."),
    "finished_tokens_per_second": (_FINISHED, "A finished job's last throughput."),
    "finished_active_seconds": (_FINISHED, "How long a finished job took, less its time queued or suspended."),
    "finished_timestamp_seconds": (_FINISHED, "When the job completed or failed."),
}

Sample = tuple[str, tuple[str, ...], float | None]


@dataclass(frozen=True)
class _Entry:
    """A job as its latest pass left it."""

    uid: str
    status: Status
    placements: dict[str, Placement]
    accelerators: dict[str, int]  # by role


@dataclass
class _Deleted:
    """A job that has no status any more. Its accounts run on here until its pods are gone."""

    uid: str
    usage: Usage
    placements: dict[str, Placement]

    def has_lingered(self, now: datetime) -> bool:
        return not any(account.holding for account in self.usage.pools) and now > self.usage.update_time + LINGER


class Metrics(Collector):
    """The operator's own metrics, and a collector of each job's latest status."""

    def __init__(self) -> None:
        disable_created_metrics()
        self.registry = CollectorRegistry()
        self._jobs: dict[Key, _Entry] = {}
        self._deleted: defaultdict[Key, list[_Deleted]] = defaultdict(list)
        own: dict[str, Any] = {"namespace": "rljob_operator", "registry": self.registry}
        self._restarts = Counter("restarts", "Attempts begun after a crash or a preemption.", ["cause"], **own)
        self._recoveries = Counter("recoveries", "Replacements of the trainers within an attempt.", ["cause"], **own)
        self._start_seconds = Histogram(
            "start_seconds",
            "From an attempt's beginning until it runs, with any time in a queue.",
            buckets=(15, 30, 60, 120, 240, 480, 900, 1800, 3600, 4 * 3600),
            **own,
        )
        self.reconcile_seconds = Histogram("reconcile_seconds", "The time of one pass over one job.", **own)
        self.reconcile_errors = Counter("reconcile_errors", "Passes that failed, and will be tried again.", **own)
        self.waiting_jobs = Gauge("waiting_jobs", "Jobs that wait for a pass.", **own)
        self.is_leading = False  # only the leader exports the jobs' series
        Gauge("leader", "1 for the replica that acts, and 0 for a standby.", **own).set_function(
            lambda: self.is_leading
        )
        for cause in _RESTART_CAUSES:
            self._restarts.labels(cause)
        for cause in _RECOVERY_CAUSES:
            self._recoveries.labels(cause)
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def record(self, key: Key, uid: str, job: Job, seen: Observed, decision: Decision) -> None:
        """Notes a pass's result. Call it once the status is written, so that nothing is counted twice."""
        before = job.status.attempt
        after = decision.status.attempt
        if decision.restarted_for:
            self._restarts.labels(decision.restarted_for).inc()
        if decision.recovered_for:
            self._recoveries.labels(decision.recovered_for).inc()
        if before and after and after.start_time and after.training and not before.training:
            self._start_seconds.observe((decision.time - after.start_time).total_seconds())
        if key in self._jobs and self._jobs[key].uid == uid:
            del self._jobs[key]
        self.forget(key, seen.pods, decision.time)  # any earlier job of this name
        placed = Tally({role: 0 for role, placement in job.placements.items() if placement.gpus})
        for pod in seen.pods:
            if pod.attempt and pod.node and pod.live(decision.time):
                placed[pod.role] += accelerators(pod, job.placements)
        by_role = {} if decision.status.finished else dict(placed)
        self._jobs[key] = _Entry(uid, decision.status, job.placements, by_role)

    def forget(self, key: Key, pods: Sequence[Pod], now: datetime) -> None:
        """Drops a deleted job's gauges, and counts what is left of its pods."""
        entry = self._jobs.pop(key, None)
        if entry and entry.status.usage:
            self._deleted[key].append(_Deleted(entry.uid, entry.status.usage, entry.placements))
        for job in self._deleted.get(key, []):
            if any(account.holding for account in job.usage.pools):
                job.usage = accrue(job.usage, (pod for pod in pods if pod.owner == job.uid), job.placements, now)
        # Here and not at a scrape, or an operator that nothing scrapes would keep them all.
        if entry:
            kept = ((key, [job for job in jobs if not job.has_lingered(now)]) for key, jobs in self._deleted.items())
            self._deleted = defaultdict(list, {key: jobs for key, jobs in kept if jobs})

    def collect(self) -> Iterator[Metric]:
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
        for name, (keys, meaning) in JOB_METRICS.items():
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            families[name] = family(f"rljob_{name}", meaning, labels=keys)
        for name, labels, value in self._samples() if self.is_leading else ():
            if value is not None:
                families[name].add_metric(labels, value)
        yield from families.values()

    def _samples(self) -> Iterator[Sample]:
        counts = {(kind, phase): 0 for kind in OWNERS for phase in get_args(Phase)}
        for key, entry in self._jobs.items():
            kind = RLPROFILE if isinstance(entry.status, ProfileStatus) else RLJOB
            counts[kind.name, entry.status.phase] += 1
            yield from _job_samples(key, entry)
        now = datetime.now(UTC)
        for key, jobs in self._deleted.items():
            for job in (each for each in jobs if not each.has_lingered(now)):
                yield from _account_samples(key, job.uid, job.usage)
        yield from (("operator_jobs", labels, count) for labels, count in counts.items())


def _job_samples(key: Key, entry: _Entry) -> Iterator[Sample]:
    status = entry.status
    progressing = status.condition("Progressing")
    yield "job_phase", (*key, status.phase, progressing.reason if progressing else ""), 1
    yield "job_restarts", key, status.restarts
    yield "job_recoveries", key, status.recoveries
    yield from (("job_accelerators", (*key, role), count) for role, count in entry.accelerators.items())
    if usage := status.usage:
        yield from _account_samples(key, entry.uid, usage)
        yield "job_kept_ratio", key, None if usage.kept_percent is None else round(usage.kept_percent / 100, 3)
    if status.completion_time and not isinstance(status, ProfileStatus):
        for field in ("step", "reward", "tokens_per_second", "active_seconds"):
            yield f"finished_{field}", (*key, status.phase), getattr(status, field)
        yield "finished_timestamp_seconds", (*key, status.phase), status.completion_time.timestamp()


def _account_samples(key: Key, uid: str, usage: Usage) -> Iterator[Sample]:
    """The values are those that the status has, so the next leader goes on from them and no counter falls."""
    for account in usage.pools:
        for name, value in (("held", account.held), ("timed", account.timed), ("kept", account.saved)):
            yield f"job_{name}_accelerator_seconds_total", (*key, uid, account.pool, account.queue), value
