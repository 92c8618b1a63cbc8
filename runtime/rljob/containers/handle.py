"""`rljob.Container`, by which any process of a producer reaches an episode's container.

It only names a Unix socket of the producer, which runs the commands and so sees every failure. This file also runs as
a script, for programs that do not have rljob. So it imports nothing of ours, and slow modules only on use.
"""

import contextlib
import io
import os
import pickle
import posixpath
import shlex
import socket
import sys
from collections.abc import Mapping
from typing import NamedTuple

MAX_COMMAND_BYTES = 100_000  # Linux takes 128 KiB in one argument
MAX_TRANSFER_BYTES = 64 * 2**20
KEPT_OUTPUT_BYTES = 2**20
EXEC_ENV = "RLJOB_EXEC"


class ContainerFailed(Exception):
    """A container could not be started or reached. The episode fails even if this is caught."""

    def __init__(self, message: object, is_lasting: bool = False) -> None:
        super().__init__(message)
        self.is_lasting = is_lasting  # whether another try would fail in the same way


class Command(NamedTuple):
    """A shell command, and how to run it."""

    text: str
    stdin: bytes = b""
    env: Mapping[str, str] = {}
    cwd: str | None = None
    timeout_seconds: float | None = 60
    forward_port: int | None = None
    kept_bytes: int = KEPT_OUTPUT_BYTES  # of each stream: its start and its end


class ExecResult(NamedTuple):
    """How a command ended, and what it wrote."""

    exit_code: int
    stdout_bytes: bytes
    stderr_bytes: bytes
    stopped: str | None = None  # why it was killed, if it was: for its time or for its output

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    def checked(self, action: str) -> "ExecResult":
        """Itself, if the command succeeded. Raises OSError otherwise."""
        if self.exit_code:
            cause = self.stopped or self.stderr.strip()[-500:] or f"exit code {self.exit_code}"
            raise OSError(f"cannot {action}: {cause}")
        return self


class Container:
    """An episode's container. It may be pickled, and serves until the episode is scored."""

    def __init__(self, address: str, agent_seconds: float | None = None) -> None:
        self._address = address
        self.agent_seconds = agent_seconds  # the time that its task allows the agent

    @property
    def env(self) -> dict[str, str]:
        """The variables by which a command outside reaches it: `$RLJOB_EXEC [-i] WORD...`."""
        return {EXEC_ENV: os.path.join(os.path.dirname(self._address), "exec"), "RLJOB_CONTAINER": self._address}

    def exec(
        self,
        command: str,
        *,
        stdin: str | bytes = b"",
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        timeout_seconds: float | None = 60,
    ) -> ExecResult:
        """Runs a shell command, in bash if the image has it. A command that fails is no error: see `exit_code`."""
        return self._run(Command(command, _as_bytes(stdin), dict(env or {}), cwd, timeout_seconds))

    async def exec_async(
        self,
        command: str,
        *,
        stdin: str | bytes = b"",
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        timeout_seconds: float | None = 60,
        forward_port: int | None = None,
    ) -> ExecResult:
        """`exec` for async code. While it runs, `forward_port` of the container's loopback leads to the producer's."""
        request = _request(Command(command, _as_bytes(stdin), dict(env or {}), cwd, timeout_seconds, forward_port))
        return _result(await self._exchange(request))

    async def stop_commands(self) -> None:
        """Ends the agent's work: kills the commands under way, and background processes as `keepProcesses` says."""
        await self._exchange(bytes(8))

    def upload(self, source: str | os.PathLike[str] | bytes, path: str) -> None:
        """Copies a file, all that is in a folder, or these bytes, to `path`. Raises OSError."""
        quoted = quoted_path(path)
        if not isinstance(source, bytes) and os.path.isdir(source):
            command = Command(unpacking(path), _archive(source))
        else:
            mode = f" && chmod +x {quoted}" if not isinstance(source, bytes) and os.access(source, os.X_OK) else ""
            command = Command(writing(path) + mode, source if isinstance(source, bytes) else _content(source))
        self._run(command._replace(timeout_seconds=600)).checked(f"upload to {path}")

    def download(self, path: str) -> bytes:
        """A file's content. Raises OSError."""
        command = Command(f"cat {quoted_path(path)}", timeout_seconds=600, kept_bytes=MAX_TRANSFER_BYTES)
        return self._run(command).checked(f"download {path}").stdout_bytes

    async def _exchange(self, request: bytes) -> bytes:
        import asyncio

        try:
            reader, writer = await asyncio.open_unix_connection(self._address)
            with contextlib.closing(writer):  # which kills the command, if this is cancelled
                writer.write(request)
                return await reader.read()
        except OSError:
            raise ContainerFailed(_ENDED) from None

    def _run(self, command: Command) -> ExecResult:
        request = _request(command)
        with socket.socket(socket.AF_UNIX) as connection:
            try:
                connection.connect(self._address)
                connection.sendall(request)
                with connection.makefile("rb") as replies:
                    return _result(replies.read())
            except OSError:
                raise ContainerFailed(_ENDED) from None


_ENDED = "the container is gone, since its episode has ended"


def quoted_path(path: str) -> str:
    """A path as one word of a command, which no program takes for an option."""
    return shlex.quote(path if path.startswith("/") else f"./{path}")


def writing(path: str) -> str:
    """The command that writes its input to a file."""
    return f"mkdir -p {quoted_path(posixpath.dirname(path))} && cat >{quoted_path(path)}"


def unpacking(folder: str) -> str:
    """The command that unpacks its input, a tar archive, into a folder."""
    return f"mkdir -p {quoted_path(folder)} && tar -xof - -C {quoted_path(folder)}"


def _as_bytes(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="replace")


def _content(path: str | os.PathLike[str]) -> bytes:
    with open(path, "rb") as file:
        return file.read(MAX_TRANSFER_BYTES + 1)


def _archive(folder: str | os.PathLike[str]) -> bytes:
    import tarfile

    packed = io.BytesIO()

    def within_limit(member: tarfile.TarInfo) -> tarfile.TarInfo:
        if packed.tell() + member.size > MAX_TRANSFER_BYTES:
            raise ValueError(f"{folder} is over the limit of {MAX_TRANSFER_BYTES >> 20} MiB. Put it in the image")
        return member

    with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name in sorted(os.listdir(folder)):
            archive.add(os.path.join(folder, name), name, filter=within_limit)
    return packed.getvalue()


def _request(command: Command) -> bytes:
    """A command as it is sent: its length, and then its pickle. Raises ValueError if no shell could take it."""
    words = [command.text, command.cwd or "", *(f"{name}={value}" for name, value in command.env.items())]
    if any("\0" in word for word in words):
        raise ValueError("a command cannot hold a NUL character")
    if any(len(_as_bytes(word)) > MAX_COMMAND_BYTES for word in words):
        raise ValueError(f"a command is limited to {MAX_COMMAND_BYTES:,} bytes. Put the rest in a file")
    if len(command.stdin) > MAX_TRANSFER_BYTES:
        raise ValueError(f"a command's input, or an upload, is limited to {MAX_TRANSFER_BYTES >> 20} MiB")
    if odd := [name for name in command.env if not (name.isascii() and name.isidentifier())]:
        raise ValueError(f"{odd[0]!r} cannot be the name of a variable")
    pickled = pickle.dumps(tuple(command))
    return len(pickled).to_bytes(8) + pickled


def _result(reply: bytes) -> ExecResult:
    if not reply:
        raise ContainerFailed(_ENDED)
    failure, result = pickle.loads(reply)
    if failure:
        raise ContainerFailed(failure)
    return ExecResult(*result)


def _main(words: list[str]) -> int:
    """`$RLJOB_EXEC`. One word is a shell command, and several are a program and its arguments. `-i` passes input on."""
    has_input = words[:1] == ["-i"]
    words = words[has_input:]
    command = words[0] if len(words) == 1 else shlex.join(words)
    stdin = sys.stdin.buffer.read() if has_input else b""
    result = Container(os.environ["RLJOB_CONTAINER"]).exec(command, stdin=stdin, timeout_seconds=None)
    sys.stdout.buffer.write(result.stdout_bytes)
    sys.stderr.buffer.write(result.stderr_bytes)
    return result.exit_code


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
