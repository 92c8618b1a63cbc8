"""Evaluations on the held-out sets, which producers run beside training."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rljob.core.episode import Group, Prompt, SamplingParams, Task
from rljob.driver.buffer import TRIES, Ticket, task_seed
from rljob.driver.dispatcher import Dispatcher
from rljob.driver.eval_results import SetResults
from rljob.driver.metrics import Logs
from rljob.driver.status import Monitor
from rljob.stats.catalogue import set_scores
from rljob_api.job import Spec

log = logging.getLogger(__name__)

WIND_UP_SECONDS = 5


class Evaluation:
    """One evaluation, as `Work` for the scheduler: every prompt of every set, on one exact version."""

    def __init__(self, spec: Spec, sets: Mapping[str, Sequence[Prompt]], version: int, kept_episodes: int = 0) -> None:
        """It keeps each set's first groups, until those have `kept_episodes` episodes."""
        self.version = version
        self._settings = {name: spec.evaluation_of(name) for name in sets}
        self.results = {name: SetResults(name, settings.group_by) for name, settings in self._settings.items()}
        self.last_error: Exception | None = None
        self._kept_episodes = kept_episodes
        self._kept: dict[int, Group] = {}  # by position
        self._spec = spec
        self._sets = sets
        self._rows = [(name, index) for name, prompts in sets.items() for index in range(len(prompts))]
        self._waiting = deque(range(len(self._rows)))
        self.running = 0
        self._failures: Counter[int] = Counter()

    @property
    def finished(self) -> bool:
        return not self._waiting and not self.running

    def values(self) -> dict[str, float]:
        """Its keys for `metrics.jsonl`."""
        return {key: value for results in self.results.values() for key, value in results.values().items()}

    def kept_groups(self) -> list[Group]:
        return [self._kept[position] for position in sorted(self._kept)]

    def room(self, version: int) -> int:
        return len(self._waiting) if version == self.version else 0

    def admit(self, version: int) -> Ticket:
        position = self._waiting.popleft()
        self.running += 1
        name, index = self._rows[position]
        settings = self._settings[name]
        rollout = self._spec.rollout
        seed = task_seed(self._spec.training.seed, position, self._failures[position], 1)
        sampling = SamplingParams(
            settings.max_new_tokens or rollout.max_new_tokens,
            settings.temperature,
            rollout.stop,
            top_p=settings.top_p or 1.0,
            top_k=settings.top_k or 0,
        )
        task = Task(self._sets[name][index], settings.samples_per_prompt, sampling, seed, settings.max_episode_tokens)
        return Ticket(position, task, version)

    def accept(self, ticket: Ticket, group: Group) -> None:
        if group.versions != {self.version}:
            raise RuntimeError(f"The evaluation of version {self.version} was given tokens of another.")
        self.running -= 1
        name, index = self._rows[ticket.position]
        self.results[name].add(ticket.task.prompt, group)
        if index * len(group.episodes) < self._kept_episodes:
            self._kept[ticket.position] = group

    def fail(self, ticket: Ticket, error: Exception) -> None:
        self.running -= 1
        self.last_error = error
        self._failures[ticket.position] += 1
        if self._failures[ticket.position] < TRIES:
            self._waiting.append(ticket.position)
        else:
            self.results[self._rows[ticket.position][0]].add_failure(ticket.task.prompt)


@dataclass
class Evaluator:
    """Runs evaluations beside training, one at a time, and writes their results into their own step's line."""

    spec: Spec
    sets: Mapping[str, Sequence[Prompt]]
    evaluated: set[int]  # steps, beginning with those whose results the checkpoint has
    dispatcher: Dispatcher
    logs: Logs
    monitor: Monitor
    tasks: asyncio.TaskGroup
    _running: asyncio.Task[None] | None = None

    def is_due(self, step: int) -> bool:
        every = self.spec.evaluation.every_steps
        is_wanted = self.spec.evaluation.before_training if step == 0 else bool(every and step % every == 0)
        return bool(self.sets) and is_wanted

    def start_if_due(self, step: int) -> None:
        if self.is_due(step):
            if step == 0:  # which has no line otherwise
                self.logs.add_step(0, {}, [])
            self._start(step)

    async def wait(self) -> None:
        """Waits for the running evaluation, and raises if it can never end."""
        if self._running:
            await asyncio.wait([self._running])
        self.dispatcher.check()

    async def finish(self, last_step: int) -> None:
        """Evaluates the last step, unless that is done already."""
        await self.wait()
        self._start(last_step)
        await self.wait()

    async def wind_up(self) -> None:
        """For a run that ends early: gives the running evaluation a moment, and then gives it up."""
        if self._running:
            await asyncio.wait([self._running], timeout=WIND_UP_SECONDS)
            self._running.cancel()

    def _start(self, step: int) -> None:
        if not self.sets or step in self.evaluated:
            return
        self.evaluated.add(step)
        evaluation = Evaluation(self.spec, self.sets, step, self.spec.tracking.episodes.limit)
        self.dispatcher.start_evaluation(evaluation)
        self._running = self.tasks.create_task(self._record(evaluation))

    async def _record(self, evaluation: Evaluation) -> None:
        with self.logs.timeline.span("evaluate"):
            await self.dispatcher.wait_for_evaluation()
        for results in evaluation.results.values():
            self.logs.timeline.merge(results.stats.spans)
        if not evaluation.finished:
            return
        step = evaluation.version
        values = evaluation.values()
        await asyncio.to_thread(self.logs.amend, step, values)
        groups = [(group, "evaluated") for group in evaluation.kept_groups()]
        await asyncio.to_thread(self.logs.add_episodes, f"eval-step-{step}", step, groups, None)
        self.monitor.evaluation_done(step, values)
        samples = self.spec.evaluation.samples_per_prompt
        for name, (score,) in set_scores([{"step": step, **values}], samples).items():
            if score.failed:
                cause = evaluation.last_error
                log.warning("Evaluation of step %d on %s: reward %s. The last cause: %s", step, name, score, cause)
            else:
                log.info("Evaluation of step %d on %s: reward %s", step, name, score)
