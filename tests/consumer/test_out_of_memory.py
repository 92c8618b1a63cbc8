"""A step that runs out of memory is tried again with less, and is the same step."""

import numpy as np
import pytest

from rljob.errors import RanksOutOfStep, is_out_of_memory
from support.episodes import episode_of
from support.memory import plan, train_and_fail, train_in_rooms, train_under_cap
from support.ranks import assert_close, layout, make_groups, merged, run, save, saved_tensors, train, with_model
from support.tiny import make_spec, write_model

PPO = {"algorithm": {"name": "ppo"}, "critic": {"learningRate": 1e-3}}


def retries(all_stats):
    return all_stats[0].flatten()["memory/retries"]


def assert_same_step(folder, found, expected, models=("policy",), tolerance=1e-4):
    """Compares the stats, and the momentum in the checkpoints `found` and `expected`."""
    for name in models:
        momenta = (saved_tensors(folder / each, name, "/exp_avg") for each in ("found", "expected"))
        assert_close(*momenta, tolerance)
    found, expected = merged(found), merged(expected)
    for name in ("microbatches", "tokens/packed", "flops/step"):  # smaller micro-batches repeat more prompts
        assert found.pop(name) >= expected.pop(name)
    assert found == pytest.approx(expected, rel=tolerance, abs=tolerance)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_that_the_kernel_refuses_memory_has_the_same_gradient(tmp_path, ranks):
    """An MLP's activation is 32 MB for a rank's 1,024 tokens. The last rank gets room for four."""
    sizes = {"hidden_size": 3, "head_dim": 8, "intermediate_size": 2**13}  # too narrow for oneDNN, whose failures last
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "initializer_range": 0.1}
    folder = write_model(tmp_path / "model", **sizes)
    spec = make_spec(folder, consumers=layout(ranks), training={"maxTokensPerMicrobatch": 1100})
    random = np.random.default_rng(0)
    groups = make_groups(count=2 * ranks, samples=8)
    for group in groups:
        tokens = random.integers(258, size=(8, 64))
        group.episodes = [episode_of(each, [-5.6] * 64, [0] * 64, reward=random.random()) for each in tokens]
    warm_up = train, make_groups(count=1), 1

    _, expected, _ = run(spec, warm_up, (train, groups, 2), (save, tmp_path / "expected"))
    capped = train_under_cap, groups, 2, ranks - 1, 128 * 2**20
    # The next step has no cap, since what one leaves depends on how much of the heap happens to be free.
    actions = warm_up, capped, (save, tmp_path / "found"), (plan,), (train, groups, 3), (plan,)
    _, found, _, plans, later, later_plans = run(spec, *actions)
    assert_same_step(tmp_path, found, expected)
    assert retries(found) > 0 and retries(later) == 0
    assert later_plans == plans  # it starts with the leaner plan
    assert len(set(plans)) == 1 and plans[0].microbatch_tokens < 1100


@pytest.mark.parametrize(
    ("consumers", "dtype", "syncs", "failures"),
    [
        pytest.param(layout(2), "float32", True, {0: [20], 1: [330]}, marks=pytest.mark.slow),
        pytest.param(layout(2), "bfloat16", False, {1: [250, 900]}, marks=pytest.mark.slow),
        pytest.param(layout(2, replicate=2), "float32", None, {0: [300]}, marks=pytest.mark.slow),
    ],
    ids=["sharded", "deferred", "replicated"],
)
def test_failures_amid_two_models_updates_change_nothing(model, tmp_path, consumers, dtype, syncs, failures):
    training = {"updatesPerStep": 2, "maxTokensPerMicrobatch": 48, "syncEveryMicrobatch": syncs, "learningRate": 1e-4}
    spec = with_model(make_spec(model("llama"), consumers=consumers, training=training, **PPO), dtype=dtype)
    groups = make_groups(count=6, samples=6)
    expected, _ = run(spec, (train, groups), (save, tmp_path / "expected"))
    found, _ = run(spec, (train_and_fail, groups, 1, failures), (save, tmp_path / "found"))
    assert retries(found) == sum(map(len, failures.values()))
    assert_same_step(tmp_path, found, expected, ("policy", "critic"), 1e-4 if dtype == "float32" else 0.05)


def test_a_split_model_goes_on_with_new_ranks_and_a_leaner_plan(model, tmp_path):
    spec = make_spec(model("llama"), consumers=layout(pipeline=2))
    _, _, (usual, _) = run(spec, (train, make_groups()), (save, tmp_path / "expected"), (plan,))
    with pytest.raises(RanksOutOfStep, match="Consumer rank 1 ran out of memory in step 1") as raised:
        run(spec, (train_and_fail, make_groups(), 1, {1: [10]}))
    (leaner, other), _ = run(spec, (train_in_rooms, make_groups(), raised.value.rooms), (save, tmp_path / "found"))
    assert leaner == other != usual and str(leaner) in str(raised.value)
    assert_close(*(saved_tensors(tmp_path / each, suffix="/exp_avg") for each in ("found", "expected")))


def test_what_does_not_fit_under_the_leanest_plan_ends_the_job(model):
    with pytest.raises(Exception) as raised:
        run(make_spec(model("llama")), (train_and_fail, make_groups(), 1, {0: range(10**6)}))
    assert is_out_of_memory(raised.value) and not isinstance(raised.value, RanksOutOfStep)
