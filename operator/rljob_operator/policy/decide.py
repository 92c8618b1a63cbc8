"""One job's next step, as a pure function of the job, what was observed and the time.

Two things always hold. An attempt begins only when no earlier driver is alive, and no Ray pod that it does not take
over. A job is called Suspended, Complete or Failed only when it has no RayCluster and no live pod.
"""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta

from rljob_api.roles import PRODUCER
from rljob_api.status import Attempt, Ending, Phase, ProfileStatus, Status
from rljob_operator.children.driver import bounds_text
from rljob_operator.kube.kinds import DRIVER, POD
from rljob_operator.kube.objects import OVERDUE, Cluster, Observed, ObservedAttempt
from rljob_operator.policy import failure, problems, recovery
from rljob_operator.policy.actions import (
    CreateCluster,
    CreateDriver,
    Decision,
    Delete,
    DeleteJob,
    PatchAutoscaleBounds,
    QueueDriver,
    Resize,
)
from rljob_operator.policy.conditions import Report, record_generation, record_health, record_progress, record_report
from rljob_operator.policy.job import Job
from rljob_operator.policy.release import kept_cluster, release, tidy

RECHECK = timedelta(seconds=5)  # for what no watch tells us of


def decide(job: Job, seen: Observed, now: datetime) -> Decision:
    status = job.status.model_copy(deep=True)
    decision = Decision(status, now)
    attempt = status.attempt
    if status.finished and _is_edited(job, status, now):
        _reopen(status, now)
    if status.finished:
        record_generation(status, job)
        _settle_spec(job, status)
        release(decision, job, seen, now)
        tidy(decision, seen, now)
        _expire(decision, job, now)
        return decision
    if attempt and not attempt.release_time:
        own = seen.of(attempt)
        decision.events += record_health(status, attempt, own)
        record_progress(status, attempt, own)
        if not attempt.ending:
            recovery.record_recovery(decision, job, attempt, own)
        attempt.ending = failure.ending_of(job, status, attempt, own, now)
    if attempt and not attempt.ending:
        report = _advance(decision, job, attempt, seen.of(attempt), now)
    elif release(decision, job, seen, now):
        report = _between_attempts(decision, job, seen, now)
    elif attempt and attempt.ending:
        report = Report.of_ending("Stopping", attempt.ending)
    else:
        report = Report("Pending", "CleaningUp", "Waiting for the pods of an earlier job of this name to go.")
    decision.events += record_report(status, job, report, seen, now)
    tidy(decision, seen, now)
    if status.finished:
        _settle_spec(job, status)
        _expire(decision, job, now)
    elif status.active_since:
        decision.wake_at(failure.deadline(job, status, now))
    return decision


def _is_edited(job: Job, status: Status, now: datetime) -> bool:
    """Whether a finished job has just been given a spec that it has not run."""
    if job.generation == status.observed_generation:
        return False
    if not status.attempt:  # only its deadline can have ended it
        return not failure.out_of_time(job, status, now)
    return job.spec_digest != status.attempt.spec_digest


def _settle_spec(job: Job, status: Status) -> None:
    """Takes a finished job's spec as the one that it ended with, so that only a further change counts as an edit."""
    attempt = status.attempt
    if attempt and attempt.spec_digest != job.spec_digest:
        attempt.spec_digest = job.spec_digest
        attempt.needs = None  # no preflight has passed it


def _reopen(status: Status, now: datetime) -> None:
    """Lets a finished job go on. The preflight tells whether the new spec is still the run folder's run."""
    status.phase = "Pending"
    status.completion_time = None
    status.model_path = None
    status.failures = 0
    status.conditions = [each for each in status.conditions if each.type not in ("Complete", "Failed")]
    if status.attempt:
        status.attempt.ending = Ending(verdict="Pause", reason="SpecChanged", message="The spec has changed.", time=now)


def _advance(decision: Decision, job: Job, attempt: Attempt, seen: ObservedAttempt, now: datetime) -> Report:
    """Takes a live attempt forward."""
    _latch_started(job, attempt, seen)
    _ensure_children(decision, job, attempt, seen, now)
    _follow_size(decision, job, attempt, seen)
    decision.actions += [Delete(POD, pod) for pod in recovery.silent_pods(job, attempt, seen)]

    phase, message = _phase(job, decision.status, attempt, seen)
    problem = problems.while_running(job, attempt, seen, now)
    cluster = seen.cluster
    paused = (cluster.suspended or cluster.producers == 0) if cluster else phase == "Queued"
    attempt.working_since = None if paused else attempt.working_since or now
    partly = failure.is_partly_scheduled(seen, problem)
    attempt.partly_scheduled_since = (attempt.partly_scheduled_since or now) if partly else None
    for time in _requeue_times(job, attempt, seen, now):
        decision.wake_at(time)
    return Report.of_problem(phase, problem) if problem else Report(phase, phase, message, moving=phase != "Queued")


def _latch_started(job: Job, attempt: Attempt, seen: ObservedAttempt) -> None:
    """Latches what has come up, so that its absence will count as a loss."""
    attempt.checked |= bool(seen.driver_pod and seen.driver_pod.ready)
    # The driver's last answer may be older than its pod's readiness.
    answered = seen.unreachable or (seen.progress and seen.progress.stage != "Checking")
    if attempt.checked and attempt.needs is None and answered:
        told = seen.progress.needs if seen.progress else {}
        attempt.needs = {role: told[role] for role in (DRIVER, PRODUCER, *job.required_pods) if role in told}
    attempt.generating |= bool(seen.progress and seen.progress.producers)
    attempt.admitted |= bool(seen.cluster and not seen.cluster.suspended)
    for role, count in job.required_pods.items():
        pods = [pod for pod in seen.pods_of(role) if not pod.gone]
        if len(pods) == count and all(each.phase == "Running" and not each.deletion_time for each in pods):
            attempt.pods.setdefault(role, failure.pods_digest(pods))
    attempt.autoscaled_producers = _autoscaled_producers(job, attempt, seen)


def _ensure_children(decision: Decision, job: Job, attempt: Attempt, seen: ObservedAttempt, now: datetime) -> None:
    """The driver comes first until a preflight has passed the spec. From then on it starts with the Ray pods."""
    cluster = seen.cluster
    driver = seen.driver
    producers = (cluster.producers if cluster and not cluster.can_resize else job.wanted_producers(attempt)) or 0
    if not (cluster and driver) and problems.before_start(job, seen):
        decision.wake_at(now + RECHECK)
    elif not cluster and attempt.needs is not None:
        decision.actions.append(CreateCluster(attempt.number, producers))
    elif not (driver or seen.driver_pod or (cluster and cluster.suspended)):
        decision.actions.append(CreateDriver(attempt.number, producers, cluster))
    elif driver and driver.suspended and job.queue and not driver.queue:
        decision.actions.append(QueueDriver(driver))


def _follow_size(decision: Decision, job: Job, attempt: Attempt, seen: ObservedAttempt) -> None:
    """Gives the cluster the producers that are wanted, and the driver their bounds."""
    producers = job.wanted_producers(attempt)
    cluster = seen.cluster
    if cluster and producers is not None and cluster.can_resize:
        leaving = _leaving_pods(cluster, producers, seen)
        if cluster.producers != producers or set(leaving) - set(cluster.leaving):
            decision.actions.append(Resize(cluster, producers, leaving))
    bounds = bounds_text(job.autoscale)
    if seen.driver_pod and seen.driver_pod.bounds not in (None, bounds):
        decision.actions.append(PatchAutoscaleBounds(seen.driver_pod, bounds))


def _requeue_times(job: Job, attempt: Attempt, seen: ObservedAttempt, now: datetime) -> Iterator[datetime | None]:
    """When the decision may change although no object has."""
    yield failure.stall_time(job, attempt, seen, now)
    yield failure.let_go_time(attempt, seen)
    for pod in seen.pods:
        yield pod.exit and pod.exit.time and pod.exit.time + problems.MEMORY
        yield pod.deletion_time and pod.deletion_time + OVERDUE
    if any(pod.joining_time for pod in seen.pods):
        yield now + RECHECK
    if seen.cluster:
        yield seen.cluster.creation_time + problems.PATIENCE
    if any(each and each.suspended for each in (seen.cluster, seen.driver)):
        # Kueue's answer is asked for, ever more rarely.
        since = seen.cluster.creation_time if seen.cluster else attempt.start_time or now
        yield now + min(max((now - since) / 4, RECHECK / 2), 12 * RECHECK)


def _phase(job: Job, status: Status, attempt: Attempt, seen: ObservedAttempt) -> tuple[Phase, str]:
    answer = f": {problems.quoted(seen.admission.message)}" if seen.admission and seen.admission.message else "."
    if seen.driver and seen.driver.suspended:
        return (
            "Queued",
            f"The driver, Job {seen.driver.name}, waits in the queue '{seen.driver.queue or job.queue}'{answer}",
        )
    if seen.cluster and seen.cluster.suspended:
        return "Queued", f"Waiting in the queue '{seen.cluster.queue}'{answer}"
    if not (attempt.checked or seen.cluster or attempt.needs is not None):
        return "Checking", "The driver is checking the job, on a CPU."
    if lost := recovery.under_way(attempt):
        return "Recovering", f"{lost.message} The trainers are being replaced, and reload the last checkpoint."
    if attempt.training and not problems.awaits_first_engine(job, attempt, seen):
        doing = "Measuring." if isinstance(status, ProfileStatus) else "Training."
        return "Running", f"{doing} {status.bottleneck or ''}".strip()
    return "Starting", "The Ray cluster is starting, and the model is loading."


def _between_attempts(decision: Decision, job: Job, seen: Observed, now: datetime) -> Report:
    """Nothing is left but what the next attempt can use: the job finishes, waits, or begins that attempt."""
    status = decision.status
    last = status.attempt
    kept = kept_cluster(job, status, seen, now)
    just_ended = last is not None and not last.release_time
    if last and just_ended:
        last.release_time = now
        status.failures += failure.counts_as_failure(status, last)
    if last and last.ending and (final := _final_report(job, status, last.ending)):
        if job.spec_digest == last.spec_digest or job.fault:
            return final
        _reopen(status, now)  # it was edited while it ended
    ending = last.ending if last else None
    if last and just_ended:
        _tell_of_loss(decision, job, last)
    if job.lifecycle.suspend:
        return Report("Suspended", "Suspended", "The job holds no pods. Set spec.suspend to false to resume.")
    if late := failure.out_of_time(job, status, now):
        return Report("Failed", *late[1:], warning=True)
    if last and last.release_time and ending:
        wait = failure.backoff(job, status, last)
        start = last.release_time + (min(wait, failure.MAX_HELD) if kept else wait)
        if now < start:
            decision.wake_at(start)
            return Report.of_ending("Restarting", ending)
    if problem := problems.before_start(job, seen):
        decision.wake_at(None if job.fault else now + RECHECK)
        return Report.of_problem("Pending", problem)
    attempt = _begin_attempt(decision, job, kept, now)
    own = replace(seen, progress=None, unreachable=False).of(attempt)  # those were the last driver's
    return _advance(decision, job, attempt, own, now)


def _final_report(job: Job, status: Status, ending: Ending) -> Report | None:
    """How the job finishes, if this ending finishes it."""
    if ending.verdict == "Complete":
        return Report("Complete", "Complete", _result(status))
    if ending.verdict == "Fail":
        return Report.of_ending("Failed", ending)
    if ending.verdict == "Retry" and status.failures > job.lifecycle.backoff_limit:
        _, reason, message = failure.too_many_failures(status.failures, f"{ending.reason}. {ending.message}")
        return Report("Failed", reason, message, warning=True)
    return None


def _tell_of_loss(decision: Decision, job: Job, last: Attempt) -> None:
    """Shows the step that the next attempt starts from. A pause that saved every step is no news."""
    status = decision.status
    has_no_phase = status.phase != "Stopping" and not failure.backoff(job, status, last)  # which would tell of it
    if last.ending and last.ending.verdict == "Resume" and has_no_phase:
        decision.events.append(Report.of_ending("Stopping", last.ending))
    if not (last.training and last.ending and status.step) or isinstance(status, ProfileStatus):
        return
    told = last.recovery.from_step if last.recovery and recovery.under_way(last) else status.step
    if last.ending.verdict != "Pause" or told != status.last_checkpoint:
        decision.events.append(recovery.rolled_back(told, status.last_checkpoint))
    status.step = status.last_checkpoint


def _begin_attempt(decision: Decision, job: Job, kept: Cluster | None, now: datetime) -> Attempt:
    status = decision.status
    last = status.attempt
    decision.restarted_for = last.ending.reason if last and last.ending and last.ending.verdict != "Pause" else None
    status.restarts += bool(decision.restarted_for)
    status.start_time = status.start_time or now
    status.attempt = Attempt(
        number=last.number + 1 if last else 1,
        inherited=kept.attempt if kept else None,
        spec_digest=job.spec_digest,
        start_time=now,
        first_checkpoint=status.last_checkpoint,
        fruitless=failure.fruitless(status, last) if last else 0,
        needs=last.needs if last and last.spec_digest == job.spec_digest else None,
        autoscaled_producers=last.autoscaled_producers if last and decision.restarted_for else None,
    )
    return status.attempt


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
    pods = [pod for pod in seen.pods_of(PRODUCER) if not pod.gone]
    drained = seen.progress.drained_pods if seen.progress else []
    going = [pod for pod in pods if pod.name in drained or pod.name in cluster.leaving]
    if producers < (cluster.producers or 0):
        rest = [pod for pod in pods if pod not in going]
        # A pod is ready long before its engine is, so the newest are the likeliest to hold no work.
        rest.sort(key=lambda pod: (bool(pod.deletion_time), not pod.ready, not pod.node, pod.creation_time, pod.name))
        going += rest[producers:]
    return tuple(sorted(pod.name for pod in going))
