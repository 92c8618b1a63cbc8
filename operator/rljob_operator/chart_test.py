"""What `helm test` runs: `python -m rljob_operator.chart_test NAMESPACE EXAMPLE PATCH` trains the example job."""

import asyncio
import json
import secrets
import sys
from contextlib import aclosing

from rljob_api import manifest_yaml
from rljob_api.errors import UserError
from rljob_api.status import Status
from rljob_operator.children.strategic_merge import merge
from rljob_operator.kube.client import Api, ApiError
from rljob_operator.kube.kinds import CLAIM, RLJOB, Body

DEADLINE_SECONDS = 1800
KEPT_SECONDS = 3600
POLL_SECONDS = 2


def objects_of(example: str, patch: Body) -> tuple[Body, Body | None]:
    """The job, and its claim unless the patch gives it other storage. A new name makes each test train afresh."""
    objects = manifest_yaml.parse(example, "the example")
    name = json.dumps(objects[1]["metadata"]["name"])
    claim, job = json.loads(json.dumps(objects).replace(name, f'"rljob-test-{secrets.token_hex(3)}"'))
    if "storage" in patch:
        claim = None
        del job["spec"]["storage"], job["spec"]["consumers"]["podTemplate"]
    limits = {"activeDeadlineSeconds": DEADLINE_SECONDS, "ttlSecondsAfterFinished": KEPT_SECONDS, "backoffLimit": 0}
    return job | {"spec": merge(job["spec"] | limits, patch, "tests.spec")}, claim


async def train(api: Api, namespace: str, job: Body, claim: Body | None) -> None:
    """Raises UserError unless the job completes. One that has failed stays for a while, to be looked at."""
    name = job["metadata"]["name"]
    path = RLJOB.path(namespace, name)
    created = await api.request("POST", RLJOB.path(namespace), job, fieldValidation="Strict")
    if claim:
        owner = {"apiVersion": RLJOB.api_version, "kind": RLJOB.name, "name": name, "uid": created["metadata"]["uid"]}
        claim["metadata"]["ownerReferences"] = [owner]
        await api.request("POST", CLAIM.path(namespace), claim)
    try:
        status = await asyncio.wait_for(_follow(api, path, name), DEADLINE_SECONDS)
    except TimeoutError:
        await api.request("DELETE", path)
        raise UserError(
            f"{name} did not end in {DEADLINE_SECONDS} s. The lines above say what it waited for."
        ) from None
    if status.phase != "Complete":
        raise UserError(f"{name} has failed. See `kubectl rljob logs {name} --namespace {namespace}`.")
    print(f"{name} trained {status.step} steps.")
    await api.request("DELETE", path)


async def _follow(api: Api, path: str, name: str) -> Status:
    told = ""
    while True:
        status = Status.model_validate((await api.request("GET", path)).get("status", {}))
        progressing = status.condition("Progressing")
        text = f"{name} is {status.phase}. {progressing.message if progressing else 'No operator has seen it yet.'}"
        if text != told:
            print(text, flush=True)
            told = text
        if status.finished:
            return status
        await asyncio.sleep(POLL_SECONDS)


async def main(namespace: str, example: str, patch: str) -> None:
    async with aclosing(await Api.connect()) as api:
        await train(api, namespace, *objects_of(example, json.loads(patch)))


if __name__ == "__main__":
    try:
        asyncio.run(main(*sys.argv[1:]))
    except (UserError, ApiError) as error:
        sys.exit(f"Error: {error}")
