"""Quantises a tiny model's folder, under the names and in the layouts that published checkpoints have."""

import json
import shutil
from pathlib import Path

import safetensors.torch
import torch

BLOCK = 32
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
_CHANNELS = {"weights": {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}}
CONFIGS = {
    "block": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
    },
    "tensor": {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
    "channel": {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"0": _CHANNELS}},
    "mxfp4": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]},
}


def write_quantized(source, folder, kind):
    """The scales go in a file of their own, as they sometimes do in DeepSeek's checkpoints."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    folder = Path(folder)
    weights = safetensors.torch.load_file(Path(source, "model.safetensors"))
    scales = {}
    for key in [key for key in weights if "_proj" in key and "bias" not in key and "visual" not in key]:
        if kind == "mxfp4" and ".experts." in key:
            weights[f"{key}_blocks"], scales[f"{key}_scales"] = _random_mxfp4(weights.pop(key).shape)
        elif kind != "mxfp4":
            weights[key], scales[key + ("_scale" if kind == "channel" else "_scale_inv")] = _fp8(weights[key], kind)
        if kind == "tensor":
            scales[key.replace(".weight", ".activation_scale")] = torch.ones(())
    files = {"model-1.safetensors": weights, "model-2.safetensors": scales}
    for name, tensors in files.items():
        safetensors.torch.save_file(tensors, folder / name, metadata={"format": "pt"})
    index = {"metadata": {}, "weight_map": {key: name for name, tensors in files.items() for key in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": CONFIGS[kind]}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def _fp8(matrix, kind):
    if kind != "block":
        scales = (matrix.abs().amax(-1, keepdim=True) if kind == "channel" else matrix.abs().max()) / _FP8_MAX
        return (matrix / scales).to(torch.float8_e4m3fn), scales
    scales = torch.nn.functional.max_pool2d(matrix.abs()[None], BLOCK, ceil_mode=True)[0] / _FP8_MAX
    each = scales.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)[..., : matrix.shape[-2], : matrix.shape[-1]]
    return (matrix / each).clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn), scales


def _random_mxfp4(shape):
    experts, inputs, outputs = shape
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8, generator=generator)
    return blocks, torch.randint(118, 122, blocks.shape[:-1], dtype=torch.uint8, generator=generator)


def write_dequantized(quantized, folder):
    """The model as transformers itself dequantises it, saved plain."""
    import transformers as hf

    stated = json.loads(Path(quantized, "config.json").read_text())["quantization_config"]
    kind = hf.Mxfp4Config if stated["quant_method"] == "mxfp4" else hf.FineGrainedFP8Config
    loaded = hf.AutoModelForCausalLM.from_pretrained(
        quantized, dtype=torch.float32, quantization_config=kind(dequantize=True)
    )
    config = hf.AutoConfig.from_pretrained(quantized)
    del config.quantization_config
    plain = hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    plain.load_state_dict(loaded.state_dict())
    plain.save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(quantized).save_pretrained(folder)
    return str(folder)
