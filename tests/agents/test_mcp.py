import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rljob.errors import UserError
from rljob.models.tool_calls import ToolCall
from rljob.producer.tools import Toolbox, ToolFailed
from rljob_api.agent import Tool
from support.scripted_engine import ends

STOCK_SERVER = Path(__file__).parents[2] / "examples/mcp/stock_server.py"
FRAGILE_SERVER = '''
import os
from mcp.server import MCPServer
server = MCPServer("fragile", log_level="WARNING")

@server.tool()
def pid(die: bool = False) -> int:
    """Says which process this is."""
    return os._exit(1) if die else os.getpid()

@server.tool()
def hidden() -> None: ...

server.run()
'''


def toolbox(**mcp):
    return Toolbox([Tool.model_validate({"mcp": mcp})], "agent.tools", sandbox=None)


@pytest.fixture
def url():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    server = subprocess.Popen([sys.executable, STOCK_SERVER, str(port)])
    while server.poll() is None:
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", port)):
                break
        time.sleep(0.05)
    yield f"http://127.0.0.1:{port}/mcp"
    server.kill()
    server.wait()


async def test_a_server_over_http(url):
    tools = toolbox(url=url, headers={"Authorization": "Bearer ${HOME}"})
    try:
        (schema,) = await tools.schemas()
        assert schema["function"]["parameters"]["required"] == ["item"]
        async with tools.episode({}) as call:
            assert await call(ToolCall("count", {"item": "hinges"})) == "37"
            with pytest.raises(ToolFailed, match="we stock only"):
                await call(ToolCall("count", {"item": "nails"}))
    finally:
        await tools.close()


async def test_a_server_over_stdio_is_started_again_and_ends_with_us(tmp_path):
    (tmp_path / "server.py").write_text(FRAGILE_SERVER)
    tools = toolbox(command=["python", str(tmp_path / "server.py")], tools=["pid"])
    try:
        assert [schema["function"]["name"] for schema in await tools.schemas()] == ["pid"]
        async with tools.episode({}) as call:
            first = await call(ToolCall("pid", {}))
            with pytest.raises(ToolFailed):
                await call(ToolCall("pid", {"die": True}))
            second = await call(ToolCall("pid", {}))
    finally:
        await tools.close()
    assert first != second
    assert ends(int(second))


async def test_a_server_for_each_episode_ends_with_it(tmp_path):
    (tmp_path / "server.py").write_text(FRAGILE_SERVER)
    tools = toolbox(command=["python", str(tmp_path / "server.py")], tools=["pid"], perEpisode=True)
    pid = ToolCall("pid", {})
    try:
        async with tools.episode({}) as first:
            async with tools.episode({}) as second:
                pids = [await first(pid), await second(pid)]
            assert pids[0] != pids[1]
            assert ends(int(pids[1]))
            assert await first(pid) == pids[0]
    finally:
        await tools.close()


async def test_a_server_that_does_not_start_is_the_users_mistake():
    tools = toolbox(command=["no-such-server"])
    with pytest.raises(UserError, match=r"agent.tools\[0\].mcp: cannot connect: there is no program 'no-such-server'"):
        await tools.schemas()
    await tools.close()
