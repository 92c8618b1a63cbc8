"""The autoscaler against simulated rates, and draining in the whole driver."""

import asyncio
import itertools
import json
import random
from types import SimpleNamespace

import pytest

from rljob.driver import autoscaler
from rljob.driver.autoscaler import Pace, ScalingPolicy
from rljob.driver.loop import train
from rljob.driver.run_folder import RunFolder
from rljob.driver.status import Monitor
from rljob_api.driver import AUTOSCALE_ENV
from rljob_api.roles import Autoscale
from support.runs import assert_each_once, read_log
from support.simulated_workers import Cluster, plan_of
from support.tiny import make_spec

TRAINING_SECONDS = 30


def sizes(need, start, steps=600, latency=0.0, staleness=1, most=512, available=512, noise=0.05):
    """The pods at each step. `need(step)` of them would generate as fast as the consumers train.

    No number of pods generates faster than `latency` training steps. Times vary by 5%, and new pods take 3 steps.
    """
    dice, scaler = random.Random(0), ScalingPolicy(start, staleness)
    pods, history = [start] * 3, []
    for step in range(steps):
        training = TRAINING_SECONDS * dice.gauss(1, 0.05)
        generating = TRAINING_SECONDS * max(need(step) / pods[0], latency) * dice.gauss(1, noise)
        seconds = max(training, generating) if staleness else training + generating
        scaler.observe(Pace(pods[0], seconds, seconds - training, seconds - generating), Autoscale(maxReplicas=most))
        history.append(pods[0])
        wanted = min(scaler.wanted or start, available)
        pods = [min(count, wanted) for count in pods[1:]] + [wanted]
    return history


def turns(history):
    """How often growing gave way to shrinking, or the reverse."""
    moves = [after > before for before, after in itertools.pairwise(history) if after != before]
    return sum(one != other for one, other in itertools.pairwise(moves))


@pytest.mark.parametrize("start", [1, 7, 512])
@pytest.mark.parametrize("need", [0.3, 1.5, 3, 20, 100, 450])
def test_it_settles_near_the_need_without_oscillating(need, start):
    history = sizes(lambda step: need, start)
    assert len(set(history[200:])) == 1 and turns(history) == 0
    assert 0.9 * need <= history[-1] <= 1.5 * need + 1


@pytest.mark.parametrize("staleness", [0, 1, 4])
@pytest.mark.parametrize("start", [1, 512])
def test_pods_that_do_not_help_are_given_back(start, staleness):
    history = sizes(lambda step: 20, start, latency=2, staleness=staleness, steps=2000)
    assert len(set(history[1000:])) == 1 and turns(history) <= 3
    assert 8 <= history[-1] <= 20


def test_it_follows_answers_that_grow_and_shrink():
    history = sizes(lambda step: (10, 40, 5)[step // 300], 1, steps=900)
    assert [0.9 * need <= history[step] <= 1.5 * need for step, need in ((299, 10), (599, 40), (899, 5))] == [True] * 3
    assert turns(history) == 1


def test_a_starved_job_stays_at_its_bound_while_answers_grow():
    history = sizes(lambda step: 100 + 0.3 * step, 1, steps=1500, most=64)
    assert history[-1] == 64 and turns(history) == 0


def test_a_job_that_resumes_at_the_bound_it_grew_to_stays_there():
    scaler = ScalingPolicy(64, staleness=1, has_grown=True)
    for _ in range(50):
        scaler.observe(Pace(64, 60, 30, 0), Autoscale(maxReplicas=64))
    assert scaler.wanted == 64


def test_noise_does_not_halve_a_balanced_job():
    history = sizes(lambda step: 20, 20, steps=1500, noise=0.15)
    assert min(history) >= 18 and len(set(history[1000:])) == 1


def test_it_keeps_to_the_bounds_and_waits_for_pods_that_do_not_come():
    assert sizes(lambda step: 100, 1, most=6)[-1] == 6
    history = sizes(lambda step: 100, 1, available=3)
    assert history[-1] == 3 and turns(history) == 0


async def test_idle_time_is_that_of_the_average_producer(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("rljob.driver.dispatcher.time", clock)

    async def one_of_two_works(task, producer):
        clock.now += 4
        return (0, 1)

    async def both_rest(step, consumers):
        clock.now += 10

    cluster = Cluster(producers=2, score=one_of_two_works, on_step=both_rest)
    plan = plan_of(make_spec(training={"steps": 3, "promptsPerStep": 1}, rollout={"maxStaleness": 0}))
    await train(plan, RunFolder(str(tmp_path)), cluster, Monitor("", "job"), asyncio.Event(), 0)
    assert [line["time/producer_idle"] for line in read_log(tmp_path)] == [4 / 2 + 10] * 3


async def test_only_pods_with_no_work_are_named_and_no_prompt_is_lost(tmp_path, monkeypatch, caplog):
    bounds, monitor, seen = tmp_path / "bounds", Monitor("team", "job"), []
    bounds.write_text("null")
    monkeypatch.setenv(AUTOSCALE_ENV, str(bounds))
    monkeypatch.setattr(autoscaler, "LEAST_SECONDS", 0)

    async def operate(step, consumers):
        progress = monitor.progress
        seen.append((progress.wanted_producers, progress.drained_pods))
        if step == 5:
            bounds.write_text(json.dumps({"minReplicas": 2, "maxReplicas": 2}))
        for producer in cluster.started:
            if producer.pod in progress.drained_pods:
                producer.dead.set()
        await asyncio.sleep(0.002)

    cluster = Cluster(producers=4, replaces=False, on_step=operate)
    plan = plan_of(make_spec(training={"steps": 30, "promptsPerStep": 4}, producers={"replicas": 4}))
    await train(plan, RunFolder(str(tmp_path / "run")), cluster, monitor, asyncio.Event(), 0)

    assert (seen[0], seen[-1]) == ((None, []), (2, []))
    assert len({pod for _, pods in seen for pod in pods}) == 2 == monitor.progress.producers
    assert sum(len(producer.tasks) for producer in cluster.started) == 30 * 4
    assert_each_once(tmp_path / "run", 30, 4)
    assert "Lost producer" not in caplog.text


async def test_a_recovery_keeps_the_size_that_was_found(tmp_path, monkeypatch):
    bounds, monitor = tmp_path / "bounds", Monitor("team", "job")
    bounds.write_text(json.dumps({"minReplicas": 1, "maxReplicas": 4}))
    monkeypatch.setenv(AUTOSCALE_ENV, str(bounds))
    monkeypatch.setattr(autoscaler, "LEAST_SECONDS", 0)
    monkeypatch.setattr(ScalingPolicy, "_decide", lambda *_: 2)
    wishes = set()

    async def operate(step, consumers):
        progress = monitor.progress
        if progress.recovery:
            wishes.add(progress.wanted_producers)
        elif step == 20:
            consumers.dead.set()
        for producer in cluster.started:
            if producer.pod in progress.drained_pods:
                producer.dead.set()
        await asyncio.sleep(0.002)

    monkeypatch.setattr(autoscaler, "IDLE_SHARE", 0)  # pods that were asked for are waited for
    cluster = Cluster(producers=4, replaces=False, on_step=operate)
    plan = plan_of(make_spec(training={"steps": 21, "promptsPerStep": 4}, producers={"replicas": 4}))
    await train(plan, RunFolder(str(tmp_path / "run")), cluster, monitor, asyncio.Event(), 1)
    assert wishes == {2}
