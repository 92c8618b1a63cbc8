"""Kills parts of a real run, and checks what is left when it has finished."""

import contextlib
import time

import psutil

from support.runs import Command, assert_each_once, last_step, read_log, survivors, write_job

TITLES = {"producer": "ray::ProducerActor", "consumer": "ray::ConsumerActor", "reward": "rljob.processes.child"}
VICTIMS = (*TITLES, "run")


def run_with_kills(folder, model, steps, kills, dice, **sections):
    """Each kill is a victim, the step that it waits for, and seconds to wait after that. Returns those that struck."""
    training = {"steps": steps, "promptsPerStep": 2}
    checkpoint = {"everySteps": 3, "allowRestart": True}  # the whole run may be killed before the first
    job = write_job(folder, model, training=training, checkpoint=checkpoint, backoffLimit=99, **sections)
    run, struck = folder / "run", []

    def start():
        return Command(folder, "run", job, "--output", run)

    command = start()
    try:
        for victim, step, seconds in kills:
            if not _strike(command, run, victim, step, seconds, dice):
                break
            struck.append(victim)
            if victim == "run":
                assert not (left := survivors(folder)), left
                command = start()
        command.finish()
    finally:
        command.process.kill()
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
        if victim == "run":
            command.process.kill()
            return command.process.wait() < 0
        if candidates := command.descendants(TITLES[victim]):
            with contextlib.suppress(psutil.NoSuchProcess):
                dice.choice(candidates).kill()
                return True
        time.sleep(0.05)
    return False
