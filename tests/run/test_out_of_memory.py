"""A job whose ranks cannot be brought back in step after one has run out of memory."""

import pytest

from support.runs import LETTERS, Command, assert_each_once, read_log, write_job

LOSS = """
from pathlib import Path

def loss(tokens):
    failed = Path(__file__).with_name("failed")
    if list(failed.parent.glob("run/checkpoints/*/manifest.json")) and not failed.exists():
        failed.touch()
        raise MemoryError
    return -tokens.advantages * tokens.logprobs
"""


@pytest.mark.slow
def test_a_pipeline_goes_on_from_its_checkpoint_with_a_leaner_plan(tmp_path, tiny_model):
    sections = {
        "algorithm": {"loss": {"function": "scoring:loss"}},
        "rollout": {"maxStaleness": 1},
        "training": {"steps": 8, "updatesPerStep": 2},
        "checkpoint": {"everySteps": 1},
        "consumers": {"replicas": 2, "parallelism": {"pipeline": 2}},
    }
    job = write_job(tmp_path, tiny_model, LETTERS + LOSS, **sections)
    command = Command(tmp_path, "run", job, "--output", "run").finish()
    assert "Consumer rank 1 ran out of memory" in command.stderr
    assert "The consumer ranks run step" in command.stderr
    assert_each_once(tmp_path / "run", 8, 2)
    assert all(line["memory/retries"] == 0 for line in read_log(tmp_path / "run") if line["step"])
