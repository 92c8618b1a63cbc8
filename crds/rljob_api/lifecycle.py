"""The fields of a spec that govern a job's life, whatever it trains."""

from pydantic import Field

from rljob_api.section import Section

MAX_SECONDS = 2**31 - 1


class Lifecycle(Section):
    """Suspension, retries, deadlines and clean-up, as in a Kubernetes Job."""

    suspend: bool = False
    """Saves a checkpoint and releases every pod. Set it back to false to resume."""
    backoff_limit: int = Field(3, ge=0)
    """How many attempts may fail, or trainers be lost, with no preemption and no checkpoint committed since."""
    active_deadline_seconds: int | None = Field(None, ge=1, le=MAX_SECONDS)
    """The job saves a checkpoint and fails after this long. Time queued or suspended does not count."""
    progress_deadline_seconds: int = Field(3600, ge=10, le=MAX_SECONDS)
    """An attempt is restarted when nothing has moved for this long: no download, group, micro-batch or checkpoint.
    Trainers that hang are replaced sooner."""
    termination_grace_period_seconds: int = Field(300, ge=1, le=MAX_SECONDS)
    """How long there is to end the step and save a checkpoint when the driver or a trainer's pod is told to stop."""
    ttl_seconds_after_finished: int | None = Field(None, ge=0, le=MAX_SECONDS)
    """Deletes the job and its logs this long after it completes or fails. The run folder stays."""
