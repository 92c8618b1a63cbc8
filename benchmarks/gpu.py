"""Tests and measures rljob on this machine's first GPU, and prints one table. `make gpu` installs all and runs this.

It also runs from a clone with nothing installed: a part whose packages are missing is shown as not run. It exits with 1
if a part fails or misses its goal. The goals are for an 80 GB H100, and are not judged on another device.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).parents[1]
SOURCES = [str(ROOT / folder) for folder in ("crds", "operator", "runtime")]
sys.path += SOURCES

PEAK_SHARE_GOAL = 0.55
TRL_RATIO_GOAL = 2
SAMPLES = 8  # for each prompt
STEPS = 3  # that are timed

# Each of the trainer's fast paths, and the setting that turns it off.
FAST_PATHS = {
    "compiling": "training.compile=false",
    "FlashAttention 3 or 4": "training.flashAttention=2",
    "kept activations": "training.activationCheckpointing=true",
    "one FSDP sync an update": "training.syncEveryMicrobatch=true",
    "deltas on the device": "training.weightDelta=host",
}


@dataclass(frozen=True)
class Workload:
    """The model, and the sizes of a step."""

    shape: str
    gpus: int
    prompts: int
    prompt_tokens: int
    answer_tokens: int  # on average. A model with random weights hardly ever ends its answer sooner


ON_A_GPU = Workload("Qwen2.5-1.5B", gpus=1, prompts=32, prompt_tokens=256, answer_tokens=512)
REHEARSAL = Workload("two-layer", gpus=0, prompts=2, prompt_tokens=32, answer_tokens=16)


class Result(NamedTuple):
    """What a part found."""

    figure: str
    is_met: bool | None = None  # None where nothing is judged


class Part(NamedTuple):
    """One row of the table."""

    name: str
    goal: str
    packages: tuple[str, ...]  # that it needs besides the trainer's own
    measure: Callable[[], Result]


def run_tests(folder: Path) -> Result:
    """The `gpu` tests. Only their files are collected, since others import Ray."""
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "pytest.mark.gpu" in path.read_text()]
    report = folder / "tests.xml"
    status = subprocess.call([sys.executable, "-m", "pytest", "-q", "-m", "gpu", f"--junitxml={report}", *files])
    counts = ElementTree.parse(report).getroot()[0].attrib
    failed = int(counts["failures"]) + int(counts["errors"])
    skipped = int(counts["skipped"])
    figure = f"{int(counts['tests']) - failed - skipped} passed, {failed} failed, {skipped} skipped"
    if status:
        raise RuntimeError(figure)
    return Result(figure, is_met=True)


def run_quickstart(workload: Workload, model: str) -> Result:
    """The quickstart on vLLM, colocated. A rehearsal gives it the random model, which learns nothing."""
    import quickstart

    overrides = ["producers.colocate=true", f"consumers.gpus={workload.gpus}"]
    if not workload.gpus:
        overrides += [f"model.name={model}", "training.steps=2"]
    accuracy, seconds = quickstart.measure("vllm", overrides)
    return Result(f"accuracy {accuracy:.2f} after {seconds:.0f} s of training", accuracy >= quickstart.TARGET_ACCURACY)


def time_trainer(workload: Workload, model: str, overrides: list[str], profile: Path | None = None) -> Result:
    """The median step with its weight update, after one that warms up. Only needed products count towards the peak."""
    import torch.distributed as dist
    from shapes import config_of, needed_flops, sampled_groups, spec_of

    from rljob.consumer.profiling import peak_flops
    from rljob.consumer.trainer import Trainer
    from rljob.core.batching import Trace
    from rljob.weights.sender import WeightSender
    from support.episodes import consumer_batches
    from support.tiny import spec_fields

    device = torch.device("cuda", 0) if workload.gpus else torch.device("cpu")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if workload.gpus:
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # as a job sets it for its trainers
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if workload.gpus else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    fields = spec_fields(model, consumers={"gpus": workload.gpus}, training={"learningRate": 1e-6})
    trainer = Trainer(spec_of(fields, overrides), device)
    sender = WeightSender(lambda chunk: None, mode=trainer.spec.training.weight_delta)
    notices = [*trainer.notices, *sender.check(device)]
    groups = sampled_groups(workload.prompts, SAMPLES, workload.prompt_tokens, workload.answer_tokens)
    (batch,), _ = consumer_batches(groups, trainer.spec)
    seconds = []
    for step in range(1 + STEPS):
        began = time.perf_counter()
        stats = trainer.train(batch).flatten()
        sender.capture(step, trainer.weights()).result()
        seconds.append(time.perf_counter() - began)
        if stats["steps/skipped"]:
            raise RuntimeError("the gradient is not finite")
    if profile:
        trainer.train(replace(batch, trace=Trace(str(profile.absolute()), profile=True, tensors=False)))
    dist.destroy_process_group()

    median = statistics.median(seconds[1:])
    flops = needed_flops(config_of(workload.shape), groups) / median
    peak = peak_flops(torch.cuda.get_device_name(device)) if workload.gpus else None
    figure = f"{stats['tokens/trained'] / median:,.0f} tokens/s, {flops / 1e12:.3g} TFLOP/s"
    figure += f", {flops / peak:.1%} of the peak" if peak else ""
    is_met = flops / peak >= PEAK_SHARE_GOAL if peak and not overrides else None
    return Result(". ".join([figure, *notices]), is_met)


def compare_with_trl(workload: Workload, model: str, folder: Path) -> Result:
    """Whole steps, with vLLM on both sides. TRL gets the largest micro-batch, of 16 episodes or fewer, that fits."""
    from against_trl import steady

    letters = workload.prompt_tokens - 19  # each is a token, and the chat template adds the rest
    rows = [{"prompt": f"{row:04} ".ljust(letters, "x"), "answer": "0"} for row in range(8 * workload.prompts)]
    spec = {
        "model": {"name": model},
        "data": {"train": [{"rows": rows}], "shuffle": False},
        "rollout": {"engine": "vllm", "samplesPerPrompt": SAMPLES, "maxNewTokens": workload.answer_tokens},
        "training": {"promptsPerStep": workload.prompts},
    }
    ours = steady(folder / "rljob", "rljob", spec, STEPS, 0).rate
    for microbatch in (16, 8, 4, 2, 1):
        try:
            theirs = steady(folder / f"trl-{microbatch}", "vllm", spec, STEPS, microbatch).rate
            break
        except RuntimeError as error:
            if microbatch == 1 or "out of memory" not in str(error):
                raise
    figure = f"{ours / theirs:.2f} times: {ours:,.0f} tokens/s, and TRL {theirs:,.0f} in micro-batches of {microbatch}"
    return Result(figure, ours / theirs >= TRL_RATIO_GOAL)


def parts_of(name: str, workload: Workload, model: str, folder: Path, profile: Path | None) -> Iterator[Part]:
    if name == "tests":
        yield Part("The gpu tests", "all pass", ("pytest", "hypothesis"), partial(run_tests, folder))
    elif name == "quickstart":
        yield Part("The quickstart on vLLM", "0.75", ("ray", "vllm"), partial(run_quickstart, workload, model))
    elif name == "trl":
        comparison = partial(compare_with_trl, workload, model, folder)
        yield Part("Against TRL", f"{TRL_RATIO_GOAL} times", ("ray", "vllm", "trl"), comparison)
    else:
        timed = partial(time_trainer, workload, model)
        yield Part("The trainer", f"{PEAK_SHARE_GOAL:.0%} of the peak", (), partial(timed, [], profile))
        for path, setting in FAST_PATHS.items():
            yield Part(f"  without {path}", "", (), partial(timed, [setting]))
        yield Part("  without any of these", "", (), partial(timed, list(FAST_PATHS.values())))


def row_of(part: Part, is_judged: bool) -> tuple[str, str, str, str]:
    """Runs a part in a new process, which has the whole device. Returns its name, goal, verdict and figure."""
    if missing := [package for package in part.packages if not find_spec(package)]:
        return part.name, part.goal, "not run", f"needs {' and '.join(missing)}"
    print(f"== {part.name.strip()}", flush=True)
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            result = pool.submit(part.measure).result()
    except Exception as error:
        traceback.print_exc()
        return part.name, part.goal, "FAILED", f"{type(error).__name__}: {error}".strip().splitlines()[-1][:100]
    verdict = "ran" if result.is_met is None or not is_judged else "met" if result.is_met else "MISSED"
    return part.name, part.goal, verdict, result.figure


def main() -> None:
    names = ["tests", "quickstart", "trainer", "trl"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=names, default=names)
    parser.add_argument("--profile", type=Path, metavar="FOLDER", help="write a profile of one step of the trainer")
    parser.add_argument("--rehearse", action="store_true", help="run the same code on a CPU, with a two-layer model")
    arguments = parser.parse_args()
    if not arguments.rehearse and not torch.cuda.is_available():
        sys.exit("torch finds no GPU, so nothing was run. Add --rehearse to try this script on a CPU.")
    from shapes import write_random_model

    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *SOURCES]))
    if arguments.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    workload = REHEARSAL if arguments.rehearse else ON_A_GPU
    device = "a CPU" if arguments.rehearse else torch.cuda.get_device_name()
    rows = [("Part", "Goal", "Result", "Figure")]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = write_random_model(folder / "model", workload.shape)
        for name in arguments.parts:
            is_judged = "H100" in device if name in ("trainer", "trl") else not arguments.rehearse
            rows += [row_of(part, is_judged) for part in parts_of(name, workload, model, folder, arguments.profile)]

    print(f"\nOn {device}, with torch {torch.__version__} and transformers {version('transformers')}.")
    sizes = f"{workload.prompts} prompts x {SAMPLES} samples, of {workload.prompt_tokens} + {workload.answer_tokens}"
    print(f"The {workload.shape} shape with random weights, and steps of {sizes} tokens.\n")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    sys.exit(any(verdict in ("FAILED", "MISSED") for _, _, verdict, _ in rows))


if __name__ == "__main__":
    main()
