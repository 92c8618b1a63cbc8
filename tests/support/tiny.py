"""Two-layer models with a byte tokenizer, made without a download. `python tests/support/tiny.py FOLDER` writes one.

A family's name may follow the folder.
"""

import sys
from pathlib import Path

from rljob_api.job import Spec

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VISION_TEMPLATE = CHAT_TEMPLATE.replace(
    "{{ message.content }}",
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}",
)
_FEATURES = {
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 1.0},
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 4.0},
    "mistral": {"sliding_window": 6},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


def peculiarities(family, head_dim=32):
    """The settings that bring into play, in two layers and a dozen tokens, what sets a family apart."""
    window = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
    mixture = {"num_experts_per_tok": 2, "moe_intermediate_size": head_dim * 2, "tie_word_embeddings": False}
    gated = mixture | {"num_experts": 4, "shared_expert_intermediate_size": head_dim * 3}
    grouped = mixture | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}
    grouped |= {"n_shared_experts": 1, "first_k_dense_replace": 1}
    delta_net = {"layer_types": ["linear_attention", "full_attention"], "partial_rotary_factor": 0.75}
    delta_net |= {"linear_key_head_dim": head_dim, "linear_value_head_dim": head_dim}
    delta_net |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    mrope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [head_dim // 8] * 3, "mrope_interleaved": True}
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
    latent = {"q_lora_rank": head_dim * 2, "kv_lora_rank": head_dim * 2, "num_key_value_heads": 4}
    latent |= {"qk_rope_head_dim": head_dim, "qk_nope_head_dim": head_dim * 2, "v_head_dim": head_dim * 2}
    sigmoid = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # which only vLLM reads
    untruncated = {"truncate": False, "beta_fast": 32.0, "beta_slow": 1.0}
    sinks = {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.0, "tie_word_embeddings": False}
    plain = {"rope_type": "default", "rope_theta": 1e4}
    by_layer = {"rope_parameters": {"sliding_attention": plain, "full_attention": yarn}, "pad_token_id": None}
    return {
        "deepseek_v3": grouped | latent | sigmoid | {"rope_parameters": yarn | {"mscale": 1.0, "mscale_all_dim": 1.0}},
        "gemma3_text": window | {"query_pre_attn_scalar": head_dim * 2, "pad_token_id": None},
        "glm4_moe": grouped | {"use_qk_norm": True, "attention_bias": True},
        "gpt_oss": window | sinks | {"rope_parameters": yarn | untruncated},
        "olmo3": window | by_layer | {"tie_word_embeddings": False},
        "qwen3_5_moe_text": delta_net | gated | {"rope_parameters": mrope},
        "qwen3_5_text": delta_net | {"rope_parameters": mrope},
        "qwen3_next": delta_net | gated,
    }.get(family, {})


def enliven(model):
    """Makes random what transformers starts at a constant, which would hide a norm or a bias that was left out."""
    import torch

    for name, tensor in model.state_dict().items():
        if name.endswith("sinks"):
            tensor.normal_()
        elif name.endswith(("A_log", "dt_bias")):  # so that a delta net's state lasts for tens of tokens
            tensor.uniform_(-2.0, -0.5)
        elif tensor.is_floating_point() and tensor.min() == tensor.max():
            tensor.add_(torch.randn_like(tensor), alpha=0.1)


def write_model(folder, family="llama", seed=0, **overrides):
    """`family` is a `model_type`. Those that `peculiarities` lists get those settings, and are enlivened."""
    import torch
    from transformers import AutoModelForCausalLM

    tokenizer = byte_tokenizer()
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(_config(family, tokenizer, overrides))
    if peculiarities(family):
        enliven(model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def write_family(folder, family, **overrides):
    """Any family of docs/models.md, in the class of its checkpoints, enlivened and with its own features in play."""
    import torch
    import transformers as hf

    from support.tiny_vision import TEMPLATES, write_image_model

    if family in ("idefics3", "llava"):
        write_vision_model(folder, family, **overrides)
    elif family in TEMPLATES:
        write_image_model(folder, family, **overrides)
    else:
        write_model(folder, family, **_FEATURES.get(family, {}) | overrides)
    own_class = getattr(hf, hf.AutoConfig.from_pretrained(folder).architectures[0])
    model = own_class.from_pretrained(folder)
    torch.manual_seed(0)
    enliven(model)
    Path(folder, "model.safetensors").unlink()  # the model may map it
    model.save_pretrained(folder)
    return str(folder)


def write_vision_model(folder, family="idefics3", seed=0, **overrides):
    """With its processor. A tile of 16 pixels is 4 tokens. idefics3, like SmolVLM, makes up to 5 tiles of an image."""
    import torch
    import transformers as hf

    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer = byte_tokenizer("<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *tiles)
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    tower |= {"image_size": 16, "initializer_range": 0.1}
    text = _config("llama", tokenizer, {"tie_word_embeddings": False} | overrides)
    shared = {"text_config": text, "image_token_id": tokenizer.convert_tokens_to_ids("<image>")}
    shared |= {"tie_word_embeddings": text.tie_word_embeddings}
    if family == "idefics3":
        config = hf.Idefics3Config(vision_config=tower | {"patch_size": 4}, scale_factor=2, pad_token_id=None, **shared)
        pixels = hf.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        processor = hf.Idefics3Processor(pixels, tokenizer, image_seq_len=4, chat_template=VISION_TEMPLATE)
    else:
        config = hf.LlavaConfig(vision_config=hf.CLIPVisionConfig(**tower, patch_size=8), image_seq_length=4, **shared)
        pixels = hf.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
        processor = hf.LlavaProcessor(pixels, tokenizer, 8, "default", VISION_TEMPLATE, num_additional_image_tokens=1)
    torch.manual_seed(seed)
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def write_whole_model(folder, family, **overrides):
    """A model with a vision tower that is trained on text alone, such as `qwen3_5` or `gemma3`."""
    import torch
    import transformers as hf

    tokenizer = byte_tokenizer("<image>")
    text = _settings(tokenizer) | {"tie_word_embeddings": False, "pad_token_id": None} | overrides
    tower = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower |= {"image_size": 16, "patch_size": 4}
    if family.startswith("qwen3_5"):
        text |= {"layer_types": ["linear_attention", "full_attention"], "mtp_num_hidden_layers": 1}
        text |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
        tower = {"hidden_size": 32, "intermediate_size": 16, "depth": 1, "num_heads": 2}
        tower |= {"out_hidden_size": text["hidden_size"], "num_position_embeddings": 16}
    shared = {"mm_tokens_per_image": 4, "image_token_index": len(tokenizer) - 1} if family == "gemma3" else {}
    config = hf.AutoConfig.for_model(
        family, text_config=text, vision_config=tower, tie_word_embeddings=text["tie_word_embeddings"], **shared
    )
    torch.manual_seed(0)
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def byte_tokenizer(*special, fillers=0):
    """`fillers` more tokens can be decoded, each to a word of its own, but no text is encoded to them."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet()) + [f"Ġ{number}" for number in range(fillers)]
    backend = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", *special])
    # As in SmolLM2, the pad token is the end-of-sequence token and the embeddings are tied.
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    )


def _config(family, tokenizer, overrides):
    from transformers import AutoConfig

    peculiar = peculiarities(family, overrides.get("head_dim", 32))
    return AutoConfig.for_model(family, **_settings(tokenizer) | peculiar | overrides)


def _settings(tokenizer):
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 1024,
        "tie_word_embeddings": True,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }


def spec_fields(model="unused", **sections):
    """A small job's spec as a dict. Each given section is laid over the default one."""
    fields = {
        "model": {"name": model},
        "data": {"train": [{"rows": [{"prompt": f"{n} + 1?", "answer": str(n + 1)} for n in range(10)]}]},
        "rewards": [{"type": "exact"}],
        "rollout": {"samplesPerPrompt": 4, "maxNewTokens": 8},
        "training": {"steps": 3, "promptsPerStep": 2, "learningRate": 1e-3},
    }
    for name, value in sections.items():
        fields[name] = fields.get(name, {}) | value if isinstance(value, dict) else value
    return fields


def make_spec(model="unused", **sections):
    return Spec.model_validate(spec_fields(model, **sections))


if __name__ == "__main__":
    write_model(*sys.argv[1:])
