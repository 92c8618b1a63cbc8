"""When an attempt ends, whose fault it was, and how long the next one waits."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from pydantic import ValidationError

from rljob_api.driver import Outcome
from rljob_api.errors import ExitCode
from rljob_api.roles import CONSUMER, MODEL_SECTIONS, PRODUCER, VISION
from rljob_api.status import Attempt, Ending, Status, Verdict
from rljob_operator.children.blueprint import digest
from rljob_operator.kube.kinds import DRIVER, HEAD
from rljob_operator.kube.objects import Exit, ObservedAttempt, Pod
from rljob_operator.policy.job import Job
from rljob_operator.policy.problems import (
    EDIT,
    Problem,
    claim_problem,
    crashed,
    own_eviction,
    quoted,
    taken_away,
    title,
    while_running,
)

Cause = tuple[Verdict, str, str]

TRAINERS = (CONSUMER, *MODEL_SECTIONS, VISION)
MAX_BACKOFF = timedelta(minutes=5)
MAX_HELD = timedelta(minutes=1)  # the longest back-off during which the job holds its nodes
MAX_HELD_LOSSES = 10  # in a row with no checkpoint. They count as no failure, so nothing else would free the nodes
# How long a partly scheduled job holds its nodes after the last pod found one. An autoscaler needs minutes for a node,
# and a job that trains has more to lose. kube-prometheus's KubePodNotReady fires after 15.
GANG_WAIT = timedelta(minutes=5)
GANG_WAIT_IN_TRAINING = timedelta(minutes=10)
MAX_GANG_BACKOFF = timedelta(minutes=8)  # an autoscaler removes an idle node after 10
_NO_ROOM = ("Unschedulable", "QuotaExceeded")
_RESUMES = "A new attempt resumes from the last checkpoint."


def outcome_of(exit: Exit) -> Outcome:
    try:
        return Outcome.model_validate_json(exit.message)
    except ValidationError:
        return Outcome(message=exit.message)  # the driver died without a word, and this is the end of its log


def pods_digest(pods: list[Pod]) -> str:
    return digest(" ".join(sorted(pod.uid for pod in pods if not pod.gone)))


def replaceable_roles(job: Job, attempt: Attempt) -> list[str]:
    """The roles whose pods the attempt can lose and get back."""
    return [role for role in job.required_pods if role in TRAINERS and attempt.recovers_in_place]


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
    return "Fail", "DeadlineExceeded", f"The job used up its {seconds} s. Raise activeDeadlineSeconds to go on."


def stall_time(job: Job, attempt: Attempt, seen: ObservedAttempt, now: datetime) -> datetime | None:
    """When the attempt counts as stalled if nothing moves. Silence is no evidence: the fault may be the operator's."""
    # A later attempt may hold its nodes while its driver cannot start.
    driverless = seen.cluster is not None and (not seen.driver_pod or seen.driver_pod.phase == "Pending")
    if not (seen.progress or driverless) or not attempt.working_since or seen.unreachable:
        return None
    idle = int((now - attempt.working_since).total_seconds())
    idle = min(idle, int(seen.progress.idle_seconds)) if seen.progress else idle
    return now + timedelta(seconds=job.lifecycle.progress_deadline_seconds - idle)


def is_partly_scheduled(seen: ObservedAttempt, problem: Problem | None) -> bool:
    """Whether the job holds nodes that it cannot use, with no queue to see that it gets the rest."""
    holds = any(pod.node and not pod.gone for pod in seen.pods if pod.role not in (DRIVER, HEAD))
    return holds and _lacks_room(problem) and seen.cluster is not None and not seen.cluster.queue


def let_go_time(attempt: Attempt, seen: ObservedAttempt) -> datetime | None:
    """When a partly scheduled job gives its nodes up, unless another of its pods finds one."""
    if not attempt.partly_scheduled_since:
        return None
    placed = (pod.scheduled_time for pod in seen.pods if pod.scheduled_time)
    return max([attempt.partly_scheduled_since, *placed]) + (GANG_WAIT_IN_TRAINING if attempt.training else GANG_WAIT)


def _lacks_room(problem: Problem | None) -> bool:
    return problem is not None and problem.blocking and problem.reason in _NO_ROOM


def ending_of(job: Job, status: Status, attempt: Attempt, seen: ObservedAttempt, now: datetime) -> Ending | None:
    """The attempt's ending, if it has one. Until its pods are gone, better evidence may replace an earlier ending."""
    cause = _from_exit_status(attempt, seen)
    if attempt.ending is None:
        cause = cause or next(_causes(job, status, attempt, seen, now), None)
    elif cause is None and attempt.ending.reason == "DriverCrashed":
        cause = _reclassify_crash(job, attempt, seen, now)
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


def too_many_failures(failures: int, last: str) -> Cause:
    return "Fail", "BackoffLimitExceeded", f"The job failed {failures} times without a checkpoint. The last: {last}"


def restarts_soon(job: Job, status: Status, attempt: Attempt, now: datetime) -> bool:
    """Whether another attempt of the same spec follows this one, which did not end in order to free its nodes."""
    ending = attempt.ending
    if not ending or ending.verdict not in ("Retry", "Resume") or status.finished:
        return False
    failures = status.failures + (not attempt.release_time and counts_as_failure(status, attempt))
    gives_up = ending.verdict == "Retry" and failures > job.lifecycle.backoff_limit
    is_futile = ending.reason in ("PartlyScheduled", "Stalled") or fruitless(status, attempt) > MAX_HELD_LOSSES
    lets_go = ending.verdict == "Resume" and is_futile
    interrupted = job.lifecycle.suspend or job.spec_digest != attempt.spec_digest or out_of_time(job, status, now)
    return not (gives_up or lets_go or interrupted)


def backoff(job: Job, status: Status, attempt: Attempt) -> timedelta:
    """One loss resumes at once. A row of them is free too, but must not make the job spin."""
    row = min(fruitless(status, attempt), 10)
    if attempt.ending and attempt.ending.reason == "PartlyScheduled":
        # Two jobs that hold each other's nodes must not come back together.
        jitter = timedelta(seconds=int(digest(f"{job.label} {attempt.number}"), 16) % 60)
        return min(timedelta(minutes=1 << max(row - 1, 0)), MAX_GANG_BACKOFF) + jitter
    waits = row > 1 or (attempt.ending is not None and attempt.ending.verdict == "Retry")
    return min(timedelta(seconds=5 << row), MAX_BACKOFF) if waits else timedelta()


def _from_exit_status(attempt: Attempt, seen: ObservedAttempt) -> Cause | None:
    exit = seen.driver_exit
    if (exit and exit.code == ExitCode.DONE) or (seen.driver and seen.driver.result == "Complete"):
        return "Complete", "Completing", "The work is done. Releasing the pods."
    if exit and exit.code == ExitCode.USER_ERROR:
        reason = "UserError" if attempt.checked else "PreflightFailed"
        message = quoted(outcome_of(exit).message, 3000)
        return "Fail", reason, f"{message} Correct the spec, or else delete the job and apply it again."
    return None


def _causes(job: Job, status: Status, attempt: Attempt, seen: ObservedAttempt, now: datetime) -> Iterator[Cause]:
    """In order of precedence: a driver that crashed because a consumer was evicted is not to blame."""
    if job.lifecycle.suspend:
        yield "Pause", "Suspending", "Saving a checkpoint and releasing the pods."
    if late := out_of_time(job, status, now):
        yield late
    if job.spec_digest != attempt.spec_digest:
        yield "Pause", "SpecChanged", "Saving a checkpoint, to resume with the changed spec."
    if attempt.last_failure and status.failures > job.lifecycle.backoff_limit:
        yield too_many_failures(status.failures, attempt.last_failure)
    yield from _losses(job, attempt, seen)
    yield from _crashes(job, attempt, seen)
    for pod in seen.pods_of(*job.required_pods):
        # The volume is held by another of our pods, so waiting would only keep the accelerators idle.
        if pod.warning and "Multi-Attach" in pod.warning.message and (problem := claim_problem(pod, seen)):
            yield "Fail", problem.reason, problem.message
    yield from _waits(job, attempt, seen, now)


def _waits(job: Job, attempt: Attempt, seen: ObservedAttempt, now: datetime) -> Iterator[Cause]:
    problem = while_running(job, attempt, seen, now)
    let_go = let_go_time(attempt, seen)
    if let_go and now >= let_go and problem and is_partly_scheduled(seen, problem):
        what = "Only some of the job's pods found a node, so it lets go of them all, and will try again."
        yield "Resume", "PartlyScheduled", f"{what} {problem.message}"
    stalled = stall_time(job, attempt, seen, now)
    if stalled and now >= stalled:
        advice = f"See the driver's log, or raise progressDeadlineSeconds. {EDIT}"
        why = problem.message if problem and problem.blocking else advice
        # Waiting for room is not the job's fault, but what it holds meanwhile may be what another job waits for.
        verdict: Verdict = "Resume" if _lacks_room(problem) else "Retry"
        yield verdict, "Stalled", f"Nothing has moved for {job.lifecycle.progress_deadline_seconds} s. {why}"


def _losses(job: Job, attempt: Attempt, seen: ObservedAttempt) -> Iterator[Cause]:
    if attempt.admitted and seen.cluster and seen.cluster.suspended:
        yield "Resume", "Preempted", "The queue took the job's quota back. It will be queued again."
    if (attempt.admitted or attempt.inherited) and (not seen.cluster or seen.cluster.deletion_time):
        yield "Resume", "ClusterLost", f"The RayCluster was deleted. {_RESUMES}"
    for role in job.required_pods:
        pods = seen.pods_of(role)
        if role in replaceable_roles(job, attempt):
            yield from (_lost(pod) for pod in pods if own_eviction(pod) and not _has_begun(attempt))
            continue
        yield from (_lost(pod) for pod in pods if pod.disruption or pod.deletion_time)
        if role in attempt.pods and attempt.pods[role] != pods_digest(pods):
            yield "Resume", f"{title(role)}Lost", f"A {role} pod was removed. {_RESUMES}"
    if not attempt.generating:  # each new pod would download the model again, which looks like progress
        yield from (_lost(pod) for pod in seen.pods_of(PRODUCER) if own_eviction(pod))
    pod = seen.driver_pod
    if pod and (pod.disruption or pod.deletion_time or (pod.exit and pod.exit.code == ExitCode.INTERRUPTED)):
        yield _lost(pod)
    ended_unseen = (seen.driver and seen.driver.result) or (pod and pod.phase == "Failed")
    if (attempt.checked and not (seen.driver and pod)) or (ended_unseen and not seen.driver_exit):
        yield "Resume", "DriverLost", f"The driver was removed. {_RESUMES}"


def _has_begun(attempt: Attempt) -> bool:
    """Until then the driver may never have seen a trainer that fails, and so would report no recovery to count."""
    return attempt.training or attempt.recovery is not None


def _lost(pod: Pod) -> Cause:
    if eviction := own_eviction(pod):
        return "Retry", eviction.reason, eviction.message
    return "Resume", f"{title(pod.role)}Lost", f"{taken_away(pod)} {_RESUMES}"


def _crashes(job: Job, attempt: Attempt, seen: ObservedAttempt) -> list[Cause]:
    replaceable = replaceable_roles(job, attempt)
    # A trainer that is taken away exits too.
    excused = [pod for pod in seen.pods if pod.role in replaceable and (_has_begun(attempt) or _is_leaving(pod))]
    crashes = [crashed(pod, pod.exit) for pod in seen.pods_of(*job.required_pods) if pod.exit and pod not in excused]
    crashes.sort(key=lambda crash: crash.reason != "OOMKilled")
    if seen.driver_pod and seen.driver_exit:
        last_words = outcome_of(seen.driver_exit).message
        crashes.append(crashed(seen.driver_pod, seen.driver_exit._replace(message=last_words)))
    return [("Retry", crash.reason, crash.message) for crash in crashes]


def _is_leaving(pod: Pod) -> bool:
    return bool(pod.disruption or pod.deletion_time)


def _reclassify_crash(job: Job, attempt: Attempt, seen: ObservedAttempt, now: datetime) -> Cause | None:
    """The driver notices a dead worker before Kubernetes does. By now we are deleting pods, so that shows nothing."""
    for pod in seen.pods_of(*job.required_pods):
        if pod.role in replaceable_roles(job, attempt):  # the driver outlives those
            continue
        if pod.disruption or pod.abandoned(now):
            return _lost(pod)
        if pod.exit and pod.exit.reason == "OOMKilled":
            return "Retry", "OOMKilled", crashed(pod, pod.exit).message
    return None
