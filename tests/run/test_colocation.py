"""Colocation: who holds the accelerators when."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from rljob.cluster.actors import allocator_settings
from rljob.cluster.colocation import ColocationLock
from rljob.cluster.placement import DeviceInfo, colocated_slots
from rljob.core.colocation import NOTHING_RESIDENT, Residency
from rljob.driver.loop import train
from rljob.driver.run_folder import RunFolder
from rljob.driver.status import Monitor
from rljob.errors import RanksOutOfStep, WorkerFailed, WorkerLost
from support.runs import Command, read_log, write_job
from support.simulated_workers import Cluster, plan_of
from support.tiny import make_spec


class ColocatedEngine:
    def __init__(self, broken=False):
        self.state, self.broken = "awake", broken

    async def sleep(self, keep_weights):
        if self.broken:
            raise WorkerLost("no")
        self.state = "asleep" if keep_weights else "discarded"

    async def wake(self):
        self.state = "awake"

    def dismiss(self):
        self.state = "dismissed"


async def settled(task):
    await asyncio.wait([task], timeout=0.05)
    return task.done()


async def test_a_producer_starts_only_in_its_turn_and_the_consumers_wait_for_it(monkeypatch):
    monkeypatch.setattr("rljob.cluster.colocation.DYING_SECONDS", 0)
    lock, started, producer, broken = ColocationLock(), asyncio.Event(), ColocatedEngine(), ColocatedEngine(broken=True)

    async def start():
        async with lock.producing():
            lock.producers |= {producer, broken}
            await started.wait()

    starting = asyncio.create_task(start())
    assert not await settled(starting) and not lock.producers
    await lock.resume_producers()
    assert not await settled(starting) and lock.producers
    pausing = asyncio.create_task(lock.pause_producers())
    assert not await settled(pausing)
    started.set()
    await pausing
    assert (producer.state, broken.state) == ("asleep", "dismissed")
    await lock.resume_producers()
    assert producer.state == "awake"
    lock.residency = NOTHING_RESIDENT
    await lock.pause_producers()
    assert producer.state == "discarded"


@pytest.mark.parametrize(
    ("out_of_memory", "residency", "raised"),
    [(True, Residency(), RanksOutOfStep), (True, NOTHING_RESIDENT, WorkerFailed), (False, Residency(), WorkerFailed)],
)
async def test_running_out_of_memory_beside_the_engines_weights_asks_for_a_new_attempt(
    out_of_memory, residency, raised
):
    lock = ColocationLock(is_accelerated=True)
    lock.producers.add(ColocatedEngine())
    lock.residency = residency
    with pytest.raises(raised):
        async with lock.training():
            raise WorkerFailed("no", out_of_memory)
    assert lock.was_crowded == (raised is RanksOutOfStep)


async def test_no_group_is_out_in_the_consumers_turn(tmp_path):
    out, during_turns = set(), []

    async def score(task, producer):
        out.add(id(task))
        await asyncio.sleep(0.002)
        out.remove(id(task))
        return (0, task.prompt.row % 3 > 0)

    @asynccontextmanager
    async def turn():
        during_turns.append(len(out))
        yield

    async def on_step(step, consumers):
        await asyncio.sleep(0.002)
        during_turns.append(len(out))

    spec = make_spec(
        producers={"colocate": True},
        training={"steps": 6},
        evaluation={"everySteps": 2},
        algorithm={"filter": {"above": 0}},
    )
    cluster = Cluster(producers=2, score=score, turn=turn, on_step=on_step)
    await train(plan_of(spec, eval_rows=9), RunFolder(str(tmp_path)), cluster, Monitor("", "job"), asyncio.Event(), 0)
    assert during_turns == [0] * (1 + 2 * 6 + 1)


def test_engines_sit_on_the_accelerators_of_neighbouring_ranks():
    spec = make_spec(producers={"colocate": True, "parallelism": {"tensor": 2}}, consumers={"replicas": 2, "gpus": 2})
    ranks = [DeviceInfo(node, {"CUDA_VISIBLE_DEVICES": gpu}) for node, gpu in ("a4", "a5", "b0", "b3")]
    slots = {(slot.node, slot.env[0][1], slot.threads) for slot in colocated_slots(spec, ranks, threads=3)}
    assert slots == {("a", "4,5", 6), ("b", "0,3", 6)}


@pytest.mark.parametrize(
    ("env", "name", "own"),
    [
        ({}, "PYTORCH_ALLOC_CONF", "expandable_segments:True"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64"}, "PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64"),
    ],
)
def test_a_pinned_block_that_is_not_rounded_up_is_not_cached(env, name, own):
    settings = allocator_settings(env)
    assert settings == {name: f"{own},pinned_max_round_threshold_mb:64,pinned_max_cached_size_mb:64"}
    assert allocator_settings(settings) == settings


@pytest.mark.nightly
def test_a_run_that_offloads_everything_equals_one_that_moves_nothing(tmp_path, tiny_model):
    def outcome(offload):
        folder = tmp_path / str(offload)
        sections = {
            "producers": {"colocate": True, "offload": offload},
            "algorithm": {"name": "ppo"},
            "critic": {"warmupSteps": 1},
            "training": {"steps": 3},
            "checkpoint": {"everySteps": 1, "exportEverySteps": 2},
        }
        Command(folder, "run", write_job(folder, tiny_model, **sections), "--output", "run").finish()
        lines = [(line["loss"], line["logprob_gap/avg"]) for line in read_log(folder / "run") if line["step"]]
        return lines, (folder / "run/model/model.safetensors").read_bytes()

    assert outcome(True) == outcome(False)
