"""An export is its source but for the trained values, also where the trained model holds only a part of the source."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

from rljob.consumer.export import export_checkpoint
from rljob.models.checks import check_trainable
from rljob.models.resolve import resolve_model
from support import ranks
from support.ranks import (
    assert_close,
    assert_same,
    export,
    layout,
    make_groups,
    run,
    save,
    stored,
    train,
    weights,
    with_model,
)
from support.tiny import make_spec, write_model, write_whole_model

SMALL = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8}
DECAY = {"optimizer": {"weightDecay": 0.1}}
UNTRAINED = ("visual.", "vision_tower.", "projector.", "mtp.", "layers.2.")


def change_weights(folder, change):
    file = Path(folder, "model.safetensors")
    tensors = change(safetensors.torch.load(file.read_bytes()))
    safetensors.torch.save_file({name: tensor.clone() for name, tensor in tensors.items()}, file, {"format": "pt"})


def with_mtp_layer(tensors):
    """As in DeepSeek-V3 and GLM, it follows the last layer."""
    last = {name: tensor for name, tensor in tensors.items() if "layers.1." in name}
    return tensors | {name.replace("layers.1.", "layers.2."): tensor.bfloat16() for name, tensor in last.items()}


def write_source(kind, folder):
    if kind in ("qwen3_5", "gemma3"):
        write_whole_model(folder, kind, **SMALL)
        change_weights(folder, lambda tensors: tensors | {"mtp.fc.weight": torch.randn(4, 4)})
        Path(folder, "preprocessor_config.json").write_text('{"patch_size": 4}')
    elif kind == "mtp":
        experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        change_weights(write_model(folder, "qwen3_moe", **SMALL, **experts, num_nextn_predict_layers=1), with_mtp_layer)
    elif kind == "tied head":
        write_model(folder, **SMALL)
        change_weights(folder, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    elif kind == "no prefix":
        write_model(folder, **SMALL)
        change_weights(folder, lambda tensors: {name.removeprefix("model."): each for name, each in tensors.items()})
    return Path(folder)


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


@pytest.mark.parametrize(
    ("kind", "split", "lora"),
    [
        ("qwen3_5", {}, None),
        ("gemma3", {}, None),
        ("mtp", {"pipeline": 2}, None),
        ("mtp", {"data": 2}, None),
        ("mtp", {"data": 2}, {"rank": 2}),
        ("tied head", {"pipeline": 2}, None),
        ("no prefix", {}, {"rank": 2}),
    ],
    ids=str,
)
def test_an_export_has_every_tensor_and_file_of_its_source(tmp_path, kind, split, lora):
    source = write_source(kind, tmp_path / "source")
    files = {path.name: path.read_bytes() for path in source.iterdir() if path.suffix != ".safetensors"}
    for name in ("notes.txt", "keys.py", "trainer_state.json"):
        (source / name).write_text("no part of the model")
    spec = with_model(make_spec(str(source), consumers=layout(**split), training=DECAY), lora=lora)
    run(spec, (train, make_groups()), (ranks.export_in_small_files, tmp_path / "live"), (save, tmp_path / "shards"))
    export_checkpoint(spec, str(tmp_path / "shards"), str(tmp_path / "later"))

    before, after = stored(source), stored(tmp_path / "live")
    assert after.keys() == before.keys()
    assert_same(stored(tmp_path / "later"), after)
    for name, tensor in before.items():
        if any(part in name for part in UNTRAINED):
            assert_same(after[name], tensor)
        elif name.endswith("v_proj.weight"):
            assert not torch.equal(after[name], tensor)
    if kind == "tied head":
        assert_same(after["lm_head.weight"], after["model.embed_tokens.weight"])
    assert config_of(tmp_path / "later") == json.loads(files.pop("config.json"))
    assert {path.name for path in (tmp_path / "later").iterdir()} - {"adapter"} == {
        *files,
        "config.json",
        "model.safetensors",
    }
    assert all((tmp_path / "live" / name).read_bytes() == content for name, content in files.items())
    own_class = getattr(transformers, config_of(source)["architectures"][0])
    assert not own_class.from_pretrained(tmp_path / "live", output_loading_info=True)[1]["missing_keys"]


def test_the_config_has_the_overrides_and_the_layers_that_they_remove_stay_out(tmp_path):
    source = write_source("tied head", tmp_path / "source")
    spec = with_model(make_spec(str(source)), dtype="bfloat16", configOverrides={"num_hidden_layers": 1})
    run(spec, (export, tmp_path / "model"))
    assert config_of(tmp_path / "model") == config_of(source) | {"num_hidden_layers": 1, "dtype": "bfloat16"}
    assert stored(tmp_path / "model").keys() == {name for name in stored(source) if "layers.1." not in name}


def test_an_adapter_fits_the_sources_own_class_and_training_goes_on_from_it(tmp_path):
    from peft import PeftModel

    source = str(write_source("qwen3_5", tmp_path / "source"))
    spec = with_model(make_spec(source), lora={"rank": 2})
    _, (trained,), _ = run(spec, (train, make_groups()), (weights,), (export, tmp_path / "model"))
    load = transformers.Qwen3_5ForConditionalGeneration.from_pretrained
    by_peft = PeftModel.from_pretrained(load(source), tmp_path / "model/adapter").merge_and_unload()
    assert_close(load(tmp_path / "model").state_dict(), by_peft.state_dict(), 1e-6)

    file = tmp_path / "model/adapter/adapter_model.safetensors"
    of_whole_model = safetensors.torch.load(file.read_bytes())
    of_text_model = {name.replace(".language_model.", "."): tensor for name, tensor in of_whole_model.items()}
    for tensors in (of_whole_model, of_text_model):
        safetensors.torch.save_file(tensors, file)
        onward = with_model(spec, lora={"path": str(file.parent)})
        onward = check_trainable(onward.model_copy(update={"model": resolve_model(onward.model)}))
        assert_same(run(onward, (weights,))[0][0], trained)
