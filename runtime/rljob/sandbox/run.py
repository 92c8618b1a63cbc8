"""Runs one program in a fresh interpreter, within limits, and collects what it wrote.

`Sandbox` chooses where: in the pod's sidecar, under bubblewrap, or, if the job says so, unconfined.
"""

import asyncio
import contextlib
import functools
import json
import marshal
import os
import secrets
import shutil
import signal
import socket
import sys
import sysconfig
import tempfile
from collections.abc import Awaitable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from types import CodeType
from typing import IO, Any, Literal

from rljob.errors import UserError
from rljob.processes.lifetime import kill_group
from rljob.processes.pool import cores, run_to_end
from rljob.sandbox.inside import FILE_BYTES
from rljob_api.driver import MANAGED_ENV

PYTHON = os.path.realpath(sys.executable)
PACKAGES = sorted({sysconfig.get_path("purelib"), sysconfig.get_path("platlib")})

_WAITING_FACTOR = 3  # time on the clock, against CPU time: a busy machine must not fail a right program
_START_SECONDS = 60
_ERROR_BYTES = 64 * 2**20  # of which only both ends are kept
_KEPT_ERROR_BYTES = 2**14
_TOO_SLOW = (signal.SIGPROF, signal.SIGXCPU)
_ENVIRONMENT = {
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",  # each arena would take 64 MiB of the address space
    "LD_LIBRARY_PATH": f"{sys.base_prefix}/lib",
}
# The interpreter sees none of our files. This takes our modules from the order, each after those that it imports.
_BOOTSTRAP = """
import marshal, sys
with open(int(sys.argv.pop()), "rb") as file:
    order = marshal.loads(file.read())
for name, code in order.pop("modules"):
    module = sys.modules[name] = type(sys)(name)
    exec(code, vars(module))
module.main(order)
"""
_CHECKING_MODULES = ("sandbox.values", "sandbox.remote", "sandbox.link", "sandbox.checker")

SIDECAR_ENV = "RLJOB_SANDBOX"

_CONNECT_PAUSES = (0.1, 0.5, 1, 2, 4, 8, 15)  # enough for the kubelet to restart the sidecar
_MOST_CONNECTIONS = 64
_SYSTEM = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/zoneinfo", "/etc/ld.so.cache")


class SandboxFailed(Exception):
    """The sandbox could not run the program, which says nothing about the program."""


@dataclass(frozen=True)
class Program:
    """Python to run: by itself, under `checks`, or for one `call`."""

    source: str
    checks: str = ""  # a test, which runs in another process, uses the program's names, and must reach its end
    subjects: Sequence[str] = ()  # names of builtins and libraries that the checks take from the program instead
    takes_changes: bool = True  # whether the checks see what the program does to its arguments
    call: str | None = None  # a function, or "" for the only one: `stdin` is `arguments_text`, and the output JSON
    stdin: str = ""
    seconds: float = 5  # of CPU time
    output_bytes: int = 2**20
    show_last: bool = False  # as an interpreter: prints the value of a last expression, with no contest conventions


@dataclass(frozen=True)
class Result:
    """What a program printed, and why it failed if it did."""

    output: str
    error: str | None  # in words for the model


def arguments_text(arguments: list[Any]) -> str:
    """The `stdin` of a call."""
    return marshal.dumps(arguments).hex()


async def run_in_folder(program: Program, filtered: bool) -> Result:
    """Runs a program here, in a temporary folder. If `filtered`, it gives up its rights first."""
    with tempfile.TemporaryDirectory(prefix="rljob-program-", ignore_cleanup_errors=True) as folder:
        return await _run(program, [], folder, filtered)


async def _run(program: Program, wrapper: list[str], folder: str, filtered: bool) -> Result:
    """`wrapper` is a command that the interpreter is run under, and `folder` where it starts."""
    mark = secrets.token_hex(16)
    with contextlib.ExitStack() as files:
        stdin = files.enter_context(_file_with(program.stdin.encode(errors="replace")))
        test = {"checks": program.checks, "subjects": list(program.subjects), "takes_changes": program.takes_changes}
        test_file = files.enter_context(_file_with(marshal.dumps(test))).fileno() if program.checks else None
        checking = _CHECKING_MODULES if program.checks else ()
        modules = ["processes.lifetime", "sandbox.conventions", *checking, "sandbox.inside"]
        order = {  # what the program's process may know, which leaves out the checks
            "modules": [_compiled(name) for name in modules],
            "packages": PACKAGES,
            "source": program.source,
            "call": program.call,
            "show_last": program.show_last,
            "seconds": program.seconds,
            "filtered": filtered,
            "mark": mark.encode(),
            "test_file": test_file,
        }
        order_file = files.enter_context(_file_with(marshal.dumps(order))).fileno()
        process = await _started(
            asyncio.create_subprocess_exec(
                *wrapper,
                *(PYTHON, "-SPBu", "-c", _BOOTSTRAP, str(order_file)),
                stdin=stdin,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                pass_fds=[order_file] if test_file is None else [order_file, test_file],
                env=_ENVIRONMENT | ({} if wrapper else {"HOME": folder, "TMPDIR": folder}),
                cwd=folder,
                start_new_session=True,
            )
        )
    return await _result_of(process, program, mark)


async def _started(starting: Awaitable[asyncio.subprocess.Process]) -> asyncio.subprocess.Process:
    """If it is cancelled half-way, asyncio kills only the wrapper, and waits for the program to close its pipes."""
    task = asyncio.ensure_future(starting)
    try:
        return await asyncio.shield(task)
    except OSError as error:
        raise SandboxFailed(f"the sandbox did not start: {error}") from None
    except asyncio.CancelledError:
        with contextlib.suppress(OSError):
            kill_group((await task).pid)
        raise


async def _result_of(process: asyncio.subprocess.Process, program: Program, mark: str) -> Result:
    """Collects what it writes, within the program's limits. The process is gone when this ends, however it ends."""
    started = asyncio.Event()  # its mark is the first that it writes
    too_much = asyncio.Event()

    async def read(stream: asyncio.StreamReader | None, limit: int, at_each_end: int) -> bytes:
        kept = bytearray()
        while stream and (block := await stream.read(65536)):
            started.set()
            kept += block
            del kept[at_each_end:-at_each_end]
            limit -= len(block)
            if limit < 0:
                too_much.set()
                kill_group(process.pid)
        started.set()
        return bytes(kept)

    readers: asyncio.Future[Any] = asyncio.gather(
        read(process.stdout, program.output_bytes, program.output_bytes),
        read(process.stderr, _ERROR_BYTES, _KEPT_ERROR_BYTES),
    )
    exited: asyncio.Future[Any] = asyncio.ensure_future(process.wait())
    try:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(started.wait(), _START_SECONDS)
            await asyncio.wait([exited], timeout=_WAITING_FACTOR * program.seconds + 0.5)
    finally:
        late = process.returncode is None
        kill_group(process.pid)
        await asyncio.wait([exited, readers], timeout=5)
        if exited.done():
            await _reap(process.pid)
    if not readers.done():
        readers.cancel()
        raise SandboxFailed("the program started a process that outlived it")
    output, errors = readers.result()
    before, confined, after = errors.decode(errors="replace").partition(mark)
    if not confined:
        raise SandboxFailed(f"the sandbox did not start: {before.strip().rpartition(chr(10))[2] or 'no time left'}")
    status = process.returncode or 0
    error = None
    if too_much.is_set():
        error = "The program was stopped: it wrote too much output."
    elif late or -status in _TOO_SLOW or status - 128 in _TOO_SLOW:
        error = f"The program was stopped: it ran for more than {program.seconds:g} seconds."
    elif status:
        error = after.strip()[-2000:] or f"The program ended early, with status {status}."
    return Result(output[: program.output_bytes].decode(errors="replace"), error)


async def _reap(group: int) -> None:
    """A program outlives its killed test for a moment. It falls to us if we are a container's first process."""
    with contextlib.suppress(ChildProcessError):
        while True:
            if not os.waitpid(-group, os.WNOHANG)[0]:
                await asyncio.sleep(0.005)


@contextlib.contextmanager
def _file_with(content: bytes) -> Iterator[IO[bytes]]:
    """In memory where possible, since another program may have filled /tmp."""
    with open(os.memfd_create("program"), "w+b") if sys.platform == "linux" else tempfile.TemporaryFile() as file:
        file.write(content)
        file.seek(0)
        yield file


@functools.cache
def _compiled(module: str) -> tuple[str, CodeType]:
    path = Path(__file__).parents[1].joinpath(*module.split(".")).with_suffix(".py")
    return f"rljob.{module}", compile(path.read_text(), path.name, "exec", optimize=2)


def sidecar_address(name: str) -> str:
    """An abstract socket, which the containers of a pod share without a volume."""
    return f"\0rljob-sandbox-{name}"


class Sandbox:
    """Runs programs in the best confinement that this process has, a limited number at a time."""

    def __init__(self, mode: Literal["auto", "none"]) -> None:
        self.mode = mode
        self._confined = mode != "none"
        self._sidecar = os.environ.get(SIDECAR_ENV) if self._confined else None
        self._places = asyncio.Semaphore(_MOST_CONNECTIONS if self._sidecar else cores())

    def check(self) -> None:
        """Refuses the job unless code can be confined here. On a cluster only the producers' pods have the sidecar."""
        if os.environ.get(MANAGED_ENV):
            return
        try:
            run_to_end(self.run(Program("pass")))
        except SandboxFailed as error:
            raise UserError(
                f"The job runs code that the model writes, but {error}. Install bubblewrap and libseccomp, and allow "
                "user namespaces. Or set `sandbox: none`, which gives that code your files and network."
            ) from None

    async def run(self, program: Program) -> Result:
        """Runs a program. Raises SandboxFailed only for what is not the program's doing."""
        async with self._places:
            if self._sidecar:
                return await _ask_sidecar(self._sidecar, program)
            if self._confined:
                return await _run(program, _bubblewrap(), "/", filtered=True)
            return await run_in_folder(program, filtered=False)


def _bubblewrap() -> list[str]:
    """A view of the machine with Python, its libraries and an empty /tmp."""
    if not (program := shutil.which("bwrap")):
        raise SandboxFailed("the sandbox's program, bwrap, is not installed")
    command = [program, "--unshare-all", "--die-with-parent", "--cap-drop", "ALL", "--dev", "/dev"]
    command += ["--size", str(FILE_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp", "--setenv", "HOME", "/tmp"]
    for path in dict.fromkeys([*_SYSTEM, f"{os.path.realpath(sys.base_prefix)}/lib", PYTHON, *PACKAGES]):
        command += ["--ro-bind-try", path, path]
    return [*command, "--remount-ro", "/dev", "--remount-ro", "/"]


async def _ask_sidecar(name: str, program: Program) -> Result:
    reader, writer = await _connect(name)
    try:
        writer.write(json.dumps(asdict(program)).encode() + b"\n")
        reply = json.loads(await reader.read())  # JSON and never a pickle, since the sidecar is not trusted
    except (OSError, ValueError):
        raise SandboxFailed("the sandbox sidecar ended while it ran the program") from None
    finally:
        writer.close()
    if "failure" in reply:
        raise SandboxFailed(reply["failure"])
    return Result(**reply)


async def _connect(name: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    for pause in _CONNECT_PAUSES:
        # Connected by hand, because uvloop, which Ray's actors use, cannot take an abstract address.
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        if not connection.connect_ex(sidecar_address(name)):
            return await asyncio.open_unix_connection(sock=connection)
        connection.close()
        await asyncio.sleep(pause)
    raise SandboxFailed("the sandbox sidecar does not answer; see the log of the container `sandbox`")
