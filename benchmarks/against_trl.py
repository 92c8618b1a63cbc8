"""`rljob run` with default settings against TRL's GRPOTrainer, in turn, on the same model, batch, precision and cores.

The prompts are GSM8K's training rows in file order, and the reward varies within every group. Tokens a second counts
sampled tokens that were then trained on, over the steps of the steady state. Memory is the peak of the proportional set
sizes of all processes. On a GPU, both take one.
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from quickstart import EXAMPLES, TARGET_ACCURACY, accuracy
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from rljob.cluster.startup import EMBEDDED_ENV
from rljob.cpu_tuning import product
from rljob_api.driver import QUIET_ENV

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES = 2, 8
VARIED = "import zlib\n\ndef score(completion, answer):\n    return zlib.crc32(completion.encode()) / 2**32\n"
LAST_NUMBER = """import re

def score(completion, answer):
    return float(re.findall("[0-9]+", completion)[-1:] == [answer])
"""
BRIEF = "Go on."  # a system prompt, since the model's own takes most of 32 tokens


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int | None  # None leaves the rows as they are
    new_tokens: int
    microbatch: int  # TRL's, in episodes: about as many tokens as the baseline's whole batch
    target: float


WORKLOADS = {
    "baseline": Workload(None, 64, 16, 2.5),
    "long-prompts": Workload(512, 32, 4, 4),
    "long-answers": Workload(32, 256, 8, 1.3),
}


@dataclass(frozen=True)
class Run:
    lines: list[dict]
    peak_bytes: int
    began: float

    @property
    def rates(self) -> list[float]:
        return [line["tokens/generated"] / line["time/step"] for line in self.lines]

    @property
    def rate(self) -> float:
        return sum(line["tokens/generated"] for line in self.lines) / sum(line["time/step"] for line in self.lines)


def run(folder: Path, side: str, spec: dict, reward: str, microbatch: int) -> Run:
    """`side` is `rljob`, or how TRL generates."""
    folder.mkdir(parents=True)
    (folder / "scoring.py").write_text(reward)
    spec = {"model": {"name": MODEL}, "rewards": [{"type": "python", "function": "scoring:score"}]} | spec
    env = os.environ | QUIET_ENV | EMBEDDED_ENV
    if torch.cuda.is_available():
        env["CUDA_VISIBLE_DEVICES"] = env.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # or TRL would take them all
        spec |= {"producers": {"colocate": True}, "consumers": {"gpus": 1}}
    job, log = folder / "job.json", folder / "run/metrics.jsonl"
    job.write_text(json.dumps({"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "spec": spec}))
    command: list = [sys.executable, "-m", "rljob", "run", job, "--output", log.parent]
    if side != "rljob":
        log.parent.mkdir()
        command = [sys.executable, Path(__file__).with_name("trl_run.py"), job, side, str(microbatch), log]
    began, peak = time.time(), 0
    with (folder / "output").open("w") as output:
        process = psutil.Popen(command, stdout=output, stderr=output, env=env)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
                process.wait(1)
    if process.returncode:
        raise RuntimeError(f"{side} failed:\n{(folder / 'output').read_text()[-3000:]}")
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    return Run([line for line in lines if "time/step" in line], peak, began)


def steady(folder: Path, side: str, spec: dict, steps: int, microbatch: int) -> Run:
    """A run's steps in the steady state, with a reward that varies within every group."""
    # Our first two steps are generated before the first is trained, and nothing is generated during the last.
    first, last = (2, 1) if side == "rljob" else (1, 0)
    training = spec["training"] | {"steps": first + steps + last, "learningRate": 1e-6}
    whole = run(folder, side, spec | {"training": training}, VARIED, microbatch)
    return Run(whole.lines[first : first + steps], whole.peak_bytes, whole.began)


def prompts_of(gsm8k: Path, workload: Workload) -> dict:
    """Long prompts are several questions in a row, and short ones the start of a question."""
    questions = [json.loads(line)["question"] for line in gsm8k.read_text().splitlines()[:400]]
    data: dict = {"shuffle": False}
    if workload.prompt_tokens:
        tokenizer, data["systemPrompt"] = AutoTokenizer.from_pretrained(MODEL), BRIEF
        frame = [{"role": "system", "content": BRIEF}, {"role": "user", "content": ""}]
        room = workload.prompt_tokens - len(tokenizer.apply_chat_template(frame, add_generation_prompt=True).input_ids)
        texts = (" ".join(questions[start : start + 20]) for start in range(0, 400, 10))
        questions = [tokenizer.decode(tokenizer.encode(text)[:room]) for text in texts]
    return data | {"train": [{"rows": [{"prompt": question, "answer": "0"} for question in questions[:40]]}]}


def peak_flops() -> float:
    """Of the fastest large matrix product, at the precision that both sides use."""
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    size, seconds = 8192 if device == "cuda" else 2048, []
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    for multiply in [product, torch.mm] * 5:
        began = time.perf_counter()
        multiply(matrix, matrix)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def least_flops(lines: list[dict]) -> float:
    """For each sampled token: one pass to generate and three to train, over it and over its share of one prompt."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL))
    layers, head = model.num_parameters(exclude_embeddings=True), model.get_output_embeddings().weight.numel()
    prompts = sum(line["prompt_length/avg"] * PROMPTS for line in lines) / sum(
        line["tokens/generated"] for line in lines
    )
    return 4 * 2 * (layers * (1 + prompts) + head)


def compare(folder: Path, workload: Workload, gsm8k: Path, steps: int, generations: list[str]) -> bool:
    rollout = {"samplesPerPrompt": SAMPLES, "maxNewTokens": workload.new_tokens}
    spec = {"data": prompts_of(gsm8k, workload), "rollout": rollout, "training": {"promptsPerStep": PROMPTS}}
    ours = steady(folder / "rljob", "rljob", spec, steps, workload.microbatch)
    theirs = {f"TRL, {side}": steady(folder / side, side, spec, steps, workload.microbatch) for side in generations}
    limit = peak_flops() / least_flops(ours.lines)
    for name, each in ({"rljob": ours} | theirs).items():
        print(
            f"  {name}: {each.rate:.1f} tokens/s, {each.rate / limit:.0%} of the limit, {each.peak_bytes / 1e9:.1f} GB"
        )
    best = max(theirs.values(), key=lambda each: each.rate)
    ratios = [own / other for own in ours.rates for other in best.rates]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f} step by step, deviation {statistics.pstdev(ratios):.2f}"
    print(f"  {ours.rate / best.rate:.2f} times ({spread}; target {workload.target})", flush=True)
    return ours.rate / best.rate >= workload.target and ours.peak_bytes <= best.peak_bytes


def race(folder: Path, generations: list[str], steps: int) -> None:
    """The quickstart, from the command's start to the first saved model that is good enough. All are scored alike."""
    rows = [json.loads(line) for line in (EXAMPLES / "sums/train.jsonl").read_text().splitlines()]
    spec = {
        "data": {"train": [{"rows": rows}], "systemPrompt": "Answer with only the number."},
        "rollout": {"samplesPerPrompt": 8, "maxNewTokens": 12},
        "training": {"steps": steps, "promptsPerStep": 4, "learningRate": 1e-5},
        "checkpoint": {"exportEverySteps": 1},
    }
    for side in ("rljob", *generations):
        began = run(folder / side, side, spec, LAST_NUMBER, 32).began
        for step in range(1, steps + 1):
            if (score := accuracy(model := folder / side / f"run/exports/step-{step}")) >= TARGET_ACCURACY:
                break
        seconds = (model / "model.safetensors").stat().st_mtime - began
        print(f"  {side}: {score:.2f} after {step} steps and {seconds:.0f} s (target {TARGET_ACCURACY})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument(
        "--workloads", nargs="+", choices=[*WORKLOADS, "quickstart"], default=[*WORKLOADS, "quickstart"]
    )
    parser.add_argument("--trl", nargs="+", choices=["generate", "vllm"], default=["generate", "vllm"])
    parser.add_argument("--steps", type=int, default=3, help="that are measured")
    parser.add_argument("--quickstart-steps", type=int, default=6)
    parser.add_argument("--keep", type=Path, help="a new folder, for the runs and their output")
    arguments, met = parser.parse_args(), []
    with contextlib.nullcontext(arguments.keep) if arguments.keep else tempfile.TemporaryDirectory() as folder:
        for name in arguments.workloads:
            print(name, flush=True)
            if name == "quickstart":
                race(Path(folder, name), arguments.trl, arguments.quickstart_steps)
            else:
                met.append(
                    compare(Path(folder, name), WORKLOADS[name], arguments.gsm8k, arguments.steps, arguments.trl)
                )
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
