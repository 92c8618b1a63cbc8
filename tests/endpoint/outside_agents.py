"""Agents on the real clients, for whole runs. Each reports how many tokens the endpoint said that it had sampled."""

import json

import anthropic
import openai

import agents

TURNS = 3
FUNCTION = {"name": "bash", "description": "Runs."}
PARAMETERS = {"type": "object", "properties": {"command": {"type": "string"}}}


def result(counts):
    return {"reward": counts[0] / 10 + sum(counts) / 1000, "sampled": sum(counts), "calls": len(counts)}


async def with_openai(row, base_url, api_key):
    tools = [{"type": "function", "function": FUNCTION | {"parameters": PARAMETERS}}]
    messages = [{"role": "user", "content": json.dumps(row)}]
    counts = []
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(TURNS):
            completion = await client.chat.completions.create(model="any", messages=messages, tools=tools)
            counts.append(completion.usage.completion_tokens)
            message = completion.choices[0].message
            results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in message.tool_calls or ()]
            messages += [message, *(results or [{"role": "user", "content": "Go on"}])]
    return result(counts)


async def with_anthropic(row, base_url, api_key):
    tools = [FUNCTION | {"input_schema": PARAMETERS}]
    messages = [{"role": "user", "content": json.dumps(row)}]
    counts = []
    async with anthropic.AsyncAnthropic(base_url=base_url, api_key=api_key) as client:
        for _ in range(TURNS):
            async with client.messages.stream(model="any", messages=messages, tools=tools, max_tokens=99) as stream:
                message = await stream.get_final_message()
            counts.append(message.usage.output_tokens)
            uses = [block for block in message.content if block.type == "tool_use"]
            results = [{"type": "tool_result", "tool_use_id": use.id, "content": "ok"} for use in uses]
            messages += [message.to_param(), {"role": "user", "content": results or "Go on"}]
    return result(counts)


async def with_the_sdk(row, base_url, api_key):
    class Counter(agents.RunHooks):
        async def on_llm_end(self, context, agent, response):
            counts.append(response.usage.output_tokens)

    @agents.function_tool
    def bash(command: str) -> str:
        """Runs."""
        return "ok"

    counts = []
    history = []
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        agent = agents.Agent("tester", tools=[bash], model=agents.OpenAIResponsesModel("any", client))
        for text in (json.dumps(row), "Go on"):
            question = {"role": "user", "content": text}
            run = await agents.Runner.run(agent, [*history, question], hooks=Counter(), max_turns=50)
            history = run.to_input_list()
    return result(counts)


async def run(row, base_url, api_key):
    clients = {"openai": with_openai, "anthropic": with_anthropic, "sdk": with_the_sdk}
    return await clients[row["client"]](row, base_url, api_key)
