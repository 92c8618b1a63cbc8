"""What the driver is told of each role's memory, which the chart's defaults and pod templates decide with the spec."""

from contextlib import suppress

from rljob_api.pods import MAX_NEED, MIB, PodMemory, PodNeed, bytes_of
from rljob_operator.children.blueprint import Blueprint
from rljob_operator.children.pod import STORE_SIZE_ENV, TEMPLATE_ERRORS, draft_pod
from rljob_operator.kube.kinds import DRIVER, HEAD, Body


def accelerator_memory(job: Blueprint) -> dict[str, int]:
    sizes = {name: job.pool(role).accelerator_memory for name, role in job.workers.items() if role.gpus}
    return {name: bytes_of(size) for name, size in sizes.items() if size}


def pod_memory(job: Blueprint) -> dict[str, Body]:
    """Each role's `PodMemory`, read off its pod as that would be made for no need, and for the greatest."""
    smallest = job.sized(None)
    largest = job.sized(dict.fromkeys(job.workers, PodNeed(memory=MAX_NEED, store=MAX_NEED)))
    found = {}
    for name, role in job.roles.items():
        if name != HEAD:
            ends = (job, job) if name == DRIVER else (smallest, largest)  # the driver's pod is made before its estimate
            with suppress(*TEMPLATE_ERRORS):  # which making the pod reports, or else the API server
                least, most = (memory_of(draft_pod(end, role)) for end in ends)
                reach = {
                    "request_follows": most.request > least.request,
                    "largest_store": min(most.store, MAX_NEED * MIB),
                }
                found[name] = least.model_copy(update=reach).model_dump()
    return found


def memory_of(pod: Body) -> PodMemory:
    main = pod["containers"][0]
    stated = (main["resources"].get(kind, {}).get("memory") for kind in ("requests", "limits"))
    request, limit = (None if size is None else bytes_of(str(size)) for size in stated)
    store = int({variable["name"]: variable.get("value") for variable in main["env"]}[STORE_SIZE_ENV])
    shared: Body = next((volume for volume in pod["volumes"] if volume["name"] == "shm"), {})
    if size := shared.get("emptyDir", {}).get("sizeLimit"):
        store = min(store, bytes_of(str(size)))
    return PodMemory.within(request or 0, limit, store)
