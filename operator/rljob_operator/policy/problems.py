"""No silent waiting: what keeps a job from running, each with a remedy. docs/troubleshooting.md has every reason."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from rljob_api.roles import PRODUCER
from rljob_api.status import Attempt
from rljob_operator.children.blueprint import field_of
from rljob_operator.kube.kinds import HEAD
from rljob_operator.kube.objects import Exit, Note, Observed, ObservedAttempt, Pod
from rljob_operator.policy.job import Job

# How long KubeRay and Kueue have to notice a new RayCluster.
PATIENCE = timedelta(seconds=7)
# How long a producer's crash is still news once it is running again.
MEMORY = timedelta(minutes=2)
# How long a worker may take to find a head that is up.
JOINING = timedelta(seconds=90)
EDIT = "Suspend the job to change its spec."
RECREATE = "Delete the job and apply it again."
KUBERAY_MISSING = "This cluster has no RayCluster kind. Install KubeRay 1.5 or later, and the job will start."
_IMAGE_REASONS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "ImageInspectError")
# The kubelet's words for a pod past its own storage limit, and for one past its request on a node that ran low.
_OVER_LIMIT = re.compile(r"exceeds the (total )?limit|exceeded its local")
_OVER_REQUEST = re.compile(r"low on resource: (memory|ephemeral-storage)\..* was using ", re.DOTALL)


class Problem(NamedTuple):
    """Something that keeps a job waiting, with its remedy."""

    reason: str
    message: str
    blocking: bool = True  # false if training goes on in spite of it


def quoted(text: str, limit: int = 1500) -> str:
    """Another program's words as a sentence. Logs say the most at their end."""
    text = text.strip()
    return (text if len(text) <= limit else f"...{text[-limit:]}").rstrip(".") + "."


def before_start(job: Job, seen: Observed) -> Problem | None:
    """What rules out an attempt, and can be known without making a pod."""
    if job.fault:
        return Problem(job.fault.reason, f"{job.fault} {EDIT if job.fault.editable else RECREATE}")
    if not seen.kuberay:
        return Problem("KubeRayMissing", KUBERAY_MISSING)
    for claim, modes in seen.claims.items():
        if modes is None:
            return Problem("MissingClaim", f"The claim '{claim}' does not exist in the job's namespace. Create it.")
        if "ReadWriteMany" not in modes and (job.claims[claim] or "ReadWriteOnce" not in modes):
            return _not_shared(claim, modes)
    return None


def while_running(job: Job, attempt: Attempt, seen: ObservedAttempt, now: datetime) -> Problem | None:
    """The first of the attempt's worst problems."""
    return max(_find(job, attempt, seen, now), key=lambda problem: problem.blocking, default=None)


def _find(job: Job, attempt: Attempt, seen: ObservedAttempt, now: datetime) -> Iterator[Problem]:
    pods = [pod for pod in seen.pods if not (pod.deletion_time or pod.gone)]
    has_producer = _has_producer(job, seen)
    if not (seen.cluster and seen.driver) and (problem := before_start(job, seen)):
        yield problem
    if seen.refusal:
        yield refused(seen.refusal.message, blocking=not (seen.cluster and seen.driver))
    if seen.driver and not seen.driver_pod and seen.driver.warning and seen.driver.warning.reason == "FailedCreate":
        yield refused(seen.driver.warning.message)
    yield from _of_queue(job, seen)
    yield from _of_cluster(job, attempt, seen, now, has_producer)
    for pod in sorted(pods, key=lambda pod: pod.name):
        if problem := claim_problem(pod, seen) or _of_pod(pod, now) or _of_joining(pod, pods, now):
            yield problem._replace(blocking=pod.role in job.required_pods or pod.role != PRODUCER or not has_producer)
    for pod in seen.pods_of(PRODUCER):
        if eviction := own_eviction(pod):
            yield eviction._replace(blocking=not has_producer)
    if attempt.training and not has_producer and not awaits_first_engine(job, attempt, seen):
        yield Problem("NoProducers", "No producer is up, and the consumers are idle. Training goes on once one is.")
    if seen.unreachable:
        remedy = "Let the operator's pod reach the driver's port in every NetworkPolicy and firewall."
        yield Problem("DriverUnreachable", f"The driver does not answer, so progress is not shown. {remedy}", False)


def awaits_first_engine(job: Job, attempt: Attempt, seen: ObservedAttempt) -> bool:
    """Whether the trainers have merely loaded the model sooner than the producers."""
    return not attempt.generating and _has_no_engine(job, seen)


def _has_no_engine(job: Job, seen: ObservedAttempt) -> bool:
    """A pod is ready long before its engine is, which only the driver knows of. A sweep has engines only at times."""
    has_pods = job.producers is not None and PRODUCER not in job.required_pods
    return has_pods and seen.progress is not None and seen.progress.stage == "Training" and not seen.progress.producers


def _has_producer(job: Job, seen: ObservedAttempt) -> bool:
    has_pod = any(pod.ready and not pod.deletion_time for pod in seen.pods_of(PRODUCER))
    return job.producers is None or (has_pod and not _has_no_engine(job, seen))


def refused(message: str, blocking: bool = True) -> Problem:
    if limit := re.search(r"workerGroupSpecs: Too many: (\d+): must have at most (\d+)", message):
        what = f"The job has {limit[1]} roles with pods of their own, and this cluster's Kueue takes {limit[2]}."
        remedy = "Remove `role` from a reward or from another part, so that it shares a pod."
        return Problem("TooManyRoles", f"{what} {remedy} {EDIT}", blocking)
    if "quota" in message:
        remedy = "Raise the namespace's ResourceQuota, wait for other jobs, or ask for less."
        return Problem("QuotaExceeded", f"{quoted(message)} {remedy}", blocking)
    return Problem("Refused", f"{quoted(message)} Correct the spec or the policy that refuses it. {EDIT}", blocking)


def title(role: str) -> str:
    """A role as it begins a reason. All reward models share their reasons."""
    return role.partition("-")[0].capitalize()


def crashed(pod: Pod, exit: Exit) -> Problem:
    if exit.reason == "OOMKilled":
        remedy = f"Raise spec.{field_of(pod.role)}.resources.limits.memory, which includes /dev/shm. {EDIT}"
        return Problem("OOMKilled", f"Pod {pod.name} ran out of memory. {remedy}")
    words = f": {quoted(exit.message)}" if exit.message.strip() else "."
    what = f"Pod {pod.name} exited with code {exit.code}{words}"
    return Problem(f"{title(pod.role)}Crashed", f"{what} See `kubectl logs {pod.name}`.")


def taken_away(pod: Pod) -> str:
    if pod.disruption:
        return f"Pod {pod.name} was taken away: {quoted(pod.disruption)}"
    return (
        f"The node of pod {pod.name} does not answer." if pod.node_lost else f"Pod {pod.name} was stopped from outside."
    )


def own_eviction(pod: Pod) -> Problem | None:
    """An eviction that the job caused. The kubelet says what a pod was using only if that passed its request."""
    words = pod.disruption or ""
    what = f"Pod {pod.name} was evicted: {quoted(words)}"
    cache = "A new job with storage.cache keeps the model off the node's disk."
    if _OVER_LIMIT.search(words):
        return Problem("DiskLimitExceeded", f"{what} Raise that limit. {EDIT} {cache}")
    if found := _OVER_REQUEST.search(words):
        remedy = f"Raise spec.{field_of(pod.role)}.resources.requests.{found[1]}. {EDIT}"
        return Problem("Evicted", f"{what} {remedy}" if found[1] == "memory" else f"{what} {remedy} {cache}")
    return None


def _of_pod(pod: Pod, now: datetime) -> Problem | None:
    if pod.unscheduled and pod.unscheduled.reason == "SchedulingGated":
        return Problem("SchedulingGated", f"Pod {pod.name} waits for its queue to admit it. Free or raise the quota.")
    if pod.unscheduled:
        remedy = f"Add nodes, or change the pool, gpus or resources of spec.{field_of(pod.role)}."
        return Problem("Unschedulable", f"No node takes pod {pod.name}: {quoted(pod.unscheduled.message)} {remedy}")
    if pod.role == PRODUCER and pod.exit and (not pod.ready or (pod.exit.time and now < pod.exit.time + MEMORY)):
        return crashed(pod, pod.exit)
    if pod.exit and pod.waiting and pod.waiting.reason == "CrashLoopBackOff":
        return crashed(pod, pod.exit)
    if not pod.waiting:
        return None
    if pod.waiting.reason in _IMAGE_REASONS:
        remedy = f"Check spec.image, or add imagePullSecrets in spec.podTemplate. {EDIT}"
        return Problem("BadImage", f"Pod {pod.name} cannot get its image: {quoted(pod.waiting.message)} {remedy}")
    if pod.waiting.reason not in ("ContainerCreating", "PodInitializing"):
        return _cannot_start(pod, pod.waiting)
    # A pod gets its address after its volumes, so with one the warning is a thing of the past.
    return _cannot_start(pod, pod.warning) if pod.warning and not pod.ip else None


def _of_joining(pod: Pod, pods: list[Pod], now: datetime) -> Problem | None:
    head = next((each for each in pods if each.role == HEAD and each.ready_time), None)
    if not (pod.joining_time and head and head.ready_time) or now < max(pod.joining_time, head.ready_time) + JOINING:
        return None
    remedy = "Allow DNS, and all traffic among the job's pods. Its own NetworkPolicy does not admit hostNetwork pods."
    return Problem("HeadUnreachable", f"Pod {pod.name} cannot reach Ray's head, which is up. {remedy}")


def _cannot_start(pod: Pod, note: Note) -> Problem | None:
    if "timed out waiting for the condition" in note.message and "failed to sync" in note.message:
        return None  # a busy kubelet, which retries at once
    what = f"Pod {pod.name} cannot start: {quoted(note.message or note.reason)}"
    missing = re.search(r'(?i)(secret|configmap) "[^"]+" not found|find key .* in (secret|configmap)', note.message)
    if missing:
        reason = "MissingSecret" if (missing[1] or missing[2]).lower() == "secret" else "MissingConfigMap"
        return Problem(reason, f"{what} Create it in the job's namespace.")
    if "Multi-Attach" in note.message:
        return Problem("ClaimNotShared", f"{what} Use a ReadWriteMany claim, or storage.uri.")
    return Problem("CannotStart", f"{what} See `kubectl describe pod {pod.name}`.")


def claim_problem(pod: Pod, seen: ObservedAttempt) -> Problem | None:
    """The problem of a pending pod whose claim a pod on another node holds."""
    if pod.phase != "Pending" or not pod.node:
        return None
    for claim in pod.claims:
        modes = seen.claims.get(claim)
        elsewhere = (other for other in seen.pods if claim in other.claims and other.node not in (None, pod.node))
        if modes and "ReadWriteMany" not in modes and any(elsewhere):
            return _not_shared(claim, modes)
    return None


def _not_shared(claim: str, modes: list[str]) -> Problem:
    what = f"The claim '{claim}' is {', '.join(modes)}, but pods on several nodes must write to it."
    return Problem("ClaimNotShared", f"{what} Use a ReadWriteMany claim or storage.uri, or keep all pods on one node.")


def _of_queue(job: Job, seen: ObservedAttempt) -> Iterator[Problem]:
    driver = seen.driver
    if driver and driver.suspended and not (driver.queue or job.queue):
        what = f"Job {driver.name} is suspended. Kueue does that where every job must have a queue, and this has none."
        yield Problem("QueueRequired", f"{what} Set spec.scheduling.queue. {EDIT}")
    elif seen.admission and seen.admission.reason == "Inadmissible":
        remedy = "Create the queue, or correct spec.scheduling.queue."
        yield Problem("Inadmissible", f"Kueue cannot admit the job: {quoted(seen.admission.message)} {remedy}")


def _of_cluster(
    job: Job, attempt: Attempt, seen: ObservedAttempt, now: datetime, has_producer: bool
) -> Iterator[Problem]:
    cluster = seen.cluster
    if not cluster:
        return
    overdue = now >= cluster.creation_time + PATIENCE
    if cluster.suspended:
        if overdue and not seen.admission:
            remedy = "Install Kueue with its ray.io/raycluster integration, or remove spec.scheduling.queue."
            yield Problem("KueueNotResponding", f"Kueue has made no Workload for RayCluster {cluster.name}. {remedy}")
        return
    if cluster.failure:
        lacks_pods = any(
            sum(not pod.gone for pod in seen.pods_of(role)) < count for role, count in job.required_pods.items()
        )
        yield refused(cluster.failure, blocking=lacks_pods or not has_producer)
    elif not cluster.reconciled and cluster.warning:
        yield refused(cluster.warning.message)  # KubeRay reports a spec that it rejects in an Event alone
    elif not cluster.reconciled and overdue and len(seen.pods) <= 1:
        remedy = "Check that the KubeRay operator is running and watches this namespace."
        yield Problem("KubeRayNotResponding", f"KubeRay has not acted on RayCluster {cluster.name}. {remedy}")
    wanted = job.wanted_producers(attempt)
    if cluster.producers != wanted and not job.fault and not cluster.can_resize:
        what = f"Kueue admitted {cluster.producers} producers and would evict the job for a change to {wanted}."
        remedy = "Suspend and resume the job to resize it, or make it an elastic job."
        yield Problem("ResizeDeferred", f"{what} {remedy}", blocking=False)
    if cluster.producers == 0:
        yield Problem("NoProducers", "Training waits, and the consumers are idle. Scale the job up or suspend it.")
