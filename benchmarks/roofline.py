"""Counts what one rank of the real trainer does in a step on 80 GB H100s, and prices it. It needs no GPU.

It exits with 1 if a target is missed. docs/performance.md has the method, the stand-ins and what is left out.
"""

import argparse
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import yaml
from counting import FLOPS, PRODUCTS, Counting, Counts
from fake_accelerator import DEVICE, MEMORY, fake_accelerator
from shapes import config_of, needed_flops, sampled_groups, spec_of, write_hollow_model

from rljob.consumer.trainer import Trainer
from rljob.core.batching import RankBatch
from rljob.core.colocation import Demand, Residency, choose_residency
from rljob.core.episode import Group
from rljob.profiler.estimate import colocated_demand
from rljob.weights.sender import WeightSender
from rljob_api.job import Spec
from support.episodes import consumer_batches
from support.tiny import spec_fields

DAPO = yaml.safe_load((Path(__file__).parents[1] / "examples/dapo-32b.yaml").read_text())["spec"]


@dataclass(frozen=True)
class Case:
    """A job, the lengths of its step's episodes, and its targets."""

    shape: str
    fields: dict
    prompt_tokens: int = 256
    answer_tokens: int = 1000  # on average
    least_share: float | None = None  # of the step's time, for needed products
    most_host_bytes: float | None = None
    most_bytes_between_nodes: float | None = None


def _job(gpus: int, **sections) -> dict:
    fields = spec_fields(rollout={"samplesPerPrompt": 8, "maxNewTokens": 4096}, consumers={"gpus": gpus}, **sections)
    return fields | {"training": {"steps": 100, "promptsPerStep": 8 * gpus}}


CASES = {
    "1.5b": Case("Qwen2.5-1.5B", _job(1, producers={"gpus": 1}), least_share=0.75),
    "8b": Case("Qwen3-8B", _job(8, producers={"gpus": 1}), least_share=0.75),
    "colocated": Case("Qwen2.5-1.5B", _job(1, producers={"colocate": True}), most_host_bytes=1e9),
    "dapo-32b": Case("Qwen2.5-32B", DAPO, answer_tokens=4000, most_bytes_between_nodes=2e12),
}


class Step(NamedTuple):
    """What rank 0 did in a step and its weight update."""

    counts: Counts
    peak_bytes: float  # of its tensors, and a sleeping engine
    notes: list[str]  # on how the trainer chose to run it


def count_step(spec: Spec, case: Case, groups: list[Group]) -> Step:
    """Makes the calls that a job's driver and actors make, after one weight version has been published."""
    (batch, *_), _ = consumer_batches(groups, spec)
    with fake_accelerator(spec.consumers.ranks) as counting:
        trainer = Trainer(spec, DEVICE)
        sender = WeightSender(lambda chunk: None, mode=spec.training.weight_delta)
        sender.capture(0, trainer.weights()).result()
        notes = [*trainer.notices]
        beside = 0.0
        if spec.producers.colocate:
            context = trainer.policy.config.max_position_embeddings
            demand = colocated_demand(spec, case.prompt_tokens, spec.rollout.max_new_tokens, context, "vllm")
            residency = choose_residency(spec, demand, MEMORY)
            beside = residency.beside_trainer(demand)
            trainer.runner.leave_room(beside)
            trainer.offload(residency.offloaded, sender.published)
            notes.append(residency.describe(demand))
        counting.take()
        counting.memory.peak = 0  # a model is first built whole on the meta device, which then means no memory

        trainer.onload()
        counts = counting.take()
        counts.add(count_updates(trainer, batch, counting))
        version = sender.capture(1, trainer.weights()).result()
        if spec.producers.colocate:
            trainer.offload(residency.offloaded, sender.published)
            counts.host_bytes["the engine", "both ways"] += engine_bytes(spec, demand, residency, version.size)
        counts.add(counting.take())
    return Step(counts, beside + counting.memory.peak, [f"The memory plan: {trainer.runner.plan}.", *notes])


def engine_bytes(spec: Spec, demand: Demand, residency: Residency, delta_bytes: int) -> float:
    """What a colocated engine copies in a step. It is not run, so this is a rule."""
    if residency.keeps_engine_weights:
        return delta_bytes if spec.rollout.patch_weights else demand.engine_weights
    if spec.rollout.discard_weights:
        return demand.engine_weights
    return 2 * demand.engine_weights + (delta_bytes if spec.rollout.patch_weights else demand.engine_weights)


def count_updates(trainer: Trainer, batch: RankBatch, counting: Counting) -> Counts:
    """Of the updates that have the same number of micro-batches, one is run, and counts for each."""
    alike = defaultdict(list)
    for minibatch in batch.minibatches:
        alike[len(minibatch.trainable)].append(minibatch)
    counts = Counts()
    for first, *others in alike.values():
        if needing_old_logprobs := len(others) + (first is not batch.minibatches[0]):
            trainer.forward(replace(batch, minibatches=[first, first]))  # which skips a step's first
            counts.add(counting.take(), needing_old_logprobs)
        trainer.train(replace(batch, minibatches=[first]))
        counts.add(counting.take(), 1 + len(others))
    return counts


def report(name: str, case: Case, overrides: list[str], details: int) -> bool:
    """Prints a case's figures, and returns whether it meets its targets."""
    with tempfile.TemporaryDirectory() as folder:
        fields = case.fields | {"model": {"name": write_hollow_model(Path(folder), case.shape)}}
        spec = spec_of(fields, overrides)
        sizes = spec.training.prompts_per_step, spec.rollout.samples_per_prompt, case.prompt_tokens, case.answer_tokens
        groups = sampled_groups(*sizes)
        counts, peak_bytes, notes = count_step(spec, case, groups)
    ranks = spec.consumers.ranks
    print(f"{name}: {case.shape} on {ranks} GPUs; {{}} prompts x {{}} samples, of {{}} + {{}} tokens".format(*sizes))
    print(*(f"  {note}" for note in notes), sep="\n")

    needed = needed_flops(config_of(case.shape), groups) / ranks / FLOPS
    step = counts.seconds.total()
    by_source = _by_source(counts.seconds)
    rows = {"needed products": needed, "other products": by_source.pop(PRODUCTS) - needed}
    for source, seconds in (rows | dict(by_source.most_common()) | {"all": step}).items():
        if abs(seconds) >= step / 2000:
            print(f"  {source:<50}{seconds * 1e3:>12,.0f} ms{seconds / step:>8.1%}")
    host = counts.host_bytes.total()
    between = counts.between_nodes.total()
    print(f"  {'between host and device':<50}{host / 1e9:>12,.2f} GB")
    print(f"  {'sent by a rank within its node':<50}{counts.within_node.total() / 1e9:>12,.2f} GB")
    print(f"  {'sent by a node to others':<50}{between / 1e9:>12,.2f} GB")
    print(f"  {'waits for the device':<50}{counts.waits.total():>12,}")
    print(f"  {'peak of memory':<50}{peak_bytes / 1e9:>12,.2f} GB")
    if details:
        _print_details(counts, details)

    targets = {f"the peak is under {MEMORY / 1e9:.0f} GB": peak_bytes < MEMORY}
    if case.least_share:
        targets[f"needed products take at least {case.least_share:.0%}"] = needed / step >= case.least_share
    if case.most_host_bytes:
        targets[f"under {case.most_host_bytes / 1e9:g} GB between host and device"] = host < case.most_host_bytes
    if limit := case.most_bytes_between_nodes:
        targets[f"under {limit / 1e9:,.0f} GB from a node to others"] = between < limit
    for target, is_met in targets.items():
        print(f"  {'Met' if is_met else 'MISSED'}: {target}", flush=True)
    return all(targets.values())


def _by_source(counter: Counter) -> Counter:
    totals: Counter = Counter()
    for (source, _), value in counter.items():
        totals[source] += value
    return totals


def _print_details(counts: Counts, most: int) -> None:
    tables = {
        "ms": (counts.seconds, 1e3),
        "GB between host and device": (counts.host_bytes, 1e-9),
        "GB within the node": (counts.within_node, 1e-9),
        "GB between nodes": (counts.between_nodes, 1e-9),
        "waits": (counts.waits, 1),
    }
    for unit, (counter, scale) in tables.items():
        for key, value in (+counter).most_common(most):
            print(f"    {value * scale:>12,.2f} {unit}: {key if isinstance(key, str) else ': '.join(key)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE", help="as for `rljob run`")
    parser.add_argument("--details", type=int, default=0, metavar="N", help="list the N largest items of each kind")
    arguments = parser.parse_args()
    met = [report(name, CASES[name], arguments.set, arguments.details) for name in arguments.cases]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
