"""The trainer alone: the tuned path's speed against plain rows, its memory as episodes grow, and packing's cost.

It takes a GPU when there is one, and exits with 1 if memory grows faster than the tokens.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from rljob.consumer.trainer import Trainer
from rljob.core.episode import Group, Prompt
from support.episodes import consumer_batches, episode_of
from support.tiny import make_spec, write_model

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
CONSUMERS = {"gpus": int(DEVICE.type == "cuda")}


def groups_of(count: int, samples: int, prompt: int, answer: int) -> list[Group]:
    random = np.random.default_rng(0)
    tokens = random.integers(256, size=max(prompt, answer), dtype=np.int32)
    arrays = tokens[:answer], np.full(answer, -9, np.float32), np.zeros(answer, np.int32)
    episodes = [[episode_of(*arrays, reward=random.random()) for _ in range(samples)] for _ in range(count)]
    return [Group(Prompt("train", row, [], None, {}), tokens[:prompt], each) for row, each in enumerate(episodes)]


def step_seconds(trainer: Trainer, groups: list[Group]) -> float:
    (batch,), _ = consumer_batches(groups, trainer.spec)
    start = time.perf_counter()
    trainer.train(batch)  # reading the stats waits for the device
    return time.perf_counter() - start


def speed(model: str) -> None:
    trainer = Trainer(make_spec(model, consumers=CONSUMERS, training={"learningRate": 1e-6}), DEVICE)
    assert trainer.packed, trainer.notices
    step_seconds(trainer, groups_of(1, 2, 8, 8))
    for prompt, answer in ((96, 64), (512, 32), (32, 256)):
        seconds = {}
        for trainer.packed in (True, False):
            seconds[trainer.packed] = step_seconds(trainer, groups_of(1, 8, prompt, answer))
        print(
            f"8 episodes of {prompt} + {answer} tokens: {seconds[True]:.1f} s, "
            f"{seconds[False] / seconds[True]:.1f} times as fast as plain rows",
            flush=True,
        )


def peak_bytes(trainer: Trainer, groups: list[Group]) -> int:
    """The most that a step's tensors take at once, on top of what is there before it."""
    if DEVICE.type == "cuda":
        before, ((batch,), _) = torch.cuda.memory_allocated(), consumer_batches(groups, trainer.spec)
        return int(trainer.train(batch).flatten()["memory/consumer_peak_bytes"]) - before
    with torch.profiler.profile(profile_memory=True) as profile:
        step_seconds(trainer, groups)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return int(np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max())


def growth(prompt: int, answer: int, window: int | None = None, plain: bool = False) -> float:
    """By how much a step's peak grows when one episode's prompt and answer are both ten times as long.

    The model has two layers and 258 tokens, so that neither gradients nor logits hide anything quadratic. It is wide
    enough that a CPU multiplies with the same kernels at both lengths, as it does for a real model.
    """
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(folder, "mistral", hidden_size=576, sliding_window=window, max_position_embeddings=16384)
        trainer = Trainer(make_spec(model, consumers=CONSUMERS, algorithm={"advantage": {"type": "reinforce"}}), DEVICE)
        assert trainer.packed, trainer.notices
        trainer.packed = not plain
        step_seconds(trainer, groups_of(1, 1, 8, 8))  # libraries keep what they allocate on first use
        # An episode's last token is never read, so it comes on top.
        short, long = (peak_bytes(trainer, groups_of(1, 1, times * prompt, times * answer + 1)) for times in (1, 10))
    print(
        f"{prompt} + {answer} tokens, window {window}, {'plain row' if plain else 'tuned path'}: "
        f"{short / 2**20:.1f} MiB, and {long / short:.3f} times that at ten times the length",
        flush=True,
    )
    return long / short


def memory() -> bool:
    """The three ways in which attention is computed. A plain row's dense mask shows that a square would be seen."""
    worst = max(growth(100, 900), growth(900, 100), growth(100, 900, window=256))
    dense = growth(100, 900, window=256, plain=True)
    return worst <= 10 < dense


def packing() -> None:
    groups, spec = groups_of(512, 16, 500, 8000), make_spec(consumers={"replicas": 8, "gpus": 8})
    start = time.perf_counter()
    consumer_batches(groups, spec)
    print(f"Sharing out 8,192 episodes of 8,000 tokens among 64 ranks takes {time.perf_counter() - start:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--memory", action="store_true", help="measure only that")
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    is_linear = memory()
    if not options.memory:
        packing()
        speed(options.model)
    dist.destroy_process_group()
    sys.exit(0 if is_linear else 1)


if __name__ == "__main__":
    main()
