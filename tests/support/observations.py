"""Jobs, and what the operator may see of them, for tests of `decide`. A case states only what is special about it."""

from datetime import UTC, datetime, timedelta

from rljob_api.driver import Outcome, Progress
from rljob_api.lifecycle import Lifecycle
from rljob_api.roles import Autoscale
from rljob_api.status import Attempt, Ending, Status
from rljob_operator.kube.objects import Cluster, DriverJob, Exit, Note, Observed, Pod
from rljob_operator.policy.actions import (
    CreateCluster,
    CreateDriver,
    Delete,
    DeleteJob,
    HandOver,
    PatchAutoscaleBounds,
    QueueDriver,
    Resize,
    StopDriver,
)
from rljob_operator.policy.failure import pods_digest
from rljob_operator.policy.job import Job
from support.kube import ROOT

NOW = datetime(2030, 1, 1, tzinfo=UTC)
TROUBLESHOOTING = (ROOT / "docs/troubleshooting.md").read_text()


def ago(seconds):
    return NOW - timedelta(seconds=seconds)


def pod(role, attempt=1, **fields):
    usual = {"name": role, "uid": role, "phase": "Running", "ready": True, "node": "a", "ip": "10.0.0.1"}
    return Pod(role=role, attempt=attempt, **usual | fields)


def pending(role, **fields):
    return pod(role, **{"phase": "Pending", "ready": False, "ip": None} | fields)


def exited(code, message="", reason="Error", **progress):
    words = Outcome(message=message, progress=Progress(**progress)).model_dump_json()
    return pod("driver", phase="Failed" if code else "Succeeded", ready=False, exit=Exit(code, reason, words))


def driver(attempt=1, **fields):
    return DriverJob(name=f"driver-{attempt}", uid=f"driver-{attempt}", attempt=attempt, **fields)


def cluster(**fields):
    usual = {"attempt": 1, "creation_time": ago(60), "producers": 1, "reconciled": True}
    return Cluster(name="cluster", uid="cluster", **usual | fields)


def job(
    attempt=None, fault=None, producers=1, digest="spec", claims=None, status=None, roles=(), bounds=None, **lifecycle
):
    status = Status(attempt=attempt and attempt.model_copy(deep=True), **status or {})
    required, claims = dict.fromkeys(("head", "consumer", *roles), 1), claims or {"runs": False}
    autoscale = bounds and Autoscale(minReplicas=bounds[0], maxReplicas=bounds[1])
    return Job("job", 1, Lifecycle(**lifecycle), status, digest, producers, required, claims, fault, autoscale)


CHECKING = Attempt(number=1, spec_digest="spec", working_since=ago(5000))
CHECKED = CHECKING.model_copy(update={"checked": True, "needs": {}})
STARTING = CHECKED.model_copy(update={"admitted": True})
DIGESTS = {role: pods_digest([pod(role)]) for role in ("head", "consumer")}
TRAINING = STARTING.model_copy(update={"training": True, "generating": True, "pods": DIGESTS})


def ended(verdict, reason, since=1, released=None, base=TRAINING, **fields):
    ending = Ending(verdict=verdict, reason=reason, message="Why.", time=ago(since))
    return base.model_copy(update={"ending": ending, "release_time": released and ago(released)} | fields)


def checking(*pods, **fields):
    return Observed(**{"drivers": [driver()], "pods": list(pods)} | fields)


def whole(*changed, without=(), **fields):
    """A healthy attempt, but for the given pods and fields."""
    pods = {role: pod(role) for role in ("driver", "head", "producer", "consumer") if role not in without}
    pods |= {each.name: each for each in changed}
    return checking(*pods.values(), **{"clusters": [cluster()]} | fields)


def scaled(wish=None, drained=(), leaving=(), size=3, **changed):
    """A healthy attempt with the producers a, b and c."""
    producers = [
        pod("producer", name=name, uid=name, **{"creation_time": ago(9)} | changed.get(name, {})) for name in "abc"
    ]
    progress = Progress(stage="Training", producers=3, wantedProducers=wish, drainedPods=drained)
    return whole(
        *producers, without=["producer"], clusters=[cluster(producers=size, leaving=leaving)], progress=progress
    )


def summary(action):
    match action:
        case CreateDriver(attempt) | CreateCluster(attempt):
            return f"{type(action).__name__} {attempt}"
        case HandOver(_, attempt):
            return f"HandOver {attempt}"
        case Delete(_, child):
            return f"Delete {child.name}"
        case Resize(_, producers, leaving):
            return " without ".join([f"Resize {producers}", *leaving])
        case PatchAutoscaleBounds(_, bounds):
            return f"Tell {bounds}"
        case StopDriver() | QueueDriver() | DeleteJob():
            return type(action).__name__


def outlook(decision):
    return f"{decision.status.phase} {decision.status.condition('Progressing').reason}"


OOM = Exit(137, "OOMKilled", time=ago(5))
NO_ROOM = Note("Unschedulable", "0/3 nodes are available: 3 Insufficient nvidia.com/gpu.")
QUOTA = 'pods "x" is forbidden: exceeded quota: team'
STOPPED = checking(exited(75))
CRASHED = checking(exited(1, "Boom."))
GOING = checking(exited(1), pod("consumer", deletion_time=ago(1)))
IDLE = Progress(stage="Training", producers=1, idleSeconds=3600)
LATE = {"status": {"active_since": ago(60), "active_seconds": 40}, "activeDeadlineSeconds": 100}
QUEUED = cluster(suspended=True, queue="team")
STOP, DROP, HAND_OVER = "StopDriver", "Delete cluster", "HandOver 2"
