"""Real Kubernetes programs for tests and benchmarks: a control plane on loopback, KubeRay, Kueue and our operator."""

import base64
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode

import urllib3
import yaml
from kubernetes import client, config

from rljob_operator.kube.client import ApiError
from rljob_operator.kube.kinds import CLAIM, EVENT, JOB_LABEL, OWNERS, POD, RLJOB, RLPROFILE, ROLE_LABEL
from support.tiny import spec_fields

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "charts/rljob"


def rljob(name="job", model="unused", **sections):
    spec = spec_fields(model, **{"storage": {"persistentVolumeClaim": "runs"}} | sections)
    return {"apiVersion": RLJOB.api_version, "kind": RLJOB.name, "metadata": {"name": name}, "spec": spec}


def rlprofile(name="job", model="unused", **sections):
    return rljob(name, model, **sections) | {"kind": RLPROFILE.name}


def until(find, seconds=30, what=None):
    """Polls until `find()` gives something true, and returns that."""
    end = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < end, f"waited {seconds} s for {what() if what else find}"
        time.sleep(0.1 if seconds <= 30 else 0.5)
    return found


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextmanager
def running(log, *command, **env):
    with open(log, "ab") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=os.environ | env)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


class Kube:
    """One cluster, and one namespace in it."""

    def __init__(self, kubeconfig=None, namespace="default"):
        self.kubeconfig, self.namespace = kubeconfig and str(kubeconfig), namespace
        self.env = {"KUBECONFIG": self.kubeconfig} if kubeconfig else {}
        self.config = client.Configuration()
        config.load_kube_config(self.kubeconfig, client_configuration=self.config)
        self.rest = client.rest.RESTClientObject(self.config)

    def run(self, *command, input=None, check=True):
        done = subprocess.run(
            list(map(str, command)), input=input, env=os.environ | self.env, capture_output=True, text=True
        )
        assert not check or done.returncode == 0, f"{command}: {done.stderr}"
        return done.stdout if check else done

    def kubectl(self, *arguments, **options):
        return self.run("kubectl", f"--namespace={self.namespace}", *arguments, **options)

    def apply(self, *objects):
        return self.kubectl("apply", "-f", "-", input=yaml.safe_dump_all(objects))

    def request(self, method, path, body=None, **query):
        """Many times quicker than kubectl. A PATCH is a merge patch."""
        headers = {"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"}
        headers |= {token["key"]: token["value"] for token in self.config.auth_settings().values()}
        response = self.rest.request(method, f"{self.config.host}{path}?{urlencode(query)}", headers, body)
        data = response.read()
        if response.status >= 400:
            raise ApiError(response.status, json.loads(data)["message"] if data.startswith(b"{") else data.decode())
        return json.loads(data) if data.startswith(b"{") else data.decode()

    def answers(self, path):
        with suppress(ApiError, urllib3.exceptions.HTTPError, client.ApiException):
            return bool(self.request("GET", path))

    def create(self, body, kind=None, **query):
        kind = kind or OWNERS[body["kind"]]
        return self.request("POST", kind.path(self.namespace), body, fieldValidation="Strict", **query)

    def edit(self, name, kind=RLJOB, **spec):
        return self.request("PATCH", kind.path(self.namespace, name), {"spec": spec})

    def list(self, kind, **query):
        return self.request("GET", kind.path(self.namespace), **query)["items"]

    def pods(self, job, role=None):
        return self.list(POD, labelSelector=f"{JOB_LABEL}={job}" + (f",{ROLE_LABEL}={role}" if role else ""))

    def events(self, job):
        return self.list(EVENT, fieldSelector=f"involvedObject.kind=RLJob,involvedObject.name={job}")

    def status(self, job):
        """With the reason and message of `Progressing` at the top. A profile is NAME.profile, as in its pods' label."""
        name, is_profile, _ = job.partition(".")
        status = self.request("GET", (RLPROFILE if is_profile else RLJOB).path(self.namespace, name)).get("status", {})
        progressing = next((each for each in status.get("conditions", []) if each["type"] == "Progressing"), {})
        return status | {key: progressing.get(key) for key in ("reason", "message")}

    def wait(self, job, holds=lambda status: True, seconds=30, **fields):
        def find():
            status = self.status(job)
            found = all(status.get(key) == value for key, value in fields.items()) and holds(status)
            assert found or status.get("phase") != "Failed", status["message"]
            return found and status

        return until(find, seconds, lambda: f"{fields}, and found {self.status(job)}")

    def told(self, job, reason, seconds=30):
        """Waits for a reason in the conditions and in a warning Event, and returns the message."""
        message = self.wait(job, reason=reason, seconds=seconds)["message"]
        until(lambda: any((each["type"], each["reason"]) == ("Warning", reason) for each in self.events(job)))
        return message

    def new_namespace(self, name):
        """One that enforces the `restricted` Pod Security level."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.request("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        until(lambda: self.answers(f"/api/v1/namespaces/{name}/serviceaccounts/default"))
        return Kube(self.kubeconfig, name)

    def claim(self, name="runs", mode="ReadWriteMany", **spec):
        spec |= {"accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}}
        self.create({"metadata": {"name": name}, "spec": spec}, CLAIM)

    def helm(self, *arguments, values=None, **options):
        values = json.dumps(values or {})
        return self.run("helm", *arguments, CHART, f"--namespace={self.namespace}", "-f-", input=values, **options)


def write_kubeconfig(path, server, authority, token):
    cluster = {"server": server, "certificate-authority": str(authority)}
    document = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    path.touch(0o600)
    path.write_text(json.dumps(document))
    return path


def write_certificate(folder):
    key, certificate = folder / "tls.key", folder / "tls.crt"
    arguments = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    arguments += ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", *arguments, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    return key, certificate


CONTROL_PLANE = ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "helm", "openssl")


@contextmanager
def control_plane(folder):
    """etcd, an API server and the controllers, with no node. It needs no root, and listens on loopback alone."""
    key, certificate = write_certificate(folder)
    etcd, peer, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    token = secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    kube = Kube(write_kubeconfig(folder / "admin.conf", f"https://127.0.0.1:{port}", certificate, token))
    controllers = "job,garbagecollector,serviceaccount,resourcequota,clusterrole-aggregation"
    with ExitStack() as stack:

        def start(name, flags):
            stack.enter_context(running(folder / f"{name}.log", name, *(f"--{k}={v}" for k, v in flags.items())))

        urls = {"listen-client-urls": etcd, "advertise-client-urls": etcd, "listen-peer-urls": peer}
        start("etcd", {"data-dir": folder / "etcd"} | urls)
        flags = {
            "etcd-servers": etcd,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": port,
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "10.96.0.0/16",
            "authorization-mode": "RBAC",
            "enable-admission-plugins": "OwnerReferencesPermissionEnforcement",
            "token-auth-file": folder / "tokens.csv",
            "tls-cert-file": certificate,
            "tls-private-key-file": key,
            "service-account-issuer": "test",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
        }
        start("kube-apiserver", flags)
        until(lambda: kube.answers("/readyz"), 90)
        flags = {"kubeconfig": kube.kubeconfig, "leader-elect": "false", "secure-port": 0, "controllers": controllers}
        start("kube-controller-manager", flags)
        until(lambda: kube.answers("/api/v1/namespaces/default/serviceaccounts/default"), 60)
        yield kube


@contextmanager
def operator(admin, folder, release="rljob"):
    """The operator as a process, with the settings and the rights that the chart gave it in `admin.namespace`."""
    name = f"{release}-operator"
    token = admin.kubectl("create", "token", name).strip()
    kubeconfig = write_kubeconfig(folder / "operator.conf", admin.config.host, admin.config.ssl_ca_cert, token)
    values, port = folder / "values.yaml", free_port()
    values.write_text(admin.kubectl("get", "configmap", name, r"--output=jsonpath={.data.values\.yaml}"))
    command = (
        sys.executable,
        "-m",
        "rljob_operator",
        "run",
        f"--values={values}",
        "--host=127.0.0.1",
        f"--port={port}",
    )

    def ready():
        assert process.poll() is None, (folder / "operator.log").read_text()
        with suppress(urllib3.exceptions.HTTPError):
            url = f"http://127.0.0.1:{port}/readyz"
            return urllib3.request("GET", url, headers={"Connection": "close"}, retries=False).status == 200

    with running(folder / "operator.log", *command, KUBECONFIG=str(kubeconfig)) as process:
        until(ready, 60)
        process.port = port
        yield process


def shipped_with(program):
    """The manifests that `hack/tools.sh e2e` keeps beside a program."""
    return Path(shutil.which(program)).parent.parent / "share" / program


def install_crds(kube, program):
    kube.kubectl("create", "-f", shipped_with(program) / "crd/bases")
    wait_for_crds(kube)


def wait_for_crds(kube):
    # `wait` fails at once on a CRD that has no conditions yet.
    until(lambda: not kube.kubectl("wait", "crd", "--all", "--for=condition=Established", check=False).returncode, 60)


def kuberay(kube, folder):
    quiet = ("--enable-leader-election=false", "--metrics-addr=0", "--health-probe-bind-address=0")
    return running(folder / "kuberay.log", "ray-operator", *quiet, **kube.env)


@contextmanager
def kueue(kube, folder):
    """Kueue as a process, with its webhooks for Jobs and RayClusters, elastic jobs allowed, and a queue required."""
    _, certificate = write_certificate(folder)
    port, health = free_port(), free_port()
    settings = {
        "apiVersion": "config.kueue.x-k8s.io/v1beta2",
        "kind": "Configuration",
        "health": {"healthProbeBindAddress": f"127.0.0.1:{health}"},
        "metrics": {"bindAddress": "0"},
        "webhook": {"host": "127.0.0.1", "port": port, "certDir": str(folder)},
        "internalCertManagement": {"enable": False},
        "leaderElection": {"leaderElect": False},
        "manageJobsWithoutQueueName": True,
        "integrations": {"frameworks": ["batch/job", "ray.io/raycluster"]},
        "featureGates": {"ElasticJobsViaWorkloadSlices": True, "VisibilityOnDemand": False},
    }
    (folder / "kueue.yaml").write_text(json.dumps(settings))
    hooks = list(yaml.safe_load_all((shipped_with("kueue") / "webhook/manifests.yaml").read_text()))
    for each in hooks:
        wanted = ("job.kb.io", "raycluster.kb.io", "workload.kb.io", "clusterqueue.kb.io")
        each["webhooks"] = [hook for hook in each["webhooks"] if hook["name"][1:] in wanted]
        for hook in each["webhooks"]:
            hook["namespaceSelector"] = {"matchLabels": {"kubernetes.io/metadata.name": kube.namespace}}
            url = f"https://127.0.0.1:{port}{hook['clientConfig']['service']['path']}"
            hook["clientConfig"] = {"url": url, "caBundle": base64.b64encode(certificate.read_bytes()).decode()}

    def ready():
        assert process.poll() is None, (folder / "kueue.log").read_text()[-3000:]
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    install_crds(kube, "kueue")
    # It insists on a certificate in /etc, so it gets an /etc of its own. That needs root.
    shutil.copytree(folder, folder / "etc/kueue/metrics/certs", ignore=shutil.ignore_patterns("etc"))
    script = 'mount --bind "$0/etc" /etc && exec kueue --config="$0/kueue.yaml"'
    with running(folder / "kueue.log", "unshare", "--mount", "sh", "-c", script, folder, **kube.env) as process:
        until(ready, 60)
        kube.apply(*hooks)
        try:
            yield
        finally:
            kube.kubectl("delete", "-f", "-", input=yaml.safe_dump_all(hooks))
