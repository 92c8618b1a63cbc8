"""The driver as the operator starts it, on a Ray cluster of several nodes on loopback, writing to S3."""

import json
import re
import time
import urllib.request

import pytest

from rljob.storage import Folder
from rljob_api.driver import MANAGED_ENV, OUTCOME_ENV, Outcome, role_resource
from support.ray_nodes import ray_nodes
from support.runs import Command, read_log, write_job


@pytest.fixture
def nodes(s3):
    with ray_nodes() as nodes:
        yield nodes


@pytest.mark.slow
def test_producers_come_and_go_and_sigterm_saves(tmp_path, tiny_model, s3, nodes):
    job = write_job(tmp_path, tiny_model, training={"steps": 100_000})
    env = nodes.env | {MANAGED_ENV: "1", OUTCOME_ENV: str(tmp_path / "outcome")}
    with Command(tmp_path, "run", job, "--output", s3, "--address", nodes.address, "--metrics-port", 0, env=env) as run:
        port = run.until(lambda: re.search(r"on port (\d+)", run.stderr))[1]

        def status(field):
            return json.load(urllib.request.urlopen(f"http://127.0.0.1:{port}/status"))[field]

        nodes.start({role_resource("consumer"): 1}, head=True)
        run.until(lambda: status("stage") == "Starting")
        first = nodes.start({role_resource("producer"): 1})
        run.until(lambda: status("step") >= 3)

        first.terminate()
        run.until(lambda: status("producers") == 0)
        time.sleep(1)
        stalled_at = status("step")
        nodes.start({role_resource("producer"): 1})
        run.until(lambda: status("step") >= stalled_at + 5)

        run.process.terminate()
        run.finish(75)

    progress = Outcome.model_validate_json((tmp_path / "outcome").read_text()).progress
    assert progress.last_checkpoint == progress.step
    assert Folder(s3).has(f"checkpoints/step-{progress.step}/manifest.json")
    metrics = read_log(s3)
    assert [line["step"] for line in metrics] == list(range(1, progress.step + 1))
    assert {line["outcome"] for line in read_log(s3, "ledger.jsonl")} == {"trained"}
