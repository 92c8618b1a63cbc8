import os
import pickle
import subprocess
import sys

import pytest

from rljob.errors import UserError
from rljob.producer import engines
from rljob.producer.engines.vllm.internals import StartHook
from support.tiny import make_spec

TENSOR_2 = {"gpus": 2, "parallelism": {"tensor": 2}}


@pytest.fixture
def vllm(missing):
    if not engines.find_spec("vllm"):
        missing("vLLM", "run `make install`")


@pytest.mark.parametrize(
    ("asked", "installed", "gpus", "chosen"),
    [
        ("auto", True, 1, "vllm"),
        ("auto", True, 0, "transformers"),
        ("auto", False, 1, "transformers"),
        ("vllm", True, 0, "vllm"),
        ("transformers", True, 1, "transformers"),
    ],
)
def test_the_engine_follows_the_spec_and_what_is_installed(monkeypatch, asked, installed, gpus, chosen):
    monkeypatch.setattr(engines, "find_spec", lambda _: installed or None)
    assert engines.engine_name(make_spec(rollout={"engine": asked}, producers={"gpus": gpus})) == chosen


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"rollout": {"engine": "vllm"}}, "vLLM is not installed"),
        ({"producers": TENSOR_2}, "producers.parallelism.tensor is 2"),
        ({"rollout": {"engineArgs": {"gpu_memory_utilization": 0.5}}}, "gpu_memory_utilization is 0.5.*max_batch_size"),
        ({"rollout": {"engineArgs": {"max_batch_size": 0}}}, "max_batch_size is 0"),
    ],
)
def test_refusals_without_vllm(monkeypatch, sections, message):
    monkeypatch.setattr(engines, "find_spec", lambda _: None)
    with pytest.raises(UserError, match=message):
        engines.engine_name(make_spec(**sections))


@pytest.mark.parametrize(
    ("rollout", "message"),
    [
        ({"engineArgs": {"gpuMemoryUtilization": 0.5}}, "Did you mean gpu_memory_utilization"),
        ({"engineArgs": {"top_p": 0.9}}, "top_p is not one of vLLM's"),
        ({"engineArgs": {"logprobs_mode": "raw_logprobs"}}, "log-probabilities"),
        ({"engineArgs": {"override_generation_config": {"top_k": 5}}}, "log-probabilities"),
        ({"engineArgs": {"tensor_parallel_size": 2}}, "spec.producers"),
        ({"engineArgs": {"dtype": "float16"}}, "spec.model"),
        ({"engineArgs": {"max_model_len": 512}}, "Set rollout.maxEpisodeTokens to at most 512"),
        ({"engineArgs": {"max_model_len": 512}, "maxEpisodeTokens": 513}, "at most 512"),
        ({"temperature": 0.001}, "rollout.temperature is 0.001"),
        ({"temperature": 2.5}, "rollout.temperature is 2.5, but vLLM takes at most 2"),
    ],
)
def test_refusals_with_vllm(vllm, rollout, message):
    with pytest.raises(UserError, match=message):
        engines.engine_name(make_spec(rollout={"engine": "vllm", **rollout}))


def test_the_start_hook_carries_the_arguments_that_vllm_keeps_in_its_place(tmp_path):
    hook = StartHook({"gdn_prefill_backend": "triton"}, os.getpid(), str(tmp_path), "safetensors")
    assert pickle.loads(pickle.dumps(hook)) == {"gdn_prefill_backend": "triton"}


def test_choosing_imports_no_engine(vllm):
    code = """
import sys, rljob.producer.engines as engines
from support import tiny
spec = tiny.make_spec(producers={"gpus": 1}, rollout={"engineArgs": {"max_num_seqs": 8}})
assert engines.engine_name(spec) == "vllm" and not {"torch", "vllm", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True)
