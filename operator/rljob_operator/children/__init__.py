"""The objects that an RLJob becomes. Everything here is a pure function of the job and the settings."""

from rljob_operator.children.blueprint import Blueprint
from rljob_operator.children.containers import token_secret
from rljob_operator.children.devices import claim_templates
from rljob_operator.children.driver import before_preflight, network_policy
from rljob_operator.children.raycluster import ray_cluster
from rljob_operator.kube.kinds import Body


def after_preflight(job: Blueprint, attempt: int, producers: int) -> list[Body]:
    policies = [network_policy(job)] if job.settings.network_policy.enabled else []
    return [*token_secret(job), *policies, *claim_templates(job), ray_cluster(job, attempt, producers)]


def all_children(job: Blueprint) -> list[Body]:
    """The first attempt's objects, in the order in which they are created."""
    job.check()
    replicas = job.spec.producers.replicas
    producers = job.autoscale.clamp(replicas) if job.autoscale else replicas
    first = before_preflight(job, 1, producers, token="made at random by the operator")
    return first + [child for child in after_preflight(job, 1, producers) if child not in first]
