"""An agent's tools: what the model is told of them, and what it hears back from a call."""

import asyncio
from typing import Any

from rljob.errors import GroupFailed, UserError
from rljob.models.tool_calls import Schema, ToolCall
from rljob.processes.pool import CallFailed, Pool, all_or_none
from rljob.producer import function_tools, mcp_tools
from rljob.sandbox import Program, Sandbox, SandboxFailed
from rljob_api.agent import Tool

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

    async def describe(self) -> list[dict[str, Any]]:
        return [_PYTHON]

    async def call(self, call: ToolCall, row: dict[str, Any]) -> str:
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


class _Hosted:
    """A function or an MCP client, in processes of its own."""

    def __init__(self, tool: Tool, field: str) -> None:
        self._tool = tool
        self._field = field
        serve = mcp_tools.serve if tool.mcp else function_tools.serve
        self._pool = Pool(serve, (tool, field), tool.concurrency)

    async def describe(self) -> list[dict[str, Any]]:
        try:
            return await self._pool.call(None, {}, {}, timeout=_START_SECONDS)
        except CallFailed as error:
            raise UserError(str(error) if self._field in str(error) else f"{self._field}: {error}") from None

    async def call(self, call: ToolCall, row: dict[str, Any]) -> str:
        try:
            seconds = self._tool.timeout_seconds or _CALL_SECONDS
            return await self._pool.call(call.name, call.arguments, row, timeout=seconds)
        except CallFailed as error:
            raise ToolFailed(function_tools.clipped(str(error), self._tool)) from None

    async def close(self) -> None:
        await self._pool.close()


class Toolbox:
    """All of an agent's tools, by name."""

    def __init__(self, tools: list[Tool], field: str, sandbox: Sandbox) -> None:
        self._field = field
        self._providers = [
            _Interpreter(tool, sandbox) if tool.builtin else _Hosted(tool, f"{field}[{index}]")
            for index, tool in enumerate(tools)
        ]
        self._by_name: dict[str, _Interpreter | _Hosted] = {}
        self._schemas: list[Schema] | None = None if tools else []
        self._describing = asyncio.Lock()

    async def schemas(self) -> list[Schema]:
        """What the model is told of the tools. Raises UserError if one cannot be loaded."""
        async with self._describing:
            if self._schemas is None:
                described = await all_or_none(provider.describe() for provider in self._providers)
                pairs = [(tool, by) for by, tools in zip(self._providers, described, strict=True) for tool in tools]
                names = [tool["name"] for tool, _ in pairs]
                repeated = [name for name in names if names.count(name) > 1]
                if repeated:
                    raise UserError(f"{self._field}: two tools are named {repeated[0]!r}. Rename or leave out one.")
                self._by_name = {tool["name"]: provider for tool, provider in pairs}
                self._schemas = [{"type": "function", "function": tool} for tool, _ in pairs]
            return self._schemas

    async def call(self, call: ToolCall, row: dict[str, Any]) -> str:
        if call.name not in self._by_name:
            raise ToolFailed(f"there is no tool {call.name[:100]!r}. The tools are {', '.join(self._by_name)}.")
        return await self._by_name[call.name].call(call, row)

    async def close(self) -> None:
        await asyncio.gather(*(provider.close() for provider in self._providers))
