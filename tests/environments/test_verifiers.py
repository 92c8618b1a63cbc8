"""The example that plays a verifiers environment, with the real package in a virtual environment of its own."""

import json
import subprocess
from pathlib import Path

import pytest

from rljob_api.manifest import load_job
from support.scripted_engine import ScriptedEngine, producing

EXAMPLE = Path(__file__).parents[2] / "examples/verifiers"
pytestmark = pytest.mark.nightly


@pytest.fixture
def python(python_with, monkeypatch, tmp_path):
    path = python_with("verifiers==0.4.0")
    monkeypatch.setenv("HOME", str(tmp_path))
    return path


async def test_its_own_harness_plays_through_the_endpoint_and_its_reward_is_the_episodes(python, tiny_model):
    command = json.dumps([python, "play.py", "env.toml"])
    spec = load_job(EXAMPLE / "job.yaml", [f"model.name={tiny_model}", f"agent.program.command={command}"]).spec
    engine = ScriptedEngine(spec, ["It is 6."])
    async with producing(spec, engine, EXAMPLE) as generate:
        right, wrong = await generate(2), await generate(3)
    assert [message["content"] for message in right.episodes[0].messages] == ["What is 3 + 3?", "It is 6."]
    assert [group.episodes[0].reward_parts for group in (right, wrong)] == [
        {"program": n, "correct": n} for n in (1, 0)
    ]
    assert [*right.prompt_tokens, *right.episodes[0].tokens] == [token for part in engine.seen[0] for token in part]


def test_its_default_harness_which_runs_the_models_code_gets_no_runtime_unasked(python, tmp_path):
    (tmp_path / "env.toml").write_text('taskset.id = "doubling"')
    done = subprocess.run(
        [python, "-B", EXAMPLE / "play.py", tmp_path / "env.toml", "--rows", "1"], capture_output=True
    )
    assert done.returncode == 1 and b"Set agent.runtime.type" in done.stderr
