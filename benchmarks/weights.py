"""Measures a weight update: the time that it leaves to the hosts, and its size in real bfloat16 training.

python benchmarks/weights.py [--only time] [--shape Qwen2.5-1.5B] [--changed 0.02]
python benchmarks/weights.py --only size [--steps 50] [--learning-rate 1e-5]

Exits with 1 if packing, carrying and checking a delta takes 10% or more of the time of a whole update on the host, if
a delta takes 10% or more of a snapshot's bytes, or if any weight differs.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from shapes import SHAPES, config_of
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from rljob.consumer.trainer import Trainer
from rljob.core.episode import Group, Prompt, SamplingParams
from rljob.models.offload import host_buffers, wait_for
from rljob.models.resolve import model_folder
from rljob.producer.engines.base import Engine, Request
from rljob.producer.engines.transformers.engine import TransformersEngine
from rljob.weights.checksum import checksum
from rljob.weights.format import MAX_CHUNK_BYTES, MAX_GAP, TensorSlice, pack
from rljob.weights.placement import Placement
from rljob.weights.receiver import Receiver
from rljob.weights.sender import WeightSender
from rljob.weights.staging import Mailbox, StagingBuffer, open_letter
from rljob.weights.tensors import bits_of
from rljob_api.job import Spec
from support.episodes import episode_of, train_here
from support.weight_versions import put_copy, whole_shards

TARGET = 0.1
RANKS = 4  # the model's tensors are timed a quarter at a time, so that all copies of them fit in 10 GB
ROUNDS = 3
LEFT_FOR_HOSTS = "host: pack, carry and check"
AFTERWARDS = "host: write the engine's copy, while it generates"


class Clock:
    """The seconds of named stages. Each begins where the one before it ended."""

    def __init__(self, device: torch.device) -> None:
        self.seconds: Counter[str] = Counter()
        self._device = device
        self._last = time.perf_counter()

    def lap(self, stage: str | None = None) -> None:
        wait_for(self._device)
        now = time.perf_counter()
        if stage:
            self.seconds[stage] += now - self._last
        self._last = now


class PlainUpdate:
    """A whole update on the host: copies every weight there, compares in NumPy, and reloads the engine whole."""

    def __init__(self, masters: dict[str, Tensor], device: torch.device) -> None:
        self._masters = masters
        self.engine = {name: each.bfloat16() for name, each in masters.items()}
        self._old, self._new, self._mirror = (self._host_copy(device) for _ in range(3))

    def run(self, clock: Clock) -> None:
        for name, tensor in self._masters.items():
            self._new[name].copy_(tensor, non_blocking=True)
        clock.lap("plain: copy to the host")
        slices = self._deltas()
        self._old, self._new = self._new, self._old
        clock.lap("plain: find the delta")
        slices = [each for chunk in pack(0, slices, MAX_CHUNK_BYTES) for each in put_copy(chunk).slices]
        assert all(each.compute_digest() == each.digest for each in slices)
        clock.lap("plain: pack, carry and check")
        for each in slices:
            _flat_bits(self._mirror[each.name])[each.positions()] = each.values
        clock.lap("plain: write the engine's host copy")
        for name, tensor in self._mirror.items():
            self.engine[name].copy_(tensor)
        clock.lap("plain: reload")

    def _host_copy(self, device: torch.device) -> dict[str, Tensor]:
        buffers = host_buffers(list(self.engine.values()), device)
        return {name: buffer.copy_(each) for buffer, (name, each) in zip(buffers, self.engine.items(), strict=True)}

    def _deltas(self) -> list[TensorSlice]:
        pairs = {name: (_flat_bits(self._old[name]), _flat_bits(new)) for name, new in self._new.items()}
        count = sum(np.count_nonzero(old != new) for old, new in pairs.values())
        assert 2 * count < sum(len(new) for _, new in pairs.values()), "a snapshot would be smaller"
        slices = []
        for name, (old, new) in pairs.items():
            changed = old != new
            changed[::MAX_GAP] = True
            positions = np.flatnonzero(changed)
            gaps = np.diff(positions, prepend=0).astype(np.uint16)
            shape = tuple(self._new[name].shape)
            slices.append(TensorSlice(name, shape, "bfloat16", (0,) * len(shape), shape, new[positions], gaps))
        return slices


class ProductUpdate:
    """The real sender, receiver and patches, with the mailbox and host copy of the vLLM engine."""

    def __init__(self, masters: dict[str, Tensor], device: torch.device) -> None:
        self.engine = {name: each.bfloat16() for name, each in masters.items()}
        self.size = 0  # of the last version, in bytes
        self._shards = [shard._replace(dtype=torch.bfloat16) for shard in whole_shards(masters)]
        self._sender = WeightSender(put_copy)
        self._receiver = Receiver({shard.name: shard.shape for shard in self._shards}, masters)
        self._mailbox = Mailbox()
        self._staging = StagingBuffer()
        self._version = 0
        self._staging.write(self._receiver.receive(0, self._sender.capture(0, self._shards).result().handles))

    def run(self, clock: Clock) -> None:
        self._version += 1
        sending = self._sender.capture(self._version, self._shards)
        clock.lap("device: find the delta")
        shard = sending.result()
        slices = self._receiver.receive(self._version, shard.handles)
        letter = self._mailbox.post(slices)
        clock.lap(LEFT_FOR_HOSTS)
        for each in open_letter(letter):
            Placement((0,) * len(each.shape), self.engine[each.name]).write(each)
        found = torch.stack([checksum(tensor) for tensor in self.engine.values()]).tolist()
        assert found == [self._receiver.checksums[name] for name in self.engine]
        clock.lap("device: patch and prove")
        self._staging.write(slices)
        clock.lap(AFTERWARDS)
        self.size = shard.size


def _flat_bits(tensor: Tensor) -> np.ndarray:
    return bits_of(tensor).view(-1).numpy()


def change(masters: Iterable[Tensor], share: float, step: int) -> None:
    """Moves that share of the elements, at random places, to another value in bfloat16."""
    generator = np.random.default_rng(step)
    for tensor in masters:
        places = np.cumsum(generator.geometric(share, int(tensor.numel() * share * 1.1) + 1)) - 1
        tensor.view(-1)[torch.from_numpy(places[places < tensor.numel()]).to(tensor.device)] *= -1


def measure_time(shape: str, share: float, device: torch.device) -> dict[str, Any]:
    with torch.device("meta"):
        parameters = dict(AutoModelForCausalLM.from_config(config_of(shape)).named_parameters())
    ranks: list[dict[str, Tensor]] = [{} for _ in range(RANKS)]
    for name, tensor in sorted(parameters.items(), key=lambda item: -item[1].numel()):
        min(ranks, key=lambda rank: sum(each.numel() for each in rank.values()))[name] = tensor
    clocks = [Clock(device) for _ in range(1 + ROUNDS)]  # the first round warms up
    size = 0
    is_identical = True
    for own in ranks:
        masters = {name: torch.empty_like(each, device=device).uniform_(1, 2) for name, each in own.items()}
        plain = PlainUpdate(masters, device)
        product = ProductUpdate(masters, device)
        for step, clock in enumerate(clocks):
            change(masters.values(), share, step)
            clock.lap()
            plain.run(clock)
            product.run(clock)
        size += product.size
        for name, tensor in masters.items():
            is_identical &= all(torch.equal(update.engine[name], tensor.bfloat16()) for update in (plain, product))
        del masters, plain, product
    seconds = {stage: statistics.median(clock.seconds[stage] for clock in clocks[1:]) for stage in clocks[0].seconds}
    whole = sum(value for stage, value in seconds.items() if stage.startswith("plain"))
    return {
        "snapshot_bytes": 2 * sum(tensor.numel() for tensor in parameters.values()),
        "delta_bytes": size,
        "median_seconds": {stage: round(value, 3) for stage, value in (seconds | {"plain: all": whole}).items()},
        "share_left_for_hosts": round(seconds[LEFT_FOR_HOSTS] / whole, 4),
        "with_the_host_copy": round((seconds[LEFT_FOR_HOSTS] + seconds[AFTERWARDS]) / whole, 4),
        "bit_identical": is_identical,
    }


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


async def measure_size(spec: Spec, device: torch.device, steps: int) -> dict[str, Any]:
    trainer = Trainer(spec, device)
    publisher = WeightSender(put_copy, max_deltas=steps)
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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["time", "size"])
    parser.add_argument("--shape", choices=SHAPES, default="Qwen2.5-1.5B", help="of the weights that are timed")
    parser.add_argument("--changed", type=float, default=0.02, help="the share of them that each update changes")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="that is trained")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--learning-rate", type=float, default=1e-6)
    options = parser.parse_args()
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    is_met = True
    if options.only != "size":
        result = measure_time(options.shape, options.changed, device)
        print(json.dumps(result, indent=2), flush=True)
        is_met &= result["bit_identical"] and result["share_left_for_hosts"] < TARGET
    if options.only != "time":
        spec = Spec.model_validate(
            {
                "model": {"name": options.model, "dtype": "bfloat16"},
                "data": {"train": [{"rows": [{"prompt": "unused", "answer": ""}]}]},
                "rewards": [{"type": "exact"}],
                "training": {"steps": options.steps + 1, "learningRate": options.learning_rate},
            }
        )
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        result = asyncio.run(measure_size(spec, device, options.steps))
        dist.destroy_process_group()
        print(json.dumps(result, indent=2))
        is_met &= result["bit_identical"] and result["share_of_snapshot"]["max"] < TARGET
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()
