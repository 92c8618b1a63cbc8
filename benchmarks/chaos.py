"""Kills a random producer, consumer, reward process or the whole run, again and again, on real Ray.

Every run must finish, with each step and prompt once in its logs, and leave no process or shared memory behind.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.kills import VICTIMS, run_with_kills
from support.runs import read_log
from support.tiny import write_model

STEPS = 80
KILLS_PER_RUN = 13
SHAPES = [(1, 1, 1), (2, 1, 4), (1, 2, 2), (1, 1, 0)]  # producers, consumers, maxStaleness


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    dice, struck, folder = random.Random(arguments.seed), Counter[str](), Path(tempfile.mkdtemp(prefix="chaos-"))
    model = write_model(folder / "model")
    print(f"The runs and their output are in {folder}")
    for number in range(arguments.kills):
        if not (left := arguments.kills - struck.total()):
            break
        producers, consumers, staleness = SHAPES[number % len(SHAPES)]
        steps = sorted(dice.randrange(STEPS) for _ in range(min(KILLS_PER_RUN, left)))
        # One kill in four waits for no new step, so that it lands in the recovery from the one before.
        kills = [
            (dice.choice(VICTIMS), *((0, dice.uniform(0, 8)) if dice.random() < 0.25 else (step, dice.uniform(0, 0.2))))
            for step in steps
        ]
        began, shared_memory = time.monotonic(), set(os.listdir("/dev/shm"))
        roles = {"producers": {"replicas": producers}, "consumers": {"replicas": consumers}}
        home = folder / str(number)
        victims = run_with_kills(home, model, STEPS, kills, dice, rollout={"maxStaleness": staleness}, **roles)
        assert not (left_over := set(os.listdir("/dev/shm")) - shared_memory), left_over
        struck.update(victims)
        given_up = sum(line["outcome"] == "failed" for line in read_log(home / "run", "ledger.jsonl"))
        print(
            f"{producers} producers, {consumers} consumers, maxStaleness {staleness}: finished after {len(victims)} "
            f"kills in {time.monotonic() - began:.0f} s, with {given_up} prompts given up",
            flush=True,
        )
    print(f"{struck.total()} kills ({dict(struck)}): every run finished whole, and left nothing behind")


if __name__ == "__main__":
    main()
