"""What the administrator sets. The chart's values have the same shape."""

import re
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import ConfigDict, Field, ValidationError, field_validator, model_validator

from rljob_api.errors import UserError
from rljob_api.pods import EnvVar, Label, NodePool, ObjectName, Pods
from rljob_api.section import Section

_PRIVATE = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "169.254.0.0/16", "168.63.129.16/32"]
_INTERNET: list[dict[str, Any]] = [
    {"ports": [{"port": 53, "protocol": "UDP"}, {"port": 53, "protocol": "TCP"}]},
    {"to": [{"ipBlock": {"cidr": "0.0.0.0/0", "except": _PRIVATE}}]},
]


class Hub(Section):
    """How pods reach the model hub."""

    token_secret: ObjectName | None = None
    mirror: str | None = None
    cache: ObjectName | None = None


class Roles(Section):
    """Each role's default pod settings."""

    driver: Pods = Field(default_factory=Pods)
    head: Pods = Field(default_factory=Pods)
    producers: Pods = Field(default_factory=Pods)
    consumers: Pods = Field(default_factory=Pods)
    # Where one of these is left out, that role has the consumers'.
    reference: Pods | None = None
    critic: Pods | None = None
    teacher: Pods | None = None
    vision_encoder: Pods | None = None
    rewards: Pods | None = None


class RequestsFromEstimate(Section):
    """Which of a pod's requests follow from the preflight's estimate, where nothing else sets them."""

    memory: bool = True
    disk: bool = True
    disk_in_queues: bool = False
    """Kueue admits no job that requests a resource which its ClusterQueue does not cover."""


class Defaults(Section):
    """What lies under every job's spec."""

    image: str = ""
    """The runtime image of this version, in `registry`, if left empty."""
    queue: str = Field("", max_length=63, pattern=r"^([a-z0-9]([-.a-z0-9]*[a-z0-9])?)?$")
    """The Kueue LocalQueue of a job that names none."""
    hub: Hub = Field(default_factory=Hub)
    env: list[EnvVar] = Field(default_factory=list)
    env_from: list[dict[str, Any]] = Field(default_factory=list)
    pod_template: dict[str, Any] | None = None
    roles: Roles = Field(default_factory=Roles)
    requests_from_estimate: RequestsFromEstimate = Field(default_factory=RequestsFromEstimate)


def matches(patterns: Sequence[str], name: str) -> bool:
    """Whether one of the patterns is the whole name. In a pattern, * stands for any text."""
    return bool(patterns and _expression(*patterns).fullmatch(name))


@cache
def _expression(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(".*".join(map(re.escape, pattern.split("*"))) for pattern in patterns), re.DOTALL)


class GuardRails(Section):
    """What a job may ask for, beyond what `defaults` give it. Each list holds patterns."""

    service_accounts: list[str] = Field(default_factory=list)
    allow_tokens: bool = False
    host_paths: list[str] = Field(default_factory=list)
    volume_types: list[str] = Field(default_factory=list)
    capabilities: list[str] = Field(default_factory=list)
    allow_root: bool = False
    allow_host_network: bool = False
    allow_privileged: bool = False
    allow_driver_devices: bool = False
    allow_any_storage_path: bool = False
    storage_uris: list[str] = Field(default_factory=lambda: ["*"])
    images: list[str] = Field(default_factory=lambda: ["*"])
    secrets: list[str] = Field(default_factory=lambda: ["*"])
    exempt_namespaces: list[str] = Field(default_factory=list)

    @field_validator("host_paths", "storage_uris")
    @classmethod
    def _without_last_slash(cls, patterns: list[str]) -> list[str]:
        """As the paths and URLs that they are compared with are."""
        return [re.sub(r"(?<=[^/:])/$", "", pattern) for pattern in patterns]

    def of(self, namespace: str) -> "GuardRails":
        """The rails that hold in a namespace."""
        if not matches(self.exempt_namespaces, namespace):
            return self
        return self.model_copy(update={name: ["*"] if isinstance(value, list) else True for name, value in self})

    def allows(self, rail: str, subject: str) -> bool:
        """`rail` names a field. If that is a list, `subject` must match it."""
        value = getattr(self, rail)
        return matches(value, subject) if isinstance(value, list) else bool(value)


class NetworkPolicy(Section):
    """The NetworkPolicy that each job gets."""

    enabled: bool = True
    status_readers: list[dict[str, Any]] = Field(default_factory=list)
    """Peers besides the operator that may reach the driver's port."""


class ContainerService(Section):
    """The service that makes a pod for each episode."""

    enabled: bool = False
    max_per_job: int = Field(256, ge=1)
    runtime_class_name: str = ""
    check_isolation: bool = True
    egress: list[dict[str, Any]] = Field(default_factory=lambda: _INTERNET)
    """The NetworkPolicy rules of the pods that ask for a network."""
    pod_template: dict[str, Any] = Field(default_factory=dict)


class Settings(Section):
    """The operator's settings."""

    model_config = ConfigDict(extra="ignore")  # so that a whole values file will do

    registry: str = ""
    namespaces: list[Label] = Field(default_factory=list)
    operator_namespace: str | None = None
    node_pools: list[NodePool] = Field(default_factory=list)
    allow_job_node_pools: bool = True
    defaults: Defaults = Field(default_factory=Defaults)
    guard_rails: GuardRails = Field(default_factory=GuardRails)
    network_policy: NetworkPolicy = Field(default_factory=NetworkPolicy)
    containers: ContainerService = Field(default_factory=ContainerService)
    container_service: str = "http://rljob-containers.rljob.svc:8080"  # the chart fills in its own
    poll_seconds: float = Field(5, gt=0)

    @model_validator(mode="after")
    def _fill_in_image(self) -> Self:
        if not self.defaults.image:
            image = f"{self.registry.rstrip('/')}/rljob-runtime:{version('rljob')}".lstrip("/")
            object.__setattr__(self, "defaults", self.defaults.model_copy(update={"image": image}))  # it is frozen
        return self


def load_settings(path: Path | None) -> Settings:
    try:
        return Settings.model_validate((yaml.safe_load(path.read_bytes()) if path else None) or {})
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the values in {path}: {error}") from None
    except ValidationError as error:
        raise UserError(f"{path}: {first_mistake(error)}") from None


def first_mistake(error: ValidationError) -> str:
    mistake = error.errors()[0]
    field = ".".join(map(str, mistake["loc"]))
    return f"{field}: {mistake['msg'].removeprefix('Value error, ')}.".removeprefix(": ")
