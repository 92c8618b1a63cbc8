"""The large examples: their estimates with the real models' sizes, and real runs with two-layer models."""

import json
import math
from pathlib import Path

import pytest
from PIL import Image

from rljob.driver.preflight import preflight
from rljob.models.shape import Shape
from rljob.profiler.capacity import needs
from rljob_api.manifest import load_job
from support.real_sizes import write_config
from support.runs import LETTERS, Command, assert_each_once, read_log
from support.tiny import write_model
from support.tiny_vision import write_image_model

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = {"training.steps": 2, "training.promptsPerStep": 2, "rollout.samplesPerPrompt": 4, "rollout.maxNewTokens": 8}
SMALL |= {"rollout.maxEpisodeTokens": 512, "rollout.engineArgs": {}}
# A random model solves no problem, so the example's own reward would leave nothing to learn from.
SMALL |= {"code.files": {"scoring.py": LETTERS}, "rewards[1]": {"type": "python", "function": "scoring:score"}}


def own_rows(example, folder, side):
    """In place of the hub's. `side` is that of an image, in pixels."""
    if example != "qwen3-vl":
        return {"data.train": [{"rows": [{"prompt": f"{n} + 1? " * 20, "solution": "1"} for n in range(10)]}]}
    Image.new("RGB", (side, side), "red").save(folder / "figure.png")
    rows = [{"problem": f"<image>Find x{n}.", "answer": "1", "images": [f"{folder}/figure.png"]} for n in range(12)]
    return {"data.train": [{"rows": rows[:10]}], "data.eval": [{"name": "test", "rows": rows[10:]}]}


def overrides(settings):
    return [f"{field}={json.dumps(value)}" for field, value in settings.items()]


@pytest.mark.parametrize(
    ("example", "sizes", "billions"),
    [
        ("qwen3-30b-a3b", "qwen3-30b-a3b", 30.5),
        ("qwen3-235b-a22b", "qwen3-235b-a22b", 235.1),
        ("qwen3-vl", "qwen3-vl-8b", 8.8),
        ("dapo-32b", "qwen2.5-32b", 32.8),
    ],
)
def test_an_example_fits_its_pods_80_gb_gpus_and_a_terabyte(tmp_path, monkeypatch, example, sizes, billions):
    monkeypatch.setenv("RLJOB_ACCELERATOR_MEMORY", json.dumps({"consumer": 80 * 10**9, "producer": 80 * 10**9}))
    settings = own_rows(example, tmp_path, 1024) | {"model.name": write_config(tmp_path / "model", sizes)}
    plan = preflight(load_job(EXAMPLES / f"{example}.yaml", overrides(settings)).spec, str(tmp_path))
    assert round(Shape.of(plan.spec.model).parameters / 1e9, 1) == billions  # as on the model's card
    found = needs(plan, local=False, on_pods=True)
    print(*found, sep="\n")
    assert not [warning for need in found for warning in need.warnings]
    assert all(need.pod_bytes < 10**12 and need.estimate.peak < 80 * 10**9 for need in found)


@pytest.mark.parametrize(
    ("example", "split"),
    [
        pytest.param("qwen3-30b-a3b", {"expert": 2}, marks=pytest.mark.slow),
        pytest.param("qwen3-235b-a22b", {"pipeline": 2, "expert": 2, "sequence": 2}, marks=pytest.mark.nightly),
        pytest.param("qwen3-vl", {}, marks=pytest.mark.nightly),
    ],
    ids=["qwen3-30b-a3b", "qwen3-235b-a22b", "qwen3-vl"],
)
def test_an_example_runs_with_a_two_layer_model(tmp_path, example, split):
    settings = SMALL | own_rows(example, tmp_path, 32)
    if example == "qwen3-vl":
        settings |= {"model.name": write_image_model(tmp_path / "model"), "model.imageProcessorArgs": {}}
    else:
        experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        settings["model.name"] = write_model(tmp_path / "model", "qwen3_moe", **experts)
    settings["consumers"] = {"replicas": split.get("pipeline", 1) * split.get("expert", 1), "parallelism": split}
    settings["producers"] = {"colocate": example == "qwen3-vl"}
    flags = [f"--set={each}" for each in overrides(settings)]
    Command(tmp_path, "run", EXAMPLES / f"{example}.yaml", "--output", "run", *flags).finish()
    assert_each_once(tmp_path / "run", 2, 2, 10)
    lines = [line for line in read_log(tmp_path / "run") if line["step"]]
    assert lines[0]["grad_norm"] > 0 and lines[0]["logprob_gap/avg"] < 1e-3
    assert all(math.isfinite(line["loss"]) for line in lines)
