"""LoRA on a mixture's experts, against peft's: its gradients, its files, and what engines get."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from consumer.test_gradients import check
from consumer.test_lora import resolved
from rljob.consumer.export import export_checkpoint
from rljob.driver.changes import Provenance, changes_between, job_record, of_the_model
from rljob.errors import UserError
from rljob.models.loading import empty_model
from rljob.models.lora import add_adapter
from rljob.weights.receiver import LoraReceiver
from support.oracle import Oracle
from support.ranks import (
    assert_close,
    assert_same,
    export,
    layout,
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
from support.tiny import make_spec, write_model
from support.weight_versions import rebuilt

BOTH = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
TWO = {"data": 2, "expert": 2}


def nightly(*values):
    return pytest.param(*values, marks=pytest.mark.nightly)


@pytest.mark.parametrize(
    ("family", "split", "layers", "fused"),
    [
        pytest.param("qwen3_moe", TWO, ["q_proj"], BOTH, marks=pytest.mark.slow),
        nightly("mixtral", {"data": 3}, [], ["gate_up_proj"]),
        nightly("mixtral", {"data": 2, "tensor": 2, "expert": 2}, ["o_proj"], ["down_proj"]),
        nightly("gpt_oss", TWO, [], BOTH),
    ],
    ids=str,
)
def test_gradients_equal_pefts(model, tmp_path, family, split, layers, fused):
    lora = {"rank": 3, "alpha": 5, "targetModules": layers, "targetParameters": fused}
    training = {"learningRate": 3e-3, "activationCheckpointing": True}
    sections = {"algorithm": {"kl": {"coefficient": 0.5}}, "training": training, "consumers": layout(**split)}
    stats, _ = check(model(family), tmp_path, steps=2, lora=lora, **sections)
    assert stats["kl/avg"] > 0


@pytest.mark.nightly
def test_compiled_in_bfloat16_as_on_a_gpu(tmp_path):
    """Every token goes to both experts, so that no rounding sends it to another."""
    sizes = {"hidden_size": 32, "head_dim": 8, "intermediate_size": 16, "initializer_range": 0.1}
    folder = write_model(tmp_path / "model", "mixtral", num_local_experts=2, num_experts_per_tok=2, **sizes)
    lora = {"rank": 3, "targetModules": [], "targetParameters": BOTH}
    spec = with_model(make_spec(folder, training={"compile": True}), dtype="bfloat16", lora=lora)
    *_, told = run(spec, (train, make_groups()), (save, tmp_path / "shards"), (notices,))
    (oracle := Oracle(spec)).step(make_groups())
    assert told[0] == []
    assert_close(saved_tensors(tmp_path / "shards", suffix="/exp_avg"), oracle.momentum(), 0.1)


@pytest.mark.parametrize(
    ("family", "split", "fused"),
    [
        ("qwen3_moe", TWO, BOTH),
        nightly("gpt_oss", {"data": 3}, BOTH),
        nightly("deepseek_v3", TWO, ["gate_up_proj"]),
        nightly("qwen3_next", TWO, BOTH),
        nightly("glm4_moe", TWO, None),
    ],
    ids=str,
)
def test_peft_and_the_engines_merge_what_the_export_has(model, tmp_path, family, split, fused):
    from peft import PeftModel

    spec = make_spec(model(family), consumers=layout(**split), training={"learningRate": 1e-2})
    spec = with_model(spec, lora={"rank": 3, "targetParameters": fused})
    folder = tmp_path / "model"
    _, version, *_ = run(
        spec, (train, make_groups(count=1)), (publish, 0), (save, tmp_path / "shards"), (export, folder)
    )
    exported = stored(folder)
    changed = [name for name, each in stored(model(family)).items() if not torch.equal(each, exported[name])]
    assert any(".experts." in name for name in changed) == bool(fused)

    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model(family)), folder / "adapter")
    assert sum(".lora_" in name for name in adapted.state_dict()) == len(stored(folder / "adapter"))
    assert_close(
        AutoModelForCausalLM.from_pretrained(folder).state_dict(), adapted.merge_and_unload().state_dict(), 1e-6
    )

    chunks = [chunk for shard, _ in version for chunk in shard.handles]
    for each in LoraReceiver(spec.model, torch.device("cpu")).receive(0, chunks):
        assert each.values.tobytes() == exported[each.name].numpy().tobytes()
    assert_same(rebuilt(chunks), saved_tensors(tmp_path / "shards"))
    export_checkpoint(spec, str(tmp_path / "shards"), str(tmp_path / "again"))
    assert_same(stored(tmp_path / "again"), exported)


@pytest.mark.parametrize(
    ("family", "layers", "fused"), [("mixtral", [], BOTH), nightly("gpt_oss", ["v_proj"], BOTH[:1])], ids=str
)
def test_training_goes_on_from_pefts_adapter(model, tmp_path, family, layers, fused):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=layers, target_parameters=fused, init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model(family)), config)
    adapted.save_pretrained(tmp_path / "peft")
    spec = resolved(model(family), {"path": str(tmp_path / "peft")}, consumers=layout(**TWO))
    run(spec, (export, tmp_path / "model"))
    assert_same(stored(tmp_path / "model/adapter"), stored(tmp_path / "peft"))
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict()
    assert_close(found, adapted.merge_and_unload().state_dict(), 1e-6)
    with pytest.raises(UserError, match=r"targetParameters is .*, but .* has"):
        resolved(model(family), {"path": str(tmp_path / "peft"), "targetParameters": ["down_proj"]})


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_a_frozen_routers_bias_is_not_rounded_to_bfloat16(model, family):
    """A model under LoRA is built in the compute precision, and so is a reference."""
    built = empty_model(make_spec(model(family)).model, torch.bfloat16)
    loaded = AutoModelForCausalLM.from_pretrained(model(family), dtype=torch.bfloat16)
    found, expected = ({name: each.dtype for name, each in lm.state_dict().items()} for lm in (built, loaded))
    assert found == expected and torch.float32 in found.values()


@pytest.mark.nightly
def test_vllm_merges_an_adapter_that_its_latent_attention_would_not_read(model, tmp_path):
    pytest.importorskip("vllm")
    from rljob.producer.engines.vllm.adapter import ServedAdapter

    with pytest.raises(ValueError, match="it adapts kv_b_proj"):
        ServedAdapter(resolved(model("deepseek_v3"), {}).model, torch.device("cpu"), str(tmp_path))


def test_by_default_neither_experts_nor_a_router_are_adapted(tmp_path):
    folder = write_model(tmp_path, "llama4_text", num_local_experts=2, intermediate_size_mlp=32, pad_token_id=None)
    model = with_model(make_spec(folder), lora={}).model
    adapted = {name.split(".")[-3] for name in add_adapter(empty_model(model, torch.float32), model.lora)}
    assert adapted == {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}


@pytest.mark.parametrize(
    ("family", "fused", "message"),
    [
        ("llama", BOTH, "a llama model has no experts"),
        ("mixtral", ["gate.weight"], "have no 'gate.weight'. Choose from down_proj, gate_up_proj"),
    ],
    ids=str,
)
def test_other_parameters_are_refused(model, family, fused, message):
    with pytest.raises(UserError, match=message):
        resolved(model(family), {"targetParameters": fused})


@pytest.mark.parametrize("change", [{"targetParameters": None}, {"targetModules": []}], ids=str)
def test_other_targets_make_another_model(change):
    specs = (with_model(make_spec(), lora={"targetParameters": BOTH} | own) for own in ({}, change))
    changes = changes_between(*(job_record(spec, Provenance()) for spec in specs))
    assert list(of_the_model(changes)) == [f"model.lora.{name}" for name in change]
