"""`rljob run` from supervised fine-tuning on to reinforcement learning and distillation."""

import pytest

from support.runs import Command, read_log, write_job

pytestmark = pytest.mark.slow

ROWS = [{"prompt": f"Say {number}", "completion": "abc"} for number in range(10)]
SFT = {"algorithm": {"name": "sft"}, "training": {"steps": 20, "promptsPerStep": 4, "learningRate": 1e-2}}


def trained(folder, model, **sections):
    with Command(folder, "run", write_job(folder, model, **sections), "--output", "out") as command:
        command.finish()
        return read_log(folder / "out"), command.stdout + command.stderr


@pytest.mark.nightly
def test_its_result_starts_an_rl_job_and_teaches_a_student(tiny_model, tmp_path):
    lines, said = trained(tmp_path / "sft", tiny_model, **SFT, rewards=[], data={"train": [{"rows": ROWS}]})
    assert lines[-1]["loss"] < 0.1 < 4 < lines[0]["loss"] and "reward/avg" not in lines[0]
    assert "Step 20/20: loss" in said and "engine" not in said
    assert len(read_log(tmp_path / "sft/out", "ledger.jsonl")) == 80

    fork = {"checkpoint": {"resumeFrom": str(tmp_path / "sft/out")}, "training": {"steps": 21}}
    lines, _ = trained(tmp_path / "rl", tiny_model, **fork)
    assert lines[-1]["reward/avg"] == pytest.approx(3 / 8, abs=0.1)

    teacher = {"algorithm": {"name": "distill"}, "teacher": {"model": {"name": str(tmp_path / "sft/out/model")}}}
    lines, said = trained(tmp_path / "student", tiny_model, **teacher, rewards=[], rollout={"samplesPerPrompt": 1})
    assert lines[0]["teacher_kl/avg"] > 1 and lines[0]["grad_norm"] > 0 and "Step 3/3: teacher KL" in said


def test_it_is_evaluated_by_generating(tiny_model, tmp_path):
    data = {"train": [{"rows": ROWS}], "eval": [{"name": "held", "rows": [{"prompt": "Say 11", "answer": "abc"}]}]}
    lines, _ = trained(tmp_path, tiny_model, **SFT, rewards=[{"type": "exact"}], data=data)
    assert [line["eval/held/reward/avg"] for line in (lines[0], lines[-1])] == [0, 1]
