"""What `decide` knows of a job. Nothing in it depends on what the job trains."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import NamedTuple

from pydantic import ValidationError

from rljob_api.lifecycle import Lifecycle
from rljob_api.roles import PRODUCER, Autoscale, Consumers
from rljob_api.schema import DEFINITIONS
from rljob_api.status import Attempt, Status
from rljob_operator.children import all_children
from rljob_operator.children.blueprint import Blueprint, Fault, Role
from rljob_operator.kube.kinds import DRIVER, OWNERS, Body, job_label
from rljob_operator.settings import Settings, first_mistake


class Placement(NamedTuple):
    """Where a role's pods run, and what each holds there."""

    pool: str
    resource: str | None  # the pool's accelerator, if the pool is known
    gpus: int


@dataclass(frozen=True)
class Job:
    """The parts of an RLJob or an RLProfile that decisions depend on."""

    label: str
    generation: int
    lifecycle: Lifecycle
    status: Status
    spec_digest: str = ""
    producers: int | None = None  # None where they have no pods of their own
    required_pods: dict[str, int] = field(default_factory=dict)
    """How many Ray pods of each role the job cannot train without."""
    claims: dict[str, bool] = field(default_factory=dict)
    """The claims that it mounts, each with whether several nodes are bound to need it."""
    fault: Fault | None = None
    autoscale: Autoscale | None = None
    queue: str | None = None
    placements: dict[str, Placement] = field(default_factory=dict)  # by role

    def wanted_producers(self, attempt: Attempt) -> int | None:
        return attempt.autoscaled_producers or self.producers


def read_status(body: Body) -> Status:
    return DEFINITIONS[body["kind"]].status.model_validate(body.get("status") or {})


def read_job(body: Body, settings: Settings) -> tuple[Job, Blueprint | None]:
    """Parses a job. One whose spec is at fault has no blueprint, but can be suspended, timed out and cleaned up."""
    metadata = body["metadata"]
    status = read_status(body)
    label = job_label(OWNERS[body["kind"]], metadata["name"])
    generation = metadata["generation"]
    try:
        spec = DEFINITIONS[body["kind"]].spec.model_validate(body["spec"])
    except ValidationError as error:
        fault = Fault("InvalidSpec", f"spec.{first_mistake(error)}")
        return Job(label, generation, _lifecycle(body["spec"]), status, fault=fault), None
    blueprint = Blueprint(metadata, spec, settings)
    required = {role.name: role.replicas for role in blueprint.roles.values() if role.required and role.name != DRIVER}
    producers = spec.producers.replicas if PRODUCER in blueprint.workers else None
    digest = blueprint.spec_digest
    job = Job(
        label,
        generation,
        spec,
        status,
        digest,
        producers,
        required,
        autoscale=blueprint.autoscale,
        queue=blueprint.queue,
        placements={name: _placement(blueprint, role) for name, role in blueprint.roles.items()},
    )
    try:
        blueprint.check()
        all_children(blueprint)  # now, so that a bad worker template does not wait for the preflight
    except Fault as fault:
        return replace(job, fault=fault), None
    return replace(job, claims=_claims(blueprint)), blueprint


def _placement(job: Blueprint, role: Role) -> Placement:
    try:
        pool = job.pool(role)
    except Fault:
        return Placement(role.pods.pool or role.defaults.pool or "any", None, role.gpus)
    return Placement(pool.name, pool.accelerator, role.gpus)


def _lifecycle(spec: Body) -> Lifecycle:
    with suppress(ValidationError):
        return Lifecycle.model_validate(spec, extra="ignore")
    return Lifecycle()


def _claims(job: Blueprint) -> dict[str, bool]:
    users: dict[str, list[Role]] = {}
    for role in job.roles.values():
        for claim in job.claims(role).values():
            users.setdefault(claim, []).append(role)

    def spans_nodes(roles: list[Role]) -> bool:
        # Copies of a model may well share a node. Ranks are in several pods only because one node is too small.
        if any(role.replicas > 1 and isinstance(role.pods, Consumers) for role in roles):
            return True
        selectors = [job.pool(role).node_selector for role in roles]
        return any(one[key] != other[key] for one, other in combinations(selectors, 2) for key in one.keys() & other)

    return {claim: spans_nodes(roles) for claim, roles in users.items()}
