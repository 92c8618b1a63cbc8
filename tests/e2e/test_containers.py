"""A pod for each episode, from the chart's container service, in a namespace that enforces `restricted`."""

import asyncio
import contextlib
import json
import os
import subprocess

import pytest
import yaml

from rljob.containers.episode import Containers
from rljob.containers.pods import PodRuntime
from rljob.containers.settings import settings_for
from rljob.containers.shell import first_line
from rljob_api.container import POD_ENV, SERVICE_ENV, TOKEN_ENV, AgentContainer
from rljob_operator.kube.kinds import EPISODE_LABEL, POD, RAYCLUSTER
from support.containers import HOLD_ONE, check_commands
from support.kube import ROOT, until

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(1200)]

START = 360
IMAGE = os.environ.get("RLJOB_E2E_IMAGES", "").format("runtime")
# It runs in the episode's pod, and solves the task for every other reply. It fails at a sight of another episode's
# file, of the tests, or of a credential.
AGENT = """
import json, os, sys, urllib.request, zlib
open("mine", "x")
assert not os.listdir("/tests") and not os.path.exists("/var/run/secrets") and "RAY_AUTH_TOKEN" not in os.environ
body = json.dumps({"model": "any", "messages": [{"role": "user", "content": json.load(sys.stdin)["prompt"]}]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
reply = json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"] or ""
solves = zlib.crc32(reply.encode()) % 2
if solves:
    open("median.py", "w").write("import statistics, sys; print(statistics.median(map(float, sys.argv[1:])))")
print(json.dumps({"reward": 0, "solves": solves}))
"""
# From the third step on, an episode keeps its pod for as long as its producer lives.
HOLD = """
import asyncio, os

async def score(container):
    log = "/storage/{namespace}/coding/metrics.jsonl"
    if os.path.exists(log) and '"step":2,' in open(log).read().replace(" ", ""):
        await container.exec_async("touch /tmp/held; sleep 3600", timeout_seconds=None)
    return {{"reward": 0, "pod": (await container.exec_async("uname -n")).stdout}}
"""


def episodes_pods(kube):
    return {pod["metadata"]["name"] for pod in kube.list(POD, labelSelector=EPISODE_LABEL)}


def wait_for_a_held_pod(kube):
    def is_held(pod):
        return not kube.kubectl("exec", pod, "--", "ls", "/tmp/held", check=False).returncode

    kube.wait("coding", lambda _: any(map(is_held, episodes_pods(kube))), START)


async def check_slow_reader(container):
    """The API server hangs up while the end of the output still waits in the service's buffers."""
    sizes = []

    async def feed():
        yield first_line(f"head -c {2**24} /dev/zero")

    async def receive(_, data):
        sizes.append(len(data))
        await asyncio.sleep(len(data) / 2**23)

    runtime = PodRuntime()
    request = settings_for(container, {}, "agent.container").request(IMAGE)
    async with runtime.start(request) as pod:
        assert await asyncio.gather(*(pod.shell(feed(), receive) for _ in range(4))) == [0] * 4
    await runtime.close()
    assert sum(sizes) == 4 * 2**24


async def test_a_harbor_task_trains_with_a_pod_for_each_episode(kube, model, private, tmp_path, monkeypatch):
    kube.kubectl("cp", ROOT / "examples/coding/tasks/fix-median", "shell:/storage/task")
    job = yaml.safe_load((ROOT / "examples/coding/job.yaml").read_text())
    spec = job["spec"]
    resources = {"requests": {"cpu": "10m", "memory": "64Mi"}}
    spec["agent"] = {
        "container": {"image": IMAGE, "user": 1000, "resources": resources},
        "program": {"command": ["python3", "-c", AGENT], "inContainer": True},
    }
    spec["rewards"].append({"type": "python", "function": "hold:score", "timeoutSeconds": 3600})
    spec |= {
        "model": {"name": model},
        "data": {"train": [{"path": "/storage/task"}]},
        "code": {"files": {"hold.py": HOLD.format(namespace=kube.namespace)}},
        "training": {"steps": 9, "promptsPerStep": 1},
        "rollout": {"samplesPerPrompt": 4, "maxNewTokens": 4, "maxStaleness": 0},
        "tracking": {"episodes": {"everySteps": 1}},
        "storage": {"persistentVolumeClaim": "runs"},
    }
    kube.apply(job)
    kube.wait("coding", lambda _: kube.list(RAYCLUSTER), START)

    # While the workers start, the driver's pod can ask for containers too.
    driver = ("exec", "job/coding-driver-1", "--")
    verified = json.loads(kube.kubectl(*driver, "rljob", "verify", "/etc/rljob/job.json"))
    assert verified == {"task": "task", "empty": 0, "solution": 1, "sound": True}
    if private:  # where this process can reach the service
        names = (SERVICE_ENV, POD_ENV, TOKEN_ENV)
        for name, value in zip(names, kube.kubectl(*driver, "printenv", *names).split(), strict=True):
            monkeypatch.setenv(name, value.replace(".svc:", ".svc.cluster.local:"))
        container = AgentContainer(**spec["agent"]["container"], workdir="/tmp/work", env={"GREETING": "hi"})
        async with contextlib.aclosing(Containers(container, "agent.container")) as containers:
            await check_commands(containers, tmp_path)
        await check_slow_reader(container)

    kube.wait("coding", lambda status: status.get("step", 0) >= 2, START)
    wait_for_a_held_pod(kube)
    log = kube.kubectl("exec", "shell", "--", "sh", "-c", f"cat /storage/{kube.namespace}/coding/episodes/*")
    episodes = [json.loads(line) for line in log.split("\n")[:-1]]
    assert len({episode["reward_notes"]["score"]["pod"] for episode in episodes}) == len(episodes) >= 8
    assert {(episode["reward_parts"]["solves"], episode["reward"]) for episode in episodes} == {(0, 0), (1, 1)}
    assert "failed" not in kube.kubectl("logs", "job/coding-driver-1")

    before = episodes_pods(kube)
    kube.kubectl("delete", "pod", "--selector=rljob.dev/role=driver", "--force")
    until(lambda: not before & episodes_pods(kube), 120)

    # The next attempt's driver holds a pod, since its workers would take another half a minute.
    kube.wait("coding", lambda status: status["attempt"]["number"] == 2 and status["phase"] == "Starting", START)
    command = ["kubectl", f"--namespace={kube.namespace}", "exec", "job/coding-driver-2", "--"]
    with subprocess.Popen([*command, "python", "-c", HOLD_ONE, IMAGE], stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        assert episodes_pods(kube)
        kube.kubectl("delete", "rljob", "coding")
        until(lambda: not episodes_pods(kube), 90)
        holder.kill()
