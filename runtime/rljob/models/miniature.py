"""A miniature of a model: the same code, layers and heads, but narrow and with random weights."""

import math
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from rljob.models.families import model_class, stated
from rljob.models.resolve import load_config, model_folder
from rljob_api.model import Model
from rljob_api.roles import ConsumerParallelism

VOCABULARY = 64
_WINDOW = 5  # tokens, so that a short episode outgrows it
_PARAMETERS = 50_000_000  # above which it has fewer layers too, as with hundreds of expert-parallel ranks
_FEWEST_LAYERS = 8  # which still have every kind, in the families that alternate them
_MOST_PARAMETERS = 200_000_000


def write_miniature(model: Model, split: ConsumerParallelism, folder: str) -> PreTrainedModel:
    """Writes a model folder, which is the same on every rank. Returns transformers' own model of it, in float32."""
    options = {"dtype": torch.float32, "attn_implementation": "eager", "trust_remote_code": model.trust_remote_code}
    options["experts_implementation"] = "eager"
    config = miniature_config(load_config(model), split, options)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        lm = model_class(config).from_config(config, **options).eval()
        for parameter in lm.parameters():  # a bias of 0 or a norm of 1 would hide that it is applied twice
            if parameter.ndim > 1:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    if model.trust_remote_code:
        for file in Path(model_folder(model, weights=False)).glob("*.py"):
            shutil.copyfile(file, Path(folder, file.name))
    lm.config.save_pretrained(folder)
    safetensors.torch.save_model(lm, f"{folder}/model.safetensors", metadata={"format": "pt"})
    return lm


def miniature_config(config: PreTrainedConfig, split: ConsumerParallelism, options: dict[str, Any]) -> PreTrainedConfig:
    """The config with its widths cut down, to sizes that the layout still divides. `options` are for `from_config`."""

    def parameters(narrow: PreTrainedConfig) -> int:
        with torch.device("meta"):
            return model_class(narrow).from_config(narrow, **options).num_parameters()

    layers = stated(config.get_text_config(), "num_hidden_layers")
    narrow = _narrow(config, split, layers)
    size = parameters(narrow)
    if size > _PARAMETERS:
        fewer = max(layers * _PARAMETERS // size, _FEWEST_LAYERS, split.pipeline)
        narrow = _narrow(config, split, min(layers, fewer))
        size = parameters(narrow)
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it would still have {size:,} parameters")
    return narrow


def _narrow(config: PreTrainedConfig, split: ConsumerParallelism, layers: int) -> PreTrainedConfig:
    values = config.to_dict()
    text = config.get_text_config()
    if text is config:
        return type(config).from_dict(_narrow_decoder(text, split, layers))
    narrow = _narrow_decoder(text, split, layers)
    for name in config.sub_configs:
        if name == "text_config":
            values[name] = narrow
        elif values.get(name):
            values[name] = _narrow_tower(values[name], narrow["hidden_size"])
    return type(config).from_dict(_resized(values, {r"(pad|bos|eos)_token_id": 0, "vocab_size": VOCABULARY}))


def _narrow_decoder(config: PreTrainedConfig, split: ConsumerParallelism, layers: int) -> dict[str, Any]:
    values = config.to_dict()
    for name, value in values.items():
        if isinstance(value, list) and len(value) == stated(config, "num_hidden_layers"):  # an entry for each
            values[name] = value[:layers]
    heads = stated(config, "num_attention_heads") or 1
    rope = values.get("rope_parameters") or {}
    ropes = [each for each in rope.values() if isinstance(each, dict)] or [rope]
    shares = [each.get("partial_rotary_factor") or 1 for each in ropes]  # of a head, that is rotated
    width = 4  # of a head
    while heads * width < 32 or any(int(width * share) % 2 or width * share < 2 for share in shares):
        width += 4
    for each, share in zip(ropes, shares, strict=True):
        _narrow_rope(each, int(width * share) // 2)
    sizes = {
        r"num_hidden_layers": layers,
        r"hidden_size|d_model|n_embd": heads * width,
        r"(\w+_)?intermediate_size(_mlp)?|ffn_dim|\w*ffn_hidden_size": math.lcm(8, split.tensor),
        r"linear_(key|value)_head_dim|(q|kv)_lora_rank": 16,
        r"qk_head_dim": 2 * width,
        r"(qk_rope_|qk_nope_|v_)?head_dim": width,
        r"vocab_size\w*": VOCABULARY,
        r"(pad|bos|eos)_token_id": 0,
        r"sliding_window|attention_chunk_size": _WINDOW,
        # Every token goes to every expert, or rounding would now and then send one to another.
        r"(num|num_local|n_routed|moe_num)_experts|num_experts_per_tok|moe_k|moe_topk|top_k_experts": max(
            2, split.expert
        ),
        r"n_group|topk_group": 1,
        # A narrow head's values are often all near zero, where a norm would magnify rounding from layer to layer.
        r"\w*norm_eps(ilon)?": 0.01,
    }
    return _resized(values, sizes)


def _narrow_rope(rope: dict[str, Any], frequencies: int) -> None:
    """Fits the settings that have a value for each frequency."""
    if "mrope_section" in rope:
        third = frequencies // 3
        rope["mrope_section"] = [frequencies - 2 * third, third, third]
    for name in rope.keys() & {"short_factor", "long_factor"}:
        rope[name] = rope[name][:frequencies]


def _narrow_tower(values: dict[str, Any], text_width: int) -> dict[str, Any]:
    """A tower is only built, and never run."""
    heads = values.get("num_attention_heads") or values.get("num_heads") or 1
    sizes = {"hidden_size|intermediate_size": 4 * heads, "num_hidden_layers|depth": 1, "out_hidden_size": text_width}
    return _resized(values, sizes)


def _resized(values: dict[str, Any], sizes: Mapping[str, float]) -> dict[str, Any]:
    """Gives each number that is set, and whose name matches a pattern, that pattern's size."""
    resized = dict(values)
    for name, value in values.items():
        size = next((size for pattern, size in sizes.items() if re.fullmatch(pattern, name)), None)
        if size is not None and value:
            resized[name] = [size] * len(value) if isinstance(value, list) else size
    return resized
