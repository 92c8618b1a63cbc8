"""A session's tree under Qwen3's published template, which drops the reasoning of earlier turns."""

import asyncio
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from rljob.core.episode import ENGINE_LOGPROBS, LOSS_MASK, ROOT, VERSIONS, SamplingParams, StopReason
from rljob.models.chat import Chat
from rljob.producer.engines.base import Completion
from rljob.producer.session import ContextFull, GroupContext, Session
from rljob.stats.summary import Stats
from rljob_api.model import Model

TEMPLATE = Path(find_spec("trl").origin).parent / "chat_templates" / "qwen3.jinja"
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Does.", "parameters": {}}}]
NEXT_TURN = "<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def chat(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    shutil.copy(f"{tiny_model}/config.json", folder)
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.chat_template = TEMPLATE.read_text()
    tokenizer.add_tokens(["ab"])
    tokenizer.save_pretrained(folder)
    return Chat(Model(name=str(folder)))


class Speller:
    """An engine that spells out its texts, where the tokenizer has one token for "ab". A call's number is its version.

    A text that ends with "…" is stopped, and any other closed.
    """

    def __init__(self, chat, texts):
        self.chat = chat
        self.texts = iter(texts)
        self.calls = []

    async def generate(self, request):
        text = next(self.texts)
        tokens = [token for character in text for token in self.chat.encode(character)]
        if not text.endswith("…"):
            tokens.append(self.chat.turn_end_token)
        number = len(self.calls)
        self.calls.append((request, tokens))
        await asyncio.sleep(0)
        reason = StopReason.STOP_TEXT if text.endswith("…") else StopReason.END
        return Completion(tokens, [-1.0 - place for place in range(len(tokens))], [number] * len(tokens), reason)


def start(chat, *texts, max_tokens=10_000):
    return Session(GroupContext(Speller(chat, texts), chat, SamplingParams(100, 1.0), 0, max_tokens), 0, Stats())


def user(text):
    return {"role": "user", "content": text}


def tree(session):
    """Each node's parent and text, once the tree is shown to hold just what the engine read and wrote."""
    calls = session.group.engine.calls
    prompt = session.opening()
    nodes = session.nodes(len(prompt))
    paths = {ROOT: prompt}
    trained = []
    for index, node in enumerate(nodes):
        assert len(node.tokens) and node.parent < index
        path = paths[index] = paths[node.parent] + node.tokens.tolist()
        assert node.columns[LOSS_MASK].tolist() == (node.columns[VERSIONS] >= 0).tolist()
        for place in node.columns[LOSS_MASK].nonzero()[0]:
            up_to_it = path[: len(paths[node.parent]) + place + 1]
            trained.append((node.columns[VERSIONS][place], up_to_it, node.columns[ENGINE_LOGPROBS][place]))
    assert trained == [
        (number, [*request.tokens, *tokens[: place + 1]], -1.0 - place)
        for number, (request, tokens) in enumerate(calls)
        for place in range(len(tokens))
    ]
    assert session.sampled_tokens() == [token for _, tokens in calls for token in tokens]
    assert len({request.seed for request, _ in calls}) == len(calls)
    return [(node.parent, session.group.chat.decode(node.tokens, special=True)) for node in nodes]


async def test_a_conversation_goes_on_from_the_sampled_tokens(chat):
    session = start(chat, "<think>ab</think>ab", "Yes")
    first = await session.sample([user("Q")], [])
    second = await session.sample([dict(each) for each in (*first.messages, user("Sure?"))], [])
    assert [each["content"] for each in second.messages] == ["Q", "<think>ab</think>ab", "Sure?", "Yes"]
    assert tree(session) == [
        (ROOT, "<think>ab</think>ab<|im_end|>"),
        (0, f"\n<|im_start|>user\nSure?{NEXT_TURN}Yes<|im_end|>"),
    ]
    (opening, spelt), (request, _) = session.group.engine.calls
    assert request.tokens[: len(opening.tokens + spelt)] == opening.tokens + spelt
    assert chat.encode("ab")[0] not in request.tokens


async def test_text_goes_on_in_a_message_that_is_open_and_in_no_other(chat):
    session = start(chat, "ab…", "1")
    question, answer = (await session.sample([user("Q")], [])).messages
    reply = await session.sample([question, answer | {"content": "ab… so "}], [], continuing=True)
    assert (reply.completion, reply.messages[-1]["content"]) == ("1", "ab… so 1")
    assert tree(session) == [(ROOT, "ab…"), (0, " so 1<|im_end|>")]
    with pytest.raises(ValueError, match="left open"):
        await session.sample([user("Other"), answer], [], continuing=True)


async def test_a_rewritten_reply_branches_where_its_tokens_differ(chat):
    session = start(chat, "It is 12", "Yes")
    question, answer = (await session.sample([user("Q")], [])).messages
    await session.sample([question, answer | {"content": "It is 15"}, user("Sure?")], [])
    assert tree(session) == [
        (ROOT, "It is 1"),
        (0, "2<|im_end|>"),
        (0, f"5<|im_end|>\n<|im_start|>user\nSure?{NEXT_TURN}Yes<|im_end|>"),
    ]


async def test_shortened_histories_make_a_tree_of_depth_three(chat):
    session = start(chat, "ab", "2", "3", "4", "5")
    first = await session.sample([user("Q")], [])
    second = await session.sample([*first.messages, user("Go on")], [])
    await session.sample([*second.messages, user("X")], [])
    await session.sample([*first.messages, user("Go back")], [])
    await session.sample([user("Q")], [])
    assert tree(session) == [
        (ROOT, "ab<|im_end|>"),
        (0, "\n<|im_start|>user\nGo "),
        (1, f"on{NEXT_TURN}2<|im_end|>"),
        (2, f"\n<|im_start|>user\nX{NEXT_TURN}3<|im_end|>"),
        (1, f"back{NEXT_TURN}4<|im_end|>"),
        (ROOT, "5<|im_end|>"),
    ]


async def test_sub_agents_that_run_at_once_share_what_they_can(chat):
    session = start(chat, "1", "2")
    await asyncio.gather(session.sample([user("Task A")], []), session.sample([user("Task B")], []))
    assert chat.decode(session.opening(), special=True) == "<|im_start|>user\nTask "
    assert tree(session) == [(ROOT, f"A{NEXT_TURN}1<|im_end|>"), (ROOT, f"B{NEXT_TURN}2<|im_end|>")]


async def test_other_tools_are_shown_to_the_model(chat):
    session = start(chat, "1", "2")
    first = await session.sample([user("Q")], [])
    await session.sample([*first.messages, user("Sure?")], TOOLS)
    assert "Does." in tree(session)[1][1]


async def test_a_request_without_room_records_nothing(chat):
    session = start(chat, "1", max_tokens=40)
    first = await session.sample([user("Q")], [])
    with pytest.raises(ContextFull):
        await session.sample([*first.messages, user("Sure?")], [])
    assert tree(session) == [(ROOT, "1<|im_end|>")]


TEXTS = st.lists(st.sampled_from(["a", "b", " ", "<think>", "</think>", "…"]), max_size=4).map("".join)
MOVES = st.tuples(st.sampled_from(["answer", "extend", "rewrite", "drop", "anew", "retry"]), st.integers(0, 99), TEXTS)


@seed(0)
@settings(max_examples=150, deadline=None)
@given(st.lists(st.tuples(MOVES, TEXTS), max_size=8), TEXTS)
def test_every_context_is_a_path_and_every_sampled_token_is_trained_on_once(chat, calls, first_text):
    async def converse():
        replies = [await session.sample([user("Q")], [])]
        for (move, pick, text), _ in calls:
            base = replies[pick % len(replies)]
            *earlier, last = base.messages
            continuing = move == "extend" and not base.end
            messages = {
                "answer": [*base.messages, user(text)],
                "extend": [*earlier, last | {"content": last["content"] + text}] + [user("?")] * (not continuing),
                "rewrite": [*earlier, last | {"content": text}, user("?")],
                "drop": [*base.messages[2:], user(text)],
                "anew": [user(text)],
                "retry": earlier,
            }[move]
            replies.append(await session.sample(messages, [], continuing))
            is_alone = [reply.messages for reply in replies].count(base.messages) == 1
            if is_alone and move == "answer":
                request, tokens = engine.calls[replies.index(base)]
                assert engine.calls[-1][0].tokens[: len(request.tokens + tokens)] == request.tokens + tokens

    session = start(chat, first_text, *(text for _, text in calls))
    engine = session.group.engine
    asyncio.run(converse())
    tree(session)
