"""What the endpoint adds to a call, with a thousand episodes at once, and how that grows with the conversation.

The engine is a stub, which answers with a tool call after a set time. The tokenizer and the chat template are a real
model's. The agents are plain HTTP clients in a second process, which send their whole history in each call. What a call
adds is the time that its agent waited, less the engine's set time.
"""

import argparse
import asyncio
import concurrent.futures
import json
import multiprocessing
import random
import resource
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

import aiohttp

MOST_ADDED_SECONDS = 0.010
MOST_GROWTH = 2.0  # from turn 10 to turn 100
APIS = ("chat/completions", "responses", "messages")
TURN = 'Let me look.\n<tool_call>\n{"name": "bash", "arguments": {"command": "grep -rn total src"}}\n</tool_call>'
RESULT = "src/report.py:41: total = sum(row.amount for row in rows)\n" * 8
PARAMETERS = {"type": "object", "properties": {"command": {"type": "string"}}}
FUNCTION = {"name": "bash", "description": "Runs a command."}


def first_request(api: str) -> dict:
    history = [{"role": "user", "content": "Find out why the report's total is wrong. " * 20}]
    if api == "responses":
        return {"input": history, "tools": [FUNCTION | {"type": "function", "parameters": PARAMETERS}]}
    if api == "messages":
        return {"messages": history, "max_tokens": 1000, "tools": [FUNCTION | {"input_schema": PARAMETERS}]}
    return {"messages": history, "tools": [{"type": "function", "function": FUNCTION | {"parameters": PARAMETERS}}]}


def add_turn(api: str, request: dict, response: dict) -> None:
    """Puts the reply and its call's result in the request."""
    if api == "responses":
        result = {"type": "function_call_output", "call_id": response["output"][-1]["call_id"], "output": RESULT}
        request["input"] += [*response["output"], result]
    elif api == "messages":
        result = {"type": "tool_result", "tool_use_id": response["content"][-1]["id"], "content": RESULT}
        request["messages"] += [{"role": "assistant", "content": response["content"]}]
        request["messages"] += [{"role": "user", "content": [result]}]
    else:
        message = response["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": RESULT}
        request["messages"] += [message, result]


def play(url: str, agents: list[tuple[str, str]], turns: int, spread: float) -> list[list[float]]:
    """Runs agents, each with an API and a key, which start within `spread` seconds. Returns each one's waits."""

    async def agent(http: aiohttp.ClientSession, api: str, key: str, delay: float) -> list[float]:
        await asyncio.sleep(delay)
        request = first_request(api) | {"model": "policy"}
        waits = []
        for _ in range(turns):
            data = json.dumps(request).encode()
            began = time.perf_counter()
            async with http.post(f"{url}/{api}", data=data, headers={"x-api-key": key}) as response:
                body = await response.read()
            waits.append(time.perf_counter() - began)
            if not response.ok:
                raise RuntimeError(body.decode())
            add_turn(api, request, json.loads(body))
        return waits

    async def all_agents() -> list[list[float]]:
        chance = random.Random(0)
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            return await asyncio.gather(*(agent(http, *each, chance.uniform(0, spread)) for each in agents))

    return asyncio.run(all_agents())


async def measure(options: argparse.Namespace, in_other_process: Callable[..., Awaitable[list[list[float]]]]) -> bool:
    # The agents' process imports this file too, and needs none of these.
    from rljob.core.episode import SamplingParams, StopReason
    from rljob.models.chat import Chat
    from rljob.producer.endpoint import Endpoint
    from rljob.producer.engines.base import Completion, Request
    from rljob.producer.session import GroupContext, Session
    from rljob.stats.summary import Stats
    from rljob_api.model import Model

    chat = Chat(Model(name=options.model))
    tokens = [*chat.encode(TURN), *chat.end_tokens[:1]]
    endpoint = await Endpoint.start()

    class StubEngine:
        def __init__(self, seconds: float) -> None:
            self.seconds = seconds
            self.running = self.most_running = self.longest = 0

        async def generate(self, request: Request) -> Completion:
            self.running += 1
            self.most_running = max(self.most_running, self.running)
            self.longest = max(self.longest, len(request.tokens))
            await asyncio.sleep(self.seconds)
            self.running -= 1
            return Completion(tokens, [-1.0] * len(tokens), [0] * len(tokens), StopReason.END)

    async def added(engine: StubEngine, apis: list[str], turns: int) -> list[list[float]]:
        """What was added to each call of episodes that run at once, one for each of `apis`."""
        async with AsyncExitStack() as stack:
            episodes = []
            for seed in range(len(apis)):
                session = Session(GroupContext(engine, chat, SamplingParams(1000, 1.0), seed, 1 << 20), 0, Stats())
                episodes.append(await stack.enter_async_context(endpoint.episode(session, turns)))
            agents = [(api, episode.api_key) for api, episode in zip(apis, episodes, strict=True)]
            waits = await in_other_process(play, episodes[0].base_url, agents, turns, engine.seconds)
        assert all(len(episode.branches) == 1 for episode in episodes)
        return [[wait - engine.seconds for wait in own] for own in waits]

    is_met = True
    print("| One episode at a time | Turn 10 | Turn 100 | Ratio | Context at turn 100 |\n|---|---|---|---|---|")
    for api in APIS:
        engine = StubEngine(0)
        runs = [(await added(engine, [api], 102))[0] for _ in range(options.repeats)]
        early, late = (statistics.median(each for run in runs for each in run[at - 3 : at + 2]) for at in (10, 100))
        print(f"| `{api}` | {early * 1e3:.1f} ms | {late * 1e3:.1f} ms | {late / early:.2f} | {engine.longest:,} |")
        is_met &= late <= MOST_GROWTH * early

    engine = StubEngine(options.engine_seconds)
    began = time.process_time()
    runs = await added(engine, [APIS[index % len(APIS)] for index in range(options.episodes)], options.turns)
    calls = [each for run in runs for each in run]
    busy = (time.process_time() - began) / len(calls)
    median, tail = statistics.median(calls), statistics.quantiles(calls, n=100)[-1]
    print(f"\n{engine.most_running:,} calls at once, of {options.engine_seconds:g} s each in the engine:")
    print(f"{median * 1e3:.1f} ms added at the median, and {tail * 1e3:.0f} ms at the 99th percentile.")
    print(f"A call takes {busy * 1e3:.1f} ms of the producer's CPU time, so it can serve {1 / busy:,.0f} a second.")
    await endpoint.close()
    return is_met and median < MOST_ADDED_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--engine-seconds", type=float, default=5.0)
    parser.add_argument("--repeats", type=int, default=5, help="of the episode of 100 turns")
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        is_met = asyncio.run(measure(options, lambda *call: asyncio.wrap_future(process.submit(*call))))
    if not is_met:
        sys.exit(f"Missed: under {MOST_ADDED_SECONDS * 1e3:g} ms added, and a ratio of at most {MOST_GROWTH:g}.")


if __name__ == "__main__":
    main()
