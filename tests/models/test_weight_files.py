"""Reading a checkpoint by the box, and dequantising it."""

import json
import random
from pathlib import Path

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from rljob.errors import UserError
from rljob.models.conversion import to_checkpoint
from rljob.models.loading import ModelFiles, empty_model, whole_model
from rljob.models.resolve import load_config, resolve_model
from rljob.models.weight_files import WeightFiles
from rljob_api.model import Model
from support.quantized import BLOCK, CONFIGS, write_dequantized, write_quantized
from support.tiny import write_model
from support.tiny_vision import write_image_model

SIZES = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "moe_intermediate_size": 32, "num_experts": 4}
SIZES |= {"num_experts_per_tok": 2}


def files_of(folder):
    model = Model(name=str(folder))
    return ModelFiles(model, empty_model(model, torch.float32))


def assert_boxes_match(files, expected):
    """Each tensor, whole and in random boxes."""
    draws = random.Random(0)
    for name, whole in files.read(files.shapes):
        assert torch.equal(whole.float(), expected[name].float()), name
        for _ in range(4):
            box = [slice(*sorted(draws.sample(range(size + 1), 2))) for size in whole.shape]
            shard = torch.full(whole[tuple(box)].shape, torch.nan)
            files.read_into(name, shard, tuple(part.start for part in box))
            assert torch.equal(shard, whole[tuple(box)].float()), (name, box)


def rewrite(path, change):
    tensors = safetensors.torch.load(Path(path).read_bytes())
    safetensors.torch.save_file(change(tensors), path, metadata={"format": "pt"})


@pytest.mark.parametrize(("family", "kind"), [("qwen3_moe", "block"), ("llama", "tensor"), ("gpt_oss", "mxfp4")])
def test_a_quantised_model_is_what_transformers_makes_of_it(tmp_path, family, kind):
    folder = write_quantized(write_model(tmp_path / "source", family, **SIZES), tmp_path / "quantised", kind)
    plain = write_dequantized(folder, tmp_path / "plain")
    expected = AutoModelForCausalLM.from_pretrained(plain).state_dict()
    model = resolve_model(Model(name=folder))
    files = files_of(folder)
    assert_boxes_match(files, expected)
    assert not files.extras and WeightFiles(Path(folder)).shapes == WeightFiles(Path(plain)).shapes
    loaded, missing = whole_model(model, AutoModelForCausalLM, load_config(model), "cpu")
    assert not missing and all(torch.equal(tensor, expected[name]) for name, tensor in loaded.state_dict().items())


@pytest.mark.parametrize("kind", ["channel", "block"])
def test_scales_by_channel_and_a_short_last_block(tmp_path, kind):
    """48 rows are a block and a half, which transformers would take for two of 24. So it is given two whole ones."""
    source = write_model(tmp_path / "source", **SIZES | {"intermediate_size": 48})
    folder = write_quantized(source, tmp_path / "quantised", kind)
    expected = safetensors.torch.load_file(f"{folder}/model-1.safetensors")
    for name, scales in safetensors.torch.load_file(f"{folder}/model-2.safetensors").items():
        key = name.partition("_scale")[0]
        rows, columns = expected[key].shape
        padding = (0, -columns % BLOCK, 0, -rows % BLOCK) if kind == "block" else (0, 0)
        padded = torch.nn.functional.pad(expected[key].float(), padding)
        expected[key] = Fp8Dequantize(None)._dequantize_one(padded, scales, torch.float32)[:rows, :columns]
    resolve_model(Model(name=folder))
    assert_boxes_match(files_of(folder), expected)
    for key, original in safetensors.torch.load_file(f"{source}/model.safetensors").items():
        assert (expected[key] - original).norm() < 0.05 * original.norm()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda scales: dict(list(scales.items())[1:]), "there is no .*_scale_inv"),
        (lambda scales: {key: each.repeat(3, 1) for key, each in scales.items()}, "fits neither channels nor"),
    ],
    ids=["missing", "misshapen"],
)
def test_fp8_without_its_scales_is_refused(tiny_model, tmp_path, change, message):
    rewrite(Path(write_quantized(tiny_model, tmp_path, "block"), "model-2.safetensors"), change)
    with pytest.raises(UserError, match=message):
        files_of(tmp_path)


@pytest.mark.parametrize("stated", [{"format": "pack-quantized"}, {"transform_config": {"config_groups": {}}}], ids=str)
def test_what_a_scale_does_not_bring_back_is_refused(tiny_model, tmp_path, stated):
    path = Path(write_quantized(tiny_model, tmp_path, "channel"), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": CONFIGS["channel"] | stated}))
    with pytest.raises(UserError, match="only FP8 and MXFP4"):
        resolve_model(Model(name=str(tmp_path)))


def test_a_stale_quantization_config_can_be_overridden(tmp_path):
    path = Path(write_model(tmp_path), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": {"quant_method": "awq"}}))
    model = resolve_model(Model(name=str(tmp_path), configOverrides={"quantization_config": None}))
    assert not whole_model(model, AutoModelForCausalLM, load_config(model), "cpu")[1]
    load_config(Model(name=str(tmp_path)))  # with which the export and vLLM's launch compare


def test_experts_that_are_stored_transposed_are_read_by_the_box_and_go_back_so(tmp_path):
    """As in Qwen3-VL's own checkpoints. vLLM takes no other layout."""
    folder = write_image_model(tmp_path, "qwen3_vl_moe", hidden_size=96)
    expected = AutoModelForImageTextToText.from_pretrained(folder).state_dict()
    rewrite(
        tmp_path / "model.safetensors",
        lambda _: {name: each.mT.contiguous() if ".experts." in name else each for name, each in expected.items()},
    )
    files = files_of(folder)
    assert_boxes_match(files, expected)
    model = Model(name=folder)
    loaded, _ = whole_model(model, AutoModelForImageTextToText, load_config(model), "cpu")
    for name in (name for name in expected if ".experts." in name):
        assert files.inner_dim(name) == 1
        assert torch.equal(files.as_exported(name, expected[name])[name], expected[name].mT)
        assert torch.equal(to_checkpoint(loaded, name, loaded.get_parameter(name))[name], expected[name].mT)


def test_an_extra_layer_that_is_stored_another_way_does_not_rename_the_others(tmp_path):
    """As in Qwen3.5, whose experts are fused, but for those of its MTP layer."""
    model = AutoModelForCausalLM.from_pretrained(write_model(tmp_path, "qwen3_moe", **SIZES))
    fused = dict(model.named_parameters())
    extra = {"mtp.layers.0.mlp.experts.0.down_proj.weight": torch.ones(64, 32)}
    rewrite(tmp_path / "model.safetensors", lambda _: fused | extra)
    files = files_of(tmp_path)
    assert files.extras.keys() == extra.keys()
    assert all(files.as_stored(name, tensor).keys() == {name} for name, tensor in fused.items())
    assert_boxes_match(files, fused)


def test_a_rank_compares_its_own_rows_of_a_tied_head(tiny_model, tmp_path):
    def with_head(tensors):
        head = tensors["model.embed_tokens.weight"].clone()
        head[100] += 1
        return tensors | {"lm_head.weight": head}

    rewrite(Path(write_model(tmp_path), "model.safetensors"), with_head)
    files = files_of(tmp_path)
    files.read_into("model.embed_tokens.weight", torch.empty(50, 128), (0, 0))
    with pytest.raises(UserError, match="tie_word_embeddings"):
        files.read_into("model.embed_tokens.weight", torch.empty(50, 128), (60, 0))
