"""Carries out the scheduler's orders on the producers, and tells it what happened."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence, Set
from dataclasses import dataclass, field

from rljob.core.episode import Prompt
from rljob.driver.buffer import Buffer, Ticket, TrainingStep
from rljob.driver.evaluation import Evaluation
from rljob.driver.failures import FailureLog
from rljob.driver.preflight import Plan
from rljob.driver.protocols import ProducerHandle
from rljob.driver.scheduler import Generate, Load, Scheduler
from rljob.driver.status import Monitor, waiting_for
from rljob.errors import GroupFailed, ProducerCrashed, WorkerLost
from rljob.stats.summary import Stats
from rljob.weights.format import WeightShard
from rljob.weights.store import WeightStore

FAILED_PROMPTS = 8
LATE_PROMPTS = 2
CRASHES = 3  # one after the other, with no group made in between, end the attempt


@dataclass
class _Streak:
    """A producer's failures since its last success. Tries at one prompt count once."""

    failed: set[tuple[str, int, int]] = field(default_factory=set)
    late: set[tuple[str, int, int]] = field(default_factory=set)
    successes_before: int = 0  # of all producers


class ProducerHealth:
    def __init__(self) -> None:
        self._streaks: dict[str, _Streak] = {}
        self._successes = 0
        self._crashes = 0  # since the last success. Those of producers that were up together count as one.
        self._crashes_at_join: dict[str, int] = {}  # of the producers that are up

    def joined(self, producer: str) -> None:
        self._crashes_at_join[producer] = self._crashes

    def succeeded(self, producer: str) -> None:
        self._successes += 1
        self._streaks.pop(producer, None)
        if self._crashes:
            self._crashes = 0
            self._crashes_at_join = dict.fromkeys(self._crashes_at_join, 0)

    def forget(self, producer: str) -> None:
        self._streaks.pop(producer, None)
        self._crashes_at_join.pop(producer, None)

    def crashed(self, producer: str) -> bool:
        """Returns whether to give up: producers keep crashing, and none is up that has outlived two of the crashes."""
        self._crashes = max(self._crashes, self._crashes_at_join.pop(producer) + 1)
        has_survivor = any(self._crashes - before >= 2 for before in self._crashes_at_join.values())
        return self._crashes >= CRASHES and not has_survivor

    def failed(self, producer: str, prompt: Prompt, late: bool) -> bool:
        """Returns whether to replace the producer: it seems to hang, or it keeps failing where others do not."""
        streak = self._streaks.setdefault(producer, _Streak(successes_before=self._successes))
        (streak.late if late else streak.failed).add((prompt.source, prompt.epoch, prompt.row))
        others_succeed = self._successes > streak.successes_before
        return len(streak.late) >= LATE_PROMPTS or (len(streak.failed) >= FAILED_PROMPTS and others_succeed)


log = logging.getLogger(__name__)

LOAD_SECONDS = 1200
FAILED_LOADS = 5  # one after the other, end the attempt
COUNT_SECONDS = 60  # between two counts of failed tries


class Dispatcher:
    def __init__(self, plan: Plan, buffer: Buffer | None, monitor: Monitor, tasks: asyncio.TaskGroup) -> None:
        """With no buffer it only evaluates."""
        self.versions = WeightStore()
        is_repeatable = plan.engine == "transformers" and (buffer is None or plan.spec.staleness_bound == 0)
        self._scheduler = Scheduler(buffer, lockstep=is_repeatable)
        self._deadline = plan.spec.rollout.timeout_seconds
        self._monitor = monitor
        self._tasks = tasks
        self._producers: dict[str, ProducerHandle] = {}
        self._health = ProducerHealth()
        self._idle_share, self._idle_since = 0.0, time.monotonic()
        self._stats = Stats()
        self._error: Exception | None = None
        self._failed_loads = 0
        self._loading: set[str] = set()
        self._failures = FailureLog()
        self._news = asyncio.Event()

    async def serve(self, arrivals: AsyncIterator[Sequence[ProducerHandle]]) -> None:
        self._tasks.create_task(self._dispatch())
        self._tasks.create_task(self._count_failures())
        try:
            async for producers in arrivals:
                for producer in producers:
                    self._producers[producer.name] = producer
                    self._scheduler.join(producer.name)
                    self._health.joined(producer.name)
                    self._tasks.create_task(self._watch(producer))
                self._monitor.update(producers=len(self._producers))
                self._announce()
        except Exception as error:
            self._break(error)

    def check(self) -> None:
        """Raises what has made it impossible to go on. It is kept until now so that the caller can save first."""
        if self._error:
            raise self._error

    async def next_step(self) -> TrainingStep | None:
        """None when the run has no more."""
        buffer = self._scheduler.buffer
        assert buffer is not None
        self.check()  # first, because prompts that failed for this cause would be blamed on the job
        with waiting_for(lambda: self._awaited(f"the groups of step {buffer.version + 1}")):
            while not (step := buffer.take_step()) and not buffer.finished:
                await self._news.wait()
                self.check()
        self._announce()
        return step

    def publish(self, version: int, parts: Sequence[WeightShard]) -> None:
        evaluation = self._scheduler.evaluation
        self.versions.add(version, parts, keep=evaluation.version if evaluation else None)
        self._scheduler.published(version)
        self._announce()

    def start_evaluation(self, evaluation: Evaluation) -> None:
        self._scheduler.evaluate(evaluation)
        self._announce()

    async def wait_for_evaluation(self) -> None:
        """Also returns if it can never end, which `check` then tells."""
        with waiting_for(lambda: self._awaited("an evaluation")):
            while self._scheduler.evaluation and not self._error:
                await self._news.wait()

    def take_stats(self) -> Stats:
        """About the producers, since the last call."""
        self._count_idle_time()
        return self._stats.take()

    def work_by_pod(self) -> Counter[str]:
        """The groups in flight on every pod that has a producer up."""
        work: Counter[str] = Counter()
        for name, groups in self._scheduler.groups_out().items():
            work[self._producers[name].pod] += groups
        return work

    def drain(self, pods: Set[str]) -> None:
        self._scheduler.drain({name for name, producer in self._producers.items() if producer.pod in pods})
        self._announce()

    def _awaited(self, work: str) -> str:
        if not self._producers:
            return f"{work}: no producer is up"
        groups = sum(self._scheduler.groups_out().values())
        loading = f", loading weights: {len(self._loading)}" if self._loading else ""
        return f"{work} (groups under way: {groups}, producers: {len(self._producers)}{loading})"

    async def _count_failures(self) -> None:
        try:
            while True:
                await asyncio.sleep(COUNT_SECONDS)
                self._failures.sum_up()
        finally:
            self._failures.sum_up()

    def _break(self, error: Exception) -> None:
        self._error = self._error or error
        self._announce()

    def _announce(self) -> None:
        self._news.set()
        self._news.clear()

    async def _dispatch(self) -> None:
        while not self._error:
            for order in self._scheduler.orders():
                producer = self._producers[order.producer]
                match order:
                    case Load(held=held, version=version):
                        self._tasks.create_task(self._load(producer, version, self.versions.route(held, version)))
                    case Generate(tickets=tickets):
                        keys = producer.submit([ticket.task for ticket in tickets])
                        for ticket, key in zip(tickets, keys, strict=True):
                            self._tasks.create_task(self._collect(producer, ticket, key))
            self._count_idle_time()
            await self._news.wait()

    def _count_idle_time(self) -> None:
        """Of the average producer. Their share that is idle changes only with news."""
        now = time.monotonic()
        self._stats.total("time/producer_idle", self._idle_share * (now - self._idle_since))
        self._idle_share, self._idle_since = self._scheduler.idle_share, now

    async def _collect(self, producer: ProducerHandle, ticket: Ticket, key: int) -> None:
        try:
            async with asyncio.timeout(self._deadline):
                group = await producer.result(key)
        except WorkerLost as error:
            self._lose(producer, error)
        except GroupFailed as error:
            self._fail(producer, ticket, error, late=False)
        except TimeoutError:
            message = f"The group took longer than rollout.timeoutSeconds ({self._deadline:g})."
            self._fail(producer, ticket, GroupFailed(message), late=True)
        else:
            group.stats.spans.claim(producer.name)
            self._scheduler.finish(producer.name, ticket, group)
            self._health.succeeded(producer.name)
            self._monitor.try_ended(failed=False)
        self._announce()

    def _fail(self, producer: ProducerHandle, ticket: Ticket, error: GroupFailed, late: bool) -> None:
        self._scheduler.finish(producer.name, ticket, error)
        self._monitor.try_ended(failed=True)
        if producer.name in self._producers and self._health.failed(producer.name, ticket.task.prompt, late):
            self._lose(producer, error)
        self._failures.add(f"row {ticket.task.prompt.row} of {ticket.task.prompt.source}", error)

    async def _load(self, producer: ProducerHandle, version: int, handles: Sequence[object]) -> None:
        failed_before, stats = self._failed_loads, Stats()
        self._loading.add(producer.name)
        try:
            async with asyncio.timeout(LOAD_SECONDS):
                with stats.phase("load"):
                    await producer.load(version, handles)
        except (WorkerLost, TimeoutError) as error:
            cause = str(error) or f"It took over {LOAD_SECONDS} s."
            # Loads that fail together, as when many nodes are taken away, count as one.
            self._failed_loads = max(self._failed_loads, failed_before + 1)
            if self._failed_loads >= FAILED_LOADS:
                self._break(RuntimeError(f"No producer can load version {version}. {cause}"))
            kind = ProducerCrashed if isinstance(error, ProducerCrashed) else WorkerLost
            self._lose(producer, kind(f"It did not load version {version}. {cause}"))
        else:
            self._failed_loads = 0
            stats.spans.claim(producer.name)
            self._stats.merge(stats)
            self._scheduler.loaded(producer.name)
            self._announce()
        finally:
            self._loading.discard(producer.name)

    async def _watch(self, producer: ProducerHandle) -> None:
        try:
            await producer.watch()
        except WorkerLost as error:
            self._lose(producer, error)

    def _lose(self, producer: ProducerHandle, error: Exception) -> None:
        if self._producers.pop(producer.name, None):
            if not self._scheduler.is_drained(producer.name):
                log.warning("Lost %s, whose prompts will be handed out again: %s", producer.name, error)
            if isinstance(error, ProducerCrashed) and self._health.crashed(producer.name):
                self._break(ProducerCrashed(f"Producers crashed {CRASHES} times in a row, and made no group. {error}"))
            self._health.forget(producer.name)
            producer.dismiss()
            self._scheduler.leave(producer.name, error)
            self._monitor.update(producers=len(self._producers))
            self._announce()
