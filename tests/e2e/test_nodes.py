"""A job with a consumer on each of two nodes, of which one is drained or loses its power."""

import pytest

from support.cluster_jobs import START, finish, paced, read_log, recovers, trains, uids
from support.kube import ROOT, rljob, until

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(1200)]

STEPS = 60
FIRST_NODE = {"podTemplate": {"spec": {"nodeSelector": {"kubernetes.io/hostname": "node"}}}}
APART = {"labelSelector": {"matchLabels": {"rljob.dev/role": "consumer"}}, "topologyKey": "kubernetes.io/hostname"}
ONE_A_NODE = {"spec": {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [APART]}}}}
OTHERS = ("driver", "head", "producer")


@pytest.fixture
def power(private, jobs):
    """The switch of the second node, which is on. Name it before `kube`, whose pods then go first."""
    if not private:
        pytest.skip("only the private cluster has a node whose power can be cut")

    def switch(state):
        jobs.run(ROOT / "hack/cluster.sh", "node2", state)

    switch("on")
    yield switch
    switch("off")
    jobs.kubectl("delete", "node/node2")


def start(kube, model, name, **sections):
    sections |= dict.fromkeys(("driver", "head", "producers"), FIRST_NODE)
    sections |= {"consumers": {"replicas": 2, "podTemplate": ONE_A_NODE}, "backoffLimit": 0}
    sections |= {"code": {"files": {"paced.py": paced(name, 1)}}, "training": {"steps": STEPS}}
    kube.apply(rljob(name, model, rewards=[{"type": "python", "function": "paced:score"}], **sections))
    trains(kube, name, attempt=1)
    assert set(consumers(kube, name)) == {"node", "node2"}


def consumers(kube, job):
    return {pod["spec"].get("nodeName"): pod["metadata"]["uid"] for pod in kube.pods(job, "consumer")}


def test_a_job_finishes_although_a_node_is_stopped_and_brought_back(power, kube, model):
    start(kube, model, "reboot", checkpoint={"everySteps": 4})
    others = uids(kube, "reboot", *OTHERS)
    kube.wait("reboot", lambda status: status.get("lastCheckpoint"), START)
    power("off")
    recovering = kube.wait("reboot", phase="Recovering", seconds=START)
    assert recovering["step"] == recovering["lastCheckpoint"]
    power("on")
    recovers(kube, "reboot", 1)
    assert uids(kube, "reboot", *OTHERS) == others

    status = finish(kube, "reboot", STEPS)
    assert (status["restarts"], status["failures"]) == (0, 0)
    assert "RolledBack" in {event["reason"] for event in kube.events("reboot")}


@pytest.mark.nightly
def test_a_job_outlives_a_drain_and_a_long_outage_and_then_trains_on(power, kube, model):
    start(kube, model, "outage")
    others = uids(kube, "outage", *OTHERS)
    reached = kube.status("outage")["step"]
    kube.kubectl("drain", "node2", "--delete-emptydir-data", "--force", "--timeout=60s")
    assert kube.wait("outage", phase="Recovering", seconds=START)["lastCheckpoint"] >= reached  # none was due
    kube.kubectl("uncordon", "node2")
    recovers(kube, "outage", 1)

    before = consumers(kube, "outage")
    power("off")
    until(lambda: consumers(kube, "outage").keys() == {"node", None}, 150)  # well within the default toleration
    power("on")
    recovers(kube, "outage", 2)
    assert consumers(kube, "outage")["node"] == before["node"]
    assert uids(kube, "outage", *OTHERS) == others
    assert finish(kube, "outage", STEPS)["failures"] == 0

    kube.edit("outage", training={"steps": STEPS + 2})
    kube.wait("outage", phase="Complete", step=STEPS + 2, seconds=START)
    assert [line["step"] for line in read_log(kube, "outage") if line["step"]] == list(range(1, STEPS + 3))
