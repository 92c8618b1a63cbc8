"""Against the real Kueue. The private cluster's has `manageJobsWithoutQueueName`, so drivers meet it too."""

from contextlib import ExitStack

import pytest

from rljob_operator.kube.kinds import RAYCLUSTER, WORKLOADS
from support.kube import kueue, until
from support.stand_in_jobs import stand_in, tell

pytestmark = pytest.mark.e2e


@pytest.fixture(scope="module", autouse=True)
def queue(jobs, private, tmp_path_factory):
    """The queue `team`, with four accelerators, and a priority class that preempts."""
    name, version = jobs.namespace, WORKLOADS[0].api_version
    quotas = [{"name": key, "nominalQuota": n} for key, n in (("cpu", 9), ("memory", "99Gi"), ("nvidia.com/gpu", 4))]
    group = {"coveredResources": [each["name"] for each in quotas], "flavors": [{"name": name, "resources": quotas}]}
    shared = {"namespaceSelector": {}, "preemption": {"withinClusterQueue": "LowerPriority"}, "resourceGroups": [group]}
    objects = [
        {"apiVersion": version, "kind": "ResourceFlavor", "metadata": {"name": name}},
        {"apiVersion": version, "kind": "ClusterQueue", "metadata": {"name": name}, "spec": shared},
        {"apiVersion": version, "kind": "LocalQueue", "metadata": {"name": "team"}, "spec": {"clusterQueue": name}},
        {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": name}, "value": 10},
    ]
    with ExitStack() as stack:
        if private:
            stack.enter_context(kueue(jobs, tmp_path_factory.mktemp("kueue")))
        elif not jobs.answers(WORKLOADS[0].root):
            pytest.skip("this cluster has no Kueue")
        jobs.apply(*objects)
        yield
        jobs.kubectl("delete", "--wait=false", *(f"{each['kind']}/{each['metadata']['name']}" for each in objects))


def queued(name, priority=None, **sections):
    scheduling = {"queue": "team"} | ({"priorityClassName": priority} if priority else {})
    return stand_in(name, **{"scheduling": scheduling, "consumers": {"gpus": 3}} | sections)


def producers(kube, job):
    (cluster,) = kube.list(RAYCLUSTER, labelSelector=f"rljob.dev/job={job}")
    return cluster["spec"]["workerGroupSpecs"][0]["replicas"], cluster["spec"]["suspend"]


def test_admission_preemption_and_readmission(kube):
    kube.create(queued("low", backoffLimit=0))
    kube.wait("low", phase="Starting", reason="Unschedulable")
    kube.create(queued("high", priority=kube.namespace))

    kube.wait("high", phase="Starting", reason="Unschedulable", seconds=60)
    waiting = kube.wait(
        "low", lambda status: "insufficient unused quota" in status["message"], phase="Queued", seconds=60
    )
    assert (waiting["restarts"], waiting["failures"], "activeSince" in waiting) == (1, 0, False)
    assert "Preempted" in [event["reason"] for event in kube.events("low")]
    assert not kube.pods("low", "consumer")

    kube.kubectl("scale", "rljob/low", "--replicas=2")
    until(lambda: producers(kube, "low") == (2, True))
    kube.edit("high", suspend=True)
    kube.wait("low", phase="Starting", reason="Unschedulable", restarts=1, seconds=60)
    until(lambda: len(kube.pods("low", "producer")) == 2)


def test_a_waiting_job_does_not_get_the_quota_of_one_that_restarts(kube):
    def admitted():
        workloads = [each for each in kube.list(WORKLOADS[0]) if "admission" in each.get("status", {})]
        return [each["metadata"]["uid"] for each in workloads if each["metadata"]["name"].startswith("raycluster-")]

    def pods(role):
        return [pod["metadata"]["uid"] for pod in kube.pods("first", role)]

    def lose(role, attempt):
        kube.kubectl("delete", "pod", f"--selector=rljob.dev/job=first,rljob.dev/role={role}", "--wait=false")
        kube.wait("first", lambda status: status["attempt"]["number"] == attempt and status["attempt"]["checked"], 60)
        until(lambda: pods("consumer"))

    # A pod with no node is removed at once, so only one that runs is seen to be lost.
    kube.create(queued("first", head={"pool": None}, backoffLimit=0, terminationGracePeriodSeconds=30))
    until(lambda: pods("head"), 60)
    kube.create(queued("second"))
    kube.wait("first", lambda status: "head" in status["attempt"]["pods"], 60)
    kube.wait("second", lambda status: "insufficient unused quota" in status["message"], phase="Queued")
    (admission,) = admitted()

    head, consumer = pods("head"), pods("consumer")
    lost = {"number": 1, "cause": "Lost", "role": "consumer", "fromStep": 9, "toStep": 6}
    progress = {"stage": "Training", "step": 9, "lastCheckpoint": 6, "recoversInPlace": True}
    tell(kube, "first-driver-1", progress | {"recovery": lost})
    lose("consumer", attempt=1)
    kube.wait("first", phase="Recovering", step=6, recoveries=1)
    assert pods("head") == head and pods("consumer") != consumer

    consumer = pods("consumer")
    lose("driver", attempt=2)
    assert (pods("head"), pods("consumer")) == (head, consumer)
    tell(kube, "first-driver-2", progress | {"lastCheckpoint": 9})  # or a second loss would back off
    kube.wait("first", lastCheckpoint=9)
    lose("head", attempt=3)
    assert pods("head") != head and pods("consumer") != consumer
    assert "first-1-head-svc" in str(kube.pods("first", "driver")[-1]["spec"])

    assert admitted() == [admission] and not kube.pods("second", "consumer")
    assert (kube.status("first")["failures"], kube.status("second")["phase"]) == (0, "Queued")
    kube.edit("first", suspend=True)
    until(lambda: kube.pods("second", "consumer"), 60)
    kube.wait("first", phase="Suspended")
    assert "told to stop" in kube.kubectl("logs", "job/first-driver-3")
    assert "Inadmissible" not in [event["reason"] for event in kube.events("first")]


def test_an_admitted_job_is_resized_only_if_it_is_elastic(kube):
    elastic = queued("elastic", consumers={"gpus": 1})
    elastic["metadata"]["annotations"] = {"kueue.x-k8s.io/elastic-job": "true"}
    for job in (queued("fixed"), elastic):
        kube.create(job)
    for name in ("fixed", "elastic"):
        kube.wait(name, phase="Starting", reason="Unschedulable")
        kube.kubectl("scale", f"rljob/{name}", "--replicas=2")
        kube.wait(name, observedGeneration=2)
    assert producers(kube, "fixed") == (1, False)
    if "schedulingGates" not in str(kube.list(RAYCLUSTER)):
        pytest.skip("this cluster's Kueue has elastic jobs turned off")
    until(lambda: [pod["spec"].get("schedulingGates") for pod in kube.pods("elastic", "producer")] == [None, None])
    assert producers(kube, "elastic") == (2, False) and kube.status("elastic")["attempt"]["number"] == 1


def test_a_missing_queue_and_too_many_roles_are_named(kube, private):
    judges = [{"type": "model", "model": {"name": "judge"}, "role": {"pool": "nowhere"}}] * 16
    kube.create(queued("many", rewards=judges))
    kube.create(stand_in("lost", scheduling={"queue": "absent"}))
    if private:
        kube.create(stand_in("none"))
        assert "spec.scheduling.queue" in kube.told("none", "QueueRequired")
    assert "absent" in kube.told("lost", "Inadmissible")
    assert "The job has 18 roles" in kube.told("many", "TooManyRoles")
