"""Whole runs that outside agents drive: all that was sampled is trained on, once, after the context that it had."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from support.runs import Command, read_log, write_job

HERE = Path(__file__).parent
MINI_SWE_AGENT = "mini-swe-agent==2.4.6"
SAMPLES = 2


@pytest.fixture(scope="module")
def caller(tiny_model, tmp_path_factory):
    """A random model that ends its turns soon and often calls a tool, since many of its tokens do so.

    A call is one token, so its command is one of these. Its other tokens are bytes, which seldom make valid text.
    """
    folder = tmp_path_factory.mktemp("caller")
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    calls = [json.dumps({"name": "bash", "arguments": {"command": f"echo {number}"}}) for number in range(128)]
    tokenizer.add_tokens([f"<tool_call>{call}</tool_call>" for call in calls])
    ends = [f"<|end{number}|>" for number in range(126)]
    tokenizer.add_tokens(ends, special_tokens=True)
    tokenizer.save_pretrained(folder)
    config = AutoConfig.from_pretrained(tiny_model, vocab_size=len(tokenizer), max_position_embeddings=2048)
    config.eos_token_id = tokenizer.convert_tokens_to_ids([tokenizer.eos_token, *ends])
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def mini_swe_agent(tmp_path_factory, missing):
    """The Python of a virtual environment for it, whose packages clash with ours."""
    if python := os.environ.get("RLJOB_MINI_SWE_AGENT_PYTHON"):
        return python
    folder = tmp_path_factory.mktemp("mini-swe-agent")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    installed = subprocess.run([folder / "bin/pip", "install", "--quiet", MINI_SWE_AGENT], capture_output=True)
    if installed.returncode:
        missing(MINI_SWE_AGENT, f"pip failed: {installed.stderr.decode()[-300:]}")
    return str(folder / "bin/python")


def train(folder, model, engine, sources):
    """Trains one step on every source."""
    for script in ("outside_agents.py", "mini_swe_agent.py"):
        shutil.copy(HERE / script, folder)
    job = write_job(
        folder,
        model,
        rewards=None,
        data={"train": sources},
        agent={"program": {"function": "outside_agents:run"}},
        rollout={"engine": engine, "samplesPerPrompt": SAMPLES, "maxNewTokens": 64, "maxStaleness": 0},
        training={"steps": 1, "promptsPerStep": len(sources)},
    )
    recorder = folder / "recorder"
    recorder.mkdir()
    shutil.copy(HERE / "token_recorder.py", recorder / "sitecustomize.py")
    path = os.pathsep.join(filter(None, [str(recorder), os.environ.get("PYTHONPATH")]))
    variables = {"MSWEA_GLOBAL_CONFIG_DIR": str(folder), "PYTHONPATH": path}
    Command(folder, "run", job, "--output", "run", env=variables).finish()
    sampled, trained = (
        sorted(line for file in recorder.glob(f"{kind}-*") for line in file.read_text().splitlines())
        for kind in ("sampled", "trained")
    )
    assert trained == sampled
    [metrics] = [line for line in read_log(folder / "run") if line["step"]]
    episodes = read_log(folder / "run/episodes", "step-1.jsonl")
    assert sorted(each["rljob"]["source"] for each in episodes) == sorted([each["name"] for each in sources] * SAMPLES)
    assert len(trained) == metrics["tokens/trained"] == sum(each["reward_parts"]["sampled"] for each in episodes)
    assert metrics["logprob_gap/max"] < 1e-3 and metrics["grad_norm"] > 0
    assert metrics["episodes/retried"] == 0
    for each in episodes:
        turns = [message for message in each["messages"] if message["role"] == "assistant"]
        if each["client"] != "mini":  # which leaves a reply without a call out of its history
            assert "branches" not in each and len(turns) == each["reward_parts"]["calls"] > 1
    calling = {each["client"] for each in episodes if any(message["role"] == "tool" for message in each["messages"])}
    assert calling == {each["name"] for each in sources}


def source(client, **more):
    return {"name": client, "rows": [{"client": client}]} | more


CLIENTS = [source("openai"), source("anthropic"), source("sdk")]


@pytest.mark.slow
def test_the_providers_clients_and_the_agents_sdk_drive_a_run(caller, tmp_path):
    train(tmp_path, caller, "transformers", CLIENTS)


@pytest.mark.nightly
@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_they_and_mini_swe_agent_drive_a_run_on_each_engine(engine, caller, mini_swe_agent, missing, tmp_path):
    if not find_spec(engine):
        missing("vLLM", "run `make install`")
    mini = source("mini", agent={"program": {"command": [mini_swe_agent, "mini_swe_agent.py"]}})
    train(tmp_path, caller, engine, [*CLIENTS, mini])
