"""What a rendered pod may do beyond running its code: the things that guard rails are about.

The privileges are those that the `restricted` Pod Security level forbids, and a few that it does not look at.
"""

import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from rljob_api.pods import CACHE_MOUNT, STORAGE_MOUNT
from rljob_operator.children.blueprint import Blueprint, Role
from rljob_operator.children.devices import VISIBLE_DEVICES_ENV, devices_of, has_accelerators
from rljob_operator.kube.kinds import DRIVER, EPISODE_UID_LABEL, HEAD, Body
from rljob_operator.settings import matches

_PLAIN_VOLUMES = ("configMap", "csi", "downwardAPI", "emptyDir", "ephemeral", "persistentVolumeClaim", "projected")
_CONFINED_SELINUX_TYPES = ("", "container_t", "container_init_t", "container_kvm_t", "container_engine_t")
_SAFE_SYSCTLS = [
    "kernel.shm_rmid_forced",
    "net.ipv4.ip_local_port_range",
    "net.ipv4.ip_local_reserved_ports",
    "net.ipv4.ip_unprivileged_port_start",
    "net.ipv4.ping_group_range",
    "net.ipv4.tcp_fin_timeout",
    "net.ipv4.tcp_keepalive_*",
    "net.ipv4.tcp_rmem",
    "net.ipv4.tcp_syncookies",
    "net.ipv4.tcp_wmem",
]
# Labels and annotations for which a webhook or a node's agent hands out credentials.
_IDENTITY_KEYS = ["iam.amazonaws.com/*", "aadpodidbinding", "vault.hashicorp.com/*"]
_AZURE_IDENTITY_LABEL = ("azure.workload.identity/use", "true")
# Those for which a container runtime passes in devices, a webhook adds privileges, or a NetworkPolicy opens.
_PRIVILEGE_KEYS = [
    "cdi.k8s.io/*",
    "*.nri.io/*",
    "devices.gke.io/*",
    "io.kubernetes.cri-o.*",
    "io.katacontainers.*",
    "dev.gvisor.*",
    "azure.workload.identity/inject-proxy-sidecar",
    "sidecar.istio.io/userVolume",
    "sidecar.istio.io/proxyImage",
    EPISODE_UID_LABEL,
]
_PROFILE_KEYS = ["container.apparmor.security.beta.kubernetes.io/*", "*seccomp.security.alpha.kubernetes.io/*"]
# The operator may not read a Secret's type. This is how Kubernetes before 1.24, and OpenShift, name an account's.
_TOKEN_SECRET = re.compile(r".+-token-[bcdfghjklmnpqrstvwxz2456789]{5}")
_NVIDIA_DEVICE_MOUNTS = "*/run/nvidia-container-devices*"  # the toolkit passes in the GPUs that are named there
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE")


class Grant(NamedTuple):
    """One thing that a pod may do."""

    rail: str  # the field of `GuardRails` that allows it
    words: str  # they follow "would", and tell it from every other grant
    subject: str = ""  # what that field's patterns must match, if it is a list


def containers_of(pod: Body) -> list[Body]:
    return [*pod.get("initContainers", []), *pod["containers"]]


def mounted_volumes(pod: Body, container: Body) -> list[tuple[Body, Body]]:
    """Each of a container's mounts, with its volume. The API server refuses a mount that has none."""
    volumes = {volume["name"]: volume for volume in pod.get("volumes", [])}
    return [(mount, volumes.get(mount.get("name"), {})) for mount in container.get("volumeMounts", [])]


def pod_grants(role: Role, template: Body) -> Iterator[Grant]:
    """What holds for the whole pod."""
    pod = template["spec"]
    account = _account(pod)
    yield Grant("service_accounts", f"run as the service account '{account}'", account)
    if pod.get("automountServiceAccountToken") is not False:
        yield Grant("allow_tokens", f"mount the token of the service account '{account}'")
    if pod.get("hostNetwork"):
        yield Grant("allow_host_network", "use hostNetwork")
    for field in ("hostPID", "hostIPC"):
        if pod.get(field):
            yield Grant("allow_privileged", f"use {field}")
    for sysctl in pod.get("securityContext", {}).get("sysctls", []):
        if not matches(_SAFE_SYSCTLS, sysctl["name"]):
            yield Grant("allow_privileged", f"set the sysctl {sysctl['name']} to {sysctl.get('value')}")
    if (priority := pod.get("priorityClassName", "")).startswith("system-"):
        yield Grant("allow_privileged", f"have the priority class {priority}")
    if role.name in (DRIVER, HEAD):
        for claim in pod.get("resourceClaims", []):
            source = claim.get("resourceClaimTemplateName") or claim.get("resourceClaimName")
            yield Grant("allow_driver_devices", f"claim the devices of '{source}' as '{claim['name']}'")
    for secret in pod.get("imagePullSecrets", []):
        yield Grant("secrets", f"pull images with the Secret '{secret['name']}'", secret["name"])
    for volume in pod.get("volumes", []):
        yield from _volume_grants(volume, account)
    yield from _metadata_grants(template["metadata"], account)


def _account(pod: Body) -> str:
    return pod.get("serviceAccountName") or pod.get("serviceAccount") or "default"


def _metadata_grants(metadata: Body, account: str) -> Iterator[Grant]:
    for kind in ("label", "annotation"):
        for key, value in metadata.get(f"{kind}s", {}).items():
            words = f"have the {kind} {key}: {value}"
            # Azure's webhook mounts a token of the pod's account. Whoever may name an account may have its identity.
            if matches(_IDENTITY_KEYS, key) or ((key, value) == _AZURE_IDENTITY_LABEL and account == "default"):
                yield Grant("allow_tokens", words)
            elif matches(_PRIVILEGE_KEYS, key) or (matches(_PROFILE_KEYS, key) and value == "unconfined"):
                yield Grant("allow_privileged", words)


def _volume_grants(volume: Body, account: str) -> Iterator[Grant]:
    for kind, source in volume.items():
        if kind == "hostPath":
            path = posixpath.normpath(source["path"])
            yield Grant("host_paths", f"mount the host path {path}", path)
        elif kind == "image":
            yield Grant("images", f"use the image {source['reference']}", source["reference"])
        elif kind == "secret":
            yield from _secret_grants(source["secretName"])
        elif kind not in ("name", *_PLAIN_VOLUMES):
            yield Grant("volume_types", f"mount the {kind} volume {source}", kind)
    for source in volume.get("projected", {}).get("sources", []):
        for kind in ("serviceAccountToken", "podCertificate"):
            if source.get(kind) is not None:
                yield Grant("allow_tokens", f"mount the {kind} {source[kind]} of the service account '{account}'")
        if source.get("secret"):
            yield from _secret_grants(source["secret"]["name"])
    if provider := volume.get("csi", {}).get("volumeAttributes", {}).get("secretProviderClass"):
        yield Grant("secrets", f"read the SecretProviderClass '{provider}'", provider)
    yield from _referenced_secrets(volume)


def _referenced_secrets(part: Any) -> Iterator[Grant]:
    """Those of every `secretRef`, `secretKeyRef`, `nodePublishSecretRef` and `secretName`, however deep."""
    if isinstance(part, list):
        for item in part:
            yield from _referenced_secrets(item)
    elif isinstance(part, dict):
        for key, value in part.items():
            if key in ("secretRef", "secretKeyRef", "nodePublishSecretRef") and value:
                yield from _secret_grants(value["name"])
            elif key == "secretName" and value:
                yield from _secret_grants(value)
            else:
                yield from _referenced_secrets(value)


def _secret_grants(name: str) -> Iterator[Grant]:
    yield Grant("secrets", f"read the Secret '{name}'", name)
    if _TOKEN_SECRET.fullmatch(name):
        yield Grant("allow_tokens", f"read the Secret '{name}', which is named as a service account's token is")


def container_grants(job: Blueprint, role: Role, pod: Body, container: Body) -> Iterator[Grant]:
    """What holds for one container, with what it inherits from the pod."""
    image = container.get("image", "")
    yield Grant("images", f"use the image {image}", image)
    yield from _privileges(pod.get("securityContext", {}) | container.get("securityContext", {}))
    yield from _network_grants(container)
    yield from _device_grants(job, role, container)
    yield from _referenced_secrets([container.get("env"), container.get("envFrom")])
    for mount, volume in mounted_volumes(pod, container):
        yield from _volume_grants(volume, _account(pod))
        yield from _mount_grants(job, mount, volume)
    for variable in container.get("env", []):
        if variable["name"] in _CACHE_VARIABLES and leaves_namespace(job, variable.get("value", "")):
            where = f"{variable['value']} by {variable['name']}, and not in the claim's folder {job.namespace}/"
            yield Grant("allow_any_storage_path", f"keep downloads in {where}")


def _privileges(context: Body) -> Iterator[Grant]:
    if context.get("privileged"):
        yield Grant("allow_privileged", "be privileged")
    user = context.get("runAsUser")
    if user == 0 or (user is None and not context.get("runAsNonRoot")):
        yield Grant("allow_root", "run as root")
    capabilities = context.get("capabilities", {})
    for name in capabilities.get("add", []):
        if name != "NET_BIND_SERVICE":
            yield Grant("capabilities", f"have the capability {name}", name)
    if "ALL" not in capabilities.get("drop", []):
        yield Grant("allow_privileged", "keep capabilities, for want of capabilities.drop: [ALL]")
    if context.get("allowPrivilegeEscalation") is not False:
        yield Grant("allow_privileged", "allow privilege escalation")
    if context.get("seccompProfile", {}).get("type") not in ("RuntimeDefault", "Localhost"):
        yield Grant("allow_privileged", "have no seccomp profile")
    if context.get("appArmorProfile", {}).get("type") == "Unconfined":
        yield Grant("allow_privileged", "have no AppArmor profile")
    selinux = context.get("seLinuxOptions", {})
    if selinux.get("user") or selinux.get("role") or selinux.get("type", "") not in _CONFINED_SELINUX_TYPES:
        yield Grant("allow_privileged", f"have the seLinuxOptions {selinux}")
    if context.get("procMount", "Default") != "Default":
        yield Grant("allow_privileged", "see an unmasked /proc")
    if context.get("windowsOptions", {}).get("hostProcess"):
        yield Grant("allow_privileged", "be a hostProcess")


def _network_grants(container: Body) -> Iterator[Grant]:
    for port in container.get("ports", []):
        if port.get("hostPort"):
            yield Grant("allow_host_network", f"take the hostPort {port['hostPort']}")
    probes = [container.get(name, {}) for name in ("startupProbe", "readinessProbe", "livenessProbe")]
    hooks = [container.get("lifecycle", {}).get(name, {}) for name in ("postStart", "preStop")]
    for handler in probes + hooks:
        for kind in ("httpGet", "tcpSocket"):
            if host := handler.get(kind, {}).get("host"):
                yield Grant("allow_host_network", f"have the kubelet call {host} from the host's network")


def _device_grants(job: Blueprint, role: Role, container: Body) -> Iterator[Grant]:
    if role.name in (DRIVER, HEAD):
        for name, amount in devices_of(container).items():
            yield Grant("allow_driver_devices", f"take {amount} of {name}")
    visible = next((each for each in container.get("env", []) if each["name"] == VISIBLE_DEVICES_ENV), None)
    if visible is None and not has_accelerators(job, container):
        yield Grant("allow_privileged", f"see GPUs that it has not asked for, for want of {VISIBLE_DEVICES_ENV}=void")
    elif visible is not None and visible.get("value") not in ("void", "none"):
        value = visible.get("value") or visible.get("valueFrom")
        yield Grant("allow_privileged", f"see GPUs that it has not asked for, by {VISIBLE_DEVICES_ENV}={value}")


def _mount_grants(job: Blueprint, mount: Body, volume: Body) -> Iterator[Grant]:
    place = _absolute(mount["mountPath"])
    part = mount.get("subPath") or mount.get("subPathExpr") or ""
    is_writable = not mount.get("readOnly")
    if matches([_NVIDIA_DEVICE_MOUNTS], place):
        yield Grant("allow_privileged", f"see GPUs that it has not asked for, by a mount at {place}")
    # So that a job cannot widen the administrator's mount of a volume that it could not have named itself.
    for grant in _volume_grants(volume, ""):
        if grant.rail in ("host_paths", "volume_types"):
            whole = f"{grant.words}, {f'with the subPath {part}' if part else 'whole'}"
            yield grant._replace(words=whole)
            if is_writable:
                yield grant._replace(words=f"{whole} and writable")

    claim = volume.get("persistentVolumeClaim", {})
    if not claim or claim.get("readOnly") or not is_writable:
        return
    name = claim["claimName"]
    run_claim = job.spec.storage.persistent_volume_claim
    # Another claim counts where it would take the place of ours, or of the namespace's folder on it.
    divided = _divided_claims(job)
    folders = [f"{root}/{job.namespace}" for root in divided]
    is_storage = name in divided.values() or any(_is_in(place, each) or _is_in(each, place) for each in folders)
    is_as_the_drivers = (name, place, part) == (run_claim, STORAGE_MOUNT, "")
    # The kubelet refuses '..' in a subPath, also after it has expanded a subPathExpr.
    if is_storage and not is_as_the_drivers and not f"{part}/".startswith(f"{job.namespace}/"):
        what = f"'{part}' of the claim '{name}'" if part else f"all of the claim '{name}'"
        yield Grant("allow_any_storage_path", f"write to {what} at {place}, and not to a subPath in {job.namespace}/")


def leaves_namespace(job: Blueprint, path: str) -> bool:
    """Whether a path in a pod lies on the run folder's or the cache's claim, but outside the namespace's folder."""
    return any(_is_in(path, root) and not _is_in(path, f"{root}/{job.namespace}") for root in _divided_claims(job))


def _divided_claims(job: Blueprint) -> dict[str, str]:
    """The job's claims on which each namespace has a folder, by their mounts. The chart's cache is shared whole."""
    run_claim = job.spec.storage.persistent_volume_claim
    is_shared = job.cache == job.settings.defaults.hub.cache and job.cache != run_claim
    claims = {STORAGE_MOUNT: run_claim, CACHE_MOUNT: None if is_shared else job.cache}
    return {place: claim for place, claim in claims.items() if claim}


def _is_in(path: str, folder: str) -> bool:
    return f"{_absolute(path)}/".startswith(f"{folder}/")


def _absolute(path: str) -> str:
    return posixpath.normpath(f"/{path.lstrip('/')}")
