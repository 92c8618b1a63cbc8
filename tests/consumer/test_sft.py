"""Supervised fine-tuning, from rows to the gradient."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from rljob.core.episode import LOSS_MASK, ROOT
from rljob.driver import supervised
from rljob.driver.preflight import preflight
from rljob.errors import UserError
from support.ranks import assert_close, layout, merged, run, save, saved_tensors, train
from support.tiny import make_spec

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
REASONED = {"role": "assistant", "content": "A", "reasoning_content": "Because."}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]


def talk(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


WITH_A_CALL = [
    *talk("Add."),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "2"},
    {"role": "assistant", "content": "It is 2."},
]


def planned(folder, rows, template=None, data=None, **sections):
    model = {"name": folder, "chatTemplate": template and (TEMPLATES / f"{template}.jinja").read_text()}
    sections = {
        "rewards": [],
        "algorithm": {"name": "sft"},
        "data": {"train": [{"rows": rows}]} | (data or {}),
    } | sections
    spec = make_spec(folder, **sections)
    return preflight(spec.model_validate(spec.model_dump() | {"model": model}), None)


def groups_of(plan):
    return [plan.demonstrations.group(prompt, 0) for prompt in plan.data.train.in_file_order()]


def learnt(plan):
    episodes = [group.episodes[0] for group in groups_of(plan)]
    return [plan.demonstrations.chat.decode(each.tokens[each.column(LOSS_MASK)]) for each in episodes]


@pytest.mark.parametrize("split", [{}, {"data": 2, "pipeline": 2}], ids=str)
def test_the_loss_and_gradient_are_those_of_transformers_with_labels(model, tmp_path, split):
    """The labels come from TRL's copy of the template, which marks the assistant's turns."""
    rows = [{"messages": talk("Hi", "Hello", "More?", "No.")}, {"messages": WITH_A_CALL, "tools": TOOLS}]
    training = {"optimizer": {"maxGradNorm": 0}, "maxTokensPerMicrobatch": 256}
    plan = planned(model("llama"), rows, "qwen2_5", consumers=layout(**split), training=training)
    stats, _ = run(plan.spec, (train, groups_of(plan)), (save, tmp_path))

    tokenizer = AutoTokenizer.from_pretrained(model("llama"))
    marking = {
        "chat_template": (TEMPLATES / "qwen2_5_training.jinja").read_text(),
        "return_assistant_tokens_mask": True,
    }
    encoded = [tokenizer.apply_chat_template(row["messages"], row.get("tools"), **marking) for row in rows]
    tokens, marked = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(each[key]) for each in encoded], batch_first=True)
        for key in ("input_ids", "assistant_masks")
    )
    # It also marks the line break after a turn's end, which no model samples.
    is_after_the_end = (tokens == tokenizer.convert_tokens_to_ids("<|im_end|>")).roll(1, 1)
    reference = AutoModelForCausalLM.from_pretrained(model("llama"))
    loss = reference(tokens, labels=tokens.masked_fill((marked == 0) | is_after_the_end, -100)).loss
    loss.backward()
    assert merged(stats)["loss"] == pytest.approx(loss.item(), abs=1e-5)
    momentum = {name: each.grad / 10 for name, each in reference.named_parameters()}
    assert_close(saved_tensors(tmp_path, "policy", "/exp_avg"), momentum, 1e-5)


@given(
    st.lists(
        st.tuples(st.lists(st.integers(0, 1), max_size=6), st.lists(st.integers(0, 1), min_size=1, max_size=3)),
        min_size=1,
        max_size=5,
    )
)
def test_each_turn_is_trained_once_and_after_its_own_context(turns):
    paths = [supervised._Path([9, *context, *reply], 1 + len(context)) for context, reply in turns]
    root, nodes = supervised._tree(paths, 0)
    read = {ROOT: root}
    trained = []
    for index, node in enumerate(nodes):
        before = read[node.parent]
        read[index] = before + node.tokens.tolist()
        trained += [read[index][: len(before) + place + 1] for place in np.flatnonzero(node.columns[LOSS_MASK])]
    assert trained == [path.tokens[: end + 1] for path in paths for end in range(path.given, len(path.tokens))]


def test_the_usual_layouts_of_rows(tiny_model):
    dialogue = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "c"}]
    rows = [
        {"prompt": "Q", "completion": "a"},
        {"prompt": talk("Example", "not this", "Q"), "completion": [{"role": "assistant", "content": "b"}]},
        {"conversations": dialogue},
        {"messages": [*talk("Q"), {"role": "assistant", "content": "no", "weight": 0}, *talk("Q", "d", "Thanks")]},
        {"prompt": talk("Q", "e<|im_end|>", "Q", "f")},
    ]
    assert learnt(planned(tiny_model, rows)) == ["a", "b", "c", "d", "e<|im_end|>f"]
    data = {"completionField": "answer", "promptTemplate": "Solve {question}"}
    assert learnt(planned(tiny_model, [{"question": "1+1", "answer": 2}], data=data)) == ["2"]


def test_a_conversation_beside_its_question(tiny_model):
    for data in ({}, {"completionField": "messages"}):
        plan = planned(tiny_model, [{"prompt": "Q", "messages": talk("Q", "A")}], data=data)
        assert plan.data.train.prompt(0).messages == talk("Q", "A")


def test_a_sharegpt_turn_of_weight_0_is_not_learnt(tiny_model):
    asked = {"from": "human", "value": "Q"}
    dialogue = [asked, {"from": "gpt", "value": "bad", "weight": 0}, asked, {"from": "gpt", "value": "good"}]
    assert learnt(planned(tiny_model, [{"conversations": dialogue}])) == ["good"]


def test_reasoning_that_a_prompt_would_lose_counts_towards_the_length(tiny_model):
    rows = [{"messages": talk("Q", f"<think>{'So. ' * count}</think>A")} for count in (200, 1)]
    plan = planned(tiny_model, rows, "deepseek_r1_distill", {"maxPromptTokens": 150})
    assert [prompt.row for prompt in plan.data.train.in_file_order()] == [1]


def test_reasoning_in_a_field_of_its_own_is_learnt(tiny_model):
    assert "Because." in learnt(planned(tiny_model, [{"messages": [*talk("Q"), REASONED]}], "qwen3"))[0]


def test_a_conversation_that_answers_an_evaluation_prompt_is_held_out(tiny_model):
    rows = [{"messages": talk("One?", "1", "More?", "no")}, {"messages": talk("Two?", "2")}]
    data = {"eval": [{"rows": [{"messages": talk("One?", "1")}]}]}
    plan = planned(tiny_model, rows, data=data, rewards=[{"type": "exact"}])
    assert learnt(plan) == ["2"]
    assert [(each.messages, each.answer) for each in plan.data.eval["eval"]] == [(talk("One?"), "1")]


@pytest.mark.parametrize(
    ("row", "sections", "message"),
    [
        ({"prompt": "Q"}, {}, "no reply of the assistant's to learn. Set data.completionField"),
        ({"prompt": "Q", "completion": None}, {}, "the reply is None"),
        ({"prompt": "Q"}, {"data": {"completionField": "reply"}}, "no column 'reply'"),
        ({"prompt": talk("Q", "<think>So</think>A")}, {"template": "qwen3_5_nothink"}, "Row 0 of train: .* leaves out"),
        ({"prompt": [*talk("Q"), REASONED]}, {"template": "qwen2_5"}, "leaves out"),
        ({"prompt": talk("Q", "A")}, {"data": {"maxPromptTokens": 9, "truncation": "left"}}, "truncation does not"),
        ({"prompt": talk("Q", "A")}, {"rewards": [{"type": "exact"}]}, "rewards score only data.eval"),
        ({"prompt": talk("Q", "A")}, {"algorithm": {"name": "sft", "kl": {}}}, "algorithm.kl does not apply"),
        ({"prompt": talk("Q", "A")}, {"rollout": {"temperature": 0.7}}, "rollout.temperature does not apply"),
    ],
)
def test_mistakes(tiny_model, row, sections, message):
    with pytest.raises(UserError, match=message):
        planned(tiny_model, [row], **sections)
