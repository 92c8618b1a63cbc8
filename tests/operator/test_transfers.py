"""`kubectl rljob` against a real API server and operator, as a user who has only the chart's role. No pod runs."""

import json
import sys
from pathlib import Path

import pytest

from rljob_api import transfer
from rljob_operator.chart_test import objects_of
from rljob_operator.children.blueprint import Fault
from rljob_operator.kube.kinds import CLAIM, JOB_LABEL, POD, QUEUE_LABEL, RLJOB
from rljob_operator.settings import Settings
from rljob_operator.transfers import RLTRANSFER, blueprint_of, status_of, transfer_pod
from support.kube import CHART, ROOT, operator, rljob, until

NAME = transfer.NAMES[0]
STORAGE = {"persistentVolumeClaim": "runs"}


def request(name=NAME, **spec):
    spec = {"job": "job", "storage": STORAGE} | spec
    return {"apiVersion": RLTRANSFER.api_version, "kind": RLTRANSFER.name, "metadata": {"name": name}, "spec": spec}


def pod_of(values=None, **spec):
    body = request(**spec)
    body["metadata"] |= {"namespace": "team", "uid": "1"}
    job = blueprint_of(body, Settings.model_validate(values or {}))
    return transfer_pod(body, job), job


def main(**fields):
    return {"spec": {"containers": [{"name": "main", **fields}]}}


def plugin(kube, *arguments):
    command = (Path(sys.executable).parent / "kubectl-rljob", *arguments, "-n", kube.namespace, "--as=user")
    return kube.run(*command, check=False)


@pytest.fixture(scope="module")
def operated(admin, tmp_path_factory):
    with operator(admin, tmp_path_factory.mktemp("operator")):
        yield


@pytest.fixture
def team(kube):
    kube.kubectl("create", "rolebinding", "user", "--clusterrole=rljob-edit", "--user=user")
    return kube


@pytest.mark.parametrize(
    "spec",
    [
        {"podTemplate": {"spec": {"serviceAccountName": "admin"}}},
        {"podTemplate": {"spec": {"automountServiceAccountToken": True}}},
        {"podTemplate": {"spec": {"volumes": [{"name": "host", "hostPath": {"path": "/"}}]}}},
        {"driver": {"podTemplate": main(securityContext={"privileged": True})}},
        {"driver": {"resources": {"limits": {"nvidia.com/gpu": 1}}}},
        {"storage": STORAGE | {"path": "other/theirs"}},
        {"labels": {"azure.workload.identity/use": "true"}},
    ],
    ids=str,
)
def test_a_transfer_is_held_to_a_jobs_guard_rails(spec):
    with pytest.raises(Fault, match="guard rails"):
        pod_of(**spec)


def test_the_pod_has_the_drivers_access_but_neither_its_size_nor_its_place_in_the_job():
    secret = {"secretRef": {"name": "s3"}}
    driver = {"resources": {"requests": {"cpu": 16}, "limits": {"memory": "64Gi"}}}
    pod, _ = pod_of(envFrom=[secret], image="mine", driver=driver, labels={"team": "a", QUEUE_LABEL: "gpus"})
    (container,) = pod["spec"]["containers"]
    assert (container["image"], container["envFrom"]) == ("mine", [secret])
    assert container["resources"] == {"requests": {"cpu": "50m", "memory": "256Mi"}, "limits": {"memory": "64Gi"}}
    assert pod["metadata"]["labels"] == {"team": "a", "rljob.dev/role": "transfer"}
    assert "secretKeyRef" not in json.dumps(container["env"])


def test_the_pod_has_no_cache_and_does_not_repeat_the_jobs_preparations():
    first = [{"name": "prepare", "image": "a"}, {"name": "proxy", "image": "b", "restartPolicy": "Always"}]
    pod, _ = pod_of(storage=STORAGE | {"cache": "models"}, podTemplate={"spec": {"initContainers": first}})
    assert [container["name"] for container in pod["spec"]["initContainers"]] == ["proxy"]
    assert "models" not in json.dumps(pod["spec"]["volumes"])


@pytest.mark.parametrize("field", ["containers", "initContainers"])
def test_no_container_that_a_user_could_enter_has_the_administrators_privileges(field):
    charts = [
        {"name": "plain", "image": "a"},
        {"name": "root", "image": "a", "securityContext": {"runAsUser": 0}},
        {"name": "privileged", "image": "a", "securityContext": {"privileged": True}},
        {"name": "host", "image": "a", "volumeMounts": [{"name": "host", "mountPath": "/host"}]},
    ]
    template = {"spec": {field: charts, "volumes": [{"name": "host", "hostPath": {"path": "/var/log"}}]}}
    for rails, names in (({"images": ["b"]}, {"plain"}), ({"allowRoot": True}, {"plain", "root"})):
        pod, _ = pod_of({"defaults": {"podTemplate": template}, "guardRails": rails})
        kept = {each["name"]: each for each in pod["spec"][field]}
        assert kept.keys() - {"main"} == names
        assert kept["plain"]["securityContext"]["allowPrivilegeEscalation"] is False


@pytest.mark.parametrize(
    ("state", "phase"),
    [
        ({"waiting": {"reason": "ContainerCreating"}}, "Pending"),
        ({"waiting": {"reason": "CreateContainerConfigError"}}, "Failed"),
        ({"running": {}}, "Ready"),
        ({"terminated": {"exitCode": 0}}, "Failed"),
    ],
)
def test_the_status_follows_the_main_container(state, phase):
    pod, job = pod_of()
    assert status_of(pod | {"status": {"containerStatuses": [{"name": "main", "state": state}]}}, job).phase == phase


def test_the_users_role_reaches_into_transfer_pods_and_no_others(team):
    def may(verb, resource, subresource="", name="", group=""):
        asked = {"namespace": team.namespace, "verb": verb, "group": group, "resource": resource}
        spec = {"user": "user", "resourceAttributes": asked | {"subresource": subresource, "name": name}}
        return team.request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec})["status"][
            "allowed"
        ]

    assert all(may("create", "pods", "exec", name) for name in transfer.NAMES)
    assert may("get", "pods", "log", "job-driver-1-abcde") and may("list", "events")
    assert not may("create", "pods", "exec", "job-driver-1-abcde")
    assert not (may("create", "pods") or may("create", "jobs", group="batch") or may("get", "secrets"))
    assert not may("patch", "rltransfers", "status", NAME, "rljob.dev")


def test_a_pod_joins_the_holder_of_a_claim_and_the_queue_that_holds_it_and_goes_when_it_ends(team, operated):
    team.claim(mode="ReadWriteOnce")
    holder = pod_of()[0]["spec"] | {"nodeName": "gpu-7", "tolerations": [{"key": "gpu", "operator": "Exists"}]}
    team.create({"metadata": {"name": "holder"}, "spec": holder}, POD)
    gated = {"spec": {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}}  # as Kueue's webhook makes it
    team.create(request(podTemplate=gated, scheduling={"queue": "team"}), RLTRANSFER)

    def status():
        return team.request("GET", RLTRANSFER.path(team.namespace, NAME)).get("status", {})

    def run(state):
        container = {"name": "main", "state": state, "image": "", "imageID": "", "ready": False, "restartCount": 0}
        team.request("PATCH", POD.path(team.namespace, NAME, "status"), {"status": {"containerStatuses": [container]}})

    until(lambda: "in the queue team" in status().get("message", ""), what=status)
    pod = team.request("GET", POD.path(team.namespace, NAME))
    assert "gpu-7" in json.dumps(pod["spec"]["affinity"])
    assert {"key": "gpu", "operator": "Exists"} in pod["spec"]["tolerations"]
    assert JOB_LABEL not in pod["metadata"]["labels"]
    run({"running": {}})
    until(lambda: status()["folder"] == f"/storage/{team.namespace}/job")
    run({"terminated": {"exitCode": 0}})
    team.request("PATCH", RLTRANSFER.path(team.namespace, NAME), {"metadata": {"labels": {"look": "now"}}})
    until(lambda: not team.list(RLTRANSFER))


def test_submit_makes_nothing_if_the_storage_cannot_be_reached(team, operated):
    done = plugin(team, "submit", ROOT / "examples/quickstart.yaml")
    assert (done.returncode, "There is no claim runs" in done.stderr) == (2, True), done.stderr
    assert not team.list(RLTRANSFER) and not team.list(RLJOB)


def test_submit_applies_a_sweep_with_its_code(team, tmp_path):
    (tmp_path / "scoring.py").write_text("def score(completion): return 1\n")
    job = rljob(model="org/model", rewards=[{"type": "python", "function": "scoring:score"}], suspend=True)
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    done = plugin(team, "submit", tmp_path / "job.yaml", "--sweep=training.seed=1,2")
    assert done.returncode == 0, done.stderr
    assert [list(each["spec"]["code"]["files"]) for each in team.list(RLJOB)] == [["scoring.py"]] * 2


def test_the_example_that_helm_tests_applies_as_it_is(kube):
    example = (ROOT / "examples/hello.yaml").read_text()
    assert (CHART / "files/hello.yaml").read_text() == example
    kube.kubectl("apply", "--dry-run=server", "-f", ROOT / "examples/hello.yaml")
    job, claim = objects_of(example, {"model": {"name": "org/other"}})
    kube.create(job, dryRun="All")
    kube.create(claim, CLAIM, dryRun="All")
    assert "hello" not in json.dumps([job, claim])
    job, claim = objects_of(example, {"storage": {"uri": "s3://runs"}})
    assert (job["spec"]["storage"], claim) == ({"uri": "s3://runs"}, None)
