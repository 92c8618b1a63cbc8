"""A job together with the chart's defaults: all that its children are made from."""

import copy
import hashlib
import json
import re
from dataclasses import dataclass
from functools import cached_property, reduce

from pydantic.alias_generators import to_snake

from rljob_api.job import Spec, role_field
from rljob_api.pods import STORAGE_MOUNT, NodePool, PodNeed, Pods, Resources
from rljob_api.profile import ProfileSpec
from rljob_api.roles import CONSUMER, CRITIC, PRODUCER
from rljob_api.schema import DEFINITIONS
from rljob_operator.kube import kinds
from rljob_operator.kube.kinds import DRIVER, HEAD, Body, Kind, job_label
from rljob_operator.settings import Settings

# Labels and annotations that tell a scheduler about the RayCluster. On the driver they would queue it a second time.
SCHEDULER_DOMAINS = ("kueue.x-k8s.io", "ray.io", "volcano.sh", "kai.scheduler", "yunikorn.apache.org")
# On a child, these would make Argo CD, Helm or kubectl take it for their own.
_TRACKING_DOMAINS = ("app.kubernetes.io", "applyset.kubernetes.io", "argoproj.io", "helm.sh", "fluxcd.io")
# JSON lets these stand as they are, but the driver reads its manifest as YAML, which refuses or alters them.
_NOT_YAML = re.compile(r"[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


class Fault(Exception):
    """No children can be made from this spec."""

    def __init__(self, reason: str, message: str, editable: bool = True) -> None:
        super().__init__(message)
        self.editable = editable
        self.reason = reason


@dataclass(frozen=True)
class Role:
    """One group of like pods: the driver, Ray's head, or a kind of worker."""

    name: str
    pods: Pods
    defaults: Pods  # the chart's
    replicas: int
    gpus: int
    required: bool  # losing one of its pods ends the attempt

    @property
    def field(self) -> str:
        return field_of(self.name)

    @property
    def resources(self) -> Resources:
        return self.pods.resources or self.defaults.resources or Resources()

    @property
    def writes_run_folder(self) -> bool:
        return self.name in (DRIVER, CONSUMER, CRITIC)


def field_of(role: str) -> str:
    """A role's section of the spec."""
    return role if role in (DRIVER, HEAD) else role_field(role)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def in_domains(key: str, domains: tuple[str, ...]) -> bool:
    return "/" in key and f".{key.partition('/')[0]}".endswith(tuple(f".{domain}" for domain in domains))


class Blueprint:
    """A job's metadata and spec with the operator's settings, and the names and labels that follow from them."""

    def __init__(self, metadata: Body, spec: Spec, settings: Settings) -> None:
        self.metadata = metadata
        self.spec = spec
        self.settings = settings
        self.name: str = metadata["name"]
        self.namespace: str = metadata.get("namespace") or "default"
        self.uid: str = metadata.get("uid") or ""
        self.guard_rails = settings.guard_rails.of(self.namespace)
        self.cache = spec.storage.cache or settings.defaults.hub.cache
        self.kind = kinds.RLPROFILE if isinstance(spec, ProfileSpec) else kinds.RLJOB
        self.label = job_label(self.kind, self.name)
        # A sweep's results hold for one set of pods.
        self.autoscale = spec.producers.autoscale if self.kind is kinds.RLJOB and spec.has_producers else None
        workers = spec.worker_roles.items()
        self.workers = {name: self._role(name, role, role.replicas, role.gpus) for name, role in workers}
        self.roles = {DRIVER: self._role(DRIVER, spec.driver), HEAD: self._role(HEAD, spec.head)} | self.workers
        self.selector = {kinds.JOB_LABEL: self.label, kinds.UID_LABEL: self.uid}
        # The operator may not read Secrets, so it knows its own by a name that no earlier job of the same name had.
        self.own_name = f"{self.name}-{digest(self.uid)}"
        self.needs: dict[str, PodNeed] = {}

    def sized(self, needs: dict[str, PodNeed] | None) -> "Blueprint":
        """The job with the preflight's estimates, by role, from which its pods' default requests follow."""
        job = copy.copy(self)
        job.needs = needs or {}
        return job

    def need(self, role: Role) -> PodNeed:
        """What a role's pods are to request at least, where neither the job nor the chart says."""
        need = self.needs.get(role.name, PodNeed())
        follow = self.settings.defaults.requests_from_estimate
        has_disk = follow.disk and (follow.disk_in_queues or not self.queue)
        return PodNeed(memory=need.memory * follow.memory, store=need.store * follow.memory, disk=need.disk * has_disk)

    def _role(self, name: str, pods: Pods, replicas: int = 1, gpus: int = 0) -> Role:
        sections = self.settings.defaults.roles
        defaults = getattr(sections, to_snake(re.split(r"[.\[]", field_of(name))[0])) or sections.consumers
        return Role(name, pods, defaults, replicas, gpus, required=name != PRODUCER or self.kind is kinds.RLPROFILE)

    def check(self) -> None:
        """Raises Fault for what the schema lets through but no children can be made from."""
        if not (self.spec.storage.persistent_volume_claim or self.spec.storage.uri):
            message = "The job has no run folder. Set spec.storage.persistentVolumeClaim or .uri."
            raise Fault("InvalidSpec", message, editable=False)
        if hidden := [variable.name for variable in self.spec.env if variable.value == "***"]:
            message = f"spec.env gives {hidden[0]} the value ***, which rljob stores in place of one. Put it back."
            raise Fault("InvalidSpec", message)
        if self.spec.node_pools and not self.settings.allow_job_node_pools:
            raise Fault("InvalidSpec", "Jobs may not define node pools here. Remove spec.nodePools.")
        if self.autoscale and kinds.QUEUE_LABEL in (self.metadata.get("labels") or {}):
            remedy = f"Remove spec.producers.autoscale or the label {kinds.QUEUE_LABEL}."
            raise Fault("InvalidSpec", f"A queue admits a job at one size. {remedy}")
        if self.autoscale and self.queue:
            what = f"Jobs here go to the queue '{self.queue}', which admits a job at one size."
            raise Fault("InvalidSpec", f"{what} Remove spec.producers.autoscale.")
        if self.spec.has_containers and not self.settings.containers.enabled:
            remedy = "Ask its administrator for the chart's containers.enabled."
            raise Fault("InvalidSpec", f"The job has an agent.container, but this cluster makes none. {remedy}")
        for role in self.roles.values():
            self.pool(role)

    @property
    def queue(self) -> str | None:
        """The Kueue LocalQueue that the job is submitted to."""
        labels = self.metadata.get("labels") or {}
        return self.spec.scheduling.queue or labels.get(kinds.QUEUE_LABEL) or self.settings.defaults.queue or None

    def pool(self, role: Role) -> NodePool:
        name = role.pods.pool or role.defaults.pool
        pools = {pool.name: pool for pool in (*self.settings.node_pools, *self.spec.node_pools)}
        if name and name not in pools:
            known = f"Choose from {', '.join(pools)}, or add it" if pools else "Add it"
            raise Fault("UnknownPool", f"spec.{role.field}.pool is '{name}', which is unknown. {known} to nodePools.")
        return pools[name] if name else NodePool(name="any")

    def claims(self, role: Role) -> dict[str, str]:
        """The claims that a role mounts, by the name of the volume."""
        if role.name == HEAD:
            return {}
        claims = {"storage": self.spec.storage.persistent_volume_claim, "cache": self.cache}
        if not (role.writes_run_folder or self._names_storage):
            del claims["storage"]  # which frees the role to run where the claim cannot follow
        return {volume: claim for volume, claim in claims.items() if claim}

    @cached_property
    def _names_storage(self) -> bool:
        return f"{STORAGE_MOUNT}/" in self.spec.model_dump_json()

    @property
    def run_folder(self) -> str:
        root = self.spec.storage.uri or STORAGE_MOUNT
        return f"{root.rstrip('/')}/{self.spec.storage.path or f'{self.namespace}/{self.label}'}"

    @cached_property
    def manifest(self) -> str:
        """What the driver runs. Defaults stay out, so that an older runtime image meets no field that it lacks."""
        spec = self.spec.model_dump(mode="json", exclude_defaults=True, exclude={"env"})
        metadata = {"name": self.name, "namespace": self.namespace}
        job = {"apiVersion": self.kind.api_version, "kind": self.kind.name, "metadata": metadata, "spec": spec}
        return _NOT_YAML.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(job, ensure_ascii=False))

    @property
    def spec_digest(self) -> str:
        """Changes exactly when a running attempt would be out of date."""
        spec = self.spec.model_dump(mode="json", exclude_defaults=True)
        # The API server used to fill these in with 1, which a running job's digest leaves out as a default.
        algorithms = [spec.get("algorithm", {}), *spec.get("sweep", {}).get("algorithms", [])]
        penalties = [(algorithm.get("lengthPenalty"), "factor") for algorithm in algorithms]
        for section, name in ((spec.get("training"), "updatesPerStep"), *penalties):
            if section is not None and section.setdefault(name, None) == 1:
                del section[name]
        # Likewise this, with 900.
        if spec.get("checkpoint", {}).get("everySeconds") == 900:
            del spec["checkpoint"]["everySeconds"]
            if not spec["checkpoint"]:
                del spec["checkpoint"]
        for field in (field for field, when in DEFINITIONS[self.kind.name].changes.items() if when == "always"):
            *parents, last = field.split(".")
            reduce(lambda section, name: section.setdefault(name, {}), parents, spec).pop(last, None)
        return digest(json.dumps(spec, sort_keys=True))

    @property
    def manifest_name(self) -> str:
        return f"{self.name}-{digest(self.uid + self.manifest)}"

    def driver_name(self, attempt: int) -> str:
        return f"{self.label.replace('.', '-')}-driver-{attempt}"

    def cluster_name(self, attempt: int) -> str:
        return f"{self.label.replace('.', '-')}-{attempt}"

    def labels(self, attempt: int | None = None, without: tuple[str, ...] = SCHEDULER_DOMAINS) -> dict[str, str]:
        users = self.metadata.get("labels") or {}
        passed = {key: value for key, value in users.items() if not in_domains(key, without + _TRACKING_DOMAINS)}
        return passed | self.selector | ({kinds.ATTEMPT_LABEL: str(attempt)} if attempt else {})

    def child(self, kind: Kind, name: str, labels: dict[str, str] | None = None) -> Body:
        metadata: Body = {"name": name, "namespace": self.namespace, "labels": labels or self.labels()}
        if self.uid:
            owner = {"apiVersion": self.kind.api_version, "kind": self.kind.name, "name": self.name, "uid": self.uid}
            metadata["ownerReferences"] = [owner | {"controller": True, "blockOwnerDeletion": True}]
        return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata}
