"""The container service, with the chart's settings and rights, on an API server with no node or kubelet."""

import asyncio
import contextlib
import socket
import subprocess
import sys

import aiohttp
import pytest
import yaml

from rljob.containers.handle import ContainerFailed
from rljob.containers.pods import PodRuntime
from rljob_api.container import EXEC_PATH, POD_ENV, SERVICE_ENV, TOKEN_ENV, ContainerRequest
from rljob_api.job import RLJob
from rljob_operator.children import all_children
from rljob_operator.children.blueprint import Blueprint, Fault
from rljob_operator.containers import pod as episode_pods
from rljob_operator.containers.service import Service
from rljob_operator.kube import kinds
from rljob_operator.kube.client import Api, ApiError
from rljob_operator.kube.kinds import POD
from rljob_operator.settings import Settings
from support.kube import Kube, rljob, until, write_kubeconfig

AGENT = {"container": {"image": "image"}}
RUNNING = {"phase": "Running", "containerStatuses": [{"name": "main", "state": {"running": {}}}]}


def children(settings, namespace="default", uid="uid", agent=AGENT):
    spec = RLJob.model_validate(rljob(agent=agent)).spec
    return all_children(Blueprint({"name": "job", "namespace": namespace, "uid": uid}, spec, settings))


def request(**fields):
    return ContainerRequest.model_validate({"image": "image", "resources": {}, "user": 1000} | fields)


@pytest.fixture(scope="module")
def release(admin, tmp_path_factory):
    """The chart with the service turned on, and the cluster as the service's account sees it."""
    home = admin.new_namespace("containers")
    off = {"enabled": False}
    containers = {"enabled": True, "maxPerJob": 2, "podTemplate": {"spec": {"nodeSelector": {"pool": "episodes"}}}}
    values = {"containers": containers, "guardRails": {"images": ["image*"]}, "crds": off, "userRoles": off}
    home.helm("install", "rljob", values=values)
    values = home.kubectl("get", "configmap", "rljob-operator", r"--output=jsonpath={.data.values\.yaml}")
    token = home.kubectl("create", "token", "rljob-containers").strip()
    path = tmp_path_factory.mktemp("containers") / "service.conf"
    yield (
        Settings.model_validate(yaml.safe_load(values)),
        write_kubeconfig(path, admin.config.host, admin.config.ssl_ca_cert, token),
    )
    home.run("helm", "uninstall", "rljob", "--namespace=containers")


class Bench:
    """The service in this process, and jobs' producers that call it."""

    def __init__(self, kube, settings, service, url, monkeypatch):
        self.kube, self.settings, self.service, self.url, self.monkeypatch = kube, settings, service, url, monkeypatch
        self.runtimes = []

    def producer(self, uid):
        """Creates a producer's pod as the operator describes it. Returns its token."""
        made = children(self.settings, self.kube.namespace, uid)
        template = made[-1]["spec"]["workerGroupSpecs"][0]["template"]
        self.kube.create(template | {"metadata": template["metadata"] | {"name": uid}}, POD)
        (secret,) = (each for each in made if "-containers-" in each["metadata"]["name"])
        return secret["stringData"]["token"]

    def start(self, pod, token, **fields):
        """A task whose result is the running pod, and a stack that ends its lease."""
        for name, value in {SERVICE_ENV: f"{self.url}/v1/pods/{self.kube.namespace}", POD_ENV: pod}.items():
            self.monkeypatch.setenv(name, value)
        runtime = PodRuntime()
        self.runtimes.append(runtime)
        stack = contextlib.AsyncExitStack()

        async def start():
            self.monkeypatch.setenv(TOKEN_ENV, token)
            return await stack.enter_async_context(runtime.start(request(**fields)))

        return asyncio.create_task(start()), stack

    async def pods(self, count):
        def found():
            pods = self.kube.list(POD, labelSelector=kinds.EPISODE_LABEL)
            return len(pods) == count and [pods]

        return (await asyncio.to_thread(until, found))[0]

    def report(self, pod, status):
        for container in status.get("containerStatuses", []):
            container |= {"image": "image", "imageID": "", "ready": False, "restartCount": 0}
        self.kube.request("PATCH", POD.path(self.kube.namespace, pod["metadata"]["name"], "status"), {"status": status})


@pytest.fixture
async def bench(kube, release, monkeypatch):
    from kubernetes.aio import client, config

    settings, kubeconfig = release
    configuration = client.Configuration()
    await config.load_kube_config(str(kubeconfig), client_configuration=configuration)
    async with contextlib.aclosing(Api(configuration)) as api, aiohttp.ClientSession() as session:
        service = Service(api, session, settings, "operator-image")
        app = aiohttp.web.Application()
        app.add_routes(service.routes())
        runner = aiohttp.web.AppRunner(app, shutdown_timeout=1)
        await runner.setup()
        await aiohttp.web.TCPSite(runner, "127.0.0.1", 0).start()
        bench = Bench(kube, settings, service, f"http://127.0.0.1:{runner.addresses[0][1]}", monkeypatch)
        yield bench
        for runtime in bench.runtimes:
            await runtime.close()
        await runner.cleanup()


async def test_a_pod_holds_nothing_and_goes_with_its_lease(bench):
    starting, lease = bench.start("a", bench.producer("a"))
    (pod,) = await bench.pods(1)
    spec = pod["spec"]
    assert not spec["automountServiceAccountToken"]
    assert all(volume.keys() == {"name", "emptyDir"} for volume in spec["volumes"])
    assert [variable["name"] for variable in spec["containers"][0]["env"]] == ["NVIDIA_VISIBLE_DEVICES"]
    assert (spec["nodeSelector"], spec["initContainers"][0]["image"]) == ({"pool": "episodes"}, "operator-image")
    assert [owner["name"] for owner in pod["metadata"]["ownerReferences"]] == ["a"]

    def selects(policy):
        return policy["spec"]["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()

    policies = [each for each in children(bench.settings, uid="a") if each["kind"] == "NetworkPolicy"]
    (closing,) = filter(selects, policies)
    assert closing["spec"].keys() == {"podSelector", "policyTypes"}
    assert closing["spec"]["policyTypes"] == ["Ingress", "Egress"]
    for policy in policies:
        bench.kube.create(policy | {"metadata": {"name": "policy"}}, kinds.NETWORKPOLICY, dryRun="All")

    bench.report(pod, RUNNING)
    running = await starting
    await running.check()
    await bench.service.sweep()
    await running.check()
    await lease.aclose()
    await bench.pods(0)


async def test_a_pod_goes_with_its_producer_and_is_missed(bench):
    starting, _ = bench.start("a", bench.producer("a"))
    bench.report(*await bench.pods(1), RUNNING)
    running = await starting
    bench.kube.request("DELETE", POD.path(bench.kube.namespace, "a"))
    await bench.pods(0)
    with pytest.raises(ContainerFailed, match="the container was lost: its pod was deleted"):
        await running.check()


async def test_a_sweep_deletes_a_pod_with_no_lease(bench):
    bench.producer("a")
    owner = bench.kube.request("GET", POD.path(bench.kube.namespace, "a"))
    probe = episode_pods.Probe("image", "127.0.0.1", 1)
    bench.kube.create(
        episode_pods.episode_pod("rljob-episode-x", request(), owner, bench.settings.containers, probe), POD
    )
    await bench.service.sweep()
    assert [pod["metadata"]["name"] for pod in bench.kube.list(POD)] == ["a"]


async def test_a_job_has_a_cap_of_its_own_and_cannot_act_as_another(bench):
    ours, theirs = bench.producer("a"), bench.producer("b")
    for pod, token in (("a", theirs), ("a", ""), ("nobody", ours)):
        with pytest.raises(ContainerFailed, match="does not know this pod"):
            await bench.start(pod, token)[0]
    async with aiohttp.ClientSession() as session:
        refused = await session.get(bench.url + EXEC_PATH, headers={"Authorization": f"Bearer {ours}"})
        assert refused.status == 403

    first, _ = bench.start("a", ours)
    (pod,) = await bench.pods(1)
    waiting = [bench.start("a", ours)[0], bench.start("a", ours)[0], bench.start("b", theirs)[0]]
    jobs = [each["metadata"]["labels"][kinds.EPISODE_UID_LABEL] for each in await bench.pods(3)]
    assert sorted(jobs) == ["a", "a", "b"]
    first.cancel()
    await asyncio.to_thread(
        until, lambda: not bench.kube.answers(POD.path(bench.kube.namespace, pod["metadata"]["name"]))
    )
    await bench.pods(3)
    for task in waiting:
        task.cancel()
    await bench.pods(0)


async def test_an_image_that_the_guard_rails_refuse_gets_no_pod(bench):
    with pytest.raises(ContainerFailed, match=r"refuse the image other\. .* guardRails\.images"):
        await bench.start("a", bench.producer("a"), image="other")[0]
    assert not bench.kube.list(POD, labelSelector=kinds.EPISODE_LABEL)


async def test_a_pod_waits_for_quota(bench, caplog):
    token = bench.producer("a")
    quota = kinds.Kind("ResourceQuota", "", "v1", "resourcequotas")
    bench.kube.create({"metadata": {"name": "room"}, "spec": {"hard": {"pods": "2"}}}, quota)
    until(lambda: bench.kube.list(quota)[0]["status"].get("used"))
    first, lease = bench.start("a", token)
    bench.report(*await bench.pods(1), RUNNING)
    await first
    second, _ = bench.start("a", token, start_timeout_seconds=0.3)
    await asyncio.sleep(0.6)  # time behind the job's own container does not count
    assert not second.done()
    assert "exceeded quota: room" in caplog.text
    third, _ = bench.start("a", token)
    second.cancel()
    await asyncio.wait([second])
    (old,) = await bench.pods(1)
    await lease.aclose()
    await asyncio.to_thread(
        until, lambda: {pod["metadata"]["name"] for pod in bench.kube.list(POD)} - {"a", old["metadata"]["name"]}
    )
    bench.report(*await bench.pods(1), RUNNING)
    await third


def container_is(**state):
    return {"containerStatuses": [{"name": "main", "state": state}]}


FAILURES = {
    "root": ({"user": None}, None, r"violates PodSecurity.*Set agent\.container\.user", True),
    "slow": ({"start_timeout_seconds": 0.2}, None, r"startTimeoutSeconds \(0.2\) passed", False),
    "no-image": ({}, container_is(waiting={"reason": "ErrImagePull", "message": "x: not found"}), "x: not found", True),
    "registry": ({}, container_is(waiting={"reason": "ErrImagePull", "message": "429"}), "ErrImagePull: 429", False),
    "no-shell": ({}, container_is(terminated={"reason": "StartError", "exitCode": 128}), "StartError", True),
    "evicted": ({}, {"phase": "Failed", "reason": "Evicted", "message": "low on disk"}, "Evicted: low on disk", False),
}


@pytest.mark.parametrize("name", FAILURES)
async def test_a_pod_that_cannot_start_fails_with_its_cause(bench, name):
    fields, status, cause, is_lasting = FAILURES[name]
    starting, _ = bench.start("a", bench.producer("a"), **fields)
    if status:
        bench.report(*await bench.pods(1), status)
    with pytest.raises(ContainerFailed, match=f"a container of image did not start: .*{cause}") as raised:
        await starting
    assert raised.value.is_lasting == is_lasting
    await bench.pods(0)


async def test_the_service_may_touch_only_episodes_pods(bench, release):
    bench.producer("a")
    service = Kube(release[1], bench.kube.namespace)

    def refused():
        try:
            service.request("DELETE", POD.path(service.namespace, "a"), dryRun="All")
        except ApiError as error:
            return "only episodes' pods" in str(error)

    until(refused)
    assert "only episodes' pods" in service.kubectl("exec", "a", "--", "true", check=False).stderr
    assert "forbidden" in service.kubectl("get", "secrets", check=False).stderr


def test_a_runtime_class_and_a_network_reach_the_pod():
    owner = {"metadata": {"name": "a", "uid": "1", "labels": {kinds.JOB_LABEL: "j", kinds.UID_LABEL: "2"}}, "spec": {}}
    settings = Settings(containers={"enabled": True, "runtimeClassName": "gvisor"})
    probe = episode_pods.Probe("image", "127.0.0.1", 1)
    pod = episode_pods.episode_pod("name", request(network=True), owner, settings.containers, probe)
    assert pod["spec"]["runtimeClassName"] == "gvisor"
    (online,) = (each["spec"] for each in children(settings, uid="2") if each["metadata"]["name"].endswith("-online"))
    assert online["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert "169.254.0.0/16" in online["egress"][1]["to"][0]["ipBlock"]["except"]


def test_a_pod_does_not_start_while_it_reaches_the_service():
    script = episode_pods._AWAIT_ISOLATION.replace("sleep(0.5)", "sleep(0)")
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = [sys.executable, "-c", script, *map(str, server.getsockname())]
        assert "does not enforce NetworkPolicies" in subprocess.run(command, capture_output=True, text=True).stderr
        server.shutdown(socket.SHUT_RDWR)  # the port stays ours, and refuses
        assert subprocess.run(command).returncode == 0


def test_only_a_job_that_asks_on_a_cluster_that_offers_gets_a_token():
    offering = Settings(containers={"enabled": True})
    assert TOKEN_ENV not in str(children(offering, agent={}))
    *_, driver, _, cluster = children(offering)
    groups = {group["groupName"]: group for group in cluster["spec"]["workerGroupSpecs"]}
    pods = (driver, groups["producer"], groups["consumer"], cluster["spec"]["headGroupSpec"])
    assert [TOKEN_ENV in str(each) for each in pods] == [True, True, False, False]
    with pytest.raises(Fault, match=r"containers\.enabled"):
        children(Settings())
