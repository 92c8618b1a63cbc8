"""An episode's container, from its start until the episode is scored, and the socket by which handles reach it."""

import asyncio
import contextlib
import itertools
import os
import pickle
import shlex
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rljob.containers import handle
from rljob.containers.handle import Command, Container, ContainerFailed, ExecResult, unpacking
from rljob.containers.harbor import archive_of
from rljob.containers.leftovers import kill_leftovers
from rljob.containers.local import LocalRuntime
from rljob.containers.settings import ContainerSettings, settings_for
from rljob.containers.shell import RunningContainer, Shell
from rljob.containers.tunnel import forwarding
from rljob.processes.lifetime import Watchdog
from rljob.processes.pool import stats_to
from rljob.stats.summary import Stats
from rljob_api.container import SERVICE_ENV, AgentContainer

if TYPE_CHECKING:
    from rljob.containers.pods import PodRuntime

# As under Harbor, an entrypoint is given a command that idles. It has done its work when that runs.
_START_ENTRYPOINT = """
{} sh -c ': >/logs/.started; while sleep 3600; do :; done' >/logs/.entrypoint 2>&1 &
until [ -f /logs/.started ]; do
  kill -0 $! 2>/dev/null || {{ tail -c 400 /logs/.entrypoint >&2; exit 1; }}
  sleep 0.1
done
"""


class _CommandServer:
    """Runs the commands that an episode's handles send, and remembers the first failure, which they may swallow."""

    def __init__(self, shell: Shell, keep_processes: bool | None) -> None:
        self.failure: ContainerFailed | None = None
        self._shell = shell
        self._keep_processes = keep_processes
        self._forwarded_ports: set[int] = set()
        self._runs: set[asyncio.Task[ExecResult]] = set()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            length = int.from_bytes(await reader.readexactly(8))
            if not length:
                await self._stop_agent()
                return
            run = asyncio.create_task(self._run(Command(*pickle.loads(await reader.readexactly(length)))))
            self._runs.add(run)
            hung_up = asyncio.create_task(_until_closed(reader))
            await asyncio.wait([run, hung_up], return_when=asyncio.FIRST_COMPLETED)
            hung_up.cancel()
            await _stop(run)
            self._runs.discard(run)
            if not run.cancelled():
                error = run.exception()
                writer.write(pickle.dumps((str(error), None) if error else (None, tuple(run.result()))))
                await writer.drain()

    async def close(self) -> None:
        await self._shell.close()  # which ends every run
        await asyncio.gather(*self._runs, return_exceptions=True)

    async def _run(self, command: Command) -> ExecResult:
        port = command.forward_port
        if port:
            self._forwarded_ports.add(port)
        try:
            async with forwarding(self._shell, port) if port else contextlib.nullcontext():
                return await self._shell.run(command)
        except Exception as error:
            self._remember(error)
            raise

    async def _stop_agent(self) -> None:
        await _stop(*self._runs)
        try:
            if not self._keep_processes:
                await kill_leftovers(self._shell, self._keep_processes is None, self._forwarded_ports)
        except Exception as error:
            self._remember(error)

    def _remember(self, error: Exception) -> None:
        failure = error if isinstance(error, ContainerFailed) else ContainerFailed(str(error) or repr(error))
        self.failure = self.failure or failure


async def _stop(*runs: asyncio.Task[ExecResult]) -> None:
    for run in runs:
        if not run.cancelling():  # a second cancellation would interrupt its kill
            run.cancel()
    await asyncio.gather(*runs, return_exceptions=True)


async def _until_closed(reader: asyncio.StreamReader) -> None:
    with contextlib.suppress(ConnectionError):
        await reader.read(1)


class Containers:
    """The containers of one agent's episodes."""

    def __init__(self, spec: AgentContainer, field: str) -> None:
        self._spec = spec
        self._field = field
        self._runtime = _runtime()
        self._places = asyncio.Semaphore(spec.concurrency or self._runtime.concurrency)
        self._numbers = itertools.count()
        self._folder = Path(tempfile.mkdtemp(prefix="rljob-containers-"))  # only its owner may enter
        self._watchdog = Watchdog([self._folder])
        script = self._folder / "exec"
        script.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-I", "-S", handle.__file__])} "$@"\n')
        script.chmod(0o700)

    @contextlib.asynccontextmanager
    async def open(self, row: dict[str, Any]) -> AsyncIterator[Container]:
        """A fresh container for this row, which is removed after the block.

        Raises ContainerFailed if it cannot start. So does leaving the block if it has failed meanwhile, in place of
        whatever came of that.
        """
        settings = settings_for(self._spec, row, self._field)
        address = str(self._folder / str(next(self._numbers)))
        async with contextlib.AsyncExitStack() as stack:
            with (stats_to.get() or Stats()).phase("container"):
                await stack.enter_async_context(self._places)
                image = settings.image or await self._runtime.build(*settings.build)
                running: RunningContainer = await stack.enter_async_context(
                    self._runtime.start(settings.request(image))
                )
                shell = Shell(running, settings.workdir, settings.env)
                server = _CommandServer(shell, settings.keep_processes)
                stack.push_async_callback(server.close)
                await _prepare(shell, settings)
            listener = await asyncio.start_unix_server(server.serve, address)
            stack.callback(Path(address).unlink, missing_ok=True)
            stack.callback(listener.close)
            try:
                yield Container(address, settings.agent_seconds)
            except Exception:
                if server.failure:
                    raise server.failure from None
                raise
            if server.failure:
                raise server.failure
            await running.check()

    async def aclose(self) -> None:
        await self._runtime.close()
        await asyncio.to_thread(self._watchdog.close)


def _runtime() -> "LocalRuntime | PodRuntime":
    if os.environ.get(SERVICE_ENV):
        from rljob.containers.pods import PodRuntime  # aiohttp is slow to import

        return PodRuntime()
    return LocalRuntime()


async def _prepare(shell: Shell, settings: ContainerSettings) -> None:
    """Makes the folders that commands expect, copies a task's own files in, and starts its entrypoint."""
    try:
        if folders := [folder for folder in (settings.workdir, *settings.log_folders) if folder]:
            made = await shell.run(Command(f"mkdir -p {shlex.join(folders)}", cwd="/"))
            made.checked(f"make the workdir {settings.workdir}" if settings.workdir else "make the folders of logs")
        if settings.files:
            archive = await asyncio.to_thread(archive_of, settings.files)
            unpacked = await shell.run(Command(unpacking("."), archive, timeout_seconds=600))
            unpacked.checked("copy the task's files")
        if settings.entrypoint:
            starting = _START_ENTRYPOINT.format(shlex.join(settings.entrypoint))
            started = await shell.run(Command(starting, timeout_seconds=settings.spec.start_timeout_seconds))
            started.checked("start the task's ENTRYPOINT, which must go on to run its arguments")
    except OSError as error:
        raise ContainerFailed(error, is_lasting=True) from None
