"""The whole driver, on simulated workers."""

import asyncio
import errno
import json
from pathlib import Path

import pytest

from rljob.driver.evaluation import Evaluation
from rljob.driver.loop import evaluate
from rljob.driver.preflight import is_finished
from rljob.driver.resuming import differences
from rljob.driver.run_folder import RunFolder
from rljob.driver.status import Monitor
from rljob.errors import GroupFailed, Superseded, UserError, WorkerLost
from rljob.storage import Folder
from support.simulated_runs import (
    assert_reads_as_one_run,
    at_step,
    interrupted,
    job,
    kill,
    lines,
    run,
    steps_with_files,
)
from support.simulated_workers import Cluster

pytestmark = pytest.mark.timeout(60)


async def test_a_run_leaves_its_folder_complete(tmp_path):
    sections = {"evaluation": {"everySteps": 4}, "checkpoint": {"everySteps": 2, "exportEverySteps": 3}}
    plan = job(eval_rows=3, **sections)
    monitor = await run(plan, tmp_path, Cluster(producers=2))

    assert_reads_as_one_run(tmp_path, 6)
    metrics = lines(tmp_path, "metrics.jsonl")
    assert [line["step"] for line in metrics if "eval/test/reward/avg" in line] == [0, 4, 6]
    assert {"reward/avg", "reward/exact/avg", "staleness/max", "time/step", "time/consumer_idle"} <= set(metrics[1])
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-4", "step-6"]
    assert json.loads((tmp_path / "exports/step-3/state").read_text()) == [1, 2, 3]
    assert lines(tmp_path, "episodes/step-1.jsonl")[0]["rljob"]["outcome"] == "trained"
    assert (monitor.progress.stage, monitor.progress.last_checkpoint) == ("Done", 6)
    assert is_finished(plan, RunFolder(str(tmp_path))) and not is_finished(job(7), RunFolder(str(tmp_path)))


@pytest.mark.parametrize("place", ["tmp_path", "s3"])
async def test_an_interrupted_run_saves_the_step_in_hand_and_skips_no_prompt(request, place):
    folder = request.getfixturevalue(place)
    plan = job(rollout={"maxStaleness": 3}, checkpoint={"keep": 1})
    await interrupted(plan, folder, 2)
    assert steps_with_files(folder) == {"step-2"}
    await run(plan, folder)
    assert_reads_as_one_run(folder, 6)
    assert steps_with_files(folder) == {"step-6"}


async def test_a_finished_run_goes_on_when_steps_is_raised_and_records_the_change(tmp_path):
    await run(job(3), tmp_path)
    await run(job(5, rewards=[{"type": "exact", "weight": 2}]), tmp_path)
    assert_reads_as_one_run(tmp_path, 5)
    [change] = json.loads((tmp_path / "run.json").read_text())["changes"]
    assert change["fields"] == {"rewards.0.weight": {"from": 1, "to": 2}, "training.steps": {"from": 3, "to": 5}}


@pytest.mark.parametrize(
    ("model", "difference"),
    [
        ({"lora": {"rank": 4}}, "model.lora.rank is null there and 4 here"),
        ({"configOverrides": {"window": None}}, 'model.configOverrides is {} there and {"window": null} here'),
        ({"dtype": "bfloat16"}, None),
    ],
)
def test_what_makes_a_job_another_run(tmp_path, model, difference):
    spec, folder = job().spec, RunFolder(str(tmp_path))
    folder.claim(spec, "rows", 0)
    other = spec.model_copy(update={"model": spec.model.model_validate({"name": spec.model.name, **model})})
    found = differences(folder, other, "rows")
    assert difference in found if difference else not found


@pytest.mark.parametrize("name", ["run.json", "checkpoints/step-2/manifest.json"])
async def test_a_later_format_is_refused_and_left_alone(tmp_path, name):
    await run(job(2), tmp_path)
    (tmp_path / name).write_text('{"formatVersion": 2}')
    before = Folder(str(tmp_path)).sizes()
    with pytest.raises(UserError, match=r"has format 2, and this rljob reads up to 1\. Upgrade"):
        await run(job(4), tmp_path)
    assert Folder(str(tmp_path)).sizes() == before


async def test_the_loss_of_a_consumer_starts_a_new_attempt_from_the_checkpoint(tmp_path):
    cluster = at_step(4, kill, after=tmp_path / "checkpoints/step-2/manifest.json")
    await run(job(checkpoint={"everySteps": 2}), tmp_path, cluster, retries=1)
    assert_reads_as_one_run(tmp_path, 6)
    assert sorted(path.name for path in (tmp_path / "attempts").iterdir()) == ["1", "2"]


async def test_attempts_that_save_nothing_are_limited(tmp_path):
    cluster = at_step(3, kill, times=9, after=tmp_path / "checkpoints/step-2/manifest.json")
    with pytest.raises(WorkerLost):
        await run(job(checkpoint={"everySteps": 2}), tmp_path, cluster, retries=2)
    assert len(list((tmp_path / "attempts").iterdir())) == 4  # the first saved step 2, so it was free


async def test_training_waits_while_there_is_no_producer(tmp_path):
    def lose_all(consumers):
        for producer in cluster.started:
            producer.dead.set()
        asyncio.get_running_loop().call_later(0.2, cluster.add_producer)

    cluster = at_step(2, lose_all)
    cluster.size, cluster.replaces = 2, False
    await run(job(), tmp_path, cluster)
    assert_reads_as_one_run(tmp_path, 6)
    assert cluster.started[2].version >= 4


async def test_a_stuck_group_misses_its_deadline_three_times_and_is_given_up(tmp_path):
    async def score(task, producer):
        await asyncio.sleep(60 * (task.prompt.fields["position"] == 1))
        return (0, 1)

    cluster = Cluster(score=score)
    await run(job(3, rollout={"timeoutSeconds": 0.2}), tmp_path, cluster)
    assert_reads_as_one_run(tmp_path, 3)
    assert len(cluster.started) == 1
    assert [line["row"] for line in lines(tmp_path, "ledger.jsonl") if line["outcome"] == "failed"] == [1]


async def test_a_producer_that_answers_nothing_is_replaced(tmp_path):
    async def score(task, producer):
        await asyncio.sleep(60 * (producer.name == "producer 0"))
        return (0, 1)

    await run(job(3, rollout={"timeoutSeconds": 0.1}), tmp_path, Cluster(score=score))
    assert {line["outcome"] for line in lines(tmp_path, "ledger.jsonl")} == {"trained"}


async def test_weights_that_no_producer_can_load_end_the_run(tmp_path, monkeypatch):
    async def load(self, version, handles):
        raise WorkerLost("version 1 lacks lm_head.weight")

    monkeypatch.setattr("support.simulated_workers.Producer.load", load)
    with pytest.raises(RuntimeError, match=r"No producer can load version .* lacks lm_head"):
        await run(job(), tmp_path)


async def test_a_producer_that_fails_everything_costs_no_prompt_and_is_replaced(tmp_path):
    async def score(task, producer):
        if producer.name == "producer 0":
            raise GroupFailed("the model's logits are not finite")
        await asyncio.sleep(0.002)
        return (0, 1)

    cluster = Cluster(producers=3, score=score)
    await run(job(20), tmp_path, cluster)
    assert {line["outcome"] for line in lines(tmp_path, "ledger.jsonl")} == {"trained"}
    assert len(cluster.started) == 4


async def test_a_reward_that_begins_to_fail_ends_the_run_with_its_cause_and_a_checkpoint(tmp_path):
    async def score(task, producer):
        if task.prompt.fields["position"] >= 6:
            raise GroupFailed("rewards[0] raised KeyError: 'gold'")
        return (0, 1)

    with pytest.raises(UserError, match="KeyError: 'gold'"):
        await run(job(rollout={"maxStaleness": 0}), tmp_path, Cluster(score=score))
    assert (tmp_path / "checkpoints/step-3/manifest.json").exists()


async def test_an_evaluation_that_scored_nothing_is_an_error():
    async def score(task, producer):
        raise GroupFailed("no judge")

    with pytest.raises(UserError, match=r"Every prompt of test failed.*no judge"):
        plan = job(eval_rows=2)
        await evaluate(Evaluation(plan.spec, plan.data.eval, 0), plan, Cluster(score=score), Monitor("", "job"))


async def test_filtered_groups_are_replaced_and_reported_and_the_last_step_of_an_epoch_is_short(tmp_path):
    async def score(task, producer):
        return (0,) if task.prompt.row in (0, 4, 9) else (0, 1)

    training = {"epochs": 1, "promptsPerStep": 3}
    plan = job(None, training=training, rollout={"maxStaleness": 0}, algorithm={"filter": {"above": 0}})
    await run(plan, tmp_path, Cluster(score=score))
    metrics = lines(tmp_path, "metrics.jsonl")
    assert [(line["groups/trained"], line["groups/filtered"]) for line in metrics] == [(3, 1), (3, 1), (1, 1)]
    assert metrics[0]["reward/avg"] == metrics[0]["accuracy"] == 0.5 * 3 / 4
    assert sorted(line["row"] for line in lines(tmp_path, "ledger.jsonl")) == list(range(10))
    assert {line["rljob"]["outcome"] for line in lines(tmp_path, "episodes/step-1.jsonl")} == {"trained", "filtered"}
    assert is_finished(plan, RunFolder(str(tmp_path)))


@pytest.mark.parametrize("preset", ["grpo", "dapo"])
async def test_a_solved_prompt_is_retired_and_stays_so_after_a_resume(tmp_path, preset):
    async def score(task, producer):
        return (1,) if task.prompt.row in (0, 4, 9) else (0, 1)

    algorithm = {"name": preset, "filter": {"retireAbove": 0.75}}
    for epochs in (1, 3):
        plan = job(None, training={"epochs": epochs}, rollout={"maxStaleness": 0}, algorithm=algorithm)
        await run(plan, tmp_path, Cluster(score=score))
    ledger = lines(tmp_path, "ledger.jsonl")
    solved = [line for line in ledger if line["row"] in (0, 4, 9)]
    outcome = "filtered" if preset == "dapo" else "trained"
    assert [(line["epoch"], line["outcome"], line["retired"]) for line in solved] == [(0, outcome, True)] * 3
    assert len(ledger) == 3 + 7 * 3 and sum("retired" in line for line in ledger) == 3
    assert is_finished(plan, RunFolder(str(tmp_path)))


async def test_a_run_ends_once_every_prompt_is_retired(tmp_path, caplog):
    plan = job(100, rollout={"maxStaleness": 0}, algorithm={"filter": {"retireAbove": 0.5}})
    await run(plan, tmp_path)
    assert sorted(line["row"] for line in lines(tmp_path, "ledger.jsonl")) == list(range(10))
    assert sum(line["prompts/retired"] for line in lines(tmp_path, "metrics.jsonl")) == 10
    assert "retired every prompt" in caplog.text
    before = lines(tmp_path, "metrics.jsonl")
    await run(plan, tmp_path)
    assert lines(tmp_path, "metrics.jsonl") == before and (tmp_path / "model").is_dir()


async def test_a_slow_evaluation_holds_up_no_checkpoint_and_its_result_outlives_the_attempt(tmp_path):
    release = asyncio.Event()

    async def score(task, producer):
        if task.prompt.source == "test":
            await release.wait()
        return (producer.version, 1)

    async def on_step(step, consumers):
        if step == 4 and not release.is_set():
            while not (tmp_path / "checkpoints/step-2/manifest.json").exists():
                await asyncio.sleep(0.01)
            release.set()
            while "eval/" not in (tmp_path / "metrics.jsonl").read_text():
                await asyncio.sleep(0.01)
            kill(consumers)
            await asyncio.sleep(60)

    plan = job(eval_rows=2, checkpoint={"everySteps": 2})
    await run(plan, tmp_path, Cluster(producers=2, score=score, on_step=on_step), retries=1)
    assert [line.get("eval/test/reward/avg") for line in lines(tmp_path, "metrics.jsonl")] == [0, *[None] * 5, 6]


async def test_a_full_disk_leaves_the_last_checkpoint_and_training_goes_on(tmp_path, monkeypatch):
    def no_room(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    async def write(url, state):
        Folder(url).write("state", state)
        if "step-4" in url:
            with monkeypatch.context() as full:
                full.setattr(Folder, "write", no_room)
                await asyncio.sleep(0.1)  # while step 5 is logged
            no_room()

    async def on_step(step, consumers):
        if step == 6:
            while list(tmp_path.glob("checkpoints/step-4/*")):
                await asyncio.sleep(0.01)
            seen.extend(path.parts[-4] for path in tmp_path.glob("checkpoints/*/*/shards/state"))

    seen = []
    plan = job(checkpoint={"everySteps": 2, "keep": 1}, tracking={"episodes": {"everySteps": 1}})
    await run(plan, tmp_path, Cluster(write=write, on_step=on_step))
    assert seen == ["step-2"]
    assert_reads_as_one_run(tmp_path, 6)


@pytest.mark.parametrize("name", ["manifest.json", "attempt-1/shards/state", "attempt-1/ledger.jsonl"])
async def test_a_cut_off_checkpoint_is_passed_over(tmp_path, name):
    await interrupted(job(checkpoint={"everySteps": 2}), tmp_path, 4)
    damaged = Path(tmp_path, "checkpoints/step-4", name)
    damaged.write_bytes(damaged.read_bytes()[:5])
    await run(job(6, checkpoint={"everySteps": 2}), tmp_path)
    assert_reads_as_one_run(tmp_path, 6)
    assert sorted(path.name for path in (tmp_path / "checkpoints/step-4").iterdir()) == ["attempt-2", "manifest.json"]


@pytest.mark.parametrize("held_in", ["on_step", "write"])
async def test_an_earlier_attempt_that_is_still_alive_changes_nothing(tmp_path, held_in):
    held, release = asyncio.Event(), asyncio.Event()

    async def hold(step_or_url, other):
        if step_or_url == 4 or "step-4" in str(step_or_url):
            await asyncio.sleep(0.05)
            held.set()
            await release.wait()
        await getattr(Cluster, held_in)(None, step_or_url, other)

    plan = job(checkpoint={"everySteps": 2, "keep": 1})
    earlier = asyncio.create_task(run(plan, tmp_path, Cluster(**{held_in: hold})))
    await held.wait()
    await run(plan, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    release.set()
    with pytest.raises(Superseded):
        await earlier
    assert {path: path.read_bytes() for path in before} == before
    assert [path.parent.name for path in tmp_path.rglob("manifest.json")] == ["step-6"]


async def test_resume_from_forks_a_checkpoint_and_leaves_its_run_alone(tmp_path):
    await run(job(4, checkpoint={"everySteps": 2}), tmp_path / "first")
    before = Folder(str(tmp_path / "first")).sizes()
    await run(job(5, checkpoint={"resumeFrom": f"{tmp_path}/first/checkpoints/step-2"}), tmp_path / "fork")
    assert_reads_as_one_run(tmp_path / "fork", 5)
    assert lines(tmp_path / "fork", "metrics.jsonl")[:2] == lines(tmp_path / "first", "metrics.jsonl")[:2]
    assert Folder(str(tmp_path / "first")).sizes() == before


async def test_evaluation_alone_reports_pass_at_k():
    async def score(task, producer):
        return (1, 0, 0, 0)

    plan = job(eval_rows=5, evaluation={"samplesPerPrompt": 4, "temperature": 1})
    evaluation = Evaluation(plan.spec, plan.data.eval, 0)
    await evaluate(evaluation, plan, Cluster(producers=2, score=score), Monitor("", "job"))
    values = evaluation.values()
    assert [values[f"eval/test/pass@{k}"] for k in (1, 2, 4)] == [0.25, 0.5, 1]


async def test_prompts_that_fail_for_a_lost_reward_pod_are_not_blamed_on_the_job(tmp_path):
    lost = asyncio.Event()

    async def score(task, producer):
        await asyncio.sleep(0)
        if lost.is_set():
            raise GroupFailed("The reward model died.")
        return (0, 1)

    async def on_step(step, consumers):
        if step == 2:
            lost.set()
            await asyncio.sleep(0.2)
            cluster.arrivals.put_nowait(WorkerLost("Reward-0 rank 0 died."))
            await asyncio.sleep(0.01)

    cluster = Cluster(score=score, on_step=on_step)
    with pytest.raises(WorkerLost, match="Reward-0"):
        await run(job(100), tmp_path, cluster)
