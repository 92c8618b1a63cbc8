"""The sidecar: `python -m rljob.sandbox.server NAME MEMORY_BYTES`. A connection brings one program, as a JSON line."""

import asyncio
import contextlib
import json
import signal
import sys
from dataclasses import asdict
from functools import partial

from rljob.processes.pool import cores
from rljob.sandbox.inside import MEMORY_BYTES, hide_from_programs
from rljob.sandbox.run import Program, SandboxFailed, run_in_folder, sidecar_address

_LONGEST_REQUEST = 128 * 2**20


async def _serve(places: asyncio.Semaphore, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Runs a connection's program, and stops it if the client hangs up."""
    with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
        running = asyncio.create_task(_reply(places, Program(**json.loads(await reader.readline()))))
        hung_up = asyncio.create_task(reader.read(1))
        await asyncio.wait([running, hung_up], return_when=asyncio.FIRST_COMPLETED)
        hung_up.cancel()
        if not running.cancel():
            writer.write(json.dumps(running.result()).encode())
            await writer.drain()


async def _reply(places: asyncio.Semaphore, program: Program) -> dict[str, str | None]:
    async with places:
        try:
            return asdict(await run_in_folder(program, filtered=True))
        except (SandboxFailed, OSError) as error:
            return {"failure": str(error)}


async def main(name: str, memory_bytes: int) -> None:
    hide_from_programs()
    places = asyncio.Semaphore(max(1, min(cores(), memory_bytes // MEMORY_BYTES)))
    stopped = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.set)
    await asyncio.start_unix_server(partial(_serve, places), sidecar_address(name), limit=_LONGEST_REQUEST)
    await stopped.wait()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2])))
