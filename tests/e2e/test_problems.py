"""No silent waiting, and the ends of a job's life, with the real kubelet, scheduler and KubeRay."""

import json
from datetime import datetime

import pytest

from rljob_operator.kube.kinds import CLAIM, JOB, RAYCLUSTER, RLJOB, SECRET, Kind
from support.kube import rljob, until
from support.stand_in_jobs import stand_in, tell

pytestmark = pytest.mark.e2e

QUOTA = Kind("ResourceQuota", "", "v1", "resourcequotas")


def seconds_between(first, second):
    return (datetime.fromisoformat(second) - datetime.fromisoformat(first)).total_seconds()


def test_what_stops_a_driver_is_named_within_ten_seconds(kube):
    kube.claim("single", "ReadWriteOnce", storageClassName="none")
    secret = {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "absent", "key": "token"}}}
    cases = [
        ("BadImage", "spec.image", stand_in("image", image="localhost:1/absent")),
        ("Unschedulable", "node affinity/selector", stand_in("node", driver={"pool": "nowhere"})),
        ("MissingClaim", "'absent'", stand_in("claim", storage={"persistentVolumeClaim": "absent"})),
        ("MissingSecret", '"absent"', stand_in("secret", env=[secret])),
        ("MissingConfigMap", '"absent"', stand_in("code", code={"configMap": "absent"})),
        (
            "ClaimNotShared",
            "ReadWriteOnce",
            stand_in("rwo", storage={"persistentVolumeClaim": "single"}, consumers={"replicas": 2}),
        ),
        ("Refused", "no PriorityClass", stand_in("class", scheduling={"priorityClassName": "absent"})),
        (
            "GuardRail",
            "seccomp",
            stand_in("policy", podTemplate={"spec": {"securityContext": {"seccompProfile": None}}}),
        ),
        (
            "Refused",
            'unknown field "spec.template.spec.nodeSelecter"',
            stand_in("typo", podTemplate={"spec": {"nodeSelecter": {}}}),
        ),
    ]
    created = [kube.create(job)["metadata"] for _, _, job in cases]
    for (reason, words, _), job in zip(cases, created, strict=True):
        assert words in kube.told(job["name"], reason)
        event = next(each for each in kube.events(job["name"]) if each["reason"] == reason)
        assert seconds_between(job["creationTimestamp"], event["firstTimestamp"]) <= 10, reason
    assert not kube.list(RAYCLUSTER)

    kube.create({"metadata": {"name": "absent"}, "stringData": {"token": "now here"}}, SECRET)
    kube.wait("secret", phase="Starting")
    for kind, name in ((SECRET, "absent"), (CLAIM, "single")):
        kube.request("DELETE", kind.path(kube.namespace, name))


def test_a_quota_on_accelerators_is_named(kube):
    kube.create({"metadata": {"name": "team"}, "spec": {"hard": {"requests.nvidia.com/gpu": "1"}}}, QUOTA)
    try:
        kube.create(stand_in("quota", consumers={"gpus": 2}))
        assert "quota: team" in kube.told("quota", "QuotaExceeded")
    finally:
        kube.request("DELETE", QUOTA.path(kube.namespace, "team"))


def test_a_failed_preflight_makes_no_cluster_and_is_not_retried(kube, model):
    kube.create(rljob("preflight", model, data={"promptField": "question"}))
    kube.kubectl("wait", "rljob/preflight", "--for=condition=Failed", "--timeout=120s")
    assert "question" in kube.told("preflight", "PreflightFailed")
    assert kube.status("preflight")["attempt"]["number"] == 1
    assert not kube.kubectl("get", "events", "--field-selector=involvedObject.kind=RayCluster", "--output=name")


def test_crashes_stalls_deadlines_and_ttl(kube):
    small = {"resources": {"limits": {"memory": "100Mi"}}}
    kube.create(stand_in("oom", "hog = b'x' * 2**30", driver=small, backoffLimit=1))
    kube.create(stand_in("stall", progressDeadlineSeconds=10))
    kube.create(stand_in("late", activeDeadlineSeconds=10))
    kube.create(stand_in("done", "pass"))

    assert "resources.limits.memory" in kube.told("oom", "OOMKilled")
    kube.wait("done", phase="Complete")
    kube.kubectl("delete", "job/done-driver-1")

    kube.wait("late", phase="Failed", reason="DeadlineExceeded", seconds=90)
    assert "told to stop" in kube.kubectl("logs", "job/late-driver-1")
    assert kube.wait("stall", lambda status: status["restarts"] > 0, seconds=60)["failures"] == 0  # it lacked nodes
    assert kube.wait("oom", reason="BackoffLimitExceeded", seconds=60)["attempt"]["number"] == 2

    assert kube.status("done")["phase"] == "Complete" and not kube.list(JOB, labelSelector="rljob.dev/job=done")
    kube.edit("done", training={"steps": 99})
    assert kube.wait("done", phase="Complete", observedGeneration=2)["attempt"]["number"] == 2
    kube.edit("done", ttlSecondsAfterFinished=1)
    until(lambda: not kube.answers(RLJOB.path(kube.namespace, "done")))


def test_exactly_the_drained_pods_are_deleted(kube):
    def producers():
        return sorted(pod["metadata"]["name"] for pod in kube.pods("drain", "producer"))

    kube.create(stand_in("drain", producers={"replicas": 5, "autoscale": {"maxReplicas": 5}}))
    until(lambda: len(producers()) == 5, 60)
    before = producers()
    tell(kube, "drain-driver-1", {"wantedProducers": 2, "drainedPods": before[::2]})
    until(lambda: producers() == before[1::2])
    assert kube.status("drain")["observedGeneration"] == 1


@pytest.fixture
def gpu_node(kube):
    """A node of the pool h100 that claims to have four accelerators."""
    name = kube.request("GET", "/api/v1/namespaces/" + kube.namespace + "/pods/shell")["spec"]["nodeName"]

    def mark(pool, gpus):
        kube.request("PATCH", f"/api/v1/nodes/{name}", {"metadata": {"labels": {"e2e.rljob.dev/pool": pool}}})
        counts = {field: {"nvidia.com/gpu": gpus} for field in ("capacity", "allocatable")}
        kube.request("PATCH", f"/api/v1/nodes/{name}/status", {"status": counts})

    if json.loads(kube.kubectl("get", "node", name, "-ojson"))["status"]["capacity"].get("nvidia.com/gpu", "0") != "0":
        pytest.skip("this node has real GPUs, whose count must not be faked")
    mark("h100", "4")
    yield name
    mark(None, None)


def test_pools_and_accelerators_steer_scheduling(kube, gpu_node):
    def placed(role):
        return [pod["spec"].get("nodeName") for pod in kube.pods("pools", role)]

    kube.create(stand_in("pools", consumers={"pool": "h100", "gpus": 3}, producers={"pool": "a10", "gpus": 1}))
    until(lambda: placed("consumer") == [gpu_node])
    until(lambda: "affinity/selector" in str(kube.pods("pools", "producer")))
    assert placed("producer") == [None]

    kube.edit("pools", suspend=True)
    kube.edit("pools", suspend=False, producers={"pool": "h100", "replicas": 2})
    kube.wait("pools", lambda status: status["attempt"]["number"] == 2, seconds=60)
    until(lambda: "Insufficient nvidia.com/gpu" in str(kube.pods("pools")))  # five are wanted
    limits = [
        pod["spec"]["containers"][0]["resources"].get("limits", {})
        for pod in kube.pods("pools")
        if pod["spec"].get("nodeName")
    ]
    assert 0 < sum(int(each.get("nvidia.com/gpu", 0)) for each in limits) <= 4
