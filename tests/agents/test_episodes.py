import asyncio

import pytest

from rljob.core.episode import LOSS_MASK, StopReason
from rljob.errors import GroupFailed, UserError, WorkerLost
from rljob.producer.engines.base import Completion
from support.scripted_engine import ScriptedEngine, checked_data, producing, tool_call
from support.tiny import make_spec

TOOLS = '''
import asyncio, os, time
import rljob

def add(a: int, b: int = 1) -> int:
    """Adds two numbers.

    Args:
        a: The first.
    """
    return a + b

@rljob.tool(name="do", description="Does as it is told.")
def obey(what: str, row):
    if what == "hang":
        time.sleep(100)
    if what == "crash":
        os._exit(1)
    return {"row": row["prompt"], "flood": "x" * 10**6}[what]

arrived = []
async def meet(guests: int) -> str:
    """Returns once this many calls have come."""
    arrived.append(1)
    while len(arrived) < guests:
        await asyncio.sleep(0.01)
    return "met"

def bare(a: int): ...

def untyped(a):
    """Has no types."""
'''
GAMES = """
import os, pathlib, time
import rljob

class Game(rljob.Environment):
    def __init__(self, replies=(), opening=None, log=None):
        self.replies, self.opening, self.log = list(replies), opening, log
    def reset(self, row):
        return f"Guess {os.getpid()}" if self.opening == "own" else self.opening
    def step(self, text):
        reply = self.replies.pop(0)
        if reply == "hang":
            time.sleep(100)
        return tuple(reply["step"]) if isinstance(reply, dict) else reply
    def close(self):
        if self.log:
            with open(self.log, "a") as log:
                log.write("closed\\n")

class AsyncGame(Game):
    async def step(self, text):
        return super().step(text)
"""
AGAIN = [{"role": "user", "content": "Again."}]


@pytest.fixture
def job(tiny_model):
    def make(rollout=None, **sections):
        code = {"files": {"my_tools.py": TOOLS, "games.py": GAMES}}
        return make_spec(tiny_model, code=code, rollout={"maxNewTokens": 2000} | (rollout or {}), **sections)

    return make


def game(name="Game", **args):
    return {"environment": {"class": f"games:{name}", "args": args}}


async def play(spec, turns, **options):
    async with producing(spec, ScriptedEngine(spec, turns)) as generate:
        return await generate(**options)


async def test_a_plain_group_is_scored(job):
    group = await play(job(), ["1"], samples=3)
    assert [(e.reward, e.reward_parts, e.completion, e.stop_reason) for e in group.episodes] == 3 * [
        (1, {"exact": 1}, "1", StopReason.END)
    ]
    assert group.episodes[0].messages == [{"role": "user", "content": "0 + 1?"}, {"role": "assistant", "content": "1"}]


async def test_groups_started_together_reach_the_engine_together_with_distinct_seeds(job):
    seeds, arrived = [], []

    class Engine:
        worker_peak_bytes = 0

        async def generate(self, request):
            seeds.append(request.seed)
            await asyncio.sleep(0)
            arrived.append(len(seeds))
            return Completion([1], [0.0], [0], StopReason.END)

    async with producing(job(), Engine()) as generate:
        await asyncio.gather(generate(0, samples=4), generate(1, samples=4))
        assert arrived == [8] * 8
        await generate(0, samples=4)
    assert len(set(seeds[:8])) == 8
    assert seeds[8:] == seeds[:4]


@pytest.mark.parametrize("error", [GroupFailed, WorkerLost])
async def test_a_failed_episode_cancels_its_siblings(job, error):
    running = []

    class Engine:
        async def generate(self, request):
            if len(running) == 3:
                raise error("no")
            running.append(1)
            try:
                await asyncio.Event().wait()
            finally:
                running.pop()

    async with producing(job(), Engine()) as generate:
        with pytest.raises(error):
            await generate(samples=4)
        assert not running


async def test_every_failure_of_a_tool_becomes_an_observation(job):
    tools = [
        {"function": "my_tools:add"},
        {"function": "my_tools:obey", "timeoutSeconds": 1, "maxOutputCharacters": 60},
    ]
    heard = {
        tool_call("add", a="2"): "3",
        tool_call("do", what="row"): "0 + 1?",
        tool_call("add", b=2): "Error: wrong arguments. a: Field required",
        tool_call("subtract"): "Error: there is no tool 'subtract'. The tools are add, do.",
        '<tool_call>{"name": "add", </tool_call>': "Error: the tool call is malformed: Expecting property name",
        "<tool_call>[1]</tool_call>": "Error: the tool call is malformed: it needs a name",
        tool_call("add", a=1) * 17: "Error: make at most 16 tool calls",
        tool_call("do", what="fail"): "Error: KeyError: 'fail' (my_tools.py, line 19)",
        tool_call("do", what="hang"): "Error: it timed out after 1 s",
        tool_call("do", what="crash"): "Error: its process died",
        tool_call("do", what="flood"): "x" * 60 + "\n[The output was cut off after 60 characters.]",
    }
    group = await play(job(agent={"tools": tools, "maxTurns": 20}), [*heard, "1"])
    results = [message["content"] for message in group.episodes[0].messages if message["role"] == "tool"]
    assert [result[: len(start)] for result, start in zip(results, heard.values(), strict=True)] == [*heard.values()]
    assert group.episodes[0].reward == 1
    stats = group.stats.flatten()
    assert (stats["turns/avg"], stats["tool_calls/avg"], stats["tool_errors/avg"]) == (12, 11, 8)


async def test_episodes_wait_for_tools_at_the_same_time(job):
    spec = job(agent={"tools": [{"function": "my_tools:meet", "timeoutSeconds": 20}]})
    group = await play(spec, [tool_call("meet", guests=8), "1"], samples=8)
    assert [episode.messages[2]["content"] for episode in group.episodes] == ["met"] * 8


@pytest.mark.parametrize(
    ("agent", "rollout", "reason", "turns"),
    [
        (game(replies=[AGAIN] * 9) | {"maxTurns": 3}, {}, StopReason.MAX_TURNS, 3),
        (game(replies=[AGAIN] * 9), {"maxNewTokens": 5}, StopReason.MAX_NEW_TOKENS, 1),
        (game(replies=[AGAIN] * 9), {"maxEpisodeTokens": 50}, StopReason.MAX_EPISODE_TOKENS, 1),
        (game(replies=[AGAIN] * 9), {"maxEpisodeTokens": 66}, StopReason.MAX_EPISODE_TOKENS, 2),
        (game(replies=["hang"]) | {"timeoutSeconds": 0.5}, {}, StopReason.TIMEOUT, 1),
        (game(replies=[AGAIN, None]), {}, StopReason.DONE, 2),
        ({}, {"stop": ["tokens"]}, StopReason.STOP_TEXT, 1),
    ],
)
async def test_each_limit_has_its_stop_reason(job, agent, rollout, reason, turns):
    group = await play(job(rollout, agent=agent), ["ten tokens"])
    episode = group.episodes[0]
    assert (episode.stop_reason, len(episode.messages) // 2) == (reason, turns)
    assert episode.column(LOSS_MASK)[-1]
    assert len(group.prompt_tokens) + len(episode.tokens) <= rollout.get("maxEpisodeTokens", 4096)


@pytest.mark.parametrize("name", ["Game", "AsyncGame"])
async def test_an_environment_continues_the_message_and_gives_rewards(job, name, tmp_path):
    replies = [{"step": [" found ", 0.25, False]}, "Go on.", {"step": [None, 0.5, True]}]
    spec = job({"stop": ["</s>"]}, agent=game(name, replies=replies, opening="Hi", log=str(tmp_path / "log")))
    for episode in (await play(spec, ["<s>q</s>", "hm", "1"], samples=2)).episodes:
        assert [message["content"] for message in episode.messages] == ["Hi", "<s>q</s> found hm", "Go on.", "1"]
        assert bytes(map(int, episode.column(LOSS_MASK)[:17])) == b"\1" * 8 + b"\0" * 7 + b"\1" * 2
        assert (episode.reward, episode.reward_parts) == (1.75, {"exact": 1, "environment": 0.75})
    assert (tmp_path / "log").read_text() == "closed\n" * 2


@pytest.mark.parametrize(("replies", "cause"), [([], "IndexError"), ([3], "it returned 3")])
async def test_a_broken_environment_fails_the_group_and_is_closed(job, replies, cause, tmp_path):
    with pytest.raises(GroupFailed, match=f"step failed: {cause}"):
        await play(job(agent=game(replies=replies, log=str(tmp_path / "log"))), ["1"])
    assert (tmp_path / "log").exists()


async def test_episodes_that_open_differently_share_what_they_can(job):
    spec = job(agent=game(replies=[None], opening="own"))
    engine = ScriptedEngine(spec, ["1"])
    async with producing(spec, engine) as generate:
        group = await generate(samples=3)
    assert engine.chat.decode(group.prompt_tokens).startswith("user\nGuess ")
    whole = [[*group.prompt_tokens, *episode.tokens] for episode in group.episodes]
    assert sorted(whole) == sorted(context + made for context, made in engine.seen)
    assert [episode.column(LOSS_MASK).sum() for episode in group.episodes] == [2, 2, 2]


async def test_each_source_has_its_own_agent_and_rewards(job):
    rows = [{"prompt": "?", "answer": "1"}]
    spec = job(
        data={"train": [{"name": "talk", "rows": rows}, {"name": "plain", "rows": rows, "agent": {}}]},
        agent=game(replies=[AGAIN, None]),
        rewards=[{"type": "exact", "sources": ["plain"]}],
    )
    async with producing(spec, ScriptedEngine(spec, ["1"])) as generate:
        talk, plain = [(await generate(source=source)).episodes[0] for source in (0, 1)]
    assert (len(talk.messages), talk.reward_parts) == (4, {"environment": 0})
    assert (len(plain.messages), plain.reward_parts) == (2, {"exact": 1})


async def test_a_reward_error_is_counted_with_the_next_group(job):
    files = {"files": {"picky.py": "def score(completion, answer): return 1 / (int(answer) - 1)"}}
    spec = make_spec(job().model.name, code=files, rewards=[{"type": "python", "function": "picky:score"}])
    async with producing(spec, ScriptedEngine(spec, ["1"])) as generate:
        with pytest.raises(GroupFailed, match="ZeroDivisionError"):
            await generate(0)
        assert (await generate(1)).stats.flatten()["reward_errors/score"] == 1
        assert "reward_errors/score" not in (await generate(1)).stats.flatten()


def test_the_tools_descriptions_count_towards_a_prompts_length(job):
    rows = [{"prompt": "x" * length, "answer": "1"} for length in (10, 400)]
    spec = job(
        agent={"tools": [{"function": "my_tools:add"}]}, data={"train": [{"rows": rows}], "maxPromptTokens": 500}
    )
    assert len(checked_data(spec).train) == 1


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        ({"tools": [{"function": "my_tools:bare"}]}, r"^agent.tools\[0\].function .* no docstring"),
        ({"tools": [{"function": "my_tools:untyped"}]}, "`a` needs a name and a type"),
        ({"tools": [{"function": "my_tools:ad"}]}, "Did you mean add"),
        ({"tools": [{"builtin": "python"}] * 2}, "two tools are named 'python'"),
        (game(level=3), "does not fit agent.environment.args"),
        ({"environment": {"class": "my_tools:add"}}, "should be a class"),
    ],
)
def test_mistakes_are_found_in_the_preflight(job, agent, message):
    with pytest.raises(UserError, match=message):
        checked_data(job(agent=agent, sandbox="none"))
