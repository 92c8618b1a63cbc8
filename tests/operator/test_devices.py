"""Accelerators by dynamic resource allocation, on a real API server and scheduler, with made-up devices."""

import pytest

from rljob_api.job import Spec
from rljob_operator.children import all_children
from rljob_operator.children.blueprint import Blueprint
from rljob_operator.kube.kinds import CLAIM_TEMPLATE, POD
from rljob_operator.settings import Settings
from support.kube import rljob, running, until

RESOURCES = "/apis/resource.k8s.io/v1"
DRIVER = "gpu.rljob.test"
POOLS = [
    {"name": "class", "deviceClass": DRIVER, "nodeSelector": {"pool": "dra"}},
    {"name": "template", "resourceClaimTemplate": "one-gpu", "nodeSelector": {"pool": "dra"}},
]


def render(namespace="default", uid=None, **sections):
    """A job's ResourceClaimTemplates, and its groups of pods by role."""
    spec = Spec.model_validate(rljob(storage={"uri": "s3://runs"}, **sections)["spec"])
    children = all_children(
        Blueprint({"name": "job", "namespace": namespace, "uid": uid}, spec, Settings(nodePools=POOLS))
    )
    made = {child["kind"]: child.get("spec") for child in children}
    groups = {"driver": made["Job"], "head": made["RayCluster"]["headGroupSpec"]}
    groups |= {group["groupName"]: group for group in made["RayCluster"]["workerGroupSpecs"]}
    return [child for child in children if child["kind"] == CLAIM_TEMPLATE.name], groups


def test_claims_take_the_resources_place_and_ray_counts_as_before():
    network = {"name": "fabric", "resourceClaimTemplateName": "fabric"}
    own = {"resourceClaims": [network], "containers": [{"name": "main", "resources": {"claims": [{"name": "fabric"}]}}]}
    roles = {role: {"pool": "class"} for role in ("driver", "head")}
    consumers = {"gpus": 4, "pool": "class", "podTemplate": {"spec": own}}
    templates, groups = render(consumers=consumers, producers={"gpus": 2, "pool": "template"}, **roles)
    pods = {role: group["template"]["spec"] for role, group in groups.items()}
    resources = {role: pod["containers"][0]["resources"] for role, pod in pods.items()}
    assert "nvidia.com/gpu" not in str(resources) and len(templates) == 1
    claims = {role: len(each.get("claims", [])) for role, each in resources.items()}
    assert claims == {"driver": 0, "head": 0, "producer": 2, "consumer": 2}
    assert [groups[role]["resources"]["GPU"] for role in ("producer", "consumer")] == ["2", "4"]
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"} in pods["consumer"]["containers"][0]["env"]


def test_a_template_is_never_reused_for_another_request():
    def name(uid, gpus):
        return render(uid=uid, consumers={"gpus": gpus, "pool": "class"})[0][0]["metadata"]["name"]

    assert name("1", 2) == name("1", 2) and len({name("1", 2), name("1", 4), name("2", 2)}) == 3


def test_the_api_server_takes_the_claims(kube):
    roles = {"consumers": {"gpus": 4, "pool": "class"}, "producers": {"gpus": 2, "pool": "template"}}
    (template,), groups = render(kube.namespace, **roles)
    kube.create(template, CLAIM_TEMPLATE, dryRun="All")
    for role in ("consumer", "producer"):
        pod = {"metadata": {"name": role}, "spec": groups[role]["template"]["spec"]}
        assert kube.create(pod, POD, dryRun="All")["spec"]["resourceClaims"]


@pytest.fixture
def scheduled(kube, program, tmp_path):
    """A scheduler, the controller that makes claims, and a node that has six devices and no kubelet."""
    room = {"cpu": "64", "memory": "512Gi", "pods": "16"}
    node = {"metadata": {"name": "dra", "labels": {"pool": "dra"}}, "status": {"capacity": room, "allocatable": room}}
    kube.request("POST", "/api/v1/nodes", node)
    kube.request("PATCH", "/api/v1/nodes/dra", {"spec": {"taints": None}})
    selector = {"cel": {"expression": f"device.driver == '{DRIVER}'"}}
    kube.request(
        "POST", f"{RESOURCES}/deviceclasses", {"metadata": {"name": DRIVER}, "spec": {"selectors": [selector]}}
    )
    devices = {"driver": DRIVER, "nodeName": "dra", "devices": [{"name": f"gpu-{index}"} for index in range(6)]}
    pool = {"pool": {"name": "dra", "generation": 1, "resourceSliceCount": 1}}
    kube.request("POST", f"{RESOURCES}/resourceslices", {"metadata": {"name": "dra"}, "spec": devices | pool})
    flags = (f"--kubeconfig={kube.kubeconfig}", "--leader-elect=false", "--secure-port=0")
    controller = (program("kube-controller-manager"), *flags, "--controllers=resourceclaim-controller")
    with running(tmp_path / "scheduler.log", program("kube-scheduler"), *flags), running(tmp_path / "log", *controller):
        yield kube
    kube.request("DELETE", "/api/v1/nodes/dra")


@pytest.mark.nightly
def test_the_scheduler_gives_each_pod_its_number_of_devices(scheduled):
    kube = scheduled
    one = {"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": DRIVER}}]}}
    kube.create({"metadata": {"name": "one-gpu"}, "spec": {"spec": one}}, CLAIM_TEMPLATE)
    roles = {"consumers": {"gpus": 4, "pool": "class"}, "producers": {"gpus": 2, "pool": "template"}}
    (template,), groups = render(kube.namespace, **roles)
    kube.create(template, CLAIM_TEMPLATE)

    def start(name, role):
        kube.create({"metadata": {"name": name}, "spec": groups[role]["template"]["spec"]}, POD)

    def condition(name):
        conditions = kube.request("GET", POD.path(kube.namespace, name))["status"].get("conditions", [])
        return next((each for each in conditions if each["type"] == "PodScheduled"), {})

    for role in ("consumer", "producer"):
        start(role, role)
    until(lambda: all(condition(role).get("status") == "True" for role in ("consumer", "producer")), 60)
    held = {"consumer": set(), "producer": set()}
    for claim in kube.request("GET", f"{RESOURCES}/namespaces/{kube.namespace}/resourceclaims")["items"]:
        (user,) = claim["status"]["reservedFor"]
        held[user["name"]] |= {each["device"] for each in claim["status"]["allocation"]["devices"]["results"]}
    assert (len(held["consumer"]), len(held["producer"]), len(held["consumer"] | held["producer"])) == (4, 2, 6)
    start("one-more", "producer")
    until(lambda: "cannot allocate all claims" in condition("one-more").get("message", ""))
