"""The lease that keeps a second driver out of a run folder while the first is alive.

Each driver writes a file of its own, `attempts/lease-TOKEN`, renews it while it lives and removes it at its end. That
needs no lock, which an object store lacks. A driver that was wrongly thought dead is still fenced by the next claim.
"""

import json
import logging
import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import psutil

from rljob.driver.run_folder import RunFolder
from rljob.errors import Superseded, UserError

log = logging.getLogger(__name__)

RENEWAL_SECONDS = 10.0
EXPIRY_SECONDS = 60.0


def _process_table() -> str:
    """The same for processes that see each other's ids. Containers that share a host's name may not."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return socket.gethostname()


@dataclass(frozen=True)
class Holder:
    """A driver, as its lease describes it."""

    job: str  # in words
    owner: str = ""  # the RLJob whose operator started it, if one did
    host: str = field(default_factory=socket.gethostname)
    processes: str = field(default_factory=_process_table)
    pid: int = field(default_factory=os.getpid)
    born: float = field(default_factory=lambda: psutil.Process().create_time())
    renewed: float = 0


class Lease:
    def __init__(self, run: RunFolder, holder: Holder) -> None:
        self._run = run
        self._holder = holder
        self._folder = run.root / "attempts"
        self._name = f"lease-{uuid.uuid4().hex}"
        self._dead: set[str] = set()

    def check_free(self) -> None:
        """Raises if another driver is alive in the folder. Writes nothing."""
        unsure = {}
        for name, other in self._others().items():
            match self._is_alive(other):
                case True:
                    raise self._in_use(other)
                case False:
                    self._dead.add(name)
                case None:
                    unsure[name] = other
        if unsure:
            self._watch(unsure)

    @contextmanager
    def held(self) -> Iterator[None]:
        ended = threading.Event()
        renewer = threading.Thread(target=self._renew, args=[ended], name="lease", daemon=True)
        try:
            self._take()
            renewer.start()
            if self._run.read_record() != self._run.record:
                raise Superseded(f"Another run wrote to {self._run.root} while this one was checked. Run it again.")
            yield
        finally:
            ended.set()
            if renewer.is_alive():
                renewer.join()
            with suppress(OSError):  # it expires
                self._folder.remove(self._name)
                self._remove_dead()

    def _take(self) -> None:
        """Of two drivers that start together, at least one sees the other's file, and steps back to look again."""
        while True:
            self.check_free()
            self._write()
            if not self._others():
                return
            self._folder.remove(self._name)
            time.sleep(random.uniform(0, 0.5))

    def _is_alive(self, other: Holder) -> bool | None:
        """None if only its renewals can tell."""
        if other.owner and other.owner == self._holder.owner:
            return False  # the operator has given it up
        if other.processes != self._holder.processes:
            return None
        try:
            process = psutil.Process(other.pid)
            if process.status() == psutil.STATUS_ZOMBIE:
                return False
            return True if process.create_time() == other.born else None
        except psutil.NoSuchProcess:
            return False
        except psutil.AccessDenied:
            return None

    def _watch(self, leases: dict[str, Holder]) -> None:
        """Waits until they have expired. Clocks may differ, so even one that looks old gets time for two renewals."""
        latest = max(leases.values(), key=lambda holder: holder.renewed)
        seconds = min(max(latest.renewed + EXPIRY_SECONDS - time.time(), 2.5 * RENEWAL_SECONDS), EXPIRY_SECONDS)
        log.info("Waiting up to %.0f s to see whether %s on %s is still running", seconds, latest.job, latest.host)
        deadline = time.monotonic() + seconds
        while leases and time.monotonic() < deadline:
            time.sleep(RENEWAL_SECONDS / 10)
            now = self._others()
            for name, other in leases.items():
                if now.get(name, other) != other:
                    raise self._in_use(other)
            leases = {name: other for name, other in leases.items() if name in now}
        self._dead.update(leases)

    def _others(self) -> dict[str, Holder]:
        found = {}
        for name in self._folder.names():
            if name.startswith("lease-") and name != self._name and name not in self._dead:
                with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
                    fields = json.loads(self._folder.read(name))
                    found[name] = Holder(**{key: fields[key] for key in asdict(self._holder)})
        return found

    def _in_use(self, other: Holder) -> UserError:
        return UserError(
            f"{self._run.root} is in use: {other.job} is running there, as process {other.pid} on {other.host}. "
            "Stop it or wait for its end, or choose another folder with --output or storage.path."
        )

    def _renew(self, ended: threading.Event) -> None:
        while not ended.wait(RENEWAL_SECONDS):
            with suppress(OSError):  # the logs and the checkpoints tell of an outage
                self._write()
                self._remove_dead()

    def _write(self) -> None:
        self._folder.write(self._name, json.dumps(asdict(replace(self._holder, renewed=time.time()))).encode())

    def _remove_dead(self) -> None:
        while self._dead and self._run.has_begun:
            self._folder.remove(self._dead.pop())
