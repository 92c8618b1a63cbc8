import asyncio
import contextlib
import os
import signal
import subprocess
import sys

import pytest
from aiohttp import web

from rljob import usercode
from rljob.data.dataset import load_data
from rljob.errors import GroupFailed, UserError
from rljob.processes import pool
from rljob.rewards.checks import answer_check, check_rewards
from rljob.rewards.scorer import Scorer
from rljob.sandbox import Sandbox
from rljob.stats.summary import Stats
from support.scripted_engine import ends
from support.tiny import make_spec

MODULE = """
import asyncio, os, subprocess, time

def act(completion, row):
    return eval(completion)

async def act_async(completion, row):
    return await eval(completion)

def renamed(text, example): return len(text) + example["n"]
def by_name(completion, *, stop_reason, tokens, messages, answer, scale): return scale * len(tokens)
def everything(completion, **rest): return len(rest)
def with_args(completion, args): return args["any"]
def with_target(completion, target): ...
def swapped(row, text): ...
def with_default(completion, target=None): ...
def with_gold(completion, gold_answers=None): ...
def twice(gold, completion): ...

def gather(folder, count):
    open(f"{folder}/{os.getpid()}", "w").close()
    while len(os.listdir(folder)) < count:
        time.sleep(0.05)
    return 1

barrier = asyncio.Barrier(300)
"""


def job(*rewards, **sections):
    spec = make_spec(rewards=list(rewards), code={"files": {"mine.py": MODULE}}, **sections)
    usercode.install(spec.code, None)
    return spec


def python(name, /, **settings):
    return {"type": "python", "function": f"mine:{name}"} | settings


@contextlib.asynccontextmanager
async def scoring(*rewards, stats=None):
    spec = job(*rewards)
    check_rewards(spec)
    scorer = Scorer(spec, Sandbox("auto"), stats or Stats())
    inputs = {"row": {"n": 10}, "messages": [], "tokens": [1, 2, 3], "stop_reason": "end"}
    try:
        yield lambda text, answer="1": scorer.score("train", inputs | {"completion": text, "answer": answer})
    finally:
        await scorer.close()


async def test_parts_are_named_and_weighted():
    rewards = [
        {"type": "exact", "weight": 2},
        {"type": "regex", "args": {"pattern": "^{"}, "weight": 0},
        python("act", name="judge", weight=-0.5),
        python("act"),
    ]
    async with scoring(*rewards) as score:
        result = await score("{'reward': 4, 'style': True, 'exact': 9, 'environment': 3, 'unsure': None}")
        assert result.reward == 2
        assert result.parts == {
            "exact": 0,
            "regex": 1,
            "judge": 4,
            "style": 1,
            "judge/exact": 9,
            "judge/environment": 3,
            "act": 4,
            "act/environment": 3,
            "act/style": 1,
            "act/exact": 9,
        }
        skipped = await score("None", answer=["no", " None "])
        assert (skipped.reward, skipped.parts) == (2, {"exact": 1, "regex": 0})


async def test_a_function_gets_what_it_asks_for():
    rewards = [python("renamed"), python("by_name", args={"scale": 2}), python("everything")]
    async with scoring(*rewards, python("with_args", args={"any": 7})) as score:
        assert (await score("abc")).parts == {"renamed": 13, "by_name": 6, "everything": 5, "with_args": 7}


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (python("by_name"), "asks for `scale`"),
        (python("act", args={"scale": 1}), r"args\.scale is not a setting"),
        (python("with_target"), r"asks for `target`.*score\(completion, answer\)"),
        (python("swapped"), "asks for `text`"),
        (python("twice"), "asks for `gold`"),
        (python("with_default"), "asks for `target`"),
        (python("with_gold"), "asks for `gold_answers`"),
        (python("os"), "not a function"),
        (python("act", sources=["trian"]), "no source is named 'trian'"),
        ({"type": "regex"}, r"args\.pattern is missing"),
        ({"type": "regex", "args": {"pattern": "("}}, "invalid"),
        ({"type": "regex", "args": {"patern": "a"}}, r"args\.patern is not a setting"),
        ({"type": "exact", "args": {"ignoreCase": "never"}}, r"args\.ignoreCase is 'never', which is invalid"),
        ({"type": "code", "args": {"partial_credit": True}}, "It has partialCredit"),
        ({"type": "http", "args": {"url": "http://127.0.0.1", "retries": -1}}, r"args\.retries is -1"),
        (
            {"type": "http", "args": {"url": "http://127.0.0.1", "headers": {"A": 1}}},
            r"headers\.A is invalid.*in quotes",
        ),
        ({"type": "math", "args": {"strict": True}}, "It has pattern"),
        ({"type": "http", "args": {"url": "judge:80"}}, "should start with http"),
        ({"type": "http", "args": {"url": "http://127.0.0.1", "headers": {"A": "${NOT_SET}"}}}, "not set"),
    ],
)
def test_mistakes_are_found_in_the_preflight(reward, message):
    with pytest.raises(UserError, match=message):
        check_rewards(job(reward, sandbox="none"))


def load_answers(kind, *answers):
    spec = job({"type": kind}, data={"train": [{"rows": [{"prompt": "?", "answer": one} for one in answers]}]})
    return load_data(spec, lambda chats: [1] * len(chats), 10**6, answer_check=answer_check)


@pytest.mark.parametrize(
    ("kind", "answer", "message"),
    [
        ("math", {"value": 1}, "an answer is text or a number.*answerField"),
        ("exact", [{"text": "a"}], "an answer is text or a number"),
    ],
)
def test_an_answer_that_its_reward_cannot_use_is_refused(kind, answer, message):
    with pytest.raises(UserError, match=f"row 1: .*{message}"):
        load_answers(kind, answer)


def test_a_list_as_text_is_announced_once():
    (notice,) = load_answers("exact", "[1, 2]", '["Paris","paris"]', "['a']").notices
    assert "row 2: the answer looks like a list" in notice


async def test_an_import_that_blocks_is_given_up(monkeypatch):
    monkeypatch.setattr(pool, "_IMPORT_SECONDS", 0.3)
    files = {"stuck.py": "import time; time.sleep(100)"}
    spec = make_spec(rewards=[{"type": "python", "function": "stuck:score"}], code={"files": files})
    usercode.install(spec.code, None)
    with pytest.raises(UserError, match=r"rewards\[0\].function .* took over 0.3 s"):
        check_rewards(spec)
    stuck = pool.Pool(usercode.load, ("stuck:tool", "tool"))
    with pytest.raises(pool.CallFailed, match=r"took over 0\.3 s"):
        await stuck.call(timeout=1)
    await stuck.close()


async def test_a_broken_call_fails_its_group_is_counted_and_spares_the_next(capfd):
    broken = {
        "1 / 0": r"ZeroDivisionError: division by zero \(mine.py, line 5\)",
        "sum(range(10**15))": "timed out after 1 s",
        "os._exit(1)": "process died",
        "os.kill(os.getpid(), 9)": "process died",
        "exit()": "SystemExit",
        "bytearray(2**30)": "ran out of memory",
        "float('nan')": "must be finite numbers",
        "1e200": "at most 1e.12 in size",
        "{'reward': None, 'error': 'judge out of memory'}": "judge out of memory",
        "'1'": "must be finite numbers",
        "{'score': 1}": "no `reward` key",
    }
    stats = Stats()
    async with scoring(python("act", timeoutSeconds=1, memoryLimit="64Mi"), stats=stats) as score:
        for call, cause in broken.items():
            with pytest.raises(GroupFailed, match=cause):
                await score(call)
            assert (await score("print('noise') or 1")).reward == 1
    assert stats.flatten() == {"reward_errors/act": len(broken)}
    printed = capfd.readouterr()
    assert (printed.out, printed.err.count("noise")) == ("", len(broken))


async def test_a_time_out_kills_what_the_call_started(tmp_path):
    call = f"print((p := subprocess.Popen(['sleep', '100'])).pid, file=open('{tmp_path}/pid', 'w')) or p.wait()"
    async with scoring(python("act", timeoutSeconds=1)) as score:
        with pytest.raises(GroupFailed, match="timed out"):
            await score(call)
        assert ends(int((tmp_path / "pid").read_text()))


async def test_a_killed_template_is_replaced():
    async with scoring(python("act")) as score:
        template, worker = [int((await score(call)).reward) for call in ("os.getppid()", "os.getpid()")]
        os.kill(template, signal.SIGKILL)
        assert ends(worker)
        await asyncio.sleep(0.05)
        assert (await score("os.getppid()")).reward != template


async def test_calls_that_wait_do_not_queue_behind_the_cores(tmp_path):
    count = os.cpu_count() + 30
    async with scoring(python("act")) as score:
        await asyncio.gather(*(score(f"gather('{tmp_path}', {count})") for _ in range(count)))
    async with scoring(python("act_async")) as score:
        results = await asyncio.gather(*(score("barrier.wait()") for _ in range(300)))
    assert sorted(result.reward for result in results) == list(range(300))


async def test_time_in_the_queue_is_not_the_calls_time():
    async with scoring(python("act", concurrency=1, timeoutSeconds=1)) as score:
        results = await asyncio.gather(*(score("time.sleep(0.1) or os.getpid()") for _ in range(12)))
    assert len({result.reward for result in results}) == 1


async def test_an_async_call_is_cancelled_alone_unless_it_blocks_its_process():
    pid = "asyncio.sleep(0, os.getpid())"
    async with scoring(python("act_async", timeoutSeconds=0.5)) as score:
        first = int((await score(pid)).reward)
        with pytest.raises(GroupFailed, match="timed out"):
            await score("asyncio.sleep(100)")
        assert (await score(pid)).reward == first
        with pytest.raises(GroupFailed, match="timed out"):
            await score("time.sleep(100)")
        assert await asyncio.to_thread(ends, first)
        assert (await score(pid)).reward != first


def test_nothing_outlives_a_killed_parent(tmp_path):
    script = """
import asyncio, sys, types
from rljob import usercode
from rljob.processes.pool import Pool
from rljob.rewards.functions import prepare
hang = '''
import os, sys, time
def hang(completion):
    print(os.getpid(), os.getppid(), os.path.dirname(__file__), {"torch", "ray", "numpy"} & {*sys.modules} or "light")
    time.sleep(100)
'''
usercode.install(types.SimpleNamespace(files={"mine.py": hang}), None)
asyncio.run(Pool(prepare, ("mine:hang", {}, "")).call([{"completion": ""}], False, timeout=100))
"""
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True) as parent:
        worker, template, folder, weight = parent.stderr.readline().split()
        parent.kill()
    assert weight == "light"
    assert ends(int(worker)) and ends(int(template))
    subprocess.run(["timeout", "10", "sh", "-c", 'while [ -e "$0" ]; do sleep 0.05; done', folder], check=True)


async def test_a_service_is_retried_and_never_overloaded(monkeypatch):
    seen, busy = [], []

    async def judge(request):
        episode = await request.json()
        seen.append((episode["completion"], request.headers["Authorization"], len(busy)))
        tries = sum(text == episode["completion"] for text, *_ in seen)
        match episode["completion"], tries:
            case ("flaky", 1) | ("down", _):
                return web.Response(status=503)
            case "refused", _:
                return web.Response(status=401, text="who are you")
            case "slow", 1:
                await asyncio.sleep(1.2)
        busy.append(1)
        await asyncio.sleep(0.02)
        busy.pop()
        return web.json_response({"reward": episode["row"]["n"], "tries": tries})

    app = web.Application()
    app.router.add_post("/", judge)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    monkeypatch.setenv("JUDGE_TOKEN", "t0ken")
    args = {"url": f"http://127.0.0.1:{runner.addresses[0][1]}/", "retries": 1, "requestTimeoutSeconds": 1}
    args["headers"] = {"Authorization": "Bearer ${JUDGE_TOKEN}"}
    async with scoring({"type": "http", "args": args, "concurrency": 3}) as score:
        await asyncio.gather(*(score(f"number {number}") for number in range(12)))
        assert {token for _, token, _ in seen} == {"Bearer t0ken"}
        assert max(others for *_, others in seen) <= 2
        for result in await asyncio.gather(score("flaky"), score("slow")):
            assert result.parts == {"http": 10, "tries": 2}
        with pytest.raises(GroupFailed, match=r"request 2 .* status 503"):
            await score("down")
        with pytest.raises(GroupFailed, match=r"request 1 .* status 401: who are you"):
            await score("refused")
    await runner.cleanup()
