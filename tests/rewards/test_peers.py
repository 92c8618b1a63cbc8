"""Reward functions in verl's and TRL's styles."""

import contextlib

import pytest

from rljob import usercode
from rljob.errors import GroupFailed, UserError
from rljob.rewards.checks import check_rewards
from rljob.rewards.data_source import compute_score
from rljob.rewards.scorer import Scorer
from rljob.sandbox import Sandbox
from rljob.stats.summary import Stats
from support.tiny import make_spec

MODULE = """
import dataclasses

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

@dataclasses.dataclass
class Sample:
    prompt: str
    response: str
    response_length: int
    label: str
    metadata: dict

async def for_slime(args, sample, **rest):
    assert isinstance(sample, Sample)
    return {"score": args.scale * (sample.response == sample.label) + sample.tool_call_count, "pred": sample.prompt}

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


async def test_a_function_of_slime_gets_a_sample():
    right, wrong = await scores([python("for_slime", args={"scale": 2})], ["7", "8"], {"label": "7"})
    assert (right.reward, wrong.reward, right.notes) == (2, 0, {"for_slime": {"pred": "Q"}})


@pytest.mark.parametrize(
    ("source", "truth", "text", "expected"),
    [
        ("openai/gsm8k", "1200", "#### 3 no, #### 1,200", 1),
        ("openai/gsm8k", "72", "The answer is 72", 0),
        ("openai/gsm8k", "72", "#### 72" + " " * 300, 0),
        ("lighteval/MATH", r"\frac{1}{2}", r"\boxed{3} no, \boxed{\dfrac{1}{2}}", 1),
        ("lighteval/MATH", "5", "Answer: 5", 0),
        ("lighteval/MATH", "5", r"\boxed{5", 0),
        ("math_dapo", "34", "So.\nanswer: $34$\n", 1),
        ("aime2024", "34", r"Answer: \boxed{34}", 1),
        ("math_dapo", "34", r"\boxed{34}", -1),
        ("math_dapo", "34", "Answer: 33 or 34", -1),
        ("hiyouga/geometry3k", "5", r"<think>Hm.</think>\boxed{4}", 0.1),
        ("hiyouga/geometry3k", "5", r"\boxed{5}", 0.9),
        ("numina_olympiads", "5", "The answer is 5.", 1),
        ("searchR1_nq", {"target": ["x", "Keld Bridge"]}, "<answer>y</answer><answer> the keld bridge.</answer>", 1),
        ("searchR1_nq", {"target": ["x"]}, "<answer>x</answer>" * 11, 0.25),
        ("searchR1_nq", {"target": "Keld"}, "<answer>Keld bridge</answer>", 0),
    ],
)
def test_the_default_reward_of_verl_goes_by_the_data_source(source, truth, text, expected):
    assert compute_score(source, text, truth)["score"] == pytest.approx(expected)


async def test_the_default_reward_of_verl_counts_accuracy_and_refuses_other_sources():
    default = [python("rljob.rewards.data_source:compute_score")]
    right, wrong = await scores(default, ["Answer: 7", "Answer: 8"], {"data_source": "math_dapo"}, "7")
    assert [(each.reward, each.is_correct) for each in (right, wrong)] == [(1, True), (-1, False)]
    with pytest.raises(ValueError, match="no default reward for the data_source 'taco'"):
        compute_score("taco", "print(1)", "{}")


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
