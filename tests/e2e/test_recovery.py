"""A consumer that is lost in each way. With `-rP`, it prints the times of docs/performance.md."""

import time

import pytest

from support.cluster_jobs import START, finish, paced, uids
from support.kube import rljob

pytestmark = [pytest.mark.e2e, pytest.mark.nightly, pytest.mark.timeout(1200)]

STEPS = 250
KILL = "import psutil; [p.kill() for p in psutil.process_iter() if ''.join(p.cmdline()).startswith('ray::Consumer')]"


def test_only_the_lost_consumer_is_replaced(kube, model):
    def consumer():
        (pod,) = kube.pods("timed", "consumer")
        return pod["metadata"]["name"]

    losses = {
        "A killed process": lambda pod: kube.kubectl("exec", pod, "--", "python", "-c", KILL),
        "A pod deleted by force": lambda pod: kube.kubectl("delete", "pod", pod, "--force"),
        "A drained pod": lambda pod: kube.kubectl("delete", "pod", pod, "--wait=false"),
    }
    sections = {"code": {"files": {"paced.py": paced("timed", 0.5)}}, "checkpoint": {"everySteps": 3}}
    rewards = [{"type": "python", "function": "paced:score"}]
    began = time.monotonic()
    kube.apply(rljob("timed", model, rewards=rewards, training={"steps": STEPS}, **sections))
    kube.wait("timed", lambda status: status.get("step"), START)
    cold = time.monotonic() - began
    print(f"A cold start: {cold:.1f} s")
    others = uids(kube, "timed", "driver", "head", "producer")

    for number, (name, lose) in enumerate(losses.items(), start=1):
        time.sleep(cold / 3)  # for the spare's imports
        pod = consumer()
        began = time.monotonic()
        lose(pod)
        status = kube.wait("timed", recoveries=number, seconds=START)
        reached = status["attempt"]["recovery"]["fromStep"]
        kube.wait("timed", lambda status, reached=reached: status["step"] > reached, START, phase="Running")
        seconds = time.monotonic() - began
        print(f"{name}: {seconds:.1f} s to a new step, or {seconds / cold:.2f} of a cold start")

    assert uids(kube, "timed", "driver", "head", "producer") == others
    status = finish(kube, "timed", STEPS)
    assert (status["restarts"], status["recoveries"], status["failures"]) == (0, 3, 0)
