"""Cases worked out on paper. tests/consumer compares whole steps with a plain reference and with TRL."""

import math
import sys
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rljob.consumer import objective
from rljob.consumer.optimizer import schedule_factor
from rljob.core.advantages import gae, kl_estimate, length_penalty, subtract_baseline
from rljob.core.recipe import AdvantageRecipe, KLRecipe, LossRecipe, check_recipe, recipe_of
from rljob.errors import UserError
from rljob_api.algorithm import Filter, LengthPenalty
from rljob_api.training import Schedule
from support.episodes import episode_of, node_of
from support.tiny import make_spec


def advantages(rewards, **recipe):
    return subtract_baseline(np.array(rewards, float), np.ones(len(rewards), int), AdvantageRecipe(**recipe))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("grpo", [1.5, -0.5, -0.5, -0.5]), ("drgrpo", [0.75, -0.25, -0.25, -0.25]), ("rloo", [1, -1 / 3, -1 / 3, -1 / 3])],
)
def test_group_advantages(kind, expected):
    assert advantages([1, 0, 0, 0], type=kind) == pytest.approx(expected, rel=1e-5)
    assert advantages([1e9 + 1, 1e9, 1e9, 1e9], type=kind) == pytest.approx(expected, rel=1e-5)
    assert not advantages([0.2] * 3, type=kind).any()
    assert not advantages([0.7], type=kind).any()


def test_gae():
    rewards = np.array([0.0, -0.5, 1.0])
    assert gae(rewards, np.zeros(3), 1, 1) == pytest.approx([0.5, 0.5, 1])
    assert gae(rewards, np.zeros(3), 0.5, 1) == pytest.approx([0, 0, 1])
    # The TD errors are 0, -0.5 and 0.2.
    assert gae(rewards, np.array([0.2, 0.4, 0.8]), 0.5, 0.5) == pytest.approx([-0.1125, -0.45, 0.2])


@given(st.lists(st.floats(-9, 9), min_size=1, max_size=70), st.floats(0, 1), st.floats(0, 1))
def test_gae_is_its_recursion(rewards, discount, gae_lambda):
    values = np.sin(np.arange(len(rewards)))
    expected, later, next_value = [], 0, 0
    for reward, value in zip(rewards[::-1], values[::-1], strict=True):
        later = reward + discount * next_value - value + discount * gae_lambda * later
        next_value = value
        expected.append(later)
    assert gae(np.array(rewards), values, discount, gae_lambda) == pytest.approx(expected[::-1], abs=1e-9)


@pytest.mark.parametrize(("turns", "expected"), [([6], 0), ([7], 0.5), ([10], 2), ([6, 6], 0), ([1, 8, 2], 1), ([], 0)])
def test_length_penalty(turns, expected):
    versions = [-1, *(version for length in turns for version in [0] * length + [-1])]
    episode = episode_of(versions, versions, versions)
    assert length_penalty(episode, 10, LengthPenalty(bufferTokens=4, factor=2)) == expected


def test_a_turn_that_a_branch_divides_counts_whole_and_its_siblings_do_not_add_to_it():
    episode = episode_of(*[[0] * 5] * 3)
    episode.nodes += [node_of(*[[0] * 2] * 3, parent=0), node_of(*[[0] * 3] * 3, parent=0)]
    assert length_penalty(episode, 10, LengthPenalty(bufferTokens=4, factor=2)) == 1


def tokens(ratios, advantages, episode=None):
    old = torch.full((len(ratios),), -2.0)
    logprobs = (old + torch.tensor(ratios).log()).requires_grad_()
    episode = torch.tensor(episode or [0] * len(ratios))
    return objective.Tokens(logprobs, old, old, torch.tensor(advantages).float(), old, episode)


@pytest.mark.parametrize(
    ("recipe", "ratios", "signs", "gradients", "clipped"),
    [
        (LossRecipe(), [1.1, 1.25, 0.5, 0.5, 4.0], [1, 1, 1, -1, -1], [-1.1, 0, -0.5, 0, 4], [0, 1, 0, 1, 0]),
        (LossRecipe(clip_high=0.28), [1.25, 1.3], [1, 1], [-1.25, 0], [0, 1]),
        (LossRecipe(dual_clip=3), [2.0, 4.0], [-1, -1], [2, 0], [0, 1]),
        (LossRecipe("cispo", clip_low=1, clip_high=1), [0.1, 1.5, 4.0], [1, 1, -1], [-0.1, -1.5, 2], [0, 0, 1]),
        (LossRecipe("gspo"), [2.0, 0.605], [1, 1], [-1.1, -1.1], [0, 0]),
        (LossRecipe("gspo"), [2.0, 1.0], [1, 1], [0, 0], [1, 1]),
    ],
)
def test_policy_losses(recipe, ratios, signs, gradients, clipped):
    given = tokens(ratios, signs)
    loss, where = objective.surrogate_loss(given, recipe)
    loss.sum().backward()
    assert given.logprobs.grad.tolist() == pytest.approx(gradients, abs=1e-5)
    assert where.tolist() == clipped


def test_importance_weights_are_truncated_and_never_infinite():
    old, engine = torch.tensor([-1.0, -1.0, -2.0, -1.0]), torch.tensor([-1.0, -1.5, -1.0, -500.0])
    weights = objective.importance_weights(objective.Tokens(old, old, engine, old, old, old), LossRecipe())
    assert weights.tolist() == pytest.approx([1, math.exp(0.5), math.exp(-1), 2])


@pytest.mark.parametrize(
    ("estimator", "expected"), [("k1", [0, 2, -20]), ("k2", [0, 2, 200]), ("k3", [0, math.exp(-2) + 1, 10])]
)
def test_kl_estimators(estimator, expected):
    logprobs, reference = torch.tensor([-3.0, -1.0, -500.0]), torch.full((3,), -3.0)
    recipe = KLRecipe(estimator=estimator)
    assert kl_estimate(logprobs - reference, recipe, torch.expm1).tolist() == pytest.approx(expected)
    assert kl_estimate((logprobs - reference).numpy(), recipe).tolist() == pytest.approx(expected)


def test_the_value_loss_stops_rewarding_a_prediction_that_moved_far():
    loss = objective.value_loss(torch.tensor([0.1, 0.9, -0.9]), torch.zeros(3), torch.ones(3), clip=0.2)
    assert loss.tolist() == pytest.approx([0.9**2 / 2, 0.8**2 / 2, 1.9**2 / 2])


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]),
        ("cosine", [0.5, 1, 1, 0.75, 0.25]),
    ],
)
def test_schedules(kind, expected):
    schedule = Schedule(type=kind, warmupSteps=2)
    assert [schedule_factor(schedule, step, 5) for step in range(1, 6)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "prompts", "updates"), [("grpo", 16, 1), ("gspo", 16, 4), ("cispo", 3, 3), ("dapo", 16, 4), ("dapo", 1, 1)]
)
def test_a_preset_that_is_defined_by_its_clip_makes_several_updates(name, prompts, updates):
    spec = make_spec(algorithm={"name": name}, training={"promptsPerStep": prompts})
    check_recipe(spec)
    assert recipe_of(spec).updates == updates


def test_a_decay_falls_towards_its_minimum():
    schedule = Schedule(type="cosine", warmupSteps=2, minRatio=0.2)
    assert [schedule_factor(schedule, step, 5) for step in range(1, 7)] == pytest.approx([0.5, 1, 1, 0.8, 0.4, 0.2])


@pytest.mark.parametrize("name", ["ppo", "reinforce++"])
def test_one_sample_is_enough_where_the_baseline_is_not_the_groups(name):
    check_recipe(make_spec(algorithm={"name": name}, rollout={"samplesPerPrompt": 1}))


def test_an_override_changes_only_what_it_names():
    recipe = recipe_of(make_spec(algorithm={"name": "dapo", "loss": {"clipLow": 0}}))
    assert recipe.loss == LossRecipe(clip_low=0, clip_high=0.28, normalization="token")
    assert recipe.filter == Filter()
    assert not recipe_of(make_spec(algorithm={"name": "ppo", "kl": {"coefficient": 0}})).has_reference


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"algorithm": {"advantage": {"type": "rloo", "function": "a:b"}}}, "both type and function"),
        ({"algorithm": {"loss": {"type": "ppo", "function": "a:b"}}}, "both type and function"),
        ({"algorithm": {"name": "cispo", "loss": {"dualClip": 3}}}, "dualClip does not apply"),
        ({"algorithm": {"kl": {"target": 0.1}}}, "needs a coefficient"),
        ({"algorithm": {"kl": {"coefficient": 0.1, "estimator": "k1"}}}, "zero on average"),
        ({"reference": {}}, "nothing uses it"),
        ({"rollout": {"samplesPerPrompt": 1}, "algorithm": {"name": "ppo", "filter": {}}}, "drop every group"),
        ({"critic": {}}, "serve the gae advantage"),
        ({"algorithm": {"lengthPenalty": {"bufferTokens": 9}}}, "at most rollout.maxNewTokens"),
        ({"training": {"updatesPerStep": 3}}, "at most training.promptsPerStep"),
        ({"algorithm": {"name": "gspo"}, "training": {"updatesPerStep": 1}}, "has grpo's gradient"),
        ({"algorithm": {"name": "cispo"}, "training": {"promptsPerStep": 1}}, "has grpo's gradient"),
        ({"algorithm": {"loss": {"type": "gspo"}}, "training": {"updatesPerStep": 1}}, r"loss\.type\) has grpo's"),
        ({"algorithm": {"loss": {"clipHigh": 0.28}}}, "clipHigh does nothing"),
        ({"algorithm": {"loss": {"clipLow": 0}}}, "clipLow does nothing"),
        ({"algorithm": {"loss": {"dualClip": 3}}}, "dualClip does nothing"),
        ({"algorithm": {"name": "ppo"}, "critic": {"valueClip": 0.5}}, "valueClip does nothing"),
        ({"algorithm": {"loss": {"function": "a:b", "clipLow": 0.1}}, "training": {"updatesPerStep": 2}}, "not apply"),
    ],
)
def test_settings_that_cannot_work_are_refused(sections, message):
    with pytest.raises(UserError, match=message):
        check_recipe(make_spec(**sections))


@pytest.mark.parametrize(
    ("part", "function", "message"),
    [
        ("advantage", lambda rewards, lengths: rewards.mean(), "one finite number for each"),
        ("advantage", lambda rewards, lengths: rewards * math.nan, "one finite number for each"),
        ("advantage", lambda rewards: rewards, "failed: TypeError"),
        ("loss", lambda tokens: tokens.logprobs.sum(), "shaped like"),
        ("loss", lambda tokens: tokens.advantages, "has no gradient"),
        ("loss", lambda tokens: tokens.rewards, "failed: AttributeError"),
    ],
)
def test_a_mistake_in_a_users_part_names_the_field(monkeypatch, part, function, message):
    monkeypatch.setitem(sys.modules, "own", types.SimpleNamespace(part=function))
    with pytest.raises(UserError, match=f"algorithm.{part}.function: .*{message}"):
        if part == "advantage":
            advantages([0, 1], function="own:part")
        else:
            objective.surrogate_loss(tokens([1.0], [1]), LossRecipe(function="own:part"))


def test_a_warm_up_can_be_a_share_of_the_steps():
    factors = [schedule_factor(Schedule(warmupRatio=0.07), step, 100) for step in (1, 7, 8)]
    assert factors == pytest.approx([1 / 7, 1, 1])
