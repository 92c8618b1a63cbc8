"""When checkpoints are saved, on simulated workers whose steps and saves move a made-up clock."""

import asyncio
import json
import re
from types import SimpleNamespace

import pytest

from rljob.driver import checkpointer
from rljob.driver.checkpoint_interval import interval_seconds
from support.simulated_runs import job, kill, run
from support.simulated_workers import Cluster, Consumers

pytestmark = pytest.mark.timeout(60)

STEP_SECONDS = 60


@pytest.mark.parametrize(
    ("pauses", "seconds"),
    [([], 120), ([0.1], 120), ([3], 300), ([60], 900), ([40, 3], 300), ([3, 40, 3], 300), ([1, 1, 1, 5, 5], 500)],
)
def test_the_interval_costs_a_hundredth_within_its_bounds(pauses, seconds):
    assert interval_seconds(pauses) == pytest.approx(seconds)


@pytest.fixture
def saved_steps(monkeypatch, tmp_path):
    """Runs a job whose saves pause it for `pause` seconds, and are written `writing` steps later."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(checkpointer, "time", SimpleNamespace(monotonic=lambda: clock.now))
    save = Consumers.save

    async def saved_steps(steps, pause, writing=0, dies_at=None, **sections):
        begun = []
        written = {}
        deaths = [dies_at]

        async def slow_save(consumers, url):
            step = int(re.search(r"step-(\d+)", url)[1])
            begun.append(step)
            clock.now += pause
            files = await save(consumers, url)

            async def write():
                if writing and step + writing < steps:
                    await written.setdefault(step + writing, asyncio.Event()).wait()
                await files

            return write()

        async def on_step(step, consumers):
            await asyncio.sleep(0.03)  # for a commit that is under way
            clock.now += STEP_SECONDS
            written.setdefault(step, asyncio.Event()).set()
            while any(each + writing <= step for each in begun[-1:]) and not is_committed(begun[-1]):
                await asyncio.sleep(0.005)
            await asyncio.sleep(0.03)
            if step in deaths:
                deaths.clear()
                kill(consumers)
                await asyncio.sleep(0.02)

        def is_committed(step):
            return (tmp_path / f"checkpoints/step-{step}/manifest.json").exists()

        monkeypatch.setattr(Consumers, "save", slow_save)
        monitor = await run(job(steps, **sections), tmp_path, Cluster(on_step=on_step), retries=1)
        gauge = re.search(rb"^rljob_checkpoint_interval_seconds\S* (\S+)", monitor.exporter.render(), re.MULTILINE)
        return begun, float(gauge[1])

    return saved_steps


async def test_the_measured_pause_sets_the_interval(saved_steps):
    assert await saved_steps(13, pause=3) == ([2, 7, 12, 13], 300)


async def test_a_stated_interval_holds_whatever_it_costs(saved_steps):
    assert await saved_steps(7, pause=30, checkpoint={"everySeconds": 170}) == ([3, 6, 7], 170)


async def test_no_save_starts_while_the_last_is_being_written(saved_steps):
    begun, _ = await saved_steps(11, pause=0.1, writing=4)
    assert begun == [2, 6, 10, 11]


async def test_with_offload_the_writing_counts_as_a_pause(saved_steps):
    assert await saved_steps(8, pause=0.1, writing=1, training={"offload": True}) == ([2, 8], 900)


async def test_the_cost_is_known_after_a_recovery(saved_steps, tmp_path):
    assert await saved_steps(9, pause=3, dies_at=4) == ([2, 7, 9], 300)
    assert json.loads((tmp_path / "checkpoints/step-9/manifest.json").read_text())["pauseSeconds"] == [3, 3, 3]
