"""The accounts of what a job holds, and of how much of it goes into steps that are kept.

The accounts live in the status and run up to `usage.updateTime`. A pass carries them forward from there, so the result
does not depend on which operator makes the pass, or on how many passes went unwritten before it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple, TypeVar

from rljob_api.driver import Progress
from rljob_api.status import Attempt, ProfileStatus, Status
from rljob_api.usage import Account, Meter, PoolAccount, Usage
from rljob_operator.kube.kinds import DRIVER, HEAD
from rljob_operator.kube.objects import Observed, Pod
from rljob_operator.policy.actions import Decision
from rljob_operator.policy.failure import outcome_of
from rljob_operator.policy.job import Job, Placement

HEARTBEAT = timedelta(seconds=60)  # how old the accounts of a job that holds something may get

AnyAccount = TypeVar("AnyAccount", bound=Account)


class Hold(NamedTuple):
    """One pod's time on its node."""

    amount: int
    creation: datetime
    start: datetime
    end: datetime | None


def record_usage(decision: Decision, job: Job, seen: Observed) -> None:
    """Brings `status.usage` up to date if the status is written anyway, what is held has changed, or a minute is up."""
    before, after, now = job.status, decision.status, decision.time
    pods = [pod for pod in seen.pods if pod.attempt]
    cluster = next((each for each in seen.clusters if each.attempt), None)
    if not before.attempt or not (before.usage or cluster or _holds(pods, job.placements, now)[0]):
        return
    old = before.usage or Usage(update_time=before.attempt.start_time or now)
    new = old
    if old.meter.attempt != before.attempt.number:
        new = without_unsaved(new).model_copy(update={"meter": _meter(old, attempt=before.attempt.number)})
    if cluster:
        new = _with_queue(new, cluster.queue or "", job.placements)
    new = accrue(new, pods, job.placements, now)
    if not before.attempt.release_time and not isinstance(before, ProfileStatus):  # a sweep keeps no steps
        new = _with_driver(new, before.attempt, after, seen)
    is_holding = any(_holding(new).values())
    is_due = is_holding and now >= old.update_time + HEARTBEAT
    is_news = _holding(new) != _holding(old) or new.meter != old.meter or new.clock.unsaved != old.clock.unsaved
    if after != before or is_due or is_news or (not is_holding and _total(new) != _total(old)):
        after.usage = _summed(new)
    if is_holding and after.usage:
        decision.wake_at(after.usage.update_time + HEARTBEAT)


def accelerators(pod: Pod, placements: Mapping[str, Placement]) -> int:
    """What the pod has, which a pod template may have changed. One that claims its devices has its role's number."""
    placement = placements.get(pod.role)
    return dict(pod.devices).get(placement.resource or "", placement.gpus) if placement else 0


def accrue(usage: Usage, pods: Iterable[Pod], placements: Mapping[str, Placement], now: datetime) -> Usage:
    """Adds what these pods have held since the accounts' time."""
    since = usage.update_time
    now = max(now, since)  # the last leader's clock may be ahead of ours
    by_pool, workers = _holds(pods, placements, now)
    is_timed = usage.meter.step_seconds is not None
    queue = usage.meter.queue
    pools = []
    for account in _opened(usage.pools, by_pool, queue):
        holds = by_pool.get(account.pool, []) if account.queue == queue else []
        holding = sum(hold.amount for hold in holds if not hold.end)
        pools.append(_with_held(account, _held_seconds(account.holding, holds, since, now), holding, is_timed))
    seconds = _clock_seconds(bool(usage.clock.holding), workers, since, now)
    clock = _with_held(usage.clock, seconds, int(any(not hold.end for hold in workers)), is_timed)
    return usage.model_copy(update={"update_time": now, "pools": pools, "clock": clock})


def without_unsaved(usage: Usage) -> Usage:
    """The accounts once a driver has gone, and its unsaved steps with it."""
    lost = {"unsaved": 0, "since_step": 0}
    pools = [account.model_copy(update=lost) for account in usage.pools]
    return usage.model_copy(update={"pools": pools, "clock": usage.clock.model_copy(update=lost)})


def _holds(
    pods: Iterable[Pod], placements: Mapping[str, Placement], now: datetime
) -> tuple[dict[str, list[Hold]], list[Hold]]:
    """The holds of accelerators by pool, and those of workers. A pod that ended at no known time is as good as gone."""
    by_pool = defaultdict(list)
    workers = []
    for pod in pods:
        end = None if pod.live(now) else pod.exit and pod.exit.time
        if not pod.node or not (end or pod.live(now)):
            continue
        start = pod.scheduled_time or pod.creation_time or now
        hold = Hold(accelerators(pod, placements), pod.creation_time or start, start, end)
        if hold.amount:
            by_pool[placements[pod.role].pool].append(hold)
        if pod.role not in (DRIVER, HEAD):
            workers.append(hold)
    return by_pool, workers


def _held_seconds(holding: int, holds: Sequence[Hold], since: datetime, now: datetime) -> float:
    """A pod that has gone without a trace is counted until its replacement was made, or else until now."""
    seconds = sum(hold.amount * _overlap(hold.start, hold.end or now, since, now) for hold in holds)
    remaining = sum(hold.amount for hold in holds if hold.start <= since < (hold.end or since + HEARTBEAT))
    vanished = max(holding - remaining, 0)
    for hold in sorted((each for each in holds if each.start > since), key=lambda each: each.creation):
        replaced = min(vanished, hold.amount) if hold.creation > since else 0
        seconds += replaced * _overlap(since, hold.creation, since, now)
        vanished -= replaced
    return seconds + vanished * _overlap(since, now, since, now)


def _clock_seconds(was_running: bool, workers: Sequence[Hold], since: datetime, now: datetime) -> float:
    start = since if was_running else min((hold.start for hold in workers), default=now)
    end = max((hold.end or now for hold in workers if (hold.end or now) > since), default=now if was_running else since)
    return _overlap(start, end, since, now)


def _overlap(start: datetime, end: datetime, since: datetime, now: datetime) -> float:
    return max((min(end, now) - max(start, since)).total_seconds(), 0)


def _with_held(account: AnyAccount, seconds: float, holding: int, is_timed: bool) -> AnyAccount:
    sums = {"held": account.held + seconds, "since_step": account.since_step + seconds}
    return account.model_copy(update=sums | {"holding": holding, "timed": account.timed + seconds * is_timed})


def _opened(accounts: Sequence[PoolAccount], pools: Iterable[str], queue: str) -> list[PoolAccount]:
    missing = set(pools) - {account.pool for account in accounts if account.queue == queue}
    return [*accounts, *(PoolAccount(pool=pool, queue=queue) for pool in sorted(missing))]


def _with_queue(usage: Usage, queue: str, placements: Mapping[str, Placement]) -> Usage:
    """Opens the accounts before any pod has a node, since Prometheus misses what a counter is born with."""
    pools = _opened(usage.pools, (each.pool for each in placements.values() if each.gpus), queue)
    return usage.model_copy(update={"pools": pools, "meter": usage.meter.model_copy(update={"queue": queue})})


def _meter(usage: Usage, attempt: int) -> Meter:
    return Meter(attempt=attempt, queue=usage.meter.queue)


def _with_driver(usage: Usage, attempt: Attempt, after: Status, seen: Observed) -> Usage:
    """Books what the attempt's driver has reported, in its latest answer and in its last words."""
    driver = next((pod for pod in seen.pods if pod.role == DRIVER and pod.attempt == attempt.number), None)
    exit = driver.exit if driver else None
    current = after.attempt if after.attempt and after.attempt.number == attempt.number else None
    is_complete = bool(current and current.ending and current.ending.verdict == "Complete")
    reports = (seen.progress, outcome_of(exit).progress if exit else None)
    if timed := [each for each in reports if each and "step_seconds" in each.model_fields_set]:
        latest = max(timed, key=lambda progress: (progress.saved_step_seconds, progress.step_seconds))
        usage = _with_progress(usage, latest, is_complete)
    return without_unsaved(usage) if exit or not current or current.release_time else usage


def _with_progress(usage: Usage, progress: Progress, is_complete: bool) -> Usage:
    """Gives each new second of steps the accelerators that were held, on average, since the step before."""
    meter = usage.meter
    was_saved = meter.saved_step_seconds
    stepped = max(round(progress.step_seconds, 3), was_saved)
    saved = stepped if is_complete else min(max(round(progress.saved_step_seconds, 3), was_saved), stepped)
    gain = stepped - (meter.step_seconds or 0)
    is_starting = progress.stage in ("Checking", "Starting")

    def booked(account: AnyAccount) -> AnyAccount:
        timed = account.timed + (account.since_step if meter.step_seconds is None else 0)
        if gain >= 0:
            amount = account.since_step / usage.clock.since_step if usage.clock.since_step else account.holding
            unsaved = account.unsaved + gain * amount
        else:  # a rollback
            unsaved = account.unsaved * (stepped - was_saved) / (stepped - gain - was_saved)
        unsaved = min(unsaved, timed - account.saved)  # a job's own code says how long its steps took
        newly_saved = unsaved * (saved - was_saved) / (stepped - was_saved) if saved > was_saved else 0
        sums = {"timed": timed, "saved": account.saved + newly_saved, "unsaved": unsaved - newly_saved}
        since_step = 0 if gain or is_starting else account.since_step
        rounded = {key: round(value, 3) for key, value in sums.items()}
        return account.model_copy(update=rounded | {"since_step": since_step})

    new_meter = meter.model_copy(update={"step_seconds": stepped, "saved_step_seconds": saved})
    pools = [booked(account) for account in usage.pools]
    return usage.model_copy(update={"pools": pools, "clock": booked(usage.clock), "meter": new_meter})


def _holding(usage: Usage) -> dict[tuple[str, ...], int]:
    return {(): usage.clock.holding} | {(each.pool, each.queue): each.holding for each in usage.pools}


def _total(usage: Usage) -> float:
    return usage.clock.held + sum(account.held for account in usage.pools)


def _summed(usage: Usage) -> Usage:
    """Fills in the two figures that users read."""
    accounts: Sequence[Account] = usage.pools or [usage.clock]
    timed = sum(account.timed for account in accounts)
    kept = sum(account.saved + account.unsaved for account in accounts)
    seconds = int(sum(account.held for account in usage.pools))
    share = round(100 * kept / timed, 1) if timed else None
    return usage.model_copy(update={"accelerator_seconds": seconds, "kept_percent": share})
