"""Ends processes, and removes their files, when their parent dies. No exit handler runs after SIGKILL.

A child that we start ourselves asks the kernel, with `die_with_parent`. The kernel cannot reach a tree of processes
that a library starts, give them time, or remove files. For those there is the `Watchdog`.

This file also runs as a script and inside the sandbox. So it imports nothing of ours, and slow modules only on use.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Collection, Iterable, Iterator

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_MARK_PREFIX = "RLJOB_WATCHDOG_"
_POLL_SECONDS = 0.2


def die_with_parent(signal_number: int = signal.SIGKILL) -> None:
    """Has Linux signal this process when the thread that started it ends. It lasts over `exec`, and 0 cancels it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal_number)


def dying_with_parent(command: list[str]) -> list[str]:
    """A command that calls `die_with_parent` and then becomes this one, whose program is given by its path."""
    return [sys.executable, "-I", __file__, "exec", *command]


def kill_group(leader: int) -> None:
    """Kills a process group, if any of it is left."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def adopt_orphans() -> None:
    """Has Linux make this process the parent of any descendant whose own parent ends. A fork does not inherit it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def children() -> set[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:  # which spares a search through all processes
        return set()
    import psutil

    return {child.pid for child in psutil.Process().children()}


def kill_children(spared: Collection[int] = ()) -> None:
    """Kills and reaps this process's children. After `adopt_orphans` that is every descendant, in any session."""
    passed = set(spared)
    while sys.platform == "linux" and (found := children() - passed):
        for pid in found:
            try:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            except OSError:  # it is another user's, or gone
                passed.add(pid)


class Watchdog:
    """An outside process that kills the watched processes and removes the given paths when this process ends.

    A process is watched if it started with `env` in its environment. Its descendants inherit that, so they are found
    even in another session or after their own parent has gone.
    """

    def __init__(self, paths: Iterable[str | os.PathLike[str]] = (), grace_seconds: float = 0) -> None:
        """`grace_seconds` is how long the watched processes get to end by themselves."""
        import subprocess

        mark = _MARK_PREFIX + os.urandom(8).hex()
        self.env = {mark: "1", "SPT_NOENV": "1"}  # without the second, setproctitle overwrites the environment
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, "watch", mark, str(grace_seconds)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # No other watchdog may kill this one before it has done its work.
            env={name: value for name, value in os.environ.items() if not name.startswith(_MARK_PREFIX)},
            start_new_session=True,
        )
        self._process.wait()  # it goes on in a fork
        self.add_paths(paths)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watches every process that starts in the block, from any thread.

        That includes shared helpers which start on first use, such as multiprocessing's resource tracker. Start
        those before the block if they must outlive `close`.
        """
        added = {name: value for name, value in self.env.items() if name not in os.environ}
        os.environ.update(added)
        try:
            yield
        finally:
            for name in added:
                os.environ.pop(name, None)

    def add_paths(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        """Adds files or folders to remove, such as the shared memory that the watched processes have made."""
        assert self._process.stdin
        for path in paths:
            self._process.stdin.write(os.fsencode(os.path.abspath(path)) + b"\n")

    def close(self) -> None:
        """Kills and removes now, and returns when that is done."""
        self._finish(b"close\n")

    def dismiss(self) -> None:
        """Ends the watchdog, and leaves the processes and the paths as they are."""
        self._finish(b"dismiss\n")

    def _finish(self, order: bytes) -> None:
        assert self._process.stdin
        if not self._process.stdin.closed:
            self._process.communicate(order)


def _watch(mark: str, grace_seconds: float) -> None:
    """The watchdog's process. Its standard input is a pipe from its owner, which closes however the owner ends."""
    if os.fork():  # a Ray worker that is told to exit kills its direct children
        os._exit(0)
    paths = []
    for line in sys.stdin.buffer:
        if line == b"dismiss\n":
            return
        if line == b"close\n":
            break
        paths.append(line.removesuffix(b"\n"))
    deadline = time.monotonic() + grace_seconds
    while time.monotonic() < deadline and _marked(mark):
        time.sleep(_POLL_SECONDS)
    killed: set[int] = set()
    while found := _marked(mark) - killed:  # again, since one may have forked meanwhile
        for pid in found:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        killed |= found
    for path in paths:
        _remove(path)


def _marked(mark: str) -> set[int]:
    import psutil

    return {each.pid for each in psutil.process_iter(["environ"]) if mark in (each.info["environ"] or ())}


def _remove(path: bytes) -> None:
    import shutil

    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.unlink(path)


if __name__ == "__main__":
    if sys.argv[1] == "watch":
        _watch(sys.argv[2], float(sys.argv[3]))
    else:
        die_with_parent()
        os.execv(sys.argv[2], sys.argv[2:])
