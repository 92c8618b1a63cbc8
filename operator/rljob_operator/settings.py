"""What the administrator sets. The chart's values have the same shape."""

from pathlib import Path
from typing import Any

import yaml
from pydantic import ConfigDict, Field, ValidationError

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


class Defaults(Section):
    """What lies under every job's spec."""

    image: str = Field("rljob-runtime:0.1.0", min_length=1)
    queue: str = Field("", max_length=63, pattern=r"^([a-z0-9]([-.a-z0-9]*[a-z0-9])?)?$")
    """The Kueue LocalQueue of a job that names none."""
    hub: Hub = Field(default_factory=Hub)
    env: list[EnvVar] = Field(default_factory=list)
    env_from: list[dict[str, Any]] = Field(default_factory=list)
    pod_template: dict[str, Any] | None = None
    roles: Roles = Field(default_factory=Roles)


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

    namespaces: list[Label] = Field(default_factory=list)
    operator_namespace: str | None = None
    node_pools: list[NodePool] = Field(default_factory=list)
    allow_job_node_pools: bool = True
    defaults: Defaults = Field(default_factory=Defaults)
    network_policy: NetworkPolicy = Field(default_factory=NetworkPolicy)
    containers: ContainerService = Field(default_factory=ContainerService)
    container_service: str = "http://rljob-containers.rljob.svc:8080"  # the chart fills in its own
    poll_seconds: float = Field(5, gt=0)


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
