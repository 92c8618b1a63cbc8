"""Mixtures under expert parallelism, and with experts that FSDP cuts along other dimensions than the first."""

from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from consumer.test_families import prove
from consumer.test_gradients import check
from consumer.test_on_gpu import spec_for
from rljob.errors import RanksOutOfStep, UserError
from rljob.models.checks import check_trainable
from support import experts, ranks
from support.compiling import compile_with
from support.family_table import EXPERT
from support.memory import train_and_fail, train_in_rooms
from support.oracle import Oracle
from support.ranks import (
    assert_close,
    assert_same,
    export,
    layout,
    load,
    make_groups,
    notices,
    publish,
    run,
    save,
    saved_tensors,
    stored,
    train,
    with_model,
)
from support.runs import Command, read_log, write_job
from support.tiny import make_spec, write_model
from support.weight_versions import rebuilt

SMALL = {"hidden_size": 32, "head_dim": 8, "initializer_range": 0.1, "num_experts_per_tok": 2}
TWO = {"data": 2, "expert": 2}
FUSED = ["gate_up_proj", "down_proj"]
# The sizes of Mixtral 8x7B and Qwen3-235B-A22B.
MIXTRAL = {"model_type": "mixtral"}
QWEN3_235B = {"model_type": "qwen3_moe", "num_hidden_layers": 94, "hidden_size": 4096, "moe_intermediate_size": 1536}
QWEN3_235B |= {"num_attention_heads": 64, "head_dim": 128}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def nightly(*values):
    return pytest.param(*values, marks=pytest.mark.nightly)


@pytest.mark.parametrize(
    ("family", "split"),
    [
        ("qwen3_moe", TWO),
        slow("mixtral", {"data": 2, "tensor": 2, "expert": 2}),
        nightly("mixtral", {"data": 4, "expert": 4}),
        nightly("mixtral", {"data": 4, "replicate": 2, "expert": 2}),
        nightly("mixtral", {"data": 6, "expert": 2}),
        nightly("qwen3_moe", {"data": 2, "sequence": 2, "expert": 2}),
        nightly("qwen3_moe", {"sequence": 2, "tensor": 2, "expert": 4}),
        nightly("qwen3_moe", {"tensor": 2, "pipeline": 2, "expert": 2}),
        nightly("deepseek_v3", {"data": 2, "pipeline": 2, "expert": 2}),  # its first stage has no experts
    ],
    ids=str,
)
def test_gradients_equal_transformers_own(model, tmp_path, family, split):
    """The gradient is clipped, and with three groups some ranks have micro-batches with no episode."""
    training = {"activationCheckpointing": len(split) > 2, "optimizer": {"maxGradNorm": 0.05}}
    training["syncEveryMicrobatch"] = "sequence" in split
    stats, told = check(model(family), tmp_path, steps=2, groups=3, consumers=layout(**split), training=training)
    assert stats["grad_norm"] > 0.05 and "expert" not in str(told)


@pytest.mark.parametrize("family", EXPERT.cases())
def test_each_family(tmp_path, family):
    prove(family, tmp_path, sequence=2, expert=2)


@pytest.mark.nightly
def test_a_rank_whose_experts_get_no_token(model, tmp_path):
    lm = AutoModelForCausalLM.from_pretrained(model("gpt_oss"))
    for layer in lm.model.layers:
        layer.mlp.router.bias.data[2:] = -100
    folder = write_model(tmp_path / "model", "gpt_oss")
    lm.save_pretrained(folder)
    check(folder, tmp_path / "shards", consumers=layout(**TWO), training={"activationCheckpointing": True})
    momentum = saved_tensors(tmp_path / "shards", suffix="/exp_avg")["model.layers.0.mlp.experts.down_proj"]
    assert momentum[:2].any() and not momentum[2:].any()


@pytest.mark.nightly
@pytest.mark.parametrize("before", [(ranks.use_plain_rows,), (compile_with, "eager")], ids=["plain rows", "traced"])
def test_other_kinds_of_pass_with_a_critic_and_a_reference(model, tmp_path, before):
    sections = {"algorithm": {"name": "ppo"}, "consumers": layout(**TWO), "training": {"activationCheckpointing": True}}
    _, told = check(model("mixtral"), tmp_path, before=[before], **sections)
    assert told == []


@pytest.mark.nightly
@pytest.mark.parametrize("split", [TWO, {"tensor": 2, "expert": 2}, {"data": 3}], ids=str)
def test_the_settings_of_a_gpu(tmp_path, split):
    """Every token goes to both experts, so that no rounding sends it to another."""
    folder = write_model(tmp_path / "model", "mixtral", num_local_experts=2, intermediate_size=16, **SMALL)
    training = {"maxTokensPerMicrobatch": 48, "syncEveryMicrobatch": False, "offload": True, "compile": split == TWO}
    spec = with_model(make_spec(folder, consumers=layout(**split), training=training), dtype="bfloat16")
    *_, told = run(spec, (ranks.park,), (train, make_groups()), (ranks.park,), (save, tmp_path / "shards"), (notices,))
    (oracle := Oracle(spec)).step(make_groups())
    assert_close(saved_tensors(tmp_path / "shards", suffix="/exp_avg"), oracle.momentum(), 0.1)
    assert told[0] == []


@pytest.mark.gpu
@pytest.mark.parametrize("split", [{}, TWO, {"data": 3}], ids=str)
@pytest.mark.parametrize(
    "lora", [None, {"rank": 3, "targetModules": [], "targetParameters": FUSED}], ids=["full", "lora"]
)
def test_grouped_products_and_all_to_all_on_gpus(tmp_path, split, lora):
    folder = write_model(tmp_path / "model", "mixtral", num_local_experts=2, intermediate_size=16, **SMALL)
    spec = with_model(spec_for(folder, split), dtype="bfloat16", lora=lora)
    *_, told = run(spec, (train, make_groups()), (save, tmp_path / "shards"), (notices,), device="cuda")
    (oracle := Oracle(spec)).step(make_groups())
    assert_close(saved_tensors(tmp_path / "shards", suffix="/exp_avg"), oracle.momentum(), 0.1)
    assert told[0] == []


@pytest.mark.parametrize(
    "splits",
    [slow([TWO, {"data": 2}, TWO]), nightly([{"data": 3}, {"data": 2, "tensor": 2, "expert": 2}, {"data": 3}])],
    ids=str,
)
def test_a_checkpoint_resumes_with_and_without_expert_parallelism(model, tmp_path, splits):
    first, *others = (make_spec(model("qwen3_moe"), consumers=layout(**split)) for split in splits)
    second_step = train, make_groups(1, count=1), 2
    run(first, (train, make_groups(count=1)), (save, tmp_path / "0"), second_step, (save, tmp_path / "unbroken"))
    for index, spec in enumerate(others):
        saved_again = tmp_path / str(index + 1)
        run(spec, (load, tmp_path / str(index)), (save, saved_again), second_step, (save, tmp_path / f"on-{index}"))
        for part in ("", "/exp_avg", "/exp_avg_sq"):
            assert_same(saved_tensors(saved_again, suffix=part), saved_tensors(tmp_path / "0", suffix=part))
            assert_close(*(saved_tensors(tmp_path / name, suffix=part) for name in (f"on-{index}", "unbroken")))


@pytest.mark.parametrize(
    ("family", "split"),
    [
        slow("qwen3_moe", {"data": 4, "expert": 2}),
        nightly("qwen3_moe", {"data": 3}),
        nightly("mixtral", {"data": 2, "replicate": 2, "tensor": 2, "expert": 2}),
        nightly("gpt_oss", {"data": 6, "expert": 2}),
        nightly("deepseek_v3", TWO),
    ],
    ids=str,
)
def test_the_published_shards_rebuild_the_export_with_no_collective(model, tmp_path, family, split):
    spec = with_model(make_spec(model(family), consumers=layout(**split)), dtype="bfloat16")
    first, _, second, _ = run(spec, (publish, 0), (train, make_groups(count=1)), (publish, 1), (export, tmp_path))
    source = stored(model(family))
    published = rebuilt(chunk for shard, _ in first for chunk in shard.handles)
    assert_same(published, {name: each.to(published[name].dtype) for name, each in source.items()})
    assert_same(rebuilt(chunk for shard, _ in first + second for chunk in shard.handles), stored(tmp_path))
    assert sum(shard.size for shard, _ in first) == sum(each.nbytes for each in published.values())
    assert not any(collectives for _, collectives in first + second)


@pytest.mark.parametrize(
    ("config", "split"),
    [
        (MIXTRAL, {"data": 64}),
        (MIXTRAL, {"data": 24}),
        slow(QWEN3_235B, {"data": 96}),
        slow(QWEN3_235B, {"data": 256}),
        nightly(QWEN3_235B, {"data": 256, "expert": 8}),
        nightly(QWEN3_235B, {"data": 96, "expert": 32}),
        nightly(QWEN3_235B, {"data": 56, "expert": 8}),
    ],
    ids=lambda value: value.get("model_type") or str(value),
)
def test_the_first_rank_holds_its_even_share(tmp_path, config, split):
    AutoConfig.for_model(**config).save_pretrained(tmp_path)
    assert 0.99 < experts.share_of_first_rank(make_spec(str(tmp_path), consumers=layout(**split))) < 1.05


@pytest.mark.nightly
def test_running_out_of_memory_asks_for_new_ranks(model, tmp_path):
    """The rank cannot make the rest of its all-to-alls, whose sizes depend on the tokens."""
    spec = make_spec(model("mixtral"), consumers=layout(**TWO))
    run(spec, (train, make_groups()), (save, tmp_path / "expected"))
    with pytest.raises(RanksOutOfStep, match="Consumer rank 1 ran out of memory in step 1") as raised:
        run(spec, (train_and_fail, make_groups(), 1, {1: [10]}))
    run(spec, (train_in_rooms, make_groups(), raised.value.rooms), (save, tmp_path / "found"))
    assert_close(*(saved_tensors(tmp_path / each, suffix="/exp_avg") for each in ("found", "expected")))


def test_one_ranks_wrong_grouped_product_makes_all_loop(model):
    spec = make_spec(model("mixtral"), consumers=layout(**TWO))
    usual, faulty = run(spec, (experts.own_experts,), (experts.start_with_a_wrong_product,))
    assert usual == ((2, "grouped_mm"),) * 2
    for (notice,), found in faulty:
        assert "differ by 100%, in the gradient of gate_up_proj" in notice and found == (2, "eager")


@pytest.mark.nightly
@pytest.mark.parametrize("lora", [None, {"rank": 2, "targetModules": [], "targetParameters": ["down_proj"]}], ids=str)
def test_experts_too_narrow_for_grouped_products_train_in_a_loop(tmp_path, lora):
    folder = write_model(tmp_path / "model", "mixtral", num_local_experts=4, intermediate_size=5, **SMALL)
    with mock.patch("transformers.integrations.moe._can_use_grouped_mm", return_value=False):  # in the oracle alone
        _, (notice,) = check(folder, tmp_path / "shards", lora=lora, consumers=layout(**TWO))
    assert "one by one" in notice and "grouped products fail" in notice


@pytest.mark.parametrize(
    ("family", "count", "teacher", "message"),
    [
        ("llama", 2, None, "expert is 2, but the policy .* has no experts. Remove it"),
        ("mixtral", 3, None, "expert is 3. Use a divisor of the policy's 4 experts"),
        ("mixtral", 2, "llama", "the teacher .* has no experts. Give the teacher a role of its own"),
    ],
)
def test_what_cannot_be_divided_is_refused(model, family, count, teacher, message):
    sections = {"teacher": {"model": {"name": model(teacher)}}} if teacher else {}
    with pytest.raises(UserError, match=message):
        check_trainable(make_spec(model(family), consumers=layout(count, expert=count), **sections))


@pytest.mark.nightly
@pytest.mark.parametrize(
    "settings",
    [[], ["--set=model.lora.targetParameters=[gate_up_proj,down_proj]", "--set=rollout.replayRouting=true"]],
    ids=["full", "lora with replay"],
)
def test_a_real_run_keeps_the_engine_in_step(model, tmp_path, settings):
    training = {"steps": 3, "learningRate": 1e-2}
    sections = {"consumers": layout(**TWO), "training": training, "rollout": {"maxStaleness": 0}}
    job = write_job(tmp_path, model("qwen3_moe"), **sections)
    Command(tmp_path, "run", job, "--output", "run", *settings).finish()
    steps = [line for line in read_log(tmp_path / "run") if line["step"]]
    assert len(steps) == 3 and all(line["grad_norm"] > 0 and line["logprob_gap/max"] < 1e-3 for line in steps)
    name = "model.layers.0.mlp.experts.3.down_proj.weight"
    assert not torch.equal(stored(tmp_path / "run/model")[name], stored(model("qwen3_moe"))[name])
