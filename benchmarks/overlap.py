"""How much faster asynchronous training is when rewards are slow and uneven.

A real small model trains on 4 prompts x 8 samples a step. Each reward waits for a log-normal time, with sigma 1 and
a median of half a training step, which a first run with instant rewards measures.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.runs import Command, read_log, write_job
from support.tiny import write_model

TARGETS = {4: 2.5, 8: 3.5}
REWARD = """
import asyncio, random

async def score(completion, median):
    await asyncio.sleep(median * random.lognormvariate(0, 1))
    return random.random()
"""


def train(folder: Path, model: str, staleness: int, median: float, steps: int) -> list[dict]:
    """The steps of the steady state: without those that fill the pipeline and those that empty it."""
    job = write_job(
        folder,
        model,
        REWARD,
        rewards=[{"type": "python", "function": "scoring:score", "args": {"median": median}, "timeoutSeconds": 600}],
        rollout={"samplesPerPrompt": 8, "maxNewTokens": 16, "maxStaleness": staleness},
        training={"steps": steps + 2 * staleness + 2, "promptsPerStep": 4, "learningRate": 1e-6},
    )
    Command(folder, "run", job, "--output", "run").finish(seconds=3600)
    return read_log(folder / "run")[staleness + 2 :][:steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--steps", type=int, default=120, help="of each asynchronous run; the synchronous one has a third"
    )
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = write_model(folder / "model", hidden_size=512, intermediate_size=2048, head_dim=128)
        instant = train(folder / "instant", model, 1, 0, 20)
        step = statistics.median(line["time/train"] for line in instant)
        print(f"A training step takes {step:.2f} s, so the median reward takes {step / 2:.2f} s", flush=True)
        rates = {}
        for staleness in (0, *TARGETS):
            lines = train(folder / str(staleness), model, staleness, step / 2, steps if staleness else steps // 3)
            seconds = sum(line["time/step"] for line in lines)
            rates[staleness] = 60 * len(lines) / seconds
            idle = sum(line["time/consumer_idle"] for line in lines) / seconds
            longest = max(line["time/consumer_idle"] for line in lines)
            ratio = f", {rates[staleness] / rates[0]:.2f} times (target {TARGETS[staleness]})" if staleness else ""
            print(
                f"maxStaleness {staleness}: {rates[staleness]:.1f} steps a minute{ratio}; "
                f"consumers idle {idle:.0%}, for at most {longest:.1f} s",
                flush=True,
            )
    sys.exit(any(rates[staleness] / rates[0] < target for staleness, target in TARGETS.items()))


if __name__ == "__main__":
    main()
