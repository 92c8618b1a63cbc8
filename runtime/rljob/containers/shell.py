"""Runs commands through the one thing that every kind of container offers: a shell, with its three streams.

A command's output stands between marks. The first gives its process group, by which it is killed. The last gives its
exit code, and ends the call even though a background process holds the streams open.
"""

import asyncio
import secrets
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from typing import Any, Protocol

from rljob.containers.handle import (
    KEPT_OUTPUT_BYTES,
    MAX_TRANSFER_BYTES,
    Command,
    ContainerFailed,
    ExecResult,
    quoted_path,
)

STDOUT = 1
STDERR = 2
CHUNK_BYTES = 2**16
TIMED_OUT = 124  # as from `timeout`
KILLED = 137

_ANSWER_SECONDS = 120  # for a shell to start, which does not count as its command's time

Receiver = Callable[[int, bytes], Awaitable[None]]  # takes the number of a stream, and what came on it


class RunningContainer(Protocol):
    """A container as its runtime offers it. Both methods raise ContainerFailed."""

    async def shell(self, feed: AsyncIterator[bytes], receive: Receiver) -> int:
        """Runs `SHELL` with this input until its streams close, and returns its exit code."""

    async def check(self) -> None:
        """Returns if the container still runs."""


def first_line(script: str) -> bytes:
    """A script as the line that `SHELL` reads. Its own line breaks must all be inside single quotes."""
    return script.replace("\n", "'\"$NEWLINE\"'").encode(errors="replace") + b"\n"


class _Stream:
    """One stream of a command: its start and its end, up to the closing mark."""

    def __init__(self, mark: bytes, kept_bytes: int) -> None:
        self.size = 0
        self.closing: bytes | None = None  # the rest of the mark's line
        self._mark = mark
        self._half = kept_bytes // 2
        self._start = bytearray()
        self._end = bytearray()
        self._unsure = b""  # may be the beginning of the mark

    def add(self, data: bytes) -> None:
        if self.closing is not None:
            return
        output, found, rest = (self._unsure + data).partition(self._mark)
        if not found:
            output, self._unsure = output[: -len(self._mark)], output[-len(self._mark) :]
        elif b"\n" in rest:
            self.closing, self._unsure = rest.partition(b"\n")[0], b""
        else:
            self._unsure = found + rest
        self._keep(output)

    def content(self) -> bytes:
        self._keep(self._unsure)
        self._unsure = b""
        missing = self.size - len(self._start) - len(self._end)
        gap = f"\n[{missing} bytes are left out.]\n".encode() if missing else b""
        return bytes(self._start + gap + self._end)

    def _keep(self, output: bytes) -> None:
        self.size += len(output)
        room = self._half - len(self._start)
        self._start += output[:room]
        self._end += output[room:]
        del self._end[: -self._half]


class _Flooded(Exception):
    """A command has written more than anyone would read."""


class _Call:
    """One command in its shell."""

    def __init__(self, command: Command) -> None:
        self.group: int | None = None  # of its processes
        self.started = asyncio.get_running_loop().create_future()
        self.finished = asyncio.get_running_loop().create_future()
        self._command = command
        self._mark = secrets.token_hex(16)
        self._opening = b""
        self._received = 0
        self.stdout = _Stream(self._mark.encode(), command.kept_bytes)
        self.stderr = _Stream(self._mark.encode(), command.kept_bytes)

    async def feed(self) -> AsyncIterator[bytes]:
        command = self._command
        steps = [f"cd {quoted_path(command.cwd)}"] if command.cwd else []
        steps += [f"export {name}={shlex.quote(value)}" for name, value in command.env.items()]
        steps.append(f'exec "$(command -v bash || echo sh)" -c -- {shlex.quote(command.text)}')
        marked = f"({' && '.join(steps)}); echo {self._mark}$?; echo {self._mark} >&2"
        # A runtime closes the streams when the shell ends. With a `cat` on each, that waits for background processes.
        yield first_line(f"echo $$; {{ {{ {marked}; }} 2>&1 >&3 3>&- | cat >&2 3>&-; }} 3>&1 | cat")
        for start in range(0, len(command.stdin), CHUNK_BYTES):
            yield command.stdin[start : start + CHUNK_BYTES]

    async def receive(self, stream: int, data: bytes) -> None:
        if stream == STDOUT and self.group is None:
            self._opening += data
            pid, found, data = self._opening.partition(b"\n")
            if not found:
                return
            if not pid.isdigit():  # Docker writes its own errors here
                raise ContainerFailed(f"the container's shell did not start: {pid[:300].decode(errors='replace')}")
            self.group = int(pid)
            self.started.set_result(None)
        (self.stdout if stream == STDOUT else self.stderr).add(data)
        self._received += len(data)
        if self.stdout.closing is not None and self.stderr.closing is not None and not self.finished.done():
            self.finished.set_result(None)
        if self._received > MAX_TRANSFER_BYTES + 2 * len(self._mark) + 8:
            raise _Flooded

    def result(self, exit_code: int, stopped: str | None = None) -> ExecResult:
        return ExecResult(exit_code, self.stdout.content(), self.stderr.content(), stopped)


class Shell:
    """Runs commands in one container."""

    def __init__(self, container: RunningContainer, workdir: str | None, env: Mapping[str, str]) -> None:
        self.container = container
        self._workdir = workdir
        self._env = env
        self._streams: set[asyncio.Task[int]] = set()

    async def run(self, command: Command) -> ExecResult:
        """Runs a command, and kills it at its time-out or when this is cancelled. Raises ContainerFailed."""
        cwd = command.cwd
        if self._workdir and not (cwd or "").startswith("/"):
            cwd = f"{self._workdir}/{cwd or ''}"
        call = _Call(command._replace(cwd=cwd, env={**self._env, **command.env}))
        stream = self.keep(self.container.shell(call.feed(), call.receive))
        try:
            await _either(call.started, stream, _ANSWER_SECONDS)
            if call.group is not None:
                await _either(call.finished, stream, command.timeout_seconds)
        except asyncio.CancelledError:
            await _either(call.started, stream, _ANSWER_SECONDS)
            await self._kill(call, stream)
            raise
        if call.finished.done():
            code = call.stdout.closing or b""
            return call.result(int(code) if code.isdigit() else KILLED)
        if stream.done() and not isinstance(stream.exception(), _Flooded):
            return await self._without_last_mark(call, stream.result())
        if call.group is None:
            raise ContainerFailed(f"the container's shell did not start within {_ANSWER_SECONDS} s")
        is_flooded = stream.done()
        await self._kill(call, stream)
        if is_flooded:
            return call.result(KILLED, f"its output passed the limit of {MAX_TRANSFER_BYTES >> 20} MiB")
        return call.result(TIMED_OUT, f"it timed out after {command.timeout_seconds:g} s")

    async def script(self, text: str) -> tuple[int, str]:
        """Runs a short script of our own in a bare shell, and returns its exit code and the start of its output."""
        output = bytearray()

        async def feed() -> AsyncIterator[bytes]:
            yield first_line(text)

        async def receive(stream: int, data: bytes) -> None:
            if stream == STDOUT and len(output) < KEPT_OUTPUT_BYTES:
                output.extend(data)

        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                exit_code = await self.container.shell(feed(), receive)
        except TimeoutError:
            raise ContainerFailed(f"the container did not answer within {_ANSWER_SECONDS} s") from None
        return exit_code, output.decode(errors="replace")

    def keep(self, stream: Coroutine[Any, Any, int]) -> asyncio.Task[int]:
        """Reads a shell's streams until they close or the episode ends. A background process dies of a closed one."""
        task = asyncio.create_task(stream)
        self._streams.add(task)
        task.add_done_callback(self._forget)
        return task

    async def close(self) -> None:
        for stream in self._streams:
            stream.cancel()
        await asyncio.gather(*self._streams, return_exceptions=True)

    def _forget(self, stream: asyncio.Task[int]) -> None:
        self._streams.discard(stream)
        if not stream.cancelled():
            stream.exception()  # after the last mark, it is of no concern

    async def _without_last_mark(self, call: _Call, exit_code: int) -> ExecResult:
        """The result of a command that has killed its own shell. Any other cause is a failure."""
        await self.container.check()
        # A runtime learns of a container's end some time after its commands do, so the container itself is asked too.
        if call.group is None or exit_code <= 128 or await self.script("echo up") != (0, "up\n"):
            said = call.stderr.content().decode(errors="replace").strip()[-300:]
            raise ContainerFailed(f"the container's shell ended with exit code {exit_code}: {said}".removesuffix(": "))
        return call.result(exit_code)

    async def _kill(self, call: _Call, stream: asyncio.Task[int]) -> None:
        try:
            if call.group is not None and not call.finished.done():
                await self.script(f"kill -9 -{call.group}")  # a runtime gives each shell a session of its own
        finally:
            stream.cancel()


async def _either(event: asyncio.Future[None], stream: asyncio.Task[int], seconds: float | None) -> None:
    both: list[asyncio.Future[Any]] = [event, stream]
    await asyncio.wait(both, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
