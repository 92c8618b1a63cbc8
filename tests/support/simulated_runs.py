"""Runs the whole driver on simulated workers, and looks at the folder that it leaves."""

import asyncio
import json

import pytest

from rljob.driver.loop import train
from rljob.driver.run_folder import RunFolder
from rljob.driver.status import Monitor
from rljob.errors import Interrupted
from rljob.storage import Folder
from support.simulated_workers import Cluster, plan_of
from support.tiny import make_spec


def job(steps=6, eval_rows=0, **sections):
    sections["training"] = {"steps": steps} | sections.get("training", {})
    return plan_of(make_spec(**sections), eval_rows=eval_rows)


async def run(plan, folder, cluster=None, stop=None, retries=0):
    monitor = Monitor("team", "job")
    await train(plan, RunFolder(str(folder)), cluster or Cluster(), monitor, stop or asyncio.Event(), retries)
    return monitor


def lines(folder, name):
    return [json.loads(line) for line in Folder(str(folder)).read(name).splitlines()]


def assert_reads_as_one_run(folder, steps):
    assert [line["step"] for line in lines(folder, "metrics.jsonl") if line["step"]] == list(range(1, steps + 1))
    settled = sorted(line["epoch"] * 10 + line["row"] for line in lines(folder, "ledger.jsonl"))
    assert settled == list(range(len(settled))) and len(settled) >= 2 * steps
    assert json.loads(Folder(str(folder)).read("model/state")) == list(range(1, steps + 1))


def steps_with_files(folder):
    """SeaweedFS goes on listing a folder for a while after its last file has gone."""
    return {path.partition("/")[0] for path in (Folder(str(folder)) / "checkpoints").sizes()}


def at_step(number, action, times=1, after=None):
    """A cluster that calls `action(consumers)` while it trains a step, once the file `after` exists."""
    left = [times]

    async def on_step(step, consumers):
        if step == number and left[0]:
            while after and not after.exists():
                await asyncio.sleep(0.01)
            left[0] -= 1
            action(consumers)
            await asyncio.sleep(0.02)

    return Cluster(on_step=on_step)


def kill(consumers):
    consumers.dead.set()


async def interrupted(plan, folder, step):
    stop = asyncio.Event()
    with pytest.raises(Interrupted):
        await run(plan, folder, at_step(step, lambda _: stop.set()), stop)


def contents(folder):
    """Every file below, by its path."""
    root = Folder(str(folder))
    return {name: root.read(name) for name in root.sizes()}


def record(folder):
    return json.loads(Folder(str(folder)).read("run.json"))
