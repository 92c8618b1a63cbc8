"""Jobs that really train on a cluster: pacing them, waiting for them, and reading their run folders."""

import json

from rljob_operator.kube.kinds import RAYCLUSTER

START = 360  # seconds for an attempt to begin training, on a busy machine
_PACED = """
import asyncio, os, zlib

async def score(completion):
    if not os.path.exists("/storage/hurry-{job}"):
        await asyncio.sleep({seconds})
    return zlib.crc32(completion.encode()) % 100 / 100
"""


def paced(job, seconds):
    """A reward's module that holds the run to a step in so many seconds, until `finish`."""
    return _PACED.format(job=job, seconds=seconds)


def uids(kube, job, *roles):
    """Which pods these roles have, and how often their containers were started again."""
    pods = [pod for role in roles for pod in kube.pods(job, role)]
    return {pod["metadata"]["uid"]: pod["status"]["containerStatuses"][0]["restartCount"] for pod in pods}


def read_log(kube, job, file="metrics.jsonl"):
    text = kube.kubectl("exec", "shell", "--", "cat", f"/storage/{kube.namespace}/{job}/{file}")
    return [json.loads(line) for line in text.split("\n")[:-1]]


def trains(kube, job, attempt):
    """Waits until this attempt has trained a step beyond what the job showed before."""
    first = kube.wait(job, lambda status: status.get("attempt", {}).get("number", 0) >= attempt, START, phase="Running")
    assert first["attempt"]["number"] == attempt, "an attempt ended that nothing was done to"
    return kube.wait(job, lambda status: status["step"] > first["step"], START)


def recovers(kube, job, number):
    """Waits for this recovery, and for a step after it."""
    kube.wait(job, lambda status: status["recoveries"] >= number, START)
    return trains(kube, job, kube.status(job)["attempt"]["number"])


def finish(kube, job, steps):
    """Returns the status, having checked that each step and each prompt is in the logs once."""
    kube.kubectl("exec", "shell", "--", "touch", f"/storage/hurry-{job}")
    status = kube.wait(job, phase="Complete", seconds=START)
    assert [line["step"] for line in read_log(kube, job) if line["step"]] == list(range(1, steps + 1))
    prompts = [(line["epoch"], line["source"], line["row"]) for line in read_log(kube, job, "ledger.jsonl")]
    assert len(set(prompts)) == len(prompts) == 2 * steps
    assert not kube.list(RAYCLUSTER)
    return status
