"""The plugin's end of a transfer: asks the operator for a pod beside the job's storage, and copies through it."""

import inspect
import json
import logging
import random
import signal
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from rich import filesize
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from rljob.cli.errors import SIGNALS
from rljob.errors import UserError
from rljob.plugin import remote
from rljob.plugin.jobs import label_of
from rljob.plugin.kubectl import Body, Kubectl, KubectlError, failure
from rljob_api import transfer
from rljob_api.schema import GROUP, VERSION
from rljob_api.transfer import TransferStatus

log = logging.getLogger(__name__)

ANSWER_SECONDS = 60
_RESOURCE = f"{transfer.PLURAL}.{GROUP}"
_TOKEN_LABEL = f"{GROUP}/transfer"
_LOADER = "import json, sys; exec(json.loads(sys.stdin.buffer.readline()))"


class StoredFile(NamedTuple):
    size: int
    version: str


class LocalFile(NamedTuple):
    path: Path
    size: int
    digest: str  # SHA-256
    is_executable: bool


class Connection:
    """Speaks with `remote.py`. A folder is a path or a URL as the pod sees it."""

    def __init__(self, requests: IO[bytes], replies: IO[bytes], run_folder: str) -> None:
        self.run_folder = run_folder
        self._requests = requests
        self._replies = replies

    def list(self, folder: str) -> dict[str, StoredFile]:
        """Every file below. Whatever ran in the job could have chosen these names, so unsafe ones are left out."""
        self._ask("list", folder)
        files = {}
        for name, found in self._reply().items():
            if is_safe(name):
                files[name] = StoredFile(*found)
            else:
                log.warning("Left out %r, which cannot be a file's name here.", name)
        return files

    def download(self, folder: str, targets: Mapping[str, Path], size: int) -> None:
        self._ask("get", folder, names=[*targets])
        with _progress_bar(size) as advance:
            for target in targets.values():
                self._receive(target, advance)

    def download_report(self, folder: str, target: Path) -> None:
        """Makes the report in the pod, of the run as it is now."""
        self._ask("report", folder)
        self._receive(target, lambda count: None)

    def upload(self, folder: str, files: Mapping[str, LocalFile]) -> None:
        self._ask("put", folder, files=[(name, file.digest, file.is_executable) for name, file in files.items()])
        with _progress_bar(sum(file.size for file in files.values())) as advance:
            for file in files.values():
                with file.path.open("rb") as source:
                    for chunk in remote.chunks_of(source):
                        remote.send_chunk(self._requests, chunk)
                        advance(len(chunk))
                remote.send_chunk(self._requests, b"")
        self._requests.flush()
        self._reply()

    def _ask(self, action: str, folder: str, **arguments: Any) -> None:
        remote.send_line(self._requests, {"action": action, "folder": folder, **arguments})

    def _reply(self) -> Any:
        if not (line := self._replies.readline()).endswith(b"\n"):
            raise EOFError
        return json.loads(line)

    def _receive(self, target: Path, advance: Callable[[int], None]) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(".draft")
        try:
            with draft.open("wb") as file:
                for chunk in remote.received_chunks(self._replies):
                    advance(file.write(chunk))
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def is_safe(name: str) -> bool:
    """Whether a relative path stays inside the folder that it is joined to."""
    return "\0" not in name and not {"", ".", ".."}.intersection(name.split("/"))


def amount(sizes: Sequence[int]) -> str:
    return f"{len(sizes):,} file{'s' * (len(sizes) != 1)}, {filesize.decimal(sum(sizes))}"


@contextmanager
def connected(kubectl: Kubectl, job: Body) -> Iterator[Connection]:
    """A connection to a pod that reaches the job's storage as its driver does. The pod goes however this ends."""
    token = uuid.uuid4().hex
    is_asked_for = True
    try:
        try:
            name = _create(kubectl, job, token)
        except UserError:
            is_asked_for = False
            raise
        folder = _wait_until_ready(kubectl, name)
        with session(kubectl, name, folder) as connection:
            yield connection
    finally:
        if is_asked_for:
            _delete(kubectl, token)


@contextmanager
def session(kubectl: Kubectl, pod: str, run_folder: str) -> Iterator[Connection]:
    """Runs `remote.py` in the pod. If it breaks off, the error has its last words."""
    command = ("exec", "--stdin", pod, "--container=main", "--", "python", "-c", _LOADER, transfer.ACTIVITY_FILE)
    with tempfile.TemporaryFile() as errors:
        process = kubectl.start(*command, stdin=subprocess.PIPE, stderr=errors)
        assert process.stdin and process.stdout
        try:
            remote.send_line(process.stdin, inspect.getsource(remote))
            yield Connection(process.stdin, process.stdout, run_folder)
        except (EOFError, BrokenPipeError):
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            errors.seek(0)
            said = errors.read()[-2000:].partition(b"command terminated with exit code")[0]
            raise ConnectionError(f"The copy stopped. {failure(said or b'The connection was lost.')}") from None
        finally:
            with suppress(OSError):
                process.stdin.raw.close()  # type: ignore[attr-defined]
            process.stdout.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)  # in which the other end removes its draft
            process.kill()
            process.wait()


def _create(kubectl: Kubectl, job: Body, token: str) -> str:
    spec = {field: value for field, value in job["spec"].items() if field in transfer.JOB_FIELDS}
    spec |= {"job": label_of(job), "labels": job["metadata"].get("labels") or {}}
    request = {"apiVersion": f"{GROUP}/{VERSION}", "kind": transfer.KIND, "spec": spec}
    for name in random.sample(transfer.NAMES, len(transfer.NAMES)):
        try:
            kubectl.run("create", body=request | {"metadata": {"name": name, "labels": {_TOKEN_LABEL: token}}})
            return name
        except KubectlError as error:
            if "(AlreadyExists)" not in str(error):
                raise
    raise UserError(f"{len(transfer.NAMES)} copies are under way in this namespace: `kubectl get rltransfers`. Wait.")


def _wait_until_ready(kubectl: Kubectl, name: str) -> str:
    """Returns the run folder."""
    asked = time.monotonic()
    told = ""
    while request := kubectl.get(_RESOURCE, name):
        status = TransferStatus.model_validate(request.get("status", {}))
        if status.phase == "Ready":
            return status.folder
        if status.phase == "Failed":
            raise UserError(f"Cannot reach the job's storage. {status.message}")
        waited = time.monotonic() - asked
        if "status" not in request and waited > ANSWER_SECONDS:
            raise UserError(
                f"No operator has answered in {ANSWER_SECONDS} s. Check that it runs, that it serves the namespace "
                f"{request['metadata']['namespace']}, and that it is as new as this plugin."
            )
        message = status.message or f"See `kubectl describe pod {name}`."
        if message != told and waited > 10:
            log.info("Waiting to reach the job's storage. %s", message)
            told = message
        time.sleep(0.3 if waited < 10 else 2)
    raise UserError(f"The pod {name} did not start in time, or its RLTransfer was deleted. {told}".strip())


def _delete(kubectl: Kubectl, token: str) -> None:
    """By its label, since a Ctrl-C may have come before its name was known. A further Ctrl-C does not stop this."""
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in SIGNALS}
    try:
        options = (f"--selector={_TOKEN_LABEL}={token}", "--wait=false", "--request-timeout=20s")
        kubectl.run("delete", _RESOURCE, *options, start_new_session=True)
    except KubectlError as error:
        log.warning("Could not remove the transfer's pod, which will end by itself: %s", error)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def _progress_bar(size: int) -> Iterator[Callable[[int], None]]:
    console = Console(stderr=True)
    columns = (BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=size)
        yield lambda count: progress.advance(task, count)
