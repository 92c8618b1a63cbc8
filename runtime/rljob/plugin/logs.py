"""`kubectl rljob logs`. An attempt's log comes from its driver's pod while that exists, or from the run folder."""

import logging
import os
import re
import select
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from datetime import datetime
from functools import partial
from pathlib import Path

from rljob.errors import UserError
from rljob.plugin.jobs import find_job, job_to_copy_for
from rljob.plugin.kubectl import Body, Kubectl, KubectlError, failure
from rljob.plugin.transfer import connected
from rljob_api.schema import GROUP
from rljob_api.transfer import LOGS, log_origin

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
SILENCE_SECONDS = 15.0
_AT_REST = ("Complete", "Failed", "Suspended")
_STAMPED = re.compile(rb"(\d{4}-\S+(?:Z|[+-]\d\d:\d\d)) (.*)", re.DOTALL)

Printers = list[tuple[datetime, Callable[[], None]]]  # of each driver's log, with the time of its start


class JobLog:
    """Prints each driver's log once, in the order of the attempts."""

    def __init__(self, kubectl: Kubectl, label: str, storage: str | None, manifest: Path | None) -> None:
        self._kubectl = kubectl
        self._label = label
        self._located = partial(job_to_copy_for, kubectl, label, storage=storage, manifest=manifest)
        self._attempts: set[int] = set()  # that need no more looking for
        self._hosts: set[str] = set()  # whose log has been begun
        self._finished_pods: set[str] = set()
        self._cut_off: set[str] = set()  # the pods whose last stream broke
        self._last_line: dict[str, tuple[datetime, int]] = {}  # by pod: its time, and how many lines had that time
        self._told = ""

    def print_stored(self) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            printers = self._stored(find_job(self._kubectl, self._label), (), Path(scratch))
            if not printers:
                raise UserError(f"The run folder of {self._label} holds no log. Check the name and the namespace.")
            _print_in_order(printers)

    def print_all(self, follow: bool) -> None:
        job = find_job(self._kubectl, self._label)
        if job is None:
            self.print_stored()
            return
        uid = job["metadata"]["uid"]
        self._print_news(job, follow)
        while follow and not _is_at_rest(job):
            time.sleep(POLL_SECONDS)
            try:
                found = find_job(self._kubectl, self._label)
                if found is None or found["metadata"]["uid"] != uid:
                    log.info("%s was deleted.", self._label)
                    return
                self._print_news(found, follow)
                job = found
            except KubectlError as error:  # a job may run for days, and a laptop's network does not
                self._tell("Trying again after: " + str(error).rpartition("\n")[2])

    def _print_news(self, job: Body, follow: bool) -> None:
        selector = f"{GROUP}/uid={job['metadata']['uid']},{GROUP}/role=driver"
        pods = self._kubectl.items("pods", f"--selector={selector}")
        names = {pod["metadata"]["name"] for pod in pods}
        for name in sorted(self._cut_off - names):
            log.warning("%s was deleted while its log was cut off. Add --stored for the rest.", name)
        self._cut_off &= names
        started = [pod for pod in pods if _state_of(pod) in ("running", "terminated")]
        self._attempts.update(map(_attempt_of, started))
        ended = set(range(1, _latest_attempt(job) + _is_at_rest(job)))
        printers: Printers = [
            (datetime.fromisoformat(pod["metadata"]["creationTimestamp"]), partial(self._print_pod, pod, follow))
            for pod in started
            if pod["metadata"]["name"] not in self._finished_pods
        ]
        with tempfile.TemporaryDirectory() as scratch:
            if gone := ended.difference(self._attempts, map(_attempt_of, pods)):
                self._attempts |= gone
                try:
                    printers += self._stored(job, names, Path(scratch))
                except (UserError, ConnectionError) as error:
                    numbers = ", ".join(map(str, sorted(gone)))
                    log.warning("Attempt %s has no pod, and the run folder cannot be read: %s", numbers, error)
            _print_in_order(printers)
        if not printers or _is_at_rest(job):
            self._tell_status(job)

    def _stored(self, job: Body | None, pods: Collection[str], scratch: Path) -> Printers:
        """Downloads the logs of all other drivers, so that a slow reader does not hold the transfer's pod."""
        parts: defaultdict[tuple[datetime, str], list[str]] = defaultdict(list)
        with connected(self._kubectl, self._located(job)) as connection:
            folder = f"{connection.run_folder}/{LOGS}"
            files = connection.list(folder)
            for name in sorted(files):
                if (origin := log_origin(name)) and origin[1] not in pods and origin[1] not in self._hosts:
                    parts[origin].append(name)
            targets = {name: scratch / name for names in parts.values() for name in names}
            connection.download(folder, targets, sum(files[name].size for name in targets))
        return [
            (started, partial(self._print_files, host, [scratch / name for name in names]))
            for (started, host), names in parts.items()
        ]

    def _print_files(self, host: str, paths: list[Path]) -> None:
        self._begin(host, ", from the run folder")
        for path in paths:
            with path.open("rb") as file:
                shutil.copyfileobj(file, sys.stdout.buffer)
        sys.stdout.buffer.flush()

    def _print_pod(self, pod: Body, follow: bool) -> None:
        """Prints the lines that are new. A stream may break off, so a pod is read until it has been seen to end."""
        name = pod["metadata"]["name"]
        if name not in self._hosts:
            self._begin(name, "")
        arguments = ["logs", name, "--container=main", "--timestamps", f"--follow={str(follow).lower()}"]
        printed = self._last_line.get(name)
        if printed:
            arguments.append(f"--since-time={printed[0].replace(microsecond=0).isoformat()}")
        self._cut_off.add(name)
        with tempfile.TemporaryFile() as errors, self._kubectl.start(*arguments, stderr=errors) as process:
            try:
                self._print_new_lines(name, self._lines(pod, process))
                process.wait()
            finally:
                process.kill()
            errors.seek(0)
            if process.returncode and b"(Forbidden)" in (said := errors.read()):
                raise UserError(str(failure(said)))
        if _state_of(pod) == "terminated":
            self._finished_pods.add(name)
        if not process.returncode or name in self._finished_pods:
            self._cut_off.remove(name)
        if process.returncode and (name in self._finished_pods or not follow):
            log.warning("The node of %s does not send all its log. Add --stored for the run folder's.", name)

    def _lines(self, pod: Body, process: subprocess.Popen[bytes]) -> Iterator[bytes]:
        """A lost node's stream never ends, so a silent one is given up once the job has left its attempt behind."""
        assert process.stdout
        rest = b""
        while True:
            if select.select([process.stdout], [], [], SILENCE_SECONDS)[0]:
                if not (data := os.read(process.stdout.fileno(), 2**16)):
                    return
                *lines, rest = (rest + data).split(b"\n")
                yield from lines
                continue
            job = find_job(self._kubectl, self._label)
            if job is None or _is_at_rest(job) or _latest_attempt(job) != _attempt_of(pod):
                self._finished_pods.add(pod["metadata"]["name"])
                process.kill()
                return
            if job["status"]["phase"] != "Running":
                self._tell_status(job)

    def _print_new_lines(self, pod: str, lines: Iterator[bytes]) -> None:
        printed = self._last_line.get(pod)
        position: tuple[datetime, int] | None = None
        for line in lines:
            if not (stamped := _STAMPED.fullmatch(line)):
                continue  # the kubelet's own complaint
            stamp = datetime.fromisoformat(stamped[1].decode())
            # The lines of stdout and stderr may be a little out of order, so a position never goes back.
            position = (position[0], position[1] + 1) if position and stamp <= position[0] else (stamp, 1)
            if printed is None or position > printed:
                self._last_line[pod] = position
                sys.stdout.buffer.write(stamped[2] + b"\n")
                sys.stdout.buffer.flush()

    def _begin(self, host: str, where: str) -> None:
        self._hosts.add(host)
        print(f"==> {host}{where} <==", flush=True)

    def _tell_status(self, job: Body) -> None:
        status = job.get("status", {})
        messages = (each["message"] for each in status.get("conditions", []) if each["type"] == "Progressing")
        self._tell(f"{self._label} is {status.get('phase', 'Pending')}. {next(messages, '')}".strip())

    def _tell(self, text: str) -> None:
        if text != self._told:
            log.info("%s", text)
            self._told = text


def _print_in_order(printers: Printers) -> None:
    for _, print_log in sorted(printers, key=lambda printer: printer[0]):
        print_log()


def _is_at_rest(job: Body) -> bool:
    """Whether no further attempt is coming. A job that was just resumed or extended still has its old phase."""
    status = job.get("status", {})
    return status.get("phase") in _AT_REST and status.get("observedGeneration") == job["metadata"]["generation"]


def _latest_attempt(job: Body) -> int:
    return job.get("status", {}).get("attempt", {}).get("number", 0)


def _attempt_of(pod: Body) -> int:
    return int(pod["metadata"]["labels"][f"{GROUP}/attempt"])


def _state_of(pod: Body) -> str | None:
    containers = pod.get("status", {}).get("containerStatuses", [])
    return next((state for each in containers if each["name"] == "main" for state in each["state"]), None)
