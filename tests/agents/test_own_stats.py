"""What users' code records in the producer's child processes comes back with the group, exactly once."""

import asyncio

import pytest

from rljob.errors import GroupFailed
from support.scripted_engine import ScriptedEngine, producing, tool_call
from support.tiny import make_spec

CODE = '''
import asyncio
from rljob import stats

stats.scalar("imports", 1, "sum")

def score(completion, answer):
    stats.scalar("scored", 1, "sum")
    return 1 / (int(answer) - 1)

async def score_async(completion, answer):
    with stats.scope("row" + answer):
        await asyncio.sleep(0)
        stats.scalar("scored", 1, "sum")
    return 0

def look(word: str):
    """Looks."""
    stats.tensor("letters", [len(word), 2 * len(word)])
    raise KeyError(word)

class Game:
    async def reset(self, row):
        stats.scalar("resets", 1, "sum")
    async def step(self, text):
        with stats.timer("step"):
            return None, 1, True
'''


def users(group):
    return {name.removeprefix("user/"): value for name, value in group.stats.flatten().items() if "user/" in name}


def job(model, *functions, **sections):
    rewards = [{"type": "python", "function": f"counting:{name}"} for name in functions]
    return make_spec(model, code={"files": {"counting.py": CODE}}, rewards=rewards, **sections)


async def test_concurrent_groups_each_get_their_own(tiny_model):
    agent = {"tools": [{"function": "counting:look"}], "environment": {"class": "counting:Game"}}
    spec = job(tiny_model, "score", "score_async", agent=agent, rollout={"maxNewTokens": 100})
    async with producing(spec, ScriptedEngine(spec, [tool_call("look", word="abc"), "1"])) as generate:
        groups = await asyncio.gather(generate(1, samples=3), generate(2, samples=2))
    for group, answer, count in zip(groups, "23", (3, 2), strict=True):
        timed = {name: value for name, value in users(group).items() if name.startswith("step/seconds/")}
        counted = dict.fromkeys(("scored/sum", f"row{answer}/scored/sum", "resets/sum"), count)
        assert users(group) == counted | timed | {"letters/avg": 4.5, "letters/min": 3, "letters/max": 6}
        assert group.stats.summaries["user/step/seconds/avg"].count == count
        assert all(group.stats.summaries[f"time/{phase}"].count == count for phase in ("generate", "tools", "score"))
        assert {phase for _, phase in group.stats.spans.tracks} == {"generate", "tools", "score", "user/step"}
        assert group.stats.flatten()["memory/producer_peak_bytes"] > 2**20


async def test_those_of_a_failed_group_come_with_the_next(tiny_model):
    spec = job(tiny_model, "score")
    async with producing(spec, ScriptedEngine(spec, ["1"])) as generate:
        with pytest.raises(GroupFailed, match="ZeroDivisionError"):
            await generate(0)
        assert users(await generate(1)) == {"scored/sum": 2}
        assert users(await generate(1)) == {"scored/sum": 1}
