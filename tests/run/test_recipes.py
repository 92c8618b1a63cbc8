"""The GPU recipes, through `rljob run` with small models and a few rows in place of their own."""

import json
import math
from pathlib import Path

from support.runs import LETTERS, Command, assert_each_once, read_log
from support.tiny import write_vision_model

EXAMPLES = Path(__file__).parents[2] / "examples"
ROWS = [
    dict.fromkeys(("prompt", "question"), f"{n} + 1?") | dict.fromkeys(("answer", "solution"), "1") for n in range(12)
]
SMALL = {"training.steps": 2, "training.promptsPerStep": 2, "rollout.maxNewTokens": 8, "rollout.samplesPerPrompt": 4}
OWN_ROWS = {"data.train": [{"rows": ROWS[:10]}], "data.eval": [{"name": "test", "rows": ROWS[10:]}]}
# A random model solves no problem, so the recipe's own reward would leave nothing to learn from.
VARIED = {"code.files": {"scoring.py": LETTERS}, "rewards[1]": {"type": "python", "function": "scoring:score"}}


def run(folder, recipe, overrides, *flags, rows=10):
    settings = [f"--set={field}={json.dumps(value)}" for field, value in (SMALL | overrides).items()]
    Command(folder, "run", EXAMPLES / recipe, "--output", "run", *flags, *settings).finish()
    assert_each_once(folder / "run", 2, 2, rows)
    lines = [line for line in read_log(folder / "run") if line["step"]]
    assert lines[0]["logprob_gap/avg"] < 1e-3 and all(math.isfinite(line["loss"]) for line in lines)
    return lines


def test_dapo(tmp_path, tiny_model):
    overrides = OWN_ROWS | VARIED | {"model.name": tiny_model, "algorithm.filter": {"reward": "score", "below": 1}}
    lines = run(tmp_path, "dapo-32b.yaml", overrides | {"training.updatesPerStep": 2}, "--fit")
    assert lines[0]["grad_norm"] > 0 and "length_penalty/avg" in lines[0]


def test_ppo_with_its_reward_model_apart(tmp_path, tiny_model):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=1).save_pretrained(tmp_path / "judge")
    AutoTokenizer.from_pretrained(tiny_model).save_pretrained(tmp_path / "judge")
    models = {"model.name": tiny_model, "rewards[0].model.name": str(tmp_path / "judge")}
    roles = {"producers": {}, "consumers": {}, "rewards[0].role": {}, "critic.warmupSteps": 1}
    lines = run(
        tmp_path, "ppo.yaml", OWN_ROWS | models | roles | {"data.maxPromptTokens": 64, "training.updatesPerStep": 2}
    )
    assert [line["grad_norm"] > 0 for line in lines] == [False, True]
    assert lines[0]["critic/grad_norm"] > 0 and lines[0]["reward/preference/max"] > lines[0]["reward/preference/min"]


def test_lora_taking_turns(tmp_path, tiny_model):
    overrides = OWN_ROWS | VARIED | {"model.name": tiny_model, "checkpoint.everySteps": 1, "evaluation.everySteps": 1}
    lines = run(tmp_path, "lora.yaml", overrides, "--fit")
    assert json.loads((tmp_path / "run/run.json").read_text())["spec"]["producers"]["colocate"]
    assert all(line["grad_norm"] > 0 and line["logprob_gap/avg"] < 1e-3 for line in lines)
    assert all(0 < line["time/handover"] < line["time/step"] for line in lines[1:])
    assert (tmp_path / "run/adapter/adapter_config.json").is_file()


def test_vision(tmp_path):
    model = {"model": {"name": write_vision_model(tmp_path / "model")}, "data.eval[0].limit": 2}
    lines = run(tmp_path, "vision/job.yaml", VARIED | model, "--fit", rows=200)
    assert all(line["grad_norm"] > 0 and line["images/encoded"] == 2 for line in lines)
