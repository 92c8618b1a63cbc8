"""A real rank that hangs in a step, while another waits for it in a collective."""

import pytest

from support.runs import LETTERS, Command, assert_each_once, read_log, write_job

# Before the run has a checkpoint, rank 1 sleeps for good, once.
LOSS = """
import time
from pathlib import Path

import torch.distributed as dist

def loss(tokens):
    hung = Path(__file__).with_name("hung")
    metrics = hung.with_name("run") / "metrics.jsonl"
    if dist.get_rank() == 1 and metrics.read_text().count("grad_norm") == 3 and not hung.exists():
        hung.touch()
        time.sleep(3600)
    return -tokens.advantages * tokens.logprobs
"""


@pytest.mark.nightly
@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_it_is_named_and_replaced_and_the_producer_goes_back_to_the_base_model(tmp_path, tiny_model, lora):
    sections = {
        "algorithm": {"loss": {"function": "scoring:loss"}, "kl": {"coefficient": 0.01}},
        "rollout": {"maxStaleness": 0},
        "training": {"steps": 5, "learningRate": 1e-2},
        "consumers": {"replicas": 2},
        "progressDeadlineSeconds": 40,
    }
    if lora:
        sections["producers"] = {"colocate": True}
    else:
        sections["reference"] = {"role": {}}
    job = write_job(tmp_path, tiny_model, LETTERS + LOSS, **sections)
    changes = ["--set", f"model.lora.rank={lora['rank']}"] if lora else []
    said = Command(tmp_path, "run", job, "--output", "run", *changes).finish().stderr

    assert "Consumer rank 1 hangs" in said and said.count("Replacing the trainers") == 1
    assert 'scoring.py", line' in said.partition("The stack of Consumer rank 1")[2]
    assert "Lost producer" not in said
    assert_each_once(tmp_path / "run", 5, 2)
    before = read_log(tmp_path / "run/replaced/attempt-2")
    after = read_log(tmp_path / "run")
    assert len(before) == 3 and all(line["grad_norm"] > 0 for line in before)
    assert [line["loss"] for line in after[:3]] == [line["loss"] for line in before]
    assert max(line["logprob_gap/max"] for line in after) < 1e-3
