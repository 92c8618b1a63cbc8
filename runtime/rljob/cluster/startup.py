"""Starts an embedded Ray, or joins a cluster. Ray reads its settings when it is imported, so that happens here."""

import logging
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

from rljob.cluster.ray_internals import NODE_STARTED, start_embedded
from rljob.cpu_tuning import configure_malloc
from rljob.errors import Interrupted, UserError, WorkerLost
from rljob.processes.lifetime import Watchdog, die_with_parent
from rljob_api.driver import RAY_ENV

log = logging.getLogger(__name__)

JOIN_SECONDS = 60
JOIN_TRIES = 3  # Ray gives a node a fixed 30 s to start, which a busy machine can miss

EMBEDDED_ENV = RAY_ENV | {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps Ray on loopback on Linux too
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "RAY_worker_niceness": "0",  # by default, any other program would come before training
}


@contextmanager
def embedded_ray(on_cpus: bool) -> Iterator[None]:
    """A Ray of our own, on loopback and behind a token. Its processes end with this one, however that ends."""
    os.environ.update(EMBEDDED_ENV, RAY_AUTH_TOKEN=secrets.token_hex(32))
    if on_cpus:
        configure_malloc()
    import ray

    with _ray_folder() as folder:
        # Left to themselves, workers that were still starting would go on calling a dead head for a minute or more.
        watchdog = Watchdog([folder])
        try:
            with watchdog.watching(), _keeping_sigterm_handler():
                # Ray opens its own folder to all users, so it gets one inside ours.
                start_embedded(os.path.join(folder, "ray"), num_cpus=0, logging_level=logging.ERROR)
            yield
        finally:
            ray.shutdown()
            watchdog.dismiss()


@contextmanager
def joined_ray(address: str, patient: bool) -> Iterator[None]:
    """Joins a cluster as a node with no resources, since a driver needs an object store on its own machine."""
    _wait_for_head(address, patient)
    import ray

    with _own_node(address):
        try:
            with _keeping_sigterm_handler():
                ray.init(address=address, logging_level=logging.ERROR)
            yield
        finally:
            ray.shutdown()


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """`ray.init` puts its own handler, which raises SystemExit, in place of ours."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    except SystemExit as error:
        raise Interrupted from error
    finally:
        signal.signal(signal.SIGTERM, handler)


@contextmanager
def _ray_folder() -> Iterator[str]:
    """A private folder for Ray's sockets and logs. It is kept after a crash."""
    short = len(tempfile.gettempdir()) <= 20  # a socket's path has at most 107 bytes
    folder = tempfile.mkdtemp(prefix="rljob-", dir=None if short else "/tmp")
    crashed = False
    try:
        yield folder
    except Exception as error:
        crashed = not isinstance(error, UserError)
        raise
    finally:
        if crashed:
            log.info("Ray's logs are in %s", folder)
        else:
            shutil.rmtree(folder, ignore_errors=True)


def _wait_for_head(address: str, patient: bool) -> None:
    """Returns once the head accepts a connection. A `patient` caller waits without a limit."""
    port = None
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        port = parts.port
    if "://" in address or not port or not parts.hostname:
        raise UserError(f"--address is {address!r}, but should be the HOST:PORT of a Ray head, as in 10.0.0.5:6379.")
    log.info("Waiting for the Ray head at %s", address)
    deadline = time.monotonic() + JOIN_SECONDS
    while True:
        try:
            socket.create_connection((parts.hostname, port), timeout=5).close()
            return
        except OSError as error:
            if not patient and time.monotonic() > deadline:
                raise UserError(f"--address: no Ray head answers at {address} ({error}). Start one there.") from None
        time.sleep(0.5)


@contextmanager
def _own_node(address: str) -> Iterator[None]:
    """Runs a node of the cluster on this machine, for the length of the block."""
    command = [sys.executable, "-m", "rljob.cluster.node", "start", f"--address={address}", "--block"]
    command += ["--num-cpus=0", "--num-gpus=0", "--include-log-monitor=0"]
    # Port 0 lets the system choose, so that we keep clear of any other node on this machine.
    command += ["--min-worker-port=0", "--max-worker-port=0"]
    for _ in range(JOIN_TRIES):
        with tempfile.NamedTemporaryFile() as output, _running(command, output) as node:
            while node.poll() is None:
                if NODE_STARTED in Path(output.name).read_bytes():
                    yield
                    return
                time.sleep(0.2)
            said = Path(output.name).read_text(errors="replace").strip()[-1500:]
    raise WorkerLost(f"Could not join the Ray cluster at {address}: {said}")


@contextmanager
def _running(command: list[str], output: IO[bytes]) -> Iterator[subprocess.Popen[bytes]]:
    tie = partial(die_with_parent, signal.SIGTERM)  # at which `ray start` ends the node's processes
    process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True, preexec_fn=tie)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(5)
        except subprocess.TimeoutExpired:
            process.kill()
