"""Kills parts of a real run, and checks what is left when it has finished."""

import contextlib
import re
import time
from typing import NamedTuple

import psutil

from support.runs import Command, assert_each_once, last_step, read_log, survivors, write_job

TITLES = {"producer": "ray::ProducerActor", "consumer": "ray::ConsumerActor", "reward": "rljob.processes.child"}
VICTIMS = (*TITLES, "run")


class Kill(NamedTuple):
    victim: str
    in_recovery: bool


def is_recovering(command):
    return command.stderr.rfind("Replacing the trainers") > command.stderr.rfind("Recovered at step")


def assert_only_killed_producers_restarted(command, kills):
    lost = re.findall(r"Lost producer.*|A producer did not start.*|.*Starting a new attempt.*", command.stderr)
    assert len(lost) <= sum(kill.victim == "producer" for kill in kills), lost


def run_with_kills(folder, model, steps, kills, dice, **sections):
    """Each kill is a victim, the step that it waits for, and seconds to wait after that. Returns those that struck."""
    training = {"steps": steps, "promptsPerStep": 2}
    checkpoint = {"everySteps": 3, "allowRestart": True}  # the whole run may be killed before the first
    job = write_job(folder, model, training=training, checkpoint=checkpoint, backoffLimit=99, **sections)
    run, struck = folder / "run", []

    def start():
        return Command(folder, "run", job, "--output", run)

    command = start()
    earlier = 0  # the kills before this command
    try:
        for victim, step, seconds in kills:
            if not (kill := _strike(command, run, victim, step, seconds, dice)):
                break
            struck.append(kill)
            if victim == "run":
                assert_only_killed_producers_restarted(command, struck[earlier:])
                earlier = len(struck)
                assert not (left := survivors(folder)), left
                command = start()
        command.finish()
    finally:
        command.process.kill()
    assert_only_killed_producers_restarted(command, struck[earlier:])
    assert_each_once(run, steps, 2)
    bound = sections.get("rollout", {}).get("maxStaleness", 1)
    assert max(line.get("staleness/max", 0) for line in read_log(run)) <= bound
    assert (run / "model/config.json").is_file()
    assert not (left := survivors(folder)), left
    return struck


def _strike(command, run, victim, step, seconds, dice):
    while last_step(run) < step and command.process.poll() is None:
        time.sleep(0.05)
    time.sleep(seconds)
    while command.process.poll() is None:
        kill = Kill(victim, is_recovering(command))
        if victim == "run":
            command.process.kill()
            return kill if command.process.wait() < 0 else None
        if candidates := command.descendants(TITLES[victim]):
            with contextlib.suppress(psutil.NoSuchProcess):
                dice.choice(candidates).kill()
                return kill
        time.sleep(0.05)
    return None
