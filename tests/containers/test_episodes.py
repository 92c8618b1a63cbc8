"""Tools, environments, programs and rewards in an episode's container, and tools that hold state."""

import json
import shlex

import pytest

from rljob.core.episode import StopReason
from rljob.driver.container_checks import check_containers
from rljob.errors import GroupFailed, UserError
from support.containers import write_task
from support.scripted_engine import ScriptedEngine, checked_data, producing, tool_call
from support.tiny import make_spec

CODE = '''
import json, os, urllib.request
import rljob

class Opener(rljob.Environment):
    def reset(self, row, container):
        self.container = container
        container.upload(b"environment\\n", "/tmp/seen")
    def step(self, text):
        return None, len(self.container.download("/tmp/seen").split()), True

def note(word: str, container: rljob.Container):
    """Notes a word."""
    container.exec("cat >>/tmp/seen", stdin=word + "\\n")
    return "noted"

def pack(container: str):
    """Has a parameter of its own by that name."""
    return container

async def seen(container):
    return {"reward": 0, "seen": (await container.exec_async("cat /tmp/seen")).stdout}

def ask(row, base_url, api_key, container):
    body = json.dumps({"model": "any", "messages": [{"role": "user", "content": "Hi"}]}).encode()
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    reply = json.load(urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)))
    container.exec(reply["choices"][0]["message"]["content"])

class Tally:
    def __init__(self, row, log):
        self.total, self.log = len(row), log
    def add(self, amount: int):
        """Adds to the total."""
        self.total += amount or os._exit(1)
    def read(self):
        """Gives the total."""
        return self.total
    def close(self):
        with open(self.log, "a") as log:
            print(self.total, file=log)

class Broken(Tally):
    def __init__(self):
        raise RuntimeError("no database")
'''
ASK = """
import json, os, subprocess, sys, urllib.request
body = json.dumps({"model": "any", "messages": [{"role": "user", "content": json.load(sys.stdin)["prompt"]}]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
command = json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
shell = [os.environ["RLJOB_EXEC"]] if "RLJOB_EXEC" in os.environ else ["sh", "-c"]
sys.exit(subprocess.run([*shell, command]).returncode)
"""
ROWS = {"train": [{"rows": [{"prompt": "Go."}]}]}
HARBOR = [{"type": "harbor"}]


def spec_with(model, agent, **sections):
    sections = {"data": ROWS, "rewards": [{"type": "regex", "args": {"pattern": "."}}]} | sections
    return make_spec(model, agent=agent, code={"files": {"own.py": CODE}}, rollout={"maxNewTokens": 999}, **sections)


async def play(spec, *turns, samples=1):
    async with producing(spec, ScriptedEngine(spec, turns), context_length=16384) as generate:
        return (await generate(samples=samples)).episodes


def heard(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def tasks(folder, **files):
    return {"train": [{"path": str(write_task(folder / "task", **files))}]}


async def test_all_of_an_episodes_parts_reach_its_container_and_no_other(engine, tiny_model):
    agent = {
        "container": {"image": "image"},
        "tools": [{"builtin": "bash"}, {"function": "own:note"}, {"function": "own:pack"}],
        "environment": {"class": "own:Opener"},
    }
    spec = spec_with(tiny_model, agent, rewards=[{"type": "python", "function": "own:seen"}])
    calls = [tool_call("bash", command="sleep 0.2; echo bash >>/tmp/seen"), tool_call("note", word="function")]
    for episode in await play(spec, "".join([*calls, tool_call("pack", container="box")]), "Done.", samples=2):
        assert heard(episode) == ["", "noted", "box"]
        assert (episode.reward, episode.reward_notes["seen"]["seen"]) == (3, "environment\nbash\nfunction\n")


async def test_what_the_model_hears_from_the_built_in_tools(engine, tiny_model):
    path = "-it's/$a b"
    said = [
        (tool_call("write_file", path=path, content="a\nb\nb\n"), f"Wrote {path}."),
        (tool_call("edit_file", path=path, old="b", new="c"), "Error: `old` occurs 2 times"),
        (tool_call("edit_file", path=path, old="b\nb", new="c"), f"Edited {path}."),
        (tool_call("read_file", path=path, first_line=2), "c\n"),
        (tool_call("read_file", path="none"), "Error: cannot read none: tail: cannot open"),
        (tool_call("read_file", path=1, line=2), "Error: wrong arguments. path: it is needed, as text; line: there is"),
        (tool_call("bash", command="echo a; echo b >&2; exit 2"), "Error: exit code 2\nOutput:\na\nb"),
        (tool_call("bash", command="echo ("), "Error: exit code 2\nOutput:\n"),
        (tool_call("bash", command="echo so far; sleep 99"), "Error: it timed out after 2 s\nOutput:\nso far"),
    ]
    tools = [{"builtin": "bash", "timeoutSeconds": 2}, {"builtin": "files"}]
    spec = spec_with(tiny_model, {"container": {"image": "image", "workdir": "/tmp"}, "tools": tools})
    (episode,) = await play(spec, "".join(call for call, _ in said), "Done.")
    assert [text[: len(start)] for text, (_, start) in zip(heard(episode), said, strict=True)] == [s for _, s in said]


async def test_tests_come_after_the_agent_and_replace_what_it_has_left(engine, tiny_model, tmp_path):
    test = "#!/bin/sh\nls -A /tests /logs/verifier; [ -f /tmp/answer ]; echo $((1 - $?)) >/logs/verifier/reward.txt"
    agent = {"container": {}, "tools": [{"builtin": "bash"}]}
    spec = spec_with(tiny_model, agent, data=tasks(tmp_path, tests__test_sh=test), rewards=HARBOR)
    plant = "ls -A /tests; touch /tests/.plant; echo '{\"reward\": 1}' >/logs/verifier/reward.json"
    (episode,) = await play(spec, tool_call("bash", command=plant), "Done.")
    assert (heard(episode), episode.reward, episode.is_correct) == ([""], 0, False)
    assert episode.reward_notes["harbor"]["output"].split() == [
        "/logs/verifier:",
        "test-stdout.txt",
        "/tests:",
        "test.sh",
    ]


async def test_a_process_that_the_agent_leaves_cannot_write_the_reward(engine, tiny_model, tmp_path):
    test = "#!/bin/sh\nsleep 0.2; echo '{\"reward\": 0}' >/logs/verifier/reward.json; sleep 0.2"
    agent = {"container": {}, "tools": [{"builtin": "bash"}]}
    spec = spec_with(tiny_model, agent, data=tasks(tmp_path, tests__test_sh=test), rewards=HARBOR)
    loop = "while sleep 0.02; do echo '{\"reward\": 1}' >/logs/verifier/reward.json; done"
    (episode,) = await play(spec, tool_call("bash", command=f"setsid sh -c {shlex.quote(loop)} &"), "Done.")
    assert (heard(episode), episode.reward) == ([""], 0)


async def test_an_episode_out_of_its_tasks_time_is_scored_as_it_stands(engine, tiny_model, tmp_path):
    config = 'agent.timeout_sec = 2\nenvironment = {docker_image = "image", allow_internet = false}'
    agent = {"container": {}, "tools": [{"builtin": "bash"}]}
    spec = spec_with(tiny_model, agent, data=tasks(tmp_path, task_toml=config), rewards=HARBOR)
    (episode,) = await play(spec, tool_call("bash", command="touch /tmp/answer; sleep 50"), "Done.")
    assert (episode.stop_reason, episode.reward) == (StopReason.TIMEOUT, 1)


PROGRAMS = {
    "function": {"function": "own:ask"},
    "command": {"command": ["python3", "-c", ASK]},
    "inside": {"command": ["python3", "-c", ASK], "inContainer": True},
}


@pytest.mark.parametrize("kind", PROGRAMS)
async def test_a_program_works_in_the_container(engine, tiny_model, tmp_path, kind):
    spec = spec_with(tiny_model, {"container": {}, "program": PROGRAMS[kind]}, data=tasks(tmp_path), rewards=HARBOR)
    (episode,) = await play(spec, "[ -d /solution ] && touch /tmp/answer")
    assert episode.reward == 1
    if kind == "inside":
        with pytest.raises(GroupFailed, match=r"agent.program failed: .*exit code 7"):
            await play(spec, "exit 7")


async def test_a_container_that_cannot_start_is_a_failure(engine, tiny_model, tmp_path):
    spec = spec_with(tiny_model, {"container": {"image": "missing"}}, data=tasks(tmp_path), rewards=HARBOR)
    with pytest.raises(GroupFailed, match="no such image"):
        await play(spec, "Done.")


@pytest.mark.parametrize(
    ("agent", "rewards", "message"),
    [
        ({"tools": [{"builtin": "bash"}]}, None, r"the tool bash needs a container. Set agent.container"),
        ({"tools": [{"function": "own:note"}]}, None, "the tool note needs a container"),
        ({"environment": {"class": "own:Opener"}}, None, "the environment needs a container"),
        ({"program": {"function": "own:ask"}}, None, "container"),
        ({}, [{"type": "python", "function": "own:seen"}], r"rewards\[0\] needs a container"),
        ({"container": {}}, None, "agent.container has no image"),
        ({"container": {"imageField": "image"}}, None, "imageField is 'image', but the row has prompt"),
        ({"container": {"image": "image"}}, HARBOR, "the row is no Harbor task"),
    ],
    ids=json.dumps,
)
def test_the_preflight_refuses(tiny_model, agent, rewards, message):
    spec = spec_with(tiny_model, agent, **({"rewards": rewards} if rewards else {}))
    with pytest.raises(UserError, match=message):
        check_containers(spec, checked_data(spec), has_begun=False)


async def test_each_episode_has_an_instance_of_a_class_of_tools(tiny_model, tmp_path):
    spec = spec_with(tiny_model, {"tools": [{"function": "own:Tally", "args": {"log": str(tmp_path / "log")}}]})
    turns = tool_call("add", amount=10), tool_call("add", amount=100) + tool_call("read"), "Done."
    assert [heard(episode)[-1] for episode in await play(spec, *turns, samples=3)] == ["111"] * 3
    assert (tmp_path / "log").read_text().split() == ["111"] * 3
    with pytest.raises(GroupFailed, match="lost the episode's state: its process died"):
        await play(spec, tool_call("add", amount=0))
    with pytest.raises(GroupFailed, match=r"agent.tools\[0\] did not start: RuntimeError: no database"):
        await play(spec_with(tiny_model, {"tools": [{"function": "own:Broken"}]}), "Done.")
