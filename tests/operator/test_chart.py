import json
import shutil

import pytest
import yaml

from rljob_operator.kube.client import ApiError
from rljob_operator.kube.kinds import POD, RLJOB
from rljob_operator.settings import Settings
from support.kube import CHART, rljob, until

OPERATOR = "system:serviceaccount:rljob:rljob-operator"


def rendered(admin, **values):
    return [each for each in yaml.safe_load_all(admin.helm("template", "rljob", values=values)) if each]


def may(kube, who, verb, resource, group="", namespace=None):
    resource, _, subresource = resource.partition("/")
    what = {"verb": verb, "group": group, "resource": resource, "subresource": subresource}
    review = {"spec": {"user": who, "resourceAttributes": what | {"namespace": namespace or kube.namespace}}}
    return kube.request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review)["status"]["allowed"]


def test_the_charts_defaults_are_the_operators(admin):
    config = next(each for each in rendered(admin) if each["kind"] == "ConfigMap")
    settings = Settings.model_validate(yaml.safe_load(config["data"]["values.yaml"]))
    assert settings == Settings(operatorNamespace="rljob", defaults={"podTemplate": {}})


@pytest.mark.parametrize(
    "values",
    [{"nodePool": []}, {"nodePools": [{"nodeSelector": {}}]}, {"defaults": {"roles": {"trainer": {}}}}, {"image": {}}],
    ids=json.dumps,
)
def test_the_values_schema_refuses(admin, values):
    assert "schema" in admin.helm("template", "rljob", values=values, check=False).stderr


def test_the_operators_pod_is_restricted(admin):
    deployment = next(each for each in rendered(admin) if each["kind"] == "Deployment")
    pod = {"metadata": {"name": "operator"}, "spec": deployment["spec"]["template"]["spec"]}
    assert admin.create(pod, POD, dryRun="All")


def test_the_values_reach_the_operators_pods(admin):
    own = {"affinity": {"nodeAffinity": {}}, "podAnnotations": {"a": "b"}, "podSecurityContext": {"runAsUser": None}}
    objects = rendered(admin, replicas=1, image="mirror/operator@sha256:0", registry="unused", **own)
    assert "PodDisruptionBudget" not in {each["kind"] for each in objects}
    deployment = next(each["spec"] for each in objects if each["kind"] == "Deployment")
    assert deployment["replicas"] == 1 and deployment["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
    pod = deployment["template"]
    assert pod["metadata"]["annotations"].keys() == {"a", "checksum/settings"}
    assert pod["spec"]["affinity"] == own["affinity"]
    assert pod["spec"]["securityContext"].keys() == {"runAsNonRoot", "runAsGroup", "seccompProfile"}
    assert pod["spec"]["containers"][0]["image"] == "mirror/operator@sha256:0"


def test_a_cluster_of_one_node_gets_no_budget_that_would_block_its_drain(admin):
    assert admin.kubectl("get", "pdb/rljob-operator", "-ojsonpath={.spec.maxUnavailable}") == "1"
    admin.request("POST", "/api/v1/nodes", {"metadata": {"name": "only"}})
    try:
        assert "PodDisruptionBudget" not in admin.helm("template", "rljob", "--dry-run=server", "--is-upgrade")
    finally:
        admin.request("DELETE", "/api/v1/nodes/only")


def test_the_operator_has_few_rights(kube):
    assert may(kube, OPERATOR, "create", "jobs", "batch")
    for verb, resource in [("get", "secrets"), ("list", "secrets"), ("create", "pods/exec")]:
        assert not may(kube, OPERATOR, verb, resource)
    assert not may(kube, OPERATOR, "create", "leases", "coordination.k8s.io")
    assert not may(kube, OPERATOR, "update", "leases", "coordination.k8s.io", namespace="rljob")  # but for its own
    for resource in ("rljobs", "rljobs/scale", "rlprofiles"):
        assert not may(kube, OPERATOR, "patch", resource, "rljob.dev")


def test_view_and_edit_cover_rljobs(kube):
    for role in ("view", "edit"):
        kube.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")
    until(
        lambda: may(kube, "view", "list", "rljobs", "rljob.dev") and may(kube, "edit", "create", "rljobs", "rljob.dev")
    )
    assert may(kube, "edit", "patch", "rljobs/scale", "rljob.dev")
    assert may(kube, "edit", "create", "rlprofiles", "rljob.dev") and may(
        kube, "view", "get", "rlprofiles", "rljob.dev"
    )
    assert not may(kube, "view", "create", "rljobs", "rljob.dev")
    assert not may(kube, "edit", "patch", "rljobs/status", "rljob.dev")


def test_a_confined_release_reaches_only_its_namespaces(kube):
    off = {"enabled": False}
    values = {"namespaces": [kube.namespace], "allowJobNodePools": False, "crds": off, "userRoles": off}
    notes = kube.helm("install", "team", values=values)
    assert f"serves {kube.namespace}." in notes
    who = f"system:serviceaccount:{kube.namespace}:team-rljob-operator"
    assert may(kube, who, "create", "jobs", "batch")
    assert not may(kube, who, "list", "pods", namespace="default")

    def refused():
        try:
            kube.create(rljob(nodePools=[{"name": "own"}]), dryRun="All")
        except ApiError as error:
            return "may not define node pools" in str(error)

    until(refused)


def test_the_crd_upgrades_and_survives_an_uninstall(kube, tmp_path):
    """On a copy of the chart whose kind has another group, since the other tests use the real one."""
    chart = shutil.copytree(CHART, tmp_path / "chart")
    for other in ("rlprofiles", "rltransfers"):
        (chart / f"files/crds/{other}.yaml").unlink()
    crd = chart / "files/crds/rljobs.yaml"
    crd.write_text(crd.read_text().replace("rljob.dev", "copy.test"))
    off = ("--set=userRoles.enabled=false", "--set=admissionPolicy.enabled=false", f"--namespace={kube.namespace}")
    kind, path = RLJOB._replace(group="copy.test"), "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    kube.run("helm", "install", "copy", chart, *off)
    until(lambda: kube.answers(kind.path(kube.namespace)))
    kube.create(rljob() | {"apiVersion": kind.api_version}, kind)

    crd.write_text(crd.read_text().replace("description: ", "description: Upgraded. ", 1))
    kube.run("helm", "upgrade", "copy", chart, *off)
    assert "Upgraded." in json.dumps(kube.request("GET", f"{path}/rljobs.copy.test"))
    kube.run("helm", "uninstall", "copy", off[-1])
    assert len(kube.list(kind)) == 1
    kube.kubectl("delete", "crd/rljobs.copy.test")
