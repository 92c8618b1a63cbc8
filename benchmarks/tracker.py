"""The share of a step that goes to stats: recording, merging, Prometheus, the diagnosis, the timeline and the logs.

The parts are timed by themselves, since their sum is far below the noise between two steps. All count as if they ran
one after the other in one process. It takes a GPU when there is one.
"""

import argparse
import logging
import pickle
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import torch
import torch.distributed as dist
from trainer import CONSUMERS, DEVICE, groups_of

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from rljob import stats
from rljob.consumer.trainer import Trainer
from rljob.core.episode import Group
from rljob.driver.buffer import LedgerState, TrainingStep
from rljob.driver.metrics import TRACE_SHARE, Logs, step_stats, step_values
from rljob.driver.run_folder import RunFolder
from rljob.driver.status import Monitor
from rljob.stats.summary import Stats
from rljob.stats.tracker import collect
from rljob_api.job import Spec
from support.episodes import consumer_batches
from support.tiny import make_spec

GROUPS, SAMPLES, PROMPT, ANSWER = 4, 8, 64, 32  # a step about as small as the quickstart's
USERS_STATS = 10  # in each call of a reward and of the loss


def seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def sent(recorded: Stats) -> Stats:
    return pickle.loads(pickle.dumps(recorded))


def in_producers(groups: list[Group]) -> None:
    for group in groups:
        whole = Stats()
        for _ in group.episodes:
            episode, call = Stats(), Stats()
            with episode.phase("generate"), episode.phase("score"), collect(call), stats.timer("reward"):
                for number in range(USERS_STATS):
                    stats.scalar(f"number{number}", number)
            episode.merge(sent(call))
            whole.merge(episode)
        group.stats = sent(whole)


def in_a_rank(microbatches: int) -> Stats:
    values, rank = torch.rand(GROUPS * SAMPLES * ANSWER // microbatches, device=DEVICE), Stats()
    for _ in range(microbatches):
        for number in range(8):  # as many as the trainer records
            rank.spread(f"own{number}", values)
        with collect(rank):
            stats.denominator("high", values > 0.5)
            for number in range(USERS_STATS):
                stats.tensor(f"tensor{number}", values, "high")
    return sent(rank)


def driver_seconds(spec: Spec, groups: list[Group], trained: Stats) -> float:
    monitor = Monitor("", "benchmark")
    logging.disable(logging.WARNING)  # made-up groups look unhealthy
    with tempfile.TemporaryDirectory() as folder, closing(Logs(RunFolder(folder))) as logs:
        logs.open()

        def record() -> None:
            step = step_stats(TrainingStep(1, 1, groups, [], [], LedgerState()), spec)
            step.merge(trained)
            step.total("time/step", 1)
            values = step_values(step)
            logs.timeline.merge(step.spans)
            logs.add_step(1, values, [])
            for _ in groups:
                monitor.try_ended(failed=False)
            monitor.step_done(1, 1, values, [])
            monitor.exporter.render()

        seconds(record, 250)  # the diagnosis now reads as many steps as it ever will
        return seconds(record, 50)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    spec = make_spec(parser.parse_args().model, consumers=CONSUMERS, training={"learningRate": 1e-6})
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    trainer, groups = Trainer(spec, DEVICE), groups_of(GROUPS, SAMPLES, PROMPT, ANSWER)
    (batch,), planned = consumer_batches(groups, spec)
    trained = sent(trainer.train(batch))
    step = seconds(lambda: trainer.train(batch).flatten(), 2)
    dist.destroy_process_group()

    microbatches = int(planned.flatten()["microbatches"])
    with collect(trained):
        for number in range(USERS_STATS):
            stats.tensor(f"tensor{number}", [1.0])
    parts = {
        "producers": seconds(lambda: in_producers(groups), 50),
        "a rank": seconds(lambda: in_a_rank(microbatches), 50),
        "the driver": driver_seconds(spec, groups, trained),
    }
    print(f"Training on {GROUPS * SAMPLES} episodes of {PROMPT} + {ANSWER} tokens takes {step:.2f} s")
    print("Stats take " + ", ".join(f"{1000 * each:.1f} ms in {place}" for place, each in parts.items()))
    print(f"That is {sum(parts.values()) / step:.2%} of it. Writing the timeline may add {TRACE_SHARE:.1%}.")


if __name__ == "__main__":
    main()
