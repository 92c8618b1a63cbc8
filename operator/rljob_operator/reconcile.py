"""One pass over one job: observe, decide, act. Every action is safe to repeat."""

import logging
import secrets
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from rljob_api.roles import PRODUCER
from rljob_api.status import Attempt, Status
from rljob_operator.children import after_preflight
from rljob_operator.children.blueprint import Blueprint
from rljob_operator.children.driver import before_preflight
from rljob_operator.kube import kinds
from rljob_operator.kube.client import Api, ApiError
from rljob_operator.kube.informer import Cache
from rljob_operator.kube.kinds import Body, Key, Kind
from rljob_operator.kube.objects import Note
from rljob_operator.metrics import Metrics
from rljob_operator.observe import Observer
from rljob_operator.policy.actions import (
    Action,
    CreateCluster,
    CreateDriver,
    Decision,
    Delete,
    DeleteJob,
    HandOver,
    PatchAutoscaleBounds,
    QueueDriver,
    Resize,
    StopDriver,
)
from rljob_operator.policy.conditions import Report
from rljob_operator.policy.decide import decide
from rljob_operator.policy.job import Job, read_job, read_status
from rljob_operator.policy.usage import record_usage
from rljob_operator.settings import Settings
from rljob_operator.sizing import within_namespace

logger = logging.getLogger(__name__)

STALE = (404, 409)
_WATCHED = (kinds.JOB, kinds.RAYCLUSTER)
_UNWATCHED = (kinds.SECRET, kinds.CONFIGMAP, kinds.NETWORKPOLICY, kinds.CLAIM_TEMPLATE)
_CHILD_KINDS = {kind.name: kind for kind in (*_UNWATCHED, *_WATCHED)}
_EVENT_LIMIT = 1024


@dataclass
class Reconciler:
    """Runs passes: observes a job, has `decide` decide, writes the status and executes the actions."""

    api: Api
    cache: Cache
    observer: Observer
    metrics: Metrics
    settings: Settings
    _read_jobs: dict[Key, tuple[object, Job, Blueprint | None]] = field(default_factory=dict)

    async def reconcile(self, key: Key) -> float | None:
        """Runs one pass. Returns the seconds until the job needs another pass even if nothing happens."""
        body = self.cache.job(key)
        if body is None or "deletionTimestamp" in body["metadata"]:  # its children go by their owner references
            self.observer.forget(key)
            self._read_jobs.pop(key, None)
            self.metrics.forget(key, self.cache.children(key, kinds.POD, ""), datetime.now(UTC))
            await self._remove_stuck_pods(key)
            return None
        job, blueprint = self._read(key, body)
        uid = body["metadata"]["uid"]
        now = datetime.now(UTC).replace(microsecond=0)
        seen = await self.observer.observe(key, uid, job)
        decision = decide(job, seen, now)
        if _needs_fresh_list(job.status.attempt, decision.status.attempt):
            await self.observer.refresh(key)
            seen = await self.observer.observe(key, uid, job)
            decision = decide(job, seen, now)
        record_usage(decision, job, seen)

        needs = decision.status.attempt.needs if decision.status.attempt else None
        executor = Executor(self.api, self.cache, body, blueprint.sized(needs) if blueprint else None)
        try:
            if decision.status != job.status:
                await executor.write_status(decision.status)
        except ApiError as error:
            if error.code not in STALE:
                raise
            return 1  # the watch is about to bring the newer job
        self.metrics.record(key, uid, job, seen, decision)
        try:
            await self._act(key, executor, decision)
        finally:
            for report in decision.events:
                logger.info("%s/%s: %s: %s", *key, report.reason, report.message)
                await executor.post_event(report, now)
        return (decision.wake_time - datetime.now(UTC)).total_seconds() if decision.wake_time else None

    async def _remove_stuck_pods(self, key: Key) -> None:
        """Those of a deleted job would hold their accelerators for the whole grace period."""
        for pod in self.cache.children(key, kinds.POD, ""):
            if pod.stuck(datetime.now(UTC)):
                options = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid}}
                try:
                    await self.api.request("DELETE", kinds.POD.path(key.namespace, pod.name), options)
                except ApiError as error:
                    if error.code not in STALE:
                        raise

    def _read(self, key: Key, body: Body) -> tuple[Job, Blueprint | None]:
        """Checking a spec is most of a pass's work, and most passes find the same spec."""
        version = [body["metadata"].get(name) for name in ("uid", "generation", "labels", "annotations")]
        if key not in self._read_jobs or self._read_jobs[key][0] != version:
            self._read_jobs[key] = version, *read_job(body, self.settings)
        _, job, blueprint = self._read_jobs[key]
        return replace(job, status=read_status(body)), blueprint

    async def _act(self, key: Key, executor: "Executor", decision: Decision) -> None:
        """Executes the decision's actions. A refusal is kept for the next pass to report."""
        failure = None
        for action in decision.actions:
            try:
                await executor.execute(action)
            except ApiError as error:
                if isinstance(action, Delete) and error.code == 404:  # an earlier pass was quicker than the watch
                    await self.observer.refresh(key)
                else:
                    failure = error  # the other actions may still free something
        if failure and failure.code in STALE:
            await self.observer.refresh(key)
        elif failure:
            self.observer.refusals[key] = Note(str(failure.code), str(failure))
        if failure:
            raise failure
        if self.observer.refusals.pop(key, None):
            decision.wake_time = datetime.now(UTC)


def _needs_fresh_list(before: Attempt | None, after: Attempt | None) -> bool:
    """Ending an attempt, or calling it released, may rest on a child's absence, which a cache cannot vouch for."""
    if before is None or after is None or before.release_time:
        return False
    return after.number != before.number or after.release_time is not None or bool(after.ending) != bool(before.ending)


def _op(op: str, path: str, value: object) -> Body:
    """One operation of a JSON patch."""
    return {"op": op, "path": path, "value": value}


def _set_label(part: str, name: str, value: object) -> Body:
    """The operation that sets a label of the object, or of the template at the path `part`."""
    return _op("add", f"{part}/metadata/labels/{name.replace('/', '~1')}", value)


class Executor:
    """Writes one pass's status, Events and actions to the API server."""

    def __init__(self, api: Api, cache: Cache, job: Body, blueprint: Blueprint | None) -> None:
        self._api = api
        self._cache = cache
        self._blueprint = blueprint
        self._kind = kinds.OWNERS[job["kind"]]
        self._job: Body = job["metadata"]
        self._namespace: str = self._job["namespace"]

    async def write_status(self, status: Status) -> None:
        """Writes the status, or fails with a conflict if the job has changed since it was read."""
        patch = [
            _op("replace", "/metadata/resourceVersion", self._job["resourceVersion"]),
            _op("add", "/status", status.model_dump(mode="json", exclude_none=True)),
        ]
        self._job = (await self._patch(self._kind, patch, self._job["name"], "status"))["metadata"]

    async def post_event(self, report: Report, now: datetime) -> None:
        subject = {key: self._job[key] for key in ("name", "namespace", "uid")}
        message = report.message
        if len(message) > _EVENT_LIMIT:  # the cause is at the start and the remedy at the end
            message = f"{message[: _EVENT_LIMIT // 2]}...{message[-_EVENT_LIMIT // 2 + 3 :]}"
        event = {
            "metadata": {"generateName": f"{self._job['name']}."},
            "involvedObject": subject | {"apiVersion": self._kind.api_version, "kind": self._kind.name},
            "type": "Warning" if report.warning else "Normal",
            "reason": report.reason,
            "message": message,
            "source": {"component": "rljob-operator"},
            "firstTimestamp": now.isoformat(),
            "lastTimestamp": now.isoformat(),
            "count": 1,
        }
        await self._api.request("POST", kinds.EVENT.path(self._namespace), event)

    async def execute(self, action: Action) -> None:
        match action:
            case CreateDriver(attempt, producers, joined):
                assert self._blueprint
                job = await within_namespace(self._api, self._blueprint)
                await self._create(before_preflight(job, attempt, producers, secrets.token_hex(32), joined))
            case QueueDriver(held):
                assert self._blueprint
                labels = self._blueprint.labels(without=()) | {kinds.QUEUE_LABEL: self._blueprint.queue}
                names = (name for name in (kinds.QUEUE_LABEL, kinds.PRIORITY_LABEL) if name in labels)
                await self._patch(kinds.JOB, [_set_label("", name, labels[name]) for name in names], held.name)
            case HandOver(cluster, attempt):
                # Kueue compares the pods' containers with those that it admitted, and not their labels.
                groups = ["headGroupSpec", *(f"workerGroupSpecs/{index}" for index in range(cluster.groups))]
                parts = ["", *(f"/spec/{group}/template" for group in groups)]
                patch = [_set_label(part, kinds.ATTEMPT_LABEL, str(attempt)) for part in parts]
                await self._patch(kinds.RAYCLUSTER, patch, cluster.name)
            case CreateCluster(attempt, producers):
                assert self._blueprint
                job = await within_namespace(self._api, self._blueprint)
                await self._create(after_preflight(job, attempt, producers))
            case Resize(cluster, producers, leaving):
                # The list of groups is atomic, so applying the whole spec would undo what Kueue wrote into it.
                group = f"/spec/workerGroupSpecs/{cluster.producer_group}"
                patch = [
                    _op("test", f"{group}/groupName", PRODUCER),
                    *([_op("test", "/spec/suspend", True)] if cluster.suspended else []),
                    _op("add", f"{group}/replicas", producers),
                    _op("add", f"{group}/scaleStrategy", {"workersToDelete": list(leaving)}),
                ]
                await self._patch(kinds.RAYCLUSTER, patch, cluster.name)
            case PatchAutoscaleBounds(driver, bounds):
                path = f"/metadata/annotations/{kinds.AUTOSCALE_ANNOTATION.replace('/', '~1')}"
                await self._patch(kinds.POD, [_op("add", path, bounds)], driver.name)
            case StopDriver(pod):
                # Past this deadline the kubelet sends SIGTERM, waits the grace period, and keeps the pod.
                await self._patch(kinds.POD, [_op("add", "/spec/activeDeadlineSeconds", 1)], pod.name)
            case Delete(kind, child, grace_seconds):
                await self._delete(kind, child.name, {"uid": child.uid}, grace_seconds)
            case DeleteJob():
                await self._delete(self._kind, self._job["name"], {"resourceVersion": self._job["resourceVersion"]})

    async def _create(self, children: list[Body]) -> None:
        for child in children:
            kind = _CHILD_KINDS[child["kind"]]
            try:
                # Strict, so that a misspelt field in a pod template is an error and not ignored.
                created = await self._api.request("POST", kind.path(self._namespace), child, fieldValidation="Strict")
            except ApiError as error:
                if error.code == 404:  # which is no sign of a stale cache here
                    raise ApiError(400, f"This cluster has no {kind.name} of {kind.api_version}") from None
                if error.code != 409 or "already exists" not in str(error):
                    raise
                if kind not in _WATCHED:
                    continue  # its name says that it is this job's own, from an earlier try
                created = await self._api.request("GET", kind.path(self._namespace, child["metadata"]["name"]))
                owner = created["metadata"].get("labels", {}).get(kinds.JOB_LABEL)
                if owner != child["metadata"]["labels"][kinds.JOB_LABEL]:
                    raise ApiError(403, f"{error}, and is not this job's. Delete it or rename the job") from None
            if kind in _WATCHED:
                self._cache.put(kind, created)

    async def _patch(self, kind: Kind, patch: list[Body], *name: str) -> Body:
        body = await self._api.request("PATCH", kind.path(self._namespace, *name), patch)
        self._cache.put(kind, body)
        return body

    async def _delete(self, kind: Kind, name: str, preconditions: Body, grace_seconds: int = 0) -> None:
        options = {"propagationPolicy": "Background", "preconditions": preconditions}
        grace = {"gracePeriodSeconds": grace_seconds} if kind is kinds.POD else {}
        await self._api.request("DELETE", kind.path(self._namespace, name), options | grace)
