"""When an attempt ends, whose fault it was, and how long the next one waits."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta

from pydantic import ValidationError

from rljob_api.driver import Outcome
from rljob_api.errors import ExitCode
from rljob_api.status import Attempt, Ending, Status, Verdict
from rljob_operator.children.blueprint import digest
from rljob_operator.kube.objects import Exit, ObservedAttempt, Pod
from rljob_operator.policy.job import Job
from rljob_operator.policy.problems import EDIT, claim_problem, crashed, quoted, title, while_running

Cause = tuple[Verdict, str, str]

# After these the Ray cluster still works, so it is kept while the driver saves a checkpoint.
CLUSTER_INTACT = ("Suspending", "SpecChanged", "DeadlineExceeded", "DriverLost", "Stalled")
MAX_BACKOFF_SECONDS = 300
_OWN_LIMIT = re.compile(r"exceeds the|exceeded its")  # the kubelet's words for a pod past its own storage limit
_RESUMES = "A new attempt resumes from the last checkpoint."


def outcome_of(exit: Exit) -> Outcome:
    try:
        return Outcome.model_validate_json(exit.message)
    except ValidationError:
        return Outcome(message=exit.message)  # the driver died without a word, and this is the end of its log


def pods_digest(pods: list[Pod]) -> str:
    return digest(" ".join(sorted(pod.uid for pod in pods)))


def deadline(job: Job, status: Status, now: datetime) -> datetime | None:
    allowed = job.lifecycle.active_deadline_seconds
    if allowed is None:
        return None
    return (status.active_since or now) + timedelta(seconds=allowed - status.active_seconds)


def out_of_time(job: Job, status: Status, now: datetime) -> Cause | None:
    end = deadline(job, status, now)
    if end is None or now < end:
        return None
    seconds = job.lifecycle.active_deadline_seconds
    return "Fail", "DeadlineExceeded", f"The job used up its {seconds} s. Delete it and apply it again to go on."


def stall_time(job: Job, attempt: Attempt, seen: ObservedAttempt, now: datetime) -> datetime | None:
    """When the attempt counts as stalled if nothing moves. Silence is no evidence: the fault may be the operator's."""
    if not seen.progress or not attempt.working_since or seen.unreachable:
        return None
    idle = min(int(seen.progress.idle_seconds), int((now - attempt.working_since).total_seconds()))
    return now + timedelta(seconds=job.lifecycle.progress_deadline_seconds - idle)


def ending_of(job: Job, status: Status, attempt: Attempt, seen: ObservedAttempt, now: datetime) -> Ending | None:
    """The attempt's ending, if it has one. Until its pods are gone, better evidence may replace an earlier ending."""
    cause = _from_exit_status(attempt, seen)
    if attempt.ending is None:
        cause = cause or next(_causes(job, status, attempt, seen, now), None)
    elif cause is None and attempt.ending.reason == "DriverCrashed":
        cause = _reclassify_crash(job, seen, now)
    if cause is None:
        return attempt.ending
    verdict, reason, message = cause
    return Ending(verdict=verdict, reason=reason, message=message, time=attempt.ending.time if attempt.ending else now)


def fruitless(status: Status, attempt: Attempt) -> int:
    """How many attempts in a row, up to this one, were lost or crashed without committing a checkpoint."""
    was_lost = attempt.ending and attempt.ending.verdict != "Pause"
    return attempt.fruitless + 1 if was_lost and status.last_checkpoint == attempt.first_checkpoint else 0


def counts_as_failure(status: Status, attempt: Attempt) -> bool:
    return attempt.ending is not None and attempt.ending.verdict == "Retry" and fruitless(status, attempt) > 0


def backoff(status: Status, attempt: Attempt) -> timedelta:
    """One loss resumes at once. A row of them is free too, but must not make the job spin."""
    row = fruitless(status, attempt)
    waits = row > 1 or (attempt.ending is not None and attempt.ending.verdict == "Retry")
    return timedelta(seconds=min(5 * 2 ** min(row, 10), MAX_BACKOFF_SECONDS) if waits else 0)


def _from_exit_status(attempt: Attempt, seen: ObservedAttempt) -> Cause | None:
    exit = seen.driver_exit
    if (exit and exit.code == ExitCode.DONE) or (seen.driver and seen.driver.result == "Complete"):
        return "Complete", "Completing", "The work is done. Releasing the pods."
    if exit and exit.code == ExitCode.USER_ERROR:
        reason = "UserError" if attempt.checked else "PreflightFailed"
        message = quoted(outcome_of(exit).message, 3000)
        return "Fail", reason, f"{message} Correct it, delete the job and apply it again."
    return None


def _causes(job: Job, status: Status, attempt: Attempt, seen: ObservedAttempt, now: datetime) -> Iterator[Cause]:
    """In order of precedence: a driver that crashed because a consumer was evicted is not to blame."""
    if job.lifecycle.suspend:
        yield "Pause", "Suspending", "Saving a checkpoint and releasing the pods."
    if late := out_of_time(job, status, now):
        yield late
    if job.spec_digest != attempt.spec_digest:
        yield "Pause", "SpecChanged", "Saving a checkpoint, to resume with the changed spec."
    yield from _losses(job, attempt, seen)
    yield from _crashes(job, seen)
    for pod in seen.pods_of(*job.required_pods):
        # The volume is held by another of our pods, so waiting would only keep the accelerators idle.
        if pod.warning and "Multi-Attach" in pod.warning.message and (problem := claim_problem(pod, seen)):
            yield "Fail", problem.reason, problem.message
    stalled = stall_time(job, attempt, seen, now)
    if stalled and now >= stalled:
        problem = while_running(job, attempt, seen, now)
        problem = problem if problem and problem.blocking else None
        why = problem.message if problem else f"See the driver's log, or raise progressDeadlineSeconds. {EDIT}"
        # Waiting for room is not the job's fault, but what it holds meanwhile may be what another job waits for.
        verdict: Verdict = "Resume" if problem and problem.reason in ("Unschedulable", "QuotaExceeded") else "Retry"
        yield verdict, "Stalled", f"Nothing has moved for {job.lifecycle.progress_deadline_seconds} s. {why}"


def _losses(job: Job, attempt: Attempt, seen: ObservedAttempt) -> Iterator[Cause]:
    if attempt.admitted and seen.cluster and seen.cluster.suspended:
        yield "Resume", "Preempted", "The queue took the job's quota back. It will be queued again."
    if attempt.admitted and (not seen.cluster or seen.cluster.deletion_time):
        yield "Resume", "ClusterLost", f"The RayCluster was deleted. {_RESUMES}"
    for role in job.required_pods:
        pods = seen.pods_of(role)
        yield from (_lost(pod) for pod in pods if pod.disruption or pod.deletion_time)
        if role in attempt.pods and attempt.pods[role] != pods_digest(pods):
            yield "Resume", f"{title(role)}Lost", f"A {role} pod was removed. {_RESUMES}"
    pod = seen.driver_pod
    if pod and (pod.disruption or pod.deletion_time or (pod.exit and pod.exit.code == ExitCode.INTERRUPTED)):
        yield _lost(pod)
    ended_unseen = (seen.driver and seen.driver.result) or (pod and pod.phase == "Failed")
    if (attempt.checked and not (seen.driver and pod)) or (ended_unseen and not seen.driver_exit):
        yield "Resume", "DriverLost", f"The driver was removed. {_RESUMES}"


def _lost(pod: Pod) -> Cause:
    if pod.disruption and _OWN_LIMIT.search(pod.disruption):
        remedy = f"Raise that limit. {EDIT} A new job with storage.cache keeps the model off the node's disk."
        return "Retry", "DiskLimitExceeded", f"Pod {pod.name} was evicted: {quoted(pod.disruption)} {remedy}"
    how = f"was taken away: {quoted(pod.disruption)}" if pod.disruption else "was stopped from outside."
    return "Resume", f"{title(pod.role)}Lost", f"Pod {pod.name} {how} {_RESUMES}"


def _crashes(job: Job, seen: ObservedAttempt) -> list[Cause]:
    crashes = [crashed(pod, pod.exit) for pod in seen.pods_of(*job.required_pods) if pod.exit]
    crashes.sort(key=lambda crash: crash.reason != "OOMKilled")
    if seen.driver_pod and seen.driver_exit:
        last_words = outcome_of(seen.driver_exit).message
        crashes.append(crashed(seen.driver_pod, seen.driver_exit._replace(message=last_words)))
    return [("Retry", crash.reason, crash.message) for crash in crashes]


def _reclassify_crash(job: Job, seen: ObservedAttempt, now: datetime) -> Cause | None:
    """The driver notices a dead worker before Kubernetes does. By now we are deleting pods, so that shows nothing."""
    for pod in seen.pods_of(*job.required_pods):
        if pod.disruption or pod.abandoned(now):
            return _lost(pod)
        if pod.exit and pod.exit.reason == "OOMKilled":
            return "Retry", "OOMKilled", crashed(pod, pod.exit).message
    return None
