"""Gives each RLTransfer its pod, reports whether that runs, and removes transfers that nobody uses any more."""

from datetime import UTC, datetime
from typing import Any

from pydantic import ValidationError

from rljob_api import transfer
from rljob_api.job import Spec
from rljob_api.schema import GROUP, VERSION
from rljob_api.transfer import TransferSpec, TransferStatus
from rljob_operator.children.blueprint import Blueprint, Fault
from rljob_operator.children.grants import container_grants
from rljob_operator.children.guard_rails import confine_sidecars
from rljob_operator.children.pod import pod_template
from rljob_operator.kube import kinds
from rljob_operator.kube.client import Api, ApiError
from rljob_operator.kube.informer import WorkQueue
from rljob_operator.kube.kinds import CLAIM, DRIVER, POD, Body, Key, Kind
from rljob_operator.settings import Settings

RLTRANSFER = Kind(transfer.KIND, GROUP, VERSION, transfer.PLURAL)
ROLE = "transfer"

_STARTING_POLL_SECONDS = 0.5
_POLL_SECONDS = 10.0
_KUEUE_GATE = "kueue.x-k8s.io/admission"
_REQUESTS = {"cpu": "50m", "memory": "256Mi"}
_HOPELESS = ("InvalidImageName", "ErrImageNeverPull", "ImagePullBackOff", "CreateContainerConfigError")
# A blueprint needs a whole job. Nothing of this reaches the pod.
_ANY_JOB = {"model": {"name": "none"}, "training": {"steps": 1}, "agent": {"environment": {"class": "none:None"}}}
_IDLE = f"""
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
open({transfer.ACTIVITY_FILE!r}, "a").close()
while time.time() < os.path.getmtime({transfer.ACTIVITY_FILE!r}) + {transfer.IDLE_SECONDS}:
    time.sleep(5)
"""


def blueprint_of(request: Body, settings: Settings) -> Blueprint:
    """The job that a transfer describes, held to the same rules as a real one. Raises Fault."""
    try:
        spec = TransferSpec.model_validate(request["spec"])
        job = Spec.model_validate(_ANY_JOB | spec.model_dump(exclude_unset=True, exclude={"job", "labels"}))
    except ValidationError as error:
        raise Fault("InvalidSpec", f"The transfer's spec is invalid: {error}") from None
    blueprint = Blueprint(request["metadata"] | {"name": spec.job, "labels": spec.labels}, job, settings)
    blueprint.cache = None  # a copy does not need it, and it might tie the pod to another node
    blueprint.check()
    return blueprint


def transfer_pod(request: Body, job: Blueprint, holder: Body | None = None) -> Body:
    """The driver's pod, made small and idle. `holder` is a pod whose node has the only access to the claim."""
    own = {"spec": {"containers": [{"name": kinds.MAIN_CONTAINER}]}}
    template = pod_template(job, job.roles[DRIVER], job.labels(), own)
    template = confine_sidecars(job, template, baseline={"spec": {"containers": []}})  # the chart's too
    pod = template["spec"] | {"restartPolicy": "Never", "terminationGracePeriodSeconds": 1}
    pod.pop("priorityClassName", None)  # a copy is no reason to preempt
    main = pod["containers"][0]
    for field in ("args", "livenessProbe", "readinessProbe", "startupProbe"):
        main.pop(field, None)
    main["command"] = ["python", "-c", _IDLE]
    main["env"] = [variable for variable in main["env"] if variable["name"] != "RAY_AUTH_TOKEN"]  # it has no Secret
    main["resources"] = {"requests": _REQUESTS, "limits": _cpu_and_memory(main, "limits")}  # a quota may demand limits
    # An init container of the job's might prepare its data again, under a running job. A sidecar may be its proxy.
    patches = (job.spec.pod_template or {}, job.spec.driver.pod_template or {})
    jobs_own = {each.get("name") for patch in patches for each in (patch.get("spec") or {}).get("initContainers") or []}
    first = pod.get("initContainers", [])
    pod["initContainers"] = [each for each in first if each["name"] not in jobs_own or "restartPolicy" in each]
    pod.pop("resourceClaims", None)
    for field in ("initContainers", "containers"):
        pod[field] = [_without_devices(each) for each in pod[field] if _may_be_entered(job, template["spec"], each)]
    if holder:
        node = {"key": "metadata.name", "operator": "In", "values": [holder["spec"]["nodeName"]]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchFields": [node]}]}}
        pod |= {"affinity": {"nodeAffinity": required}, "tolerations": holder["spec"].get("tolerations", [])}
        pod.pop("nodeSelector", None)
    # With a job's labels it would be taken for one of that job's pods.
    labels = {key: value for key, value in template["metadata"]["labels"].items() if key not in job.selector}
    name, namespace, uid = (request["metadata"][key] for key in ("name", "namespace", "uid"))
    owner = {"apiVersion": RLTRANSFER.api_version, "kind": RLTRANSFER.name, "name": name, "uid": uid}
    metadata = {
        "name": name,
        "namespace": namespace,
        "labels": labels | {kinds.ROLE_LABEL: ROLE},
        "annotations": template["metadata"].get("annotations", {}),
        "ownerReferences": [owner | {"controller": True}],
    }
    return {"apiVersion": POD.api_version, "kind": POD.name, "metadata": metadata, "spec": pod}


def _may_be_entered(job: Blueprint, pod: Body, container: Body) -> bool:
    """`exec` reaches every container of a pod, so the chart's own may have no more than the job could give one."""
    own = set(container_grants(job, job.roles[DRIVER], pod, pod["containers"][0]))
    further = set(container_grants(job, job.roles[DRIVER], pod, container)) - own
    return all(grant.rail == "images" or job.guard_rails.allows(grant.rail, grant.subject) for grant in further)


def _without_devices(container: Body) -> Body:
    return container | {"resources": {kind: _cpu_and_memory(container, kind) for kind in ("requests", "limits")}}


def _cpu_and_memory(container: Body, kind: str) -> Body:
    return {name: amount for name, amount in container.get("resources", {}).get(kind, {}).items() if name in _REQUESTS}


def status_of(pod: Body, job: Blueprint) -> TransferStatus:
    status = pod.get("status", {})
    main: Body = next(
        (each for each in status.get("containerStatuses", []) if each["name"] == kinds.MAIN_CONTAINER), {}
    )
    state = main.get("state", {})
    if "terminated" in state or status.get("phase") in ("Succeeded", "Failed"):
        ended = state.get("terminated", status)
        return TransferStatus(phase="Failed", message=f"Its pod has ended. {ended.get('message', '')}".strip())
    if "running" in state:
        return TransferStatus(phase="Ready", folder=job.run_folder)
    waiting = state.get("waiting", {})
    if waiting.get("reason") in _HOPELESS:
        return TransferStatus(phase="Failed", message=f"Its pod cannot start: {waiting.get('message', '')}")
    if _is_gated(pod):
        if not (queue := pod["metadata"]["labels"].get(kinds.QUEUE_LABEL)):
            remedy = "Give the job a scheduling.queue, or create a LocalQueue named default."
            return TransferStatus(phase="Failed", message=f"Kueue holds every pod here that has no queue. {remedy}")
        return TransferStatus(message=f"Its pod waits for Kueue, in the queue {queue}.")
    for condition in status.get("conditions", []):
        if (condition["type"], condition["status"]) == ("PodScheduled", "False"):
            return TransferStatus(message=f"Its pod cannot be scheduled: {condition.get('message', '')}")
    return TransferStatus()


def _is_gated(pod: Body) -> bool:
    return any(gate["name"] == _KUEUE_GATE for gate in pod["spec"].get("schedulingGates", []))


class Transfers:
    """The controller. Transfers are few and brief, so it asks the API server and keeps no cache."""

    def __init__(self, api: Api, settings: Settings) -> None:
        self._api = api
        self._settings = settings
        self._queue = WorkQueue()

    async def on_event(self, *, event: Any, **_: Any) -> None:
        metadata = event["object"]["metadata"]
        self._queue.add(Key(metadata["namespace"], metadata["name"]))

    async def run(self) -> None:
        await self._queue.work(self._reconcile)

    async def _reconcile(self, key: Key) -> float | None:
        path = RLTRANSFER.path(*key)
        request = await self._api.find(path)
        if request is None:
            return None
        before = TransferStatus.model_validate(request.get("status", {}))
        status = before
        if before.phase != "Failed":
            try:
                status = await self._advance(request, may_create=before.phase == "Pending")
            except Fault as fault:
                status = TransferStatus(phase="Failed", message=str(fault))
        age = (datetime.now(UTC) - datetime.fromisoformat(request["metadata"]["creationTimestamp"])).total_seconds()
        uid = request["metadata"]["uid"]  # the name may be another transfer's by now
        if status.phase != "Ready" and (before.phase == "Ready" or age > transfer.START_SECONDS):
            await self._api.request("DELETE", path, {"preconditions": {"uid": uid}})
            return None
        if status != before:
            same = {"op": "test", "path": "/metadata/uid", "value": uid}
            update = {"op": "add", "path": "/status", "value": status.model_dump()}
            await self._api.request("PATCH", f"{path}/status", [same, update])
        return _STARTING_POLL_SECONDS if status.phase == "Pending" else _POLL_SECONDS

    async def _advance(self, request: Body, may_create: bool) -> TransferStatus:
        job = blueprint_of(request, self._settings)
        path = POD.path(job.namespace, request["metadata"]["name"])
        pod = await self._api.find(path)
        if pod is None:
            if may_create:
                await self._create(request, job)
            return TransferStatus()
        if all(owner["uid"] != job.uid for owner in pod["metadata"].get("ownerReferences", [])):
            return TransferStatus(message=f"An earlier pod named {pod['metadata']['name']} is still there.")
        # Only a pod that Kueue holds anyway joins the queue, where it may wait behind jobs.
        if _is_gated(pod) and kinds.QUEUE_LABEL not in pod["metadata"]["labels"] and job.queue:
            label = f"/metadata/labels/{kinds.QUEUE_LABEL.replace('/', '~1')}"
            await self._api.request("PATCH", path, [{"op": "add", "path": label, "value": job.queue}])
            return TransferStatus()
        return status_of(pod, job)

    async def _create(self, request: Body, job: Blueprint) -> None:
        holder = None
        for name in job.claims(job.roles[DRIVER]).values():
            claim = await self._api.find(CLAIM.path(job.namespace, name))
            if claim is None:
                raise Fault("MissingClaim", f"There is no claim {name} in {job.namespace}. Create it, or name another.")
            if "ReadWriteMany" not in claim["spec"]["accessModes"]:
                holder = holder or await self._holder_of(job.namespace, name)
        try:
            await self._api.request("POST", POD.path(job.namespace), transfer_pod(request, job, holder))
        except ApiError as error:
            if error.code not in (400, 403, 422):
                raise
            raise Fault("PodRefused", f"The cluster refuses its pod: {error}") from None

    async def _holder_of(self, namespace: str, claim: str) -> Body | None:
        async for page in self._api.pages(POD, namespace, None):
            for pod in page["items"]:
                volumes = pod["spec"].get("volumes", [])
                mounts = any(each.get("persistentVolumeClaim", {}).get("claimName") == claim for each in volumes)
                if mounts and pod["spec"].get("nodeName") and pod["status"]["phase"] in ("Pending", "Running"):
                    return pod
        return None
