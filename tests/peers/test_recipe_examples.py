"""The peers' recipes in examples/recipes, shrunk to a two-layer model and a few rows."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from rljob_api.manifest import load_job
from support.runs import LETTERS, Command, read_log
from support.scripted_engine import ScriptedEngine, producing, tool_call

RECIPES = Path(__file__).parents[2] / "examples/recipes"
SMALL = {
    "training.steps": 2,
    "training.epochs": None,
    "training.promptsPerStep": 2,
    "rollout.samplesPerPrompt": 4,
    "rollout.maxNewTokens": 8,
}
# A random model solves no problem, so the recipes' own rewards would leave nothing to learn from.
VARIED = {"type": "python", "function": "scoring:score"}


def verl_rows(sources, truth):
    rows = [
        {"prompt": [{"role": "user", "content": f"{n} + 1? " * 9}], "data_source": sources[n % 2]} for n in range(8)
    ]
    rows = [row | {"reward_model": {"ground_truth": truth}} for row in rows]
    return {"data.train": [{"rows": rows[:6]}], "data.eval": [{"name": "test", "rows": rows[6:]}]}


def overrides(settings):
    return [f"{field}={json.dumps(value)}" for field, value in settings.items()]


def run(folder, recipe, model, settings):
    settings = SMALL | {"model.name": model, "code.files": {"scoring.py": LETTERS}} | settings
    flags = [f"--set={each}" for each in overrides(settings)]
    command = Command(folder, "run", RECIPES / recipe, "--output", "run", "--fit", *flags).finish()
    lines = read_log(folder / "run")
    steps = [line for line in lines if line["step"]]
    assert len(steps) == settings["training.steps"] and all(math.isfinite(line["loss"]) for line in steps)
    assert steps[0]["grad_norm"] > 0 and steps[0]["logprob_gap/avg"] < 1e-3
    return lines, command.stderr


@pytest.mark.slow
def test_dapo(tmp_path, tiny_model):
    small = {"training.updatesPerStep": 2, "algorithm.lengthPenalty.bufferTokens": 4, "data.maxPromptTokens": 40}
    varied = {"rewards[1]": VARIED, "algorithm.filter.reward": "score"}
    lines, log = run(tmp_path, "dapo.yaml", tiny_model, verl_rows(["math_dapo"] * 2, "1") | small | varied)
    assert "truncates 6 of 6 prompts" in log
    assert (lines[1]["reward/compute_score/avg"], lines[1]["reward/acc/avg"]) == (-1, 0)
    assert lines[1]["length_penalty/avg"] > 0


@pytest.mark.nightly
def test_search_r1(tmp_path, tiny_model):
    rows = verl_rows(["searchR1_nq", "searchR1_popqa"], {"target": ["1"]})
    lines, _ = run(tmp_path, "search-r1.yaml", tiny_model, rows | {"rewards[1]": VARIED})
    assert lines[0]["step"] == 1 and lines[0]["turns/avg"] == 1
    assert any("data_source=searchR1_popqa" in key for key in lines[-1])


@pytest.mark.nightly
def test_gspo_with_lora_and_trls_rewards(tmp_path, tiny_model):
    rows = [{"problem": f"{n} + 1?", "solution": f"So it is $\\boxed{{{n + 1}}}$."} for n in range(6)]
    settings = {"data.train": [{"rows": rows}], "training.updatesPerStep": 2, "rewards[2]": VARIED}
    lines, _ = run(tmp_path, "gspo-lora.yaml", tiny_model, settings)
    assert lines[0]["reward/think_format_reward/avg"] == lines[0]["accuracy"] == 0
    assert (tmp_path / "run/adapter/adapter_config.json").is_file()


@pytest.mark.nightly
def test_rl_zero_retires_solved_prompts(tmp_path, tiny_model):
    rows = [{"prompt": f"{n} + 1?", "answer": str(n + 1)} for n in range(8)]
    solves_one = {"type": "python", "function": "solver:accuracy", "weight": 0}
    files = {"scoring.py": LETTERS, "solver.py": "def accuracy(completion, answer): return answer == '1'"}
    settings = {
        "data.train": [{"rows": rows[:4]}],
        "data.eval": [{"name": "test", "rows": rows[6:]}],
        "code.files": files,
        "rewards[1]": VARIED,
        "rewards[2]": solves_one,
        "algorithm.filter.reward": "score",
        "training.steps": 6,
        "rollout.maxStaleness": 0,
        "evaluation": {"samplesPerPrompt": 2, "temperature": 1, "maxNewTokens": 16},
    }
    run(tmp_path, "rl-zero.yaml", tiny_model, settings)
    ledger = read_log(tmp_path / "run", "ledger.jsonl")
    assert [line["epoch"] for line in ledger if line["row"] == 0 and line["outcome"] == "trained"] == [0]
    assert max(line["epoch"] for line in ledger) > 1


async def test_search_r1_asks_its_server_and_is_rewarded_for_what_it_found(tiny_model):
    class Retriever(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()
            hits = [[{"document": {"contents": f"{query}: Tessel"}}] for query in asked["queries"]]
            self.wfile.write(json.dumps({"result": hits}).encode())

    with HTTPServer(("127.0.0.1", 0), Retriever) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        own = {"model.name": tiny_model, "agent.tools[0].args.config.url": f"http://127.0.0.1:{server.server_port}"}
        rows = verl_rows(["searchR1_nq"] * 2, {"target": ["Tessel"]})
        spec = load_job(RECIPES / "search-r1.yaml", overrides(own | rows)).spec
        engine = ScriptedEngine(spec, [tool_call("search", query_list=["river"]), "<answer>The Tessel</answer>"])
        async with producing(spec, engine, str(RECIPES)) as generate:
            (episode,) = (await generate()).episodes
    assert (episode.messages[2]["content"], episode.reward) == ("river: Tessel", 1)
