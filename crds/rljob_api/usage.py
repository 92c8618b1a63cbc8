"""`status.usage`: what a job has held, and how much of it went into steps that were kept."""

from datetime import datetime

from pydantic import Field

from rljob_api.section import Record


class Account(Record):
    """What has been held of one thing, and what became of it."""

    holding: int = 0
    """How many were held at `updateTime`."""
    held: float = 0
    """The seconds for which each has been held, summed."""
    timed: float = 0
    """The part of `held` under drivers that report their steps' time. A 0.1.0 driver does not."""
    saved: float = 0
    """The part of `timed` in steps that a checkpoint or the final model holds."""
    unsaved: float = 0
    """The part of `timed` in later steps, which a rollback or a lost driver would undo."""
    since_step: float = 0
    """The part of `held` since the latest step ended."""


class PoolAccount(Account):
    """The accelerators of one node pool, under one queue."""

    pool: str
    """The node pool, or `any`."""
    queue: str = ""
    """The LocalQueue, if any."""


class Meter(Record):
    """The latest attempt's steps, as far as the accounts have them."""

    attempt: int = 0
    """Its number."""
    queue: str = ""
    """Its LocalQueue, if any."""
    step_seconds: float | None = None
    """The time of its steps. Absent until its driver has reported one."""
    saved_step_seconds: float = 0
    """The part of that which is saved."""


class Usage(Record):
    """What the job has held, and how much of it went into steps that were kept."""

    accelerator_seconds: int = 0
    """The seconds for which each accelerator was in one of the job's pods on a node, summed over all attempts."""
    kept_percent: float | None = None
    """The share of that in steps which were not rolled back or lost. For a job with no accelerators, the share of the
    time for which it had workers. Absent until a driver has reported the time of its steps."""
    update_time: datetime
    """Up to when the figures count. While the job holds anything, that is at most a minute ago."""
    pools: list[PoolAccount] = Field(default_factory=list)
    """The accelerators, by node pool and queue."""
    clock: Account = Field(default_factory=Account)
    """The time for which any worker had a node."""
    meter: Meter = Field(default_factory=Meter)
    """The operator's own memory."""
