"""`--sweep`, and `rljob sample` and `rljob eval` on what a sweep has trained."""

import json
import logging

import pytest
import yaml
from typer.testing import CliRunner

from rljob.cli import app
from rljob.cli.variants import run_variants, variants_of
from rljob.errors import UserError
from rljob_api.manifest import load_job
from support.runs import Command, read_log, write_job


@pytest.fixture
def job(tmp_path):
    return write_job(tmp_path, "org/model", storage={"persistentVolumeClaim": "runs", "path": "team/"})


def test_a_manifest_for_each_combination(job, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda number, handler: None)
    monkeypatch.setattr("logging.getLogger", lambda name=None: logging.Logger(name))
    sweeps = ["--sweep", "training.learningRate=1e-6,3e-6", "--sweep", 'rollout.stop=[],["a,b",c]']
    result = CliRunner().invoke(app, ["manifest", str(job), "--name", "lr", *sweeps])
    found = {each["metadata"]["name"]: each["spec"] for each in yaml.safe_load_all(result.stdout)}
    assert {name: (spec["training"]["learningRate"], spec["rollout"]["stop"]) for name, spec in found.items()} == {
        "lr-learningrate-1e-6-stop": (1e-6, []),
        "lr-learningrate-1e-6-stop-a-b-c": (1e-6, ["a,b", "c"]),
        "lr-learningrate-3e-6-stop": (3e-6, []),
        "lr-learningrate-3e-6-stop-a-b-c": (3e-6, ["a,b", "c"]),
    }
    assert all(spec["storage"]["path"] == f"team/{name}" and spec["code"]["files"] for name, spec in found.items())


def test_names_are_distinct_short_and_the_same_in_a_wider_sweep(job):
    texts = ["Yes.", "yes!", "long " * 20 + "a", "long " * 20 + "b"]
    few, many = (variants_of(job, [], [f"data.systemPrompt={','.join(some)}"], None) for some in (texts[2:3], texts))
    names = [variant.name for variant in many]
    assert len(set(names)) == 4 and max(map(len, names)) <= 47 and few[0].name == names[2]
    assert [load_job(job, variant.overrides).spec.data.system_prompt for variant in many] == texts


@pytest.mark.parametrize(
    ("sweeps", "message"),
    [
        (["training.seed"], "write FIELD=A,B"),
        (["training.seed=[1,2"], "write FIELD=A,B"),
        (["training.seed=1,1"], "has a value twice"),
        (["training.seed=1", "spec.training.seed=2"], "names a field twice"),
        (["training.sed=1,2"], "Did you mean seed"),
        (["training.steps=1,0"], "as small-steps-0: spec.training.steps is 0"),
        (["training.steps.x=1"], "^--sweep training.steps.x"),
        ([f"training.seed={','.join(map(str, range(101)))}"], "101 combinations"),
    ],
)
def test_mistakes(job, sweeps, message):
    with pytest.raises(UserError, match=message):
        variants_of(job, [], sweeps, None)


def test_a_run_that_fails_does_not_stop_the_others(job, monkeypatch):
    folders = []

    def run(manifest, output, **options):
        folders.append(output)
        if len(folders) == 1:
            raise UserError("It is in use.")

    monkeypatch.setattr("rljob.cli.api.run", run)
    with pytest.raises(UserError, match=r"1 of 2 runs failed.\n  small-seed-1: It is in use."):
        run_variants(job, variants_of(job, [], ["training.seed=1,2"], None), "s3://runs/", False, None, None)
    assert folders == ["s3://runs/small-seed-1", "s3://runs/small-seed-2"]


@pytest.mark.nightly
def test_a_swept_runs_checkpoint_is_evaluated_and_its_adapter_is_sampled(tmp_path, tiny_model):
    rows = [{"prompt": f"{n}?", "answer": "1", "kind": "ab"[n % 2]} for n in range(4)]
    own = {"maxNewTokens": 40, "temperature": 1, "topP": 0.9, "groupBy": "kind"}
    job = write_job(
        tmp_path,
        tiny_model,
        data={"eval": [{"name": "test", "rows": rows, "evaluation": own}]},
        rollout={"maxStaleness": 0, "maxEpisodeTokens": 40},
        training={"steps": 1, "learningRate": 0.05},
    )
    Command(tmp_path, "run", job, "--set", "model.lora.rank=2", "--sweep", "training.seed=0").finish()
    run = tmp_path / "runs/small-seed-0"
    before, after = read_log(run)
    assert after["length/max"] <= 8 and after["eval/test/length/max"] == 40
    assert before["eval/test/reward/avg"] != after["eval/test/reward/avg"]

    command = Command(tmp_path, "eval", job, "--model", run / "checkpoints/step-1", "--output", "all.jsonl").finish()
    values = json.loads(command.stdout)
    for key in ("eval/test/reward/avg", "eval/test/reward/stderr", "eval/test/kind=a/reward/avg"):
        assert values[key] == pytest.approx(after[key])
    assert [line["kind"] for line in read_log(tmp_path, "all.jsonl")] == list("abab")

    command = Command(tmp_path, "sample", job, "--model", run / "adapter", "--prompts", 2).finish()
    assert command.stdout.count("=== train, row") == 2 and command.stdout.count("* letters: ") == 8
    assert all(character.isprintable() or character in "\n\t" for character in command.stdout)
