"""Chooses where a program runs: in the pod's sidecar, under bubblewrap, or, if the job says so, unconfined."""

import asyncio
import concurrent.futures
import json
import os
import shutil
import socket
import sys
import tempfile
from dataclasses import asdict
from typing import Literal

from rljob.errors import UserError
from rljob.processes.pool import cores
from rljob.sandbox.run import FILE_BYTES, PACKAGES, PYTHON, Program, Result, SandboxFailed, run
from rljob_api.driver import MANAGED_ENV

SIDECAR_ENV = "RLJOB_SANDBOX"

_CONNECT_PAUSES = (0.1, 0.5, 1, 2, 4, 8, 15)  # enough for the kubelet to restart the sidecar
_MOST_CONNECTIONS = 64
_SYSTEM = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/zoneinfo", "/etc/ld.so.cache")


def sidecar_address(name: str) -> str:
    """An abstract socket, which the containers of a pod share without a volume."""
    return f"\0rljob-sandbox-{name}"


class Sandbox:
    """Runs programs in the best confinement that this process has, a limited number at a time."""

    def __init__(self, mode: Literal["auto", "none"]) -> None:
        self._confined = mode != "none"
        self._sidecar = os.environ.get(SIDECAR_ENV) if self._confined else None
        self._places = asyncio.Semaphore(_MOST_CONNECTIONS if self._sidecar else cores())

    def check(self) -> None:
        """Refuses the job unless code can be confined here. On a cluster only the producers' pods have the sidecar."""
        if os.environ.get(MANAGED_ENV):
            return
        try:
            with concurrent.futures.ThreadPoolExecutor(1) as thread:  # the caller may have an event loop
                thread.submit(asyncio.run, self.run(Program("pass"))).result()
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
                return await run(program, _bubblewrap())
            with tempfile.TemporaryDirectory(prefix="rljob-program-", ignore_cleanup_errors=True) as folder:
                return await run(program, folder=folder, filtered=False)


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
