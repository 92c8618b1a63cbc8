"""Episodes made of given arrays, and a step on them that needs no driver."""

import pickle

import numpy as np

from rljob.core.episode import ENGINE_LOGPROBS, LOSS_MASK, ROOT, VERSIONS, Episode, Node, StopReason
from rljob.driver.train_step import plan_step, train_step
from rljob.stats.summary import Stats
from rljob_api.roles import CONSUMER


def node_of(tokens, logprobs, versions, parent=ROOT):
    """A token is in the loss mask unless its version is -1."""
    versions = np.asarray(versions, np.int32)
    columns = {LOSS_MASK: versions >= 0, ENGINE_LOGPROBS: np.asarray(logprobs, np.float32), VERSIONS: versions}
    return Node(parent, np.asarray(tokens, np.int32), columns)


def episode_of(tokens, logprobs, versions, **fields):
    """An episode of one node."""
    return Episode([node_of(tokens, logprobs, versions)], StopReason.END, **fields)


def consumer_batches(groups, spec):
    """The first step's batch for each consumer rank, and the driver's stats."""
    stats = Stats()
    _, batches = plan_step(groups, spec, {}, 1, 1, None, stats)
    return batches[CONSUMER], stats


class OwnRank:
    def __init__(self, trainer):
        self._trainer = trainer

    def _own(self, batches):
        return pickle.loads(pickle.dumps(batches[self._trainer.dims.rank]))

    async def forward(self, batches):
        return self._trainer.dims.all_gather(self._trainer.forward(self._own(batches)))

    async def train(self, batches):
        self.stats = self._trainer.train(self._own(batches))
        return [self.stats]


async def train_here(trainer, groups, step, total_steps):
    """The driver's step, which every rank runs for itself. Only rank 0's stats include the driver's."""
    rank = OwnRank(trainer)
    stats = await train_step(groups, trainer.spec, {CONSUMER: rank}, None, step, total_steps)
    return rank.stats if trainer.dims.rank else stats
