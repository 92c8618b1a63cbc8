"""What a run on simulated workers records, in its folder and in real TensorBoard and W&B files."""

import asyncio
import json
import math
import struct
import sys
import tempfile
import threading
import time
from dataclasses import asdict
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rljob.cli.display import summary
from rljob.driver.loop import train
from rljob.driver.run_folder import RunFolder
from rljob.driver.status import Monitor
from rljob.errors import UserError, WorkerLost
from rljob.stats import sinks
from rljob.stats.catalogue import look_up
from rljob.stats.timeline import read_trace
from rljob.storage import Folder
from rljob_api.outputs import Tracking
from support.runs import read_log
from support.simulated_workers import Cluster, plan_of
from support.tiny import make_spec

SECRET = "hunter2"


def run_job(folder, cluster=None, **sections):
    plan = plan_of(make_spec(training={"steps": 6}, **sections), eval_rows=2)
    asyncio.run(train(plan, RunFolder(str(folder)), cluster or Cluster(), Monitor("", "job"), asyncio.Event(), 0))


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """A run that died in step 5, and went on from its checkpoint of step 3."""
    folder = tmp_path_factory.mktemp("run")

    async def on_step(step, consumers):
        while step == 5 and not (folder / "checkpoints/step-3/manifest.json").exists():
            await asyncio.sleep(0.01)
        if step == 5:
            raise WorkerLost("It died.")

    sections = {
        "tracking": {"tensorboard": {}, "wandb": {"mode": "offline", "project": "maths", "tags": ["a"]}},
        "evaluation": {"everySteps": 2},
        "checkpoint": {"everySteps": 3},
        "consumers": {"gpus": 2},
        "env": [{"name": "WANDB_API_KEY", "value": SECRET}],
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sinks, "CLOSE_SECONDS", 300)
        patch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
        with pytest.raises(WorkerLost):
            run_job(folder, Cluster(on_step=on_step), **sections)
        first_trace = read_trace((folder / "trace.json").read_bytes())
        assert 4 in dict(tensorboard_curves(folder / "tensorboard")["reward/avg"])
        run_job(folder, **sections)
    return folder, first_trace


def curves_of(lines):
    curves = {}
    for line in lines:
        for key in line.keys() - {"step"}:
            curves.setdefault(key, []).append((line["step"], pytest.approx(line[key], rel=1e-6)))
    return curves


def tensorboard_curves(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def wandb_records(data):
    """Its file is a LevelDB log: blocks of 32 KiB, with pieces of records after a checksum, a length and a type."""
    from wandb.proto.wandb_internal_pb2 import Record

    offset, record = 7, b""
    while offset < len(data):
        if (room := -offset % 32768) < 7:
            offset += room
        length, kind = struct.unpack_from("<HB", data, offset + 4)
        record += data[offset + 7 : (offset := offset + 7 + length)]
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def test_tensorboard_shows_one_unbroken_run(resumed):
    folder, _ = resumed
    curves = tensorboard_curves(folder / "tensorboard")
    assert curves == curves_of(read_log(folder))
    assert [step for step, _ in curves["eval/test/reward/avg"]] == [0, 2, 4, 6]
    assert len(list((folder / "tensorboard").iterdir())) == 1


def test_wandb_gets_one_unbroken_run_and_no_secret(resumed):
    folder, _ = resumed
    (file,) = (folder / "wandb").iterdir()
    records = list(wandb_records(file.read_bytes()))
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    got = {}
    for row in rows:
        for key in (key for key in row if key != "step" and not key.startswith("_")):
            got.setdefault(key, []).append((row["step"], row[key]))
    assert got == curves_of(read_log(folder))
    run = next(record.run for record in records if record.HasField("run"))
    assert (run.project, run.display_name, list(run.tags)) == ("maths", "job", ["a"])
    assert any(record.metric.glob_name == "*" and record.metric.step_metric == "step" for record in records)
    assert b"promptsPerStep" in file.read_bytes() and SECRET.encode() not in file.read_bytes()


def test_the_catalogue_has_every_key_and_derived_ones_fit(resumed):
    lines = read_log(resumed[0])
    assert {key for line in lines for key in line if not look_up(key)} == {"step"}
    line = lines[-1]
    assert line["accelerator_seconds/consumer"] == 2 * line["time/step"]
    assert line["throughput/generated"] == line["tokens/generated"] / line["time/step"]
    assert line["group_reward_std"] == 0.5 and 0 <= line["idle/consumer"] <= 1


def test_the_timeline_and_the_summary_cover_both_attempts(resumed):
    folder, first = resumed
    whole = read_trace((folder / "trace.json").read_bytes())
    assert len(first["driver", "train"]) == 4 and len(whole["driver", "train"]) == 7
    labels = [line.split("  ")[1] for line in summary("job", RunFolder(str(folder))).splitlines()[1:]]
    assert labels == ["reward", "reward on test", "generated", "accelerator-hours", "bottleneck", "model"]


def test_the_config_leaves_out_whatever_may_hold_a_secret():
    url = f"https://me:{SECRET}@example.com/rows.jsonl?signature={SECRET}"
    spec = make_spec(
        data={"train": [{"path": url}, {"rows": [{"prompt": SECRET}], "agent": {"maxTurns": 2}}]},
        rewards=[{"type": "http", "args": {"url": url, "headers": {"Authorization": SECRET}}}],
        agent={"environment": {"class": "a:B", "args": {"key": SECRET}}, "maxTurns": 3},
        rollout={"engineArgs": {"hf_token": SECRET}},
        consumers={"podTemplate": {"spec": {"containers": [{"name": "main", "env": [{"value": SECRET}]}]}}},
        code={"files": {"a.py": SECRET}},
    )
    config = sinks.public_config(spec.model_dump(mode="json"))
    assert SECRET not in json.dumps(config)
    assert (config["data"]["train"][0]["path"], config["agent"]["maxTurns"]) == (
        "https://***@example.com/rows.jsonl?***",
        3,
    )


def test_events_on_an_object_store_go_into_files_of_bounded_size(tmp_path, monkeypatch):
    monkeypatch.setattr(sinks, "UPLOAD_SECONDS", -1)
    monkeypatch.setattr(sinks, "UPLOAD_BYTES", 300)
    store = Folder(f"memory://{tmp_path.name}")
    tracking = Tracking.model_validate({"tensorboard": {"path": store.url}})
    writer = sinks.TensorboardWriter(sinks.TrackedRun("id", "job", "unused", {}), tracking)
    writer.catch_up([{"step": 0, "loss": None}])
    for step in range(1, 20):
        writer.write([{"step": step, "loss": step}])
    writer.close()
    for name in store.names():
        Path(tmp_path, name).write_bytes(store.read(name))
    (_, first), *rest = tensorboard_curves(tmp_path)["loss"]
    assert len(store.names()) > 1 and math.isnan(first) and rest == [(step, step) for step in range(1, 20)]


@pytest.mark.parametrize(
    ("script", "words"),
    [("import time; time.sleep(600)", "did not finish"), ("raise SystemExit('broken')", "tracking.wandb: broken")],
    ids=["hangs", "dies"],
)
def test_a_sink_cannot_stop_training(tmp_path, monkeypatch, caplog, script, words):
    monkeypatch.setattr(sinks, "COMMAND", [sys.executable, "-c", script])
    monkeypatch.setattr(sinks, "CLOSE_SECONDS", 0 if words == "did not finish" else 300)
    run_job(tmp_path, tracking={"wandb": {"mode": "offline"}, "trace": {"maxSpans": 0}})
    assert read_log(tmp_path)[-1]["step"] == 6 and words in caplog.text
    assert not (tmp_path / "trace.json").exists()


def test_a_sink_that_hangs_does_not_hold_up_the_other(tmp_path, monkeypatch):
    hanging = "from rljob.stats import sinks; sinks.WRITERS['wandb'] = lambda *_: sinks.time.sleep(600)"
    monkeypatch.setattr(sinks, "COMMAND", [sys.executable, "-c", f"{hanging}; sinks._main(*sinks.sys.argv[1:])"])
    tracking = Tracking.model_validate({"tensorboard": {}, "wandb": {"mode": "offline"}})
    follower = sinks.Sinks(tracking, sinks.TrackedRun("id", "job", str(tmp_path), {}), [b'{"step": 1, "loss": 1}\n'])
    follower.send(b'{"step": 2, "loss": 2}\n')
    deadline = time.monotonic() + 120
    try:
        while not list(tmp_path.glob("tensorboard/*")) or not tensorboard_curves(tmp_path / "tensorboard"):
            assert time.monotonic() < deadline
            time.sleep(0.1)
    finally:
        follower.close(wait=False)
    assert tensorboard_curves(tmp_path / "tensorboard") == {"loss": [(1, 1), (2, 2)]}


def test_a_sink_that_failed_catches_up_when_it_works_again(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(sinks, "RETRY_SECONDS", (0, 0))
    ended, blocked = threading.Event(), tmp_path / "tensorboard"
    blocked.write_text("a file in the folder's place")
    tries = []

    def writer(run, tracking):
        if tries:
            blocked.unlink()
            ended.set()
        tries.append(run)
        return sinks.TensorboardWriter(run, tracking)

    monkeypatch.setitem(sinks.WRITERS, "tensorboard", writer)
    head = {
        "run": asdict(sinks.TrackedRun("id", "job", str(tmp_path), {})),
        "tracking": {"tensorboard": {}},
        "history": 1,
    }
    with tempfile.TemporaryFile("w") as spool:
        lines = (head, {"step": 1, "loss": 1}, {"step": 2, "loss": 2})
        print(*map(json.dumps, lines), '{"step": 3, "lo', sep="\n", end="", file=spool, flush=True)
        sinks.follow("tensorboard", spool.fileno(), ended)
    assert tensorboard_curves(blocked) == {"loss": [(1, 1), (2, 2)]}
    assert "Training goes on" in capfd.readouterr().out


def test_a_missing_package_is_told(monkeypatch):
    tracking = Tracking.model_validate({"wandb": {}})
    sinks.check_sinks(tracking)
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r"tracking.wandb needs a package. Install rljob's wandb extra"):
        sinks.check_sinks(tracking)
