"""What the parts of one attempt's loop share."""

import asyncio
from dataclasses import dataclass, field

from rljob.driver.buffer import Buffer
from rljob.driver.dispatcher import Dispatcher
from rljob.driver.logs import Logs
from rljob.driver.preflight import Plan
from rljob.driver.protocols import Consumers
from rljob.driver.run_folder import RunFolder
from rljob.driver.status import Monitor
from rljob.stats.summary import Stats
from rljob_api.job import Spec


@dataclass(frozen=True)
class Context:
    plan: Plan
    run: RunFolder
    logs: Logs
    monitor: Monitor
    buffer: Buffer
    rollouts: Dispatcher
    consumers: Consumers
    tasks: asyncio.TaskGroup  # for background work, which ends with the attempt
    stats: Stats = field(default_factory=Stats)  # of the step to come

    @property
    def spec(self) -> Spec:
        return self.plan.spec
