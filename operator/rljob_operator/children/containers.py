"""What a job with `agent.container` gets: a token for the container service, and its episodes' NetworkPolicies."""

import hashlib
import hmac
import secrets

from rljob_api.container import POD_ENV, SERVICE_ENV, TOKEN_ENV
from rljob_operator.children.blueprint import Blueprint, Role, digest
from rljob_operator.kube import kinds
from rljob_operator.kube.kinds import DRIVER, Body

_TOKEN_KEY = "token"
# The operator may not read Secrets. With this key it knows the ones that it has made, and after a restart makes others.
_KEY = secrets.token_bytes(32)


def fingerprint(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def _token(job: Blueprint) -> str:
    return hmac.new(_KEY, job.uid.encode(), "sha256").hexdigest()


def _secret_name(job: Blueprint) -> str:
    return f"{job.name}-containers-{digest(_token(job))}"


def service_access(job: Blueprint, role: Role) -> Body:
    """The part of a pod template by which the driver, for its preflight, and the producers reach the service."""
    if not job.spec.has_containers or not (role.name == DRIVER or role.pods is job.spec.engine_pods):
        return {}
    env = [
        {"name": SERVICE_ENV, "value": f"{job.settings.container_service}/v1/pods/{job.namespace}"},
        {"name": POD_ENV, "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        {"name": TOKEN_ENV, "valueFrom": {"secretKeyRef": {"name": _secret_name(job), "key": _TOKEN_KEY}}},
    ]
    return {
        "metadata": {"annotations": {kinds.TOKEN_ANNOTATION: fingerprint(_token(job))}},
        "spec": {"containers": [{"name": kinds.MAIN_CONTAINER, "env": env}]},
    }


def token_secret(job: Blueprint) -> list[Body]:
    """It comes before the driver, and again before the RayCluster, in case the operator has restarted between them."""
    secret = {"immutable": True, "stringData": {_TOKEN_KEY: _token(job)}}
    return [job.child(kinds.SECRET, _secret_name(job)) | secret] if job.spec.has_containers else []


def episode_policies(job: Blueprint) -> list[Body]:
    """One policy closes all the pods of the job's episodes, and another lets out those that asked for a network."""
    if not job.spec.has_containers:
        return []
    episodes = {kinds.EPISODE_UID_LABEL: job.uid}
    closed = {"podSelector": {"matchLabels": episodes}, "policyTypes": ["Ingress", "Egress"]}
    online = {
        "podSelector": {"matchLabels": episodes | {kinds.NETWORK_LABEL: "true"}},
        "policyTypes": ["Egress"],
        "egress": job.settings.containers.egress,
    }
    return [
        job.child(kinds.NETWORKPOLICY, f"{job.own_name}-episodes") | {"spec": closed},
        job.child(kinds.NETWORKPOLICY, f"{job.own_name}-episodes-online") | {"spec": online},
    ]
