"""What a memory plan chooses, and that a step is the same under any."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rljob.consumer.memory import MemoryPlan, RankMemory, plan_memory
from rljob.core.batching import StepSizes
from rljob.models.transfer import to_device
from support.memory import count_collectives, start_with_a_lossy_sync, train_without_an_mlp_at_first
from support.ranks import assert_close, layout, make_groups, merged, notices, run, save, saved_tensors, with_model
from support.tiny import make_spec

GIB = 2**30
SIZES = StepSizes(budget=16384, largest=16384, longest=2000, keys_per_token=1.5)
# The sizes of Qwen3-8B, which the tiny model's config takes as overrides.
LARGE = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32}
LARGE |= {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936, "tie_word_embeddings": False}


@pytest.fixture
def large(tiny_model):
    def spec(gpus=8, **training):
        return with_model(make_spec(tiny_model, consumers={"gpus": gpus}, training=training), configOverrides=LARGE)

    return spec


def test_more_room_is_spent_on_speed_and_never_exceeded(large):
    memory = RankMemory(large())
    plans = {room: memory.plan(room * GIB, SIZES) for room in (40, 80, 140, 200)}
    assert all(memory.room_for(plan, SIZES) <= room * GIB for room, plan in plans.items())
    assert plans[40].recomputed_layers > 18 > plans[80].recomputed_layers
    assert plans[200] == plan_memory(large(), 200 * GIB) == MemoryPlan(16384, 0, True, True)


def test_a_long_episode_is_recomputed_and_a_small_step_is_not(large):
    memory = RankMemory(large())
    assert memory.plan(80 * GIB, replace(SIZES, largest=60_000, longest=60_000)).recomputed_layers > 30
    assert memory.plan(80 * GIB, replace(SIZES, largest=1000, longest=500)).recomputed_layers == 0


def test_what_the_manifest_sets_is_kept(large):
    def plan(room, **training):
        return plan_memory(large(**training), room * GIB)

    assert plan(200, activationCheckpointing=True).recomputed_layers == 36
    assert plan(10, activationCheckpointing=False).recomputed_layers == 0
    assert plan(10, maxTokensPerMicrobatch=9000).microbatch_tokens == 9000
    assert plan(200, syncEveryMicrobatch=True) == MemoryPlan(16384, 0, False, False)
    assert plan(10, syncEveryMicrobatch=False).keeps_gradients
    assert plan_memory(large(gpus=0), None) == MemoryPlan(1024, 0, False, False)


def test_running_out_again_and_again_ends_at_the_leanest_plan(large):
    memory = RankMemory(large(maxTokensPerMicrobatch=16384))
    plans = [memory.plan(200 * GIB, SIZES)]
    while room := memory.room_after(plans[-1], SIZES):
        plans.append(memory.plan(room, SIZES, has_run_out=True))
    rooms = [memory.room_for(plan, SIZES) for plan in plans]
    assert rooms == sorted(rooms, reverse=True) and len(set(plans)) == len(plans) < 16
    assert plans[-1] == MemoryPlan(1024, 36, False, False)


@pytest.mark.parametrize(
    "split", [{}, {"data": 2}, pytest.param({"tensor": 2, "pipeline": 2}, marks=pytest.mark.slow)], ids=str
)
def test_deferring_gathers_and_reduces_once_with_the_same_float32_gradient(model, tmp_path, split):
    found = {}
    for syncs in (True, False):
        training = {"maxTokensPerMicrobatch": 32, "syncEveryMicrobatch": syncs}
        spec = with_model(make_spec(model("llama"), consumers=layout(**split), training=training), dtype="bfloat16")
        actions = (count_collectives, make_groups()), (train_without_an_mlp_at_first, make_groups(1), 2)
        (found[syncs], *_), stats, _, told = run(spec, *actions, (save, tmp_path / str(syncs)), (notices,))
        assert merged(stats)["microbatches"] > 3 and not told[0]
    if "data" in split:
        assert found[False] == 2 * 3 and found[True] >= 2 * 8  # two layers and the rest
    assert_close(*(saved_tensors(tmp_path / each, suffix="/exp_avg") for each in ("True", "False")), 1e-5)


def test_deferring_that_loses_gradients_is_given_up_with_a_notice(model):
    spec = with_model(make_spec(model("llama"), training={"syncEveryMicrobatch": False}), dtype="bfloat16")
    (((told, plan),),) = run(spec, (start_with_a_lossy_sync, make_groups()))
    assert "for every micro-batch" in told[0] and "gradients otherwise differ" in told[0]
    assert not plan.keeps_gradients and not plan.keeps_weights


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_arrays_of_any_kind_reach_a_device_as_separate_tensors(device):
    arrays = [
        np.arange(3),
        np.zeros((0, 4), np.float32),
        np.array([True]),
        np.arange(6, dtype=np.int16).reshape(2, 3).T,
    ]
    tensors = to_device(torch.device(device), *arrays)
    for tensor, array in zip(tensors, arrays, strict=True):
        np.testing.assert_array_equal(tensor.cpu().numpy(), array, strict=True)
    product = torch.ones(3, device=device, requires_grad=True) * tensors[0]
    tensors[3].zero_()
    product.sum().backward()
