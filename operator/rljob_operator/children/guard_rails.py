"""Holds a job to the chart's `guardRails`. A pod may have what the administrator's templates alone would give it."""

from collections.abc import Iterable

from pydantic.alias_generators import to_camel

from rljob_operator.children.blueprint import Blueprint, Fault, Role
from rljob_operator.children.devices import NO_GPUS, has_accelerators
from rljob_operator.children.grants import (
    Grant,
    container_grants,
    containers_of,
    leaves_namespace,
    mounted_volumes,
    pod_grants,
)
from rljob_operator.children.strategic_merge import merge
from rljob_operator.kube.kinds import MAIN_CONTAINER, Body
from rljob_operator.settings import matches

UNPRIVILEGED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


def check_spec(job: Blueprint) -> None:
    """Raises Fault for what the spec asks for outside its pods' templates."""
    _refuse(job, "spec.storage", _storage_grants(job), editable=False)
    if job.spec.tracking.tensorboard and (path := job.spec.tracking.tensorboard.path):
        _refuse(job, "spec.tracking.tensorboard.path", _folder_grants(job, path))
    if job.spec.image:
        _refuse(job, "spec.image", [Grant("images", f"use the image {job.spec.image}", job.spec.image)])
    for agent in job.spec.data.agents(job.spec.agent).values():
        if agent.container and (image := agent.container.image):
            _refuse(job, "agent.container", [Grant("images", f"use the image {image}", image)])


def _storage_grants(job: Blueprint) -> Iterable[Grant]:
    uri = (job.spec.storage.uri or "").rstrip("/")
    path = job.spec.storage.path
    if path and not path.startswith(f"{job.namespace}/"):
        yield Grant("allow_any_storage_path", f"write to the path '{path}', which is not in {job.namespace}/")
    # After ? or #, fsspec may drop the rest of a URL, and with it the namespace's folder.
    if _is_indirect(job.run_folder) or "?" in uri or "#" in uri:
        yield Grant("allow_any_storage_path", f"write to {job.run_folder}, in which '..', '::', ? or # leads elsewhere")
    if uri:
        yield Grant("storage_uris", f"write to {uri}", uri)


def _folder_grants(job: Blueprint, folder: str) -> Iterable[Grant]:
    """For a path or a URL that the job writes to besides its run folder."""
    uri = f"{job.spec.storage.uri.rstrip('/')}/" if job.spec.storage.uri else None
    path = folder.removeprefix("file://")
    is_beside = uri and f"{folder}/".startswith(uri) and not folder.startswith(f"{uri}{job.namespace}/")
    if _is_indirect(folder) or is_beside or (path.startswith("/") and leaves_namespace(job, path)):
        yield Grant("allow_any_storage_path", f"write to {folder}, which is not in the folder {job.namespace}/")
    own_folders = [f"{root}/{job.namespace}/*" for root in job.guard_rails.storage_uris]
    if "://" in path and not matches(own_folders, folder):
        yield Grant("storage_uris", f"write to {folder}", folder)
        if not job.guard_rails.allows("storage_uris", ""):  # which only the pattern * does
            yield Grant("allow_any_storage_path", f"write to {folder}, which is in no folder {job.namespace}/")


def _is_indirect(location: str) -> bool:
    """Whether a location may lead elsewhere than it seems to. With `::`, fsspec chains file systems."""
    return ".." in location.split("/") or "::" in location


def confine_sidecars(job: Blueprint, template: Body, baseline: Body) -> Body:
    """Gives the sidecars that the job has added or changed what they must have, unless they say otherwise."""
    if job.guard_rails.allow_privileged:
        return template
    pod = template["spec"]

    def confined(container: Body) -> Body:
        if container["name"] == MAIN_CONTAINER or _is_untouched(container, pod, baseline["spec"]):
            return container
        defaults: Body = {} if has_accelerators(job, container) else {"env": [NO_GPUS]}
        if not container.get("securityContext", {}).get("privileged"):  # which the API server refuses beside these
            defaults["securityContext"] = UNPRIVILEGED
        return merge(defaults, container, container["name"])

    lists = {
        field: [confined(each) for each in pod[field]] for field in ("initContainers", "containers") if field in pod
    }
    return template | {"spec": pod | lists}


def check_pod(job: Blueprint, role: Role, template: Body, baseline: Body) -> None:
    """Raises Fault for what `template` grants beyond `baseline`, which is the same pod without the job's settings."""
    pod = template["spec"]
    plain = baseline["spec"]
    where = f"pods of spec.{role.field}"
    allowed = set(pod_grants(role, baseline))
    _refuse(job, f"The {where}", (grant for grant in pod_grants(role, template) if grant not in allowed))
    if (runtime := plain.get("runtimeClassName")) and pod.get("runtimeClassName") != runtime:
        _refuse(job, f"The {where}", [Grant("allow_privileged", f"leave the runtime class {runtime}")])
    if pod == plain:
        return

    # The job's code runs in the main container, so that one's grants are the job's. Any other container of the
    # administrator's keeps its own only while the job leaves it as it is.
    allowed = set(container_grants(job, role, plain, plain["containers"][0]))
    for container in containers_of(pod):
        kept = set(container_grants(job, role, plain, container)) if _is_untouched(container, pod, plain) else ()
        grants = (each for each in container_grants(job, role, pod, container) if each not in allowed)
        _refuse(job, f"Container '{container['name']}' in the {where}", (each for each in grants if each not in kept))


def _is_untouched(container: Body, pod: Body, plain: Body) -> bool:
    """Whether a container of `pod` is one of the administrator's, as it is in `plain`."""
    return any(_surroundings(pod, container) == _surroundings(plain, each) for each in containers_of(plain))


def _surroundings(pod: Body, container: Body) -> object:
    """All that decides which code a container runs, and who can reach into it."""
    return container, mounted_volumes(pod, container), pod.get("shareProcessNamespace")


def _refuse(job: Blueprint, who: str, grants: Iterable[Grant], editable: bool = True) -> None:
    for grant in grants:
        is_default_image = grant.rail == "images" and grant.subject == job.settings.defaults.image
        if not (is_default_image or job.guard_rails.allows(grant.rail, grant.subject)):
            what = f"{who} would {grant.words}. The cluster's guard rails refuse that."
            remedy = f"Change it, or ask the administrator for the chart's guardRails.{to_camel(grant.rail)}."
            raise Fault("GuardRail", f"{what} {remedy}", editable)
