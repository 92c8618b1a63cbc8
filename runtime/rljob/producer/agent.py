"""The built-in agent: its tools and environment, and the loop in which they answer the model's turns."""

import asyncio
import contextlib
import functools
import logging
import re
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from rljob.containers.episode import Containers
from rljob.containers.handle import Container, ContainerFailed
from rljob.core.episode import CUT_OFF, Message, Prompt, StopReason
from rljob.errors import GroupFailed, UserError
from rljob.models import tool_calls
from rljob.models.chat import Chat
from rljob.models.families import SHOW_IMAGES
from rljob.models.images import with_row_images
from rljob.models.tool_calls import MalformedCall, Schema, ToolCall
from rljob.processes.pool import Pool, all_or_none, check_import, run_to_end
from rljob.producer.environment import EnvironmentClient, load, open_environment, serve, takes_container
from rljob.producer.program import RunningProgram
from rljob.producer.session import ContextFull, Reply, Session
from rljob.producer.tools import CallTool, Toolbox, ToolFailed
from rljob.producer.transcript import Transcript
from rljob.redaction import redact
from rljob.sandbox import Sandbox
from rljob_api.agent import Agent
from rljob_api.job import Spec

log = logging.getLogger(__name__)

MAX_CALLS_PER_TURN = 16


class RunningAgent:
    """An agent's tools, and the processes of its environments or its program, which all its episodes share."""

    def __init__(self, spec: Agent, field: str, chat: Chat, sandbox: Sandbox) -> None:
        self.spec = spec
        self.field = field
        self._containers = Containers(spec.container, f"{field}.container") if spec.container else None
        self.response_template = _response_template(spec, field, chat) if spec.tools else {}
        self.toolbox = Toolbox(spec.tools, f"{field}.tools", sandbox)
        self.program = RunningProgram(spec, field) if spec.program else None
        self._environments = None
        if named := spec.environment:
            args = named.args | ({"sandbox": sandbox.mode} if named.uses_sandbox else {})
            self._environments = Pool(serve, (named.class_, args, f"{field}.environment"), named.concurrency)

    @contextlib.asynccontextmanager
    async def open_container(self, row: dict[str, Any]) -> AsyncIterator[Container | None]:
        """An episode's container, if it has one. Raises GroupFailed if that cannot start, or fails in the block."""
        try:
            async with self._containers.open(row) if self._containers else contextlib.nullcontext() as container:
                yield container
        except ContainerFailed as error:
            raise GroupFailed(redact(f"{self.field}.container: {error}")) from None

    def open_environment(self) -> contextlib.AbstractAsyncContextManager[EnvironmentClient | None]:
        if self._environments and self.spec.environment:
            return open_environment(self._environments, self.spec.environment.timeout_seconds)
        return contextlib.nullcontext()

    async def close(self) -> None:
        await self.toolbox.close()
        if self.program:
            await self.program.close()
        if self._environments:
            await self._environments.close()
        if self._containers:
            await self._containers.aclose()


class AgentLoop:
    """Runs one episode. A plain completion is one pass of the loop."""

    def __init__(self, agent: RunningAgent, tools: list[Schema], prompt: Prompt, session: Session) -> None:
        self.messages = list(prompt.messages)
        self.completion = ""  # of the last turn
        self.environment_reward = 0.0 if agent.spec.environment else None
        self._agent = agent
        self._tools = tools
        self._row = prompt.fields
        self._session = session
        self._stats = session.stats
        # The model is also shown the row's own tools. Nothing runs them, so a call of one is a turn like any other.
        running = {tool["function"]["name"] for tool in tools}
        self._inert_tools = [tool for tool in prompt.tools or () if tool["function"]["name"] not in running]
        self._prompt_messages = len(self.messages)
        self._turns = 0
        self._calls = 0
        self._errors = 0
        self._run_tool: CallTool

    async def run(self, container: Container | None) -> Transcript:
        """Takes turns until the episode ends."""
        async with (
            self._agent.open_environment() as environment,
            self._agent.toolbox.episode(self._row, container) as self._run_tool,
        ):
            if self._tools or environment:
                self._stats.average("time/tools", 0)  # an episode that calls no tool counts too
            seconds = self._agent.spec.timeout_seconds or (container and container.agent_seconds)
            deadline = asyncio.get_running_loop().time() + seconds if seconds else None
            if environment:
                await self._reset(environment, container)
            self.messages = with_row_images(self.messages, self._session.group.row_images)
            reply = await self._take_turn(self.messages)  # outside the deadline: an episode needs a sampled token
            try:
                async with asyncio.timeout_at(deadline) as clock:
                    stop_reason = await self._converse(reply, environment)
            except TimeoutError:
                if not clock.expired():
                    raise
                stop_reason = StopReason.TIMEOUT
        if self._tools or environment:
            self._stats.spread("turns", self._turns)
        if self._tools:
            self._stats.spread("tool_calls", self._calls)
            self._stats.spread("tool_errors", self._errors)
        replies = self.messages[self._prompt_messages :]
        if self._turns == 1:  # a lone reply is spelt as `completion` is
            replies = [replies[0] | {"content": self.completion}]
        return Transcript(self.messages, replies, self.completion, stop_reason, self.environment_reward)

    async def _reset(self, environment: EnvironmentClient, container: Container | None) -> None:
        """Lets the environment replace the row's prompt."""
        with self._stats.phase("tools"):
            opening = (await environment.call("reset", self._row, container)).observation
        if isinstance(opening, str):
            opening = [{"role": "user", "content": opening}]
        if opening:
            opening = [await self._shown(message) for message in opening]
            system = [message for message in self.messages[:1] if message["role"] == "system"]
            self.messages = opening if opening[0]["role"] == "system" else system + opening
        if all(message["role"] == "system" for message in self.messages):
            raise GroupFailed("the row has no prompt, and the environment's reset returned none")
        self._prompt_messages = len(self.messages)

    async def _converse(self, reply: Reply, environment: EnvironmentClient | None) -> StopReason:
        while True:
            observation = await self._observe(reply, environment)
            if isinstance(observation, StopReason):
                return observation
            try:
                if not isinstance(observation, str):
                    reply = await self._take_turn(self.messages + observation)
                elif reply.end:  # its message is closed and cannot go on
                    reply = await self._take_turn([*self.messages, {"role": "user", "content": observation}])
                else:
                    *earlier, last = self.messages
                    last = last | {"content": last["content"] + observation}
                    reply = await self._take_turn([*earlier, last], continuing=True)
            except ContextFull:
                return StopReason.MAX_EPISODE_TOKENS

    async def _take_turn(self, messages: list[Message], continuing: bool = False) -> Reply:
        """Samples a reply. An observation is kept only with the reply to it, so every episode ends with the model."""
        reply = await self._session.sample(messages, self._tools + self._inert_tools, continuing)
        self.messages = reply.messages
        self.completion = reply.completion
        self._turns += 1
        return reply

    async def _observe(self, reply: Reply, environment: EnvironmentClient | None) -> str | list[Message] | StopReason:
        """What the model hears next, or why the episode ends."""
        is_last = self._turns >= self._agent.spec.max_turns
        is_cut_off = reply.stop_reason in CUT_OFF
        if self._tools and not is_cut_off:
            calls = self._calls_in(reply)
            if calls:
                return StopReason.MAX_TURNS if is_last else await self._call_tools(calls)
        if not environment:
            return reply.stop_reason
        with self._stats.phase("tools"):
            step = await environment.call("step", reply.completion)
        self.environment_reward = (self.environment_reward or 0.0) + step.reward
        if is_cut_off:
            return reply.stop_reason
        if step.done or step.observation is None:
            return StopReason.DONE
        if is_last:
            return StopReason.MAX_TURNS
        if isinstance(step.observation, str):
            return step.observation
        return [await self._shown(message) for message in step.observation]

    async def _shown(self, message: Message) -> Message:
        """A message whose content may be parts, as text that names its images. UserError if they cannot be shown."""
        if isinstance(message["content"], str):
            return message
        return message | await asyncio.to_thread(self._session.group.album.content, message["content"])

    def _calls_in(self, reply: Reply) -> list[ToolCall] | MalformedCall:
        text = self._session.group.chat.after_reasoning(reply.written, reply.opened)
        try:
            calls = tool_calls.parse(text, self._agent.response_template, self._tools)
        except MalformedCall as error:
            return error
        calls = calls[: self._agent.spec.max_calls_per_turn]
        if len(calls) > MAX_CALLS_PER_TURN:
            return MalformedCall(f"make at most {MAX_CALLS_PER_TURN} tool calls at a time.")
        inert = {tool["function"]["name"] for tool in self._inert_tools}
        return [] if any(call.name in inert for call in calls) else calls

    async def _call_tools(self, calls: list[ToolCall] | MalformedCall) -> list[Message]:
        if isinstance(calls, MalformedCall):
            self._calls += 1
            self._errors += 1
            return [{"role": "tool", "name": "unknown", "content": f"Error: {calls}"}]
        by_id = {f"call{self._calls + index:05d}": call for index, call in enumerate(calls)}
        self._calls += len(calls)
        self.messages[-1]["tool_calls"] = [
            {"type": "function", "id": id, "function": {"name": call.name, "arguments": call.arguments}}
            for id, call in by_id.items()
        ]
        with self._stats.phase("tools"):
            return await all_or_none(self._call_tool(id, call) for id, call in by_id.items())

    async def _call_tool(self, id: str, call: ToolCall) -> Message:
        message = {"role": "tool", "name": re.sub(r"[^\w.-]", "", call.name)[:64], "tool_call_id": id}
        try:
            content = await self._run_tool(call)
            if not isinstance(content, str) and not self._session.group.chat.images:
                _warn_of_images(call.name)
                content = "".join(part if isinstance(part, str) else "[image]" for part in content)
            return await self._shown(message | {"content": content})
        except (ToolFailed, UserError) as error:  # the model's own arguments may have made an image that is of no use
            self._errors += 1
            # The model reads it, and the episode log keeps it.
            return message | {"content": redact(f"Error: {error}")}


@functools.cache
def _warn_of_images(tool: str) -> None:
    log.warning("The tool %s returned an image, for which a text model reads [image]. %s", tool, SHOW_IMAGES)


def start_agents(spec: Spec, chat: Chat, sandbox: Sandbox) -> dict[str, RunningAgent]:
    """Each source's agent. Sources with equal agents share one."""
    fields = spec.data.agent_fields(spec.agent)
    running: dict[str, RunningAgent] = {}
    for source, agent in spec.data.agents(spec.agent).items():
        same = next((other for other in running.values() if other.spec == agent), None)
        running[source] = same or RunningAgent(agent, fields[source], chat, sandbox)
    return running


class ShownTools(NamedTuple):
    """An agent's tools, as a prompt has them."""

    schemas: list[Schema]
    tokens: int  # that they add


def check_agents(spec: Spec, chat: Chat) -> dict[str, ShownTools]:
    """Loads every tool, environment and program, or raises UserError. Returns the tools of each source."""

    async def check() -> dict[str, ShownTools]:
        agents = start_agents(spec, chat, Sandbox(spec.sandbox))
        try:
            return {source: await _check(agent, chat) for source, agent in agents.items()}
        finally:
            await asyncio.gather(*(agent.close() for agent in set(agents.values())))

    return run_to_end(check())


async def _check(agent: RunningAgent, chat: Chat) -> ShownTools:
    if agent.program:
        await agent.program.check()
    named = agent.spec.environment
    needing_container = []
    if named:
        check_import(named.class_, f"{agent.field}.environment.class")
        make = load(named.class_, named.args, f"{agent.field}.environment")
        if takes_container(make):
            needing_container.append("the environment")
        try:
            if named.is_built_in:
                make(**named.args)
        except UserError as error:
            raise UserError(f"{agent.field}.environment.args: {error}") from None
    tools = await agent.toolbox.schemas()
    needing_container += [f"the tool {name}" for name in agent.toolbox.needing_container]
    if needing_container and not agent.spec.container:
        raise UserError(f"{agent.field}: {needing_container[0]} needs a container. Set {agent.field}.container.")
    if not tools:
        return ShownTools([], 0)
    question: list[Message] = [{"role": "user", "content": "?"}]
    chat.observation_tokens([{"role": "tool", "name": "f", "content": "?"}], chat.turn_end)
    return ShownTools(tools, len(chat.prompt_tokens(question, tools)) - len(chat.prompt_tokens(question)))


def _response_template(spec: Agent, field: str, chat: Chat) -> dict[str, Any]:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    template = spec.response_template or chat.response_template()
    if not template:
        raise UserError(
            f"{field}.tools: this model's format of tool calls is unknown. Describe it in {field}.responseTemplate."
        )
    try:
        load_response_template(template)
    except (ValueError, TypeError) as error:
        raise UserError(f"{field}.responseTemplate: {error}") from None
    return template
