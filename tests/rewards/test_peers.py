"""Reward functions in verl's and TRL's styles."""

import contextlib

import pytest

from rljob import usercode
from rljob.errors import GroupFailed, UserError
from rljob.rewards.checks import check_rewards
from rljob.rewards.scorer import Scorer
from rljob.sandbox import Sandbox
from rljob.stats.summary import Stats
from support.tiny import make_spec

MODULE = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    seen = [data_source, solution_str, ground_truth, extra_info]
    return {"score": bonus - 1, "acc": solution_str == ground_truth, "pred": repr(seen)}

def with_defaults(solution_str=None, ground_truth=None, **rest): return solution_str == ground_truth
def other_name(predict_str, ground_truth): return predict_str == ground_truth
def without_text(ground_truth, data_source): ...
def with_more(solution_str, ground_truth, method): ...

def rank(completions, **rest):
    lengths = [len(each[0]["content"]) for each in completions]
    return [sorted(lengths).index(length) for length in lengths]

async def echo(prompts, completions: list[str], level, trainer_state, log_extra, scale=1):
    log_extra("seen", [(prompt[-1]["content"], text) for prompt, text in zip(prompts, completions)])
    return [each * scale + trainer_state.global_step for each in level]

def searches(completions, **rest): return ["a" in each for each in completions]
def too_few(completions, **rest): return [1]
def lacks(completions, solution, **rest): ...
def get_length(factor): return lambda completion_ids, **rest: [factor * len(each) for each in completion_ids]
"""
ASKED = [{"role": "user", "content": "Q"}]


def python(name, **settings):
    return {"type": "python", "function": name if ":" in name else f"theirs:{name}"} | settings


def checked(*rewards):
    spec = make_spec(rewards=list(rewards), code={"files": {"theirs.py": MODULE}})
    usercode.install(spec.code, None)
    check_rewards(spec)
    return spec


async def scores(rewards, texts, row, answer=None):
    async with contextlib.AsyncExitStack() as stack:
        scorer = Scorer(checked(*rewards), Sandbox("none"), Stats())
        stack.push_async_callback(scorer.close)
        group = []
        for text in texts:
            replies = [{"role": "assistant", "content": text}]
            inputs = {"completion": text, "row": row, "answer": answer, "messages": ASKED + replies, "replies": replies}
            group.append(await scorer.begin("train", inputs | {"tokens": list(text.encode()), "step": 100}))
        await scorer.compare(group)
        return [scorer.weigh(each) for each in group]


async def test_a_function_of_verl_gets_its_rows_columns():
    row = {"data_source": "aime", "reward_model": {"ground_truth": "7"}, "extra_info": {"index": 3}}
    rewards = [python("compute_score", args={"bonus": 3}), python("with_defaults"), python("other_name")]
    right, wrong = await scores(rewards, ["7", "8"], row)
    assert right.parts == {"compute_score": 2, "acc": 1, "with_defaults": 1, "other_name": 1}
    assert (wrong.reward, wrong.is_correct, right.is_correct) == (2, False, True)
    assert wrong.notes["compute_score"]["pred"] == "['aime', '8', '7', {'index': 3, 'num_turns': 2}]"


async def test_a_function_of_trl_sees_its_whole_group():
    rewards = [python("rank"), python("echo", args={"scale": 2}), python("get_length", args={"factor": -1})]
    group = await scores([*rewards, {"type": "exact"}], ["bb", "a", "ccc"], {"level": 4}, answer="a")
    assert [each.parts for each in group] == [
        {"rank": 1, "echo": 108, "get_length": -2, "exact": 0},
        {"rank": 0, "echo": 108, "get_length": -1, "exact": 1},
        {"rank": 2, "echo": 108, "get_length": -3, "exact": 0},
    ]
    assert group[2].notes["echo"] == {"seen": "('Q', 'ccc')"}


@pytest.mark.slow
async def test_the_rewards_that_trl_ships_score_as_they_do_there():
    import trl.rewards

    texts = ["<think>\nSo.\n</think>\n\\boxed{\\frac{1}{2}}", "\\boxed{3}", "no no no no no no"]
    settings = {
        "accuracy_reward": None,
        "reasoning_accuracy_reward": None,
        "think_format_reward": None,
        "get_cosine_scaled_reward": {"max_len": 50},
        "get_repetition_penalty_reward": {},
        "get_soft_overlong_punishment": {"max_completion_len": 20, "soft_punish_cache": 10},
    }
    rewards = [python(f"trl.rewards:{name}", args=args or {}) for name, args in settings.items()]
    group = await scores(rewards, texts, {"solution": "$0.5$"})
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    ids = [list(text.encode()) for text in texts]
    for name, args in settings.items():
        function = getattr(trl.rewards, name) if args is None else getattr(trl.rewards, name)(**args)
        expected = function(completions=completions, completion_ids=ids, solution=["$0.5$"] * 3)
        assert [each.parts[name] for each in group] == expected
    assert [each.is_correct for each in group] == [True, False, False]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("with_defaults", "the row has no answer. Set data.answerField"),
        ("searches", r"annotate the parameter as list\[str\]"),
        ("too_few", "each of 2 completions"),
        ("lacks", "the column 'solution', but the row has level"),
    ],
)
async def test_what_would_score_wrongly_fails_the_group(name, message):
    with pytest.raises(GroupFailed, match=message):
        await scores([python(name)], ["a", "b"], {"level": 1})


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (python("without_text"), "Name it `solution_str`"),
        (python("with_more"), "asks for `method`"),
        (python("other_name", args={"strict": True}), r"args\.strict is not a setting"),
        (python("echo", args={"scael": 1}), r"args\.scael is not a setting"),
        (python("get_length", args={"factor": 1, "more": 2}), "unexpected keyword argument 'more'"),
    ],
)
def test_mistakes_are_found_in_the_preflight(reward, message):
    with pytest.raises(UserError, match=message):
        checked(reward)
