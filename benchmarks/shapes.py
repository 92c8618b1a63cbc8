"""Real models' shapes, and made-up groups, for the benchmarks that need neither a download nor trained weights."""

import json
import math
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from rljob.core.episode import Group, Prompt
from rljob_api.job import Spec
from rljob_api.manifest import load_job
from support.episodes import episode_of
from support.tiny import byte_tokenizer

_KEYS = (
    "model_type",
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "tie_word_embeddings",
)
SHAPES = {
    "two-layer": ("qwen2", 2, 128, 256, 4, 2, 32, 512, True),
    "Qwen2.5-1.5B": ("qwen2", 28, 1536, 8960, 12, 2, 128, 151936, True),
    "Qwen3-8B": ("qwen3", 36, 4096, 12288, 32, 8, 128, 151936, False),
    "Qwen2.5-32B": ("qwen2", 64, 5120, 27648, 40, 8, 128, 152064, False),
}


def config_of(shape: str):
    values = dict(zip(_KEYS, SHAPES[shape], strict=True))
    end = values["vocab_size"] - 1
    return AutoConfig.for_model(**values, max_position_embeddings=32768, bos_token_id=None, eos_token_id=end)


def write_random_model(folder: Path, shape: str) -> str:
    """A model with random weights, and a tokenizer that makes a token of each byte and can decode any token."""
    config = config_of(shape)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    byte_tokenizer(fillers=config.vocab_size - len(byte_tokenizer())).save_pretrained(folder)
    return str(folder)


def write_hollow_model(folder: Path, shape: str) -> str:
    """A model whose weights are holes in sparse files, so that any size takes no room. Each tensor has a file."""
    config = config_of(shape)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    config.save_pretrained(folder)
    files = {}
    for name, tensor in model.named_parameters():
        files[name] = f"{name}.safetensors"
        entry = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [0, tensor.nbytes]}
        header = json.dumps({name: entry}).ljust(248).encode()
        with (folder / files[name]).open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(file.tell() + tensor.nbytes)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return str(folder)


def spec_of(fields: dict, overrides: Sequence[str]) -> Spec:
    """A job's spec, with overrides as `rljob run --set` takes them."""
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump({"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "spec": fields}, file)
        file.flush()
        return load_job(file.name, overrides).spec


def sampled_groups(count: int, samples: int, prompt: int, answer: int) -> list[Group]:
    """Groups whose answers have log-normal lengths, with sigma 0.5 and the mean `answer`, and random rewards."""
    random = np.random.default_rng(0)
    sigma = 0.5

    def tokens(length: int) -> np.ndarray:
        return random.integers(256, size=length, dtype=np.int32)

    def episode():
        length = math.ceil(answer * random.lognormal(-(sigma**2) / 2, sigma))
        return episode_of(tokens(length), np.full(length, -9), np.zeros(length), reward=random.random())

    return [
        Group(Prompt("train", row, [], None, {}), tokens(prompt), [episode() for _ in range(samples)])
        for row in range(count)
    ]


def needed_flops(config, groups: list[Group]) -> int:
    """The products that one forward and one backward pass over the groups need, with each prompt computed once."""
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    layer_weights = config.hidden_size * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    tokens = scored = pairs = 0
    for group in groups:
        prompt = len(group.prompt_tokens)
        read = [episode.length - 1 for episode in group.episodes]  # the last token is only predicted
        tokens += prompt + sum(read)
        scored += sum(episode.length for episode in group.episodes)
        pairs += math.comb(prompt + 1, 2) + sum(prompt * length + math.comb(length + 1, 2) for length in read)
    layer = 2 * layer_weights * tokens + 4 * queries * pairs
    head = 2 * config.hidden_size * config.vocab_size * scored
    return 3 * (config.num_hidden_layers * layer + head)
