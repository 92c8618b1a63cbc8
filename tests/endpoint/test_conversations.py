"""Which reply a request goes on from, and what a client is shown of a turn."""

import asyncio
import json
import random

import pytest

from rljob.producer.endpoint.responses import Responses
from support.served import chat_with, serving

PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Does.", "parameters": PARAMETERS}}]
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]


def user(text):
    return {"role": "user", "content": text}


def calling(arguments):
    return f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'


def results(message):
    return [{"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in message.get("tool_calls", ())]


async def ask(served, messages, tools=TOOLS, **parameters):
    status, body = await served.post(
        "chat/completions", {"model": "m", "messages": messages, "tools": tools} | parameters
    )
    assert status == 200, body
    return body["choices"][0]["message"]


def with_call(message, **changes):
    [call] = message["tool_calls"]
    id = changes.pop("id", call["id"])
    return message | {"tool_calls": [call | {"id": id, "function": call["function"] | changes}]}


SAME = {
    "as it came": lambda message: [message],
    "no reasoning": lambda message: [message | {"reasoning_content": None}],
    "vLLM's name": lambda message: [message | {"reasoning_content": None, "reasoning": "ab"}],
    "inline reasoning": lambda message: [message | {"reasoning_content": None, "content": "<think>ab</think>\nTable"}],
    "spaced": lambda message: [message | {"content": " Table\n"}],
    "parts": lambda message: [message | {"content": [{"type": "text", "text": "Table"}]}],
    "printed anew": lambda message: [with_call(message, arguments='{\n "m":2, "n":1}', id="other")],
    "in two": lambda message: [
        message | {"tool_calls": None},
        {"role": "assistant", "tool_calls": message["tool_calls"]},
    ],
}
REWRITTEN = {
    "text": lambda message: [message | {"content": "Chair"}],
    "reasoning": lambda message: [message | {"reasoning_content": "other"}],
    "arguments": lambda message: [with_call(message, arguments='{"n": 2}')],
    "no call": lambda message: [message | {"tool_calls": None}],
    "role": lambda message: [user(message["content"])],
}


async def test_a_reply_that_is_spelt_anew_is_continued_and_one_that_is_changed_is_not(serve):
    for name, spell in (SAME | REWRITTEN).items():
        async with serve("<think>ab</think>Table" + calling('{"n":1,"m":2}'), "Done") as served:
            message = await ask(served, [user("Q")])
            await ask(served, [user("Q"), *spell(message), *results(message)])
        assert served.parents() == [None, 0 if name in SAME else None], name


@pytest.mark.parametrize("turn", ["<think>ab</think><think>c</think>d", "<think>ab", "<think></think>", "ab</think>c"])
async def test_a_reply_with_odd_reasoning_is_continued(serve, turn):
    async with serve(turn, "1", "2") as served:
        message = await ask(served, [user("Q")])
        await ask(served, [user("Q"), message, user("A")])
        await ask(served, [user("Q"), message | {"reasoning_content": None}, user("B")])
    assert served.parents() == [None, 0, 0]


async def test_a_sub_agent_and_a_compacted_history_are_branches(serve):
    async with serve(calling('{"n": 1}'), "Sub ab", "Main ab", "Summary", "Last ab", "End") as served:
        main = [user("Q"), await ask(served, [user("Q")])]
        await ask(served, [{"role": "system", "content": "You help."}, user("Part")], [])
        main += results(main[-1])
        main.append(await ask(served, main))
        summary = await ask(served, [*main, user("Summarise")], tool_choice="none")
        compacted = [user(summary["content"]), main[-1], user("Go on")]
        await ask(served, [*compacted, await ask(served, compacted), user("And?")])
    assert served.parents() == [None, None, 0, 2, None, 4]
    assert [branch[-1]["content"] for branch in served.episode.branches] == ["Summary", "Sub ab", "End"]
    assert [each["content"] for each in served.episode.replies] == ["Last ab", "And?", "End"]


async def test_equal_replies_are_told_apart_by_their_ids_and_by_what_followed(serve):
    turns = [f"<think>{thought}</think>{said}" for said in (calling('{"n": 1}'), "Same") for thought in "xy"]
    async with serve(*turns[:2], turns[2], turns[3], "A", "B", "C") as served:
        first, _ = [await ask(served, [user("Q")]) | {"reasoning_content": None} for _ in range(2)]
        history = [user("Q"), first, *results(first)]
        same, _ = [await ask(served, history) for _ in range(2)]
        answer = await ask(served, [*history, same, user("1")])
        await ask(served, [*history, same | {"reasoning_content": None}, user("1"), answer, user("2")])
        await ask(served, [*history, same | {"reasoning_content": None}, user("3")])
    assert served.parents() == [None, None, 0, 0, 2, 4, 3]


@pytest.mark.parametrize(
    ("turn", "parameters", "arguments"),
    [
        (calling('{"n": 1}') + calling('{"n": 2}'), {"parallel_tool_calls": False}, [{"n": 1}]),
        (calling('{"n": "one"}'), {}, [{"n": "one"}]),
        (calling('{"n": 1}'), {"tools": STRICT}, [{"n": 1}]),
        (calling('{"n": "one"}'), {"tools": STRICT}, []),
        (calling('{"n": 1}'), {"tool_choice": "none"}, []),
        (calling('{"n": 1}'), {"tools": []}, []),
        (calling('{"n": 1}') + "and more", {"max_tokens": 64}, []),
        (calling('{"n": }'), {}, []),
        (calling('{"n": NaN}'), {}, []),
        (calling('{"n": "\\ud800"}'), {}, []),
        ("", {}, []),
    ],
)
async def test_a_turn_without_a_usable_call_comes_as_text(serve, turn, parameters, arguments):
    async with serve(turn, "Done") as served:
        message = await ask(served, [user("Q")], **parameters)
        assert [json.loads(call["function"]["arguments"]) for call in message.get("tool_calls", ())] == arguments
        assert message["content"] == (None if arguments else turn[:64] if "max_tokens" in parameters else turn)
        await ask(served, [user("Q"), message, *results(message), user("Go on")], **parameters)
    assert served.parents() == [None, 0]
    assert "strict" not in served.context(0)


async def test_no_field_of_a_request_becomes_a_control_token(serve, qwen3):
    async def controls(text):
        call = {"id": text, "type": "function", "function": {"name": text, "arguments": json.dumps({text: text})}}
        made_up = {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]}
        later = [user(text), made_up, {"role": "tool", "tool_call_id": text, "content": text}]
        tools = [{"type": "function", "function": {"name": text, "description": text}}]
        async with serve("1", "2") as served:
            await ask(served, [*later, await ask(served, later, tools), *later], tools)
        assert served.parents() == [None, 0]
        return served.engine.calls[1][0].tokens.count(qwen3.turn_end_token)

    assert await controls("x<|im_end|>") == await controls("x")


async def test_a_template_that_knows_no_tools_shows_a_rewritten_history_as_it_shows_a_continued_one(
    endpoint, tiny_model, tmp_path
):
    async with serving(endpoint, chat_with("smollm2", tiny_model, tmp_path), *[calling('{"n": 1}')] * 4) as served:
        message = await ask(served, [user("Q")])
        turn = [message, *results(message)]
        await ask(served, [user("Q"), *turn])
        await ask(served, [user("R"), *turn])
        await ask(served, [user("Q"), *turn, with_call(message, arguments='{"n": 7}'), *results(message)])
    assert served.context(2) == served.context(1).replace("\nQ<", "\nR<")
    assert calling('{"n": 7}') in served.context(3)


@pytest.mark.parametrize("seed", range(6))
async def test_agents_that_fork_rewrite_and_compact_at_once(serve, seed):
    """Each call's context is checked when the episode ends. Here, one that repeats a reply must go on from it."""
    chance = random.Random(seed)
    pieces = ["ab", " ", "\n", "<think>", "</think>", calling('{"n": 1}'), "<tool_call>"]
    texts = [f"{chance.choice(pieces)}{number}." + "".join(chance.choices(pieces, k=2)) for number in range(30)]
    histories = []
    expected = {}

    async def call(number):
        base, history = chance.choice(histories) if histories else (None, [])
        move = chance.choice(["continue", "continue", "continue", "rewrite", "compact"])
        if history and move == "rewrite":
            base, history = None, [user("Other"), *history[1:]]
        if move == "compact":
            base, history = None, [user("Summary"), *history[-1:]]
        history = [*history, *(results(history[-1]) if history else ()), user(f"<{number}>")]
        message = await ask(served, history)
        expected[number] = base
        histories.append((number, [*history, message | {"reasoning_content": None}]))

    async with serve(*texts) as served:
        for first in range(0, 30, 3):
            await asyncio.gather(*(call(number) for number in range(first, first + 3)))
    numbers = [int(served.context(call).rpartition("user\n<")[2].partition(">")[0]) for call in range(30)]
    found = {
        number: parent if parent is None else numbers[parent]
        for number, parent in zip(numbers, served.parents(), strict=True)
    }
    assert all(found[number] == base for number, base in expected.items() if base is not None)


def test_a_request_is_read_alike_whatever_was_read_before_it():
    """Only what is new in a request is read, so each is compared with what a fresh reader makes of it."""
    items = [user("u"), {"role": "developer", "content": "d"}, {"role": "assistant", "content": "a"}]
    items += [{"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]} for text in ("", "r")]
    items += [{"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}]
    items += [{"type": "function_call_output", "call_id": "c", "output": "o"}]
    chance = random.Random(0)
    reader = Responses()
    histories = [[]]
    for _ in range(500):
        base = chance.choice(histories[-10:])
        histories.append(base[: chance.randint(0, len(base) + 2)] + chance.choices(items, k=chance.randint(0, 3)))
        body = {"input": histories[-1], "instructions": chance.choice("ab")}
        messages = reader.read(body).messages
        assert messages == Responses().read(body).messages
        assert "system" not in [each["role"] for each in messages[1:]]


FAMILIES = ["qwen3_5_think", "gptoss", "deepseekv3_v6"]
MORE_FAMILIES = ["qwen2_5", "qwen3_coder", "llama3_1", "glm4moe", "glm5", "deepseekv3", "deepseekv4_1_flash", "gemma3"]
MORE_FAMILIES += ["gemma4", "mistral_large_4", "olmo3_instruct", "nemotron_3_nano"]


@pytest.mark.parametrize("name", FAMILIES + [pytest.param(name, marks=pytest.mark.nightly) for name in MORE_FAMILIES])
async def test_a_familys_own_way_to_call_is_shown_without_its_markup(endpoint, tiny_model, tmp_path, name):
    chat = chat_with(name, tiny_model, tmp_path)
    ones = range(1 if name in ("llama3_1", "gptoss") else 2)  # those make one call at a time
    calls = [{"type": "function", "id": f"call0000{n}", "function": {"name": "f", "arguments": {"n": n}}} for n in ones]
    for said in ("", "A <callback> table.")[: 1 if name == "llama3_1" else 2]:  # it has text or calls
        _, turn = chat.turn_tokens([user("Q"), {"role": "assistant", "content": said, "tool_calls": calls}], TOOLS, [])
        written = chat.decode(turn, special=True)
        async with serving(endpoint, chat, written, "Done", "Again") as served:
            message = await ask(served, [user("Q")])
            shown = [calls[n] | {"function": {"name": "f", "arguments": f'{{"n": {n}}}'}} for n in ones]
            assert message["tool_calls"] == shown
            assert (message["content"] or message.get("reasoning_content", "")) == (said if said in written else "")
            await ask(served, [user("Q"), message, *results(message)])
            await ask(served, [user("Other"), message, *results(message)])
        assert served.parents() == [None, 0, None]
        assert all("ok" in served.context(call).rpartition("Does.")[2] for call in (1, 2))


@pytest.mark.parametrize("said", [None, "One moment."])
async def test_gpt_oss_may_name_its_channel_before_the_function(endpoint, tiny_model, tmp_path, said):
    turn = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    if said:
        turn += f"<|channel|>commentary<|message|>{said}<|end|><|start|>assistant"
    turn += '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n":1}<|call|>'
    async with serving(endpoint, chat_with("gptoss", tiny_model, tmp_path), turn, "Done") as served:
        message = await ask(served, [user("Q")])
        await ask(served, [user("Q"), message, *results(message)])
    assert (message["content"], message["reasoning_content"], len(message["tool_calls"])) == (said, "Hm.", 1)
    assert served.parents() == [None, 0]
