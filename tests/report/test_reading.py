"""What the report makes of a folder, before any of it is drawn."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

from rljob.cli.results import write_report
from rljob.errors import UserError
from rljob.report import curves, episodes
from rljob.report import run as run_view
from rljob.report.curves import assess_learning
from rljob.report.page import names_of, read_folders
from rljob.report.series import series_of
from rljob.stats.catalogue import set_scores


def read(location):
    [run], _ = read_folders([location])
    return run


def verdict(rewards, evaluations=(), prompts=100):
    lines = [{"step": step, "reward/avg": reward} for step, reward in enumerate(rewards, 1)]
    for step, mean in enumerate(evaluations):
        stats = {"reward/avg": mean, "reward/min": 0, "reward/max": 1, "length/avg": 5, "tokens/generated": 5 * prompts}
        lines.append({"step": step * len(rewards)} | {f"eval/test/{key}": value for key, value in stats.items()})
    return assess_learning(curves.curves_of(lines), 1).headline


NOISE = np.random.default_rng(0).normal(0, 0.05, 60)
RISE = np.linspace(0.1, 0.8, 60) + NOISE


@pytest.mark.parametrize(
    ("rewards", "evaluations", "headline"),
    [
        (RISE, (), "Yes"),
        (RISE - 5, (), "Yes"),
        (RISE[::-1], (), "No:"),
        (0.5 + NOISE, (), "No clear change"),
        ([0.3] * 20, (), "No clear change"),
        (np.concatenate([RISE, RISE[::-3], RISE[:10]]), (), "Rose, then fell"),
        (RISE[:5], (), "Too early"),
        (RISE[:5], (0.1, 0.6), "Yes"),
        (0.5 + NOISE, (0.50, 0.56), "No clear change"),
        (RISE, (0.6, 0.2), "Mixed"),
        ([None] * 20, (), "Too early"),
    ],
)
def test_whether_a_run_learns(rewards, evaluations, headline):
    assert verdict(rewards, evaluations).startswith(headline)


def test_an_evaluation_of_few_prompts_proves_little():
    assert verdict([0.5] * 10, (0.25, 0.75), prompts=4) == "No clear change"


@pytest.mark.parametrize("steps", [8, 30, 1000])
def test_noise_is_rarely_taken_for_a_trend(steps):
    runs = np.random.default_rng(steps).binomial(4, 0.3, (200, steps)) / 4
    assert sum(verdict(rewards.tolist()) != "No clear change" for rewards in runs) <= 12


def test_a_long_curve_keeps_its_spikes_and_its_mean():
    values = [1e6 if step == 7777 else None if step < 100 else 1.0 for step in range(20_000)]
    points = curves.curves_of({"step": step, "x": value} for step, value in enumerate(values))["x"].points()
    assert len(points["steps"]) == curves.MAX_POINTS and points["steps"][-1] == 19_999
    assert points["values"][:3] == [None, None, 1]
    assert max(filter(None, points["highs"])) == 1e6
    assert 50 * sum(filter(None, points["values"])) == pytest.approx(sum(filter(None, values)))


def test_health_and_the_bottleneck_are_the_drivers(run_folder, tmp_path):
    healthy = read(run_folder(tmp_path / "healthy", extra={3: {"steps/skipped": 1, "grad_norm": None}}))
    assert (healthy.health.tone, healthy.bottleneck.headline) == ("good", "Generation")
    assert "non-finite gradients" in healthy.health.details[-1]
    # The first steps are what the last ones are held against, however long the run.
    collapse = {step: {"entropy/avg": 0.01} for step in range(50, 501)}
    sick = read(run_folder(tmp_path / "sick", [0.5] * 500, collapse))
    assert (sick.health.tone, sick.health.headline) == ("bad", "Entropy has collapsed")


def test_an_unfinished_run_may_end_in_half_a_line(run_folder, tmp_path):
    location = run_folder(tmp_path, [0.1, 0.2], finished=False)
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 3, "reward/a')
    assert read(location).facts[0] == "Unfinished, at step 2 of 30"


def test_a_broken_timeline_is_left_out(run_folder, tmp_path):
    (tmp_path / "trace.json").write_text("{")
    assert read(run_folder(tmp_path)).timeline is None


def test_the_ends_of_a_file_of_episodes(run_folder, episode, tmp_path):
    lines = [episode(number / 20, "Q", f"A{number}") for number in range(20)]
    lines += [episode(0.95, "Q", "A19"), episode(math.nan, "Q", "broken")]
    files = {f"step-{step}": lines for step in (1, *range(10, 200, 10))} | {"eval-step-0": [lines[0], lines[0]]}
    *training, evaluation = read(run_folder(tmp_path, episodes=files)).samples
    assert len(training) == episodes.MAX_FILES and (training[0].title, training[-1].title) == ("Step 190", "Step 1")
    assert [(each.messages[1].text, each.copies) for each in training[0].best[:2]] == [("A19", 2), ("A18", 1)]
    assert [each.reward for each in training[0].worst] == [0, 0.05, 0.1, 0.15, 0.2]
    assert (evaluation.title, len(evaluation.best), evaluation.worst) == ("Evaluation at step 0", 1, [])


def test_a_long_episode_keeps_its_start_and_its_end(run_folder, episode, tmp_path):
    texts = ["question " * 100, *["turn"] * 500, "start " + "x" * 10**6 + " answer"]
    [shown] = read(run_folder(tmp_path, episodes={"step-1": [episode(1, *texts)]})).samples[0].best
    assert len(shown.messages) == episodes.MAX_MESSAGES + 1
    assert sum(len(message.text) for message in shown.messages) < episodes.MAX_CHARACTERS + 100
    assert shown.messages[0].text == texts[0]
    assert shown.messages[-1].text.startswith("start") and shown.messages[-1].text.endswith("answer")


def test_a_tree_is_shown_branch_by_branch_and_a_large_one_is_cut(run_folder, episode, tmp_path):
    def tree(reward, count):
        line = episode(reward, "Q", "last")
        first = {"parent": None, "after": 0, "messages": line["messages"]}
        others = [{"parent": 0, "after": 1, "messages": [{"role": "assistant", "content": "other"}]}] * (count - 1)
        return line | {"branches": [first, *others], "rljob": line["rljob"] | {"branches": count}}

    lines = [tree(3, 2), tree(2, 100), episode(0, "Q", "A", branches="a column of the row's")]
    [file] = read(run_folder(tmp_path, episodes={"step-1": lines})).samples
    small, large = file.best
    titles = ["Branch 1: a new conversation", "Branch 2: after message 1 of branch 1"]
    assert [message.text for message in small.messages] == [titles[0], "Q", "last", titles[1], "other"]
    assert small.ending == "last" and "2 branches" in small.facts
    assert "[… 84 branches left out …]" in [message.text for message in large.messages]
    assert [message.text for message in file.worst[0].messages] == ["Q", "A"]


def test_a_large_timeline_is_cut_to_the_latest_work():
    every = [(1000 + 10 * step, 1008 + 10 * step) for step in range(1000)]
    tracks = {(f"producer {n}", phase): every for n in range(100) for phase in ("generate", "score")}
    tracks |= {("producer 100", "generate"): every[:1], ("consumer 0", "backward"): every, ("driver", "train"): every}
    tracks["consumer 0", "optimizer"] = [(end, end + 1) for _, end in every]
    drawn = run_view.timeline_of(tracks)
    # Phases that overlap get a row each, and those that take turns share one.
    assert drawn["rows"] == [label for n in range(4) for label in (f"producer {n}", "")] + ["consumer 0", "driver"]
    assert sum(len(spans) for _, spans in drawn["phases"]) == run_view.MAX_SPANS
    assert drawn["shown"] == [9998 - 80, 9998]
    assert "6 of 103 processes" in drawn["note"]


def test_folders_are_named_by_what_tells_them_apart():
    assert names_of(["/a/x/run", "/a/y/run", "s3://b/other", "/run"]) == ["x/run", "y/run", "other", "/run"]


def test_the_page_holds_none_of_the_specs_secrets(run_folder, tmp_path):
    secrets = {
        "env": [{"name": "TOKEN", "value": "hunter2"}],
        "rewards": [{"type": "http", "args": {"url": "http://127.0.0.1/?key=hunter2"}}],
        "data": {"train": [{"name": "web", "path": "http://127.0.0.1/rows.jsonl?signature=hunter2"}]},
    }
    write_report([run_folder(tmp_path / "run", **secrets)], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "training.promptsPerStep" in page and "hunter2" not in page


def test_a_run_on_s3(run_folder, episode, s3):
    run_folder(s3, episodes={"step-1": [episode(1, "Q", "A")]}, spans=[("consumer 0", "train", 1, 2)])
    run = read(s3 + "/")
    assert (run.learning.tone, len(run.samples), run.timeline["rows"]) == ("good", 1, ["consumer 0"])
    with pytest.raises(UserError, match="is no folder, or is empty"):
        read(s3 + "-typo")


@pytest.mark.parametrize(
    ("folder", "output", "message"),
    [
        ("nowhere", "report.html", "nowhere is no folder, or is empty"),
        ("runs/one/metrics.jsonl", "report.html", "metrics.jsonl is no folder"),
        ("runs", "report.html", r"has no run.json or profile.json. Did you mean .*runs/broken\?"),
        ("runs/one/attempts", "report.html", "has no run.json or profile.json. Name a folder"),
        ("runs/broken", "report.html", "Line 2 of .*metrics.jsonl is not a JSON object"),
        ("runs/foreign", "report.html", "run.json is not rljob's"),
        ("runs/sweep", "report.html", "is no sweep that this rljob can read"),
        ("runs/upgraded", "report.html", "has format 2, .* Upgrade rljob"),
        ("runs/one", "runs", "--output runs is not a local file"),
        ("runs/one", "s3://bucket/report.html", "is not a local file"),
        ("runs/one", "runs/one/run.json/report.html", "cannot be written"),
    ],
)
def test_mistakes(run_folder, tmp_path, monkeypatch, folder, output, message):
    monkeypatch.chdir(tmp_path)
    for name in ("one", "broken", "foreign"):
        run_folder(f"runs/{name}")
    Path("runs/broken/metrics.jsonl").write_text('{"step": 1}\noops\n{"step": 2}\n')
    Path("runs/foreign/run.json").write_text("[]")
    for name, record in (("sweep", {}), ("upgraded", {"formatVersion": 2})):
        Path("runs", name).mkdir()
        Path("runs", name, "profile.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match=message):
        write_report([folder], Path(output))
    assert not Path("report.html").exists()


def test_an_evaluation_is_not_shown_without_its_failed_prompts():
    def line(step, mean, scored, failed):
        stats = {"groups/failed": failed, "episodes": scored, "length/avg": 1, "tokens/generated": scored}
        stats |= {"reward/avg": mean, "reward/min": 0, "reward/max": 1} if scored else {}
        return {"step": step} | {f"eval/test/{key}": value for key, value in stats.items()}

    lines = [line(0, 0.3, 1000, 0), line(5, 0.6, 400, 600), line(9, None, 0, 1000)]
    assert list(map(str, set_scores(lines, 1)["test"])) == [
        "0.300",
        "0.600 (600 of 1,000 prompts failed and are left out)",
        "none (all 1,000 prompts failed)",
    ]
    judged = assess_learning(curves.curves_of(lines[:2]), 1)
    assert not judged.headline.startswith("Yes")
    assert "Prompts of test failed, and its reward leaves them out: 600 at step 5." in judged.details
    clean, failing = (curves.charts_for([curves.curves_of(lines[:count])])["Learning"] for count in (1, 2))
    assert [chart["title"].split()[0] for chart in clean + failing] == ["Evaluation", "Evaluation", "Failed"]


def test_only_other_seeds_of_the_same_job_are_one_series(run_folder, tmp_path):
    def reward(**args):
        return {"rewards": [{"type": "python", "function": "scoring:score", "args": args}]}

    jobs = {
        "a-1": {"training": {"seed": 1}} | reward(),
        "a-2": {"training": {"seed": 2}, "tracking": {"episodes": {"limit": 0}}} | reward(),
        "again": {"training": {"seed": 2}} | reward(),
        "hidden": {"training": {"seed": 3}} | reward(weight=2),  # which the page does not show
        "wider": {"training": {"seed": 4}, "consumers": {"replicas": 2}} | reward(),
    }
    runs, _ = read_folders([run_folder(tmp_path / name, [0.5], **sections) for name, sections in jobs.items()])
    assert [series.name for series in series_of(runs)] == ["a-*", "again", "hidden", "wider"]


def test_an_evaluation_is_judged_by_its_own_standard_error():
    def judged(error):
        stats = {"reward/min": 0, "reward/max": 1, "reward/stderr": error, "prompts": 100}
        ends = [(0, stats | {"reward/avg": 0.4}), (9, stats | {"reward/avg": 0.5})]
        lines = [{"step": step} | {f"eval/test/{key}": value for key, value in own.items()} for step, own in ends]
        return assess_learning(curves.curves_of(lines), 1)

    assert judged(0.01).headline.startswith("Yes") and not judged(0.04).headline.startswith("Yes")
    assert judged(0.01).details == ["Evaluation on test: 0.4 ± 0.01 → 0.5 ± 0.01 (steps 0 and 9)"]


@pytest.mark.parametrize(("losses", "headline"), [(2 - RISE, "Yes: the loss falls"), (RISE, "No: the loss rises")])
def test_a_supervised_run_is_judged_by_its_loss(losses, headline):
    found = curves.curves_of({"step": step, "loss": loss} for step, loss in enumerate(losses, 1))
    assert assess_learning(found, 1, "loss", "loss").headline == headline
    assert [chart["title"] for chart in curves.charts_for([found])["Learning"]] == ["Loss"]
