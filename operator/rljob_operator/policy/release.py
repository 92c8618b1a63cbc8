"""What becomes of an ended attempt's driver, RayCluster and pods.

The RayCluster is the job's place in its queue, so the next attempt takes it over wherever it can.
"""

from datetime import datetime, timedelta

from rljob_api.status import Attempt, Status
from rljob_operator.kube.kinds import DRIVER, HEAD, JOB, POD, RAYCLUSTER
from rljob_operator.kube.objects import OVERDUE, Cluster, DriverJob, Observed, ObservedAttempt, Pod
from rljob_operator.policy import failure, problems
from rljob_operator.policy.actions import Decision, Delete, HandOver, StopDriver
from rljob_operator.policy.job import Job

KEPT_DRIVERS = 3  # for their logs
FAILED_DRIVER_TTL = timedelta(minutes=10)  # kube-prometheus's KubeJobFailed fires after 15
SIDECAR_WAIT = timedelta(seconds=10)
REPLACED_GRACE_SECONDS = 2  # with the driver gone, a Ray pod has nothing to save


def kept_cluster(job: Job, status: Status, seen: Observed, now: datetime) -> Cluster | None:
    """The RayCluster that the next attempt is to take over."""
    last = status.attempt
    if not last or not failure.restarts_soon(job, status, last, now) or problems.before_start(job, seen):
        return None
    for cluster in seen.clusters:
        preempted = cluster.suspended and last.admitted
        if cluster.attempt in (last.ray_number, last.number + 1) and not (cluster.deletion_time or preempted):
            # With no admission to keep, a long wait is better spent without the nodes.
            return cluster if cluster.queue or failure.backoff(job, status, last) <= failure.MAX_HELD else None
    return None


def release(decision: Decision, job: Job, seen: Observed, now: datetime) -> bool:
    """With no attempt live, ends whatever the next one cannot use. Returns whether all of that is gone."""
    attempt = decision.status.attempt
    own = seen.of(attempt)
    ending = attempt.ending if attempt else None
    grace_end = (ending.time if ending else now) + timedelta(seconds=job.lifecycle.termination_grace_period_seconds)
    drivers_ended = [_end_driver(decision, driver, seen, grace_end, now) for driver in seen.drivers]
    live = [pod for pod in seen.pods if pod.live(now)]
    no_driver = all(drivers_ended) and not any(pod.role == DRIVER for pod in live)
    for pod in live:
        decision.wake_at(pod.deletion_time and pod.deletion_time + OVERDUE)

    needed = now < grace_end and _needs_cluster(own, now)
    decision.wake_at(grace_end if needed else None)
    kept = kept_cluster(job, decision.status, seen, now)
    spared = kept or (own.cluster if needed else None)
    decision.actions += [
        Delete(RAYCLUSTER, each) for each in seen.clusters if each != spared and not each.deletion_time
    ]
    if not (attempt and kept):
        return no_driver and not live and not seen.clusters
    if not no_driver:
        return False
    if kept.attempt == attempt.ray_number and _can_keep_pods(job, attempt, own, now):
        return True
    return _replace_pods(decision, kept, attempt.number + 1, live)


def tidy(decision: Decision, seen: Observed, now: datetime) -> None:
    """Deletes what is only in the way, in any phase."""
    attempt = decision.status.attempt
    decision.actions += [Delete(POD, pod) for pod in seen.pods if pod.stuck(now)]
    if attempt and attempt.inherited and not attempt.ending:
        # KubeRay may make a pod from the templates as they were before the hand-over.
        strays = [pod for pod in seen.pods if pod.role != DRIVER and pod.attempt != attempt.inherited]
        decision.actions += [
            Delete(POD, pod, REPLACED_GRACE_SECONDS) for pod in strays if not (pod.deletion_time or pod.gone)
        ]
    _expire_drivers(decision, seen, now)


def _expire_drivers(decision: Decision, seen: Observed, now: datetime) -> None:
    """Deletes the Jobs of drivers that were stopped or crashed, unless the job failed with them."""
    status = decision.status
    last = status.attempt
    needed = last.number if last and (status.phase == "Failed" or not last.release_time) else None
    for driver in seen.drivers:
        if driver.result == "Failed" and driver.end_time and driver.attempt != needed and not driver.deletion_time:
            decision.wake_at(driver.end_time + FAILED_DRIVER_TTL)
            if now >= driver.end_time + FAILED_DRIVER_TTL and Delete(JOB, driver) not in decision.actions:
                decision.actions.append(Delete(JOB, driver))


def _needs_cluster(seen: ObservedAttempt, now: datetime) -> bool:
    """Whether the driver may be saving. Kueue would also suspend a Job that is just ending, and so lose its log."""
    pod = seen.driver_pod
    if pod and pod.exit:
        return bool(seen.cluster and seen.cluster.queue and seen.driver and not seen.driver.result)
    return pod is not None and pod.phase == "Running" and pod.live(now)


def _can_keep_pods(job: Job, attempt: Attempt, seen: ObservedAttempt, now: datetime) -> bool:
    """Only if nothing but the driver was lost, and it is known to be dead. Its workers die with it.

    A driver on a silent node may still reach the head. A new head shuts it out.
    """
    only_driver = attempt.ending is not None and attempt.ending.reason == "DriverLost"
    in_doubt = seen.driver_pod is not None and seen.driver_pod.abandoned(now)
    harmed = any(pod.exit or pod.disruption or pod.deletion_time for pod in seen.pods_of(*job.required_pods))
    return only_driver and not in_doubt and not harmed and not any(map(problems.own_eviction, seen.pods))


def _replace_pods(decision: Decision, cluster: Cluster, attempt: int, live: list[Pod]) -> bool:
    """Has KubeRay make every pod anew, for this attempt. Returns whether the old ones are gone."""
    if cluster.attempt != attempt:
        decision.actions.append(HandOver(cluster, attempt))
        return False
    old = [pod for pod in live if pod.attempt != attempt]
    # The head goes first, so that no new worker joins it.
    going = [pod for pod in old if pod.role == HEAD] or old
    decision.actions += [Delete(POD, pod, REPLACED_GRACE_SECONDS) for pod in going if not pod.deletion_time]
    return not old


def _end_driver(decision: Decision, driver: DriverJob, seen: Observed, grace_end: datetime, now: datetime) -> bool:
    """Returns whether the Job will start nothing more. It is deleted only where no log is lost, or none can be had."""
    latest = decision.status.attempt.number if decision.status.attempt else 0
    pod = next((pod for pod in seen.pods if pod.role == DRIVER and pod.attempt == driver.attempt), None)
    ended = driver.result is not None or (pod is not None and pod.phase in ("Succeeded", "Failed"))
    has_log = pod is not None and (pod.phase == "Running" or pod.exit is not None) and not pod.abandoned(now)
    answers = has_log and now < grace_end + OVERDUE
    if driver.attempt <= max(latest - KEPT_DRIVERS, 0) or not (ended or answers):
        if not driver.deletion_time:
            decision.actions.append(Delete(JOB, driver))
        return ended and driver.attempt > 0
    if pod and not ended:
        # A pod ends a moment after its main container, unless a sidecar runs on.
        stop_time = pod.exit.time + SIDECAR_WAIT if pod.exit and pod.exit.time else now
        if now >= stop_time and not (pod.told_to_stop or pod.deletion_time):
            decision.actions.append(StopDriver(pod))
        decision.wake_at(stop_time if stop_time > now else grace_end + OVERDUE)
    return ended
