"""Finds the job that a command names, or what is left to know of one that was deleted."""

import logging
import re
from pathlib import Path

from rljob.errors import UserError
from rljob.plugin.kubectl import Body, Kubectl
from rljob_api.manifest import load_document, validate
from rljob_api.schema import GROUP, NAME_PATTERN, PROFILE_SUFFIX

log = logging.getLogger(__name__)


def label_of(job: Body) -> str:
    """The name by which pods, run folders and these commands know a job."""
    name = job["metadata"]["name"]
    return f"{name}.{PROFILE_SUFFIX}" if job["kind"] == "RLProfile" else name


def find_job(kubectl: Kubectl, label: str) -> Body | None:
    kind, name = _kind_and_name(label)
    return kubectl.get(f"{kind.lower()}s.{GROUP}", name)


def job_to_copy_for(kubectl: Kubectl, label: str, job: Body | None, storage: str | None, manifest: Path | None) -> Body:
    """The job with the storage, image and Secrets to use. `job` is None if it was deleted."""
    kind, name = _kind_and_name(label)
    if manifest:
        job = load_document(manifest)
        validate(job, str(manifest))
    job = job or {"spec": {}}
    place = dict(job["spec"].get("storage") or {})
    if storage:
        place = {"path": place.get("path"), "uri" if "://" in storage else "persistentVolumeClaim": storage}
    if not (place.get("uri") or place.get("persistentVolumeClaim")):
        place["persistentVolumeClaim"] = _only_claim(kubectl, f"{kind} {name}")
    metadata = (job.get("metadata") or {}) | {"name": name}
    return {"kind": kind, "metadata": metadata, "spec": job["spec"] | {"storage": place}}


def _kind_and_name(label: str) -> tuple[str, str]:
    name = label.removesuffix(f".{PROFILE_SUFFIX}")
    if not re.fullmatch(NAME_PATTERN, name):
        raise UserError(f"{label!r} is not a job's name. Give one that `kubectl get rljobs` lists.")
    return "RLJob" if name == label else "RLProfile", name


def _only_claim(kubectl: Kubectl, job: str) -> str:
    claims = [claim["metadata"]["name"] for claim in kubectl.items("persistentvolumeclaims")]
    if len(claims) != 1:
        known = f" The claims here are {', '.join(claims)}." if claims else ""
        raise UserError(
            f"There is no {job} in this namespace. If it was deleted, give its claim or URL with --storage, "
            f"or its file with --manifest.{known}"
        )
    log.info("There is no %s in this namespace. Looking for its run folder on the claim %s.", job, claims[0])
    return claims[0]
