"""The RayCluster: a head, and a worker group for each role."""

import re

from rljob_api.pods import SMALLEST_OBJECT_STORE
from rljob_api.roles import PRODUCER
from rljob_operator.children.blueprint import SCHEDULER_DOMAINS, Blueprint, Fault, Role, in_domains
from rljob_operator.children.pod import pod_template, with_sandbox
from rljob_operator.kube.kinds import DEFAULT_IMAGE_ANNOTATION, HEAD, MAIN_CONTAINER, QUEUE_LABEL, RAYCLUSTER, Body

PRODUCER_GRACE_SECONDS = 20
_RAYLET_PORT = 6380
_COMMAND = ["python", "-m", "rljob.cluster.node"]  # it takes its arguments from a variable that KubeRay sets
# KubeRay's own probes need wget in the image, and Ray's dashboard and agents.
_HEALTH = {"grpc": {"port": _RAYLET_PORT}, "timeoutSeconds": 10}


def ray_cluster(job: Blueprint, attempt: int, producers: int) -> Body:
    head_params = {
        "node-manager-port": str(_RAYLET_PORT),
        "num-cpus": "0",
        "object-store-memory": str(SMALLEST_OBJECT_STORE),
        "include-log-monitor": "0",  # it has no workers. KubeRay would drop a flag that is "false"
    }
    spec: Body = {
        "headGroupSpec": {"rayStartParams": head_params, "template": _template(job, job.roles[HEAD], attempt)},
        "workerGroupSpecs": [
            _worker_group(job, role, attempt, producers if name == PRODUCER else role.replicas)
            for name, role in job.workers.items()
        ],
    }
    labels = job.labels(attempt, without=())
    if job.queue:
        labels[QUEUE_LABEL] = job.queue
        spec["suspend"] = True  # Kueue's webhook does this too, but without Kueue the job must not jump the queue
    if priority := job.spec.scheduling.priority_class_name:
        labels.setdefault("ray.io/priority-class-name", priority)  # for Volcano's PodGroup
    cluster = job.child(RAYCLUSTER, job.cluster_name(attempt), labels) | {"spec": spec}
    annotations = job.metadata.get("annotations") or {}
    passed = {key: value for key, value in annotations.items() if in_domains(key, SCHEDULER_DOMAINS)}
    cluster["metadata"]["annotations"] = passed | {DEFAULT_IMAGE_ANNOTATION: job.settings.defaults.image}
    return cluster


def _worker_group(job: Blueprint, role: Role, attempt: int, replicas: int) -> Body:
    resources = {name: str(units) for name, units in job.spec.ray_resources(role.name).items()}
    if role.gpus:
        resources["NPU" if re.search(r"(?i)ascend|npu", job.pool(role).accelerator) else "GPU"] = str(role.gpus)
    return {
        "groupName": role.name,
        "replicas": replicas,
        "minReplicas": replicas if role.required else 0,
        "resources": resources,
        "rayStartParams": {"node-manager-port": str(_RAYLET_PORT)},
        "template": _template(job, role, attempt),
    }


def _template(job: Blueprint, role: Role, attempt: int) -> Body:
    container = {
        "name": MAIN_CONTAINER,
        "command": _COMMAND,
        "readinessProbe": _HEALTH | {"periodSeconds": 2, "failureThreshold": 15},
        "livenessProbe": _HEALTH | {"periodSeconds": 10, "failureThreshold": 60},
    }
    grace = job.spec.termination_grace_period_seconds  # a last save needs the trainers and the head
    pod = {
        # KubeRay deletes a pod that has ended. One that restarts in place keeps the reason in its status.
        "restartPolicy": "Always",
        "terminationGracePeriodSeconds": grace if role.required else min(PRODUCER_GRACE_SECONDS, grace),
        "containers": [container],
    }
    own = {"metadata": {"annotations": {"ray.io/overwrite-container-cmd": "true"}}, "spec": pod}
    sandboxed = role.pods is job.spec.engine_pods and job.spec.needs_sandbox
    if sandboxed:
        own = with_sandbox(own, job.spec.image or job.settings.defaults.image)
    template = pod_template(job, role, job.labels(attempt, without=("kueue.x-k8s.io", "ray.io")), own)
    _check_template(template["spec"], role, sandboxed)
    return template


def _check_template(pod: Body, role: Role, sandboxed: bool) -> None:
    if sandboxed and (pod.get("shareProcessNamespace") or pod.get("automountServiceAccountToken")):
        what = f"A pod template sets shareProcessNamespace or automountServiceAccountToken for the {role.field}"
        raise Fault("InvalidSpec", f"{what}, which would let model-written code out of its sandbox. Remove it.")
    main = pod["containers"][0]
    if main.get("command") != _COMMAND or "args" in main:
        what = f"A pod template sets the command of spec.{role.field}, which would then not start Ray."
        raise Fault("InvalidSpec", f"{what} Use an init container or an image of your own.")
