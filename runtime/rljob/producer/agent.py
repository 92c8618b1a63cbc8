"""What answers the model between its turns: an agent's tools and its environment, running."""

import asyncio
import concurrent.futures
import contextlib
from typing import Any

from rljob.core.episode import Message
from rljob.errors import UserError
from rljob.models import tool_calls
from rljob.models.chat import Chat
from rljob.models.tool_calls import Schema
from rljob.processes.pool import Pool, check_import
from rljob.producer import environment
from rljob.producer.tools import Toolbox
from rljob.sandbox import Sandbox
from rljob_api.agent import Agent
from rljob_api.job import Spec


class RunningAgent:
    def __init__(self, spec: Agent, field: str, chat: Chat, sandbox: Sandbox) -> None:
        self.spec = spec
        self.field = field
        self._response_template = _response_template(spec, field, chat) if spec.tools else {}
        self.toolbox = Toolbox(spec.tools, f"{field}.tools", sandbox)
        self._environments = None
        if named := spec.environment:
            self._environments = Pool(environment.serve, (named.class_, named.args, f"{field}.environment"))

    def open_environment(self) -> contextlib.AbstractAsyncContextManager[environment.EnvironmentClient | None]:
        if self._environments and self.spec.environment:
            return environment.open_environment(self._environments, self.spec.environment.timeout_seconds)
        return contextlib.nullcontext()

    def calls_in(self, turn: str, tools: list[Schema]) -> list[tool_calls.ToolCall]:
        """Raises MalformedCall."""
        return tool_calls.parse(turn, self._response_template, tools)

    async def close(self) -> None:
        await self.toolbox.close()
        if self._environments:
            await self._environments.close()


def start_agents(spec: Spec, chat: Chat, sandbox: Sandbox) -> dict[str, RunningAgent]:
    """By source. Sources with equal agents share one."""
    fields = [f"data.train[{index}].agent" for index in range(len(spec.data.train_sources))]
    fields += [f"data.eval[{index}].agent" for index in range(len(spec.data.eval))]
    own = dict(zip(spec.data.source_names, fields, strict=True))
    running: dict[str, RunningAgent] = {}
    for source, agent in spec.data.agents(spec.agent).items():
        same = next((other for other in running.values() if other.spec == agent), None)
        running[source] = same or RunningAgent(agent, "agent" if agent == spec.agent else own[source], chat, sandbox)
    return running


def check_agents(spec: Spec, chat: Chat) -> dict[str, int]:
    """Loads every tool and environment, or raises UserError. Returns the tokens that tools add, by source."""

    async def check() -> dict[str, int]:
        agents = start_agents(spec, chat, Sandbox(spec.sandbox))
        try:
            return {source: await _check(agent, chat) for source, agent in agents.items()}
        finally:
            await asyncio.gather(*(agent.close() for agent in set(agents.values())))

    with concurrent.futures.ThreadPoolExecutor(1) as thread:  # the caller may have an event loop
        return thread.submit(asyncio.run, check()).result()


async def _check(agent: RunningAgent, chat: Chat) -> int:
    if named := agent.spec.environment:
        check_import(named.class_, f"{agent.field}.environment.class")
        environment.load(named.class_, named.args, f"{agent.field}.environment")
    if not (tools := await agent.toolbox.schemas()):
        return 0
    question: list[Message] = [{"role": "user", "content": "?"}]
    chat.observation_tokens([{"role": "tool", "name": "f", "content": "?"}], chat.turn_end)
    return len(chat.prompt_tokens(question, tools)) - len(chat.prompt_tokens(question))


def _response_template(spec: Agent, field: str, chat: Chat) -> dict[str, Any]:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    if not (template := spec.response_template or chat.response_template()):
        raise UserError(
            f"{field}.tools: this model's format of tool calls is unknown. Describe it in {field}.responseTemplate."
        )
    try:
        load_response_template(template)
    except (ValueError, TypeError) as error:
        raise UserError(f"{field}.responseTemplate: {error}") from None
    return template
