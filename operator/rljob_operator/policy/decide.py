"""One job's next step, as a pure function of the job, what was observed and the time.

Two things always hold. An attempt begins only when nothing of an earlier one is alive. A job is called Suspended,
Complete or Failed only when it has no RayCluster and no live pod.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from rljob_api.roles import PRODUCER
from rljob_api.status import Attempt, Phase, ProfileStatus, Status
from rljob_operator.children.driver import bounds_text
from rljob_operator.kube.kinds import JOB, POD, RAYCLUSTER, Kind
from rljob_operator.kube.objects import OVERDUE, Child, Cluster, DriverJob, Observed, ObservedAttempt, Pod
from rljob_operator.policy import failure, problems
from rljob_operator.policy.conditions import Report, record_generation, record_health, record_progress, record_report
from rljob_operator.policy.job import Job

RECHECK = timedelta(seconds=5)  # for what no watch tells us of
KEPT_DRIVERS = 3  # for their logs


@dataclass(frozen=True)
class CreateDriver:
    """Create an attempt's driver, which runs the preflight."""

    attempt: int
    producers: int


@dataclass(frozen=True)
class CreateCluster:
    """Create an attempt's RayCluster."""

    attempt: int
    producers: int


@dataclass(frozen=True)
class Resize:
    """Set the number of producer pods, and name those that are to go."""

    cluster: Cluster
    producers: int
    leaving: tuple[str, ...]


@dataclass(frozen=True)
class PatchAutoscaleBounds:
    """Tell a running driver the new `producers.autoscale`."""

    driver: Pod
    bounds: str


@dataclass(frozen=True)
class StopDriver:
    """Send the driver SIGTERM, in a way that keeps the pod and its log."""

    pod: Pod


@dataclass(frozen=True)
class Delete:
    """Delete a child. A pod goes at once, without waiting for its kubelet."""

    kind: Kind
    child: Child


@dataclass(frozen=True)
class DeleteJob:
    """Delete the job itself, whose time to live is over."""


Action = CreateDriver | CreateCluster | Resize | PatchAutoscaleBounds | StopDriver | Delete | DeleteJob


@dataclass
class Decision:
    """What a pass decides: a status, actions, Events, and when to look again."""

    status: Status  # to be written before the actions are carried out
    time: datetime  # when it was made
    actions: list[Action] = field(default_factory=list)
    events: list[Report] = field(default_factory=list)
    restarted_for: str | None = None  # the reason, if this decision begins an attempt that counts as a restart
    wake_time: datetime | None = None

    def wake_at(self, time: datetime | None) -> None:
        if time and time > self.time:
            self.wake_time = min(time, self.wake_time or time)


def decide(job: Job, seen: Observed, now: datetime) -> Decision:
    status = job.status.model_copy(deep=True)
    decision = Decision(status, now)
    attempt = status.attempt
    if status.finished:
        record_generation(status, job)
        _release(decision, job, seen, now)
        _expire(decision, job, now)
        return decision
    if attempt and not attempt.release_time:
        own = seen.of(attempt.number)
        decision.events += record_health(status, attempt, own)
        record_progress(status, attempt, own)
        attempt.ending = failure.ending_of(job, status, attempt, own, now)
    if attempt and not attempt.ending:
        report = _advance(decision, job, attempt, seen.of(attempt.number), now)
    elif _release(decision, job, seen, now):
        report = _between_attempts(decision, job, seen, now)
    elif attempt and attempt.ending:
        report = Report.of_ending("Stopping", attempt.ending)
    else:
        report = Report("Pending", "CleaningUp", "Waiting for the pods of an earlier job of this name to go.")
    decision.events += record_report(status, job, report, seen, now)
    if status.finished:
        _expire(decision, job, now)
    elif status.active_since:
        decision.wake_at(failure.deadline(job, status, now))
    return decision


def _advance(decision: Decision, job: Job, attempt: Attempt, seen: ObservedAttempt, now: datetime) -> Report:
    """Takes a live attempt forward."""
    _latch_started(job, attempt, seen)
    _ensure_children(decision, job, attempt, seen, now)
    phase, message = _phase(decision.status, attempt, seen)
    paused = phase == "Queued" or (seen.cluster is not None and seen.cluster.producers == 0)
    attempt.working_since = None if paused else attempt.working_since or now
    for time in _requeue_times(job, attempt, seen, now):
        decision.wake_at(time)
    problem = problems.while_running(job, attempt, seen, now)
    return Report.of_problem(phase, problem) if problem else Report(phase, phase, message, moving=phase != "Queued")


def _latch_started(job: Job, attempt: Attempt, seen: ObservedAttempt) -> None:
    """Latches what has come up, so that its absence will count as a loss."""
    attempt.checked |= bool(seen.driver_pod and seen.driver_pod.ready)
    attempt.admitted |= bool(seen.cluster and not seen.cluster.suspended)
    for role, count in job.required_pods.items():
        pods = seen.pods_of(role)
        if len(pods) == count and all(each.phase == "Running" for each in pods):
            attempt.pods.setdefault(role, failure.pods_digest(pods))
    attempt.autoscaled_producers = _autoscaled_producers(job, attempt, seen)


def _ensure_children(decision: Decision, job: Job, attempt: Attempt, seen: ObservedAttempt, now: datetime) -> None:
    """The driver, then the Ray cluster, and from then on the producers that are wanted."""
    producers = job.wanted_producers(attempt)
    cluster = seen.cluster
    if not cluster and problems.before_start(job, seen):
        decision.wake_at(now + RECHECK)
    elif not seen.driver and not seen.driver_pod:
        decision.actions.append(CreateDriver(attempt.number, producers or 0))
    elif attempt.checked and not cluster:
        decision.actions.append(CreateCluster(attempt.number, producers or 0))
    elif cluster and producers is not None and cluster.can_resize:
        leaving = _leaving_pods(cluster, producers, seen)
        if cluster.producers != producers or set(leaving) - set(cluster.leaving):
            decision.actions.append(Resize(cluster, producers, leaving))
    bounds = bounds_text(job.autoscale)
    if seen.driver_pod and seen.driver_pod.bounds not in (None, bounds):
        decision.actions.append(PatchAutoscaleBounds(seen.driver_pod, bounds))
    # While a pod on a lost node is listed, KubeRay does not replace it, and may not resize its group at all.
    decision.actions += [Delete(POD, each) for each in seen.pods_of(PRODUCER) if each.abandoned(now)]


def _requeue_times(job: Job, attempt: Attempt, seen: ObservedAttempt, now: datetime) -> Iterator[datetime | None]:
    """When the decision may change although no object has."""
    yield failure.stall_time(job, attempt, seen, now)
    for producer in seen.pods_of(PRODUCER):
        yield producer.exit and producer.exit.time and producer.exit.time + problems.MEMORY
        yield producer.deletion_time and producer.deletion_time + OVERDUE
    if any(pod.joining_time for pod in seen.pods):
        yield now + RECHECK
    if cluster := seen.cluster:
        yield cluster.creation_time + problems.PATIENCE
        if cluster.suspended:  # Kueue's answer is asked for, ever more rarely
            yield now + min(max((now - cluster.creation_time) / 4, RECHECK / 2), 12 * RECHECK)


def _phase(status: Status, attempt: Attempt, seen: ObservedAttempt) -> tuple[Phase, str]:
    if seen.driver and seen.driver.suspended:
        return "Queued", f"The namespace's default queue has not yet admitted the driver, Job {seen.driver.name}."
    if not attempt.checked:
        return "Checking", "The driver is checking the job, on a CPU."
    if seen.cluster and seen.cluster.suspended:
        answer = f": {problems.quoted(seen.admission.message)}" if seen.admission and seen.admission.message else "."
        return "Queued", f"Waiting in the queue '{seen.cluster.queue}'{answer}"
    if attempt.training:
        doing = "Measuring." if isinstance(status, ProfileStatus) else "Training."
        return "Running", f"{doing} {status.bottleneck or ''}".strip()
    return "Starting", "The Ray cluster is starting, and the model is loading."


def _between_attempts(decision: Decision, job: Job, seen: Observed, now: datetime) -> Report:
    """The job holds nothing: it finishes, waits, or begins an attempt."""
    status = decision.status
    last = status.attempt
    if last and not last.release_time:
        last.release_time = now
        status.failures += failure.counts_as_failure(status, last)
    ending = last.ending if last else None
    if ending and ending.verdict == "Complete":
        return Report("Complete", "Complete", _result(status))
    if ending and ending.verdict == "Fail":
        return Report.of_ending("Failed", ending)
    if ending and ending.verdict == "Retry" and status.failures > job.lifecycle.backoff_limit:
        message = f"{status.failures} attempts failed without a checkpoint. The last: {ending.reason}. {ending.message}"
        return Report("Failed", "BackoffLimitExceeded", message, warning=True)
    if job.lifecycle.suspend:
        return Report("Suspended", "Suspended", "The job holds no pods. Set spec.suspend to false to resume.")
    if late := failure.out_of_time(job, status, now):
        return Report("Failed", *late[1:], warning=True)
    start = last.release_time + failure.backoff(status, last) if last and last.release_time else now
    if ending and now < start:
        decision.wake_at(start)
        return Report.of_ending("Restarting", ending)
    if problem := problems.before_start(job, seen):
        decision.wake_at(None if job.fault else now + RECHECK)
        return Report.of_problem("Pending", problem)

    decision.restarted_for = ending.reason if ending and ending.verdict != "Pause" else None
    status.restarts += bool(decision.restarted_for)
    status.start_time = status.start_time or now
    number = last.number + 1 if last else 1
    status.attempt = Attempt(
        number=number,
        spec_digest=job.spec_digest,
        start_time=now,
        first_checkpoint=status.last_checkpoint,
        fruitless=failure.fruitless(status, last) if last else 0,
        autoscaled_producers=last.autoscaled_producers if last and decision.restarted_for else None,
    )
    own = replace(seen, progress=None).of(number)  # the progress was the last driver's
    return _advance(decision, job, status.attempt, own, now)


def _result(status: Status) -> str:
    if not isinstance(status, ProfileStatus):
        return f"The model is in {status.model_path or 'the run folder'}."
    if not status.recommendation:
        return "The sweep has no recommendation. The driver's log says why."
    best = status.recommendation
    return f"The recommended job, at {best.step_seconds:.3g} s a step, is in {best.manifest_path or 'the run folder'}."


def _expire(decision: Decision, job: Job, now: datetime) -> None:
    ttl = job.lifecycle.ttl_seconds_after_finished
    finished = decision.status.completion_time
    if ttl is None or finished is None:
        return
    expiry = finished + timedelta(seconds=ttl)
    decision.wake_at(expiry)
    if now >= expiry:
        decision.actions.append(DeleteJob())


def _autoscaled_producers(job: Job, attempt: Attempt, seen: ObservedAttempt) -> int | None:
    """The driver's wish within the job's bounds. Until it has one, the size stays as it is."""
    if not job.autoscale:
        return None
    wish = seen.progress.wanted_producers if seen.progress else None
    sizes = (wish, attempt.autoscaled_producers, seen.cluster.producers if seen.cluster else None, job.producers)
    return job.autoscale.clamp(next(size for size in sizes if size is not None))


def _leaving_pods(cluster: Cluster, producers: int, seen: ObservedAttempt) -> tuple[str, ...]:
    """The pods to delete: those that the driver has drained and, if too many remain, the least useful of the rest.

    A pod stays listed until it is gone. KubeRay counts an unlisted one that is still ending, and would delete another.
    """
    pods = seen.pods_of(PRODUCER)
    drained = seen.progress.drained_pods if seen.progress else []
    going = [pod for pod in pods if pod.name in drained or pod.name in cluster.leaving]
    if producers < (cluster.producers or 0):
        rest = [pod for pod in pods if pod not in going]
        # A pod is ready long before its engine is, so the newest are the likeliest to hold no work.
        rest.sort(key=lambda pod: (bool(pod.deletion_time), not pod.ready, not pod.node, pod.creation_time, pod.name))
        going += rest[producers:]
    return tuple(sorted(pod.name for pod in going))


def _release(decision: Decision, job: Job, seen: Observed, now: datetime) -> bool:
    """With no attempt live, ends whatever is left of any. Returns whether all is gone."""
    attempt = decision.status.attempt
    number = attempt.number if attempt else 0
    ending = attempt.ending if attempt else None
    grace_end = (ending.time if ending else now) + timedelta(seconds=job.lifecycle.termination_grace_period_seconds)
    drivers_ended = [_end_driver(decision, driver, seen, number, grace_end, now) for driver in seen.drivers]

    pod = seen.of(number).driver_pod
    saving = pod and pod.phase == "Running" and pod.live(now) and not pod.exit and now < grace_end
    kept = number if saving and ending and ending.reason in failure.CLUSTER_INTACT else None
    decision.actions += [Delete(RAYCLUSTER, c) for c in seen.clusters if c.attempt != kept and not c.deletion_time]
    decision.wake_at(grace_end if kept else None)
    live = [pod for pod in seen.pods if pod.live(now)]
    for pod in live:
        decision.wake_at(pod.deletion_time and pod.deletion_time + OVERDUE)
    return all(drivers_ended) and not live and not seen.clusters


def _end_driver(
    decision: Decision, driver: DriverJob, seen: Observed, latest: int, grace_end: datetime, now: datetime
) -> bool:
    """Returns whether the Job will start nothing more. It is deleted only where no log is lost, or none can be had."""
    pod = seen.of(driver.attempt).driver_pod
    ended = driver.result is not None or (pod is not None and pod.phase in ("Succeeded", "Failed"))
    has_log = pod is not None and (pod.phase == "Running" or pod.exit is not None) and not pod.abandoned(now)
    answers = has_log and now < grace_end + OVERDUE
    if driver.attempt <= max(latest - KEPT_DRIVERS, 0) or not (ended or answers):
        if not driver.deletion_time:
            decision.actions.append(Delete(JOB, driver))
        return ended and driver.attempt > 0
    if pod and not ended:
        # A pod ends a moment after its main container, unless a sidecar runs on.
        stop_time = pod.exit.time + 2 * RECHECK if pod.exit and pod.exit.time else now
        if now >= stop_time and not (pod.told_to_stop or pod.deletion_time):
            decision.actions.append(StopDriver(pod))
        decision.wake_at(stop_time if stop_time > now else grace_end + OVERDUE)
    return ended
