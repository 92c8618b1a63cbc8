"""A user's mistake is one message and exit code 2, before Ray starts."""

import json
import logging
import os
import shutil
import sys
from importlib.metadata import version

import psutil
import pytest
import yaml
from typer.testing import CliRunner

from rljob.cli import app
from rljob.cli.launch import fitted, only_producing
from rljob.driver.preflight import preflight
from rljob.driver.run_folder import Holder, Lease, RunFolder
from rljob_api.driver import MANAGED_ENV, OUTCOME_ENV, Outcome
from rljob_api.manifest import load_job
from support.runs import LETTERS, write_job
from support.simulated_runs import contents
from support.tiny import make_spec, write_model


@pytest.fixture
def job(tmp_path, tiny_model):
    return write_job(tmp_path, tiny_model)


@pytest.fixture
def rljob(tmp_path, monkeypatch):
    """Calls a command in this process, where Ray cannot be imported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr("signal.signal", lambda number, handler: None)
    monkeypatch.setattr("logging.getLogger", lambda name=None: logging.Logger(name))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)))


def assert_refused(result, *words):
    assert (result.exit_code, result.stdout) == (2, ""), result.stderr
    assert result.stderr.count("Error: ") == 1 and "Traceback" not in result.stderr
    assert [word for word in words if word not in result.stderr] == [], result.stderr


@pytest.mark.parametrize("command", ["run", "check"])
@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("training.stepz=5", ["training.stepz", "Did you mean steps?"]),
        ("data.train=[{path: nowhere.jsonl}]", ["data.train[0]", "nowhere.jsonl"]),
        ("data.promptField=question", ["question", "prompt"]),
        ("rewards[0].function=absent:score", ["rewards[0].function", "absent"]),
        ("model.name=nobody/no-such-model", ["model.name", "nobody/no-such-model"]),
    ],
)
def test_a_mistake_in_the_job(rljob, job, tmp_path, command, override, words):
    assert_refused(rljob(command, job, "--set", override), *words)
    assert not (tmp_path / "runs").exists()


def test_a_filter_on_a_part_that_no_reward_has(rljob, job):
    overrides = ["--set", "rewards=[{type: exact}]", "--set", "algorithm.filter={reward: exakt, above: 0}"]
    assert_refused(rljob("run", job, *overrides), "algorithm.filter.reward", "exakt", "exact")


def test_gpus_that_are_not_here(rljob, job):
    assert_refused(rljob("run", job, "--set", "consumers.gpus=64"), "64 GPUs", "--fit")


def test_an_address_that_is_no_head(rljob, job):
    assert_refused(rljob("run", job, "--address", "http://head:8265"), "--address", "HOST:PORT")


def test_a_folder_of_another_run_is_refused_with_what_differs(rljob, job, tmp_path):
    plan = preflight(load_job(job).spec, str(tmp_path))
    RunFolder("old").claim(plan.spec, plan.data.train.fingerprint, 0)
    before = (tmp_path / "old/run.json").read_text()
    changes = ["--set", "data.train[0].limit=3", "--set", "model.configOverrides.rms_norm_eps=0.1"]
    assert_refused(rljob("run", job, "--output", "old", *changes), "model.configOverrides", "data.train")
    assert (tmp_path / "old/run.json").read_text() == before


def finish_in(folder, job):
    run = RunFolder(folder)
    plan = preflight(load_job(job).spec, str(job.parent), run)
    run.claim(plan.spec, plan.data.train.fingerprint, 0, plan.provenance)
    run.root.write("model/config.json", b"{}")
    run.finish(step=3, prompts=6)
    return run


def test_a_finished_folder_of_another_job_is_refused_in_the_same_words_on_a_cluster(rljob, job, tmp_path, monkeypatch):
    finish_in("old", job)
    before = contents("old")
    (tmp_path / "scoring.py").write_text(LETTERS.replace("/ 8", "+ 100"))
    monkeypatch.setenv(MANAGED_ENV, "1")
    monkeypatch.setenv(OUTCOME_ENV, str(tmp_path / "outcome"))
    result = rljob("run", job, "--output", "old", "--set", "training.learningRate=0.5")
    assert_refused(result, "scoring.py has been edited", "training.learningRate is 0.001 there and 0.5 here")
    outcome = Outcome.model_validate_json((tmp_path / "outcome").read_bytes())
    assert outcome.message in result.stderr and outcome.progress.model_path is None
    assert contents("old") == before and before["code/attempt-1/scoring.py"] == LETTERS.encode()


def test_a_folder_with_a_live_run_is_refused(rljob, job):
    with Lease(RunFolder("busy"), Holder("another job")).held():
        assert_refused(rljob("run", job, "--output", "busy"), "busy is in use: another job", f"process {os.getpid()}")


def test_replaced_weights_are_neither_resumed_nor_exported(rljob, tiny_model, tmp_path):
    job = write_job(tmp_path, str(shutil.copytree(tiny_model, tmp_path / "base")))
    run = finish_in("old", job)
    manifest = {"formatVersion": 1, "folder": "attempt-1", "files": {}, "cursor": 6, "unsettled": []}
    run.root.write("checkpoints/step-3/manifest.json", json.dumps(manifest).encode())
    write_model(tmp_path / "base", seed=1)
    assert_refused(rljob("run", job, "--output", "old", "--set", "training.steps=9"), "holds other weights")
    assert_refused(rljob("export", "old", "--output", "merged"), f"{tmp_path}/base", "holds other weights")


def test_a_disk_with_no_room_for_a_checkpoint_is_refused(rljob, job, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: psutil.disk_usage(path)._replace(free=3_000_000))
    assert_refused(rljob("run", job), "runs/small has 3.0 MB free", "A checkpoint takes 2.8 MB", "the model 921.1 kB")
    assert contents("runs") == {}


def test_data_that_was_read_before_and_cannot_be_fetched_now_is_worth_a_retry(rljob, job, tmp_path, monkeypatch):
    def outage(*arguments, **options):
        raise TimeoutError("the store does not answer")

    (tmp_path / "rows.jsonl").write_text('{"prompt": "1 + 1?"}')
    source = f"data.train=[{{path: 'file://{tmp_path}/rows.jsonl'}}]"
    plan = preflight(load_job(job, [source]).spec, str(tmp_path))
    RunFolder("old").claim(plan.spec, plan.data.train.fingerprint, 0)
    monkeypatch.setattr(
        "fsspec.implementations.local.LocalFileSystem.isfile", lambda self, path: "rows" in path and outage()
    )
    assert_refused(rljob("run", job, "--output", "new", "--set", source), "does not answer")
    assert rljob("run", job, "--output", "old", "--set", source).exit_code == 1


def test_a_finished_run_without_its_last_checkpoint_is_not_trained_over(rljob, job, tmp_path):
    finish_in("old", job)
    assert_refused(rljob("run", job, "--output", "old", "--set", "training.steps=9"), "no whole checkpoint")


@pytest.mark.parametrize("output", ["s4://bucket/run", "job.yaml/run"])
def test_an_output_that_is_no_folder(rljob, job, output):
    assert_refused(rljob("run", job, "--output", output), output)


def test_a_folder_with_someone_elses_model_is_left_alone(rljob, job, tmp_path):
    (tmp_path / "mine/model").mkdir(parents=True)
    assert_refused(rljob("run", job, "--output", "mine"), "holds model but no run.json")


def test_the_operator_gets_the_message_within_its_limit(rljob, job, tmp_path, monkeypatch):
    monkeypatch.setenv(OUTCOME_ENV, str(tmp_path / "outcome"))
    rljob("run", job, "--set", f"checkpoint.resumeFrom=/{'é/' * 500}", "--set", "model.name=/" + "\U0001f600/" * 500)
    text = (tmp_path / "outcome").read_bytes()
    assert len(text) <= 4096 and Outcome.model_validate_json(text).message


def test_check_shows_the_first_rows_on_stdout(rljob, job):
    result = rljob("check", job, "--show", 2, "--set", "data.systemPrompt=Be brief.")
    assert [json.loads(line) for line in result.stdout.splitlines()] == [
        {
            "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}],
            "answer": answer,
        }
        for prompt, answer in (("0 + 1?", "1"), ("1 + 1?", "2"))
    ]


def test_manifest_inlines_local_modules_and_keeps_text_as_text(rljob, job, monkeypatch):
    told = []
    monkeypatch.setattr("rljob.cli.manifest.log.info", lambda text, *values: told.append(text % values))
    result = rljob("manifest", job, "--name", "other", "--set", 'rollout.stop=["1e3", "y", "on"]')
    document = yaml.safe_load(result.stdout)
    assert document["metadata"] == {"name": "other"}
    assert told[0].startswith("Inlined scoring.py.")
    assert document["spec"]["code"] == {"files": {"scoring.py": LETTERS}}
    assert "- '1e3'\n    - 'y'\n    - 'on'\n" in result.stdout


@pytest.mark.parametrize(("available", "gpus"), [(0, (0, 0)), (2, (1, 1)), (4, (3, 1))])
def test_fit_keeps_the_roles_in_proportion(available, gpus):
    consumers = {"gpus": 2, "parallelism": {"tensor": 2}}
    spec = make_spec(producers={"replicas": 6, "gpus": 1}, consumers=consumers)
    small = fitted(spec, available)
    assert (small.producers.replicas * small.producers.gpus, small.consumers.replicas * small.consumers.gpus) == gpus
    assert fitted(spec, 8) == spec


def test_fit_colocates_on_one_accelerator_and_moves_the_other_roles_inside():
    sections = {"producers": {"gpus": 1}, "consumers": {"gpus": 2}, "critic": {"role": {"gpus": 1}}}
    small = fitted(make_spec(**sections, rollout={"maxStaleness": 2}), 1)
    assert (small.producers.colocate, small.staleness_bound) == (True, 0)
    assert {role: pods.gpus for role, pods in small.worker_roles.items()} == {"consumer": 1}
    assert {role: pods.gpus for role, pods in only_producing(small).worker_roles.items()} == {
        "producer": 1,
        "consumer": 0,
    }


def test_offload_follows_colocation():
    spec = make_spec(producers={"colocate": True, "offload": True}, consumers={"gpus": 8})
    assert fitted(spec, 1).producers.offload and not only_producing(spec).producers.offload


def test_the_version_needs_no_command(rljob):
    assert rljob("--version").stdout == f"rljob {version('rljob')}\n"


def test_fitting_to_a_machine_without_accelerators_says_so(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("rljob"), "propagate", True)
    caplog.set_level(logging.INFO, "rljob")
    fitted(make_spec(producers={"colocate": True}, consumers={"gpus": 8}), 0)
    assert "take turns on the CPU" in caplog.text
