"""Decides which producer loads which version and takes which prompts. It has no clock and does no I/O."""

import heapq
import math
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Protocol

from rljob.core.episode import Group
from rljob.driver.buffer import Ticket
from rljob.weights.store import BASE_MODEL, Version

MAX_EPISODES = 1024  # outstanding on one producer; more would only use up their deadline in its queue
FIRST_WAVE = 4  # producers that may fetch a version straight from the consumers
EVALUATING_SHARE = 1 / 4  # of the producers, while training goes on


class Work(Protocol):
    """Prompts to hand out: a buffer's or an evaluation's. Within one generation, it knows a version by its step."""

    version: int  # that is trained next, or evaluated

    @property
    def running(self) -> int:
        """The tickets that are out."""

    @property
    def finished(self) -> bool: ...

    def room(self, version: int) -> int:
        """How many more prompts may start on a producer that holds `version`."""

    def admit(self, version: int) -> Ticket: ...

    def accept(self, ticket: Ticket, group: Group) -> None: ...

    def fail(self, ticket: Ticket, error: Exception) -> None: ...


@dataclass(frozen=True)
class Load:
    """An order to go from the version `held` to `version`."""

    producer: str
    held: Version
    version: Version


@dataclass(frozen=True)
class Generate:
    """An order to make a group for each ticket."""

    producer: str
    tickets: list[Ticket]


@dataclass
class _ProducerState:
    """What the scheduler knows of one producer."""

    name: str
    version: Version = BASE_MODEL
    loading: Version | None = None
    pinned: bool = False  # to the version under evaluation
    tickets: dict[Ticket, Work] = field(default_factory=dict)
    episodes: int = 0  # in those tickets


class Scheduler:
    """Is told of every event, and answers with orders. Outside `begin` and `end` it only evaluates the base model.

    In lockstep, work is handed out in rounds, each only when all is quiet. What an engine batches together then does
    not depend on timing, which makes a run repeatable.
    """

    def __init__(self, lockstep: bool = False) -> None:
        self.buffer: Work | None = None
        self.evaluation: Work | None = None
        self._lockstep = lockstep
        self._first = BASE_MODEL  # no work goes to older weights, nor to those of an earlier generation
        self._evaluated = BASE_MODEL
        self._published: Version | None = None
        self._producers: dict[str, _ProducerState] = {}
        self._resting: set[str] = set()  # those that have failed since anyone's last success
        self._draining: Set[str] = set()

    def begin(self, buffer: Work | None, first: Version) -> None:
        """Starts on a generation of trainers, whose weights begin at `first`. With no buffer, it only evaluates."""
        self.buffer = buffer
        self._first = first

    def end(self) -> None:
        """Forgets the generation's work and versions. The producers stay, with the weights that they hold."""
        self.buffer = None
        self._published = None
        self._end_evaluation()
        for producer in self._producers.values():
            producer.tickets.clear()
            producer.episodes = 0

    @property
    def idle_share(self) -> float:
        """The share of the producers that have no group to make."""
        return len([p for p in self._producers.values() if not p.tickets]) / max(1, len(self._producers))

    @property
    def loading(self) -> int:
        return len([p for p in self._producers.values() if p.loading])

    def groups_out(self) -> dict[str, int]:
        return {name: len(producer.tickets) for name, producer in self._producers.items()}

    def is_drained(self, name: str) -> bool:
        return name in self._draining and not self._producers[name].tickets

    def join(self, name: str) -> None:
        self._producers[name] = _ProducerState(name)

    def leave(self, name: str, error: Exception) -> None:
        for ticket in list(self._producers[name].tickets):
            self.finish(name, ticket, error)
        del self._producers[name]
        self._resting.discard(name)

    def drain(self, names: Set[str]) -> None:
        """These producers, and only these, finish what they hold and are given no more, unless no other is left."""
        self._draining = names

    def published(self, version: Version) -> None:
        self._published = version

    def loaded(self, name: str) -> None:
        producer = self._producers.get(name)
        if producer and producer.loading:
            producer.version = producer.loading
            producer.loading = None

    def not_loaded(self, name: str) -> None:
        """Its load has ended with the generation. It stays at a version for which there is no more work."""
        if producer := self._producers.get(name):
            producer.loading = None

    def evaluate(self, evaluation: Work) -> None:
        """Starts an evaluation. One runs at a time."""
        self.evaluation = evaluation
        self._evaluated = Version(self._first.generation, evaluation.version)

    def finish(self, name: str, ticket: Ticket, result: Group | Exception) -> None:
        """Takes a ticket's first result and ignores any other."""
        producer = self._producers.get(name)
        if producer is None or ticket not in producer.tickets:
            return
        work = producer.tickets.pop(ticket)
        producer.episodes -= ticket.task.samples
        if isinstance(result, Exception):
            self._resting.add(name)
            work.fail(ticket, result)
        else:
            self._resting.clear()
            work.accept(ticket, result)
        if work is self.evaluation and work.finished:
            self._end_evaluation()

    def orders(self) -> list[Generate | Load]:
        """What to start now. The orders count as given."""
        everyone = list(self._producers.values())
        producers = [producer for producer in everyone if producer.name not in self._draining] or everyone
        if self.evaluation:
            self._pin(producers)
        return [*self._generate_orders(producers), *self._load_orders(producers)]

    def _end_evaluation(self) -> None:
        self.evaluation = None
        for producer in self._producers.values():
            producer.pinned = False

    def _pin(self, producers: list[_ProducerState]) -> None:
        """Holds enough producers at the version under evaluation."""
        everyone = self._lockstep or self.buffer is None or self.buffer.finished
        wanted = len(producers) if everyone else math.ceil(len(producers) * EVALUATING_SHARE)
        pinned = sum(producer.pinned for producer in producers)
        free = sorted((p for p in producers if not p.pinned), key=lambda producer: producer.episodes)
        behind = [p for p in free if (p.loading or p.version) <= self._evaluated]
        chosen = behind[: max(0, wanted - pinned)]
        if not behind and not pinned:  # every evaluating producer was lost, so one has to go back
            chosen = free[:1]
        for producer in chosen:
            producer.pinned = True

    def _wanted_version(self, producer: _ProducerState) -> Version | None:
        return self._evaluated if producer.pinned else self._published

    def _generate_orders(self, producers: list[_ProducerState]) -> list[Generate]:
        if self._lockstep and any(
            p.tickets or p.loading or self._wanted_version(p) not in (None, p.version) for p in producers
        ):
            return []
        pinned = [producer for producer in producers if producer.pinned]
        orders = []
        if self.buffer:
            candidates = producers
            if pinned and not self._lockstep:
                candidates = [producer for producer in producers if not producer.pinned] or pinned
            orders += self._assign(self.buffer, candidates, self._published or self._first)
        if self.evaluation and not (self._lockstep and orders):
            orders += self._assign(self.evaluation, pinned, self._evaluated)
        return orders

    def _assign(self, work: Work, producers: list[_ProducerState], newest: Version) -> list[Generate]:
        """Gives each prompt to the producer with the least to do, and leaves their share to those still loading."""
        room = work.room(newest.step)
        if not producers or not room:
            return []
        # A producer that fails quickly always has the least to do, and would use up every try of a prompt.
        producers = [producer for producer in producers if producer.name not in self._resting] or producers
        fair = math.ceil((work.running + room) / len(producers))
        # Orders follow every single event, so whatever is done here for each producer must be cheap.
        versions = {producer.version for producer in producers}
        fresh = {version for version in versions if version >= self._first and work.room(version.step)}
        queue = [(p.episodes, i, p) for i, p in enumerate(producers) if p.version in fresh and self._can_start(p)]
        heapq.heapify(queue)
        given: dict[str, list[Ticket]] = {}
        held: dict[str, int] = {}
        while queue:
            episodes, index, producer = heapq.heappop(queue)
            if producer.name not in held:
                held[producer.name] = sum(owner is work for owner in producer.tickets.values())
            if episodes >= MAX_EPISODES or held[producer.name] >= fair or not work.room(producer.version.step):
                continue
            ticket = work.admit(producer.version.step)
            producer.tickets[ticket] = work
            producer.episodes += ticket.task.samples
            held[producer.name] += 1
            given.setdefault(producer.name, []).append(ticket)
            heapq.heappush(queue, (producer.episodes, index, producer))
        return [Generate(name, tickets) for name, tickets in given.items()]

    def _can_start(self, producer: _ProducerState) -> bool:
        going_back = producer.pinned and producer.version > self._evaluated
        return not producer.loading and not going_back

    def _load_orders(self, producers: list[_ProducerState]) -> list[Load]:
        if self._published is None:
            return []
        others = [p for p in producers if p.pinned or p.version != self._published]
        if not others:
            return []
        # Every node that has a version passes it on, so each wave can be as large as all before it.
        holders = len([p for p in producers if p.version == self._published])
        room = max(FIRST_WAVE, holders) - len([p for p in producers if p.loading])
        loads: list[Load] = []
        for producer in sorted((p for p in others if not p.loading), key=lambda p: (not p.pinned, p.version)):
            if len(loads) >= room:
                break
            version = self._wanted_version(producer)
            if version is None or version == producer.version or version > self._published:
                continue
            # Older weights would make running groups older than their tickets say.
            if version > producer.version or not producer.tickets:
                producer.loading = version
                loads.append(Load(producer.name, producer.version, version))
        return loads
