"""What the operator and the driver agree on.

The driver's container runs

    rljob run MANIFEST --output FOLDER --address HEAD:6379 --metrics-port DRIVER_PORT

with MANAGED_ENV set. It serves `/ready` (200 once the preflight has passed), `/status` (a `Progress`) and `/metrics`,
waits for the head however long that takes, and leaves an `Outcome` in the file that OUTCOME_ENV names.

Every Ray pod runs `python -m rljob.cluster.node`, and the sandbox's sidecar `python -m rljob.sandbox.server`.
Operator and runtime are upgraded separately, so none of this may change.
"""

from typing import Literal

from pydantic import Field

from rljob_api.pods import PodNeed
from rljob_api.recommendation import Recommendation
from rljob_api.section import Record

DRIVER_PORT = 8090

MANAGED_ENV = "RLJOB_MANAGED"
"""Set to 1 where the operator provides the pods and starts each new attempt."""
JOB_UID_ENV = "RLJOB_JOB_UID"
"""The same for all attempts of one job, which may take the run folder from each other. No other job may."""
OUTCOME_ENV = "RLJOB_OUTCOME_FILE"
AUTOSCALE_ENV = "RLJOB_AUTOSCALE_FILE"
"""Names a file that the operator keeps equal to `producers.autoscale`, as JSON, since that may change at any time."""
PRODUCER_PODS_ENV = "RLJOB_PRODUCER_PODS"
"""How many producer pods the attempt starts with. After autoscaling, that is not `producers.replicas`."""
RECOVERY_ENV = "RLJOB_RECOVER_IN_PLACE"
"""Set to 1 by an operator that replaces a lost trainer's pod within the attempt. The driver then recovers from every
such loss, and leaves it to the operator to count them against `backoffLimit`."""

QUIET_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",  # a head sends one report even with usage stats off
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the folder to agents that we do not start
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}
"""Turns off the libraries' telemetry and uploads in every process of a job."""
RAY_ENV = {
    # Nothing reads these records, and workers started ahead of need would only cost time and memory.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_maximum_startup_concurrency": "64",  # or a node starts only as many at a time as it has CPUs
    "RAY_AUTH_MODE": "token",
}
"""The environment of every Ray node that we start."""

Stage = Literal["Checking", "Starting", "Training", "Finishing", "Done"]


def role_resource(role: str) -> str:
    """The Ray resource that marks a role's pods."""
    return f"rljob_{role.replace('-', '_')}"


class Finding(Record):
    """A bottleneck or a warning. Programs go by its code, so its words may change."""

    code: str
    title: str
    figures: str
    remedy: str = ""

    @property
    def headline(self) -> str:
        return f"{self.title}: {self.figures}"

    @property
    def text(self) -> str:
        return f"{self.headline}. {self.remedy}".rstrip()


class Diagnosis(Record):
    """What a run waits for, and what looks unhealthy about it."""

    bottleneck: Finding | None = None
    warnings: list[Finding] = Field(default_factory=list)


class Recovery(Record):
    """A replacement of the trainers, during which the producers, the head and the driver stay up."""

    number: int
    """It starts at 1 in each driver. A loss during a recovery begins the next one."""
    cause: str
    """`Lost` (its node went), `Drained` (its pod was told to stop), `Crashed` (its process ended) or `Hung`."""
    role: str = ""
    pod: str = ""
    message: str = ""
    from_step: int = 0
    """The last step that had been trained."""
    to_step: int = 0
    """The step of the checkpoint that training goes on from."""
    finished: bool = False
    """The new trainers have loaded that checkpoint."""


class Progress(Record):
    """How far a run has come."""

    stage: Stage = "Checking"
    step: int = 0
    total_steps: int | None = None
    reward: float | None = None
    tokens_per_second: float | None = None
    remaining_seconds: int | None = None
    last_checkpoint: int | None = None
    """The step of the latest committed checkpoint."""
    model_path: str | None = None
    producers: int = 0
    """Engines that are up."""
    wanted_producers: int | None = None
    """With `producers.autoscale`, how many producer pods there should be."""
    drained_pods: list[str] = Field(default_factory=list)
    """The producer pods to remove for that. They hold no work, and are given none."""
    bottleneck: str | None = None
    """What the run waits for, in plain words."""
    warnings: list[str] = Field(default_factory=list)
    """What looks unhealthy, each with a remedy."""
    diagnosis: Diagnosis | None = None
    """The bottleneck and the warnings as records. A 0.1.0 driver sends only their texts, as does an `Outcome`."""
    recommendation: Recommendation | None = None
    idle_seconds: float = 0
    """The time since anything moved: a stage, a download, a group, a micro-batch, a step or a checkpoint."""
    recovers_in_place: bool = False
    """Whether this driver outlives a lost trainer. A 0.1.0 driver does not."""
    recovery: Recovery | None = None
    """The latest one."""
    step_seconds: float = 0
    """The time of the steps that this driver has trained and not rolled back."""
    saved_step_seconds: float = 0
    """The part of `step_seconds` that a committed checkpoint holds. It never falls."""
    needs: dict[str, PodNeed] = Field(default_factory=dict)
    """By role, what the preflight estimates that a pod needs. It is there from the stage `Starting` on."""


class Outcome(Record):
    """How the driver ended, and how far it had come. It fits in a termination message of 4,096 bytes."""

    message: str = ""
    progress: Progress = Field(default_factory=Progress)
