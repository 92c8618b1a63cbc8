"""reasoning-gym's own datasets and scorers, with the scoring in the sandbox."""

import asyncio
from pathlib import Path

import pytest

from rljob.errors import UserError
from rljob_api.manifest import load_job
from support.scripted_engine import ScriptedEngine, checked_data, producing

EXAMPLE = Path(__file__).parents[2] / "examples/reasoning-gym/job.yaml"


@pytest.fixture
def gym(program):
    program("bwrap")
    return pytest.importorskip("reasoning_gym")


@pytest.mark.slow
async def test_the_example_is_scored_by_the_datasets_scorer_and_an_answer_reaches_no_file(gym, tiny_model, tmp_path):
    spec = load_job(EXAMPLE, [f"model.name={tiny_model}", "rollout.maxNewTokens=300"]).spec
    assert spec.needs_sandbox
    entry = gym.create_dataset("spiral_matrix", seed=3, size=1, min_n=2, max_n=3)[0]
    rewards = {
        f"<answer>{entry['answer']}</answer>": 1,
        f"<answer>[{entry['answer'].replace(' ', ', ')}]</answer>": 0.1,  # which the scorer evaluates
        f"<think><answer>{entry['answer']}</answer>": 0,
        f"<answer>open('{tmp_path}/written', 'w')</answer>": 0,
        "<answer>print(1.0), exit()</answer>": 0,
    }
    engine = ScriptedEngine(spec, [])
    async with producing(spec, engine) as generate:
        for reply, reward in rewards.items():
            engine.turns = [reply]
            (episode,) = (await generate(3)).episodes
            assert episode.reward == reward, reply
    assert entry["question"].strip() in episode.messages[0]["content"]
    assert not (tmp_path / "written").exists()


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["dataset=spiral", "config.min_n=9", "config.size=9"])
def test_a_wrong_dataset_or_config_is_refused_in_the_preflight(gym, tiny_model, setting):
    spec = load_job(EXAMPLE, [f"model.name={tiny_model}", f"agent.environment.args.{setting}"]).spec
    with pytest.raises(UserError, match=r"^agent.environment.args: reasoning-gym refuses"):
        checked_data(spec)


@pytest.mark.nightly
@pytest.mark.timeout(1800)
async def test_every_dataset_scores_in_the_sandbox_as_it_does_outside(gym):
    from rljob.environments.reasoning_gym import ReasoningGym

    async def differs(name):
        dataset = gym.create_dataset(name, seed=1, size=1)
        entry = dataset[0]
        answer = str(entry["answer"]).strip() or "0"
        environment = ReasoningGym(name)
        await environment.reset({"seed": 1})
        _, reward, _ = await environment.step(f"<answer>{answer}</answer>")
        return reward != float(dataset.score_answer(answer, entry))

    names = sorted(gym.factory.DATASETS.keys() - {"composite"})
    results = await asyncio.gather(*map(differs, names), return_exceptions=True)
    assert {name: result for name, result in zip(names, results, strict=True) if result} == {}
