"""What users wrote and stored with each release. Never edit those files: a later version must take them as they are."""

import json
import shutil

import pytest
from safetensors.numpy import load_file

from rljob.cli.results import export_step, write_report
from rljob.profiler.sweep import SweepFolder
from rljob_api.manifest import load_manifest
from support.released import RELEASES, own_hub, public_names
from support.runs import Command, assert_each_once, read_log

pytestmark = pytest.mark.parametrize("release", sorted(RELEASES.iterdir()), ids=lambda path: path.name)


@pytest.fixture
def stored(release, tmp_path):
    return shutil.copytree(release / "stored", tmp_path / "stored")


def test_its_names_are_all_still_there(release):
    now = public_names()
    for kind, names in json.loads((release / "names.json").read_text()).items():
        assert names and set(names) - set(now[kind]) == set(), kind


def test_its_manifests_load(release):
    manifests = [*(release / "examples").rglob("*.yaml"), release / "stored/sweep/job.yaml"]
    assert {load_manifest(path, []).kind for path in manifests} == {"RLJob", "RLProfile"}


def test_its_run_trains_on(stored):
    before = {name: read_log(stored / "run", name) for name in ("metrics.jsonl", "ledger.jsonl")}
    command = Command(stored, "run", "job.yaml", "--output=run", "--set=training.steps=3", env=own_hub(stored)).finish()
    assert "Resuming from step 2" in command.stderr and "untrained" not in command.stderr
    assert "They are skipped from here on" in command.stderr  # its evaluation prompt is a training row too
    assert_each_once(stored / "run", 3, 2)
    for name, lines in before.items():
        assert read_log(stored / "run", name)[: len(lines)] == lines
    last = read_log(stored / "run")[-1]
    assert "reward/environment/avg" in last and last["user/characters/avg"] > 0
    assert last["logprob_gap/avg"] < 1e-3


def test_its_checkpoint_exports_its_model(stored, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", own_hub(stored)["HF_HUB_CACHE"])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    export_step(str(stored / "run"), 2, str(stored / "exported"))
    old, new = (load_file(stored / name / "model.safetensors") for name in ("run/model", "exported"))
    assert old.keys() == new.keys() and all((old[name] == new[name]).all() for name in old)


@pytest.mark.parametrize(("name", "shown"), [("run", "Again."), ("sweep", "tiny")])
def test_its_folders_make_a_report(stored, name, shown):
    write_report([str(stored / name)], stored / "report.html")
    assert shown in (stored / "report.html").read_text()


def test_its_sweep_keeps_its_results(stored):
    results = SweepFolder(str(stored / "sweep")).results.values()
    assert [line["phase"] for line in results if line["tokens_per_second"]] == ["generate", "inference", "train"]
