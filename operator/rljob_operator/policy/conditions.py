"""From a pass's findings to the status that users read."""

from datetime import datetime
from typing import NamedTuple

from rljob_api.driver import Diagnosis, Finding, Progress
from rljob_api.roles import PRODUCER
from rljob_api.status import Attempt, Condition, ConditionType, Ending, Phase, ProfileStatus, Status
from rljob_operator.kube.kinds import JOB_LABEL, ROLE_LABEL
from rljob_operator.kube.objects import Observed, ObservedAttempt
from rljob_operator.policy.failure import outcome_of
from rljob_operator.policy.job import Job
from rljob_operator.policy.problems import Problem

MAX_WARNINGS = 8
MAX_WARNING_EVENTS = 16  # in one attempt
MAX_TEXT = 600
MAX_CODE = 100


class Report(NamedTuple):
    """What the job is doing or waiting for."""

    phase: Phase
    reason: str
    message: str
    moving: bool = False
    warning: bool = False

    @classmethod
    def of_problem(cls, phase: Phase, problem: Problem) -> "Report":
        return cls(phase, problem.reason, problem.message, moving=not problem.blocking, warning=True)

    @classmethod
    def of_ending(cls, phase: Phase, ending: Ending) -> "Report":
        return cls(phase, ending.reason, ending.message, warning=ending.verdict not in ("Complete", "Pause"))


def record_progress(status: Status, attempt: Attempt, seen: ObservedAttempt) -> None:
    final = outcome_of(seen.driver_exit).progress if seen.driver_exit else None
    for progress in filter(None, (seen.progress, final)):
        # A new attempt starts with a blank sheet, which must not wipe what the last one reported.
        if progress.stage in ("Training", "Finishing", "Done"):
            attempt.training = True
            status.step = progress.step
            status.remaining_seconds = progress.remaining_seconds
        if progress.recovery and not progress.recovery.finished:
            status.step = progress.recovery.to_step
        if progress.reward is not None:
            status.reward = round(progress.reward, 4)
        if progress.tokens_per_second is not None:
            status.tokens_per_second = round(progress.tokens_per_second, 1)
        if progress.last_checkpoint is not None:
            status.last_checkpoint = max(progress.last_checkpoint, status.last_checkpoint or 0)
            # It was found in the run folder, and so is not this attempt's doing.
            if progress.stage in ("Checking", "Starting") and not progress.recovery:
                status.step = progress.last_checkpoint
                attempt.first_checkpoint = max(progress.last_checkpoint, attempt.first_checkpoint or 0)
        status.total_steps = progress.total_steps or status.total_steps
        status.model_path = progress.model_path or status.model_path
        if isinstance(status, ProfileStatus):
            status.recommendation = progress.recommendation or status.recommendation


def record_health(status: Status, attempt: Attempt, seen: Observed) -> list[Report]:
    """Copies the bottleneck and the warnings, and returns those warnings that this attempt has not had before.

    A change in their figures alone waits for the next step, whose status is written anyway.
    """
    progress = seen.progress
    if not progress or progress.stage != "Training" or isinstance(status, ProfileStatus):
        return []
    diagnosis = progress.diagnosis or _from_texts(progress)
    warnings = diagnosis.warnings[:MAX_WARNINGS]
    findings = [diagnosis.bottleneck, *warnings] if diagnosis.bottleneck else warnings
    if progress.step != status.step or not _shows(status, findings):
        status.bottleneck = diagnosis.bottleneck.text[:MAX_TEXT] if diagnosis.bottleneck else None
        status.warnings = [warning.text[:MAX_TEXT] for warning in warnings] or None
    news = []
    for warning in warnings:
        code = warning.code[:MAX_CODE]
        if code not in attempt.warned and len(attempt.warned) < MAX_WARNING_EVENTS:
            attempt.warned.append(code)
            news.append(Report("Running", "Unhealthy", warning.text[:MAX_TEXT], warning=True))
    return news


def _shows(status: Status, findings: list[Finding]) -> bool:
    """Whether the status has these findings, with whatever figures."""
    shown = [text for text in [status.bottleneck, *(status.warnings or [])] if text]
    titles = [finding.title[:MAX_TEXT] for finding in findings]
    return len(shown) == len(titles) and all(map(str.startswith, shown, titles))


def _from_texts(progress: Progress) -> Diagnosis:
    """The findings of a 0.1.0 driver, which writes "Title: figures. Remedy." and has no codes."""

    def finding(text: str) -> Finding:
        title, _, rest = text.partition(": ")
        return Finding(code=title, title=title, figures=rest.removesuffix("."))

    bottleneck = finding(progress.bottleneck) if progress.bottleneck else None
    return Diagnosis(bottleneck=bottleneck, warnings=[finding(text) for text in progress.warnings])


def record_report(status: Status, job: Job, report: Report, seen: Observed, now: datetime) -> list[Report]:
    """Writes the phase and the conditions. Returns the report if it is news, and so worth an Event."""
    before = status.condition("Progressing")
    status.phase = report.phase
    status.selector = f"{JOB_LABEL}={job.label},{ROLE_LABEL}={PRODUCER}"
    producers = seen.of(status.attempt).pods_of(PRODUCER)
    status.producers = sum(pod.ready and not pod.deletion_time for pod in producers)
    if report.phase != "Running" or not report.moving:
        status.remaining_seconds = None
    if status.finished:
        status.completion_time = now
    _keep_time(status, counting=not (status.finished or report.phase == "Queued" or job.lifecycle.suspend), now=now)

    _set_condition(status, "Progressing", report.moving, report, now)
    if report.phase in ("Suspended", "Complete", "Failed"):
        _set_condition(status, report.phase, True, report, now)
    if report.phase != "Suspended" and status.condition("Suspended") and not job.lifecycle.suspend:
        _set_condition(status, "Suspended", False, Report(report.phase, "Resumed", "spec.suspend is false."), now)
    record_generation(status, job)
    # A new job's first words are no news.
    return [report] if report.reason != (before.reason if before else "Checking") else []


def record_generation(status: Status, job: Job) -> None:
    """Marks all as current, even once finished: `kubectl wait` ignores a condition of an older generation."""
    status.observed_generation = job.generation
    for condition in status.conditions:
        condition.observed_generation = job.generation


def _keep_time(status: Status, counting: bool, now: datetime) -> None:
    """Changes the status only when the clock starts or stops."""
    if counting:
        status.active_since = status.active_since or now
    elif status.active_since:
        status.active_seconds += int((now - status.active_since).total_seconds())
        status.active_since = None


def _set_condition(status: Status, type: ConditionType, holds: bool, report: Report, now: datetime) -> None:
    old = status.condition(type)
    new = Condition(
        type=type,
        status="True" if holds else "False",
        reason=report.reason,
        message=report.message,
        last_transition_time=old.last_transition_time if old and old.status == str(holds) else now,
    )
    status.conditions = [new if each is old else each for each in status.conditions] + ([] if old else [new])
