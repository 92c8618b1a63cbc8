"""The examples of outside agents, with an engine that says what a model that has learnt them would."""

from pathlib import Path

import pytest

from rljob.core.episode import paths
from rljob.models.chat import Chat
from rljob_api.manifest import load_job
from support.scripted_engine import producing, tool_call
from support.served import SpellingEngine
from support.user_modules import own_modules  # noqa: F401

EXAMPLES = Path(__file__).parents[2] / "examples"
SHOP = [
    tool_call("ask_keeper", input="What do bolts cost?"),
    tool_call("price", item="bolts"),
    "About 57 cents.",
    tool_call("multiply", a=202, b=57),
    "It is 11,514 cents.",
]
# For the first row: each episode's turns, its reward and its number of branches.
EPISODES = {
    "openai-client": [(["8", "13", "19"], 1, 1), (["8", "12"], 1 / 3, 1)],
    "sdk-agent": [(SHOP, 1, 2), ([tool_call("guess")], 0, 1), (["x" * 2000], 0, 1)],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EPISODES)
async def test_an_example_rewards_a_right_episode_and_scores_a_wrong_one(name, tiny_model):
    spec = load_job(EXAMPLES / name / "job.yaml", [f"model.name={tiny_model}"]).spec
    engine = SpellingEngine(Chat(spec.model), [])
    async with producing(spec, engine, EXAMPLES / name) as generate:
        for turns, reward, branches in EPISODES[name]:
            engine.texts = iter(turns)
            (episode,) = (await generate()).episodes
            assert (episode.reward, len(paths(episode.nodes))) == (pytest.approx(reward), branches), episode.messages
            assert next(engine.texts, None) is None
