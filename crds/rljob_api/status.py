"""`status`: what the operator reports, and all that it remembers."""

from datetime import datetime
from typing import Literal

from pydantic import ConfigDict, Field

from rljob_api.pods import PodNeed
from rljob_api.recommendation import Recommendation
from rljob_api.section import Record
from rljob_api.usage import Usage

Phase = Literal[
    "Pending",
    "Checking",
    "Queued",
    "Starting",
    "Running",
    "Recovering",
    "Stopping",
    "Restarting",
    "Suspended",
    "Complete",
    "Failed",
]
ConditionType = Literal["Progressing", "Suspended", "Complete", "Failed"]
Verdict = Literal["Complete", "Fail", "Retry", "Resume", "Pause"]
Evidence = Literal["Driver", "Exit", "Removal", "Limit"]


class _Mutable(Record):
    """A record that the operator edits during a reconcile pass."""

    model_config = ConfigDict(frozen=False)


class Condition(_Mutable):
    """A standard Kubernetes condition."""

    type: str
    """`Progressing`, `Suspended`, `Complete` or `Failed`."""
    status: Literal["True", "False", "Unknown"]
    """Whether it holds."""
    reason: str
    """The cause, in one word."""
    message: str
    """The cause and the remedy."""
    last_transition_time: datetime
    """When `status` last changed."""
    observed_generation: int | None = None
    """The generation of the job that this describes."""


class Ending(Record):
    """Why an attempt ended."""

    verdict: Verdict
    """What follows. `Retry` follows a crash, `Resume` a preemption and `Pause` the user's own request."""
    reason: str
    """The cause, in one word."""
    message: str
    """The cause and the remedy."""
    time: datetime
    """When the operator noticed."""


class RecoveryStatus(_Mutable):
    """A replacement of the trainers within an attempt."""

    number: int
    """It starts at 1 in each attempt."""
    from_step: int = 0
    """The last step that had been trained."""
    reason: str = ""
    """The cause, in one word."""
    message: str = ""
    """The cause and the remedy."""
    at_fault: bool = False
    """The job itself was the cause."""
    fruitless: bool
    """No checkpoint had been committed since the last loss."""
    evidence: Evidence | None = None
    """What the cause rests on. A later one in this list replaces an earlier."""
    since: datetime | None = None
    """What happened to a pod before this time belongs to an earlier recovery."""
    end_time: datetime | None = None
    """When training went on, or the next recovery began."""


class Attempt(_Mutable):
    """One life of the job's driver."""

    number: int
    """It starts at 1, and ends the names of the driver Job and of a RayCluster that is made for it."""
    inherited: int | None = None
    """If it took the RayCluster over from the last attempt, the attempt that labels the Ray pods."""
    spec_digest: str
    """Identifies the spec that it runs, less the fields that may change at any time."""
    start_time: datetime | None = None
    """When it began."""
    first_checkpoint: int | None = None
    """`lastCheckpoint` when it began, or when its latest recovery did."""
    fruitless: int = 0
    """How many attempts in a row before it were lost or crashed without committing a checkpoint."""
    checked: bool = False
    """The preflight has passed."""
    needs: dict[str, PodNeed] | None = None
    """By role, what a pod needs by the preflight's estimate. Absent until a preflight has passed this spec."""
    admitted: bool = False
    """The Ray cluster has been allowed to start."""
    training: bool = False
    """The driver has begun to train."""
    generating: bool = False
    """An engine has come up."""
    pods: dict[str, str] = Field(default_factory=dict)
    """For each role but the producers, a digest of the pods that came up."""
    recovers_in_place: bool = False
    """The driver outlives a lost trainer."""
    recovery: RecoveryStatus | None = None
    last_failure: str | None = None
    """The cause of its latest recovery that counted against `backoffLimit`."""
    partly_scheduled_since: datetime | None = None
    """Since when it has held nodes, without a queue, while a pod that it needs has none."""
    autoscaled_producers: int | None = None
    """How many producer pods `producers.autoscale` has chosen. The next attempt starts with as many, unless the job
    was suspended."""
    warned: list[str] = Field(default_factory=list)
    """The codes of the warnings that have had their Event."""
    working_since: datetime | None = None
    """Since when progress is expected. Absent while it is queued or has no producers."""
    ending: Ending | None = None
    release_time: datetime | None = None
    """When its last pod was gone, but for those that the next attempt takes over."""

    @property
    def ray_number(self) -> int:
        """The attempt that labels its RayCluster and Ray pods."""
        return self.inherited or self.number


class Status(_Mutable):
    """What has become of the job."""

    phase: Phase = "Pending"
    """Where the job is in its life. A job is `Suspended`, `Complete` or `Failed` only once its pods are gone."""
    conditions: list[Condition] = Field(
        default_factory=list,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """`Progressing` always says what the job is doing or waiting for."""
    observed_generation: int | None = None
    """The generation of the job that this describes."""
    step: int | None = None
    """Steps trained, less those that were rolled back."""
    total_steps: int | None = None
    """Steps in the whole run."""
    reward: float | None = None
    """The mean reward of the latest step."""
    tokens_per_second: float | None = None
    """The latest throughput."""
    remaining_seconds: int | None = None
    """An estimate of the time left."""
    bottleneck: str | None = None
    """What the run waits for, as the driver last measured it."""
    warnings: list[str] | None = None
    """What the driver finds unhealthy about the run, each with a remedy."""
    last_checkpoint: int | None = None
    """The step of the latest committed checkpoint."""
    model_path: str | None = None
    """The final model, as the job's pods see it."""
    producers: int = 0
    """Producer pods that are ready."""
    selector: str | None = None
    """The label selector of the producer pods."""
    restarts: int = 0
    """Attempts begun after a crash or a preemption."""
    recoveries: int = 0
    """Times that lost trainers were replaced within an attempt."""
    failures: int = 0
    """Attempts and recoveries that count against `backoffLimit`."""
    start_time: datetime | None = None
    """When the first attempt began."""
    completion_time: datetime | None = None
    """When the job completed or failed."""
    active_seconds: int = 0
    """Time counted against `activeDeadlineSeconds`, up to `activeSince`."""
    active_since: datetime | None = None
    """Since when time has counted against `activeDeadlineSeconds`. Absent while it does not."""
    usage: Usage | None = None
    attempt: Attempt | None = None
    """The latest attempt. Rely on `number` and `autoscaledProducers` only: the rest is the operator's own memory."""

    @property
    def finished(self) -> bool:
        return self.phase in ("Complete", "Failed")

    def condition(self, type: ConditionType) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == type), None)


class ProfileStatus(Status):
    """What has become of the sweep."""

    step: int | None = None
    """Setups that have a result."""
    total_steps: int | None = None
    """Setups in the whole sweep."""
    last_checkpoint: int | None = None
    """Setups whose result is saved."""
    recommendation: Recommendation | None = None
    """The fastest way to run the job. If a complete sweep has none, the driver's log says why."""
