"""How a role's pods get their accelerators: as a device plugin's resource, or by dynamic resource allocation (DRA)."""

from rljob_operator.children.blueprint import Blueprint, Role, digest
from rljob_operator.kube.kinds import CLAIM_TEMPLATE, MAIN_CONTAINER, Body

VISIBLE_DEVICES_ENV = "NVIDIA_VISIBLE_DEVICES"
NO_GPUS = {"name": VISIBLE_DEVICES_ENV, "value": "void"}  # a CUDA image would see all of its node's

_CLAIM = "accelerators"


def claim_templates(job: Blueprint) -> list[Body]:
    """A ResourceClaimTemplate for each device class and number of accelerators that a pod asks for."""
    wanted = {(job.pool(role).device_class, role.gpus) for role in job.workers.values()}
    templates = []
    for device_class, count in sorted((name, count) for name, count in wanted if name and count):
        exactly = {"deviceClassName": device_class, "allocationMode": "ExactCount", "count": count}
        spec = {"devices": {"requests": [{"name": _CLAIM, "exactly": exactly}]}}
        templates.append(job.child(CLAIM_TEMPLATE, _template_name(job, device_class, count)) | {"spec": {"spec": spec}})
    return templates


def _template_name(job: Blueprint, device_class: str, count: int) -> str:
    """A template cannot be changed, so its name follows from what it asks for."""
    return f"{job.name}-{digest(f'{job.uid} {device_class} {count}')}"


def accelerators(job: Blueprint, role: Role) -> Body:
    """The part of a pod's spec that asks for the role's `gpus`."""
    if not role.gpus:
        return {}
    pool = job.pool(role)
    if pool.device_class:
        templates = {_CLAIM: _template_name(job, pool.device_class, role.gpus)}
    elif pool.resource_claim_template:
        templates = {f"{_CLAIM}-{index}": pool.resource_claim_template for index in range(role.gpus)}
    else:
        count = {pool.accelerator: str(role.gpus)}
        return {"containers": [{"name": MAIN_CONTAINER, "resources": {"requests": count, "limits": count}}]}
    return {
        "containers": [{"name": MAIN_CONTAINER, "resources": {"claims": [{"name": name} for name in templates]}}],
        "resourceClaims": [{"name": name, "resourceClaimTemplateName": each} for name, each in templates.items()],
    }


def plugin_names_gpus(job: Blueprint, role: Role) -> bool:
    """Whether a device plugin sets VISIBLE_DEVICES_ENV for the role. A DRA driver passes devices in without it."""
    pool = job.pool(role)
    if not role.gpus or pool.uses_claims:
        return False
    # A job's own pool may name any cheap resource as its accelerator.
    return _is_accelerator(job, pool.accelerator) or job.guard_rails.allow_privileged


def has_accelerators(job: Blueprint, container: Body) -> bool:
    """Whether it is sure to get one. `devices_of` errs the other way, since the API server rounds 0.9999 up."""
    devices = devices_of(container).items()
    return any(_is_accelerator(job, name) and amount.isdecimal() and int(amount) for name, amount in devices)


def devices_of(container: Body) -> dict[str, str]:
    """The extended resources that a container asks for."""
    resources = container.get("resources", {})
    amounts = resources.get("requests", {}) | resources.get("limits", {})
    return {name: str(amount) for name, amount in amounts.items() if "/" in name and str(amount) != "0"}


def _is_accelerator(job: Blueprint, resource: str) -> bool:
    return resource.startswith("nvidia.com/") or any(pool.accelerator == resource for pool in job.settings.node_pools)
