"""An informer's two halves: a cache of objects as last seen, and a deduplicating queue of jobs that need a pass."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, NamedTuple

from rljob_operator.kube import kinds
from rljob_operator.kube.client import FAILURES, Api
from rljob_operator.kube.kinds import JOB_LABEL, OWNERS, Body, Key, Kind, job_label
from rljob_operator.kube.objects import Note, Pod, note_of, read_cluster, read_driver, read_pod

logger = logging.getLogger(__name__)

MAX_RETRY_SECONDS = 30
_WARNINGS = ("FailedCreate", "FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox", "InvalidRayCluster")


def _trimmed(job: Body) -> Body:
    metadata = {key: value for key, value in job["metadata"].items() if key != "managedFields"}
    annotations = metadata.get("annotations", {}).items()
    metadata["annotations"] = {key: value for key, value in annotations if "last-applied" not in key}
    return job | {"metadata": metadata}


_READERS: dict[Kind, Callable[[Body], Any]] = {
    kinds.RLJOB: _trimmed,
    kinds.RLPROFILE: _trimmed,
    kinds.JOB: read_driver,
    kinds.RAYCLUSTER: read_cluster,
    kinds.POD: read_pod,
}


class _Entry(NamedTuple):
    """One object, as its reader has reduced it."""

    kind: Kind
    version: int
    value: Any
    deleted: bool = False  # it is remembered for a while, so that a slower source cannot bring it back

    def as_deleted(self) -> "_Entry":
        # An evicted pod, or that of a deleted node, is marked and removed at once. The mark tells whose fault it was.
        marked = isinstance(self.value, Pod) and self.value.disruption
        mark = replace(self.value, phase="Failed", ready=False, gone=True) if marked else None
        return self._replace(value=mark, deleted=True)


class Cache:
    """Jobs and their children as last seen, from watches, from lists and from the answers to our own writes."""

    def __init__(self, changed: Callable[[Key], None]) -> None:
        self._changed = changed
        self._entries: defaultdict[Key, dict[str, _Entry]] = defaultdict(dict)
        self._keys: dict[str, Key] = {}
        self._warnings: dict[str, tuple[str, Note]] = {}

    def put(self, kind: Kind, body: Body, deleted: bool = False) -> None:
        metadata = body["metadata"]
        name = job_label(kind, metadata["name"]) if kind.name in OWNERS else metadata.get("labels", {}).get(JOB_LABEL)
        key = Key(metadata["namespace"], name)
        uid = metadata["uid"]
        version = int(metadata["resourceVersion"])
        old = self._entries[key].get(uid) if name else None
        if not name or (old and (old.deleted or (old.version >= version and not deleted))):
            return
        entry = _Entry(kind, version, _READERS[kind](body))
        entry = entry.as_deleted() if deleted else entry
        self._entries[key][uid] = entry
        self._keys[uid] = key
        if not old or old.value != entry.value:
            self._changed(key)

    def put_warning(self, event: Body, deleted: bool) -> None:
        """Keeps a warning Event, since some failures are told nowhere else. It may arrive before its object does."""
        uid = event["involvedObject"].get("uid")
        event_uid = event["metadata"]["uid"]
        if not uid or not event.get("reason", "").startswith(_WARNINGS):
            return
        if not deleted:
            self._warnings[uid] = event_uid, note_of(event)
        elif uid in self._warnings and self._warnings[uid][0] == event_uid:
            del self._warnings[uid]
        if uid in self._keys:
            self._changed(self._keys[uid])

    def job(self, key: Key) -> Body | None:
        jobs = self._values(key, kinds.RLJOB) or self._values(key, kinds.RLPROFILE)
        return max(jobs, key=lambda job: int(job["metadata"]["resourceVersion"]), default=None)

    def children(self, key: Key, kind: Kind, owner: str) -> list[Any]:
        return [
            replace(child, attempt=child.attempt if child.owner == owner else 0, warning=self._warning(child.uid))
            for child in self._values(key, kind)
        ]

    async def refresh(self, api: Api, kind: Kind, namespace: str | None, name: str | None = None) -> None:
        """Lists a kind, for one job or for all. After a long outage, a watch does not tell what was deleted."""
        children = f"{JOB_LABEL}={name}" if name else JOB_LABEL
        selector = None if kind.name in OWNERS else children
        listed = set()
        version = 0
        async for page in api.pages(kind, namespace, selector):
            version = int(page["metadata"]["resourceVersion"])
            for body in page["items"]:
                listed.add(body["metadata"]["uid"])
                self.put(kind, body)
        keys = [Key(namespace, name)] if namespace and name else list(self._entries)
        for key in (key for key in keys if namespace in (None, key.namespace)):
            for uid, entry in self._entries[key].items():
                if entry.kind is kind and not entry.deleted and uid not in listed and entry.version <= version:
                    self._entries[key][uid] = entry.as_deleted()
                    self._changed(key)

    def deleted(self) -> list[str]:
        return [uid for entries in self._entries.values() for uid, entry in entries.items() if entry.deleted]

    def forget(self, uids: list[str]) -> None:
        for uid in uids:
            key = self._keys.pop(uid)
            del self._entries[key][uid]
            if not self._entries[key]:
                del self._entries[key]

    def _values(self, key: Key, kind: Kind) -> list[Any]:
        return [entry.value for entry in self._entries.get(key, {}).values() if entry.kind is kind and entry.value]

    def _warning(self, uid: str) -> Note | None:
        return self._warnings[uid][1] if uid in self._warnings else None


class WorkQueue:
    """A deduplicating queue: one pass at a time for each job, however many events ask for one."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._ready: asyncio.Queue[Key] = asyncio.Queue()
        self._wanted: set[Key] = set()
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._errors: dict[Key, int] = {}
        self._moved = clock()
        self._started: dict[Key, float] = {}

    def add(self, key: Key) -> None:
        if key in self._wanted:
            return
        if not self._wanted and not self._started:
            self._moved = self._clock()
        self._wanted.add(key)
        if key not in self._started:
            self._ready.put_nowait(key)

    def waiting(self) -> int:
        return len(self._wanted)

    def stuck_seconds(self) -> float:
        """The age of the oldest pass, or the time for which jobs have waited without any pass starting."""
        return self._clock() - min([self._moved if self._wanted else self._clock(), *self._started.values()])

    async def work(self, reconcile: Callable[[Key], Awaitable[float | None]]) -> None:
        """Runs passes for ever. `reconcile` returns the seconds until it wants another."""
        while True:
            key = await self._ready.get()
            self._wanted.remove(key)
            self._moved = self._clock()
            self._started[key] = self._moved
            if timer := self._timers.pop(key, None):
                timer.cancel()
            try:
                delay = await reconcile(key)
                self._errors.pop(key, None)
            except Exception as error:
                self._errors[key] = self._errors.get(key, 0) + 1
                delay = min(0.25 * 2 ** min(self._errors[key], 10), MAX_RETRY_SECONDS)
                is_bug = not isinstance(error, FAILURES)
                logger.warning("%s/%s: %r. Retrying in %g s.", *key, error, delay, exc_info=is_bug)
            del self._started[key]
            if key in self._wanted:
                self._ready.put_nowait(key)
            elif delay is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)
