"""A running job that comes to break a guard rail, and requests that follow from the driver's estimate."""

import pytest

from rljob_operator.kube.kinds import RLJOB
from support.kube import until
from support.stand_in_jobs import READY, stand_in

pytestmark = [pytest.mark.e2e, pytest.mark.nightly]

NEEDS = {"consumer": {"memory": 9000, "store": 3000, "disk": 7000}, "stranger": {"memory": 1}}


def test_a_running_job_outlives_a_new_rail_but_does_not_start_again(kube):
    program = READY.replace('"stage": "Starting"', f'"stage": "Starting", "needs": {NEEDS}')
    kube.create(stand_in("old", program, consumers={"resources": {"requests": {"cpu": "50m"}}}))
    (consumer,) = until(lambda: kube.pods("old", "consumer"), 120)
    requests = consumer["spec"]["containers"][0]["resources"]["requests"]
    assert (requests["memory"], requests["ephemeral-storage"]) == ("9000Mi", "7000Mi")
    assert list(kube.status("old")["attempt"]["needs"]) == ["consumer"]

    # A label can change while a job runs, so this is as if a rail had been added.
    label = {"metadata": {"labels": {"azure.workload.identity/use": "true"}}}
    kube.request("PATCH", RLJOB.path(kube.namespace, "old"), label)
    kube.edit("old", producers={"replicas": 2})
    until(lambda: len(kube.pods("old", "producer")) == 2, 60)
    assert [pod["metadata"]["uid"] for pod in kube.pods("old", "consumer")] == [consumer["metadata"]["uid"]]
    assert "ending" not in kube.status("old")["attempt"]

    kube.edit("old", suspend=True)
    kube.wait("old", phase="Suspended", seconds=90)
    kube.edit("old", suspend=False)
    assert "guardRails.allowTokens" in kube.told("old", "GuardRail")
    assert not kube.pods("old", "consumer") and kube.status("old")["attempt"]["number"] == 1
