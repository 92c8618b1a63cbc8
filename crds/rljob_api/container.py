"""`agent.container`, and what a job's pods and the container service agree on.

A pod opens a WebSocket at `$SERVICE_ENV/$POD_ENV`, with `$TOKEN_ENV` as its bearer token, and sends a
`ContainerRequest`. It is sent a `ContainerState` at each change until the container runs, and from then on in answer to
any text. That socket is the lease: the container is removed when it closes.

A WebSocket at `EXEC_PATH`, with the state's `key` as its bearer token, runs `SHELL` in the container. Its frames are
those of Kubernetes' exec, `v5.channel.k8s.io`. The service and the runtime are upgraded separately, so none of this may
change.
"""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints, field_validator

from rljob_api.pods import Resources
from rljob_api.section import Record, Section, rule

SERVICE_ENV = "RLJOB_CONTAINERS_URL"
POD_ENV = "RLJOB_CONTAINERS_POD"
TOKEN_ENV = "RLJOB_CONTAINERS_TOKEN"
EXEC_PATH = "/v1/exec"

SHELL = ["sh", "-c", "NEWLINE='\n'; IFS= read -r line && eval \"$line\""]
"""Runs the first line of its input, so that no command or secret stands in a URL, an audit log or a process list."""
SCRATCH_FOLDERS = ("/tests", "/solution", "/logs")
"""Empty in a new container, and writable by any user."""
FIRST_PROCESS_MARK = "rljob-first-process"
"""Stands in the command line of a container's first process, which outlasts `kill -9 -1`."""

IMAGE_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._:/@-]*$"
Image = Annotated[str, StringConstraints(max_length=1024, pattern=IMAGE_PATTERN)]


class AgentContainer(Section):
    """A fresh container for each episode: a pod on Kubernetes, and Docker's or Podman's on one machine."""

    image: Image | None = None
    """Its image, which needs `sh` and `tar`. A Harbor task has its own, which this replaces."""
    image_field: str | None = Field(None, min_length=1, max_length=256)
    """The column that holds each row's image, in place of `image`. A dotted path reaches into nested columns."""
    resources: Resources | None = None
    """Its `cpu`, `memory` and `ephemeral-storage`. If left out, a Harbor task's own, or else limits of 1 CPU and 2Gi.
    One machine applies only the limits of `cpu` and `memory`."""
    network: bool | None = None
    """Lets it open connections. If left out it has no network, and a Harbor task that expects one is refused."""
    user: int | None = Field(None, ge=0, le=2**31 - 1)
    """The user and group id of its commands. The image's own if left out, which a `restricted` namespace refuses."""
    workdir: str | None = Field(None, max_length=1024, pattern=r"^/")
    """The folder in which commands start. A Harbor task's own, or else the image's, if left out."""
    env: dict[str, str] = Field(default_factory=dict, max_length=128)
    """Variables of its commands, in which `${NAME}` stands for one of the job's. The model can read them."""
    keep_processes: bool | None = None
    """Whether the processes that the agent leaves behind run on beside the rewards, with which they could tamper. If
    left out, they do only if one of them listens for connections."""
    concurrency: int | None = Field(None, ge=1)
    """The most containers at a time of each producer. If left out, 16 on one machine, and on Kubernetes as many as
    the job's cap allows."""
    start_timeout_seconds: float = Field(600, gt=0)
    """The longest that a start may take, with its image's pull. Time behind the job's own containers does not count."""

    @rule(
        "set image or imageField, not both",
        cel="!(has(self.image) && has(self.imageField))",
        broken_by={"image": "python:3.12", "imageField": "image"},
    )
    def has_one_image(self) -> bool:
        return self.image is None or self.image_field is None

    @field_validator("resources")
    @classmethod
    def _check_resources(cls, resources: Resources | None) -> Resources | None:
        return resources and _known(resources)


class ContainerRequest(Record):
    """The container that an episode needs."""

    image: Image
    resources: Resources
    network: bool = False
    user: int | None = Field(None, ge=0)
    start_timeout_seconds: float = Field(600, gt=0)

    @field_validator("resources")
    @classmethod
    def _check_resources(cls, resources: Resources) -> Resources:
        return _known(resources)


class ContainerState(Record):
    """How a requested container is doing."""

    phase: Literal["Waiting", "Running", "Failed"]
    message: str = ""
    """What it waits for, or why it failed."""
    is_lasting: bool = False
    """Whether another try would fail in the same way."""
    key: str = ""


def _known(resources: Resources) -> Resources:
    for name in (*resources.requests, *resources.limits):
        if name not in ("cpu", "memory", "ephemeral-storage"):
            raise ValueError(f"a container takes cpu, memory and ephemeral-storage, but not {name!r}. Remove it.")
    return resources
