"""The driver's Job, and the objects that must exist before its pod can start."""

import json
from copy import copy

from rljob_api.driver import (
    AUTOSCALE_ENV,
    DRIVER_PORT,
    JOB_UID_ENV,
    MANAGED_ENV,
    OUTCOME_ENV,
    PRODUCER_PODS_ENV,
    RECOVERY_ENV,
)
from rljob_api.pods import ACCELERATOR_MEMORY_ENV, POD_MEMORY_ENV
from rljob_api.roles import Autoscale
from rljob_api.transfer import POD_NAME_ENV
from rljob_operator.children.blueprint import Blueprint
from rljob_operator.children.containers import episode_policies, token_secret
from rljob_operator.children.memory import accelerator_memory, pod_memory
from rljob_operator.children.pod import TOKEN_KEY, pod_template
from rljob_operator.kube import kinds
from rljob_operator.kube.kinds import DRIVER, Body
from rljob_operator.kube.objects import Cluster

MANIFEST_MOUNT = "/etc/rljob"
MANIFEST_FILE = "job.json"
AUTOSCALE_MOUNT = "/etc/rljob-autoscale"
RAY_PORT = 6379
_LIVENESS_SECONDS = 10


def before_preflight(
    job: Blueprint, attempt: int, producers: int, token: str, cluster: Cluster | None = None
) -> list[Body]:
    """The driver's objects. The Job comes last, so where it exists the others do."""
    return [
        job.child(kinds.SECRET, job.own_name) | {"immutable": True, "stringData": {TOKEN_KEY: token}},
        job.child(kinds.CONFIGMAP, job.manifest_name) | {"immutable": True, "data": {MANIFEST_FILE: job.manifest}},
        *token_secret(job),
        *episode_policies(job),
        _driver_job(job, attempt, producers, cluster),
    ]


def bounds_text(autoscale: Autoscale | None) -> str:
    return autoscale.model_dump_json() if autoscale else "null"


def _driver_job(job: Blueprint, attempt: int, producers: int, cluster: Cluster | None) -> Body:
    """The Job that runs one attempt's driver, for a RayCluster that is there or for the one that will be made."""
    cluster_name = cluster.name if cluster else job.cluster_name(attempt)
    if cluster and cluster.default_image:
        job = _with_default_image(job, cluster.default_image)
    container = {
        "name": kinds.MAIN_CONTAINER,
        "command": ["rljob", "profile" if job.kind is kinds.RLPROFILE else "run"],
        "args": [
            f"{MANIFEST_MOUNT}/{MANIFEST_FILE}",
            f"--output={job.run_folder.replace('$', '$$')}",  # the kubelet would expand $(NAME)
            f"--address={cluster_name}-head-svc.{job.namespace}.svc:{RAY_PORT}",
            f"--metrics-port={DRIVER_PORT}",
        ],
        "env": [
            {"name": MANAGED_ENV, "value": "1"},
            {"name": POD_NAME_ENV, "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
            {"name": RECOVERY_ENV, "value": "1"},
            {"name": JOB_UID_ENV, "value": job.uid},
            {"name": OUTCOME_ENV, "value": "/dev/termination-log"},
            {"name": AUTOSCALE_ENV, "value": f"{AUTOSCALE_MOUNT}/bounds.json"},
            {"name": PRODUCER_PODS_ENV, "value": str(producers)},
            {"name": ACCELERATOR_MEMORY_ENV, "value": json.dumps(accelerator_memory(job))},
            {"name": POD_MEMORY_ENV, "value": json.dumps(pod_memory(job))},
            # A lost head never comes back, and the next attempt waits for this driver to give up.
            {"name": "RAY_gcs_rpc_server_reconnect_timeout_s", "value": "20"},
        ],
        "ports": [{"name": "driver", "containerPort": DRIVER_PORT}],
        "volumeMounts": [
            {"name": "manifest", "mountPath": MANIFEST_MOUNT, "readOnly": True},
            {"name": "autoscale", "mountPath": AUTOSCALE_MOUNT, "readOnly": True},
        ],
        "readinessProbe": _probe("/ready", period=1, failures=30),
        # The operator restarts a driver that reports no progress, and the kubelet one that reports nothing at all.
        "livenessProbe": _probe("/status", _LIVENESS_SECONDS, job.spec.progress_deadline_seconds // _LIVENESS_SECONDS),
    }
    # The kubelet rewrites this file as soon as the annotation changes. A ConfigMap's would take a minute or two.
    bounds = {"path": "bounds.json", "fieldRef": {"fieldPath": f"metadata.annotations['{kinds.AUTOSCALE_ANNOTATION}']"}}
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": job.spec.termination_grace_period_seconds,
        "containers": [container],
        "volumes": [
            {"name": "manifest", "configMap": {"name": job.manifest_name}},
            {"name": "autoscale", "downwardAPI": {"items": [bounds]}},
        ],
    }
    labels = job.labels(attempt) | {kinds.ROLE_LABEL: DRIVER}
    metadata = {"annotations": {kinds.AUTOSCALE_ANNOTATION: bounds_text(job.autoscale)}}
    template = pod_template(job, job.roles[DRIVER], labels, {"metadata": metadata, "spec": pod})
    # Retries are ours to make: each is a new attempt.
    spec = {"backoffLimit": 0, "podReplacementPolicy": "Failed", "template": template}
    driver = job.child(kinds.JOB, job.driver_name(attempt), labels) | {"spec": spec}
    if cluster and cluster.queue:
        _put_under(driver, cluster)
    return driver


def _with_default_image(job: Blueprint, image: str) -> Blueprint:
    """A driver must run the image of its Ray pods, although the chart may have been upgraded since they were made."""
    pinned = copy(job)
    defaults = job.settings.defaults.model_copy(update={"image": image})
    pinned.settings = job.settings.model_copy(update={"defaults": defaults})
    return pinned


def _put_under(driver: Body, cluster: Cluster) -> None:
    """Kueue does not queue a Job whose controller it has admitted. Its other owner keeps it past the cluster's end."""
    (owner,) = driver["metadata"]["ownerReferences"]
    kind = {"apiVersion": kinds.RAYCLUSTER.api_version, "kind": kinds.RAYCLUSTER.name}
    controller = kind | {"name": cluster.name, "uid": cluster.uid, "controller": True}
    driver["metadata"]["ownerReferences"] = [owner | {"controller": False}, controller]


def _probe(path: str, period: int, failures: int) -> Body:
    timing = {"periodSeconds": period, "timeoutSeconds": 10, "failureThreshold": max(failures, 6)}
    return {"httpGet": {"path": path, "port": DRIVER_PORT}} | timing


def network_policy(job: Blueprint) -> Body:
    """Admits the job's own pods, since whoever reaches Ray's ports can run code, and readers of `/status`."""
    settings = job.settings
    own_pods = {"matchLabels": job.selector}
    namespace = {"matchLabels": {"kubernetes.io/metadata.name": settings.operator_namespace}}
    operator = {
        "namespaceSelector": namespace if settings.operator_namespace else {},
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": "rljob-operator"}},
    }
    ingress = [
        {"from": [{"podSelector": own_pods}]},
        {"from": [operator, *settings.network_policy.status_readers], "ports": [{"port": DRIVER_PORT}]},
    ]
    spec = {"podSelector": own_pods, "policyTypes": ["Ingress"], "ingress": ingress}
    return job.child(kinds.NETWORKPOLICY, job.own_name) | {"spec": spec}
