"""The operator under load, beside KubeRay's RayJob controller. Needs `hack/tools.sh e2e`, but no root and no node.

    python benchmarks/many_jobs.py [--jobs 100 1000]

Each system and size gets a new control plane, with the Job controller running. Times run from the first request to the
moment that a watch shows the last job's child. Ours is the driver Job, the third object that it creates, and KubeRay's
the RayCluster. KubeRay runs with its program's defaults, and with no limit on its CPU.
"""

import argparse
import json
import re
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import urllib3

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from rljob_operator.kube.kinds import JOB, RAYCLUSTER, RLJOB, Kind
from support.kube import Kube, control_plane, install_crds, kuberay, operator, rljob, until

RAYJOB = Kind("RayJob", "ray.io", "v1", "rayjobs")
CHANGES = 200
QUIET_SECONDS = 20


def rayjob(name):
    template = {"spec": {"containers": [{"name": "ray", "image": "unused"}]}}
    groups = [{"groupName": role, "replicas": 1, "template": template} for role in ("producer", "consumer")]
    spec = {
        "entrypoint": "true",
        "rayClusterSpec": {"headGroupSpec": {"template": template}, "workerGroupSpecs": groups},
    }
    return {"apiVersion": RAYJOB.api_version, "kind": RAYJOB.name, "metadata": {"name": name}, "spec": spec}


class Watch:
    """When each value of `mark(object)` was first seen."""

    def __init__(self, kube: Kube, kind, mark):
        self.times, self.events = {}, 0
        headers = {token["key"]: token["value"] for token in kube.config.auth_settings().values()}
        version = kube.request("GET", kind.path(kube.namespace), limit=1)["metadata"]["resourceVersion"]
        url = f"{kube.config.host}{kind.path(kube.namespace)}?watch=1&resourceVersion={version}"
        response = kube.rest.pool_manager.request("GET", url, headers=headers, preload_content=False, timeout=None)
        threading.Thread(target=self._read, args=(response, mark), daemon=True).start()

    def _read(self, response, mark):
        with suppress(urllib3.exceptions.HTTPError):  # the API server is gone at the end
            for line in response:
                self.events += 1
                self.times.setdefault(mark(json.loads(line)["object"]), time.monotonic())


def time_to_children(kube, count, make, kind, child):
    children = Watch(kube, child, lambda body: body["metadata"]["ownerReferences"][0]["name"])
    start = time.monotonic()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: kube.create(make(f"job-{number}"), kind), range(count)))
    until(lambda: len(children.times) == count, 900)
    return max(children.times.values()) - start


def writes(kube):
    """By anyone, to the kinds that the operator may write."""
    kinds = ("rljobs", "jobs", "rayclusters", "pods", "configmaps", "secrets", "networkpolicies", "events")
    lines = (
        line for line in kube.request("GET", "/metrics").splitlines() if line.startswith("apiserver_request_total")
    )
    wanted = (line for line in lines if any(f'resource="{kind}"' in line for kind in kinds))
    return sum(float(line.split()[-1]) for line in wanted if not re.search('verb="(GET|LIST|WATCH)"', line))


def settle(kube):
    def is_still():
        before = writes(kube)
        time.sleep(3)
        return writes(kube) == before

    until(is_still, 600)


def reaction_times(kube, count):
    """From the request that suspends a job to the deletion of its driver, with all the other jobs in place."""
    gone = Watch(kube, JOB, lambda body: body["metadata"]["name"])
    seconds = []
    for number in range(min(count, CHANGES)):
        name, start = f"job-{number}-driver-1", time.monotonic()
        kube.edit(f"job-{number}", suspend=True)
        seconds.append(until(lambda name=name: gone.times.get(name)) - start)
        time.sleep(0.1)
    return sorted(seconds)


def measure(system, count):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        kube = stack.enter_context(control_plane(folder))
        install_crds(kube, "ray-operator")
        if system == "kuberay":
            stack.enter_context(kuberay(kube, folder))
            until(lambda: "Starting workers" in (folder / "kuberay.log").read_text())
            return {"seconds": time_to_children(kube, count, rayjob, RAYJOB, RAYCLUSTER)}
        kube.helm("install", "rljob")
        kube.claim()
        process = psutil.Process(stack.enter_context(operator(kube, folder)).pid)
        figures = {"seconds": time_to_children(kube, count, rljob, RLJOB, JOB)}
        until(lambda: kube.pods(f"job-{count - 1}"), 600)
        settle(kube)
        before = writes(kube)
        time.sleep(QUIET_SECONDS)
        figures["idle_writes"] = writes(kube) - before
        seconds = reaction_times(kube, count)
        figures |= {"reaction_p50": seconds[len(seconds) // 2], "reaction_p99": seconds[len(seconds) * 99 // 100]}
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        return figures | {"peak_megabytes": int(peak[1]) / 1024, "cpu_seconds": sum(process.cpu_times()[:2])}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, nargs=2, default=[100, 1000])
    few, many = parser.parse_args().jobs
    results = {}
    for count in (few, many):
        for system in ("rljob", "kuberay"):
            figures = results[system, count] = measure(system, count)
            print(
                json.dumps({"system": system, "jobs": count} | {k: round(v, 3) for k, v in figures.items()}), flush=True
            )
    ours = results["rljob", many]
    targets = {
        "time to the last child, over KubeRay's": (ours["seconds"] / results["kuberay", many]["seconds"], 1),
        f"time for each of {many} jobs, over that for each of {few}": (
            ours["seconds"] / many / (results["rljob", few]["seconds"] / few),
            1.25,
        ),
        "peak memory in MB": (ours["peak_megabytes"], 500),
        "seconds to act on a change, 99th percentile": (ours["reaction_p99"], 1),
        f"writes in {QUIET_SECONDS} idle seconds": (ours["idle_writes"], 0),
    }
    for name, (value, limit) in targets.items():
        print(f"{'met   ' if value <= limit else 'MISSED'} {name}: {value:.2f} (at most {limit})")
    sys.exit(any(value > limit for value, limit in targets.values()))


if __name__ == "__main__":
    main()
