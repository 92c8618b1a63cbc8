"""What container a row gets: the job's settings, over those of its Harbor task, over the defaults."""

import re
from dataclasses import dataclass
from typing import Any

from rljob import usercode
from rljob.containers.harbor import LOG_FOLDERS, HarborTask, task_in
from rljob.errors import UserError
from rljob_api.container import IMAGE_PATTERN, AgentContainer, ContainerRequest
from rljob_api.pods import Resources

_REQUESTS = {"cpu": "250m", "memory": "512Mi", "ephemeral-storage": "256Mi"}
_LIMITS = {"cpu": "1", "memory": "2Gi", "ephemeral-storage": "10Gi"}


@dataclass(frozen=True)
class ContainerSettings:
    """All that is needed to start one row's container."""

    spec: AgentContainer
    image: str | None
    resources: Resources
    network: bool
    workdir: str | None
    env: dict[str, str]
    build: tuple[str, float] = ("", 0)  # with no image: the folder of its Dockerfile, and the seconds that it may take
    files: str | None = None  # a folder to copy into the working folder
    log_folders: tuple[str, ...] = ()
    entrypoint: tuple[str, ...] = ()
    agent_seconds: float | None = None

    @property
    def keep_processes(self) -> bool | None:
        """What an entrypoint starts is the task's own, and stays unless the job says otherwise."""
        return True if self.entrypoint and self.spec.keep_processes is None else self.spec.keep_processes

    def request(self, image: str) -> ContainerRequest:
        return ContainerRequest(
            image=image,
            resources=self.resources,
            network=self.network,
            user=self.spec.user,
            start_timeout_seconds=self.spec.start_timeout_seconds,
        )


def settings_for(spec: AgentContainer, row: dict[str, Any], field: str) -> ContainerSettings:
    """Raises UserError if the row cannot have its container. `field` is where the manifest has `spec`."""
    image = _image_in(row, spec.image_field, field) if spec.image_field else spec.image
    env = {name: usercode.with_environment(value, f"{field}.env.{name}") for name, value in spec.env.items()}
    if odd := [name for name in env if not (name.isascii() and name.isidentifier())]:
        raise UserError(f"{field}.env: {odd[0]!r} cannot be the name of a variable. Use letters, digits and _.")
    if task := task_in(row):
        return _for_task(spec, task, image, env, field)
    if not image:
        raise UserError(f"{field} has no image. Set image, or imageField for a column.")
    return ContainerSettings(spec, image, spec.resources or _resources({}), bool(spec.network), spec.workdir, env)


def _for_task(
    spec: AgentContainer, task: HarborTask, image: str | None, env: dict[str, str], field: str
) -> ContainerSettings:
    task.check(spec.user, field)
    own = task.config.environment
    if own.is_online and spec.network is None:
        # Its tests may well install their tools, and without a network would give every episode 0.
        raise UserError(
            f'the task {task.name} expects a network, as Harbor\'s do unless they say network_mode = "no-network". '
            f"Set {field}.network to true, or to false if its tests and its solution need none."
        )
    image = image or own.docker_image
    if not image and not task.has_dockerfile:
        raise UserError(f"the task {task.name} has no docker_image and no environment/Dockerfile. Set {field}.image.")
    return ContainerSettings(
        spec,
        image and _checked(image, f"the docker_image of the task {task.name}"),
        spec.resources or _resources(own.resources),
        bool(spec.network) and own.is_online,
        spec.workdir or own.workdir,
        task.variables(own.env, env, f"{field}.env"),
        build=(f"{task.folder}/environment", own.build_timeout_sec),
        files=f"{task.folder}/environment" if task.has_files else None,
        log_folders=LOG_FOLDERS,
        entrypoint=tuple(task.entrypoint()),
        agent_seconds=task.config.agent.timeout_sec,
    )


def _resources(given: dict[str, str]) -> Resources:
    """The defaults, but for the sizes that a task gives. Those are both its requests and its limits."""
    return Resources(requests=_REQUESTS | given, limits=_LIMITS | given)


def _image_in(row: dict[str, Any], path: str, field: str) -> str:
    value: Any = row
    for key in [path] if path in row else path.split("."):
        if not isinstance(value, dict) or key not in value:
            raise UserError(f"{field}.imageField is {path!r}, but the row has {', '.join(map(str, row))}. Name one.")
        value = value[key]
    return _checked(value, f"the row's {path!r}")


def _checked(image: Any, subject: str) -> str:
    if not isinstance(image, str) or len(image) > 1024 or not re.fullmatch(IMAGE_PATTERN, image):
        raise UserError(f"{subject} is {image!r:.100}, which is no image's name. Write it as python:3.12-slim.")
    return image
