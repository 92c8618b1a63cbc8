"""Requests from the estimate, in namespaces that would refuse them, on a real API server with the chart's rights."""

import pytest
from kubernetes.aio import client, config

from rljob_api.job import Spec
from rljob_api.pods import PodNeed
from rljob_operator.children.blueprint import Blueprint
from rljob_operator.children.pod import pod_template
from rljob_operator.kube.client import Api, ApiError
from rljob_operator.kube.informer import Cache
from rljob_operator.kube.kinds import JOB, POD
from rljob_operator.policy.actions import CreateDriver
from rljob_operator.reconcile import Executor
from rljob_operator.settings import Settings
from rljob_operator.sizing import LIMIT_RANGE, LOCAL_QUEUES
from support.kube import rljob, until, write_kubeconfig

NEED = PodNeed(memory=40_000, store=30_000, disk=20_000)
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def sized_job(kube, name="job", **settings):
    spec = Spec.model_validate(rljob()["spec"])
    return Blueprint({"name": name, "namespace": kube.namespace}, spec, Settings(**settings)).sized({"driver": NEED})


@pytest.fixture
async def requests(admin, kube, tmp_path):
    """What the pod of a job's driver requests, once the operator has made the Job and the API server takes the pod."""
    token = admin.request("POST", "/api/v1/namespaces/rljob/serviceaccounts/rljob-operator/token", {})["status"]
    path = write_kubeconfig(tmp_path / "operator.conf", admin.config.host, admin.config.ssl_ca_cert, token["token"])
    configuration = client.Configuration()
    await config.load_kube_config(str(path), client_configuration=configuration)
    api = Api(configuration)

    async def find(job):
        body = {"kind": job.kind.name, "metadata": job.metadata}
        await Executor(api, Cache(lambda key: None), body, job).execute(CreateDriver(1, 1, None))
        template = kube.request("GET", JOB.path(kube.namespace, job.driver_name(1)))["spec"]["template"]
        pod = kube.create({"metadata": {"name": "pod"}, "spec": template["spec"]}, POD, dryRun="All")
        return pod["spec"]["containers"][0]["resources"]["requests"]

    yield find
    await api.aclose()


async def test_a_limit_range_bounds_the_estimate(kube, requests):
    bounds = {"type": "Container", "max": {"memory": "16Gi"}, "min": {"ephemeral-storage": "30Gi"}}
    kube.create({"metadata": {"name": "bounds"}, "spec": {"limits": [bounds]}}, LIMIT_RANGE)
    job = sized_job(kube)
    unbounded = {"metadata": {"name": "pod"}, "spec": pod_template(job, job.roles["driver"], {}, {})["spec"]}
    with pytest.raises(ApiError, match=r"memory|ephemeral-storage"):
        kube.create(unbounded, POD, dryRun="All")
    assert await requests(job) == {"cpu": "250m", "memory": "16Gi", "ephemeral-storage": "30Gi"}


async def test_a_job_that_the_default_queue_will_take_requests_no_disk(kube, requests):
    assert (await requests(sized_job(kube, "before")))["ephemeral-storage"] == "20000Mi"
    kind = LOCAL_QUEUES[0]
    version = {"name": kind.version, "served": True, "storage": True, "schema": {"openAPIV3Schema": {"type": "object"}}}
    names = {"kind": kind.name, "plural": kind.plural}
    definition = {"group": kind.group, "scope": "Namespaced", "names": names, "versions": [version]}
    kube.request("POST", CRDS, {"metadata": {"name": f"{kind.plural}.{kind.group}"}, "spec": definition})
    until(lambda: kube.answers(kind.path(kube.namespace)))
    kube.create({"apiVersion": kind.api_version, "kind": kind.name, "metadata": {"name": "default"}}, kind)
    assert await requests(sized_job(kube)) == {"cpu": "250m", "memory": "40000Mi"}
    covered = sized_job(kube, "covered", defaults={"requestsFromEstimate": {"diskInQueues": True}})
    assert (await requests(covered))["ephemeral-storage"] == "20000Mi"
    kube.request("DELETE", f"{CRDS}/{kind.plural}.{kind.group}")
