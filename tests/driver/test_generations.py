"""Trainers live inside the producers' lifetime, and can be built again from a checkpoint."""

import asyncio
import itertools
from collections import defaultdict

import pytest

from rljob.driver.checkpoints import latest_checkpoint
from rljob.driver.loop import run_producers, train_generation
from rljob.driver.run_folder import RunFolder
from rljob.driver.status import Monitor
from rljob.errors import WorkerLost
from rljob.weights.format import WeightShard
from rljob.weights.store import WeightStore
from support import simulated_workers
from support.simulated_runs import assert_reads_as_one_run, job, kill, lines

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
    named, sampled_from, generations, add = defaultdict(set), defaultdict(set), [], WeightStore.add

    def add_and_note(store, step, shards):
        version = add(store, step, shards)
        named[version].add(shards[0].handles[0][1])
        return version

    async def score(task, producer):
        sampled_from[len(generations)].add(producer.weights)
        await asyncio.sleep(0.002)
        return (0, 1)

    async def on_step(step, consumers):
        if step == 6 and len(generations) == 1:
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
    run, monitor = RunFolder(str(tmp_path)), Monitor("", "job")
    run.claim(plan.spec, "rows", 0)

    async with run_producers(plan, cluster, monitor, alone=False) as dispatcher:

        async def generation():
            generations.append(latest_checkpoint(run.root, {}))
            await train_generation(generations[-1], plan, run, cluster, dispatcher, monitor, asyncio.Event())

        with pytest.raises(WorkerLost):
            await generation()
        await generation()

    assert len(cluster.started) == 3 and not any(producer.dead.is_set() for producer in cluster.started)
    assert sorted(named) == [*((0, step) for step in range(6)), *((1, step) for step in range(resumes_at, 9))]
    assert all(len(each) == 1 for each in named.values()) and named[0, 5] != named[1, 5]
    assert sampled_from[2] <= set().union(*(each for version, each in named.items() if version.generation == 1))
    assert_reads_as_one_run(tmp_path, 8)
    assert [line["step"] for line in lines(tmp_path, "metrics.jsonl") if "eval/test/reward/avg" in line] == [0, 4, 8]
    assert max(line.get("staleness/max", 0) for line in lines(tmp_path, "metrics.jsonl")) <= staleness
