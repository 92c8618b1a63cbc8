"""Recoveries in place: what caused each, and which count against `backoffLimit`.

The driver says that there is one. It cannot tell an OOM kill or an eviction from a lost node, and Kubernetes may say so
before or after it. So the cause is revised until the recovery ends, and counted then.
"""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from rljob_api.driver import Progress, Recovery
from rljob_api.roles import CONSUMER
from rljob_api.status import Attempt, Evidence, RecoveryStatus
from rljob_operator.kube.objects import ObservedAttempt, Pod
from rljob_operator.policy.actions import Decision
from rljob_operator.policy.conditions import MAX_TEXT, Report
from rljob_operator.policy.failure import pods_digest, replaceable_roles
from rljob_operator.policy.job import Job
from rljob_operator.policy.problems import crashed, own_eviction, quoted, taken_away, title

_STRENGTH: list[Evidence] = ["Driver", "Exit", "Removal", "Limit"]
_NODE_RESTARTED = ("Unknown", "ContainerStatusUnknown")  # the reasons of containers that a reboot ended


class _Cause(NamedTuple):
    """One account of a recovery."""

    evidence: Evidence
    at_fault: bool
    reason: str
    message: str


def record_recovery(decision: Decision, job: Job, attempt: Attempt, seen: ObservedAttempt) -> None:
    """Follows the driver's latest recovery, from its first report to its end."""
    progress = seen.progress
    attempt.recovers_in_place |= bool(progress and progress.recovers_in_place)
    told = progress.recovery if progress and attempt.recovers_in_place else None
    if not progress or not told:
        return
    if not attempt.recovery or told.number > attempt.recovery.number:
        _begin(decision, job, attempt, progress, told)
    recovery = attempt.recovery
    if not recovery or recovery.end_time:
        return
    _revise(decision, recovery, list(_causes(job, attempt, recovery, told, seen)))
    if told.finished:
        _end(decision, job, attempt, recovery)
        decision.events.append(rolled_back(recovery.from_step, told.to_step))


def under_way(attempt: Attempt) -> RecoveryStatus | None:
    return attempt.recovery if attempt.recovery and not attempt.recovery.end_time else None


def silent_pods(job: Job, attempt: Attempt, seen: ObservedAttempt) -> list[Pod]:
    """Trainers' pods whose node both Ray and Kubernetes have given up. To wait out their toleration gains nothing."""
    pods = seen.pods_of(*job.required_pods) if under_way(attempt) else []
    roles = replaceable_roles(job, attempt)
    return [pod for pod in pods if pod.role in roles and pod.node_lost and not (pod.deletion_time or pod.gone)]


def rolled_back(from_step: int, to_step: int | None) -> Report:
    """The Event that says what a loss cost."""
    if to_step is None:
        message = f"The run has no checkpoint yet, so its steps up to step {from_step} are lost."
        return Report("Running", "RolledBack", message, warning=True)
    lost = max(from_step - to_step, 0)
    count = {0: "No step was", 1: "1 step was"}.get(lost, f"{lost} steps were")
    return Report("Running", "RolledBack", f"{count} lost. Training goes on from step {to_step}.", warning=lost > 0)


def _begin(decision: Decision, job: Job, attempt: Attempt, progress: Progress, told: Recovery) -> None:
    last = attempt.recovery
    from_step = told.from_step
    if last and not last.end_time:
        from_step = max(from_step, last.from_step)  # its lost steps have had no Event
        _end(decision, job, attempt, last)
    saved = progress.last_checkpoint or decision.status.last_checkpoint
    fruitless = (saved or 0) <= (attempt.first_checkpoint or 0)
    if not fruitless:
        attempt.first_checkpoint = saved
        attempt.fruitless = 0
    decision.status.recoveries += told.number - (last.number if last else 0)
    since = last.end_time if last else attempt.start_time
    attempt.recovery = RecoveryStatus(number=told.number, from_step=from_step, fruitless=fruitless, since=since)


def _revise(decision: Decision, recovery: RecoveryStatus, causes: list[_Cause]) -> None:
    best = max(causes, key=lambda cause: _STRENGTH.index(cause.evidence))
    if recovery.evidence and _STRENGTH.index(best.evidence) <= _STRENGTH.index(recovery.evidence):
        return
    if best.reason != recovery.reason:
        decision.events.append(Report("Recovering", best.reason, best.message, warning=True))
    recovery.evidence, recovery.at_fault, recovery.reason, recovery.message = best


def _end(decision: Decision, job: Job, attempt: Attempt, recovery: RecoveryStatus) -> None:
    for role in replaceable_roles(job, attempt):
        attempt.pods.pop(role, None)  # the new pods are latched in their place
    recovery.end_time = decision.time
    decision.recovered_for = recovery.reason
    if recovery.at_fault and recovery.fruitless:
        decision.status.failures += 1
        attempt.last_failure = f"{recovery.reason}. {recovery.message}"


def _causes(
    job: Job, attempt: Attempt, recovery: RecoveryStatus, told: Recovery, seen: ObservedAttempt
) -> Iterator[_Cause]:
    def is_new(time: datetime | None) -> bool:
        return not (time and recovery.since) or time > recovery.since

    roles = replaceable_roles(job, attempt)
    how = told.cause if told.cause in ("Crashed", "Hung") else "Lost"
    role = told.role if told.role in roles else CONSUMER  # the job's owner controls what the driver says
    words = quoted(told.message or f"A {role} was lost", MAX_TEXT)
    yield _Cause("Driver", how != "Lost", f"{title(role)}{how}", words)
    for role in roles:
        pods = seen.pods_of(role)
        for pod in pods:
            disrupted = pod.disruption is not None and is_new(pod.disruption_time)
            exit = pod.exit if pod.exit and is_new(pod.exit.time) else None
            if disrupted and (eviction := own_eviction(pod)):
                yield _Cause("Limit", True, eviction.reason, eviction.message)
            elif exit and exit.reason == "OOMKilled":
                yield _Cause("Limit", True, *crashed(pod, exit)[:2])
            elif disrupted or (not pod.gone and (pod.deletion_time or pod.node_lost)):
                yield _Cause("Removal", False, f"{title(role)}Lost", taken_away(pod))
            elif exit and exit.reason not in _NODE_RESTARTED:
                yield _Cause("Exit", True, *crashed(pod, exit)[:2])
        if role in attempt.pods and attempt.pods[role] != pods_digest(pods):
            yield _Cause("Removal", False, f"{title(role)}Lost", f"A {role} pod was removed.")
