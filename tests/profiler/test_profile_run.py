"""One real sweep, in which a setup hangs and another passes its memory limit."""

import json

import pytest

from rljob.cli.errors import Ending
from rljob.cli.launch import launched, load_profile
from rljob.cli.profile import run_profile
from rljob_api.driver import OUTCOME_ENV, Outcome
from rljob_api.manifest import load_job
from support.runs import Command, read_log, survivors, write_job
from support.tiny import write_model

LIMIT = 1600 * 2**20
REWARD = """
import asyncio

async def score(completion, row):
    await asyncio.sleep(3600 if row["n"] == 40 else 0)
    return len(completion)
"""


@pytest.mark.nightly
def test_a_sweep_goes_on_past_a_hang_and_a_lack_of_memory(tmp_path, capsys):
    # In training, each token of a micro-batch holds half a megabyte.
    model = write_model(tmp_path / "model", hidden_size=32, head_dim=8, intermediate_size=4096, num_hidden_layers=8)
    sweep = {
        "datasets": [{"name": "real"}, {"promptTokens": 2, "answerTokens": 2}],
        "promptsPerStep": [2, 64],
        "maxTokensPerMicrobatch": [256, 8192],
        "warmups": 0,
        "repeats": 1,
        "timeoutSeconds": 20,
        "memoryLimit": str(LIMIT),
    }
    job = write_job(
        tmp_path,
        model,
        REWARD,
        data={"train": [{"rows": [{"prompt": f"{n:30} + 1?", "n": n} for n in range(64)]}], "shuffle": False},
        rewards=[{"type": "python", "function": "scoring:score", "timeoutSeconds": 7200}],
        rollout={"samplesPerPrompt": 2},
        sweep=sweep,
        env=[{"name": "TOKEN", "value": "SECRET_VALUE"}],
    )
    out, outcome = tmp_path / "out", tmp_path / "outcome"
    arguments = ("profile", job, "--set", "kind=RLProfile", "--output", out)
    command = Command(tmp_path, *arguments, env={OUTCOME_ENV: str(outcome)}).finish()
    assert not survivors(tmp_path)

    results = read_log(out, "results.jsonl")
    assert [line["id"] for line in results] == [line["id"] for line in read_log(out, "setups.jsonl")]
    keys = ("phase", "dataset", "prompts_per_step", "max_tokens_per_microbatch", "failure")
    assert [tuple(line[key] for key in keys) for line in results if "error" in line] == [
        ("generate", "real", 64, None, "timeout"),
        ("train", "real", 64, 8192, "out_of_memory"),
    ]
    measured = [line for line in results if "error" not in line]
    assert len(measured) == 18
    for line in measured:
        assert line["tokens_per_second"] == pytest.approx(line["tokens"] / line["seconds"], rel=0.01)
        assert LIMIT / 8 < line["peak_memory_bytes"] <= LIMIT
    synthetic = {(line["phase"], line["tokens"]) for line in measured if line["dataset"] == "2+2"}
    assert synthetic >= {("generate", 64 * 2 * 2), ("inference", 64 * 2 * 4), ("train", 2 * 2 * 4)}

    progress = Outcome.model_validate_json(outcome.read_bytes()).progress
    summary = json.loads((out / "profile.json").read_text())
    assert (progress.stage, progress.step, summary["finished"]) == ("Done", 20, True)
    assert progress.recommendation.model_dump() == summary["recommendation"]
    recommended = load_job(progress.recommendation.manifest_path).spec
    assert "scoring.py" in recommended.code.files
    assert not [path.name for path in out.iterdir() if "SECRET_VALUE" in path.read_text()]
    assert "#   env.0.value\n" in (out / "job.yaml").read_text()
    assert recommended.training.max_tokens_per_microbatch == summary["ranking"][0]["maxTokensPerMicrobatch"]
    assert "out of memory" in command.stdout and str(out / "job.yaml") in command.stdout

    # A finished sweep plans again for another size, with no workers.
    profile = load_profile(job, ["kind=RLProfile", "sweep.accelerators=6"])
    with launched(profile, job, False, None, None, Ending()) as launch:
        run_profile(profile, str(out), launch)
    larger = load_job(out / "job.yaml").spec
    assert larger.producers.replicas + larger.consumers.replicas == 6
    assert read_log(out, "results.jsonl") == results and "extrapolated" in capsys.readouterr().out
