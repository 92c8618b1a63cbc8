import sys

import pytest

from support.tiny import write_model, write_vision_model

SMALL = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8, "initializer_range": 0.1}
EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.1}
FAMILIES = {
    "llama": ("llama", {}),
    "near": ("llama", {"initializer_range": 0.09}),  # the same random numbers, a little smaller
    "untied": ("llama", {"tie_word_embeddings": False, "num_hidden_layers": 3, "attention_bias": True}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", {}),
    "mistral": ("mistral", {"sliding_window": 6, "num_key_value_heads": 1}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 4, "moe_intermediate_size": 16, **EXPERTS}),
    "mixtral": ("mixtral", {"num_local_experts": 4, **EXPERTS}),
    # Every token goes to both experts, so that no rounding sends it to another.
    "wide": ("mixtral", {"hidden_size": 2048, "initializer_range": 0.02, "num_local_experts": 2, **EXPERTS}),
    "granite": ("granite", {"logits_scaling": 4.0}),
    "gemma2": ("gemma2", {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 1.0, "sliding_window": 5}),
    "cohere": ("cohere", {"logit_scale": 0.25}),
    "phi": ("phi", {"tie_word_embeddings": False}),  # its head has a bias
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "hyperclovax": ("hyperclovax", {"logits_scaling": 4.0}),  # which multiplies, where Granite's divides
    "minimax": ("minimax", {"layer_types": ["linear_attention", "full_attention"], "num_local_experts": 4, **EXPERTS}),
    "qwen3_5_text": ("qwen3_5_text", {}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", {}),
    "qwen3_next": ("qwen3_next", {}),
    "gpt_oss": ("gpt_oss", {}),
    "gemma3_text": ("gemma3_text", {}),
    "glm4_moe": ("glm4_moe", {}),
    "deepseek_v3": ("deepseek_v3", {}),
    "olmo3": ("olmo3", {}),
    "idefics3": ("idefics3", {}),
    "llava": ("llava", {"tie_word_embeddings": True}),
}


def pytest_runtest_teardown(item, nextitem):
    """The tests that follow this folder's need the memory."""
    if "ranks" in sys.modules and (nextitem is None or nextitem.path.parent != item.path.parent):
        sys.modules["ranks"].end_idle_ranks()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """`model(name)` is the folder of a very small model of that family."""
    folders = {}

    def write(name, seed=0):
        if (name, seed) not in folders:
            family, settings = FAMILIES[name]
            writer = write_vision_model if family in ("idefics3", "llava") else write_model
            folders[name, seed] = writer(tmp_path_factory.mktemp(name), family, seed, **SMALL | settings)
        return folders[name, seed]

    return write


@pytest.fixture(autouse=True)
def one_thread():
    """On models this small, threads that wait for each other on a busy machine cost far more than the work."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
