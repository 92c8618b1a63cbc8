"""Compares an engine's generation with transformers' `generate`, on one batch of groups.

python benchmarks/engines.py [--engine vllm] [--prompt-tokens 512 --new-tokens 32]
"""

import argparse
import asyncio
import json
import random
import time

import torch
from transformers import AutoModelForCausalLM

from rljob.core.episode import SamplingParams
from rljob.models.resolve import compute_dtype, model_folder
from rljob.producer.engines import start_engine
from rljob.producer.engines.base import Request
from rljob_api.job import Spec


async def engine_speed(spec: Spec, device: torch.device, prompts: list[list[int]], new_tokens: int) -> float:
    engine = await start_engine(spec, device)
    try:
        await engine.generate(Request(prompts[0][-8:], SamplingParams(2, 1.0), seed=0))
        start = time.perf_counter()
        requests = [Request(prompt, SamplingParams(new_tokens, 1.0), seed) for seed, prompt in enumerate(prompts)]
        completions = await asyncio.gather(*map(engine.generate, requests))
        return sum(len(completion.tokens) for completion in completions) / (time.perf_counter() - start)
    finally:
        await engine.close()


def generate_speed(spec: Spec, device: torch.device, prompts: list[list[int]], new_tokens: int) -> float:
    """Every row is made to run to the end, which is the best case for a fixed batch."""
    dtype = compute_dtype(spec.model, device.type)
    model = AutoModelForCausalLM.from_pretrained(model_folder(spec.model), dtype=dtype).to(device)
    inputs = torch.tensor(prompts, device=device)
    model.generate(inputs[:1, -8:], max_new_tokens=2)
    start = time.perf_counter()
    lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    model.generate(inputs, attention_mask=torch.ones_like(inputs), do_sample=True, top_k=0, **lengths).cpu()
    return len(prompts) * new_tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engine", default="transformers")
    for name, default in {"prompts": 2, "samples": 8, "prompt-tokens": 96, "new-tokens": 64}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    spec = Spec.model_validate(
        {
            "model": {"name": options.model},
            "data": {"train": [{"rows": [{"prompt": "unused", "answer": ""}]}]},
            "rewards": [{"type": "exact"}],
            "rollout": {"engine": options.engine},
            "training": {"steps": 1},
        }
    )
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    distinct = [random.Random(n).choices(range(100, 5000), k=options.prompt_tokens) for n in range(options.prompts)]
    prompts = [prompt for prompt in distinct for _ in range(options.samples)]
    ours = asyncio.run(engine_speed(spec, device, prompts, options.new_tokens))
    theirs = generate_speed(spec, device, prompts, options.new_tokens)
    speeds = {"engine_tokens_per_second": ours, "generate_tokens_per_second": theirs, "ratio": ours / theirs}
    print(
        json.dumps(vars(options) | {"threads": torch.get_num_threads()} | {k: round(v, 2) for k, v in speeds.items()})
    )


if __name__ == "__main__":
    main()
