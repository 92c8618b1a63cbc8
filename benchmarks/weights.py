"""Measures what a weight update weighs in real bfloat16 training, and checks that it arrives bit for bit.

python benchmarks/weights.py [--steps 50] [--learning-rate 1e-5]

Exits with 1 if an update takes 10% or more of a snapshot's bytes, or if any weight differs.
"""

import argparse
import asyncio
import copy
import json
import os
import random
import sys
import time
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from transformers import AutoTokenizer

from rljob.consumer.trainer import Trainer
from rljob.core.episode import Group, Prompt, SamplingParams
from rljob.models.resolve import model_folder
from rljob.producer.engines.base import Engine, Request
from rljob.producer.engines.transformers.engine import TransformersEngine
from rljob.weights.sender import WeightSender
from rljob_api.job import Spec
from support.episodes import episode_of, train_here

TARGET = 0.1


async def sample_group(engine: Engine, tokenizer: Any, draws: random.Random) -> Group:
    """Rewards are random, so that every group has a gradient."""
    messages = [{"role": "user", "content": f"What is {draws.randint(1, 99)} + {draws.randint(1, 99)}?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    requests = [Request(prompt, SamplingParams(12, 1.0), draws.getrandbits(32)) for _ in range(4)]
    episodes = []
    for turn in await asyncio.gather(*map(engine.generate, requests)):
        episodes.append(episode_of(turn.tokens, turn.logprobs, turn.versions, reward=draws.random()))
    return Group(Prompt("train", 0, messages, None, {}), np.array(prompt, np.int32), episodes)


def holds(engine: TransformersEngine, trainer: Trainer) -> bool:
    held = engine.model.state_dict()
    return all(torch.equal(held[shard.name], shard.values.to(shard.dtype)) for shard in trainer.weights())


async def measure(spec: Spec, device: torch.device, steps: int) -> dict[str, Any]:
    trainer, publisher = Trainer(spec, device), WeightSender(copy.deepcopy, max_deltas=steps)
    engine = await TransformersEngine.start(spec, device)
    tokenizer, draws = AutoTokenizer.from_pretrained(model_folder(spec.model)), random.Random(0)
    chain, sizes, seconds = [], [], []
    for version in range(1, steps + 2):  # the first is a snapshot
        await train_here(trainer, [await sample_group(engine, tokenizer, draws)], version, steps + 1)
        started = time.perf_counter()
        published = publisher.capture(version, trainer.weights())
        captured = time.perf_counter()
        part = published.result()
        stored = time.perf_counter()
        await engine.update(version, part.handles)
        seconds.append(np.diff([started, captured, stored, time.perf_counter()]))
        sizes.append(part.size)
        chain += part.handles
    joiner = await TransformersEngine.start(spec, device)
    await joiner.update(steps + 1, chain)
    shares = np.array(sizes[1:]) / sizes[0]
    return {
        "snapshot_bytes": sizes[0],
        "updates": steps,
        "share_of_snapshot": {"mean": shares.mean().round(4), "max": shares.max().round(4)},
        "median_seconds": dict(zip(("capture", "publish", "apply"), np.median(seconds[1:], 0).round(3), strict=True)),
        "bit_identical": holds(engine, trainer) and holds(joiner, trainer),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--learning-rate", type=float, default=1e-6)
    options = parser.parse_args()
    spec = Spec.model_validate(
        {
            "model": {"name": options.model, "dtype": "bfloat16"},
            "data": {"train": [{"rows": [{"prompt": "unused", "answer": ""}]}]},
            "rewards": [{"type": "exact"}],
            "training": {"steps": options.steps + 1, "learningRate": options.learning_rate},
        }
    )
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(dist.get_default_backend_for_device(device), store=dist.HashStore(), rank=0, world_size=1)
    result = asyncio.run(measure(spec, device, options.steps))
    dist.destroy_process_group()
    print(json.dumps(result))
    sys.exit(0 if result["bit_identical"] and result["share_of_snapshot"]["max"] < TARGET else 1)


if __name__ == "__main__":
    main()
