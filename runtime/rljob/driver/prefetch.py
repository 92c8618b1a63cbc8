"""Prefetching: packs the next step and sends it to the ranks while this one trains.

It only looks at the buffer, and takes nothing from it. So a step has the groups that it would have had without, and the
ledger and the checkpoints know nothing of it. Should those be other groups than were foreseen, they are packed anew.
"""

import asyncio
import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress

from rljob.core.episode import Group
from rljob.driver.buffer import TrainingStep
from rljob.driver.protocols import Consumers, StepSource
from rljob.driver.train_step import PackedStep, pack_step
from rljob.errors import UserError
from rljob_api.job import Spec


class Prefetcher:
    """Gives the loop each step packed: ahead of time where its groups were there, and otherwise on demand."""

    def __init__(
        self,
        spec: Spec,
        run_url: str,
        rooms: Mapping[str, float],
        source: StepSource,
        consumers: Consumers,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._spec = spec
        self._run_url = run_url
        self._rooms = rooms
        self._source = source
        self._consumers = consumers
        self._tasks = tasks
        self._task: asyncio.Task[PackedStep | None] | None = None
        self._foreseen: Sequence[Group] = ()  # the task's groups, once it has them

    async def packed(self, step: TrainingStep) -> PackedStep:
        """This step, packed. The next one is then prefetched."""
        packed = await self._prefetched(step) or await self._pack(step.groups, step.number, step.total)
        if self._spec.training.prefetch and self._spec.staleness_bound:  # or the next groups wait for this step
            self._task = self._tasks.create_task(self._prefetch(step.number + 1, step.total))
        return packed

    async def _prefetched(self, step: TrainingStep) -> PackedStep | None:
        task, self._task = self._task, None
        foreseen, self._foreseen = self._foreseen, ()
        if not task:
            return None
        if not foreseen:
            task.cancel()
            return None
        packed = await task  # even for other groups, whose batches must not reach a rank after the right ones
        is_right = len(foreseen) == len(step.groups) and all(map(operator.is_, foreseen, step.groups))
        return packed if is_right else None

    async def _prefetch(self, number: int, total: int) -> PackedStep | None:
        groups = self._foreseen = await self._source.upcoming()
        if any(group.images for group in groups):  # the ranks that would encode them are training
            return None
        with suppress(UserError):  # from the user's advantage function. Its own step will raise it again
            packed = await self._pack(groups, number, total)
            trainers = self._consumers.trainers
            await asyncio.gather(*(trainers[role].hold(batches) for role, batches in packed.batches.items()))
            packed.is_held = True
            return packed
        return None

    async def _pack(self, groups: Sequence[Group], number: int, total: int) -> PackedStep:
        oldest = self._spec.oldest_version(number)
        encoders = self._consumers.encoders
        return await pack_step(groups, self._spec, encoders, number, total, self._run_url, self._rooms, oldest)
