"""Delta nets, sinks, soft caps and scaled logits take the tuned path, and a step is the oracle's on plain rows."""

import pytest

from consumer.test_gradients import check
from support.compiling import compile_with, graphs_over_lengths
from support.ranks import layout, run
from support.tiny import make_spec

NIGHTLY = pytest.mark.nightly
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_5_text",
        "qwen3_next",
        "gpt_oss",
        "gemma2",
        "lfm2",
        *(pytest.param(name, marks=NIGHTLY) for name in ("qwen3_5_moe_text", "granite", "cohere", "phi")),
    ],
)
def test_a_group_shares_its_prompt(model, tmp_path, family):
    training = {"activationCheckpointing": True, "maxTokensPerMicrobatch": 4096}
    stats, told = check(model(family), tmp_path, training=training, algorithm={"loss": {"entropyBonus": 0.3}})
    assert told == [] and stats["microbatches"] == 1


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        pytest.param("qwen3_5_text", 2, marks=SLOW),
        pytest.param("gpt_oss", 2, marks=SLOW),
        pytest.param("qwen3_next", 4, marks=NIGHTLY),  # more ranks than key heads
        pytest.param("gemma2", 2, marks=NIGHTLY),
        pytest.param("lfm2", 2, marks=NIGHTLY),
    ],
)
def test_sequence_parallelism(model, tmp_path, family, ranks):
    _, told = check(model(family), tmp_path, consumers=layout(sequence=ranks))
    assert told == []


@NIGHTLY
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "gpt_oss", "lfm2"])
def test_lora_on_sharded_weights(model, tmp_path, family):
    training = {"learningRate": 3e-3, "activationCheckpointing": True}
    sections = {"training": training, "algorithm": {"kl": {"coefficient": 0.5}}, "consumers": layout(2)}
    _, told = check(model(family), tmp_path, steps=2, lora={"rank": 3}, **sections)
    assert told == []


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        pytest.param("qwen3_5_text", "eager", marks=SLOW),
        pytest.param("qwen3_5_text", "inductor", marks=NIGHTLY),
        *(pytest.param(name, "aot_eager", marks=NIGHTLY) for name in ("qwen3_next", "gpt_oss", "gemma2", "lfm2")),
    ],
)
def test_compiled(model, tmp_path, family, backend):
    sections = {"training": {"activationCheckpointing": True}, "algorithm": {"loss": {"entropyBonus": 0.3}}}
    _, told = check(model(family), tmp_path, before=[(compile_with, backend)], **sections)
    assert told == []


@NIGHTLY
def test_no_tree_compiles_a_delta_net_again(model):
    lengths = [0, 1, 2, 3, 8, 32, 70, 129]
    (((at_start, at_end, told),),) = run(make_spec(model("qwen3_5_text")), (graphs_over_lengths, lengths, "eager"))
    assert at_end == at_start > 0 and told == []
