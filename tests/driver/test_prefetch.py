"""The next step is sent while this one trains, and new ranks replace those that ran out of memory."""

import asyncio

import pytest

from rljob.core.batching import HeldBatch
from rljob.errors import RanksOutOfStep
from support import simulated_workers
from support.simulated_runs import assert_reads_as_one_run, job, lines, run
from support.simulated_workers import Cluster, Producer

pytestmark = pytest.mark.timeout(60)


class Recording(simulated_workers.Consumers):
    """Keeps batches as a trainer does, and notes in the cluster what each step was trained on."""

    async def hold(self, batches):
        await asyncio.sleep(0.002)
        self.cluster.held[batches[0].step] = batches[0]

    async def train(self, batches):
        (sent,) = batches
        is_held = isinstance(sent, HeldBatch)
        batch = self.cluster.held.pop(sent.step) if is_held else sent
        self.cluster.trained.append((is_held, batch))
        return await super().train(batches)


class Numbered(Producer):
    """Its groups' prompts are their rows' numbers, from all epochs."""

    async def result(self, key):
        group = await super().result(key)
        group.prompt_tokens = group.prompt_tokens * 0 + group.prompt.epoch * 10 + group.prompt.row
        return group


def recording(**behaviour):
    async def slowly(step, consumers):
        await asyncio.sleep(0.03)

    return Cluster(**{"kinds": (Numbered, Recording), "held": {}, "trained": [], "on_step": slowly} | behaviour)


def assert_trained_what_the_ledger_says(cluster, folder):
    ledger = [line["epoch"] * 10 + line["row"] for line in lines(folder, "ledger.jsonl")]
    packs = [batch.minibatches[0].trainable for _, batch in cluster.trained]
    assert [row for each in packs for row in sorted(tree.prompt[0] for trees in each for tree in trees)] == ledger


@pytest.mark.parametrize(("staleness", "prefetch", "is_used"), [(2, True, True), (2, False, False), (0, True, False)])
async def test_a_step_is_sent_ahead_where_its_groups_are_there(tmp_path, staleness, prefetch, is_used):
    cluster = recording()
    await run(job(rollout={"maxStaleness": staleness}, training={"prefetch": prefetch}), tmp_path, cluster)
    assert any(is_held for is_held, _ in cluster.trained) == is_used
    assert_reads_as_one_run(tmp_path, 6)
    assert_trained_what_the_ledger_says(cluster, tmp_path)


async def test_a_step_with_other_groups_than_were_foreseen_is_sent_again(tmp_path, monkeypatch):
    from rljob.driver.buffer import Buffer

    monkeypatch.setattr(Buffer, "upcoming", lambda self: [group for _, group in self._ready.values()][::-1][:2])
    cluster = recording()
    await run(job(rollout={"maxStaleness": 2}), tmp_path, cluster)
    assert cluster.held
    assert_trained_what_the_ledger_says(cluster, tmp_path)


async def test_ranks_that_are_out_of_step_are_replaced_by_ones_with_less_room(tmp_path, caplog):
    async def run_out(step, consumers):
        await asyncio.sleep(0.02)
        room = consumers.cluster.trained[-1][1].room or 400
        if step == 4 and room > 100:
            raise RanksOutOfStep("Rank 0 ran out of memory.", {"consumer": room / 2})

    cluster = recording(on_step=run_out)
    await run(job(rollout={"maxStaleness": 1}, checkpoint={"everySteps": 2}), tmp_path, cluster, retries=0)
    assert [batch.room for _, batch in cluster.trained if batch.step >= 4] == [None, 200, 100, 100, 100]
    assert caplog.text.count("ran out of memory") == 2
    assert_reads_as_one_run(tmp_path, 6)
