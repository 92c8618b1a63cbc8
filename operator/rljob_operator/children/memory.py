"""What the driver is told of each role's memory, which the chart's defaults and pod templates decide with the spec."""

from contextlib import suppress

from rljob_api.pods import PodMemory, bytes_of
from rljob_operator.children.blueprint import Blueprint
from rljob_operator.children.pod import STORE_SIZE_ENV, pod_template
from rljob_operator.kube.kinds import HEAD, Body


def accelerator_memory(job: Blueprint) -> dict[str, int]:
    sizes = {name: job.pool(role).accelerator_memory for name, role in job.workers.items() if role.gpus}
    return {name: bytes_of(size) for name, size in sizes.items() if size}


def pod_memory(job: Blueprint) -> dict[str, Body]:
    """Each role's `PodMemory`, read off its pod as that will be made."""
    found = {}
    for name, role in job.roles.items():
        if name != HEAD:
            pod = pod_template(job, role, {}, {})["spec"]
            with suppress(ValueError, LookupError, TypeError):  # a template that the API server is to judge
                found[name] = _memory_of(pod).model_dump()
    return found


def _memory_of(pod: Body) -> PodMemory:
    main = pod["containers"][0]
    stated = (main["resources"].get(kind, {}).get("memory") for kind in ("requests", "limits"))
    request, limit = (None if size is None else bytes_of(str(size)) for size in stated)
    store = int({variable["name"]: variable.get("value") for variable in main["env"]}[STORE_SIZE_ENV])
    shared: Body = next((volume for volume in pod["volumes"] if volume["name"] == "shm"), {})
    if size := shared.get("emptyDir", {}).get("sizeLimit"):
        store = min(store, bytes_of(str(size)))
    return PodMemory.within(request or 0, limit, store)
