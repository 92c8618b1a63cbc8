"""The sidecar: `python -m rljob.sandbox.server NAME MEMORY_BYTES`. A connection brings one program, as a JSON line."""

import asyncio
import contextlib
import ctypes
import json
import signal
import sys
import tempfile
from dataclasses import asdict
from typing import Any

from rljob.processes.pool import cores
from rljob.sandbox.run import MEMORY_BYTES, Program, SandboxFailed, run, sidecar_address

_LONGEST_REQUEST = 128 * 2**20
_PR_SET_DUMPABLE = 4


class Server:
    """Runs each connection's program, as many at a time as the sidecar's memory and cores allow."""

    def __init__(self, memory_bytes: int) -> None:
        self._places = asyncio.Semaphore(max(1, min(cores(), memory_bytes // MEMORY_BYTES)))

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            running = asyncio.create_task(self._reply(Program(**json.loads(await reader.readline()))))
            hung_up = asyncio.create_task(reader.read(1))
            await asyncio.wait([running, hung_up], return_when=asyncio.FIRST_COMPLETED)
            hung_up.cancel()
            if not running.cancel():
                writer.write(json.dumps(running.result()).encode())
                await writer.drain()

    async def _reply(self, program: Program) -> dict[str, Any]:
        async with self._places:
            try:
                with tempfile.TemporaryDirectory(prefix="rljob-program-", ignore_cleanup_errors=True) as folder:
                    return asdict(await run(program, folder=folder))
            except (SandboxFailed, OSError) as error:
                return {"failure": str(error)}


async def main(name: str, memory_bytes: int) -> None:
    # Programs run as our user. This closes our memory and descriptors in /proc to them.
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0)
    stopped = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.set)
    await asyncio.start_unix_server(Server(memory_bytes).serve, sidecar_address(name), limit=_LONGEST_REQUEST)
    await stopped.wait()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2])))
