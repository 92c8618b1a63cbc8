"""Trainers live inside the producers' lifetime, and can be built again from a checkpoint."""

import asyncio
import itertools
import random
from collections import defaultdict

import pytest

from rljob.driver.attempts import UNCOUNTED_CRASHES
from rljob.driver.loop import train
from rljob.driver.run_folder import RunFolder
from rljob.driver.status import Monitor
from rljob.errors import ProducerLeft, TrainerLost, WeightsLost, WorkerFailed, WorkerLost
from rljob.weights.format import WeightShard
from rljob.weights.store import WeightStore
from support import simulated_workers
from support.simulated_runs import assert_reads_as_one_run, at_step, job, kill, lines, run

pytestmark = pytest.mark.timeout(60)


class Consumers(simulated_workers.Consumers):
    """Its weights have a number for each step, which differs when a step is trained again, as real weights would."""

    async def start(self, shards):
        await super().start(shards)
        self.weights = self.cluster.saved[len(self.steps)] if shards else ()
        return []

    async def train(self, batches):
        results = await super().train(batches)
        self.weights += (next(self.cluster.numbers),)
        return results

    async def save(self, url):
        self.cluster.saved[len(self.steps)] = self.weights
        return await super().save(url)

    async def publish(self, version):
        """A chunk is the weights that it applies to, if it is a delta, and the weights that it makes."""
        base = self.weights[:-1] if self.has_published else None
        self.has_published = True
        return asyncio.sleep(0, [WeightShard([(base, self.weights)], 1, is_snapshot=base is None)])


class Producer(simulated_workers.Producer):
    weights = ()

    async def load(self, version, handles):
        await asyncio.sleep(0.003)
        for base, weights in handles:
            assert base in (None, self.weights), "a delta on other weights"
            self.weights = weights
        self.version = version


@pytest.mark.parametrize(("saves_every", "resumes_at"), [(3, 3), (100, 0)])
@pytest.mark.parametrize("staleness", [0, 2])
async def test_the_same_producers_serve_trainers_that_went_back_to_a_checkpoint(
    tmp_path, monkeypatch, staleness, saves_every, resumes_at
):
    named, sampled_from, add = defaultdict(set), defaultdict(set), WeightStore.add

    def add_and_note(store, step, shards):
        version = add(store, step, shards)
        named[version].add(shards[0].handles[0][1])
        return version

    async def score(task, producer):
        sampled_from[bool(monitor.progress.recovery)].add(producer.weights)
        await asyncio.sleep(0.002)
        return (0, 1)

    async def on_step(step, consumers):
        if step == 6 and not monitor.progress.recovery:
            while max(producer.version for producer in cluster.started) < 5:
                await asyncio.sleep(0.005)
            while resumes_at and not monitor.progress.last_checkpoint:
                await asyncio.sleep(0.005)
            kill(consumers)
            await asyncio.sleep(60)

    monkeypatch.setattr(WeightStore, "add", add_and_note)
    sections = {"checkpoint": {"everySteps": saves_every}, "evaluation": {"everySteps": 4}}
    plan = job(8, eval_rows=3, rollout={"maxStaleness": staleness}, **sections)
    behaviour = {"score": score, "on_step": on_step, "kinds": (Producer, Consumers)}
    cluster = simulated_workers.Cluster(3, numbers=itertools.count(), saved={}, **behaviour)
    monitor = Monitor("", "job")
    await train(plan, RunFolder(str(tmp_path)), cluster, monitor, asyncio.Event(), retries=1)

    recovery = monitor.progress.recovery
    assert (recovery.number, recovery.from_step, recovery.to_step, recovery.finished) == (1, 5, resumes_at, True)
    assert len(cluster.started) == 3 and not any(producer.dead.is_set() for producer in cluster.started)
    assert sorted(named) == [*((0, step) for step in range(6)), *((1, step) for step in range(resumes_at, 9))]
    assert all(len(each) == 1 for each in named.values()) and named[0, 5] != named[1, 5]
    assert sampled_from[True] <= set().union(*(each for version, each in named.items() if version.generation == 1))
    assert_reads_as_one_run(tmp_path, 8)
    assert [line["step"] for line in lines(tmp_path, "metrics.jsonl") if "eval/test/reward/avg" in line] == [0, 4, 8]
    assert max(line.get("staleness/max", 0) for line in lines(tmp_path, "metrics.jsonl")) <= staleness


class Unlucky(Consumers):
    """May be lost in any call, and then takes its chunks with it."""

    def __init__(self, cluster):
        super().__init__(cluster)
        cluster.generations.append(self)

    async def risk(self):
        cluster = self.cluster
        await asyncio.sleep(cluster.dice.uniform(0, 0.002))
        if cluster.losses < 8 and cluster.dice.random() < 0.12 and not self.dead.is_set():
            cluster.losses += 1
            self.is_gone = True
            await asyncio.sleep(cluster.dice.uniform(0, 0.005))  # until the driver hears of it
            kill(self)
        if self.is_gone:
            await asyncio.sleep(60)

    is_gone = False

    async def later(self, result):
        value = await result
        await self.risk()
        return value

    async def start(self, shards):
        await self.risk()
        return await super().start(shards)

    async def train(self, batches):
        await self.risk()
        return await super().train(batches)

    async def save(self, url):
        await self.risk()
        return self.later(await super().save(url))

    async def publish(self, version):
        await self.risk()
        (shard,) = await (await super().publish(version))
        self.cluster.published[id(self)].add(self.weights)
        return self.later(asyncio.sleep(0, [WeightShard([(self, *shard.handles)], 1, shard.is_snapshot)]))

    async def export(self, url, adapter_url):
        await self.risk()
        await super().export(url, adapter_url)


class Fetching(Producer):
    async def load(self, version, handles):
        await asyncio.sleep(self.cluster.dice.uniform(0, 0.01))
        if handles[0][0].is_gone:
            raise WeightsLost
        await super().load(version, [chunk for _, chunk in handles])


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(n, marks=pytest.mark.nightly) for n in range(6, 60))])
async def test_losses_at_any_moment_leave_one_run_and_cost_no_producer(tmp_path, seed):
    async def score(task, producer):
        ours = cluster.published[id(cluster.generations[-1])] | ({()} if len(cluster.generations) == 1 else set())
        assert producer.weights in ours, "a group from weights that were rolled back"
        seen.append(monitor.progress)
        await asyncio.sleep(dice.uniform(0, 0.002))
        return (0, 1)

    dice = random.Random(seed)
    seen = []
    state = {"numbers": itertools.count(), "saved": {}, "generations": [], "published": defaultdict(set)}
    cluster = simulated_workers.Cluster(3, kinds=(Fetching, Unlucky), score=score, dice=dice, losses=0, **state)
    sections = {
        "rollout": {"maxStaleness": seed % 3},
        "checkpoint": {"everySteps": dice.choice([1, 3]), "keep": 1},
        "evaluation": {"everySteps": 4},
        "tracking": {"episodes": {"everySteps": 1}},
    }
    monitor = Monitor("", "job")
    await train(job(8, eval_rows=2, **sections), RunFolder(str(tmp_path)), cluster, monitor, asyncio.Event(), None)

    assert_reads_as_one_run(tmp_path, 8)
    assert len(cluster.started) == 3
    assert {line["outcome"] for line in lines(tmp_path, "ledger.jsonl")} == {"trained"}
    metrics = lines(tmp_path, "metrics.jsonl")
    assert [line["step"] for line in metrics] == list(range(9)) and "eval/test/reward/avg" in metrics[-1]
    progress = monitor.progress
    assert (progress.recovery.number if progress.recovery else 0) == len(cluster.generations) - 1
    kept = sum(line["time/step"] for line in metrics[1:])
    assert (progress.step_seconds, progress.saved_step_seconds) == pytest.approx((kept, kept))
    saved = [each.saved_step_seconds for each in seen]
    assert saved == sorted(saved)


async def test_the_status_and_the_folder_go_back_before_the_new_trainers_have_loaded(tmp_path):
    class Watched(simulated_workers.Consumers):
        async def start(self, shards):
            if shards:
                seen.extend([monitor.progress, lines(tmp_path, "metrics.jsonl"), list(tmp_path.glob("episodes/*"))])
            return await super().start(shards)

    seen = []
    cluster = at_step(6, kill, after=tmp_path / "checkpoints/step-3/manifest.json")
    cluster.kinds = simulated_workers.Producer, Watched
    plan = job(checkpoint={"everySteps": 3}, tracking={"episodes": {"everySteps": 1}})
    monitor = Monitor("", "job")
    await train(plan, RunFolder(str(tmp_path)), cluster, monitor, asyncio.Event(), None)
    progress, metrics, episodes = seen
    assert (progress.step, progress.producers, len(metrics), len(episodes)) == (3, 1, 3, 3)
    assert progress.step_seconds == pytest.approx(sum(line["time/step"] for line in metrics))
    recovery = progress.recovery
    assert (recovery.cause, recovery.pod, recovery.from_step, recovery.finished) == ("Crashed", "pod-c", 5, False)


async def test_a_drain_loses_no_step_and_is_no_failure(tmp_path):
    async def on_step(step, consumers):
        trained.append(step)
        consumers.draining.set()
        await asyncio.sleep(0.005)

    trained = []
    monitor = await run(job(4), tmp_path, simulated_workers.Cluster(on_step=on_step), retries=1)
    assert trained == [1, 2, 3, 4] and monitor.progress.recovery.cause == "Drained"
    assert_reads_as_one_run(tmp_path, 4)


@pytest.mark.parametrize(
    ("error", "retries"), [(WorkerFailed("KeyError"), None), (WorkerLost("Reward-0 died."), None), (TrainerLost(""), 0)]
)
async def test_what_is_not_recovered_from_is_left_to_the_operator(tmp_path, error, retries):
    def fail(consumers):
        raise error

    with pytest.raises(type(error)):
        await run(job(), tmp_path, at_step(2, fail), retries=retries)


async def test_crashes_end_a_driver_whose_operator_does_not_count_them(tmp_path):
    plan = job(backoffLimit=1)
    await run(plan, tmp_path / "fewer", at_step(1, kill, times=UNCOUNTED_CRASHES + 1), retries=None)
    with pytest.raises(TrainerLost):
        await run(plan, tmp_path / "more", at_step(1, kill, times=UNCOUNTED_CRASHES + 2), retries=None)


async def test_a_producer_that_leaves_with_its_pod_is_no_warning(tmp_path, monkeypatch, caplog):
    async def watch(producer):
        await producer.dead.wait()
        raise ProducerLeft("It has left with its pod.")

    monkeypatch.setattr(simulated_workers.Producer, "watch", watch)
    cluster = at_step(2, lambda _: cluster.started[0].dead.set())
    await run(job(), tmp_path, cluster)
    assert len(cluster.started) == 2 and "Lost" not in caplog.text
