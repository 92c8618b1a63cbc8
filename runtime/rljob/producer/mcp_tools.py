"""An MCP server's tools, through the official SDK. `serve` runs in a pool's process."""

import asyncio
import base64
import contextlib
import json
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from typing import Any

from rljob import usercode
from rljob.errors import UserError
from rljob.processes.lifetime import dying_with_parent
from rljob.producer.function_tools import CLOSE, OPEN, Description, ToolContext, clipped, clipped_parts
from rljob.producer.parts import Parts, within_limit
from rljob_api.agent import Mcp, Tool


def serve(spec: Tool, field: str) -> Callable[..., Any]:
    """The handler of calls: a function of a tool's name, arguments and context. With no name, it describes itself."""
    try:
        import mcp
    except ImportError:
        raise UserError(f"{field}.mcp needs the MCP SDK. Install rljob's mcp extra.") from None
    server = spec.mcp
    assert server
    connections: defaultdict[str, _Connection] = defaultdict(lambda: _Connection(server, f"{field}.mcp"))

    async def call(name: str | None, arguments: dict[str, Any], context: ToolContext) -> Any:
        key = context.key if server.per_episode else ""
        if name == CLOSE:
            return await connections.pop(key).close() if key in connections else None
        connection = connections[key]
        client = await connection.client()
        if not name:
            return Description(await _schemas(client, server, field), has_state=bool(server.per_episode))
        if name == OPEN:
            return None
        try:
            result = await client.call_tool(name, arguments)
        except mcp.MCPError as error:
            if error.code == mcp.types.CONNECTION_CLOSED:
                connection.drop(client)
            raise
        texts = [getattr(part, "text", None) or f"[{part.type}]" for part in result.content]
        text = "\n".join(texts) or json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise UserError(clipped(text, spec))
        parts: Parts = []
        for part, own in zip(result.content, texts, strict=True):
            parts += ["\n", base64.b64decode(part.data) if part.type == "image" else own]
        return clipped_parts(within_limit(parts[1:]) or [text], spec)

    return call


class _Connection:
    """The SDK's client, which lives inside one task. When that ends, the next call connects again."""

    def __init__(self, server: Mcp, field: str) -> None:
        self._server = server
        self._field = field
        self._holder: asyncio.Task[None] | None = None
        self._client: asyncio.Future[Any]

    async def client(self) -> Any:
        if not self._holder or self._holder.done() or self._holder.cancelling():
            self._client = asyncio.get_running_loop().create_future()
            self._holder = asyncio.create_task(self._hold(self._client))
        return await asyncio.shield(self._client)

    def drop(self, client: Any) -> None:
        if self._holder and self._client.done() and not self._client.exception() and self._client.result() is client:
            self._holder.cancel()

    async def close(self) -> None:
        if self._holder:
            self._holder.cancel()
            await asyncio.wait([self._holder])

    async def _hold(self, connected: asyncio.Future[Any]) -> None:
        try:
            async with self._open() as client:
                connected.set_result(client)
                await asyncio.Event().wait()
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if not connected.done():
                connected.set_exception(UserError(f"{self._field}: cannot connect: {usercode.describe(error)}"))

    @contextlib.asynccontextmanager
    async def _open(self) -> AsyncIterator[Any]:
        import httpx2
        import mcp
        from mcp.client.streamable_http import streamable_http_client

        server = self._server
        async with contextlib.AsyncExitStack() as stack:
            if server.url:
                headers = {
                    key: usercode.with_environment(text, f"the header {key}") for key, text in server.headers.items()
                }
                http = await stack.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=None))
                transport: Any = streamable_http_client(server.url, http_client=http)
            else:
                # The SDK starts a server in a session of its own, where killing our process group would miss it.
                program, *arguments = dying_with_parent(usercode.located(server.command or []))
                transport = mcp.StdioServerParameters(command=program, args=arguments, env=dict(os.environ))
            yield await stack.enter_async_context(mcp.Client(transport))


async def _schemas(client: Any, server: Mcp, field: str) -> list[dict[str, Any]]:
    page = await client.list_tools()
    tools = {tool.name: tool for tool in page.tools}
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools |= {tool.name: tool for tool in page.tools}
    unknown = [name for name in server.tools or [] if name not in tools]
    if unknown:
        raise UserError(f"{field}.mcp.tools: the server has no {unknown[0]!r}. It has {', '.join(tools)}.")
    chosen = [tools[name] for name in server.tools or tools]
    return [{"name": t.name, "description": t.description or "", "parameters": t.input_schema} for t in chosen]
