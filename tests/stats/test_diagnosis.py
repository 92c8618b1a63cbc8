"""The bottleneck and the health warnings."""

import csv
import logging
import random
import re
from itertools import groupby
from pathlib import Path

import pytest
from rich.console import Console
from rich.spinner import Spinner

from rljob.cli.display import _progress_line, live_progress
from rljob.driver.status import QUIET_STEPS, Monitor
from rljob.stats.diagnosis import CAUSES, CHECKS, RECENT, diagnose
from rljob_api.schema import crd
from support.tiny import make_spec

HEALTHY = {
    "time/step": 10,
    "time/train": 9,
    "time/consumer_idle": 1,
    "time/producer_idle": 1,
    "time/generate": 4,
    "time/score": 0.1,
    "time/publish": 0.2,
    "time/load": 0.1,
    "reward/avg": 0.7,
    "reward/min": 0,
    "reward/max": 1,
    "accuracy": 0.7,
    "length/avg": 9,
    "tokens/generated": 99,
    "groups/trained": 16,
    "groups/filtered": 0,
    "groups/failed": 0,
    "groups/no_advantage": 4,
    "entropy/avg": 0.6,
    "logprob_gap/avg": 0.01,
    "grad_norm": 1,
    "steps/skipped": 0,
    "stop/max_new_tokens": 0.1,
}
WAITING = {"time/train": 3, "time/consumer_idle": 7, "time/producer_idle": 0}
QUICK = {"time/generate": 0.01, "time/score": 0.001, "time/publish": 0.03, "time/load": 0.01}
IN_TURNS = {"rollout": {"maxStaleness": 0}}
COLOCATED = {"producers": {"colocate": True}}
BOTTLENECKS = [
    ({}, {}, "none", "add to both"),
    ({"time/producer_idle": 6}, {}, "training", "90% of the time, and producers are idle for 60%"),
    ({"time/producer_idle": 9}, IN_TURNS, "training", "maxStaleness: 1"),
    (WAITING, {}, "generation", "70% of the time. Add producers"),
    (WAITING, COLOCATED, "generation", "Add consumers"),
    (WAITING | {"time/producer_idle": 4}, {}, "generation", "Raise rollout.maxStaleness"),
    (WAITING | {"time/score": 5}, {}, "rewards", "5.0 s"),
    (WAITING | {"time/tools": 5}, {}, "tools", "5.0 s"),
    (WAITING | {"groups/filtered": 48}, {}, "filter", "75% of groups"),
    (WAITING | {"time/publish": 3, "time/load": 2}, {}, "weights", "5.0 s"),
    (WAITING | {"time/producer_idle": 7.5}, {}, "generation", "Long episodes"),
    (WAITING | {"time/producer_idle": 8, "time/publish": 4, "time/load": 3}, {}, "weights", "7.0 s"),
    ({"time/train": 1, "time/producer_idle": 8.5, "time/publish_wait": 8}, {}, "weights", "up for 80%"),
    (WAITING | QUICK | {"time/score": 5}, {}, "rewards", "5.0 s"),
    (QUICK | {"time/step": 0.1, "time/train": 0.02, "time/consumer_idle": 0.07}, IN_TURNS, "weights", "takes 40 ms"),
    (WAITING | {"time/publish": 3, "time/load": 2, "time/score": 6}, {}, "rewards", "6.0 s"),
    ({"time/checkpoint": 4}, {}, "checkpoints", "40%"),
]
WARNINGS = {
    "non_finite": {"steps/skipped": 1, "grad_norm": None},
    "reward_collapse": {"reward/avg": 0.1},
    "failing_rewards": {"reward_errors/judge": 3},
    "failing_groups": {"groups/failed": 2},
    "logprob_gap": {"logprob_gap/avg": 0.2},
    "entropy_collapse": {"entropy/avg": 0.01},
    "entropy_explosion": {"entropy/avg": 6},
    "no_signal": {"groups/no_advantage": 16},
    "failing_tools": {"tool_calls/avg": 2, "tool_errors/avg": 1.5},
    "cut_off": {"stop/max_new_tokens": 0.8},
    "failing_episodes": {"episodes/retried": 20, "episodes": 128},
    "stale_tokens": {"tokens/stale": 300, "tokens/generated": 1000},
}


def assert_names_real_fields(text):
    for path in re.findall(r"\b[a-z]+(?:\.[a-zA-Z]+)+", text):
        node = crd("RLJob")["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
        for name in path.split("."):
            node = node["properties"][name]


def test_the_tables_cover_everything():
    assert ({case[2] for case in BOTTLENECKS}, set(WARNINGS)) == (set(CAUSES), set(CHECKS))


@pytest.mark.parametrize(("figures", "sections", "cause", "words"), BOTTLENECKS)
def test_the_bottleneck_ignores_the_first_step(figures, sections, cause, words):
    starting = HEALTHY | {"time/step": 900, "time/consumer_idle": 890}
    found = diagnose([{"step": 0}, starting, HEALTHY | figures], make_spec(**sections))
    assert found.bottleneck.code == cause and words in found.bottleneck.text
    assert_names_real_fields(found.bottleneck.text)


def causes_over(lines, spec=None):
    """The bottleneck after each step, as the driver would name it."""
    found = None
    return [(found := diagnose(lines[:end], spec, found)).bottleneck.title for end in range(1, len(lines) + 1)]


ODD_STEPS = {
    "a recovery": [{"time/step": 200, "time/consumer_idle": 190, "time/producer_idle": 180}],
    "no producers": [
        {"time/step": 90, "time/consumer_idle": 82, "time/score": 60, "time/load": 40},
        {"time/step": 60, "time/consumer_idle": 50, "time/score": 50},
    ],
    "a new producer": [{"time/score": 90, "time/load": 40}, {"time/score": 50}],
    "one export": [{"time/step": 300, "time/checkpoint": 290, "time/producer_idle": 280}],
    "a compilation": [{"time/step": 400, "time/train": 399, "time/producer_idle": 390}],
}


@pytest.mark.parametrize("odd", ODD_STEPS)
@pytest.mark.parametrize("usual", [{}, WAITING, {"time/producer_idle": 6}], ids=["none", "generation", "training"])
@pytest.mark.parametrize("before", [6, 40])
def test_odd_steps_do_not_move_the_bottleneck(odd, usual, before):
    line = HEALTHY | usual
    lines = [line] * before + [line | figures for figures in ODD_STEPS[odd]] + [line] * 25
    assert len(set(causes_over(lines))) == 1


def test_a_real_run_in_a_near_tie_keeps_its_bottleneck_through_two_losses():
    """The times of a two-layer model on two cores. Step 52 waited for a killed producer, and 101 follows a restart."""
    with Path(__file__).with_name("recorded_steps.csv").open() as file:
        lines = [{key: float(value) for key, value in row.items() if value} for row in csv.DictReader(file)]
    monitor = Monitor("", "job")
    causes = []
    seconds_per_step = []
    for step, line in enumerate(lines, 1):
        monitor.step_done(step, step + 1000, line | {"length/avg": 8, "grad_norm": 1}, [])
        causes.append(monitor.progress.diagnosis.bottleneck.title)
        seconds_per_step.append(monitor.progress.remaining_seconds / 1000)
    assert [cause for cause, _ in groupby(causes)] == ["Training", "Generation"]
    assert set(causes[30:]) == {"Generation"}
    assert (
        lines[51]["time/step"] > 50 * seconds_per_step[50] and max(seconds_per_step[51:]) < 1.5 * seconds_per_step[50]
    )


def test_a_near_tie_does_not_flap():
    dice = random.Random(0)
    lines = [HEALTHY | WAITING | {"time/score": dice.uniform(3, 5)} for _ in range(150)]
    without_memory = {diagnose(lines[:end]).bottleneck.title for end in range(RECENT, len(lines))}
    assert without_memory == {"Rewards", "Generation"} and len(set(causes_over(lines)[RECENT:])) == 1


@pytest.mark.parametrize(
    ("every", "figures", "cause"),
    [
        (4, {"time/consumer_idle": 41}, "Generation"),
        (8, {"time/consumer_idle": 41}, "Generation"),
        (30, {"time/step": 210, "time/checkpoint": 200}, "Checkpoints"),
    ],
)
def test_long_steps_that_recur_are_the_runs_pace(every, figures, cause):
    lines = ([HEALTHY] * (every - 1) + [HEALTHY | {"time/step": 50} | figures]) * (150 // every)
    assert set(causes_over(lines)[-RECENT:]) == {cause}


def test_a_lasting_change_is_named_within_a_few_steps():
    slow_reward = HEALTHY | {"time/step": 40, "time/consumer_idle": 31, "time/score": 30}
    causes = causes_over([HEALTHY] * 60 + [slow_reward] * 15)
    assert (causes[59], causes[-1]) == ("None", "Rewards")
    assert set(causes) == {"None", "Rewards"}


def warnings_of(lines):
    return {warning.code: warning.text for warning in diagnose(lines).warnings}


@pytest.mark.parametrize("check", WARNINGS)
def test_each_warning_comes_alone_and_goes(check):
    lines = [HEALTHY] * 300 + [HEALTHY | WARNINGS[check]] * 5
    warnings = warnings_of(lines)
    assert list(warnings) == [check]
    assert_names_real_fields(warnings[check])
    assert diagnose(lines + [HEALTHY] * 5).warnings == []


@pytest.mark.parametrize(("prompts", "chance"), [(8, 0.5), (8, 0.03), (4, 0.2), (16, 0.98)])
def test_the_noise_of_small_steps_is_seldom_taken_for_a_collapse(prompts, chance):
    dice = random.Random(0)
    rewards = [sum(dice.random() < chance for _ in range(prompts)) / prompts for _ in range(400)]
    lines = [HEALTHY | {"reward/avg": reward, "groups/trained": prompts} for reward in rewards]
    assert sum("reward_collapse" in warnings_of(lines[:end]) for end in range(0, 400, 4)) <= 1


@pytest.mark.parametrize(("clipped", "advice"), [(0, "entropyBonus"), (0.01, "clipHigh")])
def test_a_wider_clip_is_advised_only_where_the_clip_acts(clipped, advice):
    lines = [HEALTHY] * 5 + [HEALTHY | {"entropy/avg": 0.01, "clip_fraction": clipped}] * 5
    assert warnings_of(lines)["entropy_collapse"].endswith(f"algorithm.loss.{advice}.")


def test_missing_and_non_finite_figures_are_no_error():
    assert diagnose([]).bottleneck is diagnose([{"step": 0}]).bottleneck is None
    for value in (None, float("nan"), 0):
        assert diagnose([dict.fromkeys(HEALTHY, value) | {"time/step": 1}] * 12).warnings == []


@pytest.mark.parametrize("is_terminal", [False, True])
def test_the_progress_line_is_for_a_terminal_only(is_terminal, capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(Console, "is_terminal", is_terminal)
    with live_progress(Monitor("", "job")):
        pass
    shown = capsys.readouterr().err
    assert "Checking" in shown if is_terminal else shown == ""


def test_findings_are_logged_when_they_change_and_shown_while_they_hold(caplog):
    caplog.set_level(logging.INFO)
    monitor, failing = Monitor("", "job"), HEALTHY | WAITING | {"reward_errors/[b]judge": 20}
    for step, values in enumerate([failing, *[HEALTHY | WAITING] * 6, failing], 1):
        monitor.step_done(step, 99, values, [])
    assert monitor.progress.bottleneck.startswith("Generation: ") and len(monitor.progress.warnings) == 1
    console = Console(width=200)
    with console.capture() as shown:
        console.print(_progress_line(monitor, Spinner("dots")))
    assert "Generation: consumers wait" in shown.get() and "most of them of [b]judge" in shown.get()
    assert b'rljob_warning{check="failing_rewards",namespace="",rljob="job"} 1.0' in monitor.exporter.render()

    for step in range(9, 10 + RECENT):
        monitor.step_done(step, 99, HEALTHY, [])
    told = [message.partition(":")[0] for message in caplog.messages if not message.startswith("Step")]
    assert told == [
        "Rewards are failing",
        "Bottleneck - Generation",
        f'The warning "Rewards are failing" has not applied for {QUIET_STEPS} steps.',
        "Bottleneck - None",
    ]
    assert monitor.progress.warnings == []


def test_falling_entropy_is_no_warning_in_sft():
    lines = [HEALTHY | {"entropy/avg": entropy} for entropy in [2] * 20 + [0.01] * 20]
    assert [each.code for each in diagnose(lines).warnings] == ["entropy_collapse"]
    assert not diagnose(lines, make_spec("model", algorithm={"name": "sft"})).warnings
