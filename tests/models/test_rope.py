"""RoPE scalings that change with the length are used only as far as they do not."""

import asyncio

import pytest
import torch

from rljob.core.episode import SamplingParams
from rljob.driver.preflight import preflight
from rljob.errors import GroupFailed, UserError
from rljob.models.families import rope_limit
from rljob.models.resolve import load_config
from rljob.producer.engines import start_engine
from rljob.producer.engines.base import Request
from rljob.producer.engines.vllm.launch import check_vllm_model
from rljob_api.job import Spec
from rljob_api.model import Model
from support.tiny import spec_fields, write_model
from support.weight_versions import Policy

ORIGINAL = 64
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [8.0] * 16}
DYNAMIC = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 48}
ROWS = {"train": [{"rows": [{"prompt": "x" * length, "answer": "1"} for length in (5, 10, 100)]}]}


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    settings = {"rope_parameters": dict(LONGROPE), "original_max_position_embeddings": ORIGINAL, "pad_token_id": 0}
    return write_model(tmp_path_factory.mktemp("phi"), "phi3", initializer_range=0.1, **settings)


def job(model, overrides=None, **sections):
    fields = spec_fields(model, data=ROWS, **sections)
    fields["model"]["configOverrides"] = overrides or {}
    return Spec.model_validate(fields)


@pytest.mark.parametrize(
    ("overrides", "context"),
    [
        ({}, ORIGINAL),
        ({"max_position_embeddings": 9000}, ORIGINAL),
        ({"max_position_embeddings": 50}, 50),
        ({"original_max_position_embeddings": 80}, 80),
        ({"rope_scaling": LONGROPE | {"short_factor": LONGROPE["long_factor"]}}, 1024),
    ],
)
def test_episodes_end_where_longrope_switches(phi, overrides, context):
    plan = preflight(job(phi, overrides), None)
    assert plan.context_length == context
    assert len(plan.data.train) == (3 if context == 1024 else 2)


def test_each_type_of_layer_counts(tmp_path):
    ropes = {"sliding_attention": {"rope_type": "default"}, "full_attention": DYNAMIC["rope_scaling"].copy()}
    kinds = {"layer_types": list(ropes), "rope_parameters": ropes}
    assert rope_limit(load_config(Model(name=write_model(tmp_path, "gemma3_text", **kinds)))).tokens == 1024


@pytest.mark.parametrize(
    ("rollout", "message"),
    [({"maxEpisodeTokens": 65}, "maxEpisodeTokens is 65"), ({"maxNewTokens": 64}, "maxNewTokens is 64")],
)
def test_asking_for_more_is_refused(phi, rollout, message):
    with pytest.raises(UserError, match=f"{message}, but the policy .* LongRoPE.* at most 64"):
        preflight(job(phi, rollout=rollout), None)
    assert preflight(job(phi, rollout=rollout | {"maxEpisodeTokens": 64}), None).context_length == 64


@pytest.mark.parametrize("part", ["reference", "critic"])
def test_a_reference_or_a_critic_limits_episodes_too(phi, tiny_model, part):
    for model, tokens in (({"name": phi}, ORIGINAL), ({"name": tiny_model, "configOverrides": DYNAMIC}, 48)):
        sections = {"algorithm": {"name": "ppo"}, part: {"model": model}}
        assert preflight(job(tiny_model, **sections), None).context_length == tokens
        with pytest.raises(UserError, match=f"the {part} .* at most {tokens}"):
            preflight(job(tiny_model, rollout={"maxEpisodeTokens": 100}, **sections), None)


@pytest.mark.parametrize("length", [65, -1, "8k"])
def test_vllm_may_not_be_given_a_length_that_selects_the_long_factors(phi, length):
    check_vllm_model(job(phi, rollout={"engineArgs": {"max_model_len": 64}}))
    with pytest.raises(UserError, match=f"max_model_len is {length}"):
        check_vllm_model(job(phi, rollout={"engineArgs": {"max_model_len": length}}))


async def test_a_long_request_does_not_change_a_short_one_beside_it(phi):
    engine = await start_engine(job(phi), torch.device("cpu"))
    requests = [Request(range(20, 20 + length), SamplingParams(20, 1.0), seed=0, ignore_end=True) for length in (5, 60)]
    completions = await asyncio.gather(*map(engine.generate, requests))
    with pytest.raises(GroupFailed, match="takes 1 to 63"):
        await engine.generate(Request(range(64), SamplingParams(1, 1.0), seed=0))
    await engine.close()
    assert [len(completion.tokens) for completion in completions] == [20, 4]
    assert max(map(Policy(phi).gap, requests, completions)) < 1e-4
