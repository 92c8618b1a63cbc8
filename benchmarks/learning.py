"""Whether the reward rises under every preset, and under LoRA.

A random two-layer model learns to write letters: the reward is the share of its 8 tokens that are letters. The engine,
the producer, the filter, the step and the weight versions are a job's own. They run in this process, on one core,
because starting Ray nine times would take longer than all the training.
"""

import argparse
import asyncio
import itertools
import os
import statistics
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from rljob import usercode
from rljob.consumer.trainer import Trainer
from rljob.core.episode import Prompt, SamplingParams, Task
from rljob.core.recipe import PRESETS, recipe_of
from rljob.driver.buffer import passes
from rljob.producer.engines import start_engine
from rljob.producer.producer import Producer
from rljob.weights.sender import WeightSender
from rljob_api.job import Spec
from support.episodes import train_here
from support.runs import LETTERS
from support.tiny import spec_fields, write_model
from support.weight_versions import put_copy

CPU = torch.device("cpu")
GROUPS = SAMPLES = 8
ENDS = 5  # steps that are averaged at each end of a curve
LEAST_GAIN = 0.1


def job(model: str, name: str) -> Spec:
    fields = spec_fields(
        model,
        code={"files": {"scoring.py": LETTERS}},
        rewards=[{"type": "python", "function": "scoring:score"}],
        algorithm={"name": "grpo" if name == "lora" else name},
        rollout={"samplesPerPrompt": SAMPLES, "engine": "transformers"},
        training={"promptsPerStep": GROUPS, "updatesPerStep": 2, "learningRate": 3e-3 if name == "lora" else 1e-3},
        **{"critic": {"learningRate": 1e-3}} if name == "ppo" else {},
    )
    fields["model"]["lora"] = {"rank": 16} if name == "lora" else None
    return Spec.model_validate(fields)


async def rewards(spec: Spec, steps: int) -> list[float]:
    """Each step's mean reward, before filtering."""
    usercode.install(spec.code, None)
    engine, trainer, publisher = await start_engine(spec, CPU), Trainer(spec, CPU), WeightSender(put_copy)
    producer, curve = Producer(spec, engine, context_length=1024), []
    prompts = (Prompt("train", n, [{"role": "user", "content": f"{n % 10} + 1?"}], None, {}) for n in itertools.count())
    for step in range(1, steps + 1):
        made, kept = [], []
        while missing := GROUPS - len(kept):
            tasks = [
                Task(prompt, SAMPLES, SamplingParams(spec.rollout.max_new_tokens, 1.0, spec.rollout.stop), prompt.row)
                for prompt in itertools.islice(prompts, missing)
            ]
            made += await asyncio.gather(*map(producer.generate, tasks))
            kept = [group for group in made if passes(group, recipe_of(spec).filter)]
        curve.append(statistics.mean(episode.reward for group in made for episode in group.episodes))
        await train_here(trainer, kept, step, steps)
        await engine.update(step, publisher.capture(step, trainer.weights()).result().handles)
    await producer.close()
    await engine.close()
    return curve


def drawing(curves: dict[str, list[float]]) -> str:
    """A small chart for each curve, three in a row, all on the same scales."""
    parts = []
    for index, (name, curve) in enumerate(curves.items()):
        points = (f"{200 * at / max(1, len(curve) - 1):.1f},{100 * (1 - value):.1f}" for at, value in enumerate(curve))
        parts += [
            f'<g transform="translate({40 + index % 3 * 250},{30 + index // 3 * 160})">',
            f'<text y="-10" font-weight="bold">{name}</text>',
            '<path d="M0 0h200M0 50h200M0 100h200" stroke="#ddd"/>',
            *(f'<text x="-6" y="{104 - 100 * at:g}" text-anchor="end">{at:g}</text>' for at in (0, 0.5, 1)),
            f'<text y="116">step 1</text><text x="200" y="116" text-anchor="end">{len(curve)}</text>',
            f'<polyline points="{" ".join(points)}" fill="none" stroke="#1f6fb2" stroke-width="2"/></g>',
        ]
    size = f'width="760" height="{(len(curves) + 2) // 3 * 160}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#333">'
    return "\n".join([opening, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=[*(name for name in PRESETS if name not in ("distill", "sft")), "lora"]
    )
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--svg", type=Path, help="where to draw the curves")
    options = parser.parse_args()
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    curves, flat = {}, []
    with tempfile.TemporaryDirectory() as scratch:
        # LoRA leaves the head frozen, and at the usual scale a random head cannot favour any token by much.
        model = write_model(scratch, initializer_range=0.1)
        print(f"| Mean reward | First {ENDS} steps | Last {ENDS} of {options.steps} |\n|---|---|---|")
        for name in options.names:
            curves[name] = curve = asyncio.run(rewards(job(model, name), options.steps))
            first, last = statistics.mean(curve[:ENDS]), statistics.mean(curve[-ENDS:])
            print(f"| `{name}` | {first:.2f} | {last:.2f} |", flush=True)
            flat += [name] if last < first + LEAST_GAIN else []
    dist.destroy_process_group()
    if options.svg:
        options.svg.write_text(drawing(curves))
    if flat:
        sys.exit(f"The reward did not rise under {', '.join(flat)}.")


if __name__ == "__main__":
    main()
