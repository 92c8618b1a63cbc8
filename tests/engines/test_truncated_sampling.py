"""Top-p and top-k in training, from the engine to the trainer."""

from dataclasses import replace

import numpy as np
import pytest

from rljob.core.episode import LOSS_MASK, SAMPLING_MASK, SamplingParams
from rljob.errors import UserError
from rljob.producer.engines.vllm.launch import check_vllm_arguments, with_a_mask
from support.ranks import merged, run, train
from support.tiny import make_spec
from support.weight_versions import first_group


@pytest.mark.parametrize(("rollout", "most"), [({"topP": 0.6}, 200), ({"topK": 5, "topP": 0.9}, 5)])
async def test_the_trainer_agrees_with_the_engine(tiny_model, rollout, most):
    spec = make_spec(tiny_model, rollout=rollout | {"temperature": 0.7})
    group = await first_group(spec, 128)
    for episode in group.episodes:
        sampled = episode.column(LOSS_MASK)
        for token, mask in zip(episode.tokens[sampled], episode.column(SAMPLING_MASK)[sampled], strict=True):
            assert token in np.frombuffer(mask, np.int32) and len(mask) <= 4 * most
    (stats,) = run(spec, (train, [group]))
    assert merged(stats)["logprob_gap/max"] < 1e-4


def test_vllm_is_refused_where_it_cannot_return_masks():
    with pytest.raises(UserError, match="cannot return on a CPU"):
        check_vllm_arguments(make_spec(rollout={"topP": 0.9}))
    sampled = {"data": {"eval": [{"rows": [{"prompt": "?"}]}]}, "evaluation": {"temperature": 1}}
    with pytest.raises(UserError, match=r"Set evaluation\.topP or topK"):
        check_vllm_arguments(make_spec(rollout={"topK": 20}, producers={"gpus": 1}, **sampled))


def test_every_request_to_a_vllm_that_returns_masks_has_a_temperature_and_a_top_k():
    nucleus = SamplingParams(8, 0.7, top_p=0.9)
    assert with_a_mask(nucleus, 258) == replace(nucleus, top_k=258)
    assert with_a_mask(SamplingParams(8, 0), 258) == SamplingParams(8, 1, top_k=1)
