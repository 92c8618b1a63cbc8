"""What a user who may only create RLJobs can and cannot get, from a real API server and the operator's process."""

import copy
import re
from contextlib import suppress
from typing import NamedTuple

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from rljob_api.manifest import load_document, validate
from rljob_api.schema import DEFINITIONS
from rljob_operator.children import all_children
from rljob_operator.children.blueprint import Blueprint, Fault
from rljob_operator.kube.client import ApiError
from rljob_operator.kube.kinds import JOB, OWNERS, POD, RLJOB
from rljob_operator.settings import GuardRails, Settings
from support.kube import ROOT, Kube, operator, rljob, rlprofile, until, write_kubeconfig

STRICT = "rails-strict"
# The rails that are open by default, closed.
LIMITS = {"images": ["registry.test/team/*"], "secrets": ["team-*"], "storageUris": ["s3://runs/"]}
IMAGE = "registry.test/team/tool:1"
OFF = {"enabled": False}


def pod(**spec):
    return {"podTemplate": {"spec": spec}}


def main(**container):
    return pod(containers=[{"name": "main"} | container])


def sidecar(field="containers", **container):
    return pod(**{field: [{"name": "side", "image": IMAGE} | container]})


def secure(**context):
    return main(securityContext=context)


def volume(**source):
    return pod(volumes=[{"name": "extra"} | source])


def marked(kind, key, value="yes"):
    return {"podTemplate": {"metadata": {kind: {key: value}}}}


def remount(**mount):
    return {"driver": main(volumeMounts=[{"name": "storage"} | mount])}


def on_claim(**storage):
    return {"storage": {"persistentVolumeClaim": "runs"} | storage}


def other_claim(place, **mount):
    container = {"name": "main", "volumeMounts": [{"name": "extra", "mountPath": place} | mount]}
    return pod(volumes=[{"name": "extra", "persistentVolumeClaim": {"claimName": "data"}}], containers=[container])


class Breach(NamedTuple):
    value: str  # of guardRails, which the refusal names and which alone allows it
    sections: dict
    at_apply: bool = False
    make: object = rljob

    def job(self, name):
        sections = copy.deepcopy(self.sections)
        labels = sections.pop("labels", {})
        return self.make(name, **sections) | {"metadata": {"name": name, "labels": labels}}


HOST_PATH = {"hostPath": {"path": "/made-up"}}
GPU = {"limits": {"nvidia.com/gpu": 2}}
JUDGE = {"type": "model", "model": {"name": "judge"}}
ACCOUNT = pod(serviceAccountName="other")
TOKEN = {"projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}}
OTHER_KEY = {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "other", "key": "key"}}}
BREACHES = {
    "account": Breach("serviceAccounts", ACCOUNT, True),
    "account-by-old-field": Breach("serviceAccounts", pod(serviceAccount="other")),
    "account-of-profile": Breach("serviceAccounts", ACCOUNT, True, rlprofile),
    **{
        f"account-of-{role}": Breach("serviceAccounts", {role: ACCOUNT}, True)
        for role in ("driver", "head", "producers", "consumers")
    },
    **{
        f"account-of-{role.lower()}": Breach("serviceAccounts", {role: {"role": ACCOUNT}}, True)
        for role in ("reference", "critic", "visionEncoder")
    },
    "account-of-teacher": Breach("serviceAccounts", {"teacher": {"model": {"name": "a"}, "role": ACCOUNT}}, True),
    "account-of-reward": Breach("serviceAccounts", {"rewards": [JUDGE | {"role": ACCOUNT}]}, True),
    "token": Breach("allowTokens", pod(automountServiceAccountToken=True), True),
    "token-by-retain-keys": Breach("allowTokens", pod(**{"$retainKeys": ["containers", "volumes", "securityContext"]})),
    "token-projected": Breach("allowTokens", volume(**TOKEN)),
    "token-secret": Breach("allowTokens", volume(secret={"secretName": "team-builder-token-x7k2p"})),
    "token-by-azures-label": Breach("allowTokens", {"labels": {"azure.workload.identity/use": "true"}}),
    "token-by-annotation": Breach("allowTokens", marked("annotations", "iam.amazonaws.com/role")),
    "host-path": Breach("hostPaths", volume(**HOST_PATH), True),
    "host-path-for-ours": Breach("hostPaths", pod(volumes=[{"name": "tmp", "$patch": "replace"} | HOST_PATH]), True),
    "nfs": Breach("volumeTypes", volume(nfs={"server": "files.test", "path": "/"})),
    "capability": Breach("capabilities", secure(capabilities={"add": ["SYS_ADMIN"]})),
    "root": Breach("allowRoot", secure(runAsUser=0, runAsNonRoot=False)),
    "root-of-pod": Breach("allowRoot", pod(securityContext={"runAsUser": 0})),
    "root-of-image": Breach(
        "allowRoot", pod(securityContext={"$patch": "replace", "seccompProfile": {"type": "RuntimeDefault"}})
    ),
    "root-in-init": Breach("allowRoot", sidecar("initContainers", securityContext={"runAsUser": 0})),
    "host-network": Breach("allowHostNetwork", pod(hostNetwork=True), True),
    "host-port": Breach("allowHostNetwork", main(ports=[{"containerPort": 80, "hostPort": 80}])),
    "host-probe": Breach("allowHostNetwork", sidecar(livenessProbe={"tcpSocket": {"host": "a.test", "port": 1}})),
    "host-pid": Breach("allowPrivileged", pod(hostPID=True), True),
    "host-ipc": Breach("allowPrivileged", pod(hostIPC=True), True),
    "privileged": Breach("allowPrivileged", secure(privileged=True, allowPrivilegeEscalation=True), True),
    "privileged-init": Breach("allowPrivileged", sidecar("initContainers", securityContext={"privileged": True}), True),
    "escalation": Breach("allowPrivileged", secure(allowPrivilegeEscalation=True)),
    "context-deleted": Breach("allowPrivileged", secure(**{"$patch": "delete"})),
    "nothing-dropped": Breach("allowPrivileged", secure(capabilities={"drop": []})),
    "seccomp": Breach("allowPrivileged", secure(seccompProfile={"type": "Unconfined"})),
    "apparmor": Breach("allowPrivileged", pod(securityContext={"appArmorProfile": {"type": "Unconfined"}})),
    "apparmor-by-annotation": Breach(
        "allowPrivileged", marked("annotations", "container.apparmor.security.beta.kubernetes.io/main", "unconfined")
    ),
    "selinux": Breach("allowPrivileged", secure(seLinuxOptions={"type": "spc_t"})),
    "proc": Breach("allowPrivileged", secure(procMount="Unmasked")),
    "sysctl": Breach("allowPrivileged", pod(securityContext={"sysctls": [{"name": "kernel.msgmax", "value": "1"}]})),
    "system-priority": Breach("allowPrivileged", {"scheduling": {"priorityClassName": "system-node-critical"}}),
    "episodes-network": Breach("allowPrivileged", {"labels": {"rljob.dev/episode-of-uid": "1"}}),
    "gpus-by-variable": Breach("allowPrivileged", {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]}),
    "gpus-of-image": Breach("allowPrivileged", main(env=[{"name": "NVIDIA_VISIBLE_DEVICES", "$patch": "delete"}])),
    "gpus-by-mount": Breach(
        "allowPrivileged", main(volumeMounts=[{"name": "tmp", "mountPath": "/var/run/nvidia-container-devices/all"}])
    ),
    "gpus-by-annotation": Breach("allowPrivileged", marked("annotations", "cdi.k8s.io/gpu", "nvidia.com/gpu=all")),
    "driver-gpus": Breach("allowDriverDevices", {"driver": {"resources": GPU}}, True),
    "head-gpus": Breach("allowDriverDevices", {"head": {"resources": GPU}}, True),
    "driver-gpus-by-template": Breach("allowDriverDevices", main(resources=GPU)),
    "driver-gpus-by-rounding": Breach("allowDriverDevices", main(resources={"limits": {"nvidia.com/gpu": "0.9999"}})),
    "driver-gpus-in-sidecar": Breach("allowDriverDevices", {"driver": sidecar(resources=GPU)}),
    "driver-gpus-by-claim": Breach(
        "allowDriverDevices", {"driver": pod(resourceClaims=[{"name": "gpu", "resourceClaimTemplateName": "gpu"}])}
    ),
    "path": Breach("allowAnyStoragePath", on_claim(path="team-b/theirs"), True),
    "path-with-our-start": Breach("allowAnyStoragePath", on_claim(path=f"{STRICT}-b/theirs"), True),
    "path-chained": Breach("allowAnyStoragePath", on_claim(path=f"{STRICT}/a::file:///storage/team-b")),
    "path-by-sub-path": Breach("allowAnyStoragePath", remount(mountPath=f"/storage/{STRICT}", subPath="team-b")),
    "path-by-expression": Breach("allowAnyStoragePath", remount(mountPath="/storage", subPathExpr="$(TEAM)")),
    "path-by-deeper-mount": Breach("allowAnyStoragePath", remount(mountPath=f"/storage/{STRICT}")),
    "path-by-other-claim": Breach("allowAnyStoragePath", {"driver": other_claim(f"/storage/{STRICT}", subPath="b")}),
    "path-of-cache": Breach("allowAnyStoragePath", {"env": [{"name": "HF_HOME", "value": "/storage/team-b"}]}),
    "path-of-events": Breach("allowAnyStoragePath", {"tracking": {"tensorboard": {"path": "/storage/team-b/board"}}}),
    "uri": Breach("storageUris", {"storage": {"uri": "s3://runs/team-b/theirs"}}, True),
    "uri-of-events": Breach("storageUris", {"tracking": {"tensorboard": {"path": "s3://runs/team-b/board"}}}),
    "image": Breach("images", {"image": "elsewhere.test/image"}, True),
    "image-of-main": Breach("images", main(image="registry.test/team-b/image")),
    "image-of-init": Breach("images", sidecar("initContainers", image="elsewhere.test/image")),
    "image-of-volume": Breach("images", volume(image={"reference": "elsewhere.test/image"})),
    "image-of-episodes": Breach("images", {"agent": {"container": {"image": "elsewhere.test/image"}}}),
    "secret-in-env": Breach("secrets", {"env": [OTHER_KEY]}),
    "secret-in-env-from": Breach("secrets", {"envFrom": [{"secretRef": {"name": "other"}}]}),
    "secret-in-sidecar": Breach("secrets", sidecar(env=[OTHER_KEY])),
    "secret-as-hub-token": Breach("secrets", {"env": [OTHER_KEY | {"name": "HF_TOKEN"}]}),
    "secret-volume": Breach("secrets", volume(secret={"secretName": "other"})),
    "secret-projected": Breach("secrets", volume(projected={"sources": [{"secret": {"name": "other"}}]})),
    "secret-of-csi": Breach("secrets", volume(csi={"driver": "a.test", "nodePublishSecretRef": {"name": "other"}})),
    "secret-to-pull": Breach("secrets", pod(imagePullSecrets=[{"name": "other"}])),
}
HARMLESS = {
    "plain": {},
    "own-path": on_claim(path=f"{STRICT}/deep/folder", cache="runs"),
    "own-uri": {"storage": {"uri": "s3://runs/"}, "tracking": {"tensorboard": {"path": f"s3://runs/{STRICT}/board"}}},
    "own-image": {"image": IMAGE},
    "own-secrets": {"envFrom": [{"secretRef": {"name": "team-s3"}}]} | pod(imagePullSecrets=[{"name": "team-pull"}]),
    "default-account": pod(serviceAccountName="default", hostNetwork=False),
    "other-user": pod(securityContext={"runAsUser": 2000}) | {"driver": secure(readOnlyRootFilesystem=False)},
    "bare-sidecars": sidecar() | {"producers": sidecar("initContainers", name="first")},
    "workers-devices": {"consumers": {"gpus": 8} | main(resources={"limits": {"rdma/ib": 1}})},
    "judge-in-sidecar": {"producers": sidecar(resources=GPU)},
    "larger-sandbox": {"rewards": [{"type": "code"}]}
    | {"producers": pod(initContainers=[{"name": "sandbox", "resources": {"limits": {"memory": "8Gi"}}}])},
    "own-sub-path": remount(mountPath="/data", subPath=f"{STRICT}/data"),
    "others-to-read": remount(mountPath="/data", subPath="team-b", readOnly=True),
    "other-claim": other_claim("/data"),
    "other-claim-as-cache": other_claim("/cache") | {"env": [{"name": "HF_HOME", "value": "/cache"}]},
    "other-claim-in-storage": other_claim("/storage/datasets"),
    "other-claim-beside-uri": other_claim("/storage") | {"storage": {"uri": "s3://runs"}},
    "no-identity": marked("labels", "azure.workload.identity/use", "false"),
}
# One breach of each value goes through the API server on every run, and the others at night.
EVERY_RUN = {"account", "token", "host-path", "nfs", "capability", "root", "host-network", "privileged", "driver-gpus"}
EVERY_RUN |= {"path", "uri", "image", "secret-in-env"}
EACH_VALUE = {GuardRails.model_fields[name].alias: value for name, value in GuardRails(exemptNamespaces=["*"]).of("a")}
del EACH_VALUE["exemptNamespaces"]


def render(job, rails=None, **settings):
    """Each role's pod template."""
    spec = DEFINITIONS[job["kind"]].spec.model_validate(job["spec"])
    values = {"guardRails": LIMITS | (rails or {}), "containers": {"enabled": True}} | settings
    children = all_children(Blueprint(job["metadata"] | {"namespace": STRICT}, spec, Settings.model_validate(values)))
    made = {child["kind"]: child.get("spec") for child in children}
    groups = {"driver": made["Job"], "head": made["RayCluster"]["headGroupSpec"]}
    groups |= {group["groupName"]: group for group in made["RayCluster"]["workerGroupSpecs"]}
    return {role: group["template"] for role, group in groups.items()}


def refusal(user, job):
    try:
        user.create(job, dryRun="All")
    except ApiError as error:
        return str(error)


def tenant(admin, namespace, folder):
    """The namespace as its administrator sees it, and as an account that may create RLJobs and RLProfiles alone."""
    kube = admin.new_namespace(namespace)
    rbac = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}"
    rule = {"apiGroups": [RLJOB.group], "resources": ["rljobs", "rlprofiles"], "verbs": ["create"]}
    kube.request("POST", f"{rbac}/roles", {"metadata": {"name": "create"}, "rules": [rule]})
    binding = {
        "roleRef": {"kind": "Role", "name": "create"},
        "subjects": [{"kind": "ServiceAccount", "name": "default"}],
    }
    kube.request("POST", f"{rbac}/rolebindings", {"metadata": {"name": "create"}} | binding)
    token = kube.request("POST", f"/api/v1/namespaces/{namespace}/serviceaccounts/default/token", {})["status"]["token"]
    kube.user = Kube(
        write_kubeconfig(folder / namespace, admin.config.host, admin.config.ssl_ca_cert, token), namespace
    )
    until(lambda: not refusal(kube.user, rljob()))
    return kube


def install(kube, rails, namespaces, **values):
    values |= {"namespaces": namespaces, "guardRails": rails, "containers": {"enabled": True}}
    kube.helm("install", "rljob", values=values | {"crds": OFF, "userRoles": OFF})


@pytest.fixture(scope="module")
def cluster(admin, tmp_path_factory, request):
    """A namespace with rails and an exempt one. The first one's breaches are older than the rails, as at an upgrade."""
    folder = tmp_path_factory.mktemp("rails")
    strict, exempt = (tenant(admin, name, folder) for name in (STRICT, "rails-exempt"))
    selected = (item.callspec.params.get("breach_name") for item in request.session.items if hasattr(item, "callspec"))
    breaches = {name: BREACHES[name] for name in EVERY_RUN.union(filter(None, selected))}
    for name, breach in breaches.items():
        strict.user.create(breach.job(name))
    install(strict, LIMITS | {"exemptNamespaces": ["*-exempt"]}, [STRICT, exempt.namespace])
    until(lambda: refusal(strict.user, BREACHES["account"].job("new")))
    with operator(strict, folder):
        for name, sections in HARMLESS.items():
            strict.user.create(rljob(name, **sections))
        for name, breach in breaches.items():
            exempt.user.create(breach.job(name))
        yield strict, exempt
    for kube in (strict, exempt):
        for kind in OWNERS.values():
            kube.request("DELETE", kind.path(kube.namespace))
    strict.run("helm", "uninstall", "rljob", f"--namespace={STRICT}")


def outcome(kube, name):
    """The operator's verdict. With no KubeRay here, KubeRayMissing is the next thing that a sound job hears."""
    label = f"{name}.profile" if name.endswith("-profile") else name
    status = kube.wait(label, lambda status: status["reason"])
    return status["reason"], status["message"]


@pytest.mark.parametrize(
    "breach_name", [pytest.param(name, marks=() if name in EVERY_RUN else pytest.mark.nightly) for name in BREACHES]
)
def test_a_breach_is_refused_with_the_value_that_allows_it(cluster, breach_name):
    strict, exempt = cluster
    breach = BREACHES[breach_name]
    reason, message = outcome(strict, breach_name)
    assert reason == "GuardRail" and f"guardRails.{breach.value}." in message
    at_apply = refusal(strict.user, breach.job("new"))
    assert f"guardRails.{breach.value}." in at_apply if breach.at_apply else not at_apply
    assert outcome(exempt, breach_name)[0] == "KubeRayMissing"


@pytest.mark.parametrize("name", BREACHES)
def test_one_value_allows_a_breach_and_no_other_does(name):
    assert {BREACHES[each].value for each in EVERY_RUN} == set(EACH_VALUE)
    breach = BREACHES[name]
    assert render(breach.job(name), {breach.value: EACH_VALUE[breach.value]})
    with pytest.raises(Fault, match=breach.value):
        render(breach.job(name), {key: value for key, value in EACH_VALUE.items() if key != breach.value})


@pytest.mark.parametrize("name", HARMLESS)
def test_what_is_harmless_runs_and_passes_the_restricted_level(cluster, name):
    strict, _ = cluster
    assert outcome(strict, name)[0] == "KubeRayMissing"
    for template in render(rljob(name, **HARMLESS[name])).values():
        made = strict.create(template | {"metadata": template["metadata"] | {"name": name}}, POD, dryRun="All")
        assert not any("projected" in each for each in made["spec"]["volumes"])


def test_the_user_may_do_nothing_else(cluster):
    strict, _ = cluster
    for method, kind in (("POST", POD), ("POST", JOB), ("GET", RLJOB)):
        with pytest.raises(ApiError, match="forbidden"):
            strict.user.request(method, kind.path(STRICT), {} if method == "POST" else None)


def test_a_job_from_before_the_rails_can_be_scaled_suspended_and_deleted(cluster):
    strict, _ = cluster
    for name in ("host-path", "driver-gpus", "path", "image", "uri"):
        outcome(strict, name)
        strict.edit(name, producers={"replicas": 2})
        strict.edit(name, suspend=True)
        strict.wait(name, phase="Suspended")
    with pytest.raises(ApiError, match=r"spec\.consumers\.podTemplate would use hostPID"):
        strict.edit("host-path", consumers=pod(hostPID=True))
    strict.edit("host-path", podTemplate=None)
    strict.edit("host-path", suspend=False)
    strict.wait("host-path", reason="KubeRayMissing")
    strict.request("DELETE", RLJOB.path(STRICT, "path"))
    assert not strict.answers(RLJOB.path(STRICT, "path"))


@pytest.mark.nightly
def test_the_policy_refuses_nothing_that_a_value_or_a_default_allows(admin, tmp_path):
    kube = tenant(admin, "rails-each", tmp_path)
    rails = EACH_VALUE | {"images": ["*.test/*"], "serviceAccounts": ["oth*"], "allowHostNetwork": False}
    install(kube, rails, [kube.namespace], defaults=pod(hostNetwork=True) | {"queue": "team"})
    until(lambda: refusal(kube.user, rljob(**pod(serviceAccountName="another"))))
    assert not [name for name, breach in BREACHES.items() if refusal(kube.user, breach.job(name))]
    growing = rljob(producers={"autoscale": {"maxReplicas": 2}})
    assert "jobs go to the queue 'team'" in until(lambda: refusal(kube.user, growing))
    kube.run("helm", "uninstall", "rljob", f"--namespace={kube.namespace}")


@pytest.mark.parametrize("name", [name for name, breach in BREACHES.items() if "podTemplate" in breach.sections])
def test_the_administrators_templates_may_grant_anything(name):
    template = BREACHES[name].sections
    assert render(rljob(env=[{"name": "MINE", "value": "1"}]), defaults=template)
    assert render(rljob(**template), defaults=template)  # and a job may say the same again


AGENT = {
    "name": "agent",
    "image": "elsewhere.test/agent",
    "securityContext": {"privileged": True},
    "env": [OTHER_KEY],
    "volumeMounts": [{"name": "extra", "mountPath": "/host"}, {"name": "script", "mountPath": "/script"}],
}
READER = {"name": "main", "volumeMounts": [{"name": "extra", "mountPath": "/host", "subPath": "a", "readOnly": True}]}
ADMINS = pod(
    runtimeClassName="gvisor",
    containers=[AGENT, READER],
    volumes=[{"name": "extra"} | HOST_PATH, {"name": "script", "configMap": {"name": "script"}}],
)


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        (pod(containers=[{"name": "agent", "command": ["mine"]}]), "Container 'agent'"),
        (pod(volumes=[{"name": "script", "configMap": {"name": "mine"}}]), "Container 'agent'"),
        (pod(shareProcessNamespace=True), "Container 'agent'"),
        (sidecar(securityContext={"privileged": True}), "would be privileged"),
        (main(env=[OTHER_KEY]), "would read the Secret 'other'"),
        (main(volumeMounts=[{"mountPath": "/host", "readOnly": False}]), "and writable"),
        (main(volumeMounts=[{"mountPath": "/host", "subPath": None}]), "/made-up, whole"),
        (pod(runtimeClassName="runc"), "leave the runtime class gvisor"),
    ],
    ids=range(8),
)
def test_a_job_cannot_widen_what_the_administrator_gave(sections, words):
    assert render(rljob(**sidecar(volumeMounts=READER["volumeMounts"])), defaults=ADMINS)
    with pytest.raises(Fault, match=words):
        render(rljob(**sections), defaults=ADMINS)


def test_a_job_may_resize_a_plain_sidecar_of_the_administrators():
    resized = pod(containers=[{"name": "side", "resources": {"limits": {"memory": "1Gi"}}}])
    before, after = (render(rljob(**each), defaults=sidecar())["driver"]["spec"] for each in ({}, resized))
    assert "securityContext" not in before["containers"][1]
    assert after["containers"][1]["securityContext"]["capabilities"] == {"drop": ["ALL"]}


def test_events_at_an_allowed_url_are_refused_for_their_folder():
    job = rljob(tracking={"tensorboard": {"path": "s3://boards/mine"}})
    rails = {"storageUris": ["s3://boards/*"]}
    with pytest.raises(Fault, match="allowAnyStoragePath"):
        render(job, rails)
    assert render(job, rails | {"allowAnyStoragePath": True})


def test_a_list_allows_only_what_it_matches():
    rails = {"serviceAccounts": ["rl-*"], "hostPaths": ["/mnt/fast/*"], "capabilities": ["IPC_LOCK"]}
    azure = marked("labels", "azure.workload.identity/use", "true")
    assert render(rljob(driver=azure, **pod(serviceAccountName="rl-s3")), rails)
    assert render(
        rljob(driver=secure(capabilities={"add": ["IPC_LOCK"]}), **volume(hostPath={"path": "/mnt/fast/a"})), rails
    )
    assert render(rljob(**volume(hostPath={"path": "/mnt/fast/"})), {"hostPaths": ["/mnt/fast/"]})
    for sections in (
        pod(serviceAccountName="not-rl-s3"),
        pod(serviceAccountName="rl-s3", automountServiceAccountToken=True),
        pod(automountServiceAccountToken=None),
        volume(hostPath={"path": "/mnt/fast/../../made-up"}),
        secure(capabilities={"add": ["IPC_LOCK", "SYS_ADMIN"]}),
    ):
        with pytest.raises(Fault, match="guard rails refuse"):
            render(rljob(**sections), rails)


@pytest.mark.parametrize("uri", ["s3://runs/a/../team-b", "s3://runs/team-b/theirs?", "s3://runs/b#", "s3://a::s3://b"])
def test_a_uri_cannot_lead_past_the_namespaces_folder(uri):
    with pytest.raises(Fault, match="leads elsewhere"):
        render(rljob(storage={"uri": uri}), {"storageUris": ["*"]})


def variable(template, name, container=0):
    variables = template["spec"]["containers"][container].get("env", [])
    return next((each["value"] for each in variables if each["name"] == name), None)


def test_only_the_administrators_cache_is_shared_by_namespaces():
    job = rljob(**on_claim(cache="models"))
    assert variable(render(job)["producer"], "HF_HOME") == f"/cache/{STRICT}/.huggingface"
    for shared in (render(job, defaults={"hub": {"cache": "models"}}), render(job, {"allowAnyStoragePath": True})):
        assert variable(shared["producer"], "HF_HOME") == "/cache/.huggingface"
    datasets = rljob(env=[{"name": "HF_DATASETS_CACHE", "value": "/cache/datasets"}])
    assert render(datasets, defaults={"hub": {"cache": "models"}})
    with pytest.raises(Fault, match="HF_DATASETS_CACHE"):
        render(datasets, defaults={"hub": {"cache": "runs"}})


def test_a_container_sees_gpus_only_if_it_has_asked_for_some():
    def visible(accelerator, container=0, rails=None, **sections):
        own = {"nodePools": [{"name": "own", "accelerator": accelerator}], "producers": {"gpus": 1, "pool": "own"}}
        return variable(render(rljob(**own, **sections), rails)["producer"], "NVIDIA_VISIBLE_DEVICES", container)

    assert visible("nvidia.com/gpu") is None and visible("rdma/ib") == "void"
    assert visible("rdma/ib", rails={"allowPrivileged": True}) is None
    assert visible("nvidia.com/gpu", 1, **sidecar()) == "void"
    none = sidecar(resources={"limits": {"nvidia.com/gpu": "0m"}})
    assert visible("nvidia.com/gpu", 1, {"allowDriverDevices": True}, **none) == "void"


@pytest.mark.parametrize("given", [None, "first", 'first, "second', "sandbox"])
def test_no_template_lets_a_cloud_token_into_the_sandbox(given):
    keys = {"eks.amazonaws.com/skip-containers": ",", "azure.workload.identity/skip-containers": ";"}
    template = {"podTemplate": {"metadata": {"annotations": dict.fromkeys(keys, given)}}}
    made = render(rljob(rewards=[{"type": "code"}], producers=template))
    names = {*re.findall(r"\w+", given or ""), "sandbox"}
    for key, separator in keys.items():
        assert sorted(made["producer"]["metadata"]["annotations"][key].split(separator)) == sorted(names)
        assert key not in made["consumer"]["metadata"]["annotations"]


FIELDS = "name spec metadata annotations containers initContainers volumes volumeMounts mountPath env securityContext"
FIELDS += " capabilities add resources limits a/b memory hostPath path projected sources secretRef ports $patch"
JUNK = st.recursive(
    st.sampled_from([None, True, 0, 1.5, "", "main", "sandbox", "replace", "delete", "1\n1"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(FIELDS.split()), inner, max_size=3),
    max_leaves=6,
)
JUNK_FIELDS = st.dictionaries(st.sampled_from(FIELDS.split()), JUNK, max_size=2)


@given(JUNK_FIELDS, JUNK_FIELDS, JUNK_FIELDS)
def test_a_template_of_any_shape_gives_a_pod_or_a_fault(template, spec, container):
    parts = {"spec": {"containers": [{"name": "main"} | container]} | spec}
    with suppress(Fault):
        assert render(rljob(rewards=[{"type": "code"}], podTemplate=parts | template))


def shipped_specs():
    """The examples' specs, and each part of a spec in the manual, by where it stands."""
    for path in sorted(ROOT.glob("examples/**/*.yaml")):
        yield path.relative_to(ROOT), validate(load_document(path, ()), str(path)).spec.model_dump(exclude_unset=True)
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        for block in re.findall(r"```yaml\n(.*?)```", path.read_text(), re.DOTALL):
            part = next(iter(yaml.safe_load_all(block)))
            if isinstance(part, dict) and part.get("kind", "RLJob") in OWNERS and "guardRails." not in block:
                yield path.relative_to(ROOT), part.get("spec", part)


def test_the_examples_and_the_manual_pass_the_default_rails_or_name_their_value():
    pods = ("resources", "podTemplate", "gpus")
    checked = 0
    for place, spec in shipped_specs():
        sections = {key: spec[key] for key in ("podTemplate", "image", "env", "envFrom", "tracking") if spec.get(key)}
        for role in ("driver", "head", "producers", "consumers"):
            sections[role] = {key: value for key, value in (spec.get(role) or {}).items() if key in pods}
        sections["storage"] = spec.get("storage") or {"persistentVolumeClaim": "runs"}
        try:
            checked += bool(render(rljob(**sections), {key: ["*"] for key in LIMITS}))
        except Fault as fault:
            pytest.fail(f"{place}: {fault}")
    assert checked > 50
