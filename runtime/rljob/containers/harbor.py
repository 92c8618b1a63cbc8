"""Harbor's task format: what a task's row says, what of it we honour, and how its tests and solution are run.

`data/harbor.py` makes the rows. A key of `task.toml` that no model here has is refused by name.
"""

import asyncio
import io
import json
import math
import re
import tarfile
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal

import fsspec
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from rljob.containers.handle import MAX_TRANSFER_BYTES, Container, ExecResult, unpacking
from rljob.errors import UserError
from rljob.redaction import redact

TASK_COLUMN = "harbor"
FOLDER_COLUMN = "task_folder"
LOG_FOLDERS = ("/logs/agent", "/logs/artifacts", "/logs/verifier")  # a task may take these for granted

_VARIABLE = re.compile(r"\$\{(\w+)(?::-(.*))?\}")
_WORDS = TypeAdapter(list[str])
_SIZE = r"^\s*[0-9]+(\.[0-9]+)?[GMKgmk]\s*$"
_LOGS = "/logs/verifier"
# For each file: its name if it is there, a NUL, its content and a NUL.
_READ_REWARDS = r"for f in reward.json reward.txt; do ls $f; printf '\0'; head -c 65536 $f; printf '\0'; done"
# The tests run the model's code, and write their reward after it. A reward.json of that code's must not outrank theirs.
_DROP_STRAY_JSON = "[ reward.txt -nt reward.json ] && rm -rf reward.json"
_REMEDY = "Remove the task, or leave it out with data.transform."


class _Table(BaseModel):
    """A table of `task.toml`."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _Phase(_Table):
    """`[agent]`."""

    timeout_sec: float | None = Field(None, gt=0)
    user: str | int | None = None
    network_mode: Literal["public", "no-network"] | None = None


class _Verifier(_Phase):
    """`[verifier]`."""

    timeout_sec: float = Field(600, gt=0)
    env: dict[str, str] = {}
    environment_mode: Literal["shared"] = "shared"


class _Solution(_Table):
    """`[solution]`."""

    env: dict[str, str] = {}


class _TaskEnvironment(_Table):
    """`[environment]`."""

    docker_image: str | None = None
    build_timeout_sec: float = Field(600, gt=0)
    os: Literal["linux", "Linux"] = "linux"
    cpus: float | None = Field(None, ge=0.01)
    memory_mb: int | None = Field(None, gt=0)
    storage_mb: int | None = Field(None, gt=0)
    gpus: Literal[0] = 0
    workdir: str | None = Field(None, pattern="^/")
    env: dict[str, str] = {}
    network_mode: Literal["public", "no-network"] | None = None
    # From earlier versions of the format.
    allow_internet: bool = True
    memory: str | None = Field(None, pattern=_SIZE)
    storage: str | None = Field(None, pattern=_SIZE)

    @property
    def is_online(self) -> bool:
        return self.network_mode == "public" if self.network_mode else self.allow_internet

    @property
    def resources(self) -> dict[str, str]:
        """Its sizes, as Kubernetes names and writes them."""
        sizes = {"cpu": f"{self.cpus:g}"} if self.cpus else {}
        for name, megabytes, text in (
            ("memory", self.memory_mb, self.memory),
            ("ephemeral-storage", self.storage_mb, self.storage),
        ):
            if megabytes or text:
                sizes[name] = f"{megabytes}Mi" if megabytes else f"{str(text).strip().upper()}i"
        return sizes


class _TaskConfig(_Table):
    """`task.toml`."""

    environment: _TaskEnvironment = _TaskEnvironment()
    agent: _Phase = _Phase()
    verifier: _Verifier = _Verifier()
    solution: _Solution = _Solution()
    # These describe the task, or name files to keep after it, and change no episode and no score.
    version: Any = None
    schema_version: Any = None
    source: Any = None
    task: Any = None
    metadata: Any = None
    artifacts: Any = None


class HarborTask:
    """The task of one row."""

    def __init__(self, row: dict[str, Any]) -> None:
        described = row[TASK_COLUMN]
        self.name: str = described["name"]
        self.folder: str = row[FOLDER_COLUMN]
        self._files: list[str] = described["files"]
        self._entrypoint: str = described["entrypoint"]  # as its Dockerfile writes it
        try:
            self.config = _TaskConfig.model_validate(_without_empty(described["config"]))
        except ValidationError as error:
            found = (f"{'.'.join(map(str, each['loc']))} = {each['input']!r:.60}" for each in error.errors())
            raise self._refusal(f"{', '.join(found)} in task.toml") from None

    @property
    def has_dockerfile(self) -> bool:
        return "environment/Dockerfile" in self._files

    @property
    def has_files(self) -> bool:
        """Whether `environment/` is copied into the working folder, as it is where it builds nothing."""
        return not self.has_dockerfile and any(name.startswith("environment/") for name in self._files)

    @property
    def has_solution(self) -> bool:
        return "solution/solve.sh" in self._files

    def entrypoint(self) -> list[str]:
        """The words of its Dockerfile's ENTRYPOINT. Raises UserError for the shell form, which takes no command."""
        try:
            return _WORDS.validate_json(self._entrypoint or "[]")
        except ValidationError:
            raise self._refusal("an ENTRYPOINT that is no JSON list") from None

    def check(self, user: int | None, field: str) -> None:
        """Raises UserError for what would not run as it does under Harbor. `user` is the container's."""
        config = self.config
        for name in self._files:
            if re.fullmatch(r"environment/.*compose\.ya?ml|.*/\.harborignore", name):
                raise self._refusal(name)
        for name in ("instruction.md", "tests/test.sh"):
            if name not in self._files:
                raise UserError(f"the task {self.name} has no {name}. {_REMEDY}")
        for table, phase in (("agent", config.agent), ("verifier", config.verifier)):
            if phase.network_mode and (phase.network_mode == "public") != config.environment.is_online:
                raise self._refusal(f"a network_mode for its {table} alone")
            if phase.user is not None and str(phase.user).replace("root", "0") != str(user):
                raise UserError(
                    f"the task {self.name} has {table}.user = {phase.user!r}, but all of a container's commands run "
                    f"as one user. Give that user's id in both, and in {field}.user."
                )

    def variables(self, own: Mapping[str, str], given: Mapping[str, str], field: str) -> dict[str, str]:
        """The task's variables under the job's. Its `${NAME}` is read from `given`, never from the job's secrets."""
        variables = {}
        for name, value in own.items():
            wanted = _VARIABLE.fullmatch(value)
            if wanted and name not in given and wanted[1] not in given and wanted[2] is None:
                raise UserError(f"the task {self.name} takes {name} from {value}. Set {wanted[1]} in {field}.")
            variables[name] = given.get(wanted[1], wanted[2]) if wanted else value
        return variables | dict(given)

    async def solve(self, container: Container) -> ExecResult:
        """Runs the reference solution, in an agent's place. Raises OSError."""
        await self._copy(container, "solution", "solve.sh")
        env = self.variables(self.config.solution.env, {"DEBIAN_FRONTEND": "noninteractive"}, "task.toml")
        seconds = self.config.agent.timeout_sec
        return await container.exec_async("/solution/solve.sh 2>&1", env=env, timeout_seconds=seconds)

    async def verify(self, container: Container, env: Mapping[str, str], seconds: float) -> tuple[dict[str, Any], str]:
        """Copies the tests in and runs them. Returns their rewards by name, and the end of their output.

        Raises OSError or ValueError unless they leave a reward.
        """
        tests = await self._copy(container, "tests", "test.sh", f"rm -rf {_LOGS} && mkdir -p {_LOGS}")
        log = f"{_LOGS}/test-stdout.txt"
        ran = await container.exec_async(f"/tests/test.sh >{log} 2>&1", env=env, timeout_seconds=seconds)
        reading = _READ_REWARDS if b"reward.json" in tests else f"{_DROP_STRAY_JSON}; {_READ_REWARDS}"
        found = await container.exec_async(f"{reading}; tail -c 1000 {log}", cwd=_LOGS)
        has_json, as_json, has_text, as_text, output = (found.stdout.split("\0", 4) + [""] * 4)[:5]
        if ran.stopped or not (has_json or has_text):
            cause = ran.stopped or f"it ended with exit code {ran.exit_code}, and wrote no {_LOGS}/reward.txt"
            raise ValueError(f"test.sh of {self.name} gave no reward: {cause}. Its output ends: {output[-300:]!r}")
        try:
            rewards = json.loads(as_json) if has_json else {"reward": float(as_text)}
        except ValueError:
            rewards = None
        if not isinstance(rewards, dict) or not all(map(_is_finite, rewards.values())):
            raise ValueError(f"test.sh of {self.name} wrote {as_json if has_json else as_text!r:.100} as its reward")
        return rewards, output

    async def _copy(self, container: Container, name: str, script: str, then: str = "true") -> bytes:
        """Copies one of the task's folders to the root, over whatever the agent has left there. Returns its archive."""
        archive = await asyncio.to_thread(archive_of, f"{self.folder}/{name}")
        command = f"rm -rf /{name}/* /{name}/.[!.]* /{name}/..?* && {unpacking(f'/{name}')}"
        command += f" && chmod +x /{name}/{script} && {then}"
        copied = await container.exec_async(command, stdin=archive, cwd="/", timeout_seconds=600)
        copied.checked(f"copy in the {name} of {self.name}")
        return archive

    def _refusal(self, what: str) -> UserError:
        return UserError(f"the task {self.name} has {what}, which rljob does not honour. {_REMEDY}")


def task_in(row: dict[str, Any]) -> HarborTask | None:
    """The row's task, if it is one. Raises UserError if its `task.toml` asks for what we do not do."""
    if not isinstance(row.get(TASK_COLUMN), dict) or "config" not in row[TASK_COLUMN]:
        return None
    if FOLDER_COLUMN not in row:
        raise UserError(f"the row of a Harbor task has lost its {FOLDER_COLUMN!r}. Have data.transform keep it.")
    return HarborTask(row)


def archive_of(location: str) -> bytes:
    """A folder, here or at a URL, as a tar archive. Raises OSError."""
    filesystem, root = fsspec.url_to_fs(location)
    packed = io.BytesIO()
    found = filesystem.find(root, withdirs=True, detail=True)
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for path, info in sorted(found.items()):
            member = tarfile.TarInfo(path.removeprefix(root).lstrip("/"))
            member.mode = 0o755 if info.get("mode", 0o100) & 0o100 else 0o644  # an object store has no modes
            modified = info.get("mtime") or 0  # each filesystem has its own type for it
            member.mtime = int(modified.timestamp() if isinstance(modified, datetime) else modified)
            if not member.name:
                continue
            if info.get("islink"):  # as a link, so that no task can have a file of the job's copied in
                member.type, member.linkname = tarfile.SYMTYPE, info["destination"]
            elif info["type"] == "directory":
                member.type = tarfile.DIRTYPE
            else:
                member.size = info["size"]
            if packed.tell() + member.size > MAX_TRANSFER_BYTES - 2**16:
                raise OSError(f"{redact(location)} is over the limit of {MAX_TRANSFER_BYTES >> 20} MiB")
            archive.addfile(member, io.BytesIO(filesystem.cat_file(path)) if member.isfile() else None)
    if not found:
        raise OSError(f"there is no folder {redact(location)}")
    return packed.getvalue()


def _is_finite(value: Any) -> bool:
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))


def _without_empty(table: Any) -> Any:
    """Harbor writes its defaults out, such as `mcp_servers = []`, which ask for nothing."""
    if not isinstance(table, dict):
        return table
    return {key: _without_empty(value) for key, value in table.items() if value not in ([], {})}
