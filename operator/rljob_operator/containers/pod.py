"""An episode's pod, and what its status means."""

from typing import NamedTuple

from rljob_api.container import FIRST_PROCESS_MARK, SCRATCH_FOLDERS, ContainerRequest, ContainerState
from rljob_operator.children.strategic_merge import merge
from rljob_operator.kube import kinds
from rljob_operator.kube.kinds import MAIN_CONTAINER, Body
from rljob_operator.kube.objects import conditions_of
from rljob_operator.settings import ContainerService

NAME_PREFIX = "rljob-episode-"  # the chart's admission policy holds the service to such pods

_IDLE = f": {FIRST_PROCESS_MARK}; while :; do sleep 3600 & wait; done"  # which also reaps orphans
_LASTING = ("InvalidImageName", "ErrImageNeverPull", "CreateContainerConfigError", "StartError", "Error")
_NO_SUCH_IMAGE = ("not found", "manifest unknown", "denied", "unauthorized")
_STARTING = ("ContainerCreating", "PodInitializing")
# A network plugin may apply a policy some time after a pod has started, or never. The service admits everyone.
_AWAIT_ISOLATION = """
import socket, sys, time
for _ in range(40):
    try:
        socket.create_connection((sys.argv[1], int(sys.argv[2])), 1).close()
    except OSError:
        sys.exit(0)
    time.sleep(0.5)
sys.exit("this cluster does not enforce NetworkPolicies, so the pod would have a network that it must not have. "
         "Use a network plugin that does, or accept that with the chart's containers.checkIsolation: false")
"""


class Probe(NamedTuple):
    """How a new pod finds out whether it is isolated: an image with Python, and the service's own address."""

    image: str
    host: str
    port: int


def episode_pod(name: str, request: ContainerRequest, owner: Body, settings: ContainerService, probe: Probe) -> Body:
    """The pod for a request of the pod `owner`, with which it is deleted."""
    security: Body = {"seccompProfile": {"type": "RuntimeDefault"}}
    if request.user is not None:
        security |= {"runAsUser": request.user, "runAsGroup": request.user, "runAsNonRoot": request.user > 0}
    # Root keeps the runtime's usual capabilities, without which no package manager works.
    unprivileged = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL" if request.user else "NET_RAW"]}}
    container = {
        "name": MAIN_CONTAINER,
        "image": request.image,
        "command": ["sh", "-c", _IDLE],
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],  # a CUDA image would see all of its node's GPUs
        "resources": request.resources.model_dump(exclude_defaults=True),
        "volumeMounts": [{"name": folder.strip("/"), "mountPath": folder} for folder in SCRATCH_FOLDERS],
        "securityContext": unprivileged,
    }
    spec = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "imagePullSecrets": owner["spec"].get("imagePullSecrets", []),  # only the kubelet reads them
        "securityContext": security,
        "initContainers": [_isolation_check(probe)] if settings.check_isolation and not request.network else [],
        "containers": [container],
        "volumes": [{"name": folder.strip("/"), "emptyDir": {}} for folder in SCRATCH_FOLDERS],
    }
    if settings.runtime_class_name:
        spec["runtimeClassName"] = settings.runtime_class_name
    pod = merge({"spec": spec}, settings.pod_template or {}, "containers.podTemplate")
    of_owner = owner["metadata"]
    # None of the job's own labels, by which its NetworkPolicy would admit the pod to Ray's ports.
    labels = {
        kinds.EPISODE_LABEL: of_owner["labels"][kinds.JOB_LABEL],
        kinds.EPISODE_UID_LABEL: of_owner["labels"][kinds.UID_LABEL],
        kinds.NETWORK_LABEL: str(request.network).lower(),
    }
    reference = {"apiVersion": "v1", "kind": "Pod", "name": of_owner["name"], "uid": of_owner["uid"]}
    metadata = merge(pod.get("metadata", {}), {"name": name, "labels": labels}, "containers.podTemplate")
    return pod | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata | {"ownerReferences": [reference]}}


def _isolation_check(probe: Probe) -> Body:
    small = {"cpu": "100m", "memory": "64Mi", "ephemeral-storage": "16Mi"}
    return {
        "name": "await-isolation",
        "image": probe.image,
        "command": ["python", "-I", "-S", "-c", _AWAIT_ISOLATION, probe.host, str(probe.port)],
        "resources": {"requests": small, "limits": small | {"cpu": "1"}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 1000,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
        },
    }


def state_of(pod: Body | None) -> ContainerState:
    """How the pod is doing. A message is left empty while it waits for nothing but its own start."""
    if pod is None or "deletionTimestamp" in pod["metadata"]:
        return failed("its pod was deleted")
    status = pod.get("status", {})
    if status.get("phase") == "Failed" and status.get("reason"):  # the kubelet has evicted it, or turned it away
        return failed(f"{status['reason']}: {status.get('message', '')}")
    inits = status.get("initContainerStatuses", [])
    for container in inits + status.get("containerStatuses", []):
        ended = container.get("state", {}).get("terminated")
        waiting = container.get("state", {}).get("waiting")
        if ended and (ended["exitCode"] or container not in inits):
            cause = ended.get("message", "").strip() or f"exit code {ended['exitCode']}"
            return failed(f"{ended.get('reason')}: {cause}", ended.get("reason") in _LASTING)
        if waiting and waiting.get("reason", _STARTING[0]) not in _STARTING:
            cause = waiting.get("message", "")
            is_lasting = waiting["reason"] in _LASTING or any(words in cause.lower() for words in _NO_SUCH_IMAGE)
            return failed(f"{waiting['reason']}: {cause}", is_lasting)
        if container["name"] == MAIN_CONTAINER and "running" in container.get("state", {}):
            return ContainerState(phase="Running")
    scheduled = conditions_of(pod).get("PodScheduled", {})
    no_node = (scheduled.get("message") or scheduled.get("reason", "")) if scheduled.get("status") == "False" else ""
    return ContainerState(phase="Waiting", message=no_node)


def failed(message: str, is_lasting: bool = False) -> ContainerState:
    return ContainerState(phase="Failed", message=message, is_lasting=is_lasting)
