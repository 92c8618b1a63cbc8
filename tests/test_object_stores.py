"""Run folders, data and reports on Google Cloud Storage and Azure Blob Storage, against their emulators."""

import json
from contextlib import nullcontext

import pytest

from rljob.driver.run_folder import Holder, Lease, RunFolder
from rljob.errors import Superseded, UserError
from rljob.storage import Folder
from support.runs import Command, assert_each_once, write_job
from support.simulated_runs import assert_reads_as_one_run, contents, interrupted, job, run, steps_with_files
from support.tiny import make_spec

pytestmark = pytest.mark.nightly


@pytest.fixture(params=["gcs", "azure"])
def store(request):
    return request.getfixturevalue(request.param)


async def test_a_run_is_stopped_resumed_pruned_and_extended(store):
    every_step = {"checkpoint": {"everySteps": 1, "keep": 2}}
    await interrupted(job(11, **every_step), store, 4)
    await run(job(11, **every_step), store)
    assert steps_with_files(store) == {"step-10", "step-11"}
    await run(job(12, **every_step), store)
    assert_reads_as_one_run(store, 12)
    assert set((Folder(store) / "attempts").sizes()) == {"1", "2", "3"}


def test_the_lease_and_the_fence_keep_a_second_driver_out(store):
    first = RunFolder(store)
    second = RunFolder(store)
    with Lease(first, Holder("first")).held(), pytest.raises(UserError, match="in use: first is running there"):
        Lease(second, Holder("second")).check_free()
    assert contents(store) == {}
    for folder in (first, second):
        folder.claim(make_spec(), "rows", 0)
    with pytest.raises(Superseded):
        first.note_checkpoint(1)


def test_a_mistyped_bucket_is_the_users_mistake(store):
    with pytest.raises(UserError, match=r"no bucket|container does not exist\. Give"):
        RunFolder(store.replace("://runs", "://nuns")).check_writable()


@pytest.mark.parametrize("ending", ["success", "failed"])
def test_a_move_on_azure_keeps_the_source_until_the_copy_has_succeeded(azure, monkeypatch, ending):
    from azure.storage.blob.aio import BlobClient

    statuses = ["pending", ending]  # the emulator copies at once
    get_properties = BlobClient.get_blob_properties

    async def slowly(blob, **options):
        properties = await get_properties(blob, **options)
        if properties.copy.status and statuses:
            properties.copy.status = statuses.pop(0)
        return properties

    monkeypatch.setattr(BlobClient, "get_blob_properties", slowly)
    folder = Folder(azure)
    folder.write("draft/weights", b"1")
    with pytest.raises(OSError, match="ended as failed") if ending == "failed" else nullcontext():
        folder.move("draft", "model")
    assert not statuses and folder.has("draft/weights") == (ending == "failed")


def test_a_real_run_reads_its_data_resumes_and_is_reported(store, tmp_path, tiny_model):
    for part in range(2):
        rows = [{"prompt": f"{n} + 1?", "answer": str(n + 1)} for n in range(5 * part, 5 * part + 5)]
        Folder(store).write(f"rows/{part}.jsonl", "\n".join(map(json.dumps, rows)).encode())
    manifest = write_job(tmp_path, tiny_model, data={"train": [{"path": f"{store}/rows"}]}, training={"steps": 2})
    output = f"{store}/run"
    Command(tmp_path, "run", manifest, "--output", output).finish()
    resumed = Command(tmp_path, "run", manifest, "--output", output, "--set", "training.steps=3").finish()
    assert "Resuming from step 2" in resumed.stderr and "Traceback" not in resumed.stderr
    assert_each_once(output, steps=3, prompts_per_step=2)
    assert {"config.json", "model.safetensors"} <= set((Folder(output) / "model").sizes())
    Command(tmp_path, "report", output, "--output", tmp_path / "report.html").finish()
    assert "letters" in (tmp_path / "report.html").read_text()
