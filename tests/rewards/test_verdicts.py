"""What becomes of rewards' results: which is correctness, which is no score, and what a failure shows."""

import asyncio
import contextlib
import logging

import pytest
from aiohttp import web

from rljob import usercode
from rljob.driver.preflight import preflight
from rljob.driver.run_folder import RunFolder
from rljob.errors import GroupFailed, UserError
from rljob.redaction import remember_secrets
from rljob.rewards.scorer import Scorer
from rljob.sandbox import Sandbox
from rljob.stats.summary import Stats
from support.tiny import make_spec

MODULE = """
def one(completion): return 1
def zero(completion): return 0
def huge(completion): return 1e12
def nothing(completion): return None
def compares(completion, answer): return 0
def grades(completion, row): return 0
def with_part(completion): return {"reward": 5, "correct": False, "reason": "Too long."}
def raises(completion, row): return row["label"]
def needs_a_number(completion): return float(completion)
def counts(completion, path): return print(file=open(path, "a"), flush=True)
"""
FORMAT = {"type": "regex", "args": {"pattern": "."}}


def python(function, **settings):
    return {"type": "python", "function": f"judges:{function}"} | settings


def job(rewards, model="unused", **sections):
    return make_spec(model, rewards=rewards, code={"files": {"judges.py": MODULE}}, **sections)


async def scored(rewards, from_environment=None, **sections):
    spec = job(rewards, **sections)
    usercode.install(spec.code, None)
    inputs = {"completion": "2", "answer": "1", "row": {}, "messages": [], "tokens": [], "stop_reason": "end"}
    scorer = Scorer(spec, Sandbox("none"), Stats())
    try:
        return await scorer.score("train", inputs, from_environment)
    finally:
        await scorer.close()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("rewards", "is_correct"),
    [
        ([FORMAT | {"weight": 0.1}, {"type": "exact"}], False),
        ([FORMAT, python("zero")], False),
        ([python("one", name="format_reward"), python("zero")], False),
        ([python("one"), python("zero", name="accuracy_reward")], False),
        ([python("one"), python("compares")], False),
        ([python("one"), python("grades")], False),
        ([python("one"), python("compares", name="information")], False),
        ([python("one", weight=0.2), python("zero")], False),
        ([python("one"), python("with_part")], False),
        ([python("one"), {"type": "exact", "weight": 0}], False),
        ([python("one", name="accuracy"), {"type": "exact"}], True),
        ([python("nothing"), python("one")], True),
        ([FORMAT, python("nothing")], None),
    ],
)
async def test_correctness_is_judged_by_the_same_reward_wherever_it_stands(rewards, is_correct, order):
    assert (await scored(rewards[::order])).is_correct is is_correct


async def test_an_environment_judges_correctness_before_a_format_does():
    assert (await scored([FORMAT], from_environment=0)).is_correct is False


async def test_an_episode_that_no_reward_scored_is_a_failure():
    for rewards in ([python("nothing")], [python("nothing"), FORMAT | {"weight": 0}]):
        with pytest.raises(GroupFailed, match="no reward scored the episode: 'nothing' gave None"):
            await scored(rewards)
    assert (await scored([python("nothing")], from_environment=0.5)).reward == 0.5


async def test_a_sum_that_would_overflow_the_gradient_is_a_failure():
    with pytest.raises(GroupFailed, match="add up to 2e"):
        await scored([python("huge", weight=2)])


async def test_what_is_no_number_is_kept_as_a_note():
    score = await scored([python("with_part")])
    assert (score.parts, score.notes) == ({"with_part": 5, "correct": 0}, {"with_part": {"reason": "Too long."}})


async def test_a_note_holds_no_secret():
    remember_secrets({"env": [{"name": "WHY", "value": "Too long"}]})
    assert (await scored([python("with_part")])).notes == {"with_part": {"reason": "${WHY}."}}


def test_the_preflight_refuses_a_reward_that_always_raises(tiny_model):
    with pytest.raises(UserError, match=r"rewards\[1\], tried on row 0 of train: .*KeyError: 'label' \(judges.py"):
        preflight(job([python("needs_a_number"), python("raises")], tiny_model), None)


def test_the_preflight_calls_a_sound_reward_once(tiny_model, tmp_path):
    preflight(job([python("counts", args={"path": str(tmp_path / "calls")})], tiny_model), None)
    assert (tmp_path / "calls").read_text() == "\n"


def test_a_driver_that_lacks_the_producers_sidecar_only_warns(tiny_model, monkeypatch, caplog):
    monkeypatch.setenv("RLJOB_MANAGED", "1")
    monkeypatch.setattr(logging.getLogger("rljob"), "propagate", True)
    sidecar = {"podTemplate": {"spec": {"containers": [{"name": "judge"}]}}}
    preflight(job([python("raises")], tiny_model, producers=sidecar), None)
    assert "KeyError: 'label'" in caplog.text


@contextlib.asynccontextmanager
async def serving(reply):
    async def handle(request):
        return reply(request)

    app = web.Application()
    app.router.add_post("/", handle)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/"
    finally:
        await runner.cleanup()


def http(url, **args):
    return [{"type": "http", "args": {"url": url, "retries": 0, **args}}]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ({"text": "<html>Sign in</html>"}, "replied with '<html>Sign in</html>', which is not JSON"),
        ({"status": 204}, "replied with '', which is not JSON"),
        ({"text": "null"}, "no reward scored"),
        ({"status": 307, "headers": {"Location": "/v2/score"}}, "a redirect to /v2/score"),
    ],
)
async def test_a_reply_that_is_no_score_is_named(reply, message):
    async with serving(lambda request: web.Response(**reply)) as url:
        with pytest.raises(GroupFailed, match=message):
            await scored(http(url))


async def test_a_service_cannot_echo_secrets_into_errors_or_the_episode_log(monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", "SECRET_TOKEN")
    headers = {"Authorization": "Bearer ${JUDGE_TOKEN}", "X-Key": "SECRET_HEADER"}

    def echo(request):
        return f"{'.' * 165} {request.headers['Authorization']} {request.headers['X-Key']} {request.query['key']}"

    async with serving(lambda request: web.json_response({"reward": 1, "reason": echo(request)}, status=201)) as url:
        score = await scored(http(f"{url}?key=SECRET_KEY", headers=headers))
    assert score.reward == 1 and score.notes["http"]["reason"].endswith("Bearer ${JUDGE_TOKEN} *** ***")
    async with serving(lambda request: web.Response(status=401, text=echo(request))) as url:
        with pytest.raises(GroupFailed, match="status 401") as refused:
            await scored(http(f"{url}?key=SECRET_KEY", headers=headers))
    server = await asyncio.start_server(lambda _, writer: writer.write(b"SSH-2.0\r\n\r\n"), "127.0.0.1", 0)
    with pytest.raises(GroupFailed) as not_http:
        await scored(http(f"http://me:SECRET_PW@127.0.0.1:{server.sockets[0].getsockname()[1]}/?key=SECRET_KEY"))
    server.close()
    assert "SECRET" not in f"{refused.value} {not_http.value}"


def test_a_run_that_began_with_an_answer_that_is_now_refused_goes_on(tiny_model, tmp_path):
    rows = [{"prompt": "?", "answer": "1"}, {"prompt": "Why?", "answer": "It follows from what was shown above."}]
    spec = job([{"type": "math"}], tiny_model, data={"train": [{"rows": rows}]})
    run = RunFolder(str(tmp_path))
    with pytest.raises(UserError, match=r"row 2: .* is prose"):
        preflight(spec, None, run)
    run.record = {"spec": spec.model_dump(mode="json"), "dataSeed": 0, "dataFingerprint": "", "finished": None}
    assert "their prompts will be given up" in preflight(spec, None, run).data.notices[0]
