"""What the peers' multi-turn recipes need: truncated prompts, one budget for all turns, and verl's tool classes."""

import pytest

from rljob.core.episode import StopReason
from rljob.errors import UserError
from rljob.models.chat import Chat
from rljob.producer.function_tools import clipped
from rljob_api.agent import Tool
from support.scripted_engine import ScriptedEngine, checked_data, producing, tool_call
from support.tiny import make_spec

SHELF = """
import types
import pydantic

class Schema(pydantic.BaseModel):
    type: str
    function: dict
    strict: bool = False

class Shelf:
    def __init__(self, config: dict, tool_schema: Schema):
        self.tool_schema, self.word, self.open = tool_schema, config["word"] + tool_schema.type, {}
    async def create(self, instance_id=None, **kwargs):
        self.open["one"] = kwargs["create_kwargs"]
        return "one", None
    async def execute(self, instance_id, parameters, **kwargs):
        return types.SimpleNamespace(text=f"{self.word} {parameters} {self.open}"), 0.5, {}
    async def release(self, instance_id, **kwargs):
        del self.open[instance_id]
"""
SCHEMA = {"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": {"type": "object"}}}
TOOL = {"function": "shelf:Shelf", "args": {"config": {"word": "a "}, "tool_schema": SCHEMA}}
ROW = {"prompt": "Q", "answer": "1", "extra_info": {"tools_kwargs": {"look": {"create_kwargs": {"level": 2}}}}}


def agent_job(model, **agent):
    sections = {"data": {"train": [{"rows": [ROW]}]}, "code": {"files": {"shelf.py": SHELF}}}
    return make_spec(model, agent={"tools": [TOOL]} | agent, rollout={"maxNewTokens": 500}, **sections)


async def play(spec, turns):
    engine = ScriptedEngine(spec, turns)
    async with producing(spec, engine) as generate:
        return await generate(), engine


@pytest.mark.parametrize(("side", "head"), [("left", 0), ("middle", 15), ("right", 31)])
async def test_a_long_prompt_is_truncated_and_counted(tiny_model, side, head):
    rows = [{"prompt": "abcdefghij" * 5, "answer": "1"}, {"prompt": "Q", "answer": "1"}]
    spec = make_spec(tiny_model, data={"train": [{"rows": rows}], "maxPromptTokens": 31, "truncation": side})
    whole = Chat(spec.model).prompt_tokens([{"role": "user", "content": rows[0]["prompt"]}])
    group, engine = await play(spec, ["1"])
    assert group.prompt_tokens.tolist() == engine.seen[0][0] == whole[:head] + whole[len(whole) - 31 + head :]
    assert checked_data(spec).notices == [
        "train: truncates 1 of 2 prompts, which are over 31 tokens (data.maxPromptTokens)."
    ]


async def test_a_class_of_verl_is_a_tool_and_only_the_first_call_runs(tiny_model):
    calls = tool_call("look", at=1) + tool_call("look", at=2)
    group, engine = await play(agent_job(tiny_model, maxCallsPerTurn=1), [calls, "1"])
    heard = [message["content"] for message in group.episodes[0].messages if message["role"] == "tool"]
    assert heard == ["a function {'at': 1} {'one': {'level': 2}}"]
    assert "Looks." in engine.chat.decode(engine.seen[0][0])


async def test_the_response_budget_counts_turns_and_observations(tiny_model):
    group, engine = await play(agent_job(tiny_model, maxResponseTokens=200), [tool_call("look"), "x" * 300])
    (prompt, _), (context, reply) = engine.seen
    assert len(context) + len(reply) - len(prompt) == 200
    assert group.episodes[0].stop_reason is StopReason.MAX_EPISODE_TOKENS


def test_a_class_that_cannot_be_made_is_refused(tiny_model):
    with pytest.raises(UserError, match=r"agent\.tools\[0\]\.function is 'shelf:Shelf', which failed on its args"):
        checked_data(agent_job(tiny_model, tools=[{"function": "shelf:Shelf"}]))


def test_a_tools_output_loses_the_part_that_is_named():
    left, middle = (Tool(builtin="python", maxOutputCharacters=3, truncation=side) for side in ("left", "middle"))
    assert clipped("abcdefg", left) == "[4 characters are left out.]efg"
    assert clipped("abcdefg", middle) == "a[4 characters are left out.]fg"
    assert clipped("abc", middle) == "abc"
