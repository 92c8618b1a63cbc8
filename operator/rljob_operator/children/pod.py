"""The pod template that every role starts from, and the sidecar in which model-written code runs."""

import math
import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from rljob_api.driver import QUIET_ENV, RAY_ENV
from rljob_api.pods import (
    CACHE_MOUNT,
    MIB,
    STORAGE_MOUNT,
    NodePool,
    PodNeed,
    Resources,
    default_memory_gibibytes,
    object_store_bytes,
    shared_memory_bytes,
)
from rljob_operator.children.blueprint import Blueprint, Fault, Role
from rljob_operator.children.containers import service_access
from rljob_operator.children.devices import NO_GPUS, VISIBLE_DEVICES_ENV, accelerators, plugin_names_gpus
from rljob_operator.children.grants import containers_of, mounted_volumes
from rljob_operator.children.guard_rails import UNPRIVILEGED, check_pod, check_spec, confine_sidecars
from rljob_operator.children.strategic_merge import merge
from rljob_operator.kube.kinds import DRIVER, HEAD, MAIN_CONTAINER, ROLE_LABEL, Body

HOME = "/home/rljob"
CODE_MOUNT = "/etc/rljob-code"
TOKEN_KEY = "token"
USER_ID = 1000
STORE_SIZE_ENV = "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES"
# What a template of the wrong shape raises.
TEMPLATE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)

_RESTRICTED = UNPRIVILEGED | {"readOnlyRootFilesystem": True}
# A small head on a node of its own is the first thing that a node autoscaler would move, at the cost of an attempt.
_STAY = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}
_SPOT_TAINTS = ("cloud.google.com/gke-spot", "kubernetes.azure.com/scalesetpriority")
_LOST_NODE_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")

_TOPOLOGY_ANNOTATIONS = {
    kind: f"kueue.x-k8s.io/podset-{kind}-topology" for kind in ("required", "preferred", "unconstrained")
}

SANDBOX = "sandbox"
_NOBODY = 65534
# Both ends derive the name of their abstract Unix socket from this, so they share no volume.
_SOCKET = {"name": "RLJOB_SANDBOX", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}
# These webhooks mount a cloud's token in every container that is not named here, each with its separator.
_SKIP_ANNOTATIONS = {"eks.amazonaws.com/skip-containers": ",", "azure.workload.identity/skip-containers": ";"}


def pod_template(job: Blueprint, role: Role, labels: dict[str, str], own: Body) -> Body:
    """Layers, each over the last: the base, `own`, the chart's templates, the job's, and what must hold regardless.

    Raises Fault for a pod that cannot be made, or that the guard rails refuse.
    """
    if role.name == DRIVER:
        check_spec(job)
    try:
        job = _with_unmet_need(job, role)
        of_chart = _with_charts_layers(job, role, own)
        baseline = _baseline(job, role, of_chart)
        template = _completed(job, role, _with_jobs_layers(job, role, of_chart), labels)
        template = confine_sidecars(job, template, baseline)
        _check_images(template["spec"])
        check_pod(job, role, template, baseline)
    except TEMPLATE_ERRORS as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise Fault("InvalidSpec", f"The pod template of spec.{role.field} cannot be used: {cause}.") from None
    return template


def draft_pod(job: Blueprint, role: Role) -> Body:
    """A pod's spec to read sizes from. It lacks the role's own layer, and nothing has checked it."""
    job = _with_unmet_need(job, role)
    pod: Body = _completed(job, role, _with_jobs_layers(job, role, _with_charts_layers(job, role, {})), {})["spec"]
    return pod


def _with_unmet_need(job: Blueprint, role: Role) -> Blueprint:
    """The job with those parts of the role's need that no layer has seen to."""
    need = job.need(role)
    if need == PodNeed():
        return job
    pod = _with_main_first(_with_jobs_layers(job, role, _with_charts_layers(job, role, {}))["spec"])
    stated = _stated_resources(pod) | _stated_resources(pod["containers"][0])
    if "memory" in stated:  # a larger store could outgrow it
        need = PodNeed(disk=need.disk)
    if not _downloads_to_node(pod):
        need = need.model_copy(update={"disk": 0})
    return job.sized({role.name: need})


def _stated_resources(owner: Body) -> set[str]:
    """What a pod or a container has a request or a limit for."""
    resources = owner.get("resources", {})
    return {*resources.get("requests", {}), *resources.get("limits", {})}


def _downloads_to_node(pod: Body) -> bool:
    """Whether the hub's cache lies on a volume that counts as ephemeral storage."""
    main = pod["containers"][0]
    values = {variable["name"]: variable.get("value") for variable in main.get("env", [])}
    hub_home = values.get("HF_HOME") or f"{values.get('XDG_CACHE_HOME') or f'{HOME}/.cache'}/huggingface"
    cache = PurePosixPath(values.get("HF_HUB_CACHE") or f"{hub_home}/hub")
    volumes = {PurePosixPath(mount["mountPath"]): volume for mount, volume in mounted_volumes(pod, main)}
    found = (volumes[folder] for folder in (cache, *cache.parents) if folder in volumes)
    volume: Body = next(found, {"emptyDir": {}})  # or else the container's own layer
    return "emptyDir" in volume and not volume["emptyDir"].get("medium")


def _with_charts_layers(job: Blueprint, role: Role, own: Body) -> Body:
    layers = {
        role.field: own,
        "containers": service_access(job, role),
        "defaults.podTemplate": job.settings.defaults.pod_template,
        "defaults.roles.*.podTemplate": role.defaults.pod_template,
    }
    return _layered(_base(job, role), layers)


def _with_jobs_layers(job: Blueprint, role: Role, of_chart: Body) -> Body:
    layers = {
        "spec": _from_spec(job, role),
        "spec.podTemplate": job.spec.pod_template,
        f"spec.{role.field}.podTemplate": role.pods.pod_template,
    }
    return _layered(of_chart, layers)


def _baseline(job: Blueprint, role: Role, of_chart: Body) -> Body:
    """The pod as the administrator alone would have it."""
    pod = _main(envFrom=job.settings.defaults.env_from, resources=_resources(role.defaults.resources))
    return _completed(job, role, merge(of_chart, {"spec": pod}, "defaults"), {})


def _layered(template: Body, layers: Mapping[str, Body | None]) -> Body:
    for path, patch in layers.items():
        template = merge(template, patch or {}, path)
    return template


def _completed(job: Blueprint, role: Role, template: Body, labels: dict[str, str]) -> Body:
    """The template with what no layer may change."""
    template = template | {"spec": _with_main_first(template["spec"])}
    annotations = template.get("metadata", {}).get("annotations", {})
    metadata = {
        "labels": labels | {ROLE_LABEL: role.name},
        "annotations": _topology(job, role, annotations) | _without_cloud_tokens(template["spec"], annotations),
    }
    fixed = {"metadata": metadata, "spec": _placement(job, role, template["spec"])}
    return _layered(template, {"podTemplate": fixed, "gpus": {"spec": accelerators(job, role)}})


def _shared_memory_bytes(job: Blueprint, role: Role) -> int:
    stated = role.pods.shared_memory or role.defaults.shared_memory
    size = shared_memory_bytes(stated, role.resources, role.gpus)
    return size if stated else max(size, math.ceil(job.need(role).store * 4 / 3) * MIB)


def _base(job: Blueprint, role: Role) -> Body:
    volumes, mounts = _volumes(job, role)
    container = {
        "name": MAIN_CONTAINER,
        "image": job.settings.defaults.image,
        "env": _environment(job, role),
        "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": _RESTRICTED,
    }
    security = {
        "runAsNonRoot": True,
        "runAsUser": USER_ID,
        "runAsGroup": USER_ID,
        "fsGroup": USER_ID,
        "fsGroupChangePolicy": "OnRootMismatch",  # or every start walks every checkpoint
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    annotations = {"kubectl.kubernetes.io/default-container": MAIN_CONTAINER} | (_STAY if role.required else {})
    return {
        "metadata": {"annotations": annotations},
        "spec": {
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT
            "securityContext": security,
            "containers": [container],
            "volumes": volumes,
        },
    }


def _volumes(job: Blueprint, role: Role) -> tuple[list[Body], list[Body]]:
    volumes: dict[str, Body] = {}
    mounts: list[Body] = []

    def mount(name: str, path: str, source: Body, **options: bool) -> None:
        volumes[name] = source
        mounts.append({"name": name, "mountPath": path, **options})

    mount("tmp", "/tmp", {"emptyDir": {}})
    mount("home", HOME, {"emptyDir": {}})
    mount("shm", "/dev/shm", {"emptyDir": {"medium": "Memory", "sizeLimit": str(_shared_memory_bytes(job, role))}})
    claims = {name: {"persistentVolumeClaim": {"claimName": claim}} for name, claim in job.claims(role).items()}
    if "storage" in claims:
        mount("storage", STORAGE_MOUNT, claims["storage"], readOnly=not role.writes_run_folder)
    if "cache" in claims:
        # A pod that names one claim in two volumes never starts.
        mount("storage" if claims["cache"] == claims.get("storage") else "cache", CACHE_MOUNT, claims["cache"])
    if job.spec.code.config_map and role.name != HEAD:
        mount("code", CODE_MOUNT, {"configMap": {"name": job.spec.code.config_map}}, readOnly=True)
    return [{"name": name} | source for name, source in volumes.items()], mounts


def _environment(job: Blueprint, role: Role) -> list[Body]:
    hub = job.settings.defaults.hub
    plain = {
        **QUIET_ENV,
        **RAY_ENV,
        "HOME": HOME,
        "USER": "rljob",  # torch asks for the user's name, which an image need not have for this id
        # Ray takes the lesser of these. Given a size instead, it would refuse to start on a node with less memory.
        STORE_SIZE_ENV: str(object_store_bytes(_shared_memory_bytes(job, role))),
        "RAY_DEFAULT_OBJECT_STORE_MEMORY_PROPORTION": "0.5",
        "RAY_memory_monitor_refresh_ms": "0",  # Ray would kill a worker before the kernel does, unseen by Kubernetes
        # After SIGTERM Ray lets actors run on, which may save a checkpoint. A producer would only hold its GPU longer.
        "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": None if role.required else "0",
        "HF_HOME": _hub_home(job) if "cache" in job.claims(role) else None,
        "HF_ENDPOINT": hub.mirror,
        "PYTHONPATH": CODE_MOUNT if job.spec.code.config_map else None,
        VISIBLE_DEVICES_ENV: None if plugin_names_gpus(job, role) else NO_GPUS["value"],
    }
    secrets: dict[str, Body] = {"RAY_AUTH_TOKEN": {"name": job.own_name, "key": TOKEN_KEY}}
    if hub.token_secret and role.name != HEAD:
        # Optional, since not every namespace need have it.
        secrets["HF_TOKEN"] = {"name": hub.token_secret, "key": TOKEN_KEY, "optional": True}
    variables: list[Body] = [{"name": name, "value": value} for name, value in plain.items() if value]
    variables += [{"name": name, "valueFrom": {"secretKeyRef": key}} for name, key in secrets.items()]
    variables += [variable.model_dump(exclude_none=True) for variable in job.settings.defaults.env]
    return list({variable["name"]: variable for variable in variables}.values())


def _hub_home(job: Blueprint) -> str:
    """Only the administrator's cache is shared by namespaces: whoever writes to one decides what its readers load."""
    is_shared = job.cache == job.settings.defaults.hub.cache or job.guard_rails.allow_any_storage_path
    return f"{CACHE_MOUNT}/.huggingface" if is_shared else f"{CACHE_MOUNT}/{job.namespace}/.huggingface"


def _from_spec(job: Blueprint, role: Role) -> Body:
    spec = job.spec
    pod = _main(
        image=spec.image,
        env=[variable.model_dump() for variable in spec.env],  # a null removes a default's other kind of value
        envFrom=job.settings.defaults.env_from + spec.env_from,
        resources=_resources(role.resources),
    )
    return {"spec": pod | _given({"priorityClassName": spec.scheduling.priority_class_name})}


def _main(**fields: object) -> Body:
    """A patch of a pod's spec, with those fields of the main container that are given."""
    return {"containers": [{"name": MAIN_CONTAINER} | _given(fields)]}


def _resources(resources: Resources | None) -> Body:
    return resources.model_dump(exclude_defaults=True) if resources else {}


def _given(fields: Body) -> Body:
    return {name: value for name, value in fields.items() if value}


def _with_main_first(pod: Body) -> Body:
    """KubeRay takes the first container for Ray's."""
    containers = sorted(pod.get("containers", []), key=lambda container: container["name"] != MAIN_CONTAINER)
    if not containers or containers[0]["name"] != MAIN_CONTAINER:
        raise ValueError(f"it removes the container '{MAIN_CONTAINER}'")
    return pod | {"containers": containers}


def _check_images(pod: Body) -> None:
    for container in pod["containers"]:
        if not container.get("image"):
            raise ValueError(f"container '{container['name']}' has no image. Ours is named '{MAIN_CONTAINER}'")


def _placement(job: Blueprint, role: Role, pod: Body) -> Body:
    pool = job.pool(role)
    named = _stated_resources(pod["containers"][0])
    requests = {name: amount for name, amount in _default_requests(job, role).items() if name not in named}
    placement = {
        "nodeSelector": pool.node_selector,
        "tolerations": _tolerations(pool, role, pod.get("tolerations", [])),
    }
    return _main(resources=_given({"requests": requests})) | _given(placement)


def _default_requests(job: Blueprint, role: Role) -> dict[str, str]:
    """A request is a share of a busy node, and the kubelet first evicts the pods that are furthest above theirs."""
    need = job.need(role)
    least = default_memory_gibibytes(role.gpus)
    memory = f"{need.memory}Mi" if need.memory > least * 1024 else f"{least}Gi"
    disk = {"ephemeral-storage": f"{need.disk}Mi"} if need.disk else {}
    return {"cpu": str(2 * role.gpus or "250m"), "memory": memory} | disk


def _topology(job: Blueprint, role: Role, annotations: Body) -> dict[str, str]:
    """The pool's topology, unless a template has chosen one: Kueue refuses a pod with two."""
    topology = job.pool(role).topology
    if not topology or role.name == DRIVER or any(key in annotations for key in _TOPOLOGY_ANNOTATIONS.values()):
        return {}
    return {_TOPOLOGY_ANNOTATIONS[kind]: level for kind, level in topology.model_dump(exclude_none=True).items()}


def _without_cloud_tokens(pod: Body, annotations: Body) -> dict[str, str]:
    """The annotations that keep workload identity out of the sandbox, with the names that a template gave them."""
    if all(container["name"] != SANDBOX for container in containers_of(pod)):
        return {}
    skipped = {}
    for key, separator in _SKIP_ANNOTATIONS.items():
        # Only well-formed names, since EKS's webhook skips no container if it cannot parse the list.
        names = re.findall(r"[-a-z0-9]+", annotations.get(key, ""))
        skipped[key] = separator.join(dict.fromkeys([*names, SANDBOX]))
    return skipped


def _tolerations(pool: NodePool, role: Role, given: list[Body]) -> list[Body]:
    given = given + [toleration.model_dump(exclude_none=True) for toleration in pool.tolerations]
    taints = [*(_SPOT_TAINTS if pool.spot else ()), *([pool.accelerator] if role.gpus else [])]
    ours: list[Body] = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints]
    # Ray gives a silent node up within a minute, so Kubernetes' five would only leave the other pods idle.
    patience = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 10 if pool.spot else 60}
    ours += [{"key": key} | patience for key in _LOST_NODE_TAINTS]
    return given + [each for each in ours if all(each["key"] != other.get("key") for other in given)]


def with_sandbox(template: Body, image: str) -> Body:
    """The template with the sandbox's sidecar: another user, with none of the job's variables or volumes."""
    memory = {"name": "MEMORY_BYTES", "valueFrom": {"resourceFieldRef": {"resource": "limits.memory"}}}
    sidecar = {
        "name": SANDBOX,
        "image": image,
        "restartPolicy": "Always",
        "command": ["python", "-m", "rljob.sandbox.server", "$(RLJOB_SANDBOX)", "$(MEMORY_BYTES)"],
        "env": [_SOCKET, memory, NO_GPUS],
        "resources": {"requests": {"cpu": "250m", "memory": "256Mi"}, "limits": {"memory": "2560Mi"}},
        "volumeMounts": [{"name": SANDBOX, "mountPath": "/tmp"}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"runAsUser": _NOBODY, "runAsGroup": _NOBODY} | _RESTRICTED,
    }
    pod = {
        "initContainers": [sidecar],
        "containers": [{"name": MAIN_CONTAINER, "env": [_SOCKET]}],
        "volumes": [{"name": SANDBOX, "emptyDir": {"medium": "Memory", "sizeLimit": "256Mi"}}],
    }
    return merge(template, {"spec": pod}, SANDBOX)
