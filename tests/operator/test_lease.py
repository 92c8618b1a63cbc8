"""Two real operators on a real API server, each with the command and the rights that the chart gives it."""

import asyncio
import json
import signal
import sys
import time
from contextlib import ExitStack, aclosing, suppress

import pytest
import urllib3

from rljob_api.errors import UserError
from rljob_operator.kube import lease as election
from rljob_operator.kube.client import Api
from rljob_operator.kube.kinds import POD, RLJOB
from rljob_operator.kube.lease import LEASE, LEASE_LABEL, Lease, LeaseLost
from support.kube import free_port, rljob, running, until, write_kubeconfig


class Replica:
    def __init__(self, process, port, log):
        self.process, self.port, self.log = process, port, log

    def get(self, path):
        assert self.process.poll() is None, self.log.read_text()
        with suppress(urllib3.exceptions.HTTPError):
            url = f"http://127.0.0.1:{self.port}/{path}"
            return urllib3.request("GET", url, headers={"Connection": "close"}, retries=False).data.decode()
        return ""

    def leads(self):
        return "rljob_operator_leader 1.0" in self.get("metrics")


@pytest.fixture
def start(kube, tmp_path):
    off = {"enabled": False}
    values = {"namespaces": [kube.namespace], "crds": off, "userRoles": off, "admissionPolicy": off}
    kube.helm("install", "rljob", values=values)
    token = kube.kubectl("create", "token", "rljob-operator").strip()
    kubeconfig = write_kubeconfig(tmp_path / "operator.conf", kube.config.host, kube.config.ssl_ca_cert, token)
    settings = tmp_path / "values.yaml"
    settings.write_text(kube.kubectl("get", "configmap/rljob-operator", r"--output=jsonpath={.data.values\.yaml}"))
    kube.pod = json.loads(kube.kubectl("get", "deployment/rljob-operator", "-ojson"))["spec"]["template"]

    def start():
        port = free_port()
        arguments = [*kube.pod["spec"]["containers"][0]["command"][1:], f"--values={settings}", f"--port={port}"]
        command = (sys.executable, "-m", "rljob_operator", *arguments, "--host=127.0.0.1")
        log = tmp_path / f"{port}.log"
        return Replica(stack.enter_context(running(log, *command, KUBECONFIG=str(kubeconfig))), port, log)

    with ExitStack() as stack:
        yield start


def elected(*replicas):
    """The leader and the standby, once both are ready."""
    until(lambda: all(each.get("readyz") == "ok" for each in replicas), 90)
    until(lambda: any(each.leads() for each in replicas))
    return sorted(replicas, key=lambda each: not each.leads())


def test_one_replica_acts_once_0_1_0_is_gone_and_hands_over_at_sigterm(kube, start):
    old_labels = {key: value for key, value in kube.pod["metadata"]["labels"].items() if key != LEASE_LABEL}
    kube.create({"metadata": {"name": "old", "labels": old_labels}, "spec": kube.pod["spec"]}, POD)
    kube.create(kube.pod | {"metadata": kube.pod["metadata"] | {"name": "new"}}, POD)
    kube.create(rljob("first", suspend=True))
    replicas = start(), start()
    until(lambda: all(each.get("readyz") == "ok" for each in replicas), 90)
    assert not kube.list(LEASE) and "phase" not in kube.status("first")

    kube.request("DELETE", POD.path(kube.namespace, "old"))
    leader, standby = elected(*replicas)
    until(lambda: 'rljob="first"' in leader.get("metrics"))
    assert not standby.leads() and "rljob_operator_reconcile_seconds_count 0.0" in standby.get("metrics")
    assert "rljob_operator_jobs{" not in standby.get("metrics")

    leader.process.terminate()
    assert leader.process.wait(30) == 0
    holder = kube.list(LEASE)[0]["spec"].get("holderIdentity", "nobody")
    assert f"Standing by for {holder}" not in standby.log.read_text(), "it left the lease to run out"
    kube.create(rljob("second", suspend=True))
    kube.wait("second", phase="Suspended")
    until(lambda: 'rljob="first"' in standby.get("metrics"))


@pytest.mark.nightly
def test_a_frozen_leader_is_replaced_and_wakes_as_a_standby(kube, start):
    kube.create(rljob("job", suspend=True))
    leader, standby = elected(start(), start())
    kube.wait("job", phase="Suspended")
    leader.process.send_signal(signal.SIGSTOP)
    kube.edit("job", suspend=False)
    until(standby.leads, 60)
    kube.wait("job", phase="Pending")
    leader.process.send_signal(signal.SIGCONT)
    until(lambda: "Lost the lease" in leader.log.read_text() and leader.get("readyz") == "ok")
    assert 'rljob="job"' not in leader.get("metrics")
    standby.process.kill()
    until(leader.leads, 60)
    kube.edit("job", suspend=True)
    kube.wait("job", phase="Suspended")
    standby = start()
    until(lambda: standby.get("readyz") == "ok", 90)
    standby.process.terminate()
    assert standby.process.wait(30) == 0 and leader.leads()


@pytest.fixture
async def api(kube, monkeypatch):
    monkeypatch.setattr("kubernetes.aio.config.kube_config.KUBE_CONFIG_DEFAULT_LOCATION", kube.kubeconfig)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr(election, "RENEW_SECONDS", 0.05)
    async with aclosing(await Api.connect()) as api:
        yield api


async def test_a_leader_that_cannot_renew_stops_and_writes_nothing(kube, api, monkeypatch):
    assert election.ACTING_SECONDS < election.DURATION_SECONDS

    async def unreachable(path):
        await asyncio.Event().wait()

    with pytest.raises(LeaseLost):
        async with Lease(api, f"{kube.namespace}/lease").held():
            monkeypatch.setattr(api, "find", unreachable)
            api.acting_until = time.monotonic() + 0.2
            await asyncio.Event().wait()
    await asyncio.sleep(0.01)
    with pytest.raises(TimeoutError, match="lease has run out"):
        await api.request("POST", RLJOB.path(kube.namespace), rljob())


async def test_a_leader_stops_when_the_lease_is_anothers_and_leaves_it_so(kube, api):
    with pytest.raises(LeaseLost):
        async with Lease(api, f"{kube.namespace}/lease").held():
            kube.request("PATCH", LEASE.path(kube.namespace, "lease"), {"spec": {"holderIdentity": "other"}})
            await asyncio.sleep(election.ACTING_SECONDS / 2)
    assert kube.list(LEASE)[0]["spec"]["holderIdentity"] == "other"


async def test_a_lease_that_cannot_be_is_refused(api):
    with pytest.raises(UserError, match="must be NAMESPACE/NAME"):
        Lease(api, "rljob-operator")
    with pytest.raises(UserError, match='namespaces "nowhere" not found'):
        async with Lease(api, "nowhere/lease").held():
            pass
