"""Real training on a two-layer model, in a namespace that enforces `restricted`, under the chart's own rights."""

import json
import re
import subprocess
import sys
from statistics import median

import pytest
import yaml

from rljob_operator.kube.kinds import CONFIGMAP, RAYCLUSTER
from support.cluster_jobs import START, finish, paced, read_log, recovers, trains, uids
from support.kube import ROOT, rljob, until

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(1200)]

STEPS = 45
# Waits until a field of the driver's status passes a test, and prints the field.
WATCH_STATUS = """
import json, time, urllib.request
for _ in range({seconds} * 4):
    value = json.load(urllib.request.urlopen("http://127.0.0.1:8090/status"))["{field}"]
    if {test}:
        raise SystemExit(print(json.dumps(value)))
    time.sleep(0.25)
raise SystemExit(f"{field} is still {{value}}")
"""
READ_BOUNDS = "import os; print(open(os.environ['RLJOB_AUTOSCALE_FILE']).read())"
LIST_PROCESSES = "import psutil; print([each.cmdline()[:1] for each in psutil.process_iter()])"
LOOK_AROUND = "import os; print(os.getuid(), 'RAY_AUTH_TOKEN' in os.environ, os.path.exists('/storage'))"
# One producer takes four seconds a step and the consumer one, whatever else the machine is doing. Once the test makes
# the file, the consumer is the slow one.
SLOW = """
import asyncio, os, time, zlib

def seconds(at_first, later):
    return 0 if os.path.exists("/storage/hurry-code") else later if os.path.exists("/storage/turn") else at_first

async def score(completion):
    await asyncio.sleep(seconds(0.5, 0))
    return zlib.crc32(completion.encode()) % 100 / 100

def loss(tokens):
    time.sleep(seconds(1, 3))
    return -tokens.advantages * tokens.logprobs
"""


def example(path, *overrides):
    command = [sys.executable, "-m", "rljob", "manifest", ROOT / "examples" / path]
    return yaml.safe_load(subprocess.check_output(command + [f"--set={override}" for override in overrides]))


def in_driver(kube, driver, program):
    return kube.kubectl("exec", f"job/{driver}", "--", "python", "-c", program)


def watch(kube, driver, field, test):
    return json.loads(in_driver(kube, driver, WATCH_STATUS.format(seconds=START, field=field, test=test)))


def assert_only_the_driver_is_left(kube, job):
    """Every pod has ended by now. Ray's may stay listed for a moment more."""
    assert {pod["status"]["phase"] for pod in kube.pods(job)} <= {"Succeeded", "Failed"}
    until(lambda: [pod["metadata"]["labels"]["rljob.dev/role"] for pod in kube.pods(job)] == ["driver"])


def delete(kube, job, role):
    kube.kubectl("delete", "pod", f"--selector=rljob.dev/job={job},rljob.dev/role={role}", "--wait=false")


def test_a_job_trains_and_releases_its_cluster(kube, model):
    """The code example, which runs answers in the sandbox. A module from a ConfigMap makes it grow, then shrink."""
    steps = 2 * STEPS  # so that it is still running when it has done both
    kube.create({"metadata": {"name": "code"}, "data": {"slow.py": SLOW}}, CONFIGMAP)
    job = example("code/job.yaml", f"model.name={model}", f"training.steps={steps}", "rollout.maxNewTokens=8")
    job["spec"]["rewards"].append({"type": "python", "function": "slow:score", "concurrency": 1})
    job["spec"]["code"] = {"configMap": "code"}
    job["spec"]["algorithm"] = {"loss": {"function": "slow:loss"}}
    job["spec"]["producers"] = {"autoscale": {"maxReplicas": 2}}
    kube.apply(job)
    trains(kube, "code", attempt=1)
    assert [len(kube.pods("code", role)) for role in ("driver", "head", "producer", "consumer")] == [1, 1, 1, 1]

    producer = kube.pods("code", "producer")[0]["metadata"]["name"]
    seen = kube.kubectl("exec", producer, "--", "python", "-m", "rljob.sandbox", LOOK_AROUND)
    assert seen.split() == ["65534", "False", "False"]

    def row():
        names, values = kube.kubectl("get", "rljobs").splitlines()
        return {name[0]: values[name.start() :].partition(" ")[0] for name in re.finditer(r"\S+", names)}

    first = row()
    assert (first["PHASE"], first["TOTAL"]) == ("Running", str(steps)) and 0 < float(first["REWARD"]) < 1
    until(lambda: int((now := row())["STEP"]) > int(first["STEP"]) and now["REWARD"] != first["REWARD"])

    alone = kube.wait("code", lambda status: status["attempt"]["autoscaledProducers"] == 2, START)
    assert alone["bottleneck"].partition(":")[0] in kube.kubectl("describe", "rljob/code")
    watch(kube, "code-driver-1", "producers", "value == 2")
    both = {pod["metadata"]["name"] for pod in kube.pods("code", "producer")}
    joined = kube.status("code")["step"] + 2
    kube.wait("code", lambda status: status["step"] >= joined + 5, START)
    shares = [line["time/consumer_idle"] / line["time/step"] for line in read_log(kube, "code") if line["step"]]
    assert median(shares[joined : joined + 5]) < median(shares[1 : alone["step"]])

    kube.kubectl("exec", "shell", "--", "touch", "/storage/turn")
    (drained,) = watch(kube, "code-driver-1", "drainedPods", "value")
    assert drained in both
    until(lambda: {pod["metadata"]["name"] for pod in kube.pods("code", "producer")} == both - {drained}, 60)

    assert kube.edit("code", producers={"autoscale": {"maxReplicas": 1}})["metadata"]["generation"] == 2
    until(lambda: '"maxReplicas":1' in in_driver(kube, "code-driver-1", READ_BOUNDS), 120)

    status = finish(kube, "code", steps)
    kube.kubectl("wait", "rljob/code", "--for=condition=Complete")
    assert (status["step"], status["restarts"]) == (steps, 0)
    assert 0 < status["usage"]["keptPercent"] < 100
    assert ".safetensors" in kube.kubectl("exec", "shell", "--", "ls", status["modelPath"])
    assert [line["outcome"] for line in read_log(kube, "code", "ledger.jsonl")] == ["trained"] * 2 * steps
    assert_only_the_driver_is_left(kube, "code")
    log = kube.kubectl("logs", "job/code-driver-1")
    assert f"Step {steps}/{steps}" in log
    assert "Lost producer" not in log  # as it would say of a pod that went undrained

    # The folder outlives the job. The next job of that name finds it finished, but by other reward code.
    kube.kubectl("delete", "rljob/code", "--cascade=foreground")
    kube.kubectl("patch", "configmap/code", "--patch", json.dumps({"data": {"slow.py": SLOW.replace("100", "10")}}))
    job["spec"]["training"]["learningRate"] = 0.5
    kube.apply(job)
    kube.kubectl("wait", "rljob/code", "--for=condition=Failed", f"--timeout={START}s")
    message = kube.told("code", "PreflightFailed")
    assert all(words in message for words in ("slow.py has been edited", "training.learningRate", "resumeFrom"))
    assert not kube.status("code").get("modelPath") and not kube.list(RAYCLUSTER)


def test_ppo_is_suspended_resized_and_scaled_and_survives_the_loss_of_every_part(kube, model, judge, release):
    """All in one job's life, since an attempt takes most of a minute to start."""
    shared = "ReadWriteMany" in kube.kubectl("get", "pvc/runs", "-ojsonpath={.spec.accessModes}")
    pace, judged = {"type": "python", "function": "paced:score"}, {"type": "model", "model": {"name": judge}}
    sections = {
        "code": {"files": {"paced.py": paced("chaos", 2)}},
        "training": {"steps": STEPS},
        "rollout": {"maxStaleness": 0},
    }
    sections |= {"algorithm": {"name": "ppo", "kl": {"coefficient": 0.01}}, "backoffLimit": 0}
    apart = {"rewards": [pace, judged | {"role": {}}], "reference": {"role": {}}, "critic": {"role": {}}}
    kube.apply(rljob("chaos", model, consumers={"replicas": 1 + shared}, **sections, **apart))
    trains(kube, "chaos", attempt=1)
    assert len(kube.pods("chaos", "consumer")) == 1 + shared
    for role in ("reference", "critic", "reward-1"):  # Ray names an actor's process after its class
        (pod,) = kube.pods("chaos", role)
        assert "Actor" in kube.kubectl("exec", pod["metadata"]["name"], "--", "python", "-c", LIST_PROCESSES)

    others = ("driver", "head", "producer", "consumer", "reference", "reward-1")
    kept = uids(kube, "chaos", *others)
    kube.kubectl("delete", "pod", "--selector=rljob.dev/role=critic", "--force")
    assert recovers(kube, "chaos", 1)["attempt"]["number"] == 1
    assert uids(kube, "chaos", *others) == kept

    kube.edit("chaos", suspend=True)
    kube.kubectl("wait", "rljob/chaos", "--for=condition=Suspended", "--timeout=120s")
    paused = kube.status("chaos")
    assert paused["lastCheckpoint"] == paused["step"] > 0  # SIGTERM has saved the last step
    assert not kube.list(RAYCLUSTER)
    assert_only_the_driver_is_left(kube, "chaos")

    kube.edit("chaos", rewards=[pace, judged], reference=None, critic=None)
    kube.edit("chaos", consumers={"replicas": 1, "resources": {"requests": {"cpu": "60m"}}})
    kube.edit("chaos", suspend=False, checkpoint={"everySteps": 2}, terminationGracePeriodSeconds=4)
    assert trains(kube, "chaos", attempt=2)["step"] > paused["step"]
    (consumer,) = kube.pods("chaos", "consumer")
    assert consumer["spec"]["containers"][0]["resources"]["requests"]["cpu"] == "60m"

    lost = kube.pods("chaos", "producer")[0]["metadata"]["uid"]
    delete(kube, "chaos", "producer")
    release.kubectl("delete", "pod", "--all")
    until(lambda: lost not in str(kube.pods("chaos", "producer")), 60)
    for replicas in (2, 1):
        kube.kubectl("scale", "rljob/chaos", f"--replicas={replicas}")
        kube.wait("chaos", producers=replicas, seconds=START)
        watch(kube, "chaos-driver-2", "producers", f"value == {replicas}")
    assert trains(kube, "chaos", attempt=2)["restarts"] == 0

    (cluster,) = kube.list(RAYCLUSTER)
    for attempt, role in enumerate(("head", "driver"), start=3):
        saved = kube.status("chaos")["lastCheckpoint"]
        delete(kube, "chaos", role)
        assert trains(kube, "chaos", attempt)["step"] > saved
        assert [each["metadata"]["uid"] for each in kube.list(RAYCLUSTER)] == [cluster["metadata"]["uid"]]

    status = finish(kube, "chaos", STEPS)
    assert (status["restarts"], status["recoveries"], status["failures"]) == (2, 1, 0)
    assert {"CriticLost", "HeadLost", "DriverLost"} <= {event["reason"] for event in kube.events("chaos")}
    steps = [line for line in read_log(kube, "chaos") if line["step"]]
    assert all({"critic/grad_norm", "kl/avg", "reward/model/avg"} <= line.keys() for line in steps)


def test_a_profile_completes_with_a_recommendation(kube, model):
    kube.apply(example("profile.yaml", f"model.name={model}", "consumers.replicas=1", "sweep.repeats=1"))
    status = kube.wait("sums.profile", phase="Complete", seconds=START)
    results = read_log(kube, "sums.profile", "results.jsonl")
    assert status["step"] == status["totalSteps"] == len(results) and not kube.list(RAYCLUSTER)
    assert {line["phase"] for line in results if line["tokens_per_second"] > 0} == {"generate", "inference", "train"}
    best = status["recommendation"]
    job = yaml.safe_load(kube.kubectl("exec", "shell", "--", "cat", best["manifestPath"]))
    stored = kube.create(job, dryRun="All")["spec"]
    assert stored["training"]["maxTokensPerMicrobatch"] == best["maxTokensPerMicrobatch"] and best["stepSeconds"] > 0
