"""From the trainer's adapter to the engines and the exports."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from rljob.consumer.export import export_checkpoint
from rljob.core.episode import SamplingParams
from rljob.errors import UserError
from rljob.models.checks import check_trainable
from rljob.models.resolve import resolve_model
from rljob.producer.engines import start_engine
from rljob.producer.engines.base import Request
from rljob.weights.receiver import LoraReceiver
from rljob.weights.sender import WeightSender
from rljob.weights.staging import StagingBuffer, read_staged
from support.ranks import (
    assert_close,
    assert_same,
    export,
    layout,
    load,
    make_groups,
    merged,
    run,
    save,
    saved_tensors,
    stored,
    together,
    train,
    weights,
    with_model,
)
from support.tiny import make_spec
from support.weight_versions import Policy, put_copy, whole_shards


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    """The spec, a folder with a checkpoint and an export, and the adapter that was published after each step."""
    folder = tmp_path_factory.mktemp("lora")
    spec = make_spec(model("qwen3_moe"), consumers=layout(2), training={"learningRate": 1e-2})
    spec = with_model(spec, lora={"rank": 4})
    steps = [action for step in (1, 2) for action in ((train, make_groups(step), step), (weights,))]
    results = run(spec, *steps, (save, folder / "shards"), (export, folder / "model"))
    return spec, folder, [together(results[1]), together(results[3])]


def test_only_the_adapter_is_published_and_saved(trained):
    spec, folder, adapters = trained
    assert len(adapters[1]) == 2 * 4 * 2 and all(".lora_" in name for name in adapters[1])
    assert_same(saved_tensors(folder / "shards"), adapters[1])
    alone = spec.model_copy(update={"consumers": make_spec().consumers})
    assert_same(together(run(alone, (load, folder / "shards"), (weights,))[1]), adapters[1])


def test_peft_merges_the_exported_adapter_into_the_exported_model(trained, tmp_path):
    from peft import PeftModel

    spec, folder, _ = trained
    base = AutoModelForCausalLM.from_pretrained(spec.model.name)
    expected = PeftModel.from_pretrained(base, folder / "model/adapter").merge_and_unload().state_dict()
    assert_close(AutoModelForCausalLM.from_pretrained(folder / "model").state_dict(), expected, 1e-6)
    export_checkpoint(spec, str(folder / "shards"), str(tmp_path))
    assert_same(stored(tmp_path), stored(folder / "model"))
    assert_same(stored(tmp_path / "adapter"), stored(folder / "model/adapter"))


@pytest.fixture(scope="module")
def from_peft(model, tmp_path_factory):
    """The folder of an adapter that peft made, and the weights that peft merges from it."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=4, lora_alpha=3, use_rslora=True, target_modules=r".*\.(v|up)_proj", init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model("llama")), config)
    adapted.save_pretrained(folder := tmp_path_factory.mktemp("peft"))
    return folder, adapted.merge_and_unload().state_dict()


def resolved(folder, lora, **sections):
    spec = with_model(make_spec(folder, **sections), lora=lora)
    spec = spec.model_copy(update={"model": resolve_model(resolve_model(spec.model))})
    check_trainable(spec)
    return spec


def test_training_goes_on_from_pefts_adapter(model, from_peft, tmp_path):
    folder, expected = from_peft
    sections = {"consumers": layout(pipeline=2), "algorithm": {"kl": {"coefficient": 0.1}}}
    spec = resolved(model("llama"), {"path": str(folder)}, **sections)
    assert (spec.model.lora.rank, spec.model.lora.alpha, spec.model.lora.target_modules) == (
        4,
        6,
        ["up_proj", "v_proj"],
    )
    _, stats = run(spec, (export, tmp_path), (train, make_groups()))
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), expected, 1e-6)
    assert merged(stats)["kl/avg"] > 1e-3  # the reference is the base model, without the adapter


@pytest.mark.parametrize(
    ("family", "lora", "config", "message"),
    [
        ("llama", {"rank": 8}, {}, "lora.rank is 8, but .* has 4"),
        ("llama", {"targetModules": ["q_proj"]}, {}, "lora.targetModules is"),
        ("llama", {}, {"alpha_pattern": {"v_proj": 1}}, "not plain LoRA: it has alpha_pattern"),
        ("llama", {}, {"init_lora_weights": "pissa"}, "pissa"),
        ("llama", {}, {"peft_type": "IA3"}, "IA3"),
        ("llama", {"path": "/absent/adapter"}, {}, "not a folder"),
        ("llama", {}, None, "has no adapter_config.json"),
        ("untied", {}, {}, "layers.2.* is absent in"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(model, from_peft, tmp_path, family, lora, config, message):
    shutil.copy(from_peft[0] / "adapter_model.safetensors", tmp_path)
    if config is not None:
        own = json.loads((from_peft[0] / "adapter_config.json").read_text())
        (tmp_path / "adapter_config.json").write_text(json.dumps(own | config))
    with pytest.raises(UserError, match=message):
        resolved(model(family), {"path": str(tmp_path)} | lora)


def versions(adapters):
    publisher = WeightSender(put_copy, chunk_bytes=300)
    for version, adapter in enumerate(adapters, 1):
        yield version, publisher.capture(version, whole_shards(adapter)).result().handles


async def test_the_transformers_engine_samples_from_the_merged_model(trained):
    spec, folder, adapters = trained
    engine, request = await start_engine(spec, torch.device("cpu")), Request([1, 2, 3], SamplingParams(8, 0.7), seed=0)
    for update in versions(adapters):
        await engine.update(*update)
    completion = await engine.generate(request)
    await engine.close()
    assert Policy(folder / "model").gap(request, completion) < 1e-4 < Policy(spec.model.name).gap(request, completion)


def test_what_vllm_reloads_from_is_the_merged_model(trained):
    spec, folder, adapters = trained
    receiver, staging = LoraReceiver(spec.model, torch.device("cpu")), StagingBuffer()
    for update in versions(adapters):
        staging.write(receiver.receive(*update))
    assert_same(dict(read_staged(staging.memory, staging.tensors)), stored(folder / "model"))
