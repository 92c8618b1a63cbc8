"""`rljob run` as a user starts it: real Ray, the transformers engine and a two-layer model."""

import contextlib
import ipaddress
import json
import os
import random
import re
import signal
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import rljob
from rljob.driver.resuming import saved_bytes
from rljob.errors import UserError
from rljob_api.manifest import load_job
from support.kills import VICTIMS, run_with_kills
from support.runs import LETTERS, Command, assert_each_once, last_step, read_log, survivors, write_job

STEPS = 12
# The run stands still at its last row for as long as the file `hold` exists, so that a test can look at it.
REWARD = f"""
import os, time
{LETTERS}
def held(completion, row):
    while row.get("last") and os.path.exists("hold"):
        time.sleep(0.02)
    return score(completion)
"""
# Loaded by every Python process of the run. It notes, and refuses, any look-up or traffic that is not for loopback.
GUARD = """
import os, socket, sys

def guard(event, arguments):
    host = None
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    if host and host not in ("localhost", "127.0.0.1", "::1", socket.gethostname()):
        with open(os.environ["OUTSIDE_CALLS"], "a") as calls:
            print(event, host, sys.argv, file=calls)
        raise OSError("refused by the test")

sys.addaudithook(guard)
"""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("unbroken")
    rows = [{"prompt": f"{number} + 1?", "last": number == 19} for number in range(20)]
    job = write_job(
        folder,
        tiny_model,
        REWARD,
        data={
            "train": [{"rows": rows}],
            "eval": [{"name": "test", "rows": rows[:6]}],
            "shuffle": False,
            "keepEvalPrompts": True,
        },
        rewards=[{"type": "python", "function": "scoring:held", "name": "letters"}],
        rollout={"maxStaleness": 0, "samplesPerPrompt": 8},
        training={"steps": STEPS, "learningRate": 5e-3},
        evaluation={"everySteps": 4, "temperature": 1},
        checkpoint={"everySteps": 4, "keep": 3, "exportEverySteps": 8},
    )
    (folder / "guard").mkdir()
    (folder / "guard/sitecustomize.py").write_text(GUARD)
    (folder / "hold").touch()
    path = os.pathsep.join(filter(None, [str(folder / "guard"), os.environ.get("PYTHONPATH")]))
    env = {"PYTHONPATH": path, "OUTSIDE_CALLS": str(folder / "outside"), "HOME": str(folder)}
    seen = SimpleNamespace(folder=folder, job=job, run=folder / "runs/small", listening=set())
    with Command(folder, "run", job, "--metrics-port", 0, env=env) as command:
        port = command.until(lambda: re.search(r"on port (\d+)", command.stderr))[1]

        def get(route):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/{route}").read().decode()

        command.until(lambda: json.loads(get("status"))["step"] == 9)
        seen.status, seen.metrics = json.loads(get("status")), get("metrics")
        for process in (psutil.Process(command.process.pid), *command.descendants()):
            with contextlib.suppress(psutil.NoSuchProcess):
                sockets = process.net_connections()
                seen.listening |= {(s.laddr.ip, process.name()) for s in sockets if s.status == psutil.CONN_LISTEN}
        (folder / "hold").unlink()
        seen.command = command.finish()
    return seen


def weights(folder):
    from safetensors.numpy import load_file

    return {
        name: array.tobytes() for file in Path(folder).glob("*.safetensors") for name, array in load_file(file).items()
    }


def test_the_model_learns_and_the_summary_says_so(unbroken):
    metrics = read_log(unbroken.run)
    first, last = metrics[0]["eval/test/reward/avg"], metrics[-1]["eval/test/reward/avg"]
    assert last > first + 0.1
    assert max(line["logprob_gap/avg"] for line in metrics[1:]) < 1e-3
    assert {"loss", "grad_norm", "tokens/generated", "reward/letters/avg", "staleness/max"} <= set(metrics[1])
    assert_each_once(unbroken.run, STEPS, 2, rows=20)
    assert unbroken.command.stdout.startswith(f"small: {STEPS} steps in ")
    errors = [line["eval/test/reward/stderr"] for line in (metrics[0], metrics[-1])]
    assert f"{first:.3f} ± {errors[0]:.3f} -> {last:.3f} ± {errors[1]:.3f}" in unbroken.command.stdout


def test_status_and_metrics_show_the_latest_step(unbroken):
    line = read_log(unbroken.run)[9]
    assert (unbroken.status["totalSteps"], unbroken.status["reward"]) == (STEPS, line["reward/avg"])
    samples = {s.name: s for family in text_string_to_metric_families(unbroken.metrics) for s in family.samples}
    assert samples["rljob_step"].value == samples["rljob_step_duration_seconds_count"].value == 9
    assert samples["rljob_reward_part_avg"].labels == {"namespace": "", "rljob": "small", "part": "letters"}
    assert samples["rljob_reward_avg"].value == line["reward/avg"]


def test_nothing_is_reachable_from_outside_or_calls_outside_or_is_left_running(unbroken):
    addresses = [(ipaddress.ip_address(ip), name) for ip, name in unbroken.listening]
    assert len(addresses) > 3
    assert [(ip, name) for ip, name in addresses if not (getattr(ip, "ipv4_mapped", None) or ip).is_loopback] == []
    assert not (unbroken.folder / "outside").exists(), (unbroken.folder / "outside").read_text()
    assert survivors(unbroken.folder) == []


def test_an_interrupted_run_ends_with_the_weights_of_an_unbroken_one(unbroken):
    run = unbroken.folder / "interrupted"
    (unbroken.folder / "hold").touch()
    with Command(unbroken.folder, "run", unbroken.job, "--output", run) as command:
        command.until(lambda: last_step(run) >= 5)
        os.killpg(command.process.pid, signal.SIGINT)  # as Ctrl-C does
        command.finish(75)
    (unbroken.folder / "hold").unlink()
    assert f"resumes from step {last_step(run)}." in command.stderr and "Traceback" not in command.stderr

    assert rljob.run(unbroken.job, output=run).step == STEPS
    assert weights(run / "model") == weights(unbroken.run / "model") != {}
    assert read_log(run, "ledger.jsonl") == read_log(unbroken.run, "ledger.jsonl")
    for key in ("loss", "eval/test/reward/avg"):
        assert [line.get(key) for line in read_log(run)] == [line.get(key) for line in read_log(unbroken.run)]


def test_a_finished_run_starts_no_worker(unbroken):
    Command(unbroken.folder, "run", unbroken.job).finish()
    assert sorted(path.name for path in (unbroken.run / "attempts").iterdir()) == ["1", "preflight.json"]


def test_the_check_for_room_knows_the_sizes(unbroken):
    checkpoint, model = saved_bytes(load_job(unbroken.job).spec)
    (shards,) = unbroken.run.glob(f"checkpoints/step-{STEPS}/*/shards/rank-0.bin")
    assert (checkpoint, model) == (shards.stat().st_size, sum(map(len, weights(unbroken.run / "model").values())))


def test_the_python_api_raises_the_users_mistake(unbroken):
    with pytest.raises(UserError, match="Did you mean steps"):
        rljob.run(unbroken.job, overrides=["training.stepz=1"])


def test_an_exported_checkpoint_is_that_steps_model_and_evaluates_the_same(unbroken):
    Command(unbroken.folder, "export", unbroken.run, "--step", 8, "--output", "eight").finish()
    assert weights(unbroken.folder / "eight") == weights(unbroken.run / "exports/step-8") != {}
    values = json.loads(Command(unbroken.folder, "eval", unbroken.job, "--model", "eight").finish().stdout)
    assert values["eval/test/reward/avg"] == pytest.approx(read_log(unbroken.run)[8]["eval/test/reward/avg"])


@pytest.mark.slow
def test_a_run_survives_a_kill_of_each_kind(tmp_path, tiny_model):
    kills = [(victim, 4 + 8 * index, 0) for index, victim in enumerate(VICTIMS)]
    struck = run_with_kills(tmp_path, tiny_model, 90, kills, random.Random(0), rollout={"maxStaleness": 2})
    assert [kill.victim for kill in struck] == list(VICTIMS)
