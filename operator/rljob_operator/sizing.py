"""Keeps the requests that follow from the estimate to what a job's namespace admits."""

import math

from rljob_api.pods import MAX_NEED, MIB, PodNeed, bytes_of
from rljob_operator.children.blueprint import Blueprint
from rljob_operator.kube.client import Api
from rljob_operator.kube.kinds import WORKLOADS, Body, Kind

LIMIT_RANGE = Kind("LimitRange", "", "v1", "limitranges")
LOCAL_QUEUES = [Kind("LocalQueue", kind.group, kind.version, "localqueues") for kind in WORKLOADS]


async def within_namespace(api: Api, job: Blueprint) -> Blueprint:
    """The job with no need that would have its pods refused, or keep them in a queue for ever."""
    if not job.needs:
        return job
    ranges = (await api.request("GET", LIMIT_RANGE.path(job.namespace)))["items"]
    bounds = [each for item in ranges for each in item["spec"]["limits"] or [] if each["type"] == "Container"]
    needs = {role: _within_bounds(need, bounds) for role, need in job.needs.items()}
    queues_cover_disk = job.settings.defaults.requests_from_estimate.disk_in_queues
    if not queues_cover_disk and await _has_default_queue(api, job.namespace):
        needs = {role: need.model_copy(update={"disk": 0}) for role, need in needs.items()}
    return job.sized(needs)


def _within_bounds(need: PodNeed, bounds: list[Body]) -> PodNeed:
    """The API server refuses a request above the limit that a LimitRange gives its container."""
    memory = _clamped(need.memory, "memory", bounds)
    store = need.store if memory >= need.memory else 0  # under such a limit, spilling is better than being killed
    return PodNeed(memory=memory, store=store, disk=need.disk and _clamped(need.disk, "ephemeral-storage", bounds))


def _clamped(mebibytes: int, resource: str, bounds: list[Body]) -> int:
    def sizes(field: str) -> list[int]:
        return [bytes_of(each[field][resource]) for each in bounds if resource in each.get(field, {})]

    raised = max([mebibytes, *(math.ceil(size / MIB) for size in sizes("min"))])
    return min([raised, MAX_NEED, *(size // MIB for size in sizes("default"))])


async def _has_default_queue(api: Api, namespace: str) -> bool:
    """Kueue gives a job that names no queue to the LocalQueue named `default`."""
    return any([await api.find(kind.path(namespace, "default")) for kind in LOCAL_QUEUES])
