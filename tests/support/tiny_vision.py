"""Two-layer vision-language models, with transformers' real processors and TRL's copies of the real chat templates."""

import io
from importlib.util import find_spec
from pathlib import Path

from support.tiny import byte_tokenizer

TEMPLATES = {
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen3_vl": "qwen3_vl",
    "qwen3_vl_moe": "qwen3_vl",
    "qwen3_5": "qwen3_5_nothink",
    "qwen3_5_moe": "qwen3_5_nothink",
    "gemma3": "gemma3",
}
_QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_TEXT = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "initializer_range": 0.05,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": None,
}
_TOWER = {"hidden_size": 64, "intermediate_size": 32, "patch_size": 4, "initializer_range": 0.1}


def write_image_model(folder, family="qwen3_vl", seed=0, **overrides):
    """Writes a family of `TEMPLATES`. `overrides` are of the text model's config.

    Qwen's have a token for each 8 by 8 pixels, and 2 to 16 for an image. Gemma's has 4 for an image.
    """
    import torch
    from transformers import AutoModelForImageTextToText

    template = Path(find_spec("trl").origin).with_name("chat_templates") / f"{TEMPLATES[family]}.jinja"
    config, processor = (_gemma if family == "gemma3" else _qwen)(family, template.read_text(), _TEXT | overrides)
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(config)
    if family == "gemma3":  # it starts at zero, which would make all images alike
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def noise(seed, width=24, height=24):
    """A PNG file of random pixels."""
    import numpy as np
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)).save(file, "PNG")
    return file.getvalue()


def _qwen(family, template, text):
    import transformers as hf

    tokenizer = byte_tokenizer("<|endoftext|>", *_QWEN_TOKENS.values())
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"])
    tokenizer.chat_template = template
    own = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    tower = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": text["hidden_size"]}
    rope = {"rope_type": "default", "rope_theta": 100.0}  # so low that every axis turns within a small image
    pairs = text["head_dim"] // 2
    if family == "qwen2_5_vl":
        tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
    else:
        tower |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1] if "vl" in family else []}
        rope["mrope_interleaved"] = True
    if family.startswith("qwen3_5"):
        own["layer_types"] = ["linear_attention", "full_attention"] * (text["num_hidden_layers"] // 2)
        own |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
        own |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    if family.endswith("moe"):
        own |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        own["norm_topk_prob"] = True  # which the real configs state, and only vLLM reads
    if family == "qwen3_5_moe":
        own["shared_expert_intermediate_size"] = 32
    if family.startswith("qwen3_5"):
        rope["partial_rotary_factor"] = 0.75
        pairs = pairs * 3 // 4
    own["rope_parameters"] = rope | {"mrope_section": [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]}
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in _QWEN_TOKENS.items()}
    config = hf.AutoConfig.for_model(
        family, text_config=own | text, vision_config=tower, tie_word_embeddings=text["tie_word_embeddings"], **ids
    )
    sizes = {"patch_size": 4, "size": {"shortest_edge": 2 * 64, "longest_edge": 16 * 64}}
    pixels = hf.Qwen2VLImageProcessor(**sizes)
    if family == "qwen2_5_vl":
        return config, hf.Qwen2_5_VLProcessor(pixels, tokenizer, hf.Qwen2VLVideoProcessor(**sizes), template)
    return config, hf.Qwen3VLProcessor(pixels, tokenizer, hf.Qwen3VLVideoProcessor(**sizes), template)


def _gemma(family, template, text):
    import transformers as hf

    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer("<bos>", "<start_of_turn>", "<end_of_turn>").backend_tokenizer,
        bos_token="<bos>",
        eos_token="<end_of_turn>",
        pad_token="<|im_end|>",
        extra_special_tokens=_GEMMA_TOKENS,
        chat_template=template,
    )
    tokenizer.add_tokens(["\n\n", "\n\n\n", "\n\n\n\n"])  # as in Gemma's own, an image's line breaks join the text's
    own = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "query_pre_attn_scalar": 32}
    own["layer_types"] = ["sliding_attention", "full_attention"] * (text["num_hidden_layers"] // 2)
    own["sliding_window"] = 7
    tower = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "vision_use_head": False}
    config = hf.AutoConfig.for_model(
        family,
        text_config=own | text,
        vision_config=tower,
        tie_word_embeddings=text["tie_word_embeddings"],
        mm_tokens_per_image=4,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in _GEMMA_TOKENS.items()},
    )
    pixels = hf.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    return config, hf.Gemma3Processor(pixels, tokenizer, template, image_seq_length=4)
