"""A mixture of experts on vLLM with tensor parallelism, in a producer that is then killed.

Its checkpoint has what real ones have: a copy of the tied head, and a config in the older form, which the job
overrides. Run as a script, this file is that producer.
"""

import asyncio
import gc
import json
import os
import shutil
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import psutil

gc.set_threshold(100_000)  # vLLM's processes import this file first, and start a third faster for it

THETA = 20.0


async def produce(folder, overridden):
    import torch

    from rljob.core.episode import SamplingParams
    from rljob.producer.engines import start_engine
    from rljob.producer.engines.base import Request
    from support.tiny import make_spec
    from support.weight_versions import Policy

    spec = make_spec(folder, rollout={"engine": "vllm"}, producers={"gpus": 2, "parallelism": {"tensor": 2}})
    spec = spec.model_copy(update={"model": spec.model.model_copy(update={"config_overrides": {"rope_theta": THETA}})})
    engine, policy = await start_engine(spec, torch.device("cpu")), Policy(overridden)
    request = Request(range(20, 60), SamplingParams(4, 0.7), seed=0)
    gaps = [policy.gap(request, await engine.generate(request))]
    await engine.update(51, [chunk for _ in range(51) for chunk in policy.step(share=0.02)])  # as a late joiner
    gaps.append(policy.gap(request, await engine.generate(request)))
    print("gaps", json.dumps(gaps), flush=True)
    await asyncio.to_thread(sys.stdin.read)


def write_models(root):
    """The job's model, and the same with the job's overrides in its config."""
    from safetensors.torch import load_file, save_file

    from support.tiny import write_model

    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    model = Path(write_model(root / "model", "qwen3_moe", **experts))
    overridden = shutil.copytree(model, root / "overridden")
    config = json.loads((model / "config.json").read_text())
    del config["rope_parameters"]
    for folder, theta in ((model, 1e6), (overridden, THETA)):
        (folder / "config.json").write_text(json.dumps(config | {"rope_theta": theta}))
    weights = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}, model / "model.safetensors")
    return model, overridden


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_split_engine_is_right_listens_on_loopback_and_dies_with_its_producer(tmp_path, missing):
    from rljob.producer.engines.vllm.engine import shared_memory_of

    if not find_spec("vllm"):
        missing("vLLM", "run `make install`")
    command = [sys.executable, __file__, *write_models(tmp_path)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, start_new_session=True, **pipes) as producer:
        try:
            report = next(line for line in producer.stdout if line.startswith("gaps"))
            children = psutil.Process(producer.pid).children(recursive=True)
            workers = [child for child in children if "Worker" in child.name()]
            connections = [
                found for child in (psutil.Process(producer.pid), *children) for found in child.net_connections()
            ]
            files = {path for child in children for path in shared_memory_of(child.pid)}
            files |= {Path(found.laddr).parent for found in workers[0].net_connections("unix") if found.laddr}
        finally:
            for child in psutil.Process(producer.pid).children():
                if is_alive(child) and "resource_tracker" in " ".join(child.cmdline()):
                    child.kill()  # multiprocessing's own cleaner, which would do some of the watchdog's work
            producer.kill()  # and not its group, which vLLM's processes are in

    assert len(workers) == 2 and max(json.loads(report.removeprefix("gaps"))) < 1e-4
    assert {found.laddr.ip for found in connections if found.status == "LISTEN"} == {"127.0.0.1"}
    deadline = time.monotonic() + 20
    while (any(map(is_alive, children)) or any(map(Path.exists, files))) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not list(filter(is_alive, children))
    assert files and not list(filter(Path.exists, files))


if __name__ == "__main__":
    asyncio.run(produce(*sys.argv[1:]))
