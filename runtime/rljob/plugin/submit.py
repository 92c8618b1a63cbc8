"""`kubectl rljob submit`."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

from rljob.cli.manifest import portable_document
from rljob.cli.variants import variants_of
from rljob.errors import UserError
from rljob.plugin.jobs import label_of
from rljob.plugin.kubectl import Body, Kubectl, KubectlError
from rljob.plugin.transfer import Connection, amount, connected
from rljob.plugin.uploads import Upload, upload_of
from rljob_api.manifest import local_inputs, other_objects
from rljob_api.pods import Storage
from rljob_api.transfer import uploads_folder

log = logging.getLogger(__name__)

# On the client's side, a copy of the job with its code would have to fit in an annotation.
_APPLY = ("apply", "--server-side", "--force-conflicts")


def submit_jobs(
    kubectl: Kubectl, manifest: Path, name: str | None, overrides: Sequence[str], sweeps: Sequence[str]
) -> None:
    """Nothing is made or uploaded until the API server has accepted every job in a dry run."""
    variants = [each.overrides for each in variants_of(manifest, overrides, sweeps, name)] if sweeps else [overrides]
    prepared = [_prepare(kubectl, manifest, None if sweeps else name, each) for each in variants]
    kubectl = kubectl.within(prepared[0][0]["metadata"]["namespace"])
    for other in other_objects(manifest):
        print(kubectl.run(*_APPLY, body=other), end="")
    sent: set[tuple[str | None, str]] = set()
    for job, uploads in prepared:
        claim = job["spec"]["storage"].get("persistentVolumeClaim")
        if unsent := {folder: upload for folder, upload in uploads.items() if (claim, folder) not in sent}:
            with connected(kubectl, job) as connection:
                for folder, upload in unsent.items():
                    send(connection, folder, upload)
            sent.update((claim, folder) for folder in unsent)
        print(kubectl.run(*_APPLY, "--output=name", body=job).strip(), "submitted", flush=True)
    log.info("To follow it: kubectl rljob logs %s", label_of(prepared[-1][0]))


def send(connection: Connection, folder: str, upload: Upload) -> None:
    """Uploads the files that the folder lacks. One that is there is whole, and has the right content."""
    there = connection.list(folder)
    missing = {name: file for name, file in upload.files.items() if name not in there or there[name].size != file.size}
    if missing:
        log.info("Uploading %s (%s)", upload.place.path, amount([file.size for file in missing.values()]))
        connection.upload(folder, missing)
    else:
        log.info("%s is there already", upload.place.path)


def _prepare(
    kubectl: Kubectl, manifest: Path, name: str | None, overrides: Sequence[str]
) -> tuple[Body, dict[str, Upload]]:
    """The job with the paths that its pods will see, and what to upload to each folder."""
    job = portable_document(manifest, overrides, name)
    storage = Storage.model_validate(job["spec"].get("storage") or {})
    if not (storage.persistent_volume_claim or storage.uri):
        raise UserError(
            f"{manifest} has no storage, which a job on a cluster needs for its files. "
            "Add --set storage.persistentVolumeClaim=CLAIM, or --set storage.uri=s3://BUCKET."
        )
    if not job["metadata"].get("name"):
        raise UserError(f"{manifest} has no metadata.name. Add one, or give --name.")
    placed = kubectl.run("create", "--dry-run=client", "--validate=false", "--output=json", body=job)
    namespace = job["metadata"]["namespace"] = json.loads(placed)["metadata"]["namespace"]
    uploads = {}
    for place in local_inputs(job, manifest, overrides):
        if upload := upload_of(place, job["spec"]):
            folder = f"{uploads_folder(storage, namespace)}/{upload.folder_name}"
            place.section[place.key] = f"{folder}/{upload.inner_path}"
            uploads[folder] = upload
    try:
        kubectl.run(*_APPLY, "--dry-run=server", body=job)
    except KubectlError as error:
        if uploads and "can never change" in str(error):
            raise UserError(f"{error}\nA local file with other content counts as a change. Give --name.") from None
        raise
    return job, uploads
