"""What both engines promise. Each is started once, and each test begins by giving it the weights that it needs."""

import asyncio
import logging
import os
import signal
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import pytest
import pytest_asyncio
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, GenerationConfig, TopKLogitsWarper, TopPLogitsWarper

from rljob.core.episode import SamplingParams, StopReason
from rljob.errors import GroupFailed, ProducerCrashed, UserError, WeightsLost, WorkerLost
from rljob.producer.engines.base import Request
from rljob.producer.engines.vllm.internals import core_process, record_errors, recorded_errors
from rljob.weights.sender import WeightSender
from support.tiny import make_spec, write_model
from support.vllm_weights import differing, start_open
from support.weight_versions import Policy, gaps_to_trainer, put_copy, whole_shards

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROMPT = list(range(20, 90))  # long enough for vLLM's prefix cache
CONTEXT = 512
TOKENIZER_END, CONFIG_END = 257, 200


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model with biases, which names a second end token and asks for sampling that the trainer would not mirror."""
    folder = write_model(tmp_path_factory.mktemp("model"), max_position_embeddings=CONTEXT, attention_bias=True)
    sampling = {"do_sample": True, "top_k": 2, "top_p": 0.1, "temperature": 0.2, "repetition_penalty": 2.0}
    GenerationConfig(eos_token_id=[CONFIG_END], **sampling).save_pretrained(folder)
    return folder


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=["transformers", "vllm"])
async def started(request, folder, missing):
    """The engine, and the first thing that it sampled."""
    if not find_spec(request.param):
        missing("vLLM", "run `make install`")
    engine = await start_open(make_spec(folder, rollout={"engine": request.param}))
    yield engine, await engine.generate(Request(PROMPT, SamplingParams(12, 0.7), seed=0))
    await engine.close()


@pytest.fixture
def engine(started):
    return started[0]


@pytest_asyncio.fixture(loop_scope="module")
async def policy(engine, folder):
    """At version 1, which the engine holds."""
    policy = Policy(folder)
    await engine.update(1, policy.step())
    return policy


async def generate(engine, requests):
    return await asyncio.gather(*map(engine.generate, requests))


async def publish(engine, policy, **options):
    await engine.update(policy.version + 1, policy.step(**options))


async def holds(engine, policy):
    """Whether the engine's weights are the policy's, bit for bit."""
    if hasattr(engine, "llm"):
        return not await differing(engine, policy)
    held = dict(engine.model.named_parameters())
    return all(torch.equal(held[name], tensor) for name, tensor in policy.weights().items())


async def test_a_new_engine_holds_the_base_model_as_version_0(started, folder):
    _, completion = started
    assert set(completion.versions) == {0}
    assert Policy(folder).gap(Request(PROMPT, SamplingParams(12, 0.7), seed=0), completion) < 1e-4


async def test_engine_and_trainer_agree_before_and_after_updates(engine, folder):
    assert max(await gaps_to_trainer(engine, folder)) < 1e-3


@pytest.mark.parametrize("temperature", [0, 0.6, 1.3])
async def test_logprobs_are_after_temperature_and_over_the_whole_vocabulary(engine, policy, temperature):
    requests = [Request(PROMPT, SamplingParams(12, temperature), seed) for seed in range(4)]
    completions = await generate(engine, requests)
    assert max(map(policy.gap, requests, completions)) < 1e-4
    tokens = completions[0].tokens
    logprobs = policy.logprobs(PROMPT, tokens, temperature)
    ranks = (logprobs > logprobs.gather(1, torch.tensor(tokens)[:, None])).sum(1)
    assert ranks.max() > 30 if temperature else ranks.max() == 0


@pytest.mark.parametrize(("top_k", "top_p"), [(3, 1.0), (0, 0.2), (20, 0.5)])
async def test_truncated_sampling_is_normalised_over_the_tokens_that_it_keeps(engine, policy, top_k, top_p):
    completion = await engine.generate(Request(PROMPT, SamplingParams(12, 0.7, top_p=top_p, top_k=top_k), seed=0))
    whole = policy.logprobs(PROMPT, completion.tokens, 0.7)
    kept = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or whole.shape[1])(None, whole)).log_softmax(-1)
    expected = kept.gather(1, torch.tensor(completion.tokens)[:, None])[:, 0]
    assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "model.layers.0.self_attn.v_proj.weight"])
async def test_an_update_reaches_the_tied_head_and_no_old_cache_outlives_it(engine, policy, name):
    request = Request(PROMPT, SamplingParams(8, 0.7), seed=0)
    before = await engine.generate(request)
    policy.model.get_parameter(name).mul_(-1.5)
    await publish(engine, policy, share=0)
    after = await engine.generate(request)
    assert policy.gap(request, after) < 1e-4 < 1e-2 < policy.gap(request, before)
    assert (set(before.versions), set(after.versions)) == ({1}, {2})


async def test_50_differences_end_at_the_published_weights_and_so_does_a_catch_up(engine, policy):
    policy.publisher = WeightSender(put_copy, max_deltas=50)
    await engine.update(2, chain := policy.step())
    for _ in range(50):
        chunks = policy.step(share=0.01)
        assert all(piece.gaps is not None for chunk in chunks for piece in chunk.slices)
        await engine.update(policy.version, chunks)
        chain = chain + chunks
    request = Request(PROMPT, SamplingParams(8, 0.7), seed=0)
    followed = await engine.generate(request)
    assert await holds(engine, policy) and policy.gap(request, followed) < 1e-4
    if hasattr(engine, "llm"):  # the CPU's kernels repack the matrices, which are therefore reloaded
        assert engine.weights.patched == {name for name in policy.weights() if "norm" in name}

    await engine.update(2, chain[:1])  # back to an older version
    assert set((await engine.generate(request)).versions) == {2} and not await holds(engine, policy)
    await engine.update(policy.version, chain)
    assert await holds(engine, policy) and await engine.generate(request) == followed


async def test_an_update_whose_trainer_was_lost_leaves_the_engine_able_to_go_back(engine, folder):
    def cut_short(chunks):
        yield from chunks[: len(chunks) // 2]
        raise WeightsLost

    lost = Policy(folder, chunk_bytes=2**14)
    await engine.update(1, lost.step())
    with pytest.raises(WeightsLost):
        await engine.update(2, cut_short(lost.step(share=0.2)))
    base = Policy(folder)
    await engine.update(0, base.publisher.capture(0, whole_shards(base.weights())).result().handles)
    assert await holds(engine, base)
    await publish(engine, base, share=0.1)
    assert await holds(engine, base)


async def test_a_running_request_goes_on_under_new_weights_and_each_token_keeps_its_version(engine, policy):
    # The last norm comes after all that is cached, so each token can be checked against a plain pass.
    request = Request(PROMPT, SamplingParams(300, 0), seed=0)
    running = asyncio.create_task(engine.generate(request))
    await engine.generate(Request(PROMPT, SamplingParams(3, 0), seed=0))
    policy.model.model.norm.weight *= 2
    await publish(engine, policy, share=0)
    completion = await running

    old = completion.versions.count(1)
    assert 3 <= old < 300 and completion.versions == [1] * old + [2] * (300 - old)
    new_logprobs = policy.logprobs(PROMPT, completion.tokens, 0).max(1).values.tolist()
    policy.model.model.norm.weight /= 2
    old_logprobs = policy.logprobs(PROMPT, completion.tokens, 0).max(1).values.tolist()
    assert completion.logprobs == pytest.approx([*old_logprobs[:old], *new_logprobs[old:]], abs=1e-4)


async def test_an_episodes_next_call_reuses_its_cache_unless_the_weights_have_changed(engine, policy):
    request = Request(PROMPT, SamplingParams(8, 1.0), seed=0, ignore_end=True, episode="one")
    cached = []
    for call in range(3):
        if call == 2:
            await publish(engine, policy)
        completion = await engine.generate(request)
        assert policy.gap(request, completion) < 1e-3
        cached.append(completion.cached_tokens)
        request = replace(request, tokens=[*request.tokens, *completion.tokens, 7, 8, 9])
    assert cached[0] == cached[2] == 0 and 64 <= cached[1] <= 77  # vLLM keeps whole blocks


async def test_the_seed_alone_decides_a_sample(engine, policy):
    requests = [Request(PROMPT, SamplingParams(12, 1.0), seed) for seed in (0, 1, 2, 2**64 - 1)]
    together = [completion.tokens for completion in await generate(engine, requests)]
    assert len(set(map(tuple, together))) == 4
    assert (await engine.generate(requests[2])).tokens == together[2]


@pytest.mark.parametrize("end", [TOKENIZER_END, CONFIG_END])
async def test_either_end_token_ends_a_request_and_is_kept(engine, policy, end):
    embedding = policy.model.get_input_embeddings().weight
    embedding[end] = 3 * embedding[policy.logprobs(PROMPT, [0], 0).argmax()]
    await publish(engine, policy, share=0)
    completion = await engine.generate(Request(PROMPT, SamplingParams(5, 0), seed=0))
    assert (completion.tokens, completion.stop_reason) == ([end], StopReason.END)


async def test_a_stop_text_of_several_tokens_ends_a_request_and_is_kept(engine, policy, folder):
    request = Request(PROMPT, SamplingParams(40, 1.0), seed=3)
    tokens = (await engine.generate(request)).tokens
    pairs = [AutoTokenizer.from_pretrained(folder).decode(tokens[n - 2 : n]) for n in range(2, len(tokens))]
    index, text = next((index, text) for index, text in enumerate(pairs) if len(text) == 2 and text.isascii())
    completion = await engine.generate(replace(request, sampling=SamplingParams(40, 1.0, ["never written", text])))
    assert (completion.tokens, completion.stop_reason) == (tokens[: index + 2], StopReason.STOP_TEXT)


async def test_length_limits(engine, policy):
    short, full = await generate(
        engine, [Request([5], SamplingParams(3, 0), seed=0), Request([5] * (CONTEXT - 2), SamplingParams(3, 0), seed=0)]
    )
    assert (len(short.tokens), short.stop_reason) == (3, StopReason.MAX_NEW_TOKENS)
    assert (len(full.tokens), full.stop_reason) == (2, StopReason.MAX_EPISODE_TOKENS)


async def test_vllm_says_when_its_cache_holds_less_than_an_episode(caplog, missing):
    if not find_spec("vllm"):
        missing("vLLM", "run `make install`")
    from rljob.producer.engines.vllm.launch import check_room

    check_room(make_spec(rollout={"maxEpisodeTokens": 9000}), fitted=4096, context=4096)
    with pytest.raises(UserError, match=r"maxEpisodeTokens is 2048, but .* only 1,024"):
        check_room(make_spec(rollout={"maxEpisodeTokens": 2048}), fitted=1024, context=4096)
    assert not caplog.text
    check_room(make_spec(), fitted=1024, context=4096)
    assert "only 1,024 tokens" in caplog.text


async def test_bad_and_cancelled_requests_leave_the_others_alone(engine, policy):
    good = Request(PROMPT, SamplingParams(20, 0.7), seed=0)
    cancelled = asyncio.create_task(engine.generate(Request(PROMPT, SamplingParams(400, 0), seed=0)))
    running = asyncio.create_task(engine.generate(good))
    await engine.generate(Request(PROMPT, SamplingParams(1, 0), seed=0))
    cancelled.cancel()
    for change in ({"tokens": []}, {"tokens": [5] * CONTEXT}, {"tokens": [9999]}, {"sampling": SamplingParams(0, 0.7)}):
        with pytest.raises(GroupFailed):
            await engine.generate(replace(good, **change))
    assert policy.gap(good, await running) < 1e-4
    assert cancelled.cancelled()


async def test_a_measurement_can_go_past_the_end_token(engine, policy):
    requests = [Request(PROMPT, SamplingParams(200, 2.0), seed, ignore_end=True) for seed in range(4)]
    completions = await generate(engine, requests)
    assert {len(each.tokens) for each in completions} == {200}
    assert any({TOKENIZER_END, CONFIG_END} & set(each.tokens[:-1]) for each in completions)


@pytest.mark.parametrize("keep_weights", [True, False])
async def test_an_engine_wakes_with_its_weights_and_takes_a_difference(engine, policy, keep_weights):
    request = Request(PROMPT, SamplingParams(8, 0.7), seed=0)
    sleep = partial(engine.sleep, keep_weights)
    for change in (sleep, sleep, engine.wake, engine.wake):
        await change()
    assert policy.gap(request, await engine.generate(request)) < 1e-4
    await sleep()
    with pytest.raises(WorkerLost, match="while it slept"):
        await engine.generate(request)
    await engine.wake()
    await publish(engine, policy, share=0.02)
    assert await holds(engine, policy)
    assert policy.gap(request, await engine.generate(request)) < 1e-4


async def test_more_prompt_tokens_than_one_pass_takes(engine, policy):
    requests = [Request([seed, *PROMPT * 7], SamplingParams(2, 0.7), seed) for seed in range(12)]
    assert max(map(policy.gap, requests, await generate(engine, requests))) < 1e-4


async def test_the_trial_at_start_up_notices_what_a_patch_misses_and_what_a_sleep_loses(engine, folder, caplog):
    """Spoils the model, so no later test may compare log-probabilities."""
    if not hasattr(engine, "llm"):
        pytest.skip("the transformers engine runs the trainer's own class")
    spec = make_spec(folder, producers={"colocate": True})
    await engine._ignored_tensors()  # back to the model's files
    await engine._try_reloading(spec)
    assert engine.weights.patched and not caplog.text

    await engine.llm.collective_rpc("overlook_kernels")
    await engine._try_reloading(spec)
    assert not engine.weights.patched and "so each update is reloaded" in caplog.text

    await engine.llm.collective_rpc("lose_rotations_in_sleep")
    with pytest.raises(Exception, match="a reload does not bring the same model back"):
        await engine._try_reloading(spec)


async def test_a_tensor_that_the_model_has_no_place_for_is_noticed(engine, policy, tmp_path):
    if not hasattr(engine, "llm"):
        pytest.skip("the transformers engine runs the trainer's own class")
    ignored = "model.layers.1.mlp.down_proj.bias"
    tensors = policy.weights() | {ignored: torch.ones(128)}
    save_file(tensors, file := str(tmp_path / "model.safetensors"))
    policy.model.config.save_pretrained(tmp_path)
    engine._trained_keys = dict.fromkeys(sorted(tensors), file)
    assert await engine._ignored_tensors() == {ignored}


async def test_vllm_is_told_the_longrope_scale_that_transformers_uses(tmp_path, missing):
    if not find_spec("vllm"):
        missing("vLLM", "run `make install`")
    from rljob.producer.engines.vllm.launch import _config_changes

    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [8.0] * 16, "attention_factor": 1.5}
    model = make_spec(write_model(tmp_path, rope_parameters=rope | {"original_max_position_embeddings": 64})).model
    assert _config_changes(model)["rope_parameters"]["short_mscale"] == 1.5


async def test_the_exception_that_a_process_logs_reaches_its_producer(tmp_path, request):
    request.addfinalizer(partial(logging.setLogRecordFactory, logging.getLogRecordFactory()))
    record_errors(str(tmp_path))
    log = logging.getLogger("some.library")
    log.error("No exception")
    assert recorded_errors(str(tmp_path)) == ""
    log.error("A fatal error", exc_info=RuntimeError("no kernel\nimage"))
    assert recorded_errors(str(tmp_path)) == "RuntimeError: no kernel image"


async def test_when_the_engine_breaks_every_caller_hears_of_it(engine, policy):
    """Ends the engine, so it comes last."""
    running = asyncio.create_task(engine.generate(Request(PROMPT, SamplingParams(400, 0), seed=0)))
    await engine.generate(Request(PROMPT, SamplingParams(1, 0), seed=0))
    if hasattr(engine, "llm"):
        os.kill(core_process(engine.llm).pid, signal.SIGKILL)
    else:
        policy.step(share=0.02)  # the next difference follows one that the engine never saw
    for call in (
        publish(engine, policy, share=0.02),
        running,
        engine.generate(Request(PROMPT, SamplingParams(1, 0), seed=0)),
    ):
        with pytest.raises(ProducerCrashed, match="signal 9" if hasattr(engine, "llm") else "a difference from other"):
            await asyncio.wait_for(call, 30)
