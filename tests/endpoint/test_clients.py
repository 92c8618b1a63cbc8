"""The providers' own clients, and the OpenAI Agents SDK, against the endpoint."""

import json

import anthropic
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response

import agents
from rljob.core.episode import StopReason

# Neither its spacing nor its tokens are those that the template and the tokenizer would give it.
CALLING = (
    "<think>\nabout it\n</think>\n\nLet me look. \n"
    '<tool_call>\n{"arguments":{"word":"abé"},"name":"look"}\n</tool_call>\n'
    '<tool_call>{"name": "look", "arguments": {"word": "c"}}</tool_call>'
)
TURNS = (CALLING, "<think>grab</think> A table \n", "Yes")
PARAMETERS = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
FUNCTION = {"name": "look", "description": "Looks a word up.", "parameters": PARAMETERS}
QUESTION = {"role": "user", "content": "Q"}
SURE = {"role": "user", "content": "Sure?"}
RESULTS = "<tool_response>\nfound abé\n</tool_response>\n<tool_response>\nfound c\n</tool_response>"

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def assert_one_conversation(served):
    assert served.parents() == [None, 0, 1]
    assert "Looks a word up." in served.context(0)
    assert RESULTS in served.context(1)
    episode = served.episode
    assert [each["role"] for each in episode.replies] == ["assistant", "tool", "tool", "assistant", "user", "assistant"]
    assert episode.replies[0]["content"] == CALLING
    assert episode.replies[0]["tool_calls"][0]["function"] == {"name": "look", "arguments": {"word": "abé"}}
    assert (episode.completion, episode.stop_reason, episode.branches) == ("Yes", StopReason.END, [episode.messages])


@both_ways
async def test_chat_completions(serve, stream):
    async def ask():
        request = {"model": "any", "messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}
        if not stream:
            completion = await client.chat.completions.create(**request, temperature=0, seed=1)
            return ChatCompletion.model_validate(completion.to_dict())
        state = ChatCompletionStreamState()
        async for chunk in await client.chat.completions.create(**request, stream=True, **usage):
            state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
        return state.current_completion_snapshot

    usage = {"stream_options": {"include_usage": True}}
    async with serve(*TURNS) as served:
        client = served.openai
        messages = [{"role": "developer", "content": "Be brief."}, QUESTION]
        first = await ask()
        message = first.choices[0].message
        assert (message.content, message.reasoning_content) == ("Let me look.", "about it")
        assert first.choices[0].finish_reason == "tool_calls"
        request, tokens = served.engine.calls[0]
        assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (len(request.tokens), len(tokens))
        assert request.sampling.temperature == 0.7
        messages.append(message.model_dump())
        for call in message.tool_calls:
            found = f"found {json.loads(call.function.arguments)['word']}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": found}]})
        messages += [{"role": "assistant", "content": (await ask()).choices[0].message.content.strip()}, SURE]
        del messages[2]["reasoning_content"]  # as clients do once the user speaks again
        assert (await ask()).choices[0].finish_reason == "stop"
    assert_one_conversation(served)
    assert served.episode.messages[:2] == [{"role": "system", "content": "Be brief."}, QUESTION]


@both_ways
@pytest.mark.parametrize("history", ["items", "references", "previous_response_id"])
async def test_responses(serve, stream, history):
    async def ask(new):
        request = {"model": "any", "instructions": "Be brief.", "tools": [{"type": "function"} | FUNCTION]}
        items.extend(new)
        is_stored = history == "previous_response_id" and responses
        request |= {"input": new, "previous_response_id": responses[-1].id} if is_stored else {"input": items}
        if stream:
            async with client.responses.stream(**request) as events:
                response = await events.get_final_response()
        else:
            response = await client.responses.create(**request)
            Response.model_validate(response.to_dict())
        responses.append(response)
        items.extend({"id": item.id} if history == "references" else item for item in response.output)
        return response

    async with serve(*TURNS) as served:
        client = served.openai
        items = []
        responses = []
        thought, _, *calls = (await ask([QUESTION])).output
        assert (thought.content[0].text, responses[0].output_text) == ("about it", "Let me look.")
        found = {call.call_id: f"found {json.loads(call.arguments)['word']}" for call in calls}
        await ask([{"type": "function_call_output", "call_id": id, "output": text} for id, text in found.items()])
        assert (await ask([SURE])).output_text == "Yes"
    assert_one_conversation(served)


@both_ways
async def test_anthropics_messages(serve, stream):
    async def ask():
        # Claude Code heads each request with a new line for billing, and moves its cache marker to the last message.
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={len(messages)}"}
        request = {"model": "any", "system": [billing, {"type": "text", "text": "Be brief."}], "tools": [tool]}
        *earlier, last = messages
        blocks = [{"type": "text", "text": last["content"]}] if isinstance(last["content"], str) else last["content"]
        marked = [block | {"cache_control": {"type": "ephemeral"}} for block in blocks]
        request["messages"] = [*earlier, last | {"content": marked}]
        counted = await client.messages.count_tokens(**request)
        if stream:
            async with client.messages.stream(**request, max_tokens=1000) as events:
                message = await events.get_final_message()
        else:
            message = await client.messages.create(**request, max_tokens=1000)
            anthropic.types.Message.model_validate(message.to_dict())
        assert counted.input_tokens == message.usage.input_tokens == len(served.engine.calls[-1][0].tokens)
        messages.append({"role": "assistant", "content": message.content})
        return message

    tool = {"name": "look", "description": FUNCTION["description"], "input_schema": PARAMETERS}
    async with serve(*TURNS) as served:
        client = served.anthropic
        messages = [QUESTION]
        first = await ask()
        thought, text, *uses = first.content
        assert (thought.thinking, text.text, first.stop_reason) == ("about it", "Let me look.", "tool_use")
        results = [
            {"type": "tool_result", "tool_use_id": use.id, "content": f"found {use.input['word']}"} for use in uses
        ]
        messages.append({"role": "user", "content": results})
        await ask()
        messages.append(SURE)
        assert (await ask()).stop_reason == "end_turn"
    assert_one_conversation(served)


@both_ways
@pytest.mark.parametrize("api", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
async def test_the_agents_sdk(serve, stream, api):
    @agents.function_tool
    def look(word: str) -> str:
        """Looks a word up."""
        return f"found {word}"

    async def run(input):
        config = agents.RunConfig(tracing_disabled=True)
        if not stream:
            return await agents.Runner.run(agent, input, run_config=config)
        result = agents.Runner.run_streamed(agent, input, run_config=config)
        async for _ in result.stream_events():
            pass
        return result

    agents.set_trace_processors([])
    async with serve(*TURNS) as served:
        agent = agents.Agent("reader", instructions="Be brief.", tools=[look], model=api("any", served.openai))
        first = await run("Q")
        assert first.final_output.strip() == "A table"
        assert (await run([*first.to_input_list(), SURE])).final_output == "Yes"
    assert_one_conversation(served)


async def test_any_name_is_a_model_for_both_providers(serve):
    async with serve("Yes") as served:
        [listed] = (await served.openai.models.list()).data
        assert openai.types.Model.model_validate(listed.to_dict()).id == "policy"
        [listed] = (await served.anthropic.models.list()).data
        assert anthropic.types.ModelInfo.model_validate(listed.to_dict()).max_input_tokens == 10_000
        assert (await served.openai.models.retrieve("org/name")).id == "org/name"
        client = served.anthropic.with_options(base_url=served.episode.base_url)  # as a function gets it
        assert (await client.messages.create(model="any", messages=[QUESTION], max_tokens=9)).content[0].text == "Yes"


async def test_a_stop_sequence_is_left_out_and_a_smaller_limit_holds(serve):
    async with serve("ab\nResult: 3", "ab END 3", "abcdef", "x" * 600, "1") as served:
        create = served.openai.chat.completions.create
        [choice] = (await create(model="any", messages=[QUESTION], stop="\nResult:")).choices
        assert (choice.message.content, choice.finish_reason) == ("ab", "stop")
        messages = [QUESTION, {"role": "assistant", "content": "ab"}, SURE]
        message = await served.anthropic.messages.create(
            model="any", messages=messages, max_tokens=99, stop_sequences=["END"]
        )
        assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("ab ", "stop_sequence", "END")
        messages += [{"role": "assistant", "content": "ab END"}, SURE]  # some agents put it back
        response = await served.openai.responses.create(model="any", input=messages, max_output_tokens=3)
        assert (response.output_text, response.incomplete_details.reason) == ("abc", "max_output_tokens")
        messages += [*response.output, SURE]
        response = await served.openai.responses.create(model="any", input=messages, max_output_tokens=9999)
        assert response.usage.output_tokens == 500
        assert served.episode.stop_reason is StopReason.MAX_NEW_TOKENS
    assert served.parents() == [None, 0, 1, 2]
    assert served.context(3).endswith("abc<|im_end|>\n<|im_start|>user\nSure?<|im_end|>\n<|im_start|>assistant\n")


async def test_a_full_context_has_each_providers_own_shape(serve):
    long = [{"role": "user", "content": "x" * 200}]
    async with serve("Yes", "No", max_tokens=100) as served:
        for create in (
            lambda: served.openai.chat.completions.create(model="any", messages=long, stream=True),
            lambda: served.openai.responses.create(model="any", input="x" * 5_000_000),
        ):
            with pytest.raises(openai.BadRequestError, match="maximum context length is 99 tokens") as caught:
                await create()
            assert caught.value.code == "context_length_exceeded"
        await served.anthropic.messages.create(model="any", messages=[QUESTION], max_tokens=9)
        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 2\d\d tokens > 99 maximum"):
            await served.anthropic.messages.create(model="any", messages=long, max_tokens=9)
        assert served.episode.stop_reason is StopReason.MAX_EPISODE_TOKENS
        await served.anthropic.messages.create(model="any", messages=[SURE], max_tokens=9)  # the agent has compacted
        assert (served.episode.stop_reason, served.episode.calls) == (StopReason.END, 2)
