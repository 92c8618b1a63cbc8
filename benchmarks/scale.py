"""The driver's own time for a step, as a job grows to 512 producers, 64 ranks and 8,192 episodes of 8,000 tokens.

The driver is the real one. The workers are simulated and take no time, but groups and batches are pickled and copied as
on their way through Ray.
"""

import asyncio
import pickle
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from rljob.core.episode import SamplingParams, Task
from rljob.driver.loop import train
from rljob.driver.run_folder import RunFolder
from rljob.driver.status import Monitor
from support import simulated_workers
from support.tiny import make_spec

TARGET_SECONDS, TARGET_GROWTH = 2, 1.25
SAMPLES, TOKENS, STEPS = 16, 8000, 7


class Producer(simulated_workers.Producer):
    async def result(self, key):
        await asyncio.sleep(0)
        group = pickle.loads(self.cluster.sent(self.version))
        group.prompt = self.tasks[key].prompt
        return group


class Consumers(simulated_workers.Consumers):
    async def train(self, batches):
        for own in batches:
            buffers = []
            pickle.dumps(own, protocol=5, buffer_callback=buffers.append)
            b"".join(buffer.raw() for buffer in buffers)
        return await super().train(batches)


def seconds_a_step(producers: int) -> float:
    """With a prompt a step for each producer, and a rank for every eight."""
    clock, groups = [], {}

    def sent(version: int) -> bytes:
        if version not in groups:
            task = Task(simulated_workers.prompt_at(0), SAMPLES, SamplingParams(8, 1), 0)
            groups[version] = pickle.dumps(simulated_workers.group_of(task, np.full(TOKENS, version)), protocol=5)
        return groups[version]

    async def on_step(step, consumers) -> None:
        clock.append(time.process_time())

    spec = make_spec(
        rollout={"samplesPerPrompt": SAMPLES, "maxNewTokens": TOKENS},
        training={"steps": STEPS, "promptsPerStep": producers},
        consumers={"replicas": producers // 64, "gpus": 8},
    )
    cluster = simulated_workers.Cluster(producers, sent=sent, on_step=on_step, kinds=(Producer, Consumers))
    with tempfile.TemporaryDirectory() as folder:
        plan = simulated_workers.plan_of(spec, rows=10**6)
        asyncio.run(train(plan, RunFolder(folder), cluster, Monitor("", "scale"), asyncio.Event(), 0))
    return statistics.median(after - before for before, after in pairwise(clock[1:-1]))


def main() -> None:
    seconds = {}
    for producers in (64, 128, 256, 512):
        seconds[producers] = seconds_a_step(producers)
        sizes = f"{producers} producers, {producers // 8} ranks, {producers * SAMPLES} episodes"
        print(f"{sizes}: {seconds[producers]:.2f} CPU seconds a step", flush=True)
    growth = seconds[512] / seconds[64] / 8
    print(f"Time for each episode grows {growth:.2f} times (target {TARGET_GROWTH}). Target: {TARGET_SECONDS} s a step")
    sys.exit(seconds[512] > TARGET_SECONDS or growth > TARGET_GROWTH)


if __name__ == "__main__":
    main()
