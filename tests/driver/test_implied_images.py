"""Qwen3.5 and Gemma 3 outside the trainer, where an `imagesField` implies `model.images`."""

import json
import shutil
from pathlib import Path

import pytest

from rljob.cli.score import _opened_reasoning
from rljob.driver.changes import job_record
from rljob.driver.preflight import preflight
from rljob.driver.resuming import check_same_run
from rljob.driver.run_folder import RunFolder
from rljob.errors import UserError
from rljob.profiler.preflight import prepare
from rljob_api.profile import ProfileSpec
from support.ranks import with_model
from support.tiny import make_spec, spec_fields
from support.tiny_vision import write_image_model

DATA = {"train": [{"rows": [{"prompt": "?", "answer": "1", "image": None}]}], "imagesField": "image"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_image_model(tmp_path_factory.mktemp("model"), "qwen3_5")


def test_a_run_that_began_on_text_beside_an_images_field_resumes_so(folder, tmp_path):
    spec = make_spec(folder, data=DATA)
    plan = preflight(spec, None)
    assert plan.spec.model.images
    released = json.loads(max(Path(__file__).parents[1].glob("releases/**/run.json")).read_text())
    run = RunFolder(str(tmp_path))
    run.record = released | job_record(spec, plan.provenance) | {"finished": None, "dataSeed": plan.data_seed}
    run.record["dataFingerprint"] = plan.data.train.fingerprint
    resumed = preflight(spec, None, run)
    assert not resumed.spec.model.images
    check_same_run(resumed, run)


def test_scoring_reads_the_template_as_a_run_does(folder, caplog):
    _opened_reasoning(with_model(make_spec(folder, data=DATA), imageProcessorArgs={"do_rescale": True}))
    assert "cannot be read" not in caplog.text


def test_a_sweep_shows_images_whichever_dataset_has_them(folder):
    rows = DATA["train"][0]
    datasets = [{"name": "a", "source": rows | {"imagesField": "image"}}, {"name": "b", "source": rows}]
    plan = prepare(ProfileSpec.model_validate(spec_fields(folder, sweep={"datasets": datasets})), None)
    assert all(setup.spec.model.images for setup in plan.setups)


def test_a_folder_without_its_processor_is_refused_in_the_preflight(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model", ignore=shutil.ignore_patterns("*processor_config.json"))
    with pytest.raises(UserError, match="cannot load the image processor"):
        preflight(make_spec(str(copy), data=DATA), None)
