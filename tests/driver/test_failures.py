"""Producers that crash or are taken away, and what the log says of failures and of long waits."""

import asyncio
import logging
import re
import time
from types import SimpleNamespace

import pytest

from rljob.cluster.actors import ConsumerActor
from rljob.cluster.trainers import RayTrainers
from rljob.driver.evaluation import Evaluation
from rljob.driver.failures import MAX_CAUSES, FailureLog
from rljob.driver.loop import evaluate, train
from rljob.driver.run_folder import RunFolder
from rljob.driver.status import Monitor
from rljob.errors import GroupFailed, ProducerCrashed, UserError, WorkerLost
from support.simulated_workers import Cluster, plan_of
from support.tiny import make_spec

pytestmark = pytest.mark.timeout(60)

CRASH = "vLLM's process died: RuntimeError: no kernel image"


@pytest.fixture
def said(caplog, monkeypatch):
    """The log, also after a command's test has given it a handler of its own."""
    monkeypatch.setattr(logging.getLogger("rljob"), "propagate", True)
    caplog.set_level(logging.INFO, "rljob")
    return caplog


async def run(folder, cluster, steps=6, retries=0):
    plan = plan_of(make_spec(training={"steps": steps}))
    await train(plan, RunFolder(str(folder)), cluster, Monitor("", "job"), asyncio.Event(), retries)


def number(producer):
    return int(producer.name.split()[1])


async def crash(task, producer):
    await asyncio.sleep(0.001)
    raise ProducerCrashed(CRASH)


@pytest.mark.parametrize("producers", [1, 4])
async def test_an_engine_that_keeps_crashing_ends_the_run_with_its_error(tmp_path, producers):
    cluster = Cluster(producers, score=crash)
    with pytest.raises(ProducerCrashed, match=f"3 times in a row.*{CRASH}"):
        await run(tmp_path, cluster, retries=5)
    assert len(cluster.started) <= 4 * producers


async def test_it_ends_an_evaluation_too():
    with pytest.raises(ProducerCrashed, match=CRASH):
        plan = plan_of(make_spec(), eval_rows=3)
        await evaluate(Evaluation(plan.spec, plan.data.eval, 0), plan, Cluster(score=crash), Monitor("", "job"))


async def test_what_was_trained_before_the_crashes_is_saved(tmp_path):
    async def score(task, producer):
        return await crash(task, producer) if producer.version >= 2 else (0, 1)

    with pytest.raises(ProducerCrashed):
        await run(tmp_path, Cluster(score=score), steps=20)
    assert list(tmp_path.glob("checkpoints/step-*/manifest.json"))


async def test_crashes_between_which_groups_are_made_do_not_add_up(tmp_path):
    async def score(task, producer):
        await asyncio.sleep(0.001 * len(producer.tasks))
        return await crash(task, producer) if producer.tasks.index(task) >= 3 else (0, 1)

    await run(tmp_path, cluster := Cluster(score=score), steps=10)
    assert len(cluster.started) > 4


async def test_one_bad_node_does_not_end_a_run_whose_other_producer_is_slow(tmp_path):
    async def score(task, producer):
        if 0 < number(producer) < 5:
            return await crash(task, producer)
        while len(cluster.started) <= 5:
            await asyncio.sleep(0.001)
        return (0, 1)

    cluster = Cluster(2, score=score)
    await run(tmp_path, cluster)


async def test_producers_that_are_taken_away_are_not_crashes(tmp_path):
    async def score(task, producer):
        if number(producer) < 10:
            raise WorkerLost(f"{producer.name} died, or its node did.")
        return (0, 1)

    await run(tmp_path, Cluster(score=score))


async def test_each_cause_of_failure_is_logged_once_and_counted(tmp_path, said):
    causes = ["the judge answered 500", "the judge answered 429", "KeyError: 'gold'", "it took over 60 s"]
    tries = []

    async def score(task, producer):
        tries.append(causes[len(tries) % 4])
        raise GroupFailed(tries[-1])

    with pytest.raises(UserError) as raised:
        await run(tmp_path, Cluster(score=score))
    for cause in causes:
        assert len(re.findall(f"failed: {cause}", said.text)) == 1
        assert f"{tries.count(cause)} x {cause}" in said.text
        assert f" x {cause}" in str(raised.value)


def test_a_flood_of_causes_is_bounded_and_hides_no_other_kind(said):
    failures, began = FailureLog(), time.monotonic()
    for request in range(2000):
        failures.add("row 0", GroupFailed(f"request {request} was refused"))
    failures.add("row 0", GroupFailed("the judge is out of memory"))
    for request in range(2000):
        failures.add("row 0", GroupFailed(f"{chr(0x4E00 + request)} is no score"))
    failures.sum_up()
    assert "1 x the judge is out of memory" in said.text and "1,990 x others like: request #" in said.text
    assert len(said.text.splitlines()) < 3 * MAX_CAUSES and time.monotonic() - began < 5


async def test_a_long_wait_says_what_it_is_for(tmp_path, said, monkeypatch):
    async def score(task, producer):
        await asyncio.sleep(0.3)
        return (0, 1)

    monkeypatch.setattr("rljob.driver.status.FIRST_SECONDS", 0.05)
    await run(tmp_path, Cluster(score=score), steps=1)
    assert 1 <= said.text.count("for the groups of step 1 (groups under way: 2, producers: 1)") <= 5


async def test_a_rank_that_blocks_is_named(said, monkeypatch):
    def actor(seconds):
        return SimpleNamespace(call=lambda *_: asyncio.sleep(seconds))

    monkeypatch.setattr("rljob.driver.status.FIRST_SECONDS", 0.05)
    group = RayTrainers(ConsumerActor, "consumer", SimpleNamespace(spec=make_spec()))
    group.actors = [actor(0), actor(0.2)]
    await group.train([[], []])
    assert "for consumer rank 1 to train a step" in said.text
