"""The parts of a spec that say where and how pods run. `rljob run` has no pods, and ignores them."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StringConstraints, WithJsonSchema

from rljob_api.section import Record, Section, is_unset, rule

STORAGE_MOUNT = "/storage"
"""Where pods see `storage.persistentVolumeClaim`."""
CACHE_MOUNT = "/cache"
"""Where they see `storage.cache`."""
ACCELERATOR_MEMORY_ENV = "RLJOB_ACCELERATOR_MEMORY"
"""Tells the driver each role's `acceleratorMemory`, as JSON from role to bytes, since the chart's pools are not in the
spec. A role whose pool does not say is left out."""
POD_MEMORY_ENV = "RLJOB_POD_MEMORY"
"""Tells the driver its own and each role's `PodMemory`, as JSON by role, for the same reason."""

MIB = 2**20
_GIB = 2**30
MAX_NEED = 2**31 - 1  # of a `PodNeed`
SMALLEST_OBJECT_STORE = 80 * MIB  # Ray refuses less

QUANTITY_PATTERN = r"^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$"

Label = Annotated[str, StringConstraints(max_length=63, pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$")]
ObjectName = Annotated[str, StringConstraints(max_length=253, pattern=r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$")]
LabelKey = Annotated[
    str, StringConstraints(max_length=253, pattern=r"^([a-z0-9][-.a-z0-9]*/)?[A-Za-z0-9]([-._A-Za-z0-9]*[A-Za-z0-9])?$")
]
Quantity = Annotated[
    str,
    StringConstraints(max_length=32, pattern=QUANTITY_PATTERN),
    BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value),
    WithJsonSchema({"x-kubernetes-int-or-string": True, "pattern": QUANTITY_PATTERN, "maxLength": 32, "minimum": 0}),
]


def bytes_of(quantity: str) -> int:
    """The number of bytes that a `Quantity` stands for."""
    match = re.fullmatch(r"(.*?)(?:([mkKMGTPE])(i?))?", quantity, re.DOTALL)
    assert match
    number, prefix, is_binary = match.groups("")
    power = ["m", "", "k", "M", "G", "T", "P", "E"].index(prefix.replace("K", "k")) - 1
    return int(float(number) * (1024 if is_binary else 1000) ** power)


def cores_of(quantity: str) -> float:
    """The number of CPUs that a `Quantity` stands for."""
    return float(quantity[:-1]) / 1000 if quantity.endswith("m") else float(quantity)


def check_memory_limit(limit: str) -> str:
    """A validator of the memory that a process of the user's may take."""
    if bytes_of(limit) < bytes_of("16Mi"):
        raise ValueError(f"{limit} is less than 16Mi. Give it a unit, as in 512Mi or 2Gi.")
    return limit


class Resources(Section):
    """CPU, memory and other resources of a container."""

    requests: dict[str, Quantity] = Field(default_factory=dict)
    """What the scheduler sets aside, such as `cpu: 8` and `memory: 64Gi`."""
    limits: dict[str, Quantity] = Field(default_factory=dict)
    """What the container may not exceed."""


class Pods(Section):
    """Where pods of one kind run, and with what."""

    pool: Label | None = None
    """The name of a node pool, from `nodePools` or from the chart. Any node if left out."""
    resources: Resources | None = None
    """CPU and memory of each pod. If left out, it requests 2 CPUs and 8Gi for each accelerator, or else 250m and 1Gi,
    and more memory and disk where the preflight estimates more. Accelerators come from `gpus`."""
    shared_memory: Quantity | None = None
    """The size of `/dev/shm`, which holds Ray's object store. If left out: half of the memory limit, or else 64Gi for
    each accelerator, or else 2Gi. It grows with the preflight's estimate if `resources` has no memory."""
    pod_template: dict[str, Any] | None = None
    """A strategic merge patch for these pods, applied last. Our container is named `main`."""


def default_memory_gibibytes(gpus: int) -> int:
    """What a pod requests if nothing says."""
    return 8 * gpus or 1


def shared_memory_bytes(stated: str | None, resources: Resources, gpus: int) -> int:
    """The size of a pod's `/dev/shm`. It is a bound, which costs nothing until it is used."""
    if stated:
        return bytes_of(stated)
    if limit := resources.limits.get("memory"):
        return bytes_of(limit) // 2
    return gpus * 64 * _GIB or 2 * _GIB


def object_store_bytes(shared_memory: int) -> int:
    """Ray's part of `/dev/shm`. NCCL needs the rest."""
    return max(shared_memory * 3 // 4, SMALLEST_OBJECT_STORE)


class PodNeed(Record):
    """What the preflight estimates that one pod of a role needs, in MiB."""

    memory: int = Field(0, ge=0, le=MAX_NEED)
    """Host memory at its peak, with the least that the object store must hold."""
    store: int = Field(0, ge=0, le=MAX_NEED)
    """The least that Ray's object store must hold."""
    disk: int = Field(0, ge=0, le=MAX_NEED)
    """The models that it downloads, which go to its node's disk unless the job has a cache."""


class PodMemory(Record):
    """The host memory of a role's pods, in bytes."""

    request: int
    limit: int | None = None
    store: int  # Ray's object store, whose contents count towards the other two
    request_follows: bool = False  # nobody has set the request, and the operator will raise it to the role's `PodNeed`
    largest_store: int = 0  # how far it will raise the store likewise

    @classmethod
    def within(cls, request: int, limit: int | None, store: int) -> "PodMemory":
        """Kubernetes takes a limit for a missing request, and Ray takes at most half of a limit for its store."""
        return cls(request=request or limit or 0, limit=limit, store=min(store, limit // 2) if limit else store)

    @classmethod
    def of(cls, pods: Pods, gpus: int) -> "PodMemory":
        """As the manifest has it, under the chart's own values."""
        resources = pods.resources or Resources()
        request, limit = (bytes_of(each.get("memory", "0")) for each in (resources.requests, resources.limits))
        store = object_store_bytes(shared_memory_bytes(pods.shared_memory, resources, gpus))
        pod = cls.within(request or limit or default_memory_gibibytes(gpus) * _GIB, limit or None, store)
        follows = not (request or limit)
        largest = MAX_NEED * MIB if follows and not pods.shared_memory else pod.store
        return pod.model_copy(update={"request_follows": follows, "largest_store": largest})


class Toleration(Section):
    """A toleration: a taint that does not keep pods off a node."""

    key: str | None = None
    """The taint's key. Every key if left out."""
    operator: Literal["Equal", "Exists"] | None = None
    """`Equal` compares the value too, and is assumed if left out."""
    value: str | None = None
    """The taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint's effect. Every effect if left out."""
    toleration_seconds: int | None = None
    """How long a pod stays on a node with a `NoExecute` taint."""


class Topology(Section):
    """Topology-aware scheduling by Kueue: keeps each role's pods close together. It needs a queue."""

    required: LabelKey | None = None
    """A node label, such as that of a rack. A role waits until its pods fit on nodes that share its value."""
    preferred: LabelKey | None = None
    """The same, but a role that does not fit there is spread over the next wider level."""

    @rule(
        "set either required or preferred",
        cel="has(self.required) != has(self.preferred)",
        broken_by={"required": "example.com/block", "preferred": "example.com/rack"},
    )
    def has_one_level(self) -> bool:
        return (self.required is None) != (self.preferred is None)


class NodePool(Section):
    """A named kind of node."""

    name: Label
    """What a role's `pool` refers to."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """Labels that the nodes have."""
    tolerations: list[Toleration] = Field(default_factory=list, max_length=32)
    """Taints that the nodes have."""
    accelerator: str = Field("nvidia.com/gpu", max_length=253, pattern=r"^[a-z0-9][-.a-z0-9]*/[-._A-Za-z0-9]+$")
    """The resource that `gpus` counts, such as `amd.com/gpu` or `huawei.com/Ascend910`."""
    accelerator_memory: Quantity | None = None
    """The memory of one accelerator, such as `80Gi`. With it, the preflight warns of a role that cannot fit."""
    spot: bool = False
    """Spot (preemptible) nodes. Pods tolerate the clouds' spot taints, and leave a lost node after 10 s, not 60."""
    topology: Topology | None = Field(None, exclude_if=is_unset)
    device_class: ObjectName | None = Field(None, exclude_if=is_unset)
    """Dynamic resource allocation (DRA): a DeviceClass such as `gpu.nvidia.com`. A pod then claims `gpus` devices of
    it, in place of the resource `accelerator`. It needs Kubernetes 1.34."""
    resource_claim_template: ObjectName | None = Field(None, exclude_if=is_unset)
    """The same with a ResourceClaimTemplate for one accelerator, in the job's namespace. A pod gets `gpus` claims."""

    @rule(
        "set deviceClass or resourceClaimTemplate, not both",
        cel="!(has(self.deviceClass) && has(self.resourceClaimTemplate))",
        broken_by={"name": "a", "deviceClass": "gpu.example.com", "resourceClaimTemplate": "one-gpu"},
    )
    def has_one_source(self) -> bool:
        return self.device_class is None or self.resource_claim_template is None

    @property
    def uses_claims(self) -> bool:
        return bool(self.device_class or self.resource_claim_template)


class Storage(Section):
    """Where the run folder is. A job on a cluster needs a claim or a URL."""

    persistent_volume_claim: ObjectName | None = None
    """A claim, mounted at `/storage`. It must be ReadWriteMany unless all pods share a node."""
    uri: str | None = Field(None, max_length=1024, pattern=r"^[a-z][a-z0-9+]*://.+$")
    """An fsspec URL such as `s3://bucket/runs`, in place of a claim."""
    path: str | None = Field(None, min_length=1, max_length=512)
    """The run folder within the claim or under the URL. `NAMESPACE/NAME` if left out. It must begin with `NAMESPACE/`,
    unless the chart allows any."""
    cache: ObjectName | None = None
    """A claim for hub downloads, which the namespace's pods and jobs share. Without it each pod downloads the model."""

    @rule(
        "set persistentVolumeClaim or uri, not both",
        cel="!(has(self.persistentVolumeClaim) && has(self.uri))",
        broken_by={"persistentVolumeClaim": "runs", "uri": "s3://runs"},
    )
    def has_one_place(self) -> bool:
        return self.persistent_volume_claim is None or self.uri is None

    @rule(
        "path must be relative, with no '..' in it",
        cel="!has(self.path) || !(self.path.startsWith('/') || ('/' + self.path + '/').contains('/../'))",
        broken_by={"path": "a/../../b"},
    )
    def stays_inside(self) -> bool:
        return self.path is None or not (self.path.startswith("/") or ".." in self.path.split("/"))


class Scheduling(Section):
    """How the job competes for nodes."""

    queue: ObjectName | None = Field(None, max_length=63)
    """A Kueue LocalQueue. The job's Ray cluster waits there until it is admitted. The chart's if left out."""
    priority_class_name: ObjectName | None = Field(None, max_length=63)
    """The PriorityClass of every pod, which Kueue uses too."""


class EnvVar(Section):
    """An environment variable, as in a container."""

    name: str = Field(min_length=1, max_length=253)
    """Its name."""
    value: str | None = None
    """Its value."""
    value_from: dict[str, Any] | None = None
    """Where its value comes from, such as `secretKeyRef: {name: hub, key: token}`."""

    @rule(
        "set value or valueFrom, not both",
        cel="!(has(self.value) && has(self.valueFrom))",
        broken_by={"name": "A", "value": "b", "valueFrom": {"secretKeyRef": {"name": "c", "key": "d"}}},
    )
    def has_one_value(self) -> bool:
        return self.value is None or self.value_from is None
