"""What is particular to the transformers engine. test_engines.py holds what both engines promise."""

import asyncio
import logging
from dataclasses import replace

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rljob.core.episode import SamplingParams
from rljob.errors import GroupFailed, ProducerCrashed, UserError, WorkerLost
from rljob.models.resolve import resolve_model
from rljob.producer.engines import engine_name, start_engine
from rljob.producer.engines.base import Request
from rljob.producer.engines.transformers.batch import sample
from rljob_api.model import Model
from support.tiny import make_spec, write_model
from support.weight_versions import Policy, gaps_to_trainer, whole_shards

MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
BATCHED = {
    "llama": {"tie_word_embeddings": False},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "mistral": {"sliding_window": 8},
    "gemma3_text": {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_moe": {"num_experts": 4, **MOE},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_neox": {},
    "gemma2": {"attn_logit_softcapping": 0.05},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
    "qwen3_5_text": {},
    "qwen3_next": {},
}
PLAIN = {"lfm2": {"layer_types": ["conv", "full_attention"]}}


@pytest.fixture
async def start(tiny_model):
    engines = []

    async def start(folder=tiny_model, device="cpu", dtype="float32", rollout=(), **arguments):
        rollout = dict(rollout, engine="transformers", engineArgs=arguments)
        spec = make_spec(model=str(folder), rollout=rollout)
        spec = spec.model_copy(update={"model": spec.model.model_copy(update={"dtype": dtype})})
        engines.append(await start_engine(spec, torch.device(device)))
        return engines[-1]

    yield start
    for engine in engines:
        await engine.close()


def mixed_requests():
    """Three groups, whose rows end at different times and outgrow the cache's first block."""
    prompts = [range(3, 8), range(20, 80), range(100, 121)]
    return [
        Request(list(prompt), SamplingParams(3 + 5 * n, 0.7), seed=len(prompt) + n, episode=(prompt, n))
        for prompt in prompts
        for n in range(3)
    ]


def next_call(request, completion):
    return replace(request, tokens=[*request.tokens, *completion.tokens, 7, 8, 9])


async def generate(engine, requests):
    return await asyncio.gather(*map(engine.generate, requests))


def watch(engine):
    """The (rows, tokens) of each pass through the model, from now on."""
    passes = []
    engine.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].shape))
    return passes


@pytest.mark.parametrize("family", BATCHED | PLAIN)
async def test_each_family_matches_its_own_forward_pass_through_updates(family, start, tmp_path, caplog):
    folder = write_model(tmp_path, family, **(BATCHED | PLAIN)[family])
    with caplog.at_level(logging.WARNING):
        engine, policy = await start(folder, max_batch_size=7), Policy(folder)
    assert ("one sequence at a time" in caplog.text) == (family in PLAIN)
    await engine.update(2, policy.step() + policy.step(share=0.1))
    requests = mixed_requests()
    completions = await generate(engine, requests)
    assert max(map(policy.gap, requests, completions)) < 1e-4
    later = list(map(next_call, requests, completions))
    replies = await generate(engine, later)
    assert max(map(policy.gap, later, replies)) < 1e-4
    assert family in PLAIN or [each.cached_tokens for each in replies] == [len(call.tokens) - 4 for call in later]


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
async def test_the_trainers_names_reach_fused_experts(family, start, tmp_path):
    folder = write_model(tmp_path, family, **BATCHED[family])
    assert max(await gaps_to_trainer(await start(folder), folder)) < 1e-3


@pytest.mark.parametrize("rollout", [{}, {"patchWeights": False}, {"discardWeights": False}])
async def test_weights_that_left_the_device_come_back_at_the_newest_version(start, tmp_path, rollout):
    folder = write_model(tmp_path, "gpt_oss", **BATCHED["gpt_oss"])
    engine, policy = await start(folder, rollout=rollout), Policy(folder)
    for version in range(1, 6):
        if version > 1:
            await engine.sleep()
            await engine.wake()
        if version % 2:  # the update then finds the weights on the device
            request = Request([1, 2, 3], SamplingParams(2, 0.7), seed=0)
            assert policy.gap(request, await engine.generate(request)) < 1e-4
        await engine.update(version, policy.step(share=0.1))
        assert all(map(torch.equal, engine.model.parameters(), policy.model.parameters()))


async def test_a_patch_that_fails_its_checksum_is_reloaded_or_ends_the_engine(start, tiny_model, caplog):
    with_copy, without, policy = await start(), await start(), Policy(tiny_model)
    await with_copy.sleep()
    await with_copy.wake()
    snapshot, delta = policy.step(), policy.step(share=0.001)
    for engine in (with_copy, without):
        await engine.update(1, snapshot)
        engine.model.model.norm.weight.data[1:] += 1
    await with_copy.update(2, delta)
    assert "model.norm.weight did not match the trainer's checksum. The engine reloads" in caplog.text
    assert all(map(torch.equal, with_copy.model.parameters(), policy.model.parameters()))
    with pytest.raises(ProducerCrashed, match=r"model\.norm\.weight did not match"):
        await without.update(2, delta)


async def test_it_refuses_to_serve_an_adapter_unmerged():
    spec = make_spec(rollout={"engine": "transformers", "mergeLora": False})
    with pytest.raises(UserError, match=r"rollout\.mergeLora is false"):
        engine_name(spec.model_copy(update={"model": Model(name="unused", lora={})}))


async def test_a_model_without_a_standard_cache_is_refused(start, tmp_path):
    with pytest.raises(UserError, match="cannot decode a MambaForCausalLM"):
        await start(write_model(tmp_path, "mamba"))


async def test_version_0_has_the_adapter_that_training_goes_on_from(tiny_model, tmp_path):
    import peft

    policy, request = Policy(tiny_model), Request([1, 2, 3], SamplingParams(8, 0.7), seed=0)
    settings = peft.LoraConfig(r=2, target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    policy.model = peft.get_peft_model(policy.model, settings)
    policy.model.save_pretrained(tmp_path)
    model = resolve_model(Model(name=tiny_model, lora={"path": str(tmp_path)}))
    engine = await start_engine(make_spec().model_copy(update={"model": model}), torch.device("cpu"))
    completion = await engine.generate(request)
    await engine.close()
    assert policy.gap(request, completion) < 1e-4 < Policy(tiny_model).gap(request, completion)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1)])
async def test_on_a_gpu(start, tiny_model, dtype, tolerance):
    engine, policy = await start(device="cuda", dtype=dtype), Policy(tiny_model, getattr(torch, dtype), "cuda")
    await engine.update(2, policy.step() + policy.step(share=0.1))
    assert all(map(torch.equal, engine.model.parameters(), policy.model.parameters()))
    requests = mixed_requests()
    assert max(map(policy.gap, requests, await generate(engine, requests))) < tolerance

    awake = torch.cuda.memory_allocated()
    await engine.sleep()
    assert awake - torch.cuda.memory_allocated() >= sum(each.nbytes for each in policy.model.parameters())
    await engine.wake()
    await engine.update(3, policy.step(share=0.1))
    assert max(map(policy.gap, requests, await generate(engine, requests))) < tolerance


async def test_a_prompt_is_computed_once_and_finished_rows_leave(start):
    engine = await start()
    passes = watch(engine)
    await generate(engine, [Request(range(10), SamplingParams(length, 0), seed=0) for length in (2, 3, 4)])
    assert passes == [(1, 10), (3, 1), (2, 1), (1, 1)]


@pytest.mark.parametrize("bound", [{"max_batch_size": 4}, {"max_batch_tokens": 4 * 64}])
async def test_the_batch_keeps_its_bound_and_groups_stay_together_if_they_can(start, bound):
    engine = await start(**bound)
    passes = watch(engine)
    await generate(
        engine, [Request(range(size + 10), SamplingParams(2, 0), seed=0) for size in (3, 2, 5) for _ in range(size)]
    )
    assert passes == [(1, 13), (3, 1), (1, 12), (2, 1), (1, 15), (4, 1), (1, 15), (1, 1)]


async def test_a_rows_recurrent_state_counts_against_the_cache(start, tmp_path):
    """A state weighs as much as 38 tokens, so the cache has room for two rows of 64 tokens, and not for four."""
    engine = await start(write_model(tmp_path, "qwen3_5_text"), max_batch_tokens=256)
    passes = watch(engine)
    await generate(engine, [Request(range(10), SamplingParams(2, 0), seed=0)] * 4)
    assert passes == [(1, 10), (2, 1)] * 2


async def test_a_call_computes_only_its_new_tokens_and_kept_caches_give_way_to_running_rows(start):
    engine = await start(max_batch_tokens=64 + 2 * 21)
    firsts = [Request(range(n, n + 20), SamplingParams(2, 0), seed=0, episode=n) for n in range(3)]
    firsts.append(replace(firsts[0], episode=None))
    later = [next_call(request, await engine.generate(request)) for request in firsts]
    passes = watch(engine)
    assert (await engine.generate(later[2])).cached_tokens == 21
    assert passes == [(1, 4), (1, 1)]
    assert [(await engine.generate(later[index])).cached_tokens for index in (0, 3)] == [0, 0]


async def test_no_cache_is_kept_through_a_sleep_or_used_for_other_tokens(start):
    engine = await start()
    request = Request(range(20), SamplingParams(2, 0), seed=0, episode=1)
    later = next_call(request, await engine.generate(request))
    assert not (await engine.generate(replace(later, tokens=[5, *later.tokens[1:]]))).cached_tokens
    await engine.sleep(keep_weights=True)
    await engine.wake()
    assert not (await engine.generate(later)).cached_tokens


async def test_requests_of_one_turn_repeat_bit_for_bit(start):
    first, second = await start(max_batch_size=7), await start(max_batch_size=7)
    await second.generate(Request([1, 2], SamplingParams(5, 1.0), seed=0))
    assert await generate(first, mixed_requests()) == await generate(second, mixed_requests())


async def test_a_request_joins_a_running_batch_and_a_cancelled_one_leaves(start):
    engine = await start(max_batch_size=2)
    passes = watch(engine)
    long = asyncio.create_task(engine.generate(Request([5], SamplingParams(1000, 0), seed=0)))
    await engine.generate(Request([6], SamplingParams(2, 0), seed=0))
    await engine.generate(Request([7], SamplingParams(2, 0), seed=0))
    assert not long.done()
    long.cancel()
    await generate(engine, [Request([8], SamplingParams(2, 0), seed=0)] * 2)
    assert passes[-1] == (2, 1) and len(passes) < 20


async def test_logits_that_are_not_finite_fail_only_their_request(start, tmp_path):
    engine = await start(write_model(tmp_path, tie_word_embeddings=False))
    engine.model.get_input_embeddings().weight[9] = torch.nan
    requests = [
        Request([1] * 40 + [9], SamplingParams(4, 1.0), seed=0),
        Request([1], SamplingParams(30, 0), seed=0),
        Request([2] * 25, SamplingParams(30, 0), seed=0),
    ]
    bad, *good = await asyncio.gather(*map(engine.generate, requests), return_exceptions=True)
    assert isinstance(bad, GroupFailed)
    assert [len(completion.tokens) for completion in good] == [30, 30]


async def test_a_crash_fails_every_request_instead_of_hanging(start):
    engine = await start()
    engine.model.register_forward_pre_hook(lambda *_: 1 / 0)
    results = await asyncio.gather(*map(engine.generate, mixed_requests()), return_exceptions=True)
    assert all(isinstance(result, WorkerLost) and "ZeroDivisionError" in str(result) for result in results)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop("model.embed_tokens.weight"), "lacks model.embed_tokens.weight"),
        (lambda weights: weights.update(extra=torch.ones(3)), "has no extra"),
    ],
)
async def test_weights_of_another_model_are_refused_and_end_the_engine(start, tiny_model, change, message):
    engine, policy = await start(), Policy(tiny_model)
    change(weights := policy.weights())
    with pytest.raises(WorkerLost, match=message):
        await engine.update(1, policy.publisher.capture(1, whole_shards(weights)).result().handles)
    with pytest.raises(WorkerLost):
        await engine.generate(Request([1], SamplingParams(1, 1.0), seed=0))


def test_sampling_follows_the_tempered_distribution():
    logits = torch.tensor([2.0, -torch.inf, 0.0, 1.0, -torch.inf])
    tokens, logprobs, _ = sample(
        logits.expand(1000, -1), [SamplingParams(1, 0.7)] * 1000, [n / 1000 for n in range(1000)]
    )
    expected = (logits / 0.7).softmax(-1)
    assert torch.allclose(torch.tensor(tokens).bincount(minlength=5) / 1000, expected, atol=1.1e-3)
    assert torch.allclose(torch.tensor(logprobs), expected.log()[tokens])


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (0, 0.6), (20, 0.8), (1000, 1e-9)])
def test_top_k_and_top_p_keep_the_tokens_that_transformers_keeps(top_k, top_p):
    logits = torch.randn(1, 50, generator=torch.Generator().manual_seed(0))
    kept = TopKLogitsWarper(top_k or 50)(None, logits / 0.7)
    expected = TopPLogitsWarper(top_p)(None, kept).softmax(-1)[0]
    settings = [SamplingParams(1, 0.7, top_p=top_p, top_k=top_k)] * 1000
    tokens, logprobs, _ = sample(logits.expand(1000, -1), settings, [n / 1000 for n in range(1000)])
    assert torch.allclose(torch.tensor(tokens).bincount(minlength=50) / 1000, expected, atol=1.1e-3)
    assert torch.allclose(torch.tensor(logprobs), expected.log()[tokens], atol=1e-6)
