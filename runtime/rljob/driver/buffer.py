"""The buffer, which decides when a prompt may start and which groups make a step, and the ledger of prompts.

A group begun at version v is due by the step that trains version v + maxStaleness. The buffer keeps one invariant:
for every version d, the groups due by d fit in the steps up to d. So no group is ever dropped for its age. A step
that would break the invariant waits for the groups that are due.

With `whenStale: mask` a step waits only for enough groups. One that misses its step gives up its place, and when it
comes it goes first, with the tokens that are still within the bound. A ready group that loses its last such token by
that is made again.
"""

import heapq
import logging
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, zip_longest
from typing import Literal

import numpy as np

from rljob.core.episode import Group, Prompt, SamplingParams, Task
from rljob.core.recipe import recipe_of
from rljob.data.mixture import Mixture
from rljob.driver.failures import Causes
from rljob.errors import GroupFailed, UserError
from rljob_api.algorithm import Filter
from rljob_api.job import Spec

log = logging.getLogger(__name__)

Outcome = Literal["trained", "filtered", "failed", "stale"]
RowId = tuple[str, int]  # a source, and a row of it
TRIES = 3  # at one prompt, before it is given up


@dataclass(frozen=True)
class LedgerEntry:
    """What became of one prompt: a line of `ledger.jsonl`."""

    epoch: int
    source: str
    row: int
    outcome: Outcome
    retired: bool = False

    def fields(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if value is not False}


@dataclass(frozen=True)
class LedgerState:
    """The data loader's state in a checkpoint: every position before `cursor` is settled, except for `unsettled`."""

    cursor: int = 0
    unsettled: tuple[int, ...] = ()
    retired: frozenset[RowId] = frozenset()  # which are passed over from then on

    @property
    def settled(self) -> int:
        return self.cursor - len(self.unsettled)


class Ledger:
    """Hands out each prompt until it is settled. A prompt is known by its position in the rows, epoch after epoch."""

    def __init__(self, state: LedgerState, end: int | None, order: Mixture | None = None) -> None:
        """`end` is the first position that the run does not reach. `order` tells which to pass over."""
        self._end = end
        self._order = order
        self._retired = state.retired
        self._newly_retired: set[RowId] = set()  # since the last `freeze`, so that most steps copy nothing
        self._cursor = state.cursor
        self._unsettled = {position for position in state.unsettled if not self._skips(position)}
        self._returned = sorted(self._unsettled)  # a heap
        self._entries: list[LedgerEntry] = []
        self._advance_past_skipped()

    @property
    def available(self) -> float:
        """How many positions can still be handed out, at most. It is 0 exactly when none can."""
        return float("inf") if self._end is None else len(self._returned) + max(0, self._end - self._cursor)

    def hand_out(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        position = self._cursor
        self._unsettled.add(position)
        self._cursor += 1
        self._advance_past_skipped()
        return position

    def hand_back(self, position: int) -> None:
        heapq.heappush(self._returned, position)

    def settle(self, position: int, prompt: Prompt, outcome: Outcome, retire: bool = False) -> None:
        self._unsettled.remove(position)
        retire = retire and not self._is_retired((prompt.source, prompt.row))
        self._entries.append(LedgerEntry(prompt.epoch, prompt.source, prompt.row, outcome, retire))
        if retire:
            self._newly_retired.add((prompt.source, prompt.row))
            self._advance_past_skipped()

    def freeze(self) -> tuple[list[LedgerEntry], LedgerState]:
        """What was settled since the last call, and the state from which a resume goes on."""
        entries = self._entries
        self._entries = []
        if self._newly_retired:
            self._retired |= self._newly_retired
            self._newly_retired.clear()
        return entries, LedgerState(self._cursor, tuple(sorted(self._unsettled)), self._retired)

    def _is_retired(self, row: RowId) -> bool:
        return row in self._retired or row in self._newly_retired

    def _skips(self, position: int) -> bool:
        if not self._order:
            return False
        has_retired = bool(self._retired or self._newly_retired)
        return self._order.skips(position) or (has_retired and self._is_retired(self._order.row_at(position)))

    def _advance_past_skipped(self) -> None:
        retired = len(self._retired) + len(self._newly_retired)
        if retired and self._order and retired >= self._order.trainable and self._end != self._cursor:
            log.warning("algorithm.filter.retireAbove has retired every prompt, so the run ends early.")
            self._end = self._cursor
        while (self._end is None or self._cursor < self._end) and self._skips(self._cursor):
            self._cursor += 1


@dataclass(frozen=True, eq=False)
class Ticket:
    """One try at one prompt."""

    position: int
    task: Task
    version: int  # what its producer held at the start; no token is older


@dataclass(frozen=True)
class TrainingStep:
    """What one step trains on, and what the ledger settled for it."""

    number: int  # from 1; it trains version `number - 1`
    total: int  # with `epochs` it is an upper bound, which falls as groups are filtered
    groups: list[Group]
    filtered: list[Group]
    entries: list[LedgerEntry]
    ledger_state: LedgerState
    stale: list[Group] = field(default_factory=list)  # came with every token past the bound
    displaced: int = 0  # groups that lost their place to late ones, and are made again

    def outcomes(self) -> list[tuple[Group, Outcome]]:
        """Groups of each outcome in turn, so that the first few show all."""
        turns = zip_longest(self.groups, self.filtered, self.stale)
        outcomes: tuple[Outcome, ...] = ("trained", "filtered", "stale")
        return [(group, outcome) for turn in turns for group, outcome in zip(turn, outcomes, strict=True) if group]


def task_seed(*keys: int) -> int:
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


def training_task(spec: Spec, prompt: Prompt, seed: int) -> Task:
    rollout = spec.rollout
    sampling = SamplingParams(
        rollout.max_new_tokens,
        rollout.temperature,
        rollout.stop,
        top_p=rollout.top_p or 1.0,
        top_k=rollout.top_k or 0,
        keeps_masks=rollout.is_truncated,
        keeps_routing=rollout.replay_routing,
    )
    return Task(prompt, spec.rollout.samples_per_prompt, sampling, seed)


def passes(group: Group, rule: Filter | None) -> bool:
    """Whether `algorithm.filter` keeps a group."""
    if rule is None:
        return True
    scores = [e.reward if rule.reward is None else e.reward_parts.get(rule.reward) for e in group.episodes]
    applicable = [score for score in scores if score is not None]
    if not applicable:
        return True
    if rule.above is None and rule.below is None:
        return not math.isclose(min(applicable), max(applicable))  # sums of parts may differ by their rounding
    # A sum of equal scores can round to either side of a bound that they equal.
    mean = min(max(math.fsum(applicable) / len(applicable), min(applicable)), max(applicable))
    return (rule.above is None or mean > rule.above) and (rule.below is None or mean < rule.below)


def is_solved(group: Group, accuracy: float | None) -> bool:
    """Whether a group reaches that accuracy, among its episodes that were judged."""
    if accuracy is None:
        return False
    verdicts = [episode.is_correct for episode in group.episodes if episode.is_correct is not None]
    return bool(verdicts) and sum(verdicts) / len(verdicts) >= accuracy


class Buffer:
    """The rollout buffer, with admission control. It lives within a generation, and knows a version by its step."""

    def __init__(self, spec: Spec, prompt_at: Callable[[int], Prompt], ledger: Ledger, version: int) -> None:
        self.version = version  # the one that the next step trains
        self.ledger = ledger
        self._running: dict[int, int] = {}  # position: due version
        self._spec = spec
        self._prompt_at = prompt_at
        self._size = spec.training.prompts_per_step
        self._bound = spec.staleness_bound
        self._waits = spec.rollout.when_stale == "wait"
        self._filter = recipe_of(spec).filter
        self._retire_above = recipe_of(spec).retire_above
        self._ready: dict[int, tuple[int, Group]] = {}  # position: due version, group
        self._due: Counter[int] = Counter()  # running and ready groups, by due version
        self._filtered: list[Group] = []
        self._stale: list[Group] = []
        self._failures: Counter[int] = Counter()  # by position
        self._unusable: Counter[str] = Counter()  # outcomes since the last usable group
        self._last_error: Exception | None = None
        self._causes = Causes()  # of failed tries, since the last usable group

    @property
    def finished(self) -> bool:
        return self._steps_left <= 0 or (self._drained and not self._ready)

    @property
    def running(self) -> int:
        return len(self._running)

    def room(self, version: int) -> int:
        due = version + self._bound
        if due < self.version or self._steps_left <= 0:
            return 0
        # Without waiting, even the last step needs groups to spare.
        places = (self._steps_left if self._waits else self._steps_left + 1) * self._size
        room = min(self.ledger.available, places - sum(self._due[each] for each in self._next_versions(self.version)))
        return max(0, int(min(room, *self._slack(self._due, self.version)[due - self.version :])))

    def admit(self, version: int) -> Ticket:
        position = self.ledger.hand_out()
        seed = task_seed(self._spec.training.seed, position, self._failures[position])
        task = training_task(self._spec, self._prompt_at(position), seed)
        self._running[position] = version + self._bound
        self._due[version + self._bound] += 1
        return Ticket(position, task, version)

    def accept(self, ticket: Ticket, group: Group) -> None:
        oldest = min(group.versions)
        if oldest < ticket.version:
            raise RuntimeError(f"A producer that held version {ticket.version} sampled from version {oldest}.")
        self._release(ticket)
        del self._failures[ticket.position]
        if self._steps_left <= 0:  # a spare group, whose prompt a longer run would still need
            self.ledger.hand_back(ticket.position)
        elif self._is_past_bound(group):
            self.ledger.settle(ticket.position, ticket.task.prompt, "stale")
            self._stale.append(group)
        elif passes(group, self._filter):
            self._make_ready(ticket.position, group)
            self._unusable.clear()
            self._causes = Causes()
        else:
            self.ledger.settle(ticket.position, ticket.task.prompt, "filtered", is_solved(group, self._retire_above))
            self._filtered.append(group)
            self._unusable["filtered"] += 1

    def fail(self, ticket: Ticket, error: Exception) -> None:
        self._release(ticket)
        self._last_error = error
        self._causes.add(error)
        self._failures[ticket.position] += 1
        if self._failures[ticket.position] < TRIES or self._steps_left <= 0:
            self.ledger.hand_back(ticket.position)
            return
        del self._failures[ticket.position]
        self.ledger.settle(ticket.position, ticket.task.prompt, "failed")
        self._unusable["failed"] += 1

    def take_step(self) -> TrainingStep | None:
        """The next step, if it can be made now. Raises once it is clear that nothing usable will come."""
        self._check_starvation()
        chosen = self._choose()
        if not chosen:
            return None
        self._due -= Counter(self._ready[position][0] for position in chosen)
        self.version += 1
        groups = []
        for position in sorted(chosen):
            groups.append(self._ready.pop(position)[1])
            self.ledger.settle(position, groups[-1].prompt, "trained", is_solved(groups[-1], self._retire_above))
        displaced = self._move_on_overdue()
        filtered = self._filtered
        stale = self._stale
        self._filtered = []
        self._stale = []
        return TrainingStep(self.version, self.total_steps, groups, filtered, *self.ledger.freeze(), stale, displaced)

    def upcoming(self) -> list[Group]:
        """The groups that `take_step` would take now, unless a running group would displace one of them."""
        chosen = self._choose()
        running = [(due, position) for position, due in self._running.items() if due >= self.version]
        if not chosen or (running and min(running) < (self._ready[chosen[-1]][0], chosen[-1])):
            return []
        return [self._ready[position][1] for position in sorted(chosen)]

    @property
    def total_steps(self) -> int:
        if self._spec.training.steps is not None:
            return self._spec.training.steps
        return self.version + math.ceil((self.ledger.available + self._due.total()) / self._size)

    @property
    def _steps_left(self) -> float:
        return (self._spec.training.steps or math.inf) - self.version

    @property
    def _drained(self) -> bool:
        return not self.running and not self.ledger.available

    def _choose(self) -> list[int]:
        """The positions of the next step's groups, the most urgent first, or none if it cannot be made now."""
        if self.finished or (len(self._ready) < self._size and not self._drained):
            return []
        chosen = sorted(self._ready, key=lambda position: (self._ready[position][0], position))[: self._size]
        if not self._waits:
            return chosen
        left = self._due - Counter(self._ready[position][0] for position in chosen)
        return [] if left[self.version] or min(self._slack(left, self.version + 1)) < 0 else chosen

    def _slack(self, due: Counter[int], first: int) -> list[int]:
        """For each version from `first` on: the places in the steps up to it, less the groups due by then."""
        return list(accumulate(self._size - due[version] for version in self._next_versions(first)))

    def _next_versions(self, first: int) -> range:
        """Those at which a group that holds a place can be due."""
        return range(first, first + self._bound + 1)

    def _is_past_bound(self, group: Group) -> bool:
        """Whether the next step could train on none of its tokens."""
        return max(group.versions) + self._bound < self.version

    def _make_ready(self, position: int, group: Group) -> None:
        due = max(min(group.versions) + self._bound, self.version)
        self._ready[position] = (due, group)
        self._due[due] += 1

    def _move_on_overdue(self) -> int:
        """Makes the ready groups that have missed their step due at the next. Returns how many were handed back."""
        displaced = 0
        for position, (due, group) in list(self._ready.items()):
            if due >= self.version:
                continue
            del self._ready[position]
            self._due[due] -= 1
            if self._is_past_bound(group):
                self.ledger.hand_back(position)
                displaced += 1
            else:
                self._make_ready(position, group)
        return displaced

    def _release(self, ticket: Ticket) -> None:
        del self._running[ticket.position]
        self._due[ticket.version + self._bound] -= 1

    def _check_starvation(self) -> None:
        failed = self._unusable["failed"]
        filtered = self._unusable["filtered"]
        nothing_trained = self.finished and self.version == 0
        # One lost producer can take every running group with it, so that alone is not enough.
        if failed > max(16, self._size * (self._bound + 1)) or (nothing_trained and failed > filtered):
            kind = UserError if isinstance(self._last_error, GroupFailed) else RuntimeError
            causes = "; ".join(self._causes.lines(most=5))
            raise kind(f"{failed} prompts in a row failed {TRIES} times each. The causes: {causes}")
        if filtered >= max(200, 10 * self._size) or (nothing_trained and filtered):
            bounds = self._filter.model_dump(exclude_none=True, include={"above", "below"}) if self._filter else {}
            limits = " and ".join(f"{side} {bound:g}" for side, bound in bounds.items())
            why = f"their mean reward was not {limits}" if bounds else "the episodes of each had equal rewards"
            raise UserError(
                f"algorithm.filter dropped {filtered} groups in a row: {why}. "
                "Check the reward, use prompts of another difficulty, or widen the filter."
            )
