"""Evaluations' settings and results, and the checkpoints that are kept by them, on simulated workers."""

import asyncio
import math
import statistics

import pytest

from rljob.cli.display import summary
from rljob.core.episode import Prompt, SamplingParams
from rljob.driver.eval_results import check_group_by
from rljob.driver.evaluation import Evaluation
from rljob.driver.keep_best import check_keep_best
from rljob.driver.run_folder import RunFolder
from rljob.errors import GroupFailed, UserError
from rljob.producer.engines.vllm.launch import check_room
from rljob.stats.catalogue import look_up, set_scores
from rljob.stats.prometheus import Exporter
from support.scripted_engine import checked_data
from support.simulated_runs import interrupted, job, lines, record, run, steps_with_files
from support.simulated_workers import Cluster, group_of
from support.tiny import make_spec

pytestmark = pytest.mark.timeout(60)

ROWS = [{"prompt": "?", "answer": "1"}]


def prompts_with(values):
    return [Prompt("test", row, [], "1", {"kind": value}) for row, value in enumerate(values)]


def evaluated(values, rewards, **evaluation):
    """The keys of an evaluation whose prompts have these values of `kind`, and these rewards. None fails."""
    running = Evaluation(make_spec(evaluation=evaluation), {"test": prompts_with(values)}, 0)
    while not running.finished:
        ticket = running.admit(0)
        if rewards[ticket.position] is None:
            running.fail(ticket, GroupFailed("No."))
        else:
            running.accept(ticket, group_of(ticket.task, [0], rewards[ticket.position]))
    return running.values()


def test_a_set_has_its_own_settings_and_the_engine_must_fit_the_longest():
    own = {"maxNewTokens": 100, "topP": 1, "topK": 5, "samplesPerPrompt": 3}
    spec = make_spec(
        data={"eval": [{"name": "plain", "rows": ROWS}, {"name": "long", "rows": ROWS, "evaluation": own}]},
        rollout={"maxNewTokens": 8, "maxEpisodeTokens": 40},
        evaluation={"temperature": 0.6, "topP": 0.7},
    )
    running = Evaluation(spec, {"plain": prompts_with("a"), "long": prompts_with("a")}, 0)
    tasks = [running.admit(0).task for _ in range(2)]
    assert [(task.samples, task.sampling, task.max_episode_tokens) for task in tasks] == [
        (1, SamplingParams(8, 0.6, [], top_p=0.7), 40),
        (3, SamplingParams(100, 0.6, [], top_k=5), 132),
    ]
    assert (spec.longest_episode(1024), spec.longest_episode(64)) == (132, 64)
    with pytest.raises(UserError, match=r"data.eval\[1\].evaluation.maxEpisodeTokens is 132, but vLLM has room"):
        check_room(spec, fitted=100, context=1024)


def test_a_prompt_need_fit_only_its_own_sets_episodes(tiny_model):
    rows = [*ROWS, {"prompt": "x" * 100, "answer": "1"}]
    sets = [{"name": "plain", "rows": rows}, {"name": "long", "rows": rows, "evaluation": {"maxEpisodeTokens": 200}}]
    data = checked_data(make_spec(tiny_model, data={"eval": sets}, rollout={"maxEpisodeTokens": 60}))
    assert {name: len(prompts) for name, prompts in data.eval.items()} == {"plain": 1, "long": 2}


def test_the_standard_error_is_over_prompts():
    rewards = [(1, 1), (0, 0), (1, 0), (1, 1)]
    expected = statistics.stdev([1, 0, 0.5, 1]) / math.sqrt(4)
    for samples in (2, 8):  # more episodes of the same prompts bring no more certainty
        values = evaluated("aaaa", rewards, samplesPerPrompt=samples)
        for score in ("reward", "accuracy", "pass@1"):
            assert values[f"eval/test/{score}/stderr"] == pytest.approx(expected)
    assert values["eval/test/pass@8/stderr"] == pytest.approx(statistics.stdev([1, 0, 1, 1]) / 2)
    assert str(set_scores([{"step": 0, **values}], 1)["test"][0]) == "0.625 ± 0.239"
    assert not any("stderr" in key for key in evaluated("a", rewards))


def test_results_by_a_column_whose_values_are_any_text():
    kinds = ["openai/gsm8k", "a/user/pass@1/reward", 'x="1"\\{y}', "two\nlines", "two\tlines", "z" * 500, None, 7]
    rewards = [(1,), (0,)] * len(kinds)
    values = evaluated([*(kind for kind in kinds for _ in "12"), 7], [*rewards, None], groupBy="kind")
    found = [look_up(key) for key in values]
    shown = {labels["value"] for _, labels in found if "value" in labels}
    assert len(shown) == len(kinds) and {*kinds[:3], "(none)", "7"} < shown
    assert all(text.isprintable() and len(text) < 90 for text in shown)
    line = {"step": 0, **values}
    assert list(set_scores([line], 1)) == ["test"]
    parts = {name: str(score) for name, (score,) in set_scores([line], 1, by_column=True).items()}
    assert parts.pop("test/kind=7") == "0.500 ± 0.500 (1 of 3 prompts failed and are left out)"
    assert set(parts.values()) == {"0.500 ± 0.500"}

    exporter = Exporter("team", "job")
    exporter.add_evaluation(values)
    exporter.show({})
    [family] = [family for family in exporter.collect() if family.name == "rljob_eval_by_reward_avg"]
    assert {sample.labels["value"] for sample in family.samples} == shown


@pytest.mark.parametrize(
    ("column", "message"),
    [("kind", "has 65 values in test, and the limit is 64"), ("knid", "test, row 1: .* Did you mean kind")],
)
def test_a_column_that_cannot_be_reported_by(column, message):
    with pytest.raises(UserError, match=message):
        check_group_by(prompts_with(range(65)), column, "evaluation.groupBy", "data.eval[0].evaluation.groupBy")


async def test_no_evaluation_before_training(tmp_path):
    await run(job(3, eval_rows=2, evaluation={"beforeTraining": False, "everySteps": 2}), tmp_path)
    has_score = {line["step"]: "eval/test/reward/avg" in line for line in lines(tmp_path, "metrics.jsonl")}
    assert has_score == {1: False, 2: True, 3: True}


SCORES = {0: 9, 2: 1, 4: 8, 6: 3, 8: 8, 10: 0, 12: 7, 13: 2}  # by step


async def by_version(task, producer):
    await asyncio.sleep(0)
    return (SCORES[producer.version],) if task.prompt.source == "test" else (0, 1)


def keeping_best(steps, every_steps=None, **best):
    checkpoint = {"keep": 1, "everySteps": every_steps, "keepBest": {"metric": "eval/test/reward/avg"} | best}
    return job(steps, eval_rows=2, evaluation={"everySteps": 2}, checkpoint=checkpoint)


@pytest.mark.parametrize(
    ("best", "kept"), [({}, {4}), ({"count": 3}, {4, 8, 12}), ({"count": 2, "direction": "lowest"}, {2, 10})]
)
async def test_the_best_checkpoints_are_kept_across_attempts(tmp_path, best, kept):
    await run(keeping_best(6, **best), tmp_path, Cluster(score=by_version))
    await run(keeping_best(13, **best), tmp_path, Cluster(score=by_version))
    assert steps_with_files(tmp_path) == {f"step-{step}" for step in (*kept, 13)}
    step = max(kept) if best.get("direction") else min(kept)
    assert f"best checkpoints  step {step} ({SCORES[step]}.000 ± 0.000)" in summary("job", RunFolder(str(tmp_path)))


async def test_a_checkpoint_outlasts_later_ones_until_its_evaluation_ends(tmp_path):
    async def late(task, producer):
        while producer.version == 4 and task.prompt.source == "test" and record(tmp_path)["lastCheckpoint"] < 5:
            await asyncio.sleep(0.01)
        return await by_version(task, producer)

    await run(keeping_best(6, every_steps=1), tmp_path, Cluster(producers=2, score=late))
    assert steps_with_files(tmp_path) == {"step-4", "step-6"}


@pytest.mark.parametrize(
    ("metric", "every", "message"),
    [
        ("eval/test/acuracy", 2, r"is no stat. Did you mean eval/test/accuracy\?"),
        ("eval/other/accuracy", 2, "the sets in data.eval are: test"),
        ("eval/test/accuracy", None, "Set evaluation.everySteps"),
    ],
)
def test_a_metric_that_the_run_will_not_have(metric, every, message):
    sections = {"evaluation": {"everySteps": every}, "checkpoint": {"keepBest": {"metric": metric}}}
    with pytest.raises(UserError, match=message):
        check_keep_best(make_spec(data={"eval": [{"name": "test", "rows": ROWS}]}, **sections))


async def test_a_fork_records_its_parent_and_how_it_differs_from_the_job_that_trained_that_step(tmp_path):
    first = tmp_path / "first"
    saving = {"everySteps": 1, "keep": 9}
    await interrupted(job(4, checkpoint=saving), first, 2)
    await run(job(4, checkpoint=saving, training={"learningRate": 0.5}), first)
    forking = saving | {"resumeFrom": f"{first}/checkpoints/step-1"}
    plan = job(4, checkpoint=forking, training={"learningRate": 0.5, "seed": 7})
    await interrupted(plan, tmp_path / "fork", 2)
    await run(plan, tmp_path / "fork")
    changes = {"training.learningRate": {"from": 1e-3, "to": 0.5}, "training.seed": {"from": 0, "to": 7}}
    assert record(tmp_path / "fork")["parent"] == {"folder": str(first), "step": 1, "changes": changes}
    assert "parent" not in record(first)
    told = summary("fork", RunFolder(str(tmp_path / "fork")))
    assert f"step 1 of {first}" in told and "After step 1 the run was changed: training.learningRate" in told
