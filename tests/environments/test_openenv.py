"""The OpenEnv client, against servers that the real package runs."""

import contextlib
import json
import os
import random
import socket
import subprocess
from pathlib import Path

import pytest

from rljob.environments.openenv import last_object
from rljob.errors import GroupFailed, UserError
from rljob_api.manifest import load_job
from support.scripted_engine import ScriptedEngine, checked_data, producing
from support.tiny import make_spec

EXAMPLE = Path(__file__).parents[2] / "examples/openenv/job.yaml"
# The package's own template at /echo, a game with an action of two fields at /game, and MCP tools at /tools.
SERVER = """
import pathlib, socket, sys
import fastapi, fastmcp, openenv.cli, uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

template = pathlib.Path(openenv.cli.__file__).parent / "templates/openenv_env"
for file in template.rglob("*.py"):
    copy = pathlib.Path(str(file.relative_to(template)).replace("__ENV_NAME__", "echo"))
    copy.parent.mkdir(exist_ok=True)
    copy.write_text(file.read_text().replace("__ENV_CLASS_NAME__", "Echo").replace("__ENV_NAME__", "echo"))
from server.app import app as echo

class Move(Action):
    x: int
    y: int

class Seen(Observation):
    hint: str

class Game(Environment):
    state = State()
    def reset(self, seed=None):
        self.goal = seed
        return Seen(hint=f"Make {seed}.", metadata={"solution": "secret"})
    def step(self, action):
        won = action.x // action.y == self.goal
        return Seen(hint="Yes." if won else "No.", reward=won, done=won)

class Tools(MCPEnvironment):
    state = State()
    def __init__(self):
        tools = fastmcp.FastMCP("tools")
        @tools.tool
        def add(a: int, b: int) -> int:
            return a + b
        super().__init__(tools)
    def reset(self, seed=None):
        return Observation()
    def _step_impl(self, action, **options):
        raise NotImplementedError

app = fastapi.FastAPI()
app.mount("/echo", echo)
app.mount("/game", create_fastapi_app(Game, Move, Seen))
app.mount("/tools", create_fastapi_app(Tools, CallToolAction, CallToolObservation))
print("ready", flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([socket.socket(fileno=int(sys.argv[1]))])
"""


@pytest.fixture(scope="module")
def url(python_with, tmp_path_factory):
    quiet = {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off", "HF_HUB_OFFLINE": "1"}
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:
        server = subprocess.Popen(
            [python_with("openenv==0.10.0"), "-c", SERVER, str(listener.fileno())],
            cwd=tmp_path_factory.mktemp("openenv"),
            env=os.environ | quiet,
            pass_fds=[listener.fileno()],
            stdout=subprocess.PIPE,
        )
        stack.enter_context(server)
        stack.callback(server.kill)
        assert server.stdout.readline() == b"ready\n"
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def job(model, **args):
    agent = {"environment": {"class": "rljob.environments.openenv:OpenEnv", "args": args}, "maxTurns": 4}
    return make_spec(model, data={"train": []}, rewards=[], agent=agent, rollout={"maxNewTokens": 100})


async def play(spec, turns, **options):
    async with producing(spec, ScriptedEngine(spec, turns)) as generate:
        return await generate(**options)


def heard(episode):
    return [message["content"] for message in episode.messages if message["role"] == "user"]


@pytest.mark.nightly
@pytest.mark.parametrize("concurrency", [1, 3])
async def test_episodes_take_turns_at_the_packages_own_server_which_has_one_session(tiny_model, url, concurrency):
    settings = [f"agent.environment.args.url={url}/echo", f"agent.environment.concurrency={concurrency}"]
    spec = load_job(EXAMPLE, [f"model.name={tiny_model}", *settings]).spec
    group = await play(spec, ["Hello", "Bye"], samples=3)
    assert not group.failures
    for episode in group.episodes:
        assert heard(episode)[1:] == ["Hello"] and heard(episode)[0].endswith("ready!")
        assert episode.reward == pytest.approx(0.8)


@pytest.mark.nightly
async def test_the_model_hears_of_a_bad_action_and_the_servers_error_is_no_score(tiny_model, url):
    spec = job(tiny_model, url=f"{url}/game")
    turns = ["Pass.", '{"x": 1}', '{"x": 1, "y": 1}', '<think>{"x": 0}</think>So:\n```json\n{"x": 6, "y": 2}\n```']
    (episode,) = (await play(spec, turns, row=3)).episodes
    opening, *others = heard(episode)
    assert opening.startswith('{"hint": "Make 3."}\n\nReply with one JSON') and "secret" not in opening
    invalid = "Error: the action is invalid. y: Field required"
    assert others == ["Error: reply with one JSON object.", invalid, '{"hint": "No."}']
    assert (episode.reward, episode.stop_reason) == (1, "done")
    with pytest.raises(GroupFailed, match=r"EXECUTION_ERROR: .*by zero"):
        await play(spec, ['{"x": 1, "y": 0}'])


@pytest.mark.nightly
async def test_an_mcp_environment_lists_its_tools_and_runs_them(tiny_model, url):
    call = json.dumps({"tool_name": "add", "arguments": {"a": 20, "b": 22}})
    (episode,) = (await play(job(tiny_model, url=f"{url}/tools"), [call])).episodes
    assert '"name": "add"' in heard(episode)[0] and "42" in heard(episode)[1]


def test_an_address_that_is_no_url_is_refused_in_the_preflight(tiny_model):
    with pytest.raises(UserError, match=r"^agent.environment.args: url should start with http"):
        checked_data(job(tiny_model, url="127.0.0.1:8000"))


def test_the_last_object_is_found_among_any_text():
    dice = random.Random(0)
    for _ in range(300):
        objects = [{"a": {"b": dice.choice(["}", "{", '"', number])}} for number in range(dice.randint(0, 3))]
        noise = ["".join(dice.choices(["{ x", "} ", "\n", "[", "```"], k=3)) for _ in range(len(objects) + 1)]
        text = noise[0] + "".join(json.dumps(each) + after for each, after in zip(objects, noise[1:], strict=True))
        assert last_object(text) == (objects[-1] if objects else None), text
    assert last_object('{"a":' * 10**6) is None
