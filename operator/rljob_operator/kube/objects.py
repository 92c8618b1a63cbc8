"""What `decide` knows of the cluster: the few facts that matter, read from objects once, as they arrive."""

from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import NamedTuple

from rljob_api.driver import Progress
from rljob_api.roles import PRODUCER
from rljob_api.status import Attempt
from rljob_operator.kube import kinds
from rljob_operator.kube.kinds import DRIVER, Body

# A pod that is still there this long after its grace period is on a node that has stopped answering.
OVERDUE = timedelta(seconds=40)
_ELASTIC_GATE = {"name": "kueue.x-k8s.io/elastic-job"}


class Note(NamedTuple):
    """Something that Kubernetes said."""

    reason: str
    message: str


class Exit(NamedTuple):
    """How a container ended."""

    code: int
    reason: str = "Error"
    message: str = ""
    time: datetime | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Child:
    """An object that a job owns."""

    name: str
    uid: str
    attempt: int  # 0 if an earlier job of the same name left it behind
    owner: str = ""
    deletion_time: datetime | None = None
    warning: Note | None = None  # its latest warning Event, which may be out of date


@dataclass(frozen=True, slots=True, kw_only=True)
class Pod(Child):
    """A pod of any role."""

    role: str
    phase: str = "Pending"
    creation_time: datetime | None = None
    node: str | None = None
    scheduled_time: datetime | None = None
    devices: tuple[tuple[str, int], ...] = ()  # its containers' extended resources
    ip: str | None = None
    ready: bool = False
    ready_time: datetime | None = None
    joining_time: datetime | None = None  # since when KubeRay's init container has waited for the head
    claims: tuple[str, ...] = ()
    told_to_stop: bool = False
    bounds: str | None = None  # `producers.autoscale` as a driver sees it
    unscheduled: Note | None = None
    waiting: Note | None = None  # why a container has not started
    exit: Exit | None = None  # how the main container last ended, even if it has been restarted since
    disruption: str | None = None  # who evicted or preempted it
    disruption_time: datetime | None = None
    node_lost: bool = False
    gone: bool = False  # it has been removed, and is remembered for its disruption

    def abandoned(self, now: datetime) -> bool:
        return self.deletion_time is not None and (self.node_lost or now >= self.deletion_time + OVERDUE)

    def stuck(self, now: datetime) -> bool:
        """Whether this is a Ray pod that is being deleted, has nothing to save, and would be slow to go.

        While it is listed, KubeRay does not replace it. KubeRay's init container ignores SIGTERM.
        """
        never_ran = self.deletion_time is not None and self.phase == "Pending"
        return self.role != DRIVER and not self.gone and (never_ran or self.abandoned(now))

    def live(self, now: datetime) -> bool:
        return self.phase not in ("Succeeded", "Failed") and not self.abandoned(now)


@dataclass(frozen=True, slots=True, kw_only=True)
class DriverJob(Child):
    """The batch Job of an attempt's driver."""

    result: str | None = None  # `Complete` or `Failed`
    end_time: datetime | None = None
    suspended: bool = False
    queue: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Cluster(Child):
    """The job's RayCluster. Its `attempt` is the one that labels the pods that it makes."""

    creation_time: datetime
    producers: int | None
    producer_group: int = 0
    groups: int = 0  # of workers
    default_image: str | None = None  # the chart's, when it was made
    leaving: tuple[str, ...] = ()  # the producer pods that KubeRay has been told to delete
    suspended: bool = False
    queue: str | None = None
    elastic: bool = False  # Kueue has agreed to resize it while it runs
    reconciled: bool = False
    failure: str | None = None

    @property
    def can_resize(self) -> bool:
        """Whether its producers can change in number without Kueue evicting it."""
        return self.queue is None or self.suspended or self.elastic


@dataclass(frozen=True, kw_only=True)
class Observed:
    """All that one pass has seen of a job's children, its driver's progress and its claims."""

    drivers: list[DriverJob] = field(default_factory=list)
    clusters: list[Cluster] = field(default_factory=list)
    pods: list[Pod] = field(default_factory=list)
    kuberay: bool = True
    claims: dict[str, list[str] | None] = field(default_factory=dict)
    """The access modes of those claims that were looked up, or None for a claim that does not exist."""
    admission: Note | None = None  # what Kueue says of a driver or a cluster that waits, if it has a Workload for it
    progress: Progress | None = None
    unreachable: bool = False  # the driver has not answered the operator for a while
    refusal: Note | None = None  # why the API server refused the last pass's action

    def of(self, attempt: Attempt | None) -> "ObservedAttempt":
        number, ray_number = (attempt.number, attempt.ray_number) if attempt else (None, None)
        pods = [pod for pod in self.pods if pod.attempt == (number if pod.role == DRIVER else ray_number)]
        return ObservedAttempt(
            **vars(replace(self, pods=pods)),
            driver=next((driver for driver in self.drivers if driver.attempt == number), None),
            driver_pod=next((pod for pod in pods if pod.role == DRIVER), None),
            cluster=next((cluster for cluster in self.clusters if cluster.attempt == ray_number), None),
        )


@dataclass(frozen=True, kw_only=True)
class ObservedAttempt(Observed):
    """An observation as it concerns one attempt, whose pods alone are in `pods`."""

    driver: DriverJob | None
    driver_pod: Pod | None
    cluster: Cluster | None

    @property
    def driver_exit(self) -> Exit | None:
        return self.driver_pod.exit if self.driver_pod else None

    def pods_of(self, *roles: str) -> list[Pod]:
        return [pod for pod in self.pods if not roles or pod.role in roles]


def read_pod(body: Body) -> Pod:
    spec = body["spec"]
    status = body.get("status", {})
    conditions = conditions_of(body)
    containers = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    named = {container["name"]: container for container in containers}
    main = named.get(kinds.MAIN_CONTAINER, {})
    joining = named.get("wait-gcs-ready", {})
    waits = (container.get("state", {}).get("waiting") for container in containers)
    waiting = min(filter(None, waits), key=lambda wait: wait.get("reason") == "PodInitializing", default=None)
    ended = main.get("state", {}).get("terminated") or main.get("lastState", {}).get("terminated")
    scheduled = conditions.get("PodScheduled", {})
    disruption = conditions.get("DisruptionTarget", {})
    # The kubelet evicts a pod, or turns it away, by failing it with a reason of its own.
    was_evicted = status.get("phase") == "Failed" and status.get("reason") not in (None, "DeadlineExceeded")
    failed = status if was_evicted else {}
    taken = disruption if disruption.get("status") == "True" else failed
    changed = (disruption or conditions.get("Ready", {})).get("lastTransitionTime")
    ready = conditions.get("Ready", {}).get("status") == "True"
    # For a silent node, the control plane turns Ready off and leaves the kubelet's last words as they were.
    contradicted = conditions.get("ContainersReady", {}).get("status") == "True" and not spec.get("readinessGates")
    was_tainted = disruption.get("reason") == "DeletionByTaintManager" and main.get("ready", False)
    volumes = spec.get("volumes", [])
    limits = [each.get("resources", {}).get("limits", {}) for each in spec.get("containers", [])]
    return Pod(
        **_child(body),
        role=body["metadata"]["labels"].get(kinds.ROLE_LABEL, ""),
        phase=status.get("phase", "Pending"),
        creation_time=_time(body["metadata"].get("creationTimestamp")),
        node=spec.get("nodeName"),
        scheduled_time=_time(scheduled.get("lastTransitionTime")) if scheduled.get("status") == "True" else None,
        devices=tuple((name, int(n)) for each in limits for name, n in each.items() if "/" in name and n.isdecimal()),
        ip=status.get("podIP"),
        ready=ready,
        ready_time=_time(conditions["Ready"].get("lastTransitionTime")) if ready else None,
        joining_time=_time(joining.get("state", {}).get("running", {}).get("startedAt")),
        claims=tuple(each["persistentVolumeClaim"]["claimName"] for each in volumes if "persistentVolumeClaim" in each),
        told_to_stop=spec.get("activeDeadlineSeconds") == 1,
        bounds=body["metadata"].get("annotations", {}).get(kinds.AUTOSCALE_ANNOTATION),
        unscheduled=note_of(scheduled) if scheduled.get("status") == "False" else None,
        waiting=note_of(waiting) if waiting else None,
        exit=Exit(ended["exitCode"], *note_of(ended), _time(ended.get("finishedAt"))) if ended else None,
        disruption=(taken.get("message") or taken.get("reason")) if taken else None,
        disruption_time=_time(changed) if taken else None,
        node_lost=not ready and (contradicted or was_tainted),
    )


def read_driver(body: Body) -> DriverJob:
    conditions = conditions_of(body)
    results = (result for result in ("Complete", "Failed") if conditions.get(result, {}).get("status") == "True")
    result = next(results, None)
    return DriverJob(
        **_child(body),
        result=result,
        end_time=_time(conditions[result].get("lastTransitionTime")) if result else None,
        suspended=body["spec"].get("suspend", False),
        queue=body["metadata"]["labels"].get(kinds.QUEUE_LABEL),
    )


def read_cluster(body: Body) -> Cluster:
    groups = body["spec"].get("workerGroupSpecs", [])
    index = next((index for index, group in enumerate(groups) if group["groupName"] == PRODUCER), None)
    group = {} if index is None else groups[index]
    failure = conditions_of(body).get("ReplicaFailure", {})
    # One that 0.1.0 made has no such annotation.
    head_image = body["spec"]["headGroupSpec"]["template"]["spec"]["containers"][0].get("image")
    return Cluster(
        **_child(body),
        creation_time=datetime.fromisoformat(body["metadata"]["creationTimestamp"]),
        producers=group.get("replicas"),
        producer_group=index or 0,
        groups=len(groups),
        default_image=body["metadata"].get("annotations", {}).get(kinds.DEFAULT_IMAGE_ANNOTATION, head_image),
        leaving=tuple(group.get("scaleStrategy", {}).get("workersToDelete", ())),
        suspended=body["spec"].get("suspend", False),
        queue=body["metadata"]["labels"].get(kinds.QUEUE_LABEL),
        elastic=_ELASTIC_GATE in group.get("template", {}).get("spec", {}).get("schedulingGates", []),
        reconciled=bool(body.get("status")),
        failure=failure.get("message") if failure.get("status") == "True" else None,
    )


def conditions_of(body: Body) -> dict[str, Body]:
    return {condition["type"]: condition for condition in body.get("status", {}).get("conditions", [])}


def note_of(part: Body) -> Note:
    return Note(part.get("reason", ""), part.get("message", ""))


def _child(body: Body) -> Body:
    metadata = body["metadata"]
    attempt = metadata["labels"].get(kinds.ATTEMPT_LABEL, "")
    return {
        "name": metadata["name"],
        "uid": metadata["uid"],
        "attempt": int(attempt) if attempt.isdecimal() else 0,
        "owner": metadata["labels"].get(kinds.UID_LABEL, ""),
        "deletion_time": _time(metadata.get("deletionTimestamp")),
    }


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None
