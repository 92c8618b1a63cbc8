"""Whatever the packing, layout, model or algorithm, a step is the one that the oracle takes on plain rows.

In every group that `check` makes, one episode is a tree of depth three.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from rljob.core.episode import SAMPLING_MASK, StopReason
from support.compiling import compile_with, fail_from_now_on
from support.oracle import Oracle
from support.ranks import (
    assert_close,
    assert_same,
    bypass_an_mlp,
    layout,
    make_groups,
    merged,
    notices,
    park,
    run,
    save,
    saved_tensors,
    together,
    train,
    use_plain_rows,
    weights,
    with_model,
    with_trees,
)
from support.tiny import make_spec


def add_sampling_masks(groups):
    random = np.random.default_rng(0)
    for node in (node for group in groups for episode in group.episodes for node in episode.nodes):
        kept = [np.union1d(random.integers(258, size=random.integers(9)), [token]) for token in node.tokens]
        node.columns[SAMPLING_MASK] = np.array([each.astype(np.int32).tobytes() for each in kept], object)


def check(
    folder, tmp_path, *, steps=1, groups=4, before=(), after=(), lora=None, masks=False, training=None, **sections
):
    """Compares Adam's momentum, which after one update is a tenth of the gradient, and the stats. Returns both."""
    training = {"learningRate": 1e-4, "maxTokensPerMicrobatch": 48, "promptsPerStep": 4} | (training or {})
    spec = make_spec(folder, rollout={"temperature": 0.7, "maxNewTokens": 10}, training=training, **sections)
    has_balancing_loss = "router_aux_loss_coef" in json.loads(Path(folder, "config.json").read_text())
    spec = with_model(spec, lora=lora, configOverrides={"router_aux_loss_coef": 0.1} if has_balancing_loss else {})
    batches = [with_trees(make_groups(seed, groups)) for seed in range(steps)]
    if masks:
        add_sampling_masks(batches[0])
    for group in batches[0]:  # all of one group, and one episode of each other
        for episode in group.episodes[: 4 if group.prompt.row == 2 else 1]:
            episode.stop_reason = StopReason.MAX_NEW_TOKENS
    actions = [(train, batch, step) for step, batch in enumerate(batches, 1)]
    results = run(spec, *before, *actions, (save, tmp_path), *after, (notices,))
    stats = results[len(before) + steps - 1]
    oracle = Oracle(spec)
    expected = [oracle.step(batch) for batch in batches][-1]

    for role in ("policy", "critic") if oracle.recipe.has_critic else ("policy",):
        assert_close(saved_tensors(tmp_path, role, "/exp_avg"), oracle.momentum(role))
    stats = merged(stats)
    assert {name: stats[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)
    return stats, results[-1][0]


@pytest.mark.parametrize(("ranks", "budget"), [(1, 1), (1, 48), (1, 4096), (2, 30), (3, 4096)])
def test_any_split_into_ranks_and_microbatches(model, tmp_path, ranks, budget):
    training = {"maxTokensPerMicrobatch": budget, "optimizer": {"maxGradNorm": 0}}
    stats, told = check(model("llama"), tmp_path, consumers=layout(ranks), training=training)
    assert (stats["groups/no_advantage"], stats["steps/skipped"], stats["learning_rate"], told) == (1, 0, 1e-4, [])


def test_fewer_groups_than_ranks_over_several_steps(model, tmp_path):
    training = {"optimizer": {"weightDecay": 0.1, "betas": [0.8, 0.9]}}
    check(model("llama"), tmp_path, steps=2, groups=2, consumers=layout(3), training=training)


@pytest.mark.parametrize(
    ("family", "split"),
    [
        ("qwen2", {}),
        ("qwen3_moe", {"data": 3}),
        ("qwen3", {"tensor": 2}),
        ("llama", {"pipeline": 2}),
        ("mistral", {"sequence": 2}),
        ("untied", {"pipeline": 3}),
        ("untied", {"data": 2, "tensor": 2}),
        ("qwen3_moe", {"tensor": 2, "pipeline": 2}),
        ("qwen3", {"data": 2, "pipeline": 2}),
        ("qwen2", {"sequence": 2, "tensor": 2}),
        ("mixtral", {"sequence": 2, "pipeline": 2}),
        ("qwen2", {"data": 4, "replicate": 2}),
        ("llama", {"data": 2, "replicate": 2, "pipeline": 2}),
    ],
    ids=str,
)
def test_families_and_layouts(model, tmp_path, family, split):
    training = {"activationCheckpointing": len(split) != 1, "offload": len(split) != 1}
    training["syncEveryMicrobatch"] = "sequence" in split and "tensor" in split
    _, told = check(model(family), tmp_path, consumers=layout(**split), training=training)
    assert len(told) == (family == "qwen3_moe" and "tensor" in split) and "plain rows" not in str(told)


@pytest.mark.parametrize(
    ("family", "ranks", "reason"),
    [("hyperclovax", 2, "outputs there differ"), ("minimax", 1, "it has linear_attention layers")],
)
def test_a_model_that_cannot_share_prompts_falls_back_and_says_so(model, tmp_path, family, ranks, reason):
    _, (notice,) = check(model(family), tmp_path, consumers=layout(ranks))
    assert "plain rows" in notice and reason in notice


@pytest.mark.parametrize(
    ("family", "split", "lora"),
    [("qwen3", {"tensor": 2, "pipeline": 2}, None), ("qwen2", {"tensor": 2, "pipeline": 2}, {"rank": 2})],
    ids=str,
)
def test_the_settings_of_a_gpu(model, tmp_path, family, split, lora):
    """Only bfloat16 brings in FSDP where there is nothing to shard, since it also casts the master weights."""
    training = {"activationCheckpointing": True, "maxTokensPerMicrobatch": 48}
    spec = make_spec(model(family), consumers=layout(**split), algorithm={"name": "ppo"}, training=training)
    spec = with_model(spec, dtype="bfloat16", lora=lora)
    *_, published, told = run(spec, (park,), (train, make_groups()), (park,), (save, tmp_path), (weights,), (notices,))
    (oracle := Oracle(spec)).step(make_groups())
    assert_close(saved_tensors(tmp_path, suffix="/exp_avg"), oracle.momentum(), 0.1)
    masters = saved_tensors(tmp_path)
    assert_same(together(published), masters if lora else {name: each.bfloat16() for name, each in masters.items()})
    assert told[0] == []


def test_ranks_may_use_different_parameters(model, tmp_path):
    """As where each expert is a module."""
    for name, scale in (("unused", None), ("zero", 0)):
        actions = (bypass_an_mlp, [1], scale), (train, make_groups()), (save, tmp_path / name)
        run(make_spec(model("llama"), consumers=layout(2)), *actions)
    assert_close(*(saved_tensors(tmp_path / name, suffix="/exp_avg") for name in ("unused", "zero")))


def test_plain_rows_on_a_split_model(model, tmp_path):
    check(model("llama"), tmp_path, before=[(use_plain_rows,)], consumers=layout(sequence=2, pipeline=2))


@pytest.mark.parametrize("preset", ["grpo", "dapo", "drgrpo", "gspo", "cispo", "rloo", "reinforce++", "ppo"])
def test_presets_with_several_updates(model, tmp_path, preset):
    stats, _ = check(model("llama"), tmp_path, steps=2, algorithm={"name": preset}, training={"updatesPerStep": 2})
    assert (stats["clip_fraction"] > 0) == (preset == "gspo")  # only its range is narrow enough
    assert ("kl/avg" in stats) == (preset in ("rloo", "reinforce++", "ppo"))


@pytest.mark.parametrize(
    "loss",
    [
        {"tokenMask": {"low": 0.6, "high": 3}},
        {"sequenceMask": {"low": 0.6, "high": 1.3}, "importanceLevel": "none"},
        {"sequenceMask": {"statistic": "product", "high": 3}, "importanceLevel": "sequence", "importanceCap": 2.5},
        {"sequenceMask": {"statistic": "k3", "high": 0.5}},
        {"offPolicyMask": 0.01},
    ],
    ids=str,
)
def test_mismatch_corrections(model, tmp_path, loss):
    stats, _ = check(model("llama"), tmp_path, algorithm={"loss": loss})
    assert 0.02 < stats["masked_fraction"] < 0.9


@pytest.mark.parametrize("normalization", ["token", "group"])
def test_episodes_that_were_cut_off_can_stay_out_of_the_loss(model, tmp_path, normalization):
    check(model("llama"), tmp_path, algorithm={"loss": {"maskCutOff": True, "normalization": normalization}})


def test_a_step_whose_episodes_are_all_left_out_changes_nothing(model):
    groups = make_groups()
    for episode in (episode for group in groups for episode in group.episodes):
        episode.stop_reason = StopReason.MAX_EPISODE_TOKENS
    spec = make_spec(model("llama"), algorithm={"name": "ppo", "loss": {"maskCutOff": True}})
    before, stats, after = run(spec, (weights,), (train, groups), (weights,))
    assert merged(stats)["grad_norm"] == 0
    assert_same(together(before), together(after))


@pytest.mark.parametrize(("preset", "updates"), [("gspo", 1), ("ppo", 2)])
def test_several_passes(model, tmp_path, preset, updates):
    training = {"passesPerStep": 2, "updatesPerStep": updates}
    stats, _ = check(model("llama"), tmp_path, algorithm={"name": preset}, training=training)
    assert (stats["clip_fraction"] > 0) == (preset == "gspo")


@pytest.mark.parametrize(("preset", "updates", "split"), [("distill", 1, {}), ("reinforce++", 2, {"tensor": 2})])
def test_a_teacher_adds_to_the_advantages(model, tmp_path, preset, updates, split):
    teacher = {"model": {"name": model("qwen3", seed=1)}, "weight": 0.5}
    sections = {"algorithm": {"name": preset}, "teacher": teacher, "consumers": layout(**split)}
    stats, _ = check(model("llama"), tmp_path, training={"updatesPerStep": updates}, **sections)
    assert stats["groups/no_advantage"] == 0 and stats["teacher_kl/max"] > 0.1


@pytest.mark.parametrize(
    ("split", "before"), [({}, ()), ({"data": 3}, [(use_plain_rows,)]), ({"sequence": 2, "tensor": 2}, ())]
)
def test_top_p_normalises_over_the_tokens_that_the_engine_kept(model, tmp_path, split, before):
    sections = {"algorithm": {"kl": {"coefficient": 0.1}}, "reference": {"model": {"name": model("near")}}}
    check(model("qwen2"), tmp_path, masks=True, before=before, consumers=layout(**split), **sections)


def test_kl_in_the_loss_and_entropy_bonus(model, tmp_path):
    loss = {"entropyBonus": 0.3, "normalization": "group", "clipLow": 0.001, "clipHigh": 0.002}
    stats, _ = check(
        model("llama"),
        tmp_path,
        algorithm={"kl": {"coefficient": 0.2}, "loss": loss, "advantage": {"discount": 0.9}},
        reference={"model": {"name": model("llama", seed=1)}},
        training={"updatesPerStep": 2},
        consumers=layout(2),
    )
    assert stats["clip_fraction"] > 0 and stats["kl/avg"] > 0.1


@pytest.mark.parametrize("split", [{"data": 2, "sequence": 2}, {"tensor": 2, "pipeline": 2}], ids=str)
def test_ppo_on_a_split_model(model, tmp_path, split):
    check(
        model("llama"),
        tmp_path,
        steps=2,
        algorithm={"name": "ppo"},
        critic={"learningRate": 1e-3, "valueClip": 0.01},
        reference={"model": {"name": model("llama", seed=1)}},
        training={"updatesPerStep": 2},
        consumers=layout(**split),
    )


@pytest.mark.parametrize(
    ("split", "targets"),
    [({}, ["q_proj", "mlp.down_proj"]), ({"data": 2, "pipeline": 2}, None), ({"data": 2, "tensor": 2}, None)],
    ids=str,
)
def test_lora_equals_peft_with_the_base_model_as_its_reference(model, tmp_path, split, targets):
    stats, _ = check(
        model("qwen3"),
        tmp_path,
        steps=2,
        lora={"rank": 3, "alpha": 5, "targetModules": targets},
        algorithm={"kl": {"coefficient": 0.5}},
        training={"learningRate": 3e-3, "activationCheckpointing": True},
        consumers=layout(**split),
    )
    assert stats["kl/avg"] > 0


def test_traced_layers_and_head(model, tmp_path):
    """Dynamo's graphs, run as they are. The slow tests put them through Inductor."""
    algorithm = {"loss": {"entropyBonus": 0.3}}
    _, told = check(model("llama"), tmp_path, before=[(compile_with, "eager")], algorithm=algorithm)
    assert told == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "split", "lora"),
    [
        ("qwen3", {"sequence": 2, "pipeline": 2}, None),
        ("qwen3", {"tensor": 2}, {"rank": 3, "targetModules": ["q_proj", "down_proj"]}),
        ("qwen3_moe", {"data": 2}, None),
    ],
    ids=str,
)
def test_compiled_by_inductor(model, tmp_path, family, split, lora):
    """LoRA has a reference, which is the policy without its adapter."""
    training = {"compile": True, "learningRate": 3e-3, "activationCheckpointing": len(split) == 1}
    algorithm = {"kl": {"coefficient": 0.5 if lora else 0}, "loss": {"entropyBonus": 0.3}}
    sections = {"training": training, "algorithm": algorithm, "consumers": layout(**split)}
    _, told = check(model(family), tmp_path, steps=2, lora=lora, **sections)
    assert told == []


@pytest.mark.nightly
def test_a_wide_mixture_compiled_as_on_a_gpu(model, tmp_path):
    """Its layers compile lean, and in bfloat16 its experts are in the graphs."""
    spec = make_spec(model("wide"), training={"compile": True, "maxTokensPerMicrobatch": 48})
    spec = with_model(spec, dtype="bfloat16")
    *_, told = run(spec, (train, make_groups()), (save, tmp_path), (notices,))
    (oracle := Oracle(spec)).step(make_groups())
    assert told[0] == []
    assert_close(saved_tensors(tmp_path, suffix="/exp_avg"), oracle.momentum(), 0.1)


@pytest.mark.slow
def test_one_ranks_compiler_fails_in_mid_run(model, tmp_path):
    """Its collectives must still meet those of the rank that runs compiled."""
    sections = {"consumers": layout(tensor=2), "training": {"activationCheckpointing": True}}
    check(model("llama"), tmp_path, before=[(fail_from_now_on,)], lora={"rank": 2}, **sections)


@pytest.mark.slow
def test_sharded_layers_that_differ_do_not_share_a_graph(model, tmp_path):
    """One layer has a window and the other has none, and the reference has no adapter."""
    sections = {"algorithm": {"kl": {"coefficient": 0.5}}, "training": {"learningRate": 3e-3}, "consumers": layout(2)}
    _, told = check(model("qwen2"), tmp_path, steps=2, before=[(compile_with, "eager")], lora={"rank": 2}, **sections)
    assert told == []
