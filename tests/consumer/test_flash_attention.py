"""The choice of a FlashAttention version, through torch's own registry, with stand-ins for the GPU's kernels."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import _registry, current_flash_attention_impl
from torch.nn.functional import scaled_dot_product_attention
from transformers import MistralConfig

from rljob.consumer.flash_attention import choose_flash_attention
from rljob.models import attention


def kernel(query, key, value, query_bounds, key_bounds, *most, scale, window_size, enable_gqa, fault=None):
    if fault == "fails":
        raise RuntimeError("needs compute capability 9.0")
    if fault == "gradient":
        key = key.detach() + 0 * key
    counts = query_bounds.diff().tolist(), key_bounds.diff().tolist()
    outputs = []
    for states in zip(query.split(counts[0]), key.split(counts[1]), value.split(counts[1]), strict=True):
        places = torch.arange(len(states[1]))
        back = places[-len(states[0]) :, None] - places
        reach = len(places) if window_size[0] < 0 or fault == "window" else window_size[0]
        heads_first = (each.transpose(0, 1) for each in states)
        output = scaled_dot_product_attention(*heads_first, (back >= 0) & (back <= reach), enable_gqa=enable_gqa)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize(
    ("installed", "asked", "only_packed", "active", "notice"),
    [
        ({}, None, True, None, None),
        ({}, 3, True, None, "3 is not used, because it is not installed"),
        ({"FA3": None, "FA4": None}, None, True, "FA3", None),
        ({"FA3": None, "FA4": None}, 4, True, "FA4", None),
        ({"FA3": None}, 2, True, None, None),
        ({"FA3": None}, 3, False, None, "it needs bfloat16 on a GPU, packed micro-batches"),
        ({"FA3": "fails", "FA4": None}, None, True, "FA4", "3 is not used, because it fails here (RuntimeError: needs"),
        ({"FA3": "gradient"}, None, True, None, "gradients differ by 100%"),
        ({"FA4": "window"}, None, True, None, "4 is not used, because its outputs or gradients differ"),
    ],
    ids=str,
)
def test_the_choice(monkeypatch, installed, asked, only_packed, active, notice):
    def register(name):
        if name not in installed:
            raise ModuleNotFoundError(name)
        monkeypatch.setattr(attention, "varlen_attn", partial(kernel, fault=installed[name]))
        return SimpleNamespace(remove=lambda: None)

    monkeypatch.setattr(_registry, "_FLASH_ATTENTION_IMPLS", {name: partial(register, name) for name in ("FA3", "FA4")})
    monkeypatch.setattr(_registry, "_FLASH_ATTENTION_ACTIVE", None)
    monkeypatch.setattr(attention, "_has_kernel", lambda query, value: True)
    config = MistralConfig(hidden_size=16, num_attention_heads=2, num_key_value_heads=1)
    dims = SimpleNamespace(device=torch.device("cpu"), all_gather=lambda value: [value])
    model = SimpleNamespace(config=config, dtype=torch.bfloat16, dims=dims, files=SimpleNamespace(parameters=()))
    told = choose_flash_attention([model], asked, only_packed)
    assert current_flash_attention_impl() == active
    assert [notice in each for each in told] == [True] * bool(notice)
