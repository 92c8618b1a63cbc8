"""The variable-length kernel, Triton's kernels, mixed precision and NCCL. These need neither Ray nor vLLM."""

import pytest
import torch

from rljob.core.colocation import TrainerState
from rljob.profiler.estimate import colocated_demand
from support.compiling import graphs_over_lengths
from support.memory import plan, train_under_cap
from support.oracle import Oracle
from support.ranks import (
    all_roles,
    assert_close,
    assert_same,
    export,
    keep_gpu,
    layout,
    lend_gpu,
    load,
    make_groups,
    merged,
    notices,
    run,
    save,
    saved_tensors,
    step,
    stored,
    together,
    train,
    weights,
    with_images,
    with_model,
)
from support.tiny import make_spec, write_model

pytestmark = pytest.mark.gpu


def spec_for(folder, split, **sections):
    consumers = layout(**split) | {"gpus": 1}
    if torch.cuda.device_count() < consumers["replicas"]:
        pytest.skip(f"needs {consumers['replicas']} GPUs")
    return make_spec(folder, consumers=consumers, **sections)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1)])
@pytest.mark.parametrize(
    "split", [{}, {"data": 2}, {"tensor": 2}, {"pipeline": 2}, {"sequence": 2}, {"data": 4, "replicate": 2}], ids=str
)
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_gradients(model, tmp_path, family, split, dtype, tolerance):
    spec = with_model(spec_for(model(family), split), dtype=dtype)
    stats, _, told = run(spec, (train, make_groups()), (save, tmp_path), (notices,), device="cuda")
    oracle = Oracle(spec)
    assert merged(stats)["grad_norm"] == pytest.approx(oracle.step(make_groups())["grad_norm"], rel=tolerance)
    assert_close(saved_tensors(tmp_path, suffix="/exp_avg"), oracle.momentum(), tolerance)
    assert told[0] == []


@pytest.mark.parametrize("offload", [False, True])
def test_a_mixture_trains_saves_loads_and_exports(model, tmp_path, offload):
    spec = spec_for(model("qwen3_moe"), {}, training={"offload": offload}, algorithm={"name": "ppo"})
    actions = (train, make_groups()), (save, tmp_path / "shards"), (export, tmp_path / "model"), (weights,)
    stats, *_, before = run(spec, *actions, device="cuda")
    _, after = run(spec, (load, tmp_path / "shards"), (weights,), device="cuda")
    assert merged(stats)["grad_norm"] > 0 == merged(stats)["steps/skipped"]
    assert_same(together(after), together(before))
    assert_same(stored(tmp_path / "model"), together(before))


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
def test_offloading_frees_the_gpu_and_training_goes_on(tmp_path, lora):
    folder = write_model(tmp_path, hidden_size=1024, intermediate_size=8192)  # well above the libraries' workspaces
    spec = with_model(spec_for(folder, {}, algorithm={"name": "ppo"}), lora=lora)
    steps = (train, make_groups(0)), (weights,), (lend_gpu,), (weights,), (lend_gpu,), (train, make_groups(1), 2)
    _, before, ((held, left),), after, _, stats = run(spec, *steps, device="cuda")
    assert left < held / 2 and left < 2**27
    assert_same(together(after), together(before))
    assert merged(stats)["grad_norm"] > 0 == merged(stats)["steps/skipped"]


def test_a_trainer_that_stays_holds_little_more_than_its_estimate(tmp_path):
    folder = write_model(tmp_path, hidden_size=1024, intermediate_size=8192)
    spec = spec_for(folder, {}, algorithm={"name": "ppo"})
    _, ((held, left, reserved),) = run(spec, (train, make_groups()), (keep_gpu,), device="cuda")
    state = colocated_demand(spec, 8, 8, 64, "transformers").state
    estimate = sum(state.values()) - state[TrainerState.PUBLISHED]  # which is the sender's
    assert held == left == pytest.approx(estimate, abs=2**28) and reserved < 1.5 * left


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_that_runs_out_of_memory_has_the_same_gradient(tmp_path, ranks):
    """An MLP's activation is 256 MB for a rank's 4,096 tokens. The last rank gets room for four."""
    folder = write_model(tmp_path / "model", hidden_size=64, intermediate_size=2**15)
    spec = spec_for(folder, {"data": ranks})
    groups = make_groups(count=30 * ranks, samples=12)
    _, plans, _ = run(spec, (train, groups), (plan,), (save, tmp_path / "a"), device="cuda")
    stats, _ = run(spec, (train_under_cap, groups, 1, ranks - 1, 2**30), (save, tmp_path / "b"), device="cuda")
    assert plans[0].keeps_weights and plans[0].keeps_gradients and not plans[0].recomputed_layers
    assert stats[0].flatten()["memory/retries"] > 0
    assert_close(*(saved_tensors(tmp_path / each, suffix="/exp_avg") for each in "ab"), 0.05)


def test_images_and_traces(model, tmp_path):
    spec = spec_for(model("idefics3"), {}, tracking={"trace": {"profileSteps": [1], "tensorSteps": [1]}})
    groups = with_images(make_groups(), model("idefics3"))
    with all_roles(spec, "cuda") as workers:
        workers["consumer"].all(lend_gpu)
        stats = step(spec, workers, groups, 1, tmp_path)
    assert stats["grad_norm"] == pytest.approx(Oracle(spec).step(groups)["grad_norm"], rel=0.1)
    assert len(list(tmp_path.glob("traces/step-1/*"))) == 2


def test_no_length_is_compiled_again(tmp_path):
    """The model is wide enough for the sizes at which Inductor would choose other kernels."""
    folder = write_model(tmp_path, hidden_size=1024, max_position_embeddings=16384)
    lengths = [0, 1, 2, 3, 100, 1024, 3000, 4096, 9000, 16384]
    (((at_start, at_end, told),),) = run(
        spec_for(folder, {}), (graphs_over_lengths, lengths, "inductor"), device="cuda"
    )
    assert at_end == at_start > 0 and told == []


@pytest.mark.parametrize(("version", "package"), [(3, "flash_attn_interface"), (4, "flash_attn.cute.interface")])
def test_later_versions_of_flash_attention(model, tmp_path, version, package):
    pytest.importorskip(package)
    spec = spec_for(model("qwen2"), {}, training={"flashAttention": version})
    _, _, told = run(spec, (train, make_groups()), (save, tmp_path), (notices,), device="cuda")
    (oracle := Oracle(spec)).step(make_groups())
    assert_close(saved_tensors(tmp_path, suffix="/exp_avg"), oracle.momentum(), 0.1)
    assert told[0] == []
