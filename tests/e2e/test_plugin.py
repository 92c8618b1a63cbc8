"""`kubectl rljob` on an object store, and `helm test`."""

import os
import signal
import socket
import subprocess
import threading
from contextlib import suppress
from urllib.parse import urlsplit

import pytest
import yaml

from rljob_operator.kube.kinds import POD, RLJOB
from support.kube import CHART, until
from support.runs import write_job

pytestmark = [pytest.mark.e2e, pytest.mark.nightly, pytest.mark.timeout(900)]


@pytest.fixture
def bucket(kube, private, request):
    """A place on an S3 server, for which only the Secret `s3` has the address and the keys."""
    if not private:
        pytest.skip("only the private cluster's pods can reach this machine")
    url = request.getfixturevalue("s3")
    server = urlsplit(os.environ["AWS_ENDPOINT_URL"])
    node = kube.request("GET", POD.path(kube.namespace, "shell"))["status"]["hostIP"]

    def pump(source, target):
        with suppress(OSError):
            while data := source.recv(2**16):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def forward(listener):
        with suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection((server.hostname, server.port))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=pump, args=pair, daemon=True).start()

    with socket.create_server((node, 0)) as listener:
        threading.Thread(target=forward, args=[listener], daemon=True).start()
        keys = {name: os.environ[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
        keys["AWS_EC2_METADATA_DISABLED"] = "true"
        keys["AWS_ENDPOINT_URL"] = f"http://{node}:{listener.getsockname()[1]}"
        kube.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s3"}, "stringData": keys})
        yield url


def test_a_laptop_without_the_buckets_keys_follows_a_job_across_attempts(kube, bucket, model, tmp_path):
    (tmp_path / "naïve rows [1].csv").write_text("prompt\n" + "".join(f"Say {n}\n" for n in range(8)))
    job = write_job(
        tmp_path,
        model,
        data={"train": [{"path": "naïve rows [1].csv"}]},
        training={"steps": 10_000},
        storage={"uri": bucket, "cache": "runs"},
        envFrom=[{"secretRef": {"name": "s3"}}],
    )
    job.write_text(job.read_text().replace("/storage/", "/cache/"))  # the model is on the claim
    env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}

    def start(*arguments):
        command = ["kubectl", "rljob", *map(str, arguments), "-n", kube.namespace]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=tmp_path, env=env, start_new_session=True, **pipes)

    def finish(process, code=0):
        printed = process.communicate(timeout=400)[0]
        print(printed[-3000:])
        assert process.returncode == code
        return printed

    def transfer_pods():
        return kube.list(POD, labelSelector="rljob.dev/role=transfer")

    assert "Uploading" in finish(start("submit", job))
    follower = start("logs", "small")
    kube.wait("small", lambda status: status.get("step", 0) >= 2, seconds=300)
    assert "is there already" in finish(start("submit", job))
    finish(start("fetch", "small", "report", "logs"))
    assert "Does it learn?" in (tmp_path / "small/report.html").read_text()
    assert "It is written when the job finishes" in finish(start("fetch", "small", "model"), 2)

    (driver,) = kube.pods("small", "driver")
    kube.request("DELETE", POD.path(kube.namespace, driver["metadata"]["name"]), {"gracePeriodSeconds": 0})
    kube.wait(
        "small", lambda status: status["attempt"]["number"] == 2 and status["attempt"].get("checked"), seconds=300
    )
    kube.edit("small", suspend=True)
    followed = finish(follower)
    assert (followed.count("==> small-driver-"), followed.count("Checking small")) == (2, 2)
    assert "small is Suspended" in followed

    afterwards = finish(start("logs", "small"))
    assert f"==> {driver['metadata']['name']}, from the run folder <==" in afterwards
    assert afterwards.index("Step 1/") < afterwards.index("==> small-driver-2")

    until(lambda: not transfer_pods())
    interrupted = start("fetch", "small")
    until(transfer_pods)
    os.killpg(interrupted.pid, signal.SIGINT)
    finish(interrupted, 75)
    until(lambda: not transfer_pods())

    kube.request("DELETE", RLJOB.path(kube.namespace, "small"))
    finish(start("fetch", "small", "--manifest", job, "--output", "later"))
    assert len(list((tmp_path / "later/logs").iterdir())) == 2


def test_helm_test_trains_the_example(kube, release, private, model, tmp_path):
    """With the example's own claim, and the model from the other one."""
    if private:  # it has no StorageClass
        (tmp_path / "volume").mkdir()
        (tmp_path / "volume").chmod(0o777)
        place = {"hostPath": {"path": str(tmp_path / "volume")}, "capacity": {"storage": "8Gi"}}
        volume = {"metadata": {"name": "hello"}, "spec": place | {"accessModes": ["ReadWriteOnce"]}}
        kube.request("POST", "/api/v1/persistentvolumes", volume)
    pod = {
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "runs"}}],
        "containers": [
            {"name": "main", "volumeMounts": [{"name": "models", "mountPath": "/models", "readOnly": True}]}
        ],
    }
    spec = {"model": {"name": model.replace("/storage/", "/models/")}, "podTemplate": {"spec": pod}}
    helm = ("helm", f"--namespace={release.namespace}")
    values = yaml.safe_dump({"tests": {"spec": spec}})
    release.run(*helm, "upgrade", "rljob", CHART, "--reset-then-reuse-values", "-f-", input=values)

    done = release.run(*helm, "test", "rljob", "--timeout=10m", "--logs", check=False)

    assert done.returncode == 0, done.stderr + release.kubectl("logs", "rljob-test", check=False).stdout
    assert "trained 3 steps" in done.stdout
    until(lambda: not kube.list(RLJOB))
