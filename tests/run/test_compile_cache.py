"""A second attempt on new pods takes its compiled graphs from the checkpoint."""

import shutil

import pytest

from rljob_api.driver import role_resource
from support.ray_nodes import ray_nodes
from support.runs import Command, last_step, write_job


@pytest.mark.nightly
def test_the_second_attempt_compiles_no_graph(tmp_path, tiny_model):
    job = write_job(tmp_path, tiny_model, training={"steps": 1, "compile": True})
    cache = tmp_path / "inductor"
    with ray_nodes() as nodes:
        nodes.env |= {"TORCHINDUCTOR_CACHE_DIR": str(cache), "RAY_DEDUP_LOGS": "0"}
        nodes.env |= {"TORCH_LOGS": "torch._functorch._aot_autograd.autograd_cache"}
        nodes.start({role_resource("consumer"): 1, role_resource("producer"): 1}, head=True)
        arguments = "run", job, "--output", tmp_path / "run", "--address", nodes.address
        first = Command(tmp_path, *arguments, env=nodes.env).finish().stderr
        for graphs in ("aotautograd", "fxgraph"):  # a CPU's built kernels are in no checkpoint, and only take time
            shutil.rmtree(cache / graphs)
        second = Command(tmp_path, *arguments, "--set", "training.steps=2", env=nodes.env).finish().stderr
    assert last_step(tmp_path / "run") == 2 and "without torch.compile" not in first + second
    assert second.count("cache hit") == first.count("cache miss") > 0 == second.count("cache miss")
