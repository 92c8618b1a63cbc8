"""vLLM's fast paths for new weights: patches where its parameters keep their layout, and its own LoRA adapters."""

import asyncio
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from rljob.core.episode import SamplingParams
from rljob.producer.engines import start_engine
from rljob.producer.engines.base import Request
from rljob.producer.engines.vllm.internals import device_type
from rljob_api.model import Lora
from support.tiny import make_spec, write_model
from support.vllm_weights import differing, start_open
from support.weight_versions import LoraPolicy, Policy

REQUEST = Request(list(range(20, 90)), SamplingParams(8, 0.7), seed=0)
ON_A_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def vllm(request, missing):
    if request.node.get_closest_marker("gpu") and not (find_spec("vllm") and device_type() == "cuda"):
        pytest.skip("needs vLLM's build for GPUs")
    if not find_spec("vllm"):
        missing("vLLM", "run `make install`")


def with_model(spec, **fields):
    return spec.model_copy(update={"model": spec.model.model_copy(update=fields)})


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", ON_A_GPU])
async def test_patches_leave_the_trainers_bits_in_fused_split_padded_and_tied_layers(device, tmp_path, caplog):
    ranks = 2 if device == "cpu" else min(2, torch.cuda.device_count())
    folder = write_model(tmp_path, "qwen2", num_key_value_heads=1)  # which both ranks hold
    producers = {"colocate": True, "parallelism": {"tensor": ranks}}
    spec = make_spec(folder, rollout={"engine": "vllm"}, producers=producers, consumers={"gpus": ranks})
    engine = await start_open(with_model(spec, dtype="bfloat16"), device, unpacked=True)
    policy = Policy(folder, torch.bfloat16, max_deltas=60)
    try:
        await engine.sleep()
        await engine.wake()
        assert policy.gap(REQUEST, await engine.generate(REQUEST)) < 0.1  # from the model's files

        for version in range(1, 52):
            await engine.update(version, policy.step(share=0.005))
        assert engine.weights.patched == policy.weights().keys()
        assert not await differing(engine, policy)
        assert policy.gap(REQUEST, await engine.generate(REQUEST)) < 0.1

        skipped = [chunk for _ in range(3) for chunk in policy.step(share=0.005)]
        with mock.patch("rljob.producer.engines.vllm.weights.MAX_PATCH_BYTES", skipped[0].size * 1.5):
            await engine.update(policy.version, iter(skipped))  # too many for patches, from midway through
        assert engine.weights.patched and not await differing(engine, policy)

        for keep_weights in (True, False):
            await engine.sleep(keep_weights)
            await engine.wake()
            await engine.update(policy.version + 1, policy.step(share=0.005))
            assert not await differing(engine, policy)
        assert "checksum" not in caplog.text

        await engine.llm.collective_rpc("spoil", args=("model.layers.1.self_attn.qkv_proj.weight", ranks - 1))
        for _ in range(2):
            await engine.update(policy.version + 1, policy.step(share=0.001))
            assert not await differing(engine, policy)
        assert caplog.text.count("model.layers.1.self_attn.v_proj.weight did not match the trainer's checksum") == 1
        assert not engine.weights.patched
    finally:
        await engine.close()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", ON_A_GPU])
async def test_an_adapter_is_served_as_the_trainer_computes_it(device, tiny_model, caplog):
    dtype, tolerance = ("float32", 1e-4) if device == "cpu" else ("bfloat16", 0.05)
    spec = make_spec(tiny_model, rollout={"engine": "vllm", "mergeLora": False})
    lora = Lora(rank=5, alpha=15, targetModules=["k_proj", "o_proj", "up_proj", "down_proj"])
    spec = with_model(spec, lora=lora, dtype=dtype)
    engine, policy = await start_engine(spec, torch.device(device)), LoraPolicy(spec.model)
    try:
        assert engine.adapter and "merged" not in caplog.text
        assert policy.gap(REQUEST, await engine.generate(REQUEST)) < tolerance

        # The last layer's MLP comes after all that is cached, so each token can be checked against a plain pass.
        request = Request(REQUEST.tokens, SamplingParams(300, 0), seed=0, ignore_end=True)
        running = asyncio.create_task(engine.generate(request))
        await engine.generate(Request(REQUEST.tokens, SamplingParams(3, 0), seed=0))
        await engine.update(1, policy.step(only="layers.1.mlp"))
        completion = await running
        old = completion.versions.count(0)
        assert 3 <= old < 300 and completion.versions == [0] * old + [1] * (300 - old)
        chosen = torch.tensor(completion.tokens)[:, None]
        before, after = (
            each.logprobs(request.tokens, completion.tokens, 0).gather(1, chosen)[:, 0].tolist()
            for each in (Policy(tiny_model), policy)
        )
        assert completion.logprobs == pytest.approx(before[:old] + after[old:], abs=tolerance)
        assert after != pytest.approx(before, abs=2 * tolerance)

        for version in range(2, 6):  # the same prompt each time, so an old prefix cache would show
            await engine.update(version, policy.step(share=0.2))
            completion = await engine.generate(REQUEST)
            assert set(completion.versions) == {version} and policy.gap(REQUEST, completion) < tolerance
        assert engine.weights.staging.memory is None
    finally:
        await engine.close()


async def test_an_adapter_that_vllm_cannot_serve_is_merged_with_a_notice(tiny_model, monkeypatch, caplog):
    from rljob.producer.engines.vllm.engine import VllmEngine

    as_asked = VllmEngine._start_as_asked

    async def unless_merged(spec, device):
        return "merged" if spec.rollout.merge_lora else await as_asked(spec, device)

    monkeypatch.setattr(VllmEngine, "_start_as_asked", unless_merged)
    spec = with_model(make_spec(tiny_model, rollout={"engine": "vllm", "mergeLora": False}), lora=Lora(rank=513))
    assert await VllmEngine.start(spec, torch.device("cpu")) == "merged"
    assert "it is merged at each update: it takes ranks of up to 512" in caplog.text


def test_an_adapter_that_does_less_than_the_merged_one_fails_its_trial(tiny_model, tmp_path):
    from rljob.producer.engines.vllm.adapter import ServedAdapter

    model = with_model(make_spec(tiny_model), lora=Lora(), dtype="bfloat16").model
    adapter = ServedAdapter(model, torch.device("cpu"), str(tmp_path))
    base, merged = torch.zeros(8), torch.ones(8)
    adapter.judge_trial(base, merged + 0.05, merged)
    for served in (base, merged / 2, merged * torch.nan):
        with pytest.raises(ValueError, match="a trial adapter"):
            adapter.judge_trial(base, served, merged)
