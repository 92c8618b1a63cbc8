"""`rljob run` with a container for each episode."""

import pytest

from support.containers import first_processes, write_task
from support.runs import Command, last_step, read_log, write_job
from support.scripted_engine import ends

pytestmark = pytest.mark.slow

# It solves the task for every other reply. Once the test makes a file, it keeps its container.
ENVIRONMENT = """
import os, zlib

class Hands:
    def reset(self, row, container):
        self.container = container

    def step(self, text):
        if os.path.exists({hold!r}):
            open({hold!r} + "ing", "w").close()
            self.container.exec("sleep 999", timeout_seconds=None)
        if zlib.crc32(text.encode()) % 2:
            self.container.exec("touch /tmp/answer")
"""


def test_a_task_trains_and_no_container_outlives_a_killed_run(engine, tiny_model, tmp_path):
    sections = {
        "data": {"train": [{"path": str(write_task(tmp_path / "task"))}]},
        "agent": {"container": {}, "environment": {"class": "scoring:Hands"}},
        "rewards": [{"type": "harbor"}],
        "training": {"steps": 999},
    }
    job = write_job(tmp_path, tiny_model, ENVIRONMENT.format(hold=str(tmp_path / "hold")), **sections)
    with Command(tmp_path, "run", job, "--output", "out") as command:
        command.until(lambda: last_step(tmp_path / "out") >= 2)
        (tmp_path / "hold").touch()
        command.until((tmp_path / "holding").exists)
    assert all(ends(pid, seconds=60) for pid in first_processes(engine))
    steps = read_log(tmp_path / "out")[:2]
    assert 0 < sum(line["reward/avg"] for line in steps) < 2
    assert all(line["time/container"] > 0 and not line["episodes/retried"] for line in steps)
