"""Kills a random consumer, producer, reward process or the whole run, again and again, on real Ray.

Every run must finish with each step and prompt once in its logs, restart no producer that was not itself killed, and
leave no process or shared memory behind. First it times a cold start, and recoveries from a killed consumer.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.kills import TITLES, Kill, run_with_kills
from support.runs import Command, last_step, read_log, write_job
from support.tiny import write_model

STEPS = 80
KILLS_PER_RUN = 20
ODDS = {"consumer": 12, "producer": 3, "reward": 4, "run": 1}
SHAPES = [  # producers, consumers, maxStaleness, colocated
    (1, 1, 1, False),
    (1, 2, 2, False),
    (1, 1, 0, True),
    (2, 1, 4, False),
    (1, 1, 0, False),
]
TIMED_RECOVERIES = 3
TARGET = 0.5  # of a cold start


def time_recoveries(folder: Path, model: str) -> float:
    """Prints the times to the first step, and from a kill to the first step that is new. Returns their ratio."""
    training = {"steps": 1_000_000, "promptsPerStep": 2}
    job = write_job(folder, model, training=training, checkpoint={"everySteps": 3}, backoffLimit=99)
    run = folder / "run"

    def kill_and_time() -> float:
        [consumer] = command.descendants(TITLES["consumer"])
        recoveries = command.stderr.count("Recovered at step")
        began = time.monotonic()
        consumer.kill()
        step = last_step(run)
        command.until(lambda: command.stderr.count("Recovered at step") > recoveries and last_step(run) > step)
        return time.monotonic() - began

    began = time.monotonic()
    with Command(folder, "run", job, "--output", run) as command:
        command.until(lambda: last_step(run))
        cold = time.monotonic() - began
        producers = command.descendants(TITLES["producer"])
        times = []
        for _ in range(TIMED_RECOVERIES):
            time.sleep(cold)  # which is longer than a spare needs
            times.append(kill_and_time())
        hurried = kill_and_time()
        assert command.descendants(TITLES["producer"]) == producers
        command.process.terminate()
        command.finish(75)
    ratio = statistics.median(times) / cold
    print(f"Cold start: {cold:.1f} s to the first step")
    print(f"Recovery: {', '.join(f'{each:.1f}' for each in times)} s to a new step. The median is {ratio:.2f} of that")
    print(f"Straight after another, with no spare ready: {hurried:.1f} s, or {hurried / cold:.2f}", flush=True)
    return ratio


def plan_kills(count: int, dice: random.Random) -> list[tuple[str, int, float]]:
    """After a consumer, one kill in three waits for no step, so that it lands in the recovery."""
    kills: list[tuple[str, int, float]] = []
    for step in sorted(dice.randrange(STEPS - 5) for _ in range(count)):
        [victim] = dice.choices(list(ODDS), list(ODDS.values()))
        is_hurried = kills and kills[-1][0] == "consumer" and dice.random() < 1 / 3
        kills.append((victim, 0, dice.uniform(0.3, 3)) if is_hurried else (victim, step, dice.uniform(0, 0.2)))
    return kills


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--kills-per-run", type=int, default=KILLS_PER_RUN)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-timing", action="store_true")
    arguments = parser.parse_args()
    dice = random.Random(arguments.seed)
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    model = write_model(folder / "model")
    print(f"The runs and their output are in {folder}")
    ratio = 0 if arguments.no_timing else time_recoveries(folder / "timed", model)

    struck: list[Kill] = []
    for number in range(arguments.kills):
        if not (left := arguments.kills - len(struck)):
            break
        producers, consumers, staleness, colocate = SHAPES[(arguments.seed + number) % len(SHAPES)]
        kills = plan_kills(min(arguments.kills_per_run, left), dice)
        began = time.monotonic()
        shared_memory = set(os.listdir("/dev/shm"))
        sections = {
            "producers": {"colocate": True} if colocate else {"replicas": producers},
            "consumers": {"replicas": consumers},
            "rollout": {"maxStaleness": staleness},
        }
        home = folder / str(number)
        victims = run_with_kills(home, model, STEPS, kills, dice, **sections)
        assert not (left_over := set(os.listdir("/dev/shm")) - shared_memory), left_over
        struck += victims
        given_up = sum(line["outcome"] == "failed" for line in read_log(home / "run", "ledger.jsonl"))
        print(
            f"{producers} {'colocated ' * colocate}producers, {consumers} consumers, maxStaleness {staleness}: "
            f"finished after {len(victims)} kills in {time.monotonic() - began:.0f} s, {given_up} prompts given up",
            flush=True,
        )
    if struck:
        print(
            f"{len(struck)} kills ({dict(Counter(kill.victim for kill in struck))}), "
            f"{sum(kill.in_recovery for kill in struck)} of them during a recovery: every run finished whole, "
            "restarted no other producer, and left nothing behind"
        )
    if ratio > TARGET:
        sys.exit(f"A recovery takes {ratio:.2f} of a cold start, and should take at most {TARGET}.")


if __name__ == "__main__":
    main()
