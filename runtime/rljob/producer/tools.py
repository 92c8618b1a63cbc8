"""An agent's tools: what the model is told of them, and what it hears back from a call."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from rljob.containers.handle import Container, ContainerFailed
from rljob.errors import GroupFailed, UserError
from rljob.models.tool_calls import Schema, ToolCall
from rljob.processes.pool import CallFailed, Pool, Process, all_or_none
from rljob.producer import container_tools, function_tools, mcp_tools
from rljob.producer.function_tools import CLOSE, OPEN, Description, ToolContext
from rljob.producer.parts import Parts
from rljob.redaction import redact
from rljob.sandbox import Program, Sandbox, SandboxFailed
from rljob_api.agent import Tool

log = logging.getLogger(__name__)

CallTool = Callable[[ToolCall], Awaitable[str | Parts]]  # raises ToolFailed

_CALL_SECONDS = 60
_START_SECONDS = 120
_PYTHON = {
    "name": "python",
    "description": "Runs a Python program and returns what it prints. Nothing is kept between calls.",
    "parameters": {
        "type": "object",
        "properties": {"code": {"type": "string", "description": "The program."}},
        "required": ["code"],
    },
}


class ToolFailed(Exception):
    """A call that went wrong. The model is told the message."""


class _Interpreter:
    """The built-in `python` tool, which runs in the sandbox."""

    def __init__(self, tool: Tool, sandbox: Sandbox) -> None:
        self._tool = tool
        self._sandbox = sandbox
        self._slots = asyncio.Semaphore(tool.concurrency or 1024)

    async def describe(self) -> Description:
        return Description([_PYTHON])

    async def call(self, call: ToolCall, context: ToolContext) -> str:
        code = call.arguments.get("code")
        if not isinstance(code, str):
            raise ToolFailed("wrong arguments. code: the program is needed, as text")
        seconds = self._tool.timeout_seconds or Program.seconds
        try:
            async with self._slots:
                result = await self._sandbox.run(Program(code, seconds=seconds, show_last=True))
        except SandboxFailed as error:
            raise GroupFailed(str(error)) from None  # the model must not learn from our fault
        output = function_tools.clipped(result.output.rstrip(), self._tool)
        if result.error:
            failure = function_tools.clipped(result.error, self._tool)
            raise ToolFailed(failure + (f"\nOutput:\n{output}" if output else ""))
        return output

    async def close(self) -> None:
        pass


class _InContainer:
    """The built-in `bash` or `files`, which work in the episode's container."""

    def __init__(self, tool: Tool) -> None:
        self._tool = tool
        self._tools = {each.name: each for each in container_tools.TOOLS[str(tool.builtin)]}
        self._slots = asyncio.Semaphore(tool.concurrency or 1024)

    async def describe(self) -> Description:
        return Description([each.schema for each in self._tools.values()], needs_container=True)

    async def call(self, call: ToolCall, context: ToolContext) -> str:
        assert context.container
        seconds = self._tool.timeout_seconds or _CALL_SECONDS
        try:
            async with self._slots:
                output = await self._tools[call.name].call(context.container, seconds, call.arguments)
        except ContainerFailed as error:
            raise GroupFailed(str(error)) from None  # the model must not learn from our fault
        except (OSError, ValueError) as error:
            raise ToolFailed(function_tools.clipped(str(error), self._tool)) from None
        return function_tools.clipped(output, self._tool)

    async def close(self) -> None:
        pass


class _Hosted:
    """A function, a class or an MCP client, in processes of its own."""

    def __init__(self, tool: Tool, field: str) -> None:
        self._tool = tool
        self._field = field
        serve = mcp_tools.serve if tool.mcp else function_tools.serve
        self._pool = Pool(serve, (tool, field), tool.concurrency)
        self._holders: dict[str, Process] = {}  # of episodes' state, by their keys

    async def describe(self) -> Description:
        try:
            return await self._pool.call(None, {}, ToolContext("", {}, None), timeout=_START_SECONDS)
        except CallFailed as error:
            raise UserError(str(error) if self._field in str(error) else f"{self._field}: {error}") from None

    @contextlib.asynccontextmanager
    async def holding_state(self, context: ToolContext) -> AsyncIterator[None]:
        """In the block, the episode's calls go to an instance or a connection of its own."""
        try:
            async with self._pool.process() as process:
                self._holders[context.key] = process
                try:
                    await process.call(OPEN, {}, context, timeout=_START_SECONDS)
                    yield
                finally:
                    del self._holders[context.key]
                    if process.alive:
                        await self._release(process, context)
        except CallFailed as error:
            raise GroupFailed(redact(f"{self._field} did not start: {error}")) from None

    async def call(self, call: ToolCall, context: ToolContext) -> str | Parts:
        seconds = self._tool.timeout_seconds or _CALL_SECONDS
        holder = self._holders.get(context.key)
        try:
            return await (holder or self._pool).call(call.name, call.arguments, context, timeout=seconds)
        except CallFailed as error:
            if holder and not holder.alive:
                raise GroupFailed(redact(f"{self._field} lost the episode's state: {error}")) from None
            raise ToolFailed(function_tools.clipped(str(error), self._tool)) from None

    async def close(self) -> None:
        await self._pool.close()

    async def _release(self, process: Process, context: ToolContext) -> None:
        try:
            await process.call(CLOSE, {}, context, timeout=_START_SECONDS)
        except CallFailed as error:  # the episode itself is sound
            log.warning("%s failed to close: %s", self._field, redact(str(error)))


_Provider = _Interpreter | _InContainer | _Hosted


def _provider(tool: Tool, field: str, sandbox: Sandbox) -> _Provider:
    if tool.builtin == "python":
        return _Interpreter(tool, sandbox)
    return _InContainer(tool) if tool.builtin else _Hosted(tool, field)


class Toolbox:
    """All of an agent's tools, by name."""

    def __init__(self, tools: list[Tool], field: str, sandbox: Sandbox) -> None:
        self._field = field
        self._providers = [_provider(tool, f"{field}[{index}]", sandbox) for index, tool in enumerate(tools)]
        self._descriptions: dict[_Provider, Description] = {}
        self._by_name: dict[str, _Provider] = {}
        self._schemas: list[Schema] | None = None if tools else []
        self._describing = asyncio.Lock()

    @property
    def needing_container(self) -> list[str]:
        """The names of the tools that need a container, once `schemas` has been called."""
        return [name for name, provider in self._by_name.items() if self._descriptions[provider].needs_container]

    async def schemas(self) -> list[Schema]:
        """What the model is told of the tools. Raises UserError if one cannot be loaded."""
        async with self._describing:
            if self._schemas is None:
                described = await all_or_none(provider.describe() for provider in self._providers)
                self._descriptions = dict(zip(self._providers, described, strict=True))
                pairs = [(tool, by) for by, description in self._descriptions.items() for tool in description.schemas]
                names = [tool["name"] for tool, _ in pairs]
                repeated = [name for name in names if names.count(name) > 1]
                if repeated:
                    raise UserError(f"{self._field}: two tools are named {repeated[0]!r}. Rename or leave out one.")
                self._by_name = {tool["name"]: provider for tool, provider in pairs}
                self._schemas = [{"type": "function", "function": tool} for tool, _ in pairs]
            return self._schemas

    @contextlib.asynccontextmanager
    async def episode(self, row: dict[str, Any], container: Container | None = None) -> AsyncIterator[CallTool]:
        """The function by which one episode calls the tools. Their state lasts for the block."""
        await self.schemas()
        context = ToolContext(uuid.uuid4().hex, row, container)
        turn = asyncio.Lock()  # calls that can see each other's effects run in the order in which they were written

        async def call_tool(call: ToolCall) -> str | Parts:
            if call.name not in self._by_name:
                raise ToolFailed(f"there is no tool {call.name[:100]!r}. The tools are {', '.join(self._by_name)}.")
            provider = self._by_name[call.name]
            description = self._descriptions[provider]
            async with turn if description.has_state or description.needs_container else contextlib.nullcontext():
                return await provider.call(call, context)

        async with contextlib.AsyncExitStack() as states:
            for provider, description in self._descriptions.items():
                if description.has_state and isinstance(provider, _Hosted):
                    await states.enter_async_context(provider.holding_state(context))
            yield call_tool

    async def close(self) -> None:
        await asyncio.gather(*(provider.close() for provider in self._providers))
