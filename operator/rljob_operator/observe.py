"""Gathers what a pass knows: from the cache, from each driver's `/status`, and a few things from the API server."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import aiohttp
from yarl import URL

from rljob_api.driver import DRIVER_PORT, Progress
from rljob_operator.kube.client import Api
from rljob_operator.kube.informer import Cache
from rljob_operator.kube.kinds import CLAIM, JOB, POD, RAYCLUSTER, WORKLOADS, Body, Key, Kind
from rljob_operator.kube.objects import Cluster, DriverJob, Note, Observed, Pod, conditions_of, note_of
from rljob_operator.policy.job import Job

TIMEOUT = aiohttp.ClientTimeout(total=5)
MISSES = 6  # before a driver counts as unreachable
_MAX_BYTES = 2**16
CLAIM_SECONDS = 2  # for which a look at a claim serves every job that names it


@dataclass
class Reading:
    """A driver pod's latest answer, and the task that keeps asking."""

    pod: str
    progress: Progress | None = None
    misses: int = 0
    task: asyncio.Task[None] = field(init=False)

    @property
    def unreachable(self) -> bool:
        return self.misses >= MISSES

    @property
    def news(self) -> object:
        """All but the idle time, which changes with every reading."""
        return self.unreachable, self.progress and self.progress.model_dump(exclude={"idle_seconds"})


@dataclass
class Poller:
    """Reads each running driver's `/status` outside the passes, so that a slow driver delays no job."""

    session: aiohttp.ClientSession
    seconds: float  # between two readings
    changed: Callable[[Key], None]
    _readings: dict[Key, Reading] = field(default_factory=dict)

    def follow(self, key: Key, driver: Pod | None) -> Reading | None:
        """The latest reading of this driver. Stops following any other of the same job."""
        reading = self._readings.get(key)
        if reading and (not driver or driver.uid != reading.pod):
            self._readings.pop(key).task.cancel()
        if driver and driver.ip and driver.phase == "Running" and key not in self._readings:
            reading = Reading(driver.uid)
            self._readings[key] = reading
            url = URL.build(scheme="http", host=driver.ip, port=DRIVER_PORT, path="/status")
            reading.task = asyncio.create_task(self._poll(key, reading, url))
        elif reading and driver and driver.phase != "Running":
            reading.task.cancel()  # its address may soon be another job's
        return self._readings.get(key)

    def close(self) -> None:
        for key in list(self._readings):
            self.follow(key, None)

    async def _poll(self, key: Key, reading: Reading, url: URL) -> None:
        while True:
            before = reading.news
            try:
                # The job's owner controls what answers here, so follow no redirect and take no flood.
                async with self.session.get(url, timeout=TIMEOUT, allow_redirects=False) as response:
                    response.raise_for_status()
                    reading.progress = Progress.model_validate_json(await _start_of(response))
                    reading.misses = 0
            except (aiohttp.ClientError, TimeoutError, ValueError):
                reading.misses += 1
            if reading.news != before:
                self.changed(key)
            checking = not reading.progress or reading.progress.stage == "Checking"  # the Ray cluster waits for its end
            await asyncio.sleep(min(self.seconds, 1) if checking and not reading.unreachable else self.seconds)


async def _start_of(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.content.readexactly(_MAX_BYTES)
    except asyncio.IncompleteReadError as end:
        return end.partial


@dataclass
class Observer:
    """Builds each pass's `Observed`."""

    api: Api
    cache: Cache
    poller: Poller
    kuberay: bool
    refusals: dict[Key, Note] = field(default_factory=dict)  # why an action of a job's last pass was refused
    _claims: dict[Key, list[str] | None] = field(default_factory=dict)
    _claims_time: float = 0

    @property
    def child_kinds(self) -> list[Kind]:
        return [JOB, POD, RAYCLUSTER] if self.kuberay else [JOB, POD]

    def forget(self, key: Key) -> None:
        self.poller.follow(key, None)
        self.refusals.pop(key, None)

    async def refresh(self, key: Key) -> None:
        await asyncio.gather(*(self.cache.refresh(self.api, kind, *key) for kind in self.child_kinds))

    async def observe(self, key: Key, uid: str, job: Job) -> Observed:
        drivers, clusters, pods = (self.cache.children(key, kind, uid) for kind in (JOB, RAYCLUSTER, POD))
        seen = Observed(drivers=drivers, clusters=clusters, pods=pods, kuberay=self.kuberay)
        attempt = job.status.attempt
        live = seen.of(attempt if attempt and not attempt.release_time else None)
        reading = self.poller.follow(key, live.driver_pod)
        needs_claims = not (job.status.finished or job.lifecycle.suspend or job.status.phase == "Running")
        queued = next((each for each in (live.driver, live.cluster) if each and each.suspended and each.queue), None)
        return replace(
            seen,
            claims={name: await self._access_modes(Key(key.namespace, name)) for name in job.claims if needs_claims},
            admission=await self._admission(key, queued) if queued else None,
            progress=reading.progress if reading else None,
            unreachable=bool(reading and reading.unreachable and attempt and attempt.checked),
            refusal=self.refusals.get(key),
        )

    async def _access_modes(self, key: Key) -> list[str] | None:
        if time.monotonic() > self._claims_time + CLAIM_SECONDS:
            self._claims = {}
            self._claims_time = time.monotonic()
        if key not in self._claims:
            claim = await self.api.find(CLAIM.path(*key))
            self._claims[key] = claim["spec"]["accessModes"] if claim else None
        return self._claims[key]

    async def _admission(self, key: Key, child: Cluster | DriverJob) -> Note | None:
        for kind in WORKLOADS:
            found = await self.api.find(kind.path(key.namespace), labelSelector=f"kueue.x-k8s.io/job-uid={child.uid}")
            if found is not None:
                return next((_verdict(workload, child.queue) for workload in found["items"]), None)
        return None


def _verdict(workload: Body, queue: str | None) -> Note:
    """What Kueue says of a Workload, unless it said so before the Workload had this queue."""
    condition = conditions_of(workload).get("QuotaReserved", {})
    is_current = condition.get("observedGeneration") == workload["metadata"]["generation"]
    return note_of(condition if is_current and workload["spec"].get("queueName") == queue else {})
