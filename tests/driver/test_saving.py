"""Saving to a folder that cannot be written for a while, on simulated workers."""

import asyncio
import errno
import json

import pytest

from rljob.errors import GroupFailed, Interrupted, UserError
from rljob.storage import Folder
from support.simulated_runs import assert_reads_as_one_run, at_step, job, record, run
from support.simulated_workers import Cluster

pytestmark = pytest.mark.timeout(60)


class FullDisk:
    """Refuses the next `left` writes and moves whose path has `part` in it."""

    def __init__(self, monkeypatch):
        self.part = ""
        self.left = 0
        self.on_refusal = lambda: None
        for method in ("write", "move"):
            monkeypatch.setattr(Folder, method, self._guarded(getattr(Folder, method)))

    def fill(self, part, times=10**9):
        self.part = part
        self.left = times

    def _guarded(self, method):
        def guarded(folder, name, *arguments):
            if self.left and self.part in f"{folder.url}/{name}":
                self.left -= 1
                self.on_refusal()
                raise OSError(errno.ENOSPC, "No space left on device")
            return method(folder, name, *arguments)

        return guarded


@pytest.fixture
def disk(monkeypatch):
    monkeypatch.setattr("rljob.driver.checkpointer.RETRY_SECONDS", (0.005, 0.02))
    return FullDisk(monkeypatch)


@pytest.mark.parametrize(
    ("part", "words"),
    [
        ("/shards/", "the checkpoint to {}/checkpoints/step-3"),
        ("/manifest.json", "the checkpoint to {}/checkpoints/step-3"),
        ("/model/", "the model to {}/model"),
        ("/exports/", "the model to {}/exports/step-3"),
        ("/out/metrics.jsonl", "the logs and run.json to {}"),
        ("/run.json", "the logs and run.json to {}"),
    ],
)
async def test_the_last_save_is_tried_until_it_works(tmp_path, disk, caplog, part, words):
    folder = tmp_path / "out"
    await run(job(3, checkpoint={"exportEverySteps": 3}), folder, at_step(3, lambda _: disk.fill(part, 4)))
    assert_reads_as_one_run(folder, 3)
    assert (folder / "checkpoints/step-3/manifest.json").exists() and (folder / "exports/step-3/state").exists()
    assert record(folder)["finished"]["step"] == 3
    assert f"Cannot write {words.format(folder)}: [Errno 28] No space left on device. The weights" in caplog.text


async def test_a_signal_ends_the_wait_and_what_fits_is_kept(tmp_path, disk, caplog):
    stop = asyncio.Event()
    disk.fill("/shards/")
    running = asyncio.create_task(run(job(3), tmp_path, stop=stop))
    while "Trying again" not in caplog.text:
        await asyncio.sleep(0.01)
    stop.set()
    with pytest.raises(Interrupted):
        await running
    assert "Giving up. The run has no checkpoint." in caplog.text
    assert json.loads((tmp_path / "model/state").read_text()) == [1, 2, 3] and not record(tmp_path)["finished"]


@pytest.mark.parametrize(("failures", "is_saved"), [(3, True), (10**9, False)])
async def test_the_save_at_a_stop_is_tried_for_the_grace_period(tmp_path, disk, failures, is_saved):
    stop = asyncio.Event()
    disk.fill("/shards/", failures)
    plan = job(terminationGracePeriodSeconds=30 if is_saved else 1)
    with pytest.raises(Interrupted):
        await run(plan, tmp_path, at_step(2, lambda _: stop.set()), stop)
    assert (tmp_path / "checkpoints/step-2/manifest.json").exists() == is_saved


async def test_the_save_after_an_error_is_tried_again_too(tmp_path, disk):
    async def score(task, producer):
        if task.prompt.fields["position"] >= 4:
            raise GroupFailed("no judge")
        return (0, 1)

    disk.fill("/shards/", 3)
    with pytest.raises(UserError, match="no judge"):
        await run(job(rollout={"maxStaleness": 0}), tmp_path, Cluster(score=score))
    assert (tmp_path / "checkpoints/step-2/manifest.json").exists()


async def test_a_checkpoint_that_failed_is_tried_again_soon_and_says_what_there_is(tmp_path, disk, caplog, monkeypatch):
    async def on_step(step, consumers):
        await asyncio.sleep(0.1)

    monkeypatch.setattr("rljob.driver.checkpointer.CHECKPOINT_RETRY_SECONDS", 0)
    disk.fill("/shards/", 1)
    await run(job(7, checkpoint={"everySteps": 4, "keep": 9}), tmp_path, Cluster(on_step=on_step))
    assert (
        f"{tmp_path}/checkpoints/step-4: [Errno 28] No space left on device. The run has no checkpoint." in caplog.text
    )
    assert list(tmp_path.glob("checkpoints/step-[56]/manifest.json"))


@pytest.mark.parametrize("place", ["tmp_path", "s3"])
async def test_the_old_model_stays_until_the_new_one_is_whole(request, disk, place):
    folder = Folder(str(request.getfixturevalue(place)))
    await run(job(2), folder.url)
    folder.write("model/model-2-of-2.safetensors", b"")
    seen = []
    disk.on_refusal = lambda: seen.append(json.loads(folder.read("model/state")))
    disk.fill("/model/state", 2)
    await run(job(3), folder.url)
    assert seen == [[1, 2], [1, 2]]
    assert_reads_as_one_run(folder.url, 3)
    assert set((folder / "model").sizes()) == {"state"} and set((folder / "attempts").sizes()) == {"1", "2"}
