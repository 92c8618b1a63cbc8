"""What the preflight asks of a teacher, and of a job that has one."""

import json
import shutil

import pytest

from rljob.core.recipe import check_recipe, recipe_of
from rljob.driver.preflight import preflight
from rljob.errors import UserError
from support.tiny import make_spec

ROWS = [{"rows": [{"prompt": "Hello"}]}]


def distill(policy, teacher, **sections):
    usual = {"algorithm": {"name": "distill"}, "rewards": [], "data": {"train": ROWS}}
    return make_spec(policy, teacher={"model": {"name": str(teacher)}}, **usual | sections)


def test_it_needs_no_reward_and_only_one_sample(tiny_model):
    plan = preflight(distill(tiny_model, tiny_model, rollout={"samplesPerPrompt": 1}), None)
    assert recipe_of(plan.spec).advantage.type == "reinforce"


def test_two_tokens_that_have_changed_places_are_found(tiny_model, tmp_path):
    teacher = shutil.copytree(tiny_model, tmp_path / "teacher")
    tokenizer = json.loads((teacher / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (teacher / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(UserError, match=r"in 2 tokens. Token \d+ is 'a' to the policy and 'b' to the teacher"):
        preflight(distill(tiny_model, teacher), None)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"data": {"train": ROWS, "eval": [{"rows": [{"prompt": "Hi"}]}]}}, "none scores the source 'eval'"),
        ({"algorithm": {"name": "grpo"}, "rollout": {"samplesPerPrompt": 1}}, "grpo advantage is always 0"),
    ],
)
def test_what_would_mean_nothing_is_refused(tiny_model, sections, message):
    with pytest.raises(UserError, match=message):
        preflight(distill(tiny_model, tiny_model, **sections), None)


def test_the_preset_needs_a_teacher(tiny_model):
    with pytest.raises(UserError, match="there is no teacher"):
        preflight(make_spec(tiny_model, algorithm={"name": "distill"}), None)


@pytest.mark.parametrize("rule", [{}, {"retireAbove": 0.9}], ids=str)
def test_a_filter_needs_rewards(rule):
    spec = make_spec(
        "model", rewards=[], teacher={"model": {"name": "t"}}, algorithm={"name": "distill", "filter": rule}
    )
    with pytest.raises(UserError, match="by its rewards, and there are none"):
        check_recipe(spec)
