"""Delta nets, sinks, soft caps and scaled logits take the tuned path, and a step is the oracle's on plain rows."""

import numpy as np
import pytest

from consumer.test_families import SMALL
from consumer.test_gradients import check
from support.compiling import compile_with, graphs_over_lengths
from support.episodes import node_of
from support.oracle import Oracle
from support.ranks import assert_close, layout, make_groups, merged, notices, run, save, saved_tensors, train
from support.tiny import make_spec, write_model

NIGHTLY = pytest.mark.nightly
SLOW = pytest.mark.slow
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
MAMBA_HYBRIDS = {
    "granitemoehybrid": MAMBA | {"layer_types": ["linear_attention", "full_attention"], "num_local_experts": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "expert_layer_period": 1, "expert_layer_offset": 0},
    "nemotron_h": {"hybrid_override_pattern": "M-*", "mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 1},
}


def deepened(groups, depth=9):
    """The first episode of each group forks again and again, with nodes that are shorter than a convolution."""
    random = np.random.default_rng(0)
    for group in groups:
        nodes = group.episodes[0].nodes
        for _ in range(depth):
            parent = len(nodes) - 1
            for length in random.integers(1, 4, size=2):
                logprobs = random.normal(-5.6, 0.6, length)
                nodes.append(node_of(random.integers(258, size=length), logprobs, np.zeros(length, int), parent))
    return groups


@pytest.mark.parametrize(
    "family", ["qwen3_5_text", *(pytest.param(name, marks=NIGHTLY) for name in ("qwen3_next", "gpt_oss", "lfm2"))]
)
def test_deep_trees(model, tmp_path, family):
    spec = make_spec(model(family), training={"activationCheckpointing": True})
    groups = deepened(make_groups(count=1, samples=2))
    stats, _, told = run(spec, (train, groups), (save, tmp_path), (notices,))
    (oracle := Oracle(spec)).step(groups)
    assert_close(saved_tensors(tmp_path, suffix="/exp_avg"), oracle.momentum())
    assert told[0] == [] and merged(stats)["microbatches"] == 1


@pytest.mark.parametrize(
    "family", ["gemma2", "lfm2", *(pytest.param(name, marks=NIGHTLY) for name in ("cohere", "phi", *MAMBA_HYBRIDS))]
)
def test_a_step_is_one_packed_row(model, tmp_path, family):
    if family in MAMBA_HYBRIDS:
        folder = write_model(tmp_path / "model", family, **SMALL | MAMBA_HYBRIDS[family])
    else:
        folder = model(family)
    training = {"activationCheckpointing": True, "maxTokensPerMicrobatch": 4096}
    stats, told = check(folder, tmp_path, groups=2, training=training, algorithm={"loss": {"entropyBonus": 0.3}})
    assert told == [] and stats["microbatches"] == 1


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        pytest.param("qwen3_5_text", 2, marks=SLOW),
        pytest.param("gpt_oss", 2, marks=SLOW),
        pytest.param("qwen3_next", 4, marks=NIGHTLY),  # more ranks than key heads
        pytest.param("lfm2", 2, marks=NIGHTLY),
    ],
)
def test_sequence_parallelism(model, tmp_path, family, ranks):
    _, told = check(model(family), tmp_path, groups=2, consumers=layout(sequence=ranks))
    assert told == []


@NIGHTLY
@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3_5_text", None),
        ("qwen3_next", ["in_proj_qkvz", "in_proj_ba", "out_proj"]),
        ("gpt_oss", None),
        ("lfm2", None),
    ],
    ids=str,
)
def test_lora_on_sharded_weights(model, tmp_path, family, targets):
    """Two steps, as the first gives `lora_A` no gradient. For Qwen3-Next, peft's `all-linear` takes the experts too."""
    sections = {"training": {"activationCheckpointing": True}, "consumers": layout(2)}
    _, told = check(model(family), tmp_path, steps=2, groups=2, lora={"rank": 3, "targetModules": targets}, **sections)
    assert told == []


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        pytest.param("qwen3_5_text", "eager", marks=SLOW),
        pytest.param("qwen3_5_text", "inductor", marks=NIGHTLY),
        *(pytest.param(name, "eager", marks=NIGHTLY) for name in ("qwen3_next", "gpt_oss", "gemma2", "lfm2")),
    ],
)
def test_compiled(model, tmp_path, family, backend):
    sections = {"training": {"activationCheckpointing": True}, "algorithm": {"loss": {"entropyBonus": 0.3}}}
    _, told = check(model(family), tmp_path, groups=2, before=[(compile_with, backend)], **sections)
    assert told == []


@NIGHTLY
def test_no_tree_compiles_a_delta_net_again(model):
    lengths = [0, 1, 2, 3, 8, 32, 70, 129]
    (((at_start, at_end, told),),) = run(make_spec(model("qwen3_5_text")), (graphs_over_lengths, lengths, "eager"))
    assert at_end == at_start > 0 and told == []
