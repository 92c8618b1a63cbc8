"""The driver as the operator starts it, on a Ray cluster of several nodes on loopback, writing to S3."""

import json
import re
import signal
import time
import urllib.request

import psutil
import pytest

from rljob.storage import Folder
from rljob_api.driver import MANAGED_ENV, OUTCOME_ENV, RECOVERY_ENV, Outcome, role_resource
from support.ray_nodes import ray_nodes
from support.runs import Command, assert_each_once, read_log, write_job


@pytest.fixture
def nodes(s3):
    with ray_nodes() as nodes:
        yield nodes


class Driver(Command):
    def __init__(self, folder, job, output, nodes):
        env = nodes.env | {MANAGED_ENV: "1", RECOVERY_ENV: "1", OUTCOME_ENV: str(folder / "outcome")}
        arguments = ["--output", output, "--address", nodes.address, "--metrics-port", 0]
        super().__init__(folder, "run", job, *arguments, env=env)

    def status(self, field):
        port = self.until(lambda: re.search(r"on port (\d+)", self.stderr))[1]
        return json.load(urllib.request.urlopen(f"http://127.0.0.1:{port}/status"))[field]

    def trains(self, steps):
        goal = self.status("step") + steps
        self.until(lambda: self.status("step") >= goal)

    def recovers(self, number):
        self.until(lambda: (self.status("recovery") or {}).get("number") == number)
        self.until(lambda: self.status("recovery")["finished"])
        self.trains(2)
        return self.status("recovery")


def processes_of(node):
    return psutil.Process(node.pid).children(recursive=True)


@pytest.mark.slow
def test_producers_come_and_go_and_sigterm_saves(tmp_path, tiny_model, s3, nodes):
    job = write_job(tmp_path, tiny_model, training={"steps": 100_000})
    with Driver(tmp_path, job, s3, nodes) as run:
        nodes.start({role_resource("consumer"): 1}, head=True)
        run.until(lambda: run.status("stage") == "Starting")
        first = nodes.start({role_resource("producer"): 1})
        run.trains(3)

        first.terminate()
        run.until(lambda: run.status("producers") == 0)
        time.sleep(1)
        nodes.start({role_resource("producer"): 1})
        run.trains(5)

        run.process.terminate()
        run.finish(75)

    assert "has left with its pod" in run.stderr and "died" not in run.stderr
    progress = Outcome.model_validate_json((tmp_path / "outcome").read_text()).progress
    assert progress.last_checkpoint == progress.step
    assert Folder(s3).has(f"checkpoints/step-{progress.step}/manifest.json")
    metrics = read_log(s3)
    assert [line["step"] for line in metrics] == list(range(1, progress.step + 1))
    assert {line["outcome"] for line in read_log(s3, "ledger.jsonl")} == {"trained"}


@pytest.mark.nightly
def test_trainers_are_replaced_in_place_and_a_new_driver_joins_the_same_cluster(tmp_path, tiny_model):
    sections = {"consumers": {"replicas": 2}, "checkpoint": {"everySteps": 20}}
    job = write_job(tmp_path, tiny_model, training={"steps": 100_000}, **sections)
    consumer = {role_resource("consumer"): 1}
    with ray_nodes() as nodes:
        with Driver(tmp_path, job, "run", nodes) as run:
            head = nodes.start({}, head=True)
            run.until(lambda: run.status("stage") == "Starting")
            drained, lost = nodes.start(consumer), nodes.start(consumer)
            nodes.start({role_resource("producer"): 1})
            run.trains(3)

            drained.terminate()
            kept = nodes.start(consumer)
            recovery = run.recovers(1)
            assert (recovery["cause"], recovery["role"]) == ("Drained", "consumer")
            assert recovery["fromStep"] == recovery["toStep"] >= 3 and drained.poll() is not None

            for process in (psutil.Process(lost.pid), *processes_of(lost)):
                process.kill()
            nodes.start(consumer)
            assert run.recovers(2)["cause"] == "Lost"

            [rank] = [each for each in processes_of(kept) if each.cmdline()[0].startswith("ray::ConsumerActor")]
            rank.send_signal(signal.SIGSTOP)
            assert run.recovers(3)["cause"] == "Hung"
            assert re.search(r"The stack of Consumer rank \d:\n.*most recent call first", run.stderr)
            assert "producer" not in run.stderr.partition("Step 1/")[2].replace("producers", "")

        with Driver(tmp_path, job, "run", nodes) as run:  # the first was killed
            run.until(lambda: run.status("stage") == "Training")
            run.trains(2)
            for node in (head, kept):  # as when a job is preempted
                node.terminate()
            run.finish(75)
        for node in (head, kept):
            node.wait(15)

    progress = Outcome.model_validate_json((tmp_path / "outcome").read_text()).progress
    assert progress.last_checkpoint == progress.step
    assert_each_once(tmp_path / "run", progress.step, 2)
