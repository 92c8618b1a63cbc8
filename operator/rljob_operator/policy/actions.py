"""What a pass can decide. `reconcile` carries it out."""

from dataclasses import dataclass, field
from datetime import datetime

from rljob_api.status import Status
from rljob_operator.kube.kinds import Kind
from rljob_operator.kube.objects import Child, Cluster, DriverJob, Pod
from rljob_operator.policy.conditions import Report


@dataclass(frozen=True)
class CreateDriver:
    """Create an attempt's driver, which runs the preflight."""

    attempt: int
    producers: int
    cluster: Cluster | None = None  # the one that it joins, if that is there already


@dataclass(frozen=True)
class QueueDriver:
    """Name the job's queue on a driver that Kueue holds for lack of one."""

    driver: DriverJob


@dataclass(frozen=True)
class CreateCluster:
    """Create an attempt's RayCluster."""

    attempt: int
    producers: int


@dataclass(frozen=True)
class HandOver:
    """Give the RayCluster, and the pods that it makes from now on, to a later attempt."""

    cluster: Cluster
    attempt: int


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
    """Delete a child. A pod with no grace period goes at once, without waiting for its kubelet."""

    kind: Kind
    child: Child
    grace_seconds: int = 0


@dataclass(frozen=True)
class DeleteJob:
    """Delete the job itself, whose time to live is over."""


Action = (
    CreateDriver
    | QueueDriver
    | CreateCluster
    | HandOver
    | Resize
    | PatchAutoscaleBounds
    | StopDriver
    | Delete
    | DeleteJob
)


@dataclass
class Decision:
    """What a pass decides: a status, actions, Events, and when to look again."""

    status: Status  # to be written before the actions are carried out
    time: datetime  # when it was made
    actions: list[Action] = field(default_factory=list)
    events: list[Report] = field(default_factory=list)
    restarted_for: str | None = None  # the reason, if this decision begins an attempt that counts as a restart
    recovered_for: str | None = None  # the reason, if this decision sees a recovery end
    wake_time: datetime | None = None

    def wake_at(self, time: datetime | None) -> None:
        if time and time > self.time:
            self.wake_time = min(time, self.wake_time or time)
