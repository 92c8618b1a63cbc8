"""What `kubectl rljob`, the operator and the driver agree on to move files in and out of a job's storage.

The plugin creates an RLTransfer. The operator gives it an idle pod of the same name, which has the volumes, variables
and identity of the job's driver, and the plugin copies through `kubectl exec`. So a user needs no right to make pods.
"""

import re
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import Field

from rljob_api.pods import STORAGE_MOUNT, EnvVar, NodePool, ObjectName, Pods, Scheduling, Storage
from rljob_api.schema import Schema, custom_resource_definition, structural_schema
from rljob_api.section import Record, Section

KIND = "RLTransfer"
PLURAL = "rltransfers"
NAMES = tuple(f"rljob-transfer-{number}" for number in range(16))
"""RBAC can confine `pods/exec` only to a list of names, so a namespace's transfers share these."""
START_SECONDS = 900
"""The operator removes a transfer whose pod has not started by then."""
IDLE_SECONDS = 120
"""The pod ends once nothing has touched ACTIVITY_FILE for this long, as when the plugin was killed."""
ACTIVITY_FILE = "/tmp/rljob-transfer"

POD_NAME_ENV = "RLJOB_POD_NAME"
"""Tells the driver its pod's name, for that of its log. With `hostNetwork`, its host name is the node's."""
LOGS = "logs"
REPORT = "report.html"
_TIME_FORMAT = "%Y%m%dT%H%M%SZ"
_LOG_NAME = re.compile(r"(\d{8}T\d{6}Z)-(.+?)(\.part-\d+)?\.log")


class TransferSpec(Section):
    """The job whose files are copied, and the fields of its spec that decide how its driver reaches them."""

    job: ObjectName
    """The job's name, or NAME.profile for an RLProfile. It need not exist."""
    labels: dict[str, str] = Field(default_factory=dict)
    """The job's labels, which reach its pods."""
    storage: Storage
    driver: Pods = Field(default_factory=Pods)
    node_pools: list[NodePool] = Field(default_factory=list, max_length=16)
    scheduling: Scheduling = Field(default_factory=Scheduling)
    image: str | None = Field(None, max_length=1024, pattern=r"^\S+$")
    """The job's image."""
    env: list[EnvVar] = Field(default_factory=list, max_length=256)
    env_from: list[dict[str, Any]] = Field(default_factory=list, max_length=32)
    """The job's Secrets and ConfigMaps."""
    pod_template: dict[str, Any] | None = None
    """The job's patch for every pod."""


JOB_FIELDS = tuple(field.alias for name, field in TransferSpec.model_fields.items() if name not in ("job", "labels"))


class TransferStatus(Record):
    """Whether the transfer's pod can be used."""

    phase: Literal["Pending", "Ready", "Failed"] = "Pending"
    """`Ready` once the pod runs."""
    message: str = ""
    """What it waits for, or why it failed."""
    folder: str = ""
    """The job's run folder, as the pod sees it."""


def uploads_folder(storage: Storage, namespace: str) -> str:
    """Where `submit` puts local files, as pods see it. It lies beside the run folders, and no job has such a name."""
    return f"{(storage.uri or STORAGE_MOUNT).rstrip('/')}/{namespace}/_uploads"


def log_name(started: datetime, host: str, part: int) -> str:
    """The name of a driver's log in LOGS. Names sort in the order of their text."""
    suffix = f".part-{part:05}" if part > 1 else ""
    return f"{started.strftime(_TIME_FORMAT)}-{host}{suffix}.log"


def log_origin(name: str) -> tuple[datetime, str] | None:
    """When and on which host the driver started, if this is the name of a log."""
    found = _LOG_NAME.fullmatch(name)
    return (datetime.strptime(found[1], _TIME_FORMAT).replace(tzinfo=UTC), found[2]) if found else None


def transfer_crd() -> Schema:
    """The CustomResourceDefinition of RLTransfer."""
    names = f"{NAMES[0]} to {NAMES[-1]}"
    schema = {
        "type": "object",
        "description": "A short-lived pod through which `kubectl rljob` copies files. The plugin makes and removes it.",
        "required": ["spec"],
        "x-kubernetes-validations": [
            {"rule": f"self.metadata.name in {list(NAMES)}", "message": f"metadata.name must be one of {names}"}
        ],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": structural_schema(TransferSpec),
            "status": structural_schema(TransferStatus, defaults=False),
        },
    }
    columns = [
        {"name": "Job", "type": "string", "jsonPath": ".spec.job"},
        {"name": "Phase", "type": "string", "jsonPath": ".status.phase"},
        {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
        {"name": "Message", "type": "string", "jsonPath": ".status.message"},
    ]
    return custom_resource_definition(KIND, schema, columns, {"status": {}})
