"""`agent.program`: functions and commands that drive episodes through the endpoint, and how they fail."""

import asyncio
import contextlib
import json
import os
import resource
import sys
import venv

import pytest
import yaml

from rljob.cli.evaluate import group_in_words
from rljob.cli.manifest import portable_manifest
from rljob.core.episode import LOSS_MASK, Branch, StopReason
from rljob.driver.metrics import episode_lines
from rljob.errors import GroupFailed, UserError, WorkerLost
from rljob_api.manifest import load_job
from support.scripted_engine import ScriptedEngine, checked_data, ends, producing
from support.tiny import make_spec, spec_fields

CLIENT = """
import json, urllib.request

def ask(base_url, api_key, *texts, system=None):
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]
    body = json.dumps({"model": "any", "messages": messages}).encode()
    headers = {"Authorization": "Bearer " + api_key, "Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(base_url + "/chat/completions", body, headers)) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]
"""
AGENTS = """
import asyncio, os, pathlib, subprocess, time
import rljob
from client import ask

def once(row, base_url, api_key, returns=None):
    ask(base_url, api_key, "Go.")
    return returns

async def twice(row, base_url, api_key):
    first = await asyncio.to_thread(ask, base_url, api_key, row["task"])
    return float(await asyncio.to_thread(ask, base_url, api_key, row["task"], first, "Sure?"))

def delegate(row, base_url, api_key):
    plan = ask(base_url, api_key, "Plan.", system="Lead.")
    found = ask(base_url, api_key, "Look.", system="Help.")
    ask(base_url, api_key, "Plan.", plan, "Found " + found, system="Lead.")
    ask(base_url, api_key, "Summary.", system="Lead.")
    return 1

def forever(row, base_url, api_key, pause=0):
    texts = ["Go."]
    while True:
        texts += [ask(base_url, api_key, *texts), "More."]
        time.sleep(pause)

def swallow(row, base_url, api_key):
    try:
        ask(base_url, api_key, "Go.")
    except OSError:
        return 0

def flaky(row, base_url, api_key, folder):
    ask(base_url, api_key, "Go.")
    rljob.stats.scalar("runs", 1, "sum")
    try:
        os.mkdir(folder + "/failed")
    except FileExistsError:
        return 1
    raise OSError("the disk is away")

def leave(row, base_url, api_key, folder, then):
    script = f"setsid sh -c 'sleep 100 & echo $! >> {folder}/pids' >/dev/null 2>&1"
    subprocess.run(script, shell=True, check=True)
    ask(base_url, api_key, "Go.")
    if then == "hang":
        time.sleep(100)
    if then == "crash":
        os._exit(3)
    return 1

def tell(row, base_url, api_key, fails):
    print("printed", api_key)
    print("." * (65_536 - 20), api_key)
    ask(base_url, api_key, "My key is " + api_key)
    if fails:
        raise ValueError("bad " + api_key)
    return {"reward": 1, "key": api_key}

def silent(row, base_url, api_key):
    return 1

def short(row): ...

class Flaky:
    def __init__(self, folder):
        self.folder = folder

    def step(self, text):
        try:
            os.mkdir(self.folder + "/failed")
        except FileExistsError:
            return None
        raise OSError("the disk is away")
"""
SCRIPT = """
import json, os, sys
from client import ask

row = json.load(sys.stdin)
assert os.environ["OPENAI_BASE_URL"] == os.environ["ANTHROPIC_BASE_URL"] + "/v1"
assert os.environ["OPENAI_API_KEY"] == os.environ["ANTHROPIC_API_KEY"]
ask(os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"], row["task"])
exec(sys.argv[1])
"""
FILES = {"client.py": CLIENT, "my_agents.py": AGENTS, "script.py": SCRIPT}
ROWS = {"train": [{"rows": [{"task": "Count.", "answer": "1"}]}]}


@pytest.fixture
def job(tiny_model):
    def make(program, agent=None, **sections):
        agent = {"program": program} | (agent or {})
        return make_spec(tiny_model, **{"code": {"files": FILES}, "data": ROWS, "agent": agent} | sections)

    return make


def function(name, **args):
    return {"function": f"my_agents:{name}", "args": args}


def script(last_statement, python="python"):
    return {"command": [python, "script.py", last_statement]}


async def play(spec, turns=("1",), engine=None, **options):
    async with producing(spec, engine or ScriptedEngine(spec, turns)) as generate:
        return await generate(**options)


async def test_a_function_writes_its_own_prompts_and_gives_its_own_reward(job):
    spec = job(function("twice"), rewards=[])
    engine = ScriptedEngine(spec, ["3", "0.5"])
    group = await play(spec, engine=engine, samples=2)
    for episode in group.episodes:
        assert [message["content"] for message in episode.messages] == ["Count.", "3", "Sure?", "0.5"]
        assert (episode.reward, episode.reward_parts, episode.is_correct) == (0.5, {"program": 0.5}, False)
        assert [*group.prompt_tokens, *episode.tokens] == [token for part in engine.seen[-1] for token in part]
        assert (episode.completion, episode.length, episode.branches) == ("0.5", 6, [])


@pytest.mark.parametrize(
    ("program", "parts", "notes"),
    [
        (function("once"), {}, {}),
        (function("once", returns={"reward": 2, "steps": 7, "why": "so"}), {"program": 2, "steps": 7}, {"why": "so"}),
        (script("print(json.dumps({'reward': 2, 'steps': 7}), '\\n')"), {"program": 2, "steps": 7}, {}),
        (script("print(json.dumps({'reward': 2})); print('Bye.')"), {}, {}),
    ],
)
async def test_what_a_program_returns_is_added_to_the_rewards(job, program, parts, notes):
    (episode,) = (await play(job(program))).episodes
    assert (episode.reward, episode.reward_parts) == (1 + parts.get("program", 0), {"exact": 1} | parts)
    assert episode.reward_notes.get("program", {}) == notes


async def test_a_command_runs_in_its_own_virtual_environment(job, tmp_path):
    venv.create(tmp_path / "own", symlinks=True)
    found = "import shutil; print(json.dumps({'reward': 1, 'prefix': sys.prefix, 'python': shutil.which('python')}))"
    (episode,) = (await play(job(script(found, f"{tmp_path}/own/bin/python")))).episodes
    assert episode.reward_notes["program"] == {"prefix": f"{tmp_path}/own", "python": f"{tmp_path}/own/bin/python"}


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (function("once"), "no reward scored the episode"),
        (function("once", returns="good"), "agent.program failed: .* finite numbers"),
        (function("silent"), "agent.program ended with no reply from the model"),
        (script("sys.exit('no such task')"), "agent.program failed: it exited with code 1: no such task"),
        (script("print({'reward': 1})"), "its last line is .* not JSON"),
    ],
)
async def test_a_failure_is_never_a_score(job, program, cause):
    with pytest.raises(GroupFailed, match=cause):
        await play(job(program, rewards=[]))


async def test_the_engines_failure_is_not_the_programs_to_hide(job):
    class Engine:
        async def generate(self, request):
            raise WorkerLost("gone")

    with pytest.raises(WorkerLost):
        await play(job(function("swallow")), engine=Engine())


async def test_a_failed_episode_is_played_again_alone_with_new_seeds(job, tmp_path):
    spec = job(function("flaky", folder=str(tmp_path)), rewards=[])
    seeds = []

    class Engine(ScriptedEngine):
        async def generate(self, request):
            seeds.append(request.seed)
            return await super().generate(request)

    group = await play(spec, engine=Engine(spec, ["1"]), samples=3)
    assert [(episode.reward, episode.length) for episode in group.episodes] == 3 * [(1, 2)]
    assert len(set(seeds)) == len(seeds) == 4
    assert group.failures == ("agent.program failed: OSError: the disk is away (my_agents.py, line 40)",)
    stats = group.stats
    assert (stats.flatten()["episodes/retried"], stats.flatten()["user/runs/sum"]) == (1, 4)
    assert stats.summaries["turns"].count == stats.summaries["time/tools"].count == 3


async def test_so_is_one_of_the_built_in_loop_whose_environment_fails(tiny_model, tmp_path):
    agent = {"environment": {"class": "my_agents:Flaky", "args": {"folder": str(tmp_path)}}}
    spec = make_spec(tiny_model, code={"files": FILES}, agent=agent)
    engine = ScriptedEngine(spec, ["1"])
    group = await play(spec, engine=engine, samples=3)
    assert (len(group.episodes), len(engine.seen), len(group.failures)) == (3, 4, 1)


async def test_processes_start_in_a_producer_that_has_many_connections(job):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
    with contextlib.ExitStack() as held:
        held.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(1024):
            held.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        assert (await play(job(function("once")))).episodes[0].reward == 1


@pytest.mark.parametrize(
    ("agent", "rollout", "pause", "reason"),
    [
        ({"maxTurns": 3}, {}, 0, StopReason.MAX_TURNS),
        ({}, {"maxEpisodeTokens": 100}, 0, StopReason.MAX_EPISODE_TOKENS),
        ({"timeoutSeconds": 0.001}, {}, 100, StopReason.TIMEOUT),
    ],
)
async def test_an_episode_that_meets_a_limit_is_scored_as_it_stands(job, agent, rollout, pause, reason):
    group = await play(job(function("forever", pause=pause), agent, rollout=rollout))
    (episode,) = group.episodes
    assert (episode.stop_reason, episode.reward_parts, group.failures) == (reason, {"exact": 1}, ())
    assert episode.reward_notes["program"]["ended"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
@pytest.mark.parametrize(("then", "cause"), [("return", None), ("hang", "timed out"), ("crash", "process died")])
async def test_what_a_program_starts_ends_with_it_even_in_another_session(job, tmp_path, monkeypatch, then, cause):
    monkeypatch.setattr("rljob.producer.producer.EPISODE_TRIES", 1)
    spec = job(function("leave", folder=str(tmp_path), then=then) | {"timeoutSeconds": 2 if then == "hang" else 60})
    async with producing(spec, ScriptedEngine(spec, ["1"])) as generate:
        if cause:
            with pytest.raises(GroupFailed, match=cause):
                await generate()
        else:
            await generate()
        assert await asyncio.to_thread(ends, int((tmp_path / "pids").read_text()))


async def test_a_command_ends_although_its_child_holds_its_output(job):
    leave = "import subprocess; p = subprocess.Popen(['sleep', '1000'], start_new_session=True)"
    (episode,) = (await play(job(script(leave + "; print(json.dumps({'reward': p.pid}))")))).episodes
    assert ends(int(episode.reward_parts["program"]))


async def test_the_key_reaches_no_output_error_or_log_of_episodes(job, capfd):
    group = await play(job(function("tell", fails=False)))
    with pytest.raises(GroupFailed, match=r"bad \*\*\*") as failure:
        await play(job(function("tell", fails=True)))
    with pytest.raises(GroupFailed, match=r"code 1: \*\*\*$"):
        await play(job(script("sys.exit(os.environ['OPENAI_API_KEY'])")))
    printed = capfd.readouterr()
    logged = b"".join(episode_lines(1, [(group, "trained")])).decode()
    assert "printed ***" in printed.err and "My key is ***" in logged and not printed.out
    assert "sk-rljob" not in printed.err + logged + str(failure.value)


async def test_the_logs_show_each_conversation_of_a_tree_once(job):
    group = await play(job(function("delegate")))
    (episode,) = group.episodes
    told = [(each.parent, each.after, [message["content"] for message in each.messages]) for each in episode.branches]
    assert told == [
        (None, 0, ["Lead.", "Plan.", "1", "Found 1", "1"]),
        (None, 0, ["Help.", "Look.", "1"]),
        (0, 1, ["Summary.", "1"]),
    ]
    assert episode.column(LOSS_MASK).sum() == 4 * 2
    line = json.loads(next(episode_lines(1, [(group, "trained")])))
    assert [Branch(**fields) for fields in line["branches"]] == episode.branches
    assert [message["content"] for message in line["messages"]] == ["Lead.", "Summary.", "1"]
    words = "\n".join(group_in_words(group))
    assert words.count("Lead.") == 1 and "Branch 3: after message 1 of branch 1" in words


@pytest.mark.parametrize(
    ("program", "sections", "message"),
    [
        (function("onec"), {}, "^agent.program.function .* Did you mean once"),
        (function("short"), {}, r"cannot be called as run\(row, base_url, api_key\)"),
        ({"command": ["no-such-agent"]}, {}, "^agent.program.command: there is no program 'no-such-agent'"),
        (function("once"), {"data": ROWS | {"systemPrompt": "Be kind."}}, "^data.systemPrompt is set, but"),
        (function("once"), {"agent": {"timeoutSeconds": 5}, "rewards": []}, "before it returns its reward"),
        (function("once"), {"rewards": [{"type": "exact", "name": "program"}]}, "Give it another name"),
    ],
)
def test_mistakes_are_found_in_the_preflight(job, program, sections, message):
    with pytest.raises(UserError, match=message):
        checked_data(job(program, **sections))


def manifest_in(folder, agent):
    job = {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "spec": spec_fields(agent=agent)}
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def test_a_program_takes_no_tools_and_has_more_turns(tmp_path):
    assert load_job(manifest_in(tmp_path, {"program": function("once")})).spec.agent.max_turns == 256
    for agent in (
        {"timeoutSeconds": 5},
        {"program": {"function": "a:b"}},
        {"program": {"function": "a:b"}, "maxTurns": 8},
    ):
        assert make_spec(agent=agent).model_dump(exclude_defaults=True)["agent"] == agent
    with pytest.raises(UserError, match="a program answers the model itself"):
        load_job(manifest_in(tmp_path, {"program": function("once"), "tools": [{"builtin": "python"}]}))
    with pytest.raises(UserError, match=r"job.yaml: [^\n]*set function or command"):
        load_job(manifest_in(tmp_path, {"program": {}}))


@pytest.mark.parametrize(
    ("program", "inlined"),
    [
        (function("once"), {"my_agents.py", "client.py"}),
        ({"command": ["python", "-m", "script"]}, {"script.py", "client.py"}),
        (
            {"command": ["./run.sh", "script.py", "settings.yaml"]},
            {"run.sh", "script.py", "client.py", "settings.yaml"},
        ),
    ],
)
def test_a_manifest_carries_the_programs_files(tmp_path, program, inlined):
    for name, text in (FILES | {"run.sh": "#!/bin/sh\n", "settings.yaml": "a: 1\n"}).items():
        (tmp_path / name).write_text(text)
    document = yaml.safe_load(portable_manifest(manifest_in(tmp_path, {"program": program}), [], None))
    assert document["spec"]["code"]["files"].keys() == inlined
