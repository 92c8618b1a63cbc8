"""Carries out the scheduler's orders on the producers, and tells it what happened."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence, Set
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from rljob.core.episode import Group
from rljob.driver.buffer import Buffer, LedgerEntry, LedgerState, Ticket, TrainingStep
from rljob.driver.failures import CRASHES, FailureLog, ProducerHealth
from rljob.driver.protocols import ProducerHandle
from rljob.driver.scheduler import Generate, Load, Scheduler, Work
from rljob.driver.status import Monitor, waiting_for
from rljob.errors import GroupFailed, ProducerCrashed, ProducerLeft, WeightsLost, WorkerLost
from rljob.stats.summary import Stats
from rljob.weights.store import Version, WeightStore

log = logging.getLogger(__name__)

LOAD_SECONDS = 1200
FAILED_LOADS = 5  # one after the other, end the attempt
COUNT_SECONDS = 60  # between two counts of failed tries


class Dispatcher:
    """Leads the producers for as long as they live, through any number of generations of trainers."""

    def __init__(self, monitor: Monitor, tasks: asyncio.TaskGroup, group_seconds: float, lockstep: bool) -> None:
        self.weights = WeightStore()
        self.news = asyncio.Event()  # wakes its waiters at each `notify`
        self._monitor = monitor
        self._tasks = tasks
        self._group_seconds = group_seconds
        self._scheduler = Scheduler(lockstep)
        self._producers: dict[str, ProducerHandle] = {}
        self._collecting: set[asyncio.Task[None]] = set()
        self._health = ProducerHealth()
        self._failures = FailureLog()
        self._failed_loads = 0
        self._error: Exception | None = None
        self._stats = Stats()
        self._idle_share = 0.0
        self._idle_since = time.monotonic()

    @property
    def producer_count(self) -> int:
        return len(self._producers)

    async def serve(self, arrivals: AsyncIterator[Sequence[ProducerHandle]]) -> None:
        """Takes on producers as they come up."""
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
                self.notify()
        except Exception as error:
            self._give_up(error)

    def check(self) -> None:
        """Raises what has made it impossible to go on. It is kept until now so that the caller can save first."""
        if self._error:
            raise self._error

    @contextmanager
    def rollouts(self, buffer: Buffer, evaluate_only: bool = False) -> Iterator["Rollouts"]:
        """Fills one generation's buffer. At the end its groups are abandoned, and the producers wait for the next."""
        self._scheduler.begin(None if evaluate_only else buffer, self.weights.version_at(buffer.version))
        self.notify()
        try:
            yield Rollouts(self, buffer)
        finally:
            self._scheduler.end()
            for task in self._collecting:
                task.cancel()

    def published(self, version: Version) -> None:
        self._scheduler.published(version)
        self.notify()

    def start_evaluation(self, evaluation: Work) -> None:
        self.weights.pinned = evaluation.version
        self._scheduler.evaluate(evaluation)
        self.notify()

    async def wait_for_evaluation(self) -> None:
        """Returns when the evaluation has ended, or if it never can, which `check` then tells."""
        with self.waiting_for("an evaluation"):
            while self._scheduler.evaluation and not self._error:
                await self.news.wait()
        self.weights.pinned = None

    def notify(self) -> None:
        """Wakes whoever waits for `news`, and has the scheduler look again."""
        self.news.set()
        self.news.clear()

    def take_stats(self) -> Stats:
        """The producers' idle time and weight loads since the last call."""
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
        self.notify()

    def waiting_for(self, work: str) -> AbstractContextManager[None]:
        """Logs now and then what the producers are doing, while the block waits for `work`."""

        def describe() -> str:
            if not self._producers:
                return f"{work}: no producer is up"
            groups = sum(self._scheduler.groups_out().values())
            loading = f", loading weights: {self._scheduler.loading}" if self._scheduler.loading else ""
            return f"{work} (groups under way: {groups}, producers: {len(self._producers)}{loading})"

        return waiting_for(describe)

    async def _count_failures(self) -> None:
        try:
            while True:
                await asyncio.sleep(COUNT_SECONDS)
                self._failures.sum_up()
        finally:
            self._failures.sum_up()

    def _give_up(self, error: Exception) -> None:
        self._error = self._error or error
        self.notify()

    async def _dispatch(self) -> None:
        while not self._error:
            for order in self._scheduler.orders():
                producer = self._producers[order.producer]
                match order:
                    case Load(held=held, version=version):
                        self._tasks.create_task(self._load(producer, version, self.weights.route(held, version)))
                    case Generate(tickets=tickets):
                        keys = producer.submit([ticket.task for ticket in tickets])
                        for ticket, key in zip(tickets, keys, strict=True):
                            task = self._tasks.create_task(self._collect(producer, ticket, key))
                            self._collecting.add(task)
                            task.add_done_callback(self._collecting.remove)
            self._count_idle_time()
            await self.news.wait()

    def _count_idle_time(self) -> None:
        """Adds up the average producer's idle time. The share that is idle changes only with news."""
        now = time.monotonic()
        self._stats.total("time/producer_idle", self._idle_share * (now - self._idle_since))
        self._idle_share = self._scheduler.idle_share
        self._idle_since = now

    async def _collect(self, producer: ProducerHandle, ticket: Ticket, key: int) -> None:
        try:
            async with asyncio.timeout(self._group_seconds):
                group = await producer.result(key)
        except WorkerLost as error:
            self._lose(producer, error)
        except GroupFailed as error:
            self._fail(producer, ticket, error, late=False)
        except TimeoutError:
            message = f"The group took longer than rollout.timeoutSeconds ({self._group_seconds:g})."
            self._fail(producer, ticket, GroupFailed(message), late=True)
        else:
            group.stats.spans.claim(producer.name)
            self._scheduler.finish(producer.name, ticket, group)
            self._health.succeeded(producer.name)
            self._monitor.try_ended(failed=False)
            for cause in group.failures:
                self._failures.add(f"an episode of row {group.prompt.row} of {group.prompt.source}", GroupFailed(cause))
        self.notify()

    def _fail(self, producer: ProducerHandle, ticket: Ticket, error: GroupFailed, late: bool) -> None:
        self._scheduler.finish(producer.name, ticket, error)
        self._monitor.try_ended(failed=True)
        if producer.name in self._producers and self._health.failed(producer.name, ticket.task.prompt, late):
            self._lose(producer, error)
        self._failures.add(f"row {ticket.task.prompt.row} of {ticket.task.prompt.source}", error)

    async def _load(self, producer: ProducerHandle, version: Version, handles: Sequence[object]) -> None:
        failed_before = self._failed_loads
        stats = Stats()
        try:
            async with asyncio.timeout(LOAD_SECONDS):
                try:
                    with stats.phase("load"):
                        await producer.load(version.step, handles)
                except WeightsLost:  # we may yet have to hear of the trainers' end
                    while self.weights.version_at(version.step) == version:
                        await self.news.wait()
                    self._scheduler.not_loaded(producer.name)
                    self.notify()
                    return
        except ProducerLeft as error:
            self._lose(producer, error)
        except (WorkerLost, TimeoutError) as error:
            cause = str(error) or f"It took over {LOAD_SECONDS} s."
            # Loads that fail together, as when many nodes are taken away, count as one.
            self._failed_loads = max(self._failed_loads, failed_before + 1)
            if self._failed_loads >= FAILED_LOADS:
                self._give_up(RuntimeError(f"No producer can load version {version.step}. {cause}"))
            kind = ProducerCrashed if isinstance(error, ProducerCrashed) else WorkerLost
            self._lose(producer, kind(f"It did not load version {version.step}. {cause}"))
        else:
            self._failed_loads = 0
            stats.spans.claim(producer.name)
            self._stats.merge(stats)
            self._scheduler.loaded(producer.name)
            self.notify()

    async def _watch(self, producer: ProducerHandle) -> None:
        try:
            await producer.watch()
        except WorkerLost as error:
            self._lose(producer, error)

    def _lose(self, producer: ProducerHandle, error: Exception) -> None:
        if not self._producers.pop(producer.name, None):
            return
        if isinstance(error, ProducerLeft):
            log.info("%s", error)
        elif not self._scheduler.is_drained(producer.name):
            log.warning("Lost %s, whose prompts will be handed out again: %s", producer.name, error)
        if isinstance(error, ProducerCrashed) and self._health.crashed(producer.name):
            self._give_up(ProducerCrashed(f"Producers crashed {CRASHES} times in a row, and made no group. {error}"))
        self._health.forget(producer.name)
        producer.dismiss()
        self._scheduler.leave(producer.name, error)
        self._monitor.update(producers=len(self._producers))
        self.notify()


@dataclass
class Rollouts:
    """The `StepSource` of reinforcement learning: the groups that producers put in a buffer."""

    dispatcher: Dispatcher
    buffer: Buffer

    @property
    def finished(self) -> bool:
        return self.buffer.finished

    async def next_step(self) -> TrainingStep | None:
        with self.dispatcher.waiting_for(f"the groups of step {self.buffer.version + 1}"):
            while True:
                self.dispatcher.check()  # first, because prompts that failed for this cause would be blamed on the job
                step = self.buffer.take_step()
                if step or self.finished:
                    self.dispatcher.notify()  # the buffer has room again
                    return step
                await self.dispatcher.news.wait()

    async def upcoming(self) -> Sequence[Group]:
        while not (groups := self.buffer.upcoming()):
            await self.dispatcher.news.wait()
        return groups

    def settle(self) -> tuple[list[LedgerEntry], LedgerState]:
        return self.buffer.ledger.freeze()
