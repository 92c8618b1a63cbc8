"""Model folders with the sizes of published models, and with weights that take no room: files that are all holes."""

import json
import math
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore

from rljob.models.conversion import to_checkpoint
from rljob.models.loading import empty_model, named_tensors
from rljob_api.model import Model
from support.tiny import byte_tokenizer

_NAMES = [
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "vocab_size",
]
_QWEN = {"num_experts": 128, "num_experts_per_tok": 8, "max_position_embeddings": 40960}
SIZES = {
    "mixtral-8x7b": ("mixtral", (4096, 32, 32, 8, 14336, 32000), {"num_local_experts": 8, "num_experts_per_tok": 2}),
    "qwen3-30b-a3b": ("qwen3_moe", (2048, 48, 32, 4, 6144, 151936), _QWEN | {"moe_intermediate_size": 768}),
    "qwen3-235b-a22b": ("qwen3_moe", (4096, 94, 64, 4, 12288, 151936), _QWEN | {"moe_intermediate_size": 1536}),
    "qwen2.5-32b": ("qwen2", (5120, 64, 40, 8, 27648, 152064), {"max_position_embeddings": 131072}),
    "qwen3-vl-8b": ("qwen3_vl_text", (4096, 36, 32, 8, 12288, 151936), {"max_position_embeddings": 262144}),
}
_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 4096}
_TOWER |= {"patch_size": 16, "num_position_embeddings": 2304, "deepstack_visual_indexes": [8, 16, 24]}
_FILE_BYTES = 4 * 10**9


def write_config(folder, name, **overrides):
    """All of a model but its weights, which are an empty file."""
    from transformers import AutoConfig

    family, sizes, settings = SIZES[name]
    settings = (
        dict(zip(_NAMES, sizes, strict=True)) | {"head_dim": 128, "tie_word_embeddings": False} | settings | overrides
    )
    if family == "qwen3_vl_text":
        _write_vision_config(Path(folder), settings)
    else:
        AutoConfig.for_model(family, **settings).save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
    Path(folder, "model.safetensors").write_bytes(b"\2" + 7 * b"\0" + b"{}")
    return str(folder)


def _write_vision_config(folder, text):
    from support.tiny_vision import write_image_model

    write_image_model(folder, "qwen3_vl")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= text
    config["text_config"]["rope_parameters"]["mrope_section"] = [24, 20, 20]
    config["vision_config"] |= _TOWER
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    path = folder / "processor_config.json"
    processor = json.loads(path.read_text())
    processor["image_processor"] |= {"patch_size": 16, "size": {"shortest_edge": 2**16, "longest_edge": 2**24}}
    path.write_text(json.dumps(processor))


def write_hollow_model(folder, name, **overrides):
    """With zeros in bfloat16, under the names that transformers saves. Returns their bytes."""
    lm = empty_model(Model(name=write_config(folder, name, **overrides)), torch.bfloat16)
    lm._weight_conversions = None  # the family's own
    Path(folder, "model.safetensors").unlink()
    headers = [{}]
    end = total = 0
    for own_name, tensor in named_tensors(lm).items():
        for key, part in to_checkpoint(lm, own_name, tensor.detach()).items():
            if end > _FILE_BYTES:
                headers.append({})
                end = 0
            size = 2 * math.prod(part.shape)
            headers[-1][key] = {"dtype": "BF16", "shape": list(part.shape), "data_offsets": [end, end + size]}
            end += size
            total += size
    for number, header in enumerate(headers):
        text = json.dumps(header).encode()
        with open(f"{folder}/model-{number}.safetensors", "wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + max(each["data_offsets"][1] for each in header.values()))
    files = {key: f"model-{number}.safetensors" for number, header in enumerate(headers) for key in header}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return total


@contextmanager
def fake_rank(rank, ranks):
    """This process as one rank of torch's fake process group."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()
        _clear_sharding_prop_cache()  # or the next world would be handed this one's equal meshes
