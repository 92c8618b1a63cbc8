"""Each family on vLLM's CPU build, against the real trainer, over three weight updates."""

import asyncio
from importlib.util import find_spec

import pytest
import torch

from rljob.errors import UserError
from rljob.producer.engines import start_engine
from rljob.producer.engines.vllm.launch import check_vllm_model
from support.family_table import VLLM
from support.ranks import with_model
from support.tiny import make_spec, write_family
from support.weight_versions import Policy, gaps_to_trainer

# vLLM has kernels only for the real models' sizes.
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "head_dim": 64}
DELTA_NET = {"head_dim": 128, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
SIZES = {"deepseek_v3": LATENT} | dict.fromkeys(["qwen3_next", "qwen3_5", "qwen3_5_moe"], DELTA_NET)
SIZES["gpt_oss"] = {"swiglu_limit": 7.0}
EXPERT_PARALLEL = {
    "rollout": {"engine": "vllm", "engineArgs": {"enable_expert_parallel": True}},
    "producers": {"gpus": 2, "parallelism": {"tensor": 2}},
}


@pytest.fixture
def vllm(missing):
    if not find_spec("vllm"):
        missing("vLLM", "run `make install`")


@pytest.mark.parametrize("family", VLLM.cases())
async def test_vllm_agrees_with_the_trainer(family, tmp_path, vllm):
    folder = write_family(tmp_path, family, **SIZES.get(family, {}))
    dtype, bound = ("bfloat16", 0.2) if SIZES.get(family) is DELTA_NET else ("float32", 1e-3)
    spec = with_model(make_spec(folder, rollout={"engine": "vllm"}), dtype=dtype)
    engine = await start_engine(spec, torch.device("cpu"))
    try:
        gaps = await gaps_to_trainer(engine, folder, dtype)
    finally:
        await engine.close()
    assert max(gaps) < bound


@pytest.mark.nightly
async def test_an_update_reaches_experts_that_vllm_has_divided(tmp_path, vllm):
    """The CPU's kernel cannot sample so. But its workers load so, and an update fails unless its checksums match."""
    from rljob.producer.engines.vllm.engine import VllmEngine

    folder = write_family(tmp_path, "qwen3_moe")
    engine = await asyncio.to_thread(VllmEngine, make_spec(folder, **EXPERT_PARALLEL), torch.device("cpu"))
    try:
        await engine.llm.collective_rpc("prepare")
        assert not await engine._ignored_tensors()
        first, second = ({name for name in each["read"] if ".experts." in name} for each in engine.weights._layouts)
        assert len(first) == len(second) > 0 and first.isdisjoint(second)
        policy = Policy(folder)
        for version in (1, 2):
            await engine.update(version, policy.step(share=0.02))
    finally:
        await engine.close()


def test_what_vllm_would_compute_otherwise_or_cannot_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"has swiglu_limit: 1\.0, but vLLM always computes with 7\.0"):
        check_vllm_model(make_spec(write_family(tmp_path / "other", "gpt_oss"), rollout={"engine": "vllm"}))
    folder = write_family(tmp_path, "qwen3_next")
    with pytest.raises(UserError, match="only in bfloat16"):
        check_vllm_model(make_spec(folder, rollout={"engine": "vllm"}))
    with pytest.raises(UserError, match="has none on a CPU"):
        check_vllm_model(make_spec(folder, rollout=EXPERT_PARALLEL["rollout"]))
    check_vllm_model(make_spec(folder, **EXPERT_PARALLEL))
