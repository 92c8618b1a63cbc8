"""Calls one function in other processes, with time-outs that really stop it.

A sync function gets a process for each call in flight. Only as many compute at once as there are cores, but a call
that is seen to be waiting gives up its core. An async function gets one process for all its calls.
"""

import asyncio
import contextlib
import itertools
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

import psutil

from rljob import usercode
from rljob.errors import UserError
from rljob.processes import child
from rljob.processes.lifetime import kill_group
from rljob.stats.summary import Stats

T = TypeVar("T")

_IMPORT_SECONDS = 300
_STDERR = 2  # where users' prints go, since they are not data
_MOST_PROCESSES = 256
_MOST_ASYNC_CALLS = 1024
_CANCEL_SECONDS = 2  # an async call that takes longer to stop is blocking its process
_START = "import sys; sys.path[:] = sys.argv[2:]; from rljob.processes.child import main; main(int(sys.argv[1]))"

stats_to: ContextVar[Stats | None] = ContextVar("stats_to", default=None)
"""Takes what the functions that this task calls record with `rljob.stats`, also in calls that raise an error."""


class CallFailed(Exception):
    """The function raised an error, took too long or lost its process."""


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run` on a thread of its own, since the caller may have an event loop."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, work).result()


async def all_or_none(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, but at the first error, which is raised as it is, the others are cancelled and awaited."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            if not task.cancelling():  # a second cancellation would interrupt its clean-up
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


def cores() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Process:
    """One fork of the template. It is `shared` if it serves many calls of an async function at once."""

    def __init__(self, pid: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, shared: bool) -> None:
        self.pid = pid
        self.alive = True
        self._writer = writer
        self._shared = shared
        self._ids = itertools.count()
        self._replies: dict[int, asyncio.Future[tuple[str | None, Any, Stats]]] = {}
        self._listener = asyncio.create_task(self._listen(reader))

    async def call(self, *arguments: Any, timeout: float) -> Any:
        if not self.alive:
            raise CallFailed("its process died")
        call = next(self._ids)
        self._writer.write(child.framed((call, arguments)))
        reply = asyncio.get_running_loop().create_future()
        self._replies[call] = reply
        try:
            await asyncio.wait([reply], timeout=timeout)
        finally:
            abandoned = not reply.done()
            if abandoned:
                self._stop(call)
        if abandoned:
            raise CallFailed(f"it timed out after {timeout:g} s")
        error, result, recorded = reply.result()
        stats = stats_to.get()
        if stats:
            stats.merge(recorded)
        if error == child.OUT_OF_MEMORY:
            self.kill()
        if error:
            raise CallFailed(error)
        return result

    def kill(self) -> None:
        if self.alive:
            self.alive = False
            kill_group(self.pid)
            self._writer.transport.abort()

    def _stop(self, call: int) -> None:
        if self._shared and self.alive:
            self._writer.write(child.framed((call, None)))
            asyncio.get_running_loop().call_later(_CANCEL_SECONDS, self._kill_if_running, call)
        else:
            self.kill()

    def _kill_if_running(self, call: int) -> None:
        if call in self._replies:
            self.kill()

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    call, error, result, recorded = await child.receive(reader)
                    self._replies.pop(call).set_result((error, result, recorded))
        finally:
            self.kill()
            while self._replies:
                self._replies.popitem()[1].set_result(("its process died", None, Stats()))


class Pool:
    """The processes of one function: a template that imports it once, and as many forks of that as calls need."""

    def __init__(
        self,
        factory: Callable[..., Any],
        arguments: tuple,
        concurrency: int | None = None,
        memory_bytes: int = 2**31,
        output: int = _STDERR,
        ends_descendants: bool = False,
    ) -> None:
        """`factory(*arguments)` makes the function, in the template process, which starts at once.

        All that the processes print goes to the descriptor `output`. A killed process takes its process group with it.
        With `ends_descendants` it takes all that it started, and so does the end of a sync function's call.
        """
        self._setup = child.Setup(list(usercode.folders), factory, arguments, memory_bytes, ends_descendants)
        self._output = output
        self._concurrency = concurrency
        self._places: asyncio.Semaphore | None = None  # once we know whether the function is async
        self._shared = False
        self._cores = asyncio.Semaphore(cores())
        self._starting = asyncio.Lock()
        self._idle: list[Process] = []
        self._start_template()

    async def call(self, *arguments: Any, timeout: float) -> Any:
        """Calls the function. The time-out starts when the function does."""
        async with await self._limit():
            if self._shared:
                async with self._borrowed() as process:
                    return await process.call(*arguments, timeout=timeout)
            async with contextlib.AsyncExitStack() as core:
                await core.enter_async_context(self._cores)
                async with self._borrowed() as process:
                    watcher = asyncio.create_task(_give_up_when_waiting(process, core))
                    try:
                        return await process.call(*arguments, timeout=timeout)
                    finally:
                        watcher.cancel()

    @contextlib.asynccontextmanager
    async def process(self) -> AsyncIterator[Process]:
        """One process for several calls that share state."""
        async with await self._limit(), self._borrowed() as process:
            yield process

    @contextlib.asynccontextmanager
    async def _borrowed(self) -> AsyncIterator[Process]:
        async with self._starting:
            self._idle = [process for process in self._idle if process.alive]
            if not self._idle:
                self._idle.append(await self._fork())
            process = self._idle[-1] if self._shared else self._idle.pop()
        try:
            yield process
        finally:
            if not self._shared:
                self._idle.append(process)

    async def close(self) -> None:
        for process in self._idle:
            process.kill()
        self._control.close()  # at which the template kills its forks, and exits
        if not self._ready:
            kill_group(self._template.pid)
        await asyncio.to_thread(self._template.wait)

    def _start_template(self) -> None:
        self._control, self._template = _new_template(self._setup, self._output)
        self._control.setblocking(False)
        self._ready = False

    async def _limit(self) -> asyncio.Semaphore:
        """The bound on calls in flight, which is known only once the first fork has started."""
        while not self._places:
            async with self._starting:
                if not self._places:
                    self._idle.append(await self._fork())
                    most = _MOST_ASYNC_CALLS if self._shared else _MOST_PROCESSES
                    self._places = asyncio.Semaphore(self._concurrency or most)
        return self._places

    async def _fork(self) -> Process:
        if self._control.fileno() < 0:
            raise CallFailed("its processes were closed")
        if self._template.poll() is not None:
            self._control.close()
            self._start_template()
        try:
            if not self._ready:
                await self._await_template()
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(self._control, [b"f"], [theirs.fileno()])
            reader, writer = await asyncio.open_connection(sock=ours)
            try:
                return Process(await child.receive(reader), reader, writer, self._shared)
            except BaseException:
                writer.close()
                raise
        except (EOFError, OSError) as error:
            raise CallFailed(f"its process did not start ({usercode.describe(error)})") from None

    async def _await_template(self) -> None:
        try:
            async with asyncio.timeout(_IMPORT_SECONDS):
                greeting = await asyncio.get_running_loop().sock_recv(self._control, 65536)
        except TimeoutError:
            kill_group(self._template.pid)
            await asyncio.to_thread(self._template.wait)
            raise CallFailed(_slow_import()) from None
        error, self._shared = pickle.loads(greeting)
        if error:
            raise CallFailed(error)
        self._ready = True


def check_import(reference: str, field: str) -> None:
    """Raises UserError if the import blocks. It is tried in another process, since here nothing could stop it."""
    if reference.partition(":")[0] in sys.modules:
        return
    control, template = _new_template(child.Setup(usercode.folders, usercode.load, (reference, field)), _STDERR)
    try:
        control.settimeout(_IMPORT_SECONDS)
        with contextlib.suppress(ConnectionError):
            control.recv(1)  # any other fault shows when the caller imports it
    except TimeoutError:
        raise UserError(f"{field} is {reference!r}, but {_slow_import()}") from None
    finally:
        kill_group(template.pid)
        template.wait()
        control.close()


def _slow_import() -> str:
    return f"importing its module took over {_IMPORT_SECONDS:g} s. Move what waits or serves into a function."


def _new_template(setup: child.Setup, output: int) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    control, theirs = socket.socketpair()
    with theirs:
        template = subprocess.Popen(
            [sys.executable, "-u", "-c", _START, str(theirs.fileno()), *sys.path],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is for the driver to handle
        )
    control.sendall(pickle.dumps(setup))
    return control, template


async def _give_up_when_waiting(process: Process, core: contextlib.AsyncExitStack) -> None:
    """Releases a call's core once its process is seen to sleep."""
    pause = 0.003
    await asyncio.sleep(pause)
    with contextlib.suppress(psutil.Error):
        while psutil.Process(process.pid).status() == psutil.STATUS_RUNNING:
            pause = min(2 * pause, 0.25)
            await asyncio.sleep(pause)
    await core.aclose()
