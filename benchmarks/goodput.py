"""Simulates the share of a 1,024-GPU job's held time that goes into steps that are kept, on nodes that fail.

Before is rljob 0.1.0: a checkpoint every 900 s, and a whole restart after a lost trainer. After is today's interval
rule, and recovery in place. The two times that are given as flags are measured, with a two-layer model. All that a
large model and real nodes add is assumed, and the second table shows what each assumption is worth.
"""

import argparse
import math
import random
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from rljob.driver.checkpoint_interval import MEASURED_SAVES, interval_seconds

TARGET = 0.98
NODES = 128  # of 8 GPUs
FORMER_INTERVAL = 900
FIXED_INTERVALS = (30, 60, 120, 180, 240, 300, 420, 600, 900)
USES = ("kept", "lost steps", "saving", "recovering", "lost producers")

Rule = Callable[[Sequence[float]], float]  # the interval, from the pauses so far


def assumed(default: float, meaning: str, *others: float) -> Any:
    return field(default=default, metadata={"meaning": meaning, "others": others})


@dataclass(frozen=True)
class World:
    """What is assumed. It is the same before and after. Times are in seconds."""

    between_failures: float = assumed(10800, "The mean time between failures", 3600, 43200)
    producer_share: float = assumed(0, "The share of failures that strike producers, on half of the nodes", 0.5)
    step: float = assumed(60, "A step, which varies by a fifth either way", 15, 300)
    pause: float = assumed(1, "A save's pause of training", 0.2, 3, 10)
    write: float = assumed(60, "Writing a checkpoint, in the background", 10, 300)
    notice: float = assumed(30, "Noticing a failure", 1, 600)
    node: float = assumed(0, "Waiting for a node. With 0, the pool has a spare", 120, 600)
    load: float = assumed(60, "Loading a large model and checkpoint", 10, 300)
    refill: float = assumed(60, "Generating the first step's groups again", 0, 300)


def simulate(world: World, rule: Rule, restart: float, failures: int, seed: int) -> dict[str, float]:
    """The share of the held time for each of `USES`. Equal seeds meet equal failures."""
    fate = random.Random(seed)
    pace = random.Random(seed + 1)
    spent: Counter[str] = Counter()
    pauses: list[float] = []
    downtime = world.notice + world.node + restart + world.load + world.refill
    healthy = 0.0  # the time since the last lost trainer
    for _ in range(failures):
        healthy += fate.expovariate(1 / world.between_failures)
        if fate.random() < world.producer_share:
            # Training goes on, slower by one node's part of the generation, until that node is back.
            spent["lost producers"] += downtime / (NODES / 2)
            continue
        spent["recovering"] += min(downtime, healthy)  # the next failure may cut it short
        if healthy > downtime:
            spent.update(train(world, rule, pauses, healthy - downtime, pace))
        healthy = 0
    spent["kept"] -= spent["lost producers"]
    return {use: spent[use] / spent.total() for use in USES}


def train(world: World, rule: Rule, pauses: list[float], seconds: float, pace: random.Random) -> dict[str, float]:
    """How the time from a recovery to the next failure is spent. Each save is added to `pauses`."""
    now = 0.0
    trained = 0.0
    kept = 0.0
    saving = 0.0
    last_save = 0.0
    written = 0.0
    while (now := now + (step := world.step * pace.uniform(0.8, 1.2))) < seconds:
        trained += step
        if now >= max(last_save + rule(pauses), written):
            last_save = now
            saving += min(world.pause, seconds - now)
            now += world.pause
            written = now + world.write
            if written < seconds:
                kept = trained
                pauses[:] = [*pauses, world.pause][-MEASURED_SAVES:]
    return {"kept": kept, "saving": saving, "lost steps": seconds - kept - saving}


def fixed(seconds: float) -> Rule:
    return lambda pauses: seconds


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    measured = "Measured: the seconds from a lost consumer to the next step"
    parser.add_argument("--restart", type=float, required=True, help=f"{measured}, with a whole new attempt")
    parser.add_argument("--recovery", type=float, required=True, help=f"{measured}, with recovery in place")
    for each in fields(World):
        meaning = f"Assumed: {each.metadata['meaning']} ({each.default:g})"
        parser.add_argument(f"--{each.name.replace('_', '-')}", type=float, default=each.default, help=meaning)
    parser.add_argument("--failures", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for name, value in vars(arguments).items():
        is_positive = name in ("step", "between_failures", "failures")
        if not math.isfinite(value) or value < 0 or (is_positive and not value):
            parser.error(
                f"--{name.replace('_', '-')} is {value:g}. Give a number {'over' if is_positive else 'from'} 0."
            )
    if arguments.producer_share > 0.9:
        parser.error(f"--producer-share is {arguments.producer_share:g}. Give at most 0.9.")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    world = World(**{each.name: getattr(arguments, each.name) for each in fields(World)})

    def shares(world: World, rule: Rule, restart: float) -> dict[str, float]:
        return simulate(world, rule, restart, arguments.failures, arguments.seed)

    def compared(world: World) -> list[dict[str, float]]:
        return [
            shares(world, fixed(FORMER_INTERVAL), arguments.restart),
            shares(world, interval_seconds, arguments.recovery),
        ]

    before, after = compared(world)
    print("| Held time | Before | After |\n|---|---|---|")
    for use in USES:
        if before[use] or after[use]:
            print(f"| {use.capitalize()} | {before[use]:.1%} | {after[use]:.1%} |")

    print("\n| Assumed | Value | Kept before | Kept after |\n|---|---|---|---|")
    for each in fields(World):
        values = sorted({getattr(world, each.name), *each.metadata["others"]})
        results = [compared(replace(world, **{each.name: value})) for value in values]
        columns = [" / ".join(f"{value:g}" for value in values)]
        columns += [" / ".join(f"{pair[side]['kept']:.1%}" for pair in results) for side in range(2)]
        print(f"| {each.metadata['meaning']} | {' | '.join(columns)} |")

    print("\nWhat bounds it, with no time to notice, wait, load, refill or write:")
    print("\n| Pause | With the measured recovery | With none | With none, and the best fixed interval |")
    print("|---|---|---|---|")
    for pause in sorted({0.2, world.pause, 3, 10}):
        ideal = replace(world, pause=pause, notice=0, node=0, load=0, refill=0, write=0)
        measured, instant = (shares(ideal, interval_seconds, each)["kept"] for each in (arguments.recovery, 0))
        best, interval = max((shares(ideal, fixed(each), 0)["kept"], each) for each in FIXED_INTERVALS)
        print(f"| {pause:g} s | {measured:.1%} | {instant:.1%} | {best:.1%}, at {interval} s |")
    if after["kept"] < TARGET:
        sys.exit(f"\nMissed: {after['kept']:.1%} of the held time is in kept steps, and the target is {TARGET:.0%}.")
    print(f"\nMet: {after['kept']:.1%} of the held time is in kept steps.")


if __name__ == "__main__":
    main()
