"""Two-layer models with a byte tokenizer, made without a download. `python tests/support/tiny.py FOLDER` writes one."""

import sys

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


def write_model(folder, family="llama", seed=0, **overrides):
    import torch
    from transformers import AutoModelForCausalLM

    tokenizer = byte_tokenizer()
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(_config(family, tokenizer, overrides)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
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

    return AutoConfig.for_model(family, **_settings(tokenizer) | overrides)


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
    write_model(sys.argv[1])
