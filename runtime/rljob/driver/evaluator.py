"""Runs evaluations beside training, one at a time, and writes their results into their own step's line."""

import asyncio
import logging

from rljob.driver.context import Context
from rljob.driver.evaluation import Evaluation
from rljob.stats.catalogue import set_scores

log = logging.getLogger(__name__)

WIND_UP_SECONDS = 5


class Evaluator:
    def __init__(self, context: Context) -> None:
        self._context, self._sets = context, context.plan.data.eval
        self._rollouts, self._logs = context.rollouts, context.logs
        self._running: asyncio.Task[None] | None = None

    def is_due(self, step: int) -> bool:
        every = self._context.spec.evaluation.every_steps
        return bool(self._sets) and (step == 0 or bool(every and step % every == 0))

    def start_if_due(self, step: int) -> None:
        if self.is_due(step):
            if step == 0:  # which has no line otherwise
                self._logs.add_step(0, {}, [])
            self._start(step)

    async def wait(self) -> None:
        """Raises if the running evaluation can never end."""
        if self._running:
            await asyncio.wait([self._running])
        self._rollouts.check()

    async def finish(self, last_step: int) -> None:
        await self.wait()
        self._start(last_step)
        await self.wait()

    async def wind_up(self) -> None:
        """For a run that ends early: gives the running evaluation a moment, and then gives it up."""
        if self._running:
            await asyncio.wait([self._running], timeout=WIND_UP_SECONDS)
            self._running.cancel()

    def _start(self, step: int) -> None:
        """Does nothing if the step's line already has its results, or if there is nothing to evaluate on."""
        if not self._sets or any(key.startswith("eval/") for key in self._logs.metrics_of(step) or ()):
            return
        evaluation = Evaluation(self._context.spec, self._sets, step)
        self._rollouts.start_evaluation(evaluation)
        self._running = self._context.tasks.create_task(self._record(evaluation))

    async def _record(self, evaluation: Evaluation) -> None:
        with self._logs.timeline.span("evaluate"):
            await self._rollouts.wait_for_evaluation()
        self._logs.timeline.add(evaluation.stats.spans)
        if not evaluation.finished:
            return
        step, values = evaluation.version, evaluation.stats.flatten()
        await asyncio.to_thread(self._logs.amend, step, values)
        groups = [(evaluation.samples[position], "evaluated") for position in sorted(evaluation.samples)]
        await asyncio.to_thread(self._logs.add_episodes, f"eval-step-{step}", step, groups, None)
        self._context.monitor.evaluation_done(step, values)
        samples = self._context.spec.evaluation.samples_per_prompt
        for name, (score,) in set_scores([{"step": step, **values}], samples).items():
            if score.failed:
                cause = evaluation.last_error
                log.warning("Evaluation of step %d on %s: reward %s. The last cause: %s", step, name, score, cause)
            else:
                log.info("Evaluation of step %d on %s: reward %s", step, name, score)
