"""Counts what one rank of the real trainer does in a step on 80 GB H100s, and prices it. It needs no GPU.

It exits with 1 if a target is missed. docs/performance.md has the method, the stand-ins and what is left out.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import yaml
from counting import FLOPS, PRODUCTS, Counts
from fake_accelerator import DEVICE, fake_accelerator
from shapes import config_of, needed_flops, sampled_groups, write_hollow_model

from rljob.consumer.trainer import Trainer
from rljob.core.episode import Group
from rljob.weights.sender import WeightSender
from rljob_api.job import Spec
from rljob_api.manifest import load_job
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
    "dapo-32b": Case("Qwen2.5-32B", DAPO, answer_tokens=4000, most_bytes_between_nodes=2e12),
}


def count_step(spec: Spec, groups: list[Group]) -> tuple[Counts, list[str]]:
    """Rank 0's counts for a step and its weight update, and how the trainer chose to run it.

    Of the updates that have the same number of micro-batches, one is run, and counts for each.
    """
    (batch, *_), _ = consumer_batches(groups, spec)
    alike = defaultdict(list)
    for minibatch in batch.minibatches:
        alike[len(minibatch.trainable)].append(minibatch)
    with fake_accelerator(spec.consumers.ranks) as counting:
        trainer = Trainer(spec, DEVICE)
        sender = WeightSender(lambda chunk: None)
        sender.capture(0, trainer.weights()).result()
        counting.take()

        counts = Counts()
        for first, *others in alike.values():
            if needing_old_logprobs := len(others) + (first is not batch.minibatches[0]):
                trainer.forward(replace(batch, minibatches=[first, first]))  # which skips a step's first
                counts.add(counting.take(), needing_old_logprobs)
            trainer.train(replace(batch, minibatches=[first]))
            counts.add(counting.take(), 1 + len(others))
        sender.capture(1, trainer.weights()).result()
        counts.add(counting.take())
    microbatches = sum(len(each.trainable) for each in batch.minibatches)
    division = f"Updates: {len(batch.minibatches)}. Packs for a rank: {microbatches}. Plan: {trainer.runner.plan}."
    return counts, [division, *trainer.notices]


def report(name: str, case: Case, overrides: list[str], details: int) -> bool:
    """Prints a case's figures, and returns whether it meets its targets."""
    with tempfile.TemporaryDirectory() as folder:
        fields = case.fields | {"model": {"name": write_hollow_model(Path(folder), case.shape)}}
        job = Path(folder, "job.json")
        job.write_text(json.dumps({"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "spec": fields}))
        spec = load_job(job, overrides).spec
        sizes = spec.training.prompts_per_step, spec.rollout.samples_per_prompt, case.prompt_tokens, case.answer_tokens
        groups = sampled_groups(*sizes)
        counts, notes = count_step(spec, groups)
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
    if details:
        _print_details(counts, details)

    targets = {}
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
