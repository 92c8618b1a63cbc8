"""A whole run of a program with a sub-agent, in which one episode outlasts several steps."""

import pytest

from support.runs import Command, read_log, survivors, write_job

AGENT = """
import asyncio, pathlib
from openai import AsyncOpenAI

async def run(row, base_url, api_key, ledger):
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        async def ask(*messages):
            reply = await client.chat.completions.create(model="policy", messages=messages)
            return {"role": "assistant", "content": reply.choices[0].message.content}

        question = {"role": "user", "content": f"Say {row['seed']}."}
        first = await ask(question)
        await ask({"role": "system", "content": "You help."}, question)
        file = pathlib.Path(ledger)
        while row["seed"] == 0 and not (file.exists() and '"step": 4' in file.read_text()):
            await asyncio.sleep(0.05)
        last = await ask(question, first, {"role": "user", "content": "Again."})
    print("finished with", api_key)
    return sum(character.isascii() for character in last["content"]) / 8
"""


@pytest.mark.slow
def test_steps_pass_a_long_episode_which_is_then_trained_on_its_new_tokens(tiny_model, tmp_path):
    run = tmp_path / "run"
    job = write_job(
        tmp_path,
        tiny_model,
        AGENT,
        rewards=[],
        data={"train": [{"rows": [{"seed": seed} for seed in range(8)]}], "shuffle": False},
        agent={"program": {"function": "scoring:run", "args": {"ledger": str(run / "ledger.jsonl")}}},
        rollout={"engine": "transformers", "whenStale": "mask", "maxStaleness": 2},
        training={"steps": None, "epochs": 1, "promptsPerStep": 1},
        tracking={"episodes": {"everySteps": 1}},
    )
    command = Command(tmp_path, "run", job, "--output", run).finish()
    ledger = read_log(run, "ledger.jsonl")
    assert sorted(line["row"] for line in ledger) == list(range(8))
    (late,) = (line["step"] for line in ledger if line["row"] == 0)
    steps = {line["step"]: line for line in read_log(run)}
    assert (
        late > 4 and 0 < steps[late]["tokens/stale"] == steps[late]["tokens/generated"] - steps[late]["tokens/trained"]
    )
    assert max(line["staleness/max"] for line in steps.values()) <= 2
    assert steps[1]["logprob_gap/max"] < 1e-3 and steps[1]["cache_hit_rate"] > 0
    assert all(len(line["branches"]) == 2 for line in read_log(run, f"episodes/step-{late}.jsonl"))
    assert "finished with ***" in command.stderr and "sk-rljob" not in command.stderr
    assert not survivors(tmp_path)
