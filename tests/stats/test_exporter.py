"""The catalogue, and the driver's `/metrics`."""

import math
import re
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from rljob.driver.buffer import LedgerEntry
from rljob.driver.status import Monitor
from rljob.stats.catalogue import STATS, look_up
from rljob.stats.prometheus import MOST_NAMES, RUN_METRICS
from support.tiny import make_spec

STEP = {"reward/avg": 0.5, "length/avg": 4, "grad_norm": 1, "time/step": 2, "tokens/generated": 10}


def scrape(monitor):
    families = text_string_to_metric_families(monitor.exporter.render().decode())
    samples = [sample for family in families for sample in family.samples]
    assert all((sample.labels.pop("namespace"), sample.labels.pop("rljob")) == ("team", "job") for sample in samples)
    series = {(sample.name.removeprefix("rljob_"), *sample.labels.values()): sample.value for sample in samples}
    assert len(series) == len(samples)
    return series


def test_every_stat_is_a_metric_of_its_own_that_promtool_passes(program):
    plain = {"{k}": "4", "{column}": '"name"'}  # the others may be any text
    keys = [re.sub(r"\{\w+\}", lambda label: plain.get(label[0], 'some/"name"'), stat.key) for stat in STATS]
    assert [look_up(key)[0] for key in keys] == STATS
    names = [*(stat.metric for stat in STATS), *RUN_METRICS]
    assert len(set(names)) == len(names)

    monitor = Monitor("team", "job")
    monitor.begin(make_spec(), [])
    monitor.expect_checkpoints(120)
    monitor.update(last_checkpoint=1)
    monitor.step_done(1, 2, {key: 1 for key in keys if not key.startswith("eval/")}, [])
    monitor.evaluation_done(1, {key: math.nan for key in keys if key.startswith("eval/")})
    assert {name.removesuffix("_bucket") for name, *_ in scrape(monitor)} >= set(names)
    command = [program("promtool"), "check", "metrics"]
    result = subprocess.run(command, input=monitor.exporter.render(), capture_output=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("key", "metric", "labels"),
    [
        ("reward/avg/avg", "reward_part_avg", {"part": "avg"}),
        ("user/reward/avg", "user_stat", {"key": "reward/avg"}),
        ("eval/a/b/reward/avg", "eval_reward_avg", {"set": "a/b"}),
        ("eval/a/user/reward/avg", "eval_user_stat", {"set": "a", "key": "reward/avg"}),
        ("eval/a/reward/length/max", "eval_reward_part_max", {"set": "a", "part": "length"}),
        ("eval/a/pass@4", "eval_pass_ratio", {"set": "a", "k": "4"}),
    ],
)
def test_names_that_users_choose_become_labels(key, metric, labels):
    stat, found = look_up(key)
    assert (stat.metric, found) == (metric, labels)


def test_series_grow_with_neither_steps_nor_pods_nor_users_keys(caplog):
    monitor, seen = Monitor("team", "job"), []
    for step in range(1, 61):
        made_up = {f"user/id{step}-{n}/avg": 1 for n in range(10)} | {f"reward/{step}-{n}/avg": 1 for n in range(4)}
        monitor.update(producers=step)
        monitor.step_done(step, 60, STEP | {"user/kept/avg": step, "reward/\ud800/avg": 1} | made_up, [])
        seen.append({*scrape(monitor), *(seen[-1] if seen else ())})
    assert seen[-1] == seen[10]
    names = [name for name, *_ in seen[-1]]
    assert (names.count("user_stat"), names.count("reward_part_avg")) == (MOST_NAMES["key"], MOST_NAMES["part"])
    assert (scrape(monitor)["user_stat", "kept/avg"], scrape(monitor)["unexported_keys",]) == (60, 15)
    assert caplog.text.count("metrics.jsonl only") == 1


def test_counters_cover_the_steps_between_scrapes_and_gauges_show_the_last():
    monitor = Monitor("team", "job")
    assert scrape(monitor)["failed_reward_calls_total",] == scrape(monitor)["tries_total", "failed"] == 0
    first = STEP | {"reward_errors/a": 2, "reward_errors/b": 1, "accelerator_seconds/producer": 16}
    monitor.step_done(1, 9, first, [LedgerEntry(0, "train", 0, "trained"), LedgerEntry(0, "train", 1, "filtered")])
    monitor.step_done(2, 9, STEP | {"reward/avg": 0.75, "time/step": 30}, [LedgerEntry(0, "train", 2, "trained")])
    monitor.try_ended(failed=True)
    series = scrape(monitor)
    expected = {
        ("step",): 2,
        ("reward_avg",): 0.75,
        ("remaining_seconds",): 7 * 16,
        ("generated_tokens_total",): 20,
        ("failed_reward_calls_total",): 3,
        ("tries_total", "failed"): 1,
        ("accelerator_seconds_total", "producer"): 16,
        ("settled_prompts_total", "trained"): 2,
        ("settled_prompts_total", "failed"): 0,
        ("step_duration_seconds_bucket", "25.0"): 1,
        ("step_duration_seconds_count",): 2,
        ("step_duration_seconds_sum",): 32,
    }
    assert {key: series[key] for key in expected} == expected
    assert ("reward_errors", "a") not in series


def test_a_resume_shows_the_last_evaluation_but_no_step_that_was_lost():
    monitor = Monitor("team", "job")
    monitor.step_done(5, 9, STEP, [])
    monitor.begin(make_spec(), [{"step": 2, "eval/test/reward/avg": 0.25} | STEP, {"step": 3} | STEP])
    series = scrape(monitor)
    assert (series["evaluated_step",], series["eval_reward_avg", "test"]) == (2, 0.25)
    assert ("reward_avg",) not in series
