"""Sinks and soft caps on each path of tree attention, against transformers' own attention with a dense mask."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import GptOssConfig
from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward as capped_attention
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward as sunk_attention

from rljob.models import attention, softmax
from rljob.models.segments import Segments

# For each segment, its length, and how far back its parent is. Too far back makes it a root.
trees = st.lists(st.tuples(st.integers(1, 9), st.integers(1, 4)), min_size=1, max_size=9)


def pieces(query_bounds, key_bounds, reach, *, by_query, by_key):
    """For each of the kernel's sequences: its share of each tensor as [1, heads, tokens, ...], and its mask."""
    for index in range(len(query_bounds) - 1):
        queries, keys = (torch.arange(*bounds[index : index + 2]) for bounds in (query_bounds, key_bounds))
        back = (keys[-len(queries) :, None] - keys).float()
        mask = torch.where((back < 0) | (back > (reach if reach >= 0 else len(keys))), -torch.inf, 0)
        shares = [each[queries] for each in by_query] + [each[keys] for each in by_key]
        yield [each.transpose(0, 1)[None].contiguous() for each in shares], mask


def flash_forward(query, key, value, *bounds, scale=None, window_size_left, **_):
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    sequences = pieces(*bounds[:2], window_size_left, by_query=[query], by_key=[key, value])
    outputs, normalizers = zip(
        *(flash(*states, attn_mask=mask, scale=scale) for states, mask in sequences), strict=True
    )
    return torch.cat(outputs, 2)[0].transpose(0, 1), torch.cat(normalizers, 2)[0], *[torch.empty(0)] * 3


def flash_backward(d_output, query, key, value, output, normalizer, *bounds, scale=None, window_size_left, **_):
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    sequences = pieces(
        *bounds[:2], window_size_left, by_query=[d_output, output, normalizer.T, query], by_key=[key, value]
    )
    gradients = [
        flash(seed, *states, own, sums, 0.0, False, attn_mask=mask, scale=scale)
        for (seed, own, sums, *states), mask in sequences
    ]
    return tuple(torch.cat(each, 2)[0].transpose(0, 1) for each in zip(*gradients, strict=True))


@pytest.fixture(scope="module")
def cpu_kernel():
    """Puts the CPU's FlashAttention where the GPU's would be, below all of torch's own variable-length code."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash_forward, "CPU")
        library.impl("_flash_attention_backward", flash_backward, "CPU")
        yield


@pytest.mark.parametrize(("change", "has_kernel"), [("s_aux", False), ("s_aux", True), ("softcap", True)])
@settings(max_examples=15, deadline=None, derandomize=True)
@given(tree=trees, window=st.none() | st.integers(1, 12), block=st.integers(2, 9))
def test_outputs_and_gradients(cpu_kernel, change, has_kernel, tree, window, block):
    lengths = [length for length, _ in tree]
    parents = [index - back if back <= index else None for index, (_, back) in enumerate(tree)]
    segments = Segments(lengths, parents, torch.device("cpu"), None)
    places = torch.arange(sum(lengths)).split(lengths)
    mask = torch.full((sum(lengths), sum(lengths)), -torch.inf)
    for index, own in enumerate(places):
        path = torch.cat([places[part] for part in segments.context(index)])
        for place in own:
            mask[place, path[path <= place][-(window or 99) :]] = 0

    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, sum(lengths), 8, requires_grad=True) for heads in (4, 2, 2)]
    module = SimpleNamespace(num_key_value_groups=2, training=False, sinks=torch.randn(4, requires_grad=True))
    options = {"scaling": 0.3, "sliding_window": window, change: module.sinks if change == "s_aux" else 0.5}
    expected, _ = (sunk_attention if change == "s_aux" else capped_attention)(module, *inputs, mask, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "_has_kernel", lambda query, value: has_kernel)
        patch.setattr(softmax, "_BLOCK_QUERIES", block)
        found, _ = attention.tree_attention(module, *inputs, None, segments=segments, **options)
    inputs += [module.sinks] * (change == "s_aux")
    seed = torch.randn_like(expected)
    results = ([output, *torch.autograd.grad(output, inputs, seed)] for output in (found, expected))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_no_score_is_kept_for_the_backward_pass():
    states = [torch.randn(1100, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    segments = Segments([100, 1000], [None, 0], torch.device("cpu"), None)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.untyped_storage().nbytes()), id):
        attention._looped_attention(*states, segments, None, None, softmax.Softmax(cap=5.0))
    assert max(kept) <= states[0].nbytes


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [("cpu", torch.float32, 1e-4), pytest.param("cuda", torch.bfloat16, 0.05, marks=pytest.mark.gpu)],
    ids=str,
)
def test_the_start_up_sample_with_sinks(cpu_kernel, device, dtype, tolerance):
    config = GptOssConfig(num_attention_heads=2, num_key_value_heads=1, head_dim=8)
    assert attention.KernelSample(config, dtype, torch.device(device), has_sinks=True).gap() < tolerance
