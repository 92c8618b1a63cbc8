"""The far side of a pool: a template process that imports a function once, and the forks of it that serve calls.

The template reads pickles and sockets from its control socket. A fork answers each `(id, arguments)` with
`(id, error, result, stats)`, and takes `(id, None)` as the order to cancel.
"""

import asyncio
import contextlib
import gc
import inspect
import os
import pickle
import resource
import select
import signal
import socket
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from rljob import usercode
from rljob.processes.lifetime import adopt_orphans, children, die_with_parent, kill_children, kill_group
from rljob.stats.summary import Stats
from rljob.stats.tracker import collect

LENGTH = struct.Struct("!Q")
OUT_OF_MEMORY = "it ran out of memory"


class Setup(NamedTuple):
    """What a template is told first."""

    folders: list[str]  # of the user's modules
    factory: Callable[..., Any]
    arguments: tuple
    memory_bytes: int = 0
    ends_descendants: bool = False


def framed(message: Any) -> bytes:
    """A message as it is sent: its length, and then its pickle."""
    pickled = pickle.dumps(message)
    return LENGTH.pack(len(pickled)) + pickled


async def receive(reader: asyncio.StreamReader) -> Any:
    (length,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
    return pickle.loads(await reader.readexactly(length))


def main(descriptor: int) -> None:
    """The template: makes the function, and then forks for each socket that it is sent."""
    control = socket.socket(fileno=descriptor)
    control.set_inheritable(False)
    die_with_parent()  # nothing watches the control socket during the import
    try:
        setup: Setup = pickle.load(control.makefile("rb"))
        usercode.search(setup.folders)
        function = setup.factory(*setup.arguments)
    except Exception as error:
        control.sendall(pickle.dumps((usercode.describe(error), False)))
        return
    die_with_parent(0)  # it would also come when only the thread that started us ends
    control.sendall(pickle.dumps((None, inspect.iscoroutinefunction(function))))
    gc.freeze()  # or each fork's first collection would copy every page
    forks: set[int] = set()
    imported: set[int] = set()  # the processes that the import started, which all forks may use
    if setup.ends_descendants:
        imported = children()
        adopt_orphans()
    deaths, announce = os.pipe()
    os.set_blocking(announce, False)

    def wake(*_: Any) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(announce, b".")

    signal.signal(signal.SIGCHLD, wake)
    events = select.poll()  # the control socket has its number from the parent, which may be too high for `select`
    events.register(control, select.POLLIN)
    events.register(deaths, select.POLLIN)
    try:
        while True:
            if deaths in dict(events.poll()):
                os.read(deaths, 65536)
                if _reap(forks) and setup.ends_descendants:
                    kill_children(forks | imported)
            elif descriptors := socket.recv_fds(control, 1, 1)[1]:
                with socket.socket(fileno=descriptors[0]) as connection:
                    forks.add(_fork(function, connection, control, setup))
            else:
                break
    finally:
        for pid in forks:
            kill_group(pid)
        for pid in forks:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
        if setup.ends_descendants:
            kill_children()
        os._exit(0)  # without waiting for any thread that the user's module started


def _reap(forks: set[int]) -> bool:
    """Forgets the forks that have ended, and kills their process groups. Returns whether there were any."""
    before = len(forks)
    with contextlib.suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            if pid in forks:
                forks.remove(pid)
                kill_group(pid)
    return len(forks) < before


def _fork(function: Callable[..., Any], connection: socket.socket, control: socket.socket, setup: Setup) -> int:
    pid = os.fork()
    if pid:
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        return pid
    try:
        os.setpgid(0, 0)  # so that what it starts is killed with it
        die_with_parent()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        control.close()
        connection.set_inheritable(False)
        connection.setblocking(True)
        _limit_memory(setup.memory_bytes)
        if "numpy.random" in sys.modules:  # unlike `random`, it would repeat itself in every fork
            sys.modules["numpy.random"].seed()
        connection.sendall(framed(os.getpid()))
        if inspect.iscoroutinefunction(function):
            asyncio.run(_serve_many(function, connection))
        else:
            _serve_one_by_one(function, connection, setup.ends_descendants)
    finally:
        os._exit(0)


def _serve_one_by_one(function: Callable[..., Any], connection: socket.socket, ends_descendants: bool) -> None:
    if ends_descendants:
        adopt_orphans()
    requests = connection.makefile("rb")
    while True:
        (length,) = LENGTH.unpack(requests.read(LENGTH.size))
        call, arguments = pickle.loads(requests.read(length))
        stats = Stats()
        try:
            with collect(stats):
                result = function(*arguments)
            reply = framed((call, None, result, stats))
        except BaseException as error:
            reply = _failure(call, error, stats)
        if ends_descendants:
            kill_children()
        connection.sendall(reply)


async def _serve_many(function: Callable[..., Any], connection: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=connection)
    running: dict[int, asyncio.Task[None]] = {}

    async def serve(call: int, arguments: tuple) -> None:
        stats = Stats()
        try:
            with collect(stats):
                result = await function(*arguments)
            writer.write(framed((call, None, result, stats)))
        except BaseException as error:
            writer.write(_failure(call, error, stats))
        del running[call]

    while True:
        call, arguments = await receive(reader)
        if arguments is not None:
            running[call] = asyncio.create_task(serve(call, arguments))
        elif call in running:
            asyncio.get_running_loop().call_soon(running[call].cancel)  # once it has started, so that it replies


def _failure(call: int, error: BaseException, stats: Stats) -> bytes:
    return framed((call, OUT_OF_MEMORY if isinstance(error, MemoryError) else usercode.describe(error), None, stats))


def _limit_memory(memory_bytes: int) -> None:
    with contextlib.suppress(OSError, ValueError):  # Linux only, and never above a limit that is already set
        with open("/proc/self/statm") as sizes:
            limit = int(sizes.read().split()[5]) * resource.getpagesize() + memory_bytes
        resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # when the pod is short of memory, the kernel takes this process and not the engine
