"""The cluster tests. `make e2e` says which images to use, and whether the cluster is its private one.

They run one at a time, since a job that starts keeps two cores busy.
"""

import json
import os
import secrets
from contextlib import ExitStack

import pytest

from rljob_operator.kube.kinds import EVENT, JOB_LABEL, OWNERS, POD, RAYCLUSTER, RLJOB
from support.kube import ROOT, Kube, until
from support.tutorial import Reader

IMAGES = os.environ.get("RLJOB_E2E_IMAGES", "")
PRIVATE = bool(os.environ.get("RLJOB_E2E_PRIVATE"))
RUN = f"rljob-e2e-{secrets.token_hex(2)}"
SMALL = {"resources": {"requests": {"cpu": "50m", "memory": "512Mi"}}}
# A request is also a share of a busy node, and workers give up on a head that is much slower than they are.
HEAD = {"resources": {"requests": {"cpu": "150m", "memory": "512Mi"}}}
VALUES = {
    "image": IMAGES.format("operator"),
    "namespaces": [f"{RUN}-jobs"],
    "resources": {"requests": {"cpu": "50m"}},
    "pollSeconds": 1,
    "containers": {"enabled": True, "checkIsolation": False},  # the private cluster enforces no NetworkPolicy
    "defaults": {
        "image": IMAGES.format("runtime"),
        "env": [{"name": "RAY_raylet_start_wait_time_s", "value": "120"}],
        "roles": dict.fromkeys(("driver", "producers", "consumers"), SMALL) | {"head": HEAD},
    },
    "nodePools": [{"name": name, "nodeSelector": {"e2e.rljob.dev/pool": name}} for name in ("h100", "a10", "nowhere")],
}
SHELL = {
    "containers": [
        {
            "name": "shell",
            "image": IMAGES.format("runtime"),
            "command": ["sleep", "infinity"],
            "volumeMounts": [{"name": "runs", "mountPath": "/storage"}],
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        }
    ],
    "volumes": [{"name": "runs", "persistentVolumeClaim": {"claimName": "runs"}}],
    "securityContext": {
        "runAsNonRoot": True,
        "runAsUser": 1000,
        "fsGroup": 1000,
        "seccompProfile": {"type": "RuntimeDefault"},
    },
    "terminationGracePeriodSeconds": 1,
}


@pytest.fixture(scope="session")
def private():
    return PRIVATE


@pytest.fixture(scope="session")
def release(missing, tmp_path_factory):
    """The chart, installed by the tutorial's command, but with the tests' values and in a namespace of its own."""
    if not IMAGES:
        missing("A cluster", "run `make e2e`")
    with ExitStack() as stack:
        admin = Kube()
        assert admin.answers(RAYCLUSTER.root), "install KubeRay 1.5 or later first"
        ours, jobs = admin.new_namespace(RUN), admin.new_namespace(f"{RUN}-jobs")
        stack.callback(admin.kubectl, "delete", "namespace", ours.namespace, jobs.namespace, "--wait=false")
        first = {"enabled": not admin.answers(RLJOB.root)}  # an earlier run leaves the CRD behind
        if not (first["enabled"] or PRIVATE):
            admin.kubectl("apply", "-f", ROOT / "crds")
        own = f"--namespace={ours.namespace} -f values.json"
        own += f" --set image={VALUES['image']} --set defaults.image={VALUES['defaults']['image']}"
        prelude = f'helm() {{ command helm "$@" {own}; }}'
        reader = Reader(tmp_path_factory.mktemp("release"), prelude, {"REGISTRY": "unused"})
        (reader.folder / "values.json").write_text(json.dumps(VALUES | {"crds": first, "userRoles": first}))
        reader.follow("Install the chart")
        stack.callback(ours.run, "helm", "uninstall", "rljob", f"--namespace={ours.namespace}")
        yield ours


@pytest.fixture(scope="session")
def jobs(release, tmp_path_factory):
    """The namespace of the jobs. It has the claim `runs`, and the pod `shell`, through which tests look into that."""
    kube = Kube(namespace=f"{RUN}-jobs")
    if PRIVATE:
        folder = tmp_path_factory.mktemp("claim")
        folder.chmod(0o777)
        volume = {"accessModes": ["ReadWriteMany"], "capacity": {"storage": "20Gi"}, "hostPath": {"path": str(folder)}}
        kube.request("POST", "/api/v1/persistentvolumes", {"metadata": {"name": RUN}, "spec": volume})
    mode = "ReadWriteMany" if PRIVATE else os.environ.get("RLJOB_E2E_ACCESS_MODE", "ReadWriteOnce")
    claim = {"accessModes": [mode], "resources": {"requests": {"storage": "20Gi"}}}
    claims = f"/api/v1/namespaces/{kube.namespace}/persistentvolumeclaims"
    kube.request("POST", claims, {"metadata": {"name": "runs"}, "spec": claim})
    kube.request("POST", POD.path(kube.namespace), {"metadata": {"name": "shell"}, "spec": SHELL})
    kube.kubectl("wait", "pod/shell", "--for=condition=Ready", "--timeout=5m")
    return kube


@pytest.fixture(scope="session")
def model(jobs, tiny_model):
    jobs.kubectl("cp", tiny_model, "shell:/storage/tiny")
    return "/storage/tiny"


@pytest.fixture(scope="session")
def judge(jobs, tiny_model, tmp_path_factory):
    """A reward model."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    folder = tmp_path_factory.mktemp("judge")
    AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=1).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tiny_model).save_pretrained(folder)
    jobs.kubectl("cp", folder, "shell:/storage/judge")
    return "/storage/judge"


@pytest.fixture
def kube(jobs, release):
    """Shows what happened, for when the test fails, and leaves no job behind."""
    yield jobs
    print(jobs.kubectl("get", "events", "--field-selector=involvedObject.kind=RLJob", "--sort-by=.lastTimestamp"))
    print(jobs.kubectl("get", "rljobs,rlprofiles,pods"))
    print(jobs.kubectl("logs", f"--selector={JOB_LABEL}", "--prefix", "--tail=40", check=False).stdout)
    print(release.kubectl("logs", "--selector=app.kubernetes.io/name=rljob-operator", "--tail=30", check=False).stdout)
    for kind in OWNERS.values():
        jobs.request("DELETE", kind.path(jobs.namespace))
    jobs.request("DELETE", EVENT.path(jobs.namespace))
    until(lambda: not jobs.list(RAYCLUSTER), 90)
    jobs.request("DELETE", POD.path(jobs.namespace), {"gracePeriodSeconds": 1}, labelSelector=JOB_LABEL)
