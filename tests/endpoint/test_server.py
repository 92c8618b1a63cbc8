"""Keys, limits, retries, refusals and failures."""

import asyncio
import io
import json

import anthropic
import openai
import pytest
from aiohttp import web

from rljob.core.episode import StopReason
from rljob.errors import GroupFailed, WorkerLost
from rljob.producer.endpoint import server
from rljob.producer.endpoint.api import Refusal
from rljob.producer.endpoint.body import BodyParser
from rljob.producer.endpoint.chat_completions import ChatCompletions
from rljob.producer.endpoint.messages import AnthropicMessages
from rljob.producer.endpoint.responses import Responses

QUESTION = {"role": "user", "content": "Q"}
CHAT = {"model": "any", "messages": [QUESTION]}
BODIES = {"chat/completions": CHAT, "responses": {"model": "any", "input": "Q"}, "messages": CHAT | {"max_tokens": 9}}


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def text_in(body):
    return body["choices"][0]["message"]["content"]


async def test_a_key_opens_its_own_episode_and_dies_with_it(serve):
    async with serve("mine") as mine:
        assert mine.episode.base_url.startswith("http://127.0.0.1:")
        async with serve("other") as other:
            stored = await other.openai.responses.create(model="any", input="Q")
            with pytest.raises(openai.BadRequestError, match="not found"):
                await mine.openai.responses.create(model="any", input="Q", previous_response_id=stored.id)
        with pytest.raises(openai.AuthenticationError):
            await other.openai.models.list()
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            await other.anthropic.messages.create(**BODIES["messages"])
        for path, body in BODIES.items():
            assert (await mine.post(path, body, {"Authorization": ""}))[0] == 401
        assert (await mine.post("embeddings", {}))[0] == 404
        assert mine.episode.calls == 0


async def test_an_episodes_end_cancels_its_calls_which_record_nothing(serve):
    async with serve("never") as served:
        served.engine.may_answer.clear()
        call = asyncio.create_task(served.openai.chat.completions.create(**CHAT))
        await until(lambda: served.engine.started)
    with pytest.raises(openai.AuthenticationError, match="has ended"):
        await call
    assert served.episode.calls == 0


async def test_calls_are_limited_also_when_they_come_at_once(serve):
    async with serve("1", "2", "3", max_calls=2) as served:
        replies = await asyncio.gather(*(served.post("chat/completions", CHAT) for _ in range(3)))
        assert sorted(status for status, _ in replies) == [200, 200, 403]
        with pytest.raises(anthropic.PermissionDeniedError, match="all its 2 calls"):
            await served.anthropic.messages.create(**BODIES["messages"])
    assert (served.episode.calls, served.episode.stop_reason) == (2, StopReason.MAX_TURNS)


async def test_a_request_past_a_limit_is_refused(serve):
    async def chunks():
        for _ in range(17):
            yield b" " * (1 << 20)

    async with serve() as served:
        for data in (io.BytesIO(b" " * (server.MAX_REQUEST_BYTES + 1)), chunks()):
            status, body = await served.post("messages", data=data)
            assert (status, body["error"]["type"]) == (413, "request_too_large")
        status, body = await served.post("chat/completions", CHAT | {"messages": [QUESTION] * 10_001})
        assert (status, body["error"]["param"]) == (400, "messages")
        for data in (b"", b"[]", b"[" * 100_000, b'{"model": "\\ud800"}', b"\xff"):
            assert (await served.post("responses", data=data))[0] == 400


async def test_the_clients_own_retry_gets_the_reply_that_was_under_way(serve):
    async with serve("first", "second") as served:
        served.engine.may_answer.clear()
        tries = []

        async def note(request):
            tries.append(request.headers["x-stainless-retry-count"])
            if len(tries) > 1:
                request.extensions["timeout"] = dict.fromkeys(("connect", "read", "write", "pool"))
                await until(lambda: served.engine.started)
                served.engine.may_answer.set()

        client = served.openai.with_options(timeout=openai.Timeout(None, read=0.1))
        client._client.event_hooks["request"].append(note)
        assert (await client.chat.completions.create(**CHAT)).choices[0].message.content == "first"
    assert (tries, served.engine.started) == (["0", "1"], 1)


async def test_an_equal_request_is_a_retry_only_if_it_says_so_or_its_client_hung_up(serve):
    async with serve("1", "2", "3", "4", max_calls=4) as served:
        ask = lambda **headers: served.post("chat/completions", CHAT, headers)  # noqa: E731
        first = await ask()
        assert await ask(**{"x-stainless-retry-count": "1"}) == first
        assert text_in((await ask(**{"x-stainless-retry-count": "0"}))[1]) == "2"
        assert [text_in((await ask(**{"Idempotency-Key": "k"}))[1]) for _ in range(2)] == ["3", "3"]
        served.engine.may_answer.clear()
        lost = asyncio.create_task(ask())
        await until(lambda: served.engine.started == 4)
        lost.cancel()
        await until(lambda: any(each.is_abandoned for each in served.episode._samplings.values()))
        served.engine.may_answer.set()
        assert text_in((await ask())[1]) == "4"
    assert (served.episode.calls, served.episode.stop_reason) == (4, StopReason.END)


async def test_a_slow_stream_is_kept_alive_and_can_end_in_an_error(serve, monkeypatch):
    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.01)
    opening = {
        "chat": lambda served: served.openai.chat.completions.create(**CHAT, stream=True),
        "responses": lambda served: served.openai.responses.create(**BODIES["responses"], stream=True),
        "messages": lambda served: served.anthropic.messages.create(**BODIES["messages"], stream=True),
    }
    for start in opening.values():
        with pytest.raises(WorkerLost):
            async with serve("Yes", WorkerLost("gone")) as served:
                served.engine.may_answer.clear()
                events = await start(served)
                served.engine.may_answer.set()
                assert "Yes" in str([each async for each in events])
                served.engine.may_answer.clear()
                events = await start(served)
                served.engine.may_answer.set()
                try:
                    ending = str([each async for each in events])
                except (openai.APIError, anthropic.APIError) as error:
                    ending = str(error)
        assert "the model has failed" in ending and served.episode.calls == 1


@pytest.mark.parametrize(
    ("error", "raised"), [(WorkerLost("gone"), WorkerLost), (GroupFailed("no"), GroupFailed), (KeyError(), GroupFailed)]
)
async def test_a_failure_of_ours_fails_the_episode_although_the_agent_goes_on(serve, error, raised):
    with pytest.raises(raised):
        async with serve("Yes", error, "never") as served:
            statuses = [(await served.post("chat/completions", CHAT))[0] for _ in range(3)]
            raise ValueError("the agent's own crash")
    assert (statuses, served.engine.started, served.episode.failed.is_set()) == ([200, 500, 500], 2, True)


REFUSED = [
    ("chat/completions", "n", 2),
    ("chat/completions", "logprobs", True),
    ("chat/completions", "logit_bias", {"5": 100}),
    ("chat/completions", "tool_choice", "required"),
    ("chat/completions", "response_format", {"type": "json_object"}),
    ("chat/completions", "functions", [{"name": "f"}]),
    ("chat/completions", "chat_template_kwargs", {"enable_thinking": False}),
    ("chat/completions", "max_tokens", "many"),
    ("chat/completions", "tools", [{"type": "custom", "custom": {"name": "f"}}]),
    ("chat/completions", "messages", [{"role": "function", "content": "1"}]),
    ("responses", "background", True),
    ("responses", "conversation", "conv_1"),
    ("responses", "truncation", "auto"),
    ("responses", "include", ["message.output_text.logprobs"]),
    ("responses", "text", {"format": {"type": "json_object"}}),
    ("responses", "tools", [{"type": "web_search"}]),
    ("messages", "tool_choice", {"type": "any"}),
    ("messages", "output_config", {"format": {"type": "json_schema", "schema": {}}}),
    ("messages", "tools", [{"type": "bash_20250124", "name": "bash"}]),
    ("messages", "mcp_servers", []),
    ("messages", "messages", [QUESTION, {"role": "assistant", "content": "The answer is"}]),
]


async def test_what_cannot_be_honoured_is_refused_by_name(serve):
    async with serve() as served:
        for path, name, value in REFUSED:
            status, body = await served.post(path, BODIES[path] | {name: value})
            assert status == 400, (path, name)
            assert any(word in body["error"]["message"] for word in (name, "format:", "prefill")), body
            assert served.episode.refusal == body["error"]["message"]
    assert served.engine.started == 0


async def test_no_url_in_a_request_is_fetched(serve):
    fetched = []

    async def note(request):
        fetched.append(request.path)
        return web.json_response({})

    runner = web.ServerRunner(web.Server(note))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}/file"
    parts = [
        ("chat/completions", "messages", {"type": "image_url", "image_url": {"url": url}}),
        ("responses", "input", {"type": "input_file", "file_url": url}),
        ("responses", "input", {"type": "input_image", "image_url": url}),
        ("messages", "messages", {"type": "image", "source": {"type": "url", "url": url}}),
    ]
    strict = {"type": "function", "function": {"name": "f", "strict": True, "parameters": {"$ref": url}}}
    async with serve("No.") as served:
        for path, name, part in parts:
            status, _ = await served.post(path, BODIES[path] | {name: [{"role": "user", "content": [part]}]})
            assert status == 400
    with pytest.raises(GroupFailed, match="the schema of the strict tool 'f' is invalid"):
        async with serve('<tool_call>{"name": "f", "arguments": {}}</tool_call>') as served:
            await served.post("chat/completions", CHAT | {"tools": [strict]})
    await runner.cleanup()
    assert not fetched


CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
SCHEMA = {"type": "object", "properties": {"x": {"type": "string"}}}
TEXT = [{"type": "text", "text": "t"}]
WHOLE_BODIES = {
    ChatCompletions: {
        "model": "any",
        "messages": [
            {"role": "user", "content": TEXT, "name": "n"},
            {"role": "assistant", "content": "a", "reasoning": "r", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c", "content": "r"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "description": "d", "parameters": SCHEMA}}],
        "stop": ["s"],
        "max_tokens": 1,
        "tool_choice": "auto",
        "stream_options": {"include_usage": True},
    },
    Responses: {
        "input": [
            {"role": "user", "content": TEXT},
            {"type": "reasoning", "summary": TEXT, "content": TEXT},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "r"},
        ],
        "tools": [{"type": "function", "name": "f", "description": "d", "parameters": SCHEMA}],
        "instructions": "i",
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
    },
    AnthropicMessages: {
        "model": "any",
        "system": TEXT,
        "messages": [
            QUESTION,
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "r"}, *TEXT]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": TEXT}]},
        ],
        "tools": [{"name": "f", "description": "d", "input_schema": SCHEMA}],
        "tool_choice": {"type": "auto"},
        "stop_sequences": ["s"],
        "output_config": {"effort": "low"},
    },
}


def places(value):
    """Each container in a JSON value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("kind", WHOLE_BODIES)
def test_a_wrong_value_anywhere_is_read_or_refused_and_is_never_our_failure(kind, qwen3):
    body = json.loads(json.dumps(WHOLE_BODIES[kind]))
    kind().read(body)
    for container, key in list(places(body)):
        right = container[key]
        for container[key] in (None, 7, True, "text", [], [7], [[]], {}, {"type": []}):
            try:
                call = kind().read(server._parsed(json.dumps(body).encode(), BodyParser()))
            except Refusal:
                continue
            assert all(isinstance(message["content"], str) for message in call.messages)
            qwen3.prompt_tokens(call.messages, call.tools)
        container[key] = right
