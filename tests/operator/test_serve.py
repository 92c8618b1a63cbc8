"""The operator's process on a real API server, with the chart's rights. tests/e2e adds KubeRay and a node."""

import pytest
import urllib3
from kubernetes.aio import client, config

from rljob_api.pods import PodNeed
from rljob_operator.children.blueprint import Blueprint
from rljob_operator.kube.client import Api
from rljob_operator.kube.informer import Cache
from rljob_operator.kube.kinds import JOB, JOB_LABEL, POD, RLJOB, ROLE_LABEL
from rljob_operator.kube.objects import read_pod
from rljob_operator.policy.actions import CreateDriver, Delete
from rljob_operator.reconcile import Executor
from rljob_operator.settings import Settings
from rljob_operator.sizing import LIMIT_RANGE
from support.kube import operator, rljob, rlprofile, until
from support.tiny import make_spec

SECURITY = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
CONFINED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
UNTENDED = {"nodeName": "lost", "containers": [{"name": "main", "image": "-", "securityContext": SECURITY | CONFINED}]}


@pytest.fixture(scope="module")
def served(admin, tmp_path_factory):
    """A namespace, with an operator that is confined to it."""
    kube, off = admin.new_namespace("served"), {"enabled": False}
    values = {"namespaces": ["served"], "crds": off, "userRoles": off, "admissionPolicy": off}
    kube.helm("install", "rljob", values=values)
    kube.folder = tmp_path_factory.mktemp("operator")
    with operator(kube, kube.folder) as process:
        kube.metrics = lambda: urllib3.request("GET", f"http://127.0.0.1:{process.port}/metrics").data.decode()
        yield kube
        process.terminate()
        assert process.wait(30) == 0


def test_without_kuberay_a_job_says_so_and_makes_nothing(served, kube):
    kube.create(rljob("elsewhere"))
    served.create(rljob("waits"))
    assert "Install KubeRay" in served.told("waits", "KubeRayMissing")
    assert not served.list(JOB)
    assert "phase" not in kube.status("elsewhere")


def test_a_pool_that_the_operator_lacks_is_named(served):
    served.create(rljob("pool", consumers={"pool": "h100"}))
    assert "spec.consumers.pool is 'h100'" in served.told("pool", "UnknownPool")


def test_a_profile_is_served_beside_a_job_of_its_name(served):
    served.create(rljob("twin"))
    served.create(rlprofile("twin", suspend=True))
    served.kubectl("wait", "rlprofiles.rljob.dev/twin", "--for=condition=Suspended")
    served.wait("twin", phase="Pending")
    until(lambda: 'rljob_operator_jobs{kind="RLProfile",phase="Suspended"} 1.0' in served.metrics())
    assert "rljob_operator_reconcile_seconds_count 0.0" not in served.metrics()
    served.kubectl("delete", "rlprofiles.rljob.dev/twin")
    until(lambda: "twin.profile" not in served.metrics())


def test_suspend_resume_and_delete(served):
    served.create(rljob("life", suspend=True))
    served.kubectl("wait", "rljobs.rljob.dev/life", "--for=condition=Suspended")
    assert served.kubectl("get", "rljobs.rljob.dev/life", "--no-headers").split()[:2] == ["life", "Suspended"]
    served.edit("life", suspend=False)
    resumed = served.wait("life", phase="Pending")
    assert {each["type"]: each["status"] for each in resumed["conditions"]}["Suspended"] == "False"
    served.request("DELETE", RLJOB.path(served.namespace, "life"))
    assert not served.answers(RLJOB.path(served.namespace, "life"))  # no finalizer holds it


async def execute(served, action, blueprint=None):
    """With the operator's rights."""
    configuration = client.Configuration()
    await config.load_kube_config(str(served.folder / "operator.conf"), client_configuration=configuration)
    api = Api(configuration)
    job = {"kind": RLJOB.name, "metadata": {"namespace": served.namespace}}
    await Executor(api, Cache(lambda key: None), job, blueprint).execute(action)
    await api.aclose()


async def test_a_pod_that_no_kubelet_will_end_is_removed_with_the_charts_rights(served):
    served.create({"metadata": {"name": "stuck", "labels": {"role": "producer"}}, "spec": UNTENDED}, POD)
    stuck = read_pod(served.request("DELETE", POD.path(served.namespace, "stuck")))
    assert stuck.deletion_time and served.list(POD)
    await execute(served, Delete(POD, stuck))
    assert not served.list(POD)


def test_a_deleted_jobs_pod_that_never_ran_does_not_wait_out_its_grace_period(served):
    labels = {JOB_LABEL: "deleted", ROLE_LABEL: "consumer"}
    served.create({"metadata": {"name": "joining", "labels": labels}, "spec": UNTENDED}, POD)
    assert read_pod(served.request("DELETE", POD.path(served.namespace, "joining"))).deletion_time
    until(lambda: not served.list(POD), 20)


async def test_an_estimated_request_is_kept_within_the_namespaces_limit(served):
    limits = [{"type": "Container", "default": {"memory": "3Gi"}}]
    served.create({"metadata": {"name": "limits"}, "spec": {"limits": limits}}, LIMIT_RANGE)
    spec = make_spec(storage={"persistentVolumeClaim": "runs"})
    blueprint = Blueprint({"name": "sized", "namespace": served.namespace}, spec, Settings())
    await execute(served, CreateDriver(2, 1), blueprint.sized({"driver": PodNeed(memory=9000)}))
    (container,) = served.list(JOB)[0]["spec"]["template"]["spec"]["containers"]
    served.request("DELETE", JOB.path(served.namespace), {"propagationPolicy": "Background"})
    assert container["resources"]["requests"]["memory"] == "3Gi"
