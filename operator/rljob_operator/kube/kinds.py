"""The kinds that the operator touches, and the labels by which it finds its own."""

from typing import Any, NamedTuple

from rljob_api.schema import GROUP, PROFILE_SUFFIX, VERSION

Body = dict[str, Any]


class Key(NamedTuple):
    """A namespace and a name. For a job or a profile, the name is its `job_label`."""

    namespace: str
    name: str


class Kind(NamedTuple):
    """A kind of object, and its paths on the API server."""

    name: str
    group: str
    version: str
    plural: str

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}".lstrip("/")

    @property
    def root(self) -> str:
        return f"/{'apis' if self.group else 'api'}/{self.api_version}"

    def path(self, namespace: str | None, *rest: str) -> str:
        return "/".join([self.root, *(["namespaces", namespace] if namespace else []), self.plural, *rest])


RLJOB = Kind("RLJob", GROUP, VERSION, "rljobs")
RLPROFILE = Kind("RLProfile", GROUP, VERSION, "rlprofiles")
OWNERS = {kind.name: kind for kind in (RLJOB, RLPROFILE)}
JOB = Kind("Job", "batch", "v1", "jobs")
RAYCLUSTER = Kind("RayCluster", "ray.io", "v1", "rayclusters")
POD = Kind("Pod", "", "v1", "pods")
CONFIGMAP = Kind("ConfigMap", "", "v1", "configmaps")
SECRET = Kind("Secret", "", "v1", "secrets")
NETWORKPOLICY = Kind("NetworkPolicy", "networking.k8s.io", "v1", "networkpolicies")
CLAIM = Kind("PersistentVolumeClaim", "", "v1", "persistentvolumeclaims")
CLAIM_TEMPLATE = Kind("ResourceClaimTemplate", "resource.k8s.io", "v1", "resourceclaimtemplates")
EVENT = Kind("Event", "", "v1", "events")
WORKLOADS = [Kind("Workload", "kueue.x-k8s.io", version, "workloads") for version in ("v1beta2", "v1beta1")]

JOB_LABEL = f"{GROUP}/job"
UID_LABEL = f"{GROUP}/uid"
ATTEMPT_LABEL = f"{GROUP}/attempt"
ROLE_LABEL = f"{GROUP}/role"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
PRIORITY_LABEL = "kueue.x-k8s.io/priority-class"
AUTOSCALE_ANNOTATION = f"{GROUP}/autoscale"
DEFAULT_IMAGE_ANNOTATION = f"{GROUP}/default-image"
TOKEN_ANNOTATION = f"{GROUP}/containers-token-sha256"
# On an episode's pod: its job's name and uid, and whether it asked for a network.
EPISODE_LABEL = f"{GROUP}/episode-of"
EPISODE_UID_LABEL = f"{GROUP}/episode-of-uid"
NETWORK_LABEL = f"{GROUP}/network"

DRIVER = "driver"
HEAD = "head"
MAIN_CONTAINER = "main"


def job_label(kind: Kind, name: str) -> str:
    """A profile and the job that it recommends share a name. No job's name has a dot, so their labels differ."""
    return f"{name}.{PROFILE_SUFFIX}" if kind is RLPROFILE else name
