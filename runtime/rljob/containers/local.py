"""Containers on one machine, through the command line that Docker and Podman share."""

import asyncio
import contextlib
import os
import secrets
import shutil
from asyncio.subprocess import DEVNULL, PIPE, STDOUT, Process
from collections import defaultdict
from collections.abc import AsyncIterator

from rljob.containers import shell
from rljob.containers.handle import ContainerFailed
from rljob.containers.shell import CHUNK_BYTES, Receiver
from rljob.processes.lifetime import kill_group
from rljob.processes.pool import all_or_none
from rljob_api.container import FIRST_PROCESS_MARK, SCRATCH_FOLDERS, SHELL, ContainerRequest
from rljob_api.pods import bytes_of, cores_of

ENGINE_ENV = "RLJOB_CONTAINER_ENGINE"

_MOST_PROCESSES = 4096
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy")
_REMOVAL_SECONDS = 30
# The first process ends with its input, and so with the producer, however that ends. The loop outlasts `kill -9 -1`.
_FIRST_PROCESS = f"echo {FIRST_PROCESS_MARK}; while (read _; exit 0); [ $? -gt 128 ]; do :; done"


class LocalContainer:
    """A container of Docker or Podman."""

    def __init__(self, engine: str, name: str, client: Process) -> None:
        self._engine = engine
        self._name = name
        self._client = client  # which runs as long as the container does

    async def shell(self, feed: AsyncIterator[bytes], receive: Receiver) -> int:
        process = await _start(self._engine, "exec", "--interactive", self._name, *SHELL, stdin=PIPE, stderr=PIPE)

        async def write() -> None:
            assert process.stdin
            with contextlib.suppress(ConnectionError):  # a command need not read its input
                async for data in feed:
                    process.stdin.write(data)
                    await process.stdin.drain()
            process.stdin.close()

        async def read(number: int, stream: asyncio.StreamReader | None) -> None:
            assert stream
            while data := await stream.read(CHUNK_BYTES):
                await receive(number, data)

        writer = asyncio.create_task(write())
        try:
            await all_or_none([read(shell.STDOUT, process.stdout), read(shell.STDERR, process.stderr)])
            return await process.wait()
        finally:
            writer.cancel()
            await _end(process)

    async def check(self) -> None:
        if self._client.returncode is not None:
            raise ContainerFailed(f"the container ended with exit code {self._client.returncode}")


class LocalRuntime:
    """Starts containers with Docker or Podman."""

    concurrency = 16

    def __init__(self) -> None:
        self._engine: str | None = None
        self._built: dict[str, str] = {}  # images, by the folder of their Dockerfile
        self._building: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def build(self, folder: str, seconds: float) -> str:
        """The image of a folder's Dockerfile. The engine's cache makes all but the first build quick."""
        async with self._building[folder]:
            if folder not in self._built:
                engine = await self._found_engine()
                exit_code, said = await _output(engine, "build", "--quiet", folder, seconds=seconds)
                ids = [line for line in said.split() if len(line.removeprefix("sha256:")) == 64]
                if exit_code or not ids:
                    raise ContainerFailed(f"cannot build {folder}: {said[-500:]}", is_lasting=True)
                self._built[folder] = ids[-1]
            return self._built[folder]

    @contextlib.asynccontextmanager
    async def start(self, request: ContainerRequest) -> AsyncIterator[LocalContainer]:
        engine = await self._found_engine()
        name = f"rljob-episode-{secrets.token_hex(8)}"
        arguments = ["run", f"--name={name}", *_options(request), request.image, "-c", _FIRST_PROCESS]
        client = await _start(engine, *arguments, stdin=PIPE, stderr=STDOUT)
        try:
            await _until_ready(client, request)
            yield LocalContainer(engine, name, client)
        finally:
            assert client.stdin
            client.stdin.close()
            try:
                await asyncio.wait_for(client.communicate(), _REMOVAL_SECONDS / 3)
            except TimeoutError:
                await _end(client)
                await _output(engine, "rm", "--force", name, seconds=_REMOVAL_SECONDS)

    async def close(self) -> None:
        pass

    async def _found_engine(self) -> str:
        """The first engine that answers. A machine may have Docker's client and no daemon."""
        names = [os.environ[ENGINE_ENV]] if os.environ.get(ENGINE_ENV) else ["docker", "podman"]
        refusals = []
        for path in () if self._engine else filter(None, map(shutil.which, names)):
            exit_code, said = await _output(path, "version", seconds=60)
            if not exit_code:
                self._engine = path
                break
            refusals.append(f"{path} says: {said.splitlines()[-1] if said else exit_code}")
        if not self._engine:
            found = "; ".join(refusals) or f"there is no {' or '.join(names)} on PATH"
            raise ContainerFailed(f"containers on one machine need Docker or Podman, but {found}", is_lasting=True)
        return self._engine


def _options(request: ContainerRequest) -> list[str]:
    options = ["--rm", "--interactive", "--entrypoint=sh", "--log-driver=none", f"--pids-limit={_MOST_PROCESSES}"]
    options += ["--security-opt=no-new-privileges", "--cap-drop=NET_RAW", "--env=NVIDIA_VISIBLE_DEVICES=void"]
    options.append("--init=false")  # whatever the engine's default, since our own process must be the first
    options += [f"--tmpfs={folder}:exec,mode=1777" for folder in SCRATCH_FOLDERS]
    limits = request.resources.limits
    if "cpu" in limits:
        options.append(f"--cpus={min(cores_of(limits['cpu']), os.cpu_count() or 1):g}")  # Docker refuses more
    if "memory" in limits:
        options.append(f"--memory={bytes_of(limits['memory'])}")
    if request.user is not None:
        options.append(f"--user={request.user}:{request.user}")
    if not request.network:
        options.append("--network=none")
        # An engine passes this machine's proxies on, with any password in them.
        options += [f"--env={spelling}=" for name in _PROXY_VARIABLES for spelling in (name, name.upper())]
    return options


async def _until_ready(client: Process, request: ContainerRequest) -> None:
    assert client.stdout
    said = ""
    try:
        async with asyncio.timeout(request.start_timeout_seconds):
            while data := await client.stdout.read(CHUNK_BYTES):
                said = (said + data.decode(errors="replace"))[-2000:]
                if FIRST_PROCESS_MARK in said.split():
                    return
    except TimeoutError:
        limit = f"startTimeoutSeconds ({request.start_timeout_seconds:g})"
        raise ContainerFailed(f"a container of {request.image} did not start within {limit}: {said[-300:]}") from None
    raise ContainerFailed(f"a container of {request.image} did not start: {said.strip()[-500:]}", is_lasting=True)


async def _start(engine: str, *arguments: str, stdin: int, stderr: int) -> Process:
    try:
        # In a session of its own, since Ctrl-C is for the driver to handle.
        return await asyncio.create_subprocess_exec(
            engine, *arguments, stdin=stdin, stdout=PIPE, stderr=stderr, start_new_session=True
        )
    except OSError as error:
        raise ContainerFailed(f"cannot run {engine}: {error}") from None


async def _output(engine: str, *arguments: str, seconds: float) -> tuple[int | None, str]:
    """The exit code of one of the engine's commands, and all that it wrote."""
    process = await _start(engine, *arguments, stdin=DEVNULL, stderr=STDOUT)
    try:
        said, _ = await asyncio.wait_for(process.communicate(), seconds)
    except TimeoutError:
        return shell.TIMED_OUT, f"it timed out after {seconds:g} s"
    finally:
        await _end(process)
    return process.returncode, said.decode(errors="replace").strip()


async def _end(process: Process) -> None:
    assert process.stdout
    if process.returncode is None or not process.stdout.at_eof():
        kill_group(process.pid)
        with contextlib.suppress(TimeoutError):  # it cannot end before its pipes are read
            await asyncio.wait_for(process.communicate(), 1)
